"""From a case that was judged elsewhere to stored tensors and the values of its row."""

import numpy as np

from ulpwatch.cases.labels import NO_BACKEND, reported_checks_digest
from ulpwatch.cases.reported import Evidence, ReportedCase
from ulpwatch.jsonable import Json
from ulpwatch_server.results.causes import cause_columns
from ulpwatch_server.results.recording import Record, figures
from ulpwatch_server.tensors.store import TensorStore


def record_reported(case: ReportedCase, store: TensorStore) -> Record:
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
            **figures(part),
            **_keep(name, case.evidence.get(name), record, store),
        }
        for name, part in {"": report, **report["parts"]}.items()
    }
    shown = {key: value for key, value in columns[report["shows"] or ""].items() if key.endswith("_id")}
    record.columns |= {"report": report, **cause_columns(report), **columns.pop(""), **shown}
    record.parts = [{"name": name, **part} for name, part in columns.items()]
    return record


def _bare_verdict(case: ReportedCase) -> Json:
    message = case.message or f"Reported as {case.status}, with no figures."
    if case.status == "error":
        return {"status": "error", "error_kind": case.error_kind or "crash", "error_message": message}
    return {"status": case.status, "note": message}


def _keep(part: str, evidence: Evidence | None, record: Record, store: TensorStore) -> Json:
    """The columns that name what is kept. A window is not the tensor, so no column names it."""
    ids = {}
    for role, packed in evidence.tensors.items() if evidence else ():
        with np.errstate(all="ignore"):
            tensor = packed.unpack().astype(np.float32) if role == "heatmap" else packed.unpack()
        ids[role] = (record.keep_heatmap if role == "heatmap" else record.keep)(store, tensor)
    if evidence and evidence.row is not None:
        tensors = {role: ids.pop(role) for role in ("actual", "expected")}
        record.windows[part] = {"row": evidence.row, "col": evidence.col, "ids": tensors}
    return {f"{role}_id": ids.get(role) for role in ("heatmap", "actual", "expected")}
