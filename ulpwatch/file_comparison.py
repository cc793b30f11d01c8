"""Compares two tensor files, as one pair of tensors or name by name."""

from collections.abc import Iterator

from ulpwatch.api import Checks, compare
from ulpwatch.errors import InputError
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.execution.result import status_of_results
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Tensors
from ulpwatch.tensors.pairing import FilePair, describe_absence


def compare_by_name(files: FilePair, checks: Checks | None) -> Json:
    """Returns `{"status", "results"}`, in the form of a finished run."""
    results = [result for result, _ in judge_by_name(files, checks)]
    return {"status": status_of_results(results), "results": results}


def judge_by_name(files: FilePair, checks: Checks | None) -> Iterator[tuple[Json, CheckedOutput | None]]:
    """Yields each name's result, and its tensors if it was judged. Only one pair is in memory at a time."""
    for name, missing_from in files.names():
        result: Json = {"name": name, "status": "error", "report": None, "error": None, "note": None}
        try:
            if missing_from:
                raise InputError(describe_absence(name, missing_from))
            checked = judge_pair(files.pick(name).read(), checks)
        except InputError as error:
            yield result | {"error": {"kind": "input", "message": str(error)}}, None
        else:
            yield result | {"status": checked.report.status, "report": checked.report.to_dict()}, checked


def judge_pair(tensors: Tensors, checks: Checks | None) -> CheckedOutput:
    actual, expected = tensors["actual"], tensors["expected"]
    return CheckedOutput(compare(actual, expected, checks, tensors.get("bound")), actual, expected)
