"""The Compare page. It judges two uploaded files in the request, with no worker, and stores them as a run."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Response, UploadFile
from fastapi.responses import HTMLResponse
from sqlalchemy import select

from ulpwatch.api import Checks, Comparison
from ulpwatch.client.reporting import Reporter, case_without_report
from ulpwatch.errors import InputError, within
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.file_comparison import judge_by_name, judge_pair
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.rules import RULES
from ulpwatch.scan.judge import check_comparable
from ulpwatch.tensors.dtypes import DTYPES, parse_dtype
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.files import TensorFile, label_errors, open_file
from ulpwatch.tensors.layout import TensorType, parse_shape
from ulpwatch.tensors.pairing import FilePair, refuse_unused, refuse_unused_by_name
from ulpwatch_server.auth.callers import Caller, CallerDep
from ulpwatch_server.db.tables import COMPARE, Result
from ulpwatch_server.results.check_form import read_check, rule_choices, single_check_errors
from ulpwatch_server.results.recording import Record
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.service import Service, upload_folder
from ulpwatch_server.storage.catalog import record_tensors
from ulpwatch_server.web.dependencies import ServiceDep, render, see_other
from ulpwatch_server.web.request_limits import form_router

_EVIDENCE_BYTES = 2**22

FormField = Annotated[str, Form(max_length=1000)]

router = APIRouter()
forms = form_router(lambda settings: settings.max_upload_bytes)


@dataclass
class CompareForm:
    rule: FormField = "allclose"
    settings: FormField = ""
    dtype: FormField = ""
    expected_dtype: FormField = ""
    shape: FormField = ""
    name: FormField = ""

    def stated(self) -> tuple[StatedType, StatedType]:
        """Returns the stated type of the actual file, and that of the reference and its bound."""
        with within("shape"):
            sizes = parse_shape(self.shape) if self.shape.strip() else None
        actual = StatedType.parse(self.dtype or None, sizes)
        with within("expected-dtype"):
            wide = parse_dtype(self.expected_dtype) if self.expected_dtype else actual.dtype
        return actual, StatedType(wide, actual.shape)


@router.get("/compare")
def compare_page(service: ServiceDep, caller: CallerDep) -> HTMLResponse:
    return _form_page(service, caller, CompareForm())


@forms.post("/compare")
def compare_uploads(
    service: ServiceDep,
    caller: CallerDep,
    asked: Annotated[CompareForm, Depends()],
    actual: UploadFile | None = None,
    expected: UploadFile | None = None,
    bound: UploadFile | None = None,
) -> Response:
    project = caller.project or COMPARE
    try:
        with single_check_errors(), upload_folder(service) as folder:
            check, (own, wide) = read_check(asked.rule, asked.settings), asked.stated()
            uploads = [("actual", actual, own), ("expected", expected, wide)]
            if RULES[check["rule"]].takes_bound:
                uploads.append(("bound", bound, wide))
            elif bound and bound.filename:
                raise InputError(f"{check['rule']} takes no bound")
            files = FilePair(
                *(_open_upload(upload, Path(folder, role), stated) for role, upload, stated in uploads)
            )
            return see_other(
                _compare_files(service, project, files.pick(asked.name.strip() or None), [check])
            )
    except InputError as error:
        return _form_page(service, caller, asked, _without_options(str(error)))


def _without_options(message: str) -> str:
    """Rewords the file readers' advice, which names the command line's options."""
    return message.replace("give it with --dtype", "choose its dtype").replace("shape: --shape", "shape")


def _open_upload(upload: UploadFile | None, path: Path, stated: StatedType) -> TensorFile:
    """Only a plain suffix of the sender's file name reaches the disk. It helps to tell the format."""
    if upload is None or not upload.filename:
        raise InputError(f"choose a file as {path.name}")
    suffix = re.search(r"\.[a-zA-Z0-9]{1,16}\Z", upload.filename)
    path = path.with_suffix(suffix[0] if suffix else "")
    with path.open("wb") as copy:
        shutil.copyfileobj(upload.file, copy)
    return open_file(path, stated, _as_label(upload.filename), is_upload=True)


def _form_page(
    service: Service, caller: Caller, asked: CompareForm, refusal: str | None = None
) -> HTMLResponse:
    return render(
        "compare/files.html",
        status=HTTPStatus.UNPROCESSABLE_ENTITY if refusal else HTTPStatus.OK,
        asked=asked,
        kept_in=caller.project or COMPARE,
        refusal=refusal,
        rules=rule_choices(has_op=False, has_bound=True),
        dtypes=list(DTYPES),
        limit=service.settings.max_upload_bytes,
    )


def _compare_files(service: Service, project: str, files: FilePair, checks: Checks) -> str:
    """Returns the path of the result's page, or of the run's if the files have many tensors."""
    cases = _Cases(service, checks, many=files.by_name)
    judged = _judge_many(files, checks, cases) if files.by_name else _judge_one(files, checks, cases)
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


def _as_label(text: str) -> str:
    """Makes a file's or a tensor's name fit for a result, which allows fewer names."""
    return (text if text.isprintable() and text.strip() else ascii(text))[:MAX_NAME_LENGTH]


class _Cases:
    """Builds the cases to post. Whole tensors are too large for that, so they go straight to the store."""

    def __init__(self, service: Service, checks: Checks, many: bool) -> None:
        self._store, self._checks, self._many = service.store, checks, many
        self._budget = service.settings.keep_tensor_bytes
        self._reporter = Reporter(_EVIDENCE_BYTES)
        self.record = Record()
        self.kept: dict[str, tuple[str, str]] = {}

    def case_of(self, name: str, judged: CheckedOutput) -> Json:
        report, actual, expected = judged[:3]
        assert expected is not None, "two files are never sampled"
        case = self._reporter.case_of(Comparison(report, {"": judged}, {"expected": expected}, self._checks))
        size = actual.nbytes + expected.nbytes
        if "report" in case and size <= self._budget and (report.failed or not self._many):
            self._budget -= size
            self.kept[name] = self.record.keep(self._store, actual), self.record.keep(self._store, expected)
            case["evidence"] = {"": {"heatmap": case["evidence"][""].get("heatmap")}}
        return {**case, "name": name}


def _judge_one(files: FilePair, checks: Checks, cases: _Cases) -> Iterator[Json]:
    tensors, labels = files.read(), (files.actual.label, files.expected.label)
    refuse_unused(files, tensors)
    with label_errors(" and ".join(labels)):
        check_comparable(TensorType.of(tensors["actual"]), TensorType.of(tensors["expected"]))
    yield cases.case_of(_as_label(" against ".join(labels)), judge_pair(tensors, checks))


def _judge_many(files: FilePair, checks: Checks, cases: _Cases) -> Iterator[Json]:
    refuse_unused_by_name(files)
    for result, judged in judge_by_name(files, checks):
        name, error = _as_label(result["name"]), result["error"]
        if judged:
            yield cases.case_of(name, judged)
        else:
            yield {
                **case_without_report("error", error["message"]),
                "name": name,
                "error_kind": error["kind"],
            }
