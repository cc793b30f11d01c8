"""Judges two files in the request, and stores the verdicts as a run, so that no worker is needed."""

from collections.abc import Iterator

from sqlalchemy import select

from ulpwatch.api import Checks
from ulpwatch.client.reporting import Reporter, case_without_report
from ulpwatch.errors import InputError
from ulpwatch.execution.assess import Assessed
from ulpwatch.file_comparison import judge_by_name, judge_pair
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.observers import Comparison
from ulpwatch.scan.judge import check_comparable
from ulpwatch.tensors.files import label_errors
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.pairing import FilePair, refuse_unused, refuse_unused_by_name
from ulpwatch_server.comparing import COMPARE
from ulpwatch_server.results.models import Result
from ulpwatch_server.results.recording import Record
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.queries import record_tensors

_EVIDENCE_BYTES = 2**22


def compare_files(service: Service, project: str, files: FilePair, checks: Checks) -> str:
    """Returns the path of the result's page, or for many tensors the run's."""
    cases = _Cases(service, checks, many=files.by_name)
    judged = _many(files, checks, cases) if files.by_name else _one(files, checks, cases)
    sources = {"actual": files.actual.label, "expected": files.expected.label}
    posted = [{**case, "params": sources} for case in judged]
    if all(case.get("status") == "error" for case in posted):
        raise InputError(f"no tensor could be compared. In {posted[0]['name']}: {posted[0]['message']}")
    labels = {"project": project, "branch": None if project == COMPARE else COMPARE}
    run, _ = submit_run(service, RunIn.parse({**labels, "cases": posted}))
    with service.database.writing() as session:
        record_tensors(session, run.project_id, cases.record.tensors)
        own = select(Result).where(Result.run_id == run.id)
        for result in session.scalars(own):
            if result.name in cases.kept:
                result.actual_id, result.expected_id = cases.kept[result.name]
        return f"/runs/{run.id}" if files.by_name else f"/results/{result.id}"


def as_label(text: str) -> str:
    """A file or a tensor may have a name that a result may not."""
    return (text if text.isprintable() and text.strip() else ascii(text))[:MAX_NAME_LENGTH]


class _Cases:
    """Whole tensors are too large for a posted run, so they go straight to the store, within the budget."""

    def __init__(self, service: Service, checks: Checks, many: bool) -> None:
        self._store, self._checks, self._many = service.store, checks, many
        self._budget = service.settings.keep_tensor_bytes
        self._reporter = Reporter(_EVIDENCE_BYTES)
        self.record = Record()
        self.kept: dict[str, tuple[str, str]] = {}

    def case_of(self, name: str, judged: Assessed) -> Json:
        report, actual, expected = judged[:3]
        assert expected is not None, "two files are never sampled"
        case = self._reporter.case_of(Comparison(report, {"": judged}, {"expected": expected}, self._checks))
        size = actual.nbytes + expected.nbytes
        if "report" in case and size <= self._budget and (report.failed or not self._many):
            self._budget -= size
            self.kept[name] = self.record.keep(self._store, actual), self.record.keep(self._store, expected)
            case["evidence"] = {"": {"heatmap": case["evidence"][""].get("heatmap")}}
        return {**case, "name": name}


def _one(files: FilePair, checks: Checks, cases: _Cases) -> Iterator[Json]:
    tensors, labels = files.read(), (files.actual.label, files.expected.label)
    refuse_unused(files, tensors)
    with label_errors(" and ".join(labels)):
        check_comparable(TensorType.of(tensors["actual"]), TensorType.of(tensors["expected"]))
    yield cases.case_of(as_label(" against ".join(labels)), judge_pair(tensors, checks))


def _many(files: FilePair, checks: Checks, cases: _Cases) -> Iterator[Json]:
    refuse_unused_by_name(files)
    for result, judged in judge_by_name(files, checks):
        name, error = as_label(result["name"]), result["error"]
        if judged:
            yield cases.case_of(name, judged)
        else:
            yield {
                **case_without_report("error", error["message"]),
                "name": name,
                "error_kind": error["kind"],
            }
