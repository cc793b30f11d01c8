"""Turns a worker's or a client's outcome into stored tensors and a row, and a row into its plan."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from sqlalchemy.orm import Session

from ulpwatch.cases.labels import digest, reported_checks_digest
from ulpwatch.cases.plan import CasePlan, plan_point
from ulpwatch.cases.reported import Evidence, ReportedCase
from ulpwatch.cases.schema import NO_BACKEND, Case
from ulpwatch.cases.sweep import Point
from ulpwatch.execution.result import CaseResult, has_no_verdict
from ulpwatch.html.model_view import is_model
from ulpwatch.jsonable import Json
from ulpwatch.report.allowance import defined, tolerance_used
from ulpwatch.report.model import Report
from ulpwatch.report.summary import headline, headline_report
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.db.tables import NO_VERDICT, Result
from ulpwatch_server.results.explorer_writer import write_explorer_data
from ulpwatch_server.storage.catalog import tensor_describer
from ulpwatch_server.storage.packing import INLINE, rounded_up
from ulpwatch_server.storage.store import TensorStore

_STATISTICS = ("max_abs", "mean_abs", "mean_signed", "max_rel", "max_ulp", "rmse", "cosine")
UNKNOWN_CAUSE = "unknown"
_CAUSE_LENGTH = 60
_HEADLINE_LENGTH = 400
# A pass's whole heatmap is rounding noise, and would be nine tenths of what it stores.
_PASS_CELLS = 16


@dataclass
class Record:
    """Everything that one transaction writes for a result. Its tensors are in the store already."""

    columns: Json = field(default_factory=dict)
    parts: list[Json] = field(default_factory=list)
    tensors: dict[str, TensorType] = field(default_factory=dict)
    # By part: where only a window of the tensors was sent, its corner and their ids.
    windows: dict[str, Json] = field(default_factory=dict)

    def keep(self, store: TensorStore, tensor: Array) -> str:
        identifier = store.put(tensor)
        self.tensors[identifier] = TensorType.of(tensor)
        return identifier

    def keep_heatmap(self, store: TensorStore, cells: Array) -> str:
        identifier = store.put_packed(rounded_up(cells))
        if not identifier.startswith(INLINE):
            self.tensors[identifier] = TensorType.of(cells)
        return identifier


def record_outcome(outcome: CaseResult, store: TensorStore, keep_bytes: int) -> Record:
    """Records a worker's outcome.

    A failure's actual and expected are kept if together they fit `keep_bytes`.
    """
    record, described = Record(), outcome.to_dict()
    record.columns = {
        "status": outcome.status,
        "report": described["report"],
        "error_kind": outcome.error and outcome.error.kind,
        "error_message": outcome.error and outcome.error.message,
        "note": outcome.declined,
        "log": described["log"],
        "environment": outcome.trace.environment,
        "kernel_seconds": outcome.trace.kernel_seconds,
        "input_ids": outcome.input_ids,
        "inputs_digest": digest(outcome.input_ids) if outcome.input_ids else None,
    }
    if outcome.report is None:
        return record
    kept = _keep_failures(outcome, record, store, keep_bytes)
    output_ids = {
        part: kept[part]["actual_id"] or tensor_id(output.actual) for part, output in outcome.outputs.items()
    }
    record.columns |= {
        **_report_columns(outcome.report, described["report"], record, store),
        **kept[""],
        **cause_columns(described["report"]),
        "output_digest": digest(output_ids) if outcome.report.parts else output_ids[""],
    }
    record.parts = [
        {
            "name": name,
            "status": part.status,
            **_report_columns(part, described["report"]["parts"][name], record, store),
            **kept[name],
        }
        for name, part in outcome.report.parts.items()
    ]
    return record


def _keep_failures(outcome: CaseResult, record: Record, store: TensorStore, budget: int) -> dict[str, Json]:
    """Returns the columns that name each part's kept tensors.

    A report that shows a part shares its tensors.
    """
    kept: dict[int, Json] = {}
    for output in {id(output): output for output in outcome.outputs.values()}.values():
        tensors = {"actual_id": output.actual, "expected_id": output.expected}
        present = {column: tensor for column, tensor in tensors.items() if tensor is not None}
        size = sum(tensor.nbytes for tensor in present.values())
        kept[id(output)] = dict.fromkeys([*tensors, "explorer_id"])
        if output.report.failed and size <= budget:
            budget -= size
            kept[id(output)] |= {column: record.keep(store, tensor) for column, tensor in present.items()}
            kept[id(output)]["explorer_id"] = write_explorer_data(output, partial(record.keep, store))
    return {part: kept[id(output)] for part, output in outcome.outputs.items()}


def _report_columns(report: Report, described: Json, record: Record, store: TensorStore) -> Json:
    heatmap = report.heatmap if report.failed else report.heatmap.coarsened(_PASS_CELLS)
    heatmap_id = record.keep_heatmap(store, heatmap.cells) if report.stats.count else None
    return {**_statistics_columns(described), "heatmap_id": heatmap_id}


def _statistics_columns(report: Json) -> Json:
    """Returns the columns that hold a report's statistics, or those of the further output that failed it."""
    report = headline_report(report)
    stats, checks, guards = report["stats"], report["checks"], report["guards"]
    return {
        **{name: defined(stats[name]) for name in _STATISTICS},
        "element_count": stats["count"],
        "nonfinite_mismatches": stats["nonfinite_mismatches"],
        "failures": max(
            (check["failures"] for check in checks if check["failures"] is not None), default=None
        ),
        "guard_errors": sum(zone["errors"] for zone in guards.values()) if guards else None,
        "tolerance_used": tolerance_used(report),
    }


def record_reported(case: ReportedCase, store: TensorStore) -> Record:
    """Records a case that a client judged."""
    record = Record()
    record.columns = {
        "name": case.name,
        "base_name": case.name,
        "op": case.op,
        "dtype": case.report.dtype if case.report else case.dtype or "unknown",
        "dims": case.dims,
        "params": case.params,
        "backend": NO_BACKEND,
        "queue": NO_BACKEND,
        "judged_by": "client",
        **{f"{name}_digest": value for name, value in case.digests},
        "checks_digest": reported_checks_digest(case),
    }
    if case.report is None:
        record.columns |= _bare_verdict(case)
        return record
    report = case.report.to_dict()
    columns = {
        name: {
            "status": part["status"],
            **_statistics_columns(part),
            **_keep_evidence(name, case.evidence.get(name), record, store),
        }
        for name, part in {"": report, **report["parts"]}.items()
    }
    shown = {key: value for key, value in columns[report["shows"] or ""].items() if key.endswith("_id")}
    record.columns |= {"report": report, **cause_columns(report), **columns.pop(""), **shown}
    record.parts = [
        {"name": name, **part, **_layer_columns(report["parts"][name])} for name, part in columns.items()
    ]
    if report["passed"] and is_model(report):
        # The part that it shows is the last, which often computes nothing itself.
        shares = [part["tolerance_used"] for part in record.parts if part["tolerance_used"] is not None]
        record.columns["tolerance_used"] = max(shares, default=None)
    return record


def _layer_columns(part: Json) -> Json:
    return {name: defined((part["layer"] or {}).get(name)) for name in ("own_error", "accumulated_error")}


def _bare_verdict(case: ReportedCase) -> Json:
    message = case.message or f"Reported as {case.status}, with no figures."
    if case.status == "error":
        return {"status": "error", "error_kind": case.error_kind or "crash", "error_message": message}
    return {"status": case.status, "note": message}


def _keep_evidence(part: str, evidence: Evidence | None, record: Record, store: TensorStore) -> Json:
    """Returns the columns that name what is kept. A window is not the tensor, so no column names it."""
    ids = {}
    for role, packed in evidence.tensors.items() if evidence else ():
        with np.errstate(all="ignore"):
            tensor = packed.unpack().astype(np.float32) if role == "heatmap" else packed.unpack()
        ids[role] = (record.keep_heatmap if role == "heatmap" else record.keep)(store, tensor)
    if evidence and evidence.row is not None:
        tensors = {role: ids.pop(role) for role in ("actual", "expected")}
        record.windows[part] = {"row": evidence.row, "col": evidence.col, "ids": tensors}
    return {f"{role}_id": ids.get(role) for role in ("heatmap", "actual", "expected")}


def cause_columns(report: Json | None) -> Json:
    """Returns why a result failed as narrow columns, so that grouping failures reads no report.

    Migration 0003 calls this too.
    """
    if has_no_verdict(report):
        return {"cause": None, "headline": None, "error_kind": NO_VERDICT}
    if report is None or report["status"] != "failed":
        return {"cause": None, "headline": None}
    findings = headline_report(report)["findings"]
    return {
        "cause": (findings and one_line(findings[0]["cause"], _CAUSE_LENGTH)) or UNKNOWN_CAUSE,
        "headline": one_line(headline(report), _HEADLINE_LENGTH),
    }


def one_line(text: str, length: int) -> str:
    """Cleans and shortens text from a client's report. PostgreSQL stores no NUL."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: 2 * length]).split())
    return line if len(line) <= length else f"{line[: length - 1]}…"


def point_of(result: Result) -> Point:
    spec = Case.parse(result.case.spec)
    return Point(result.name, spec, result.dims, result.params, result.dtype, result.hard_values)


def plan_result(session: Session, result: Result) -> CasePlan:
    return plan_point(point_of(result), tensor_describer(session, result.run.project_id))
