"""From a case's outcome to stored tensors and the values of its row."""

import math
from dataclasses import dataclass, field
from functools import partial

from ulpwatch.cases.labels import digest
from ulpwatch.execution.result import Outcome
from ulpwatch.jsonable import Json
from ulpwatch.report.model import Report
from ulpwatch.report.summary import headline_report
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.explorer.keeping import keep_for_explorer
from ulpwatch_server.results.causes import cause_columns
from ulpwatch_server.tensors.packing import INLINE, rounded_up
from ulpwatch_server.tensors.store import TensorStore

_STATISTICS = ("max_abs", "mean_abs", "mean_signed", "max_rel", "max_ulp", "rmse", "cosine")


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


def record_outcome(outcome: Outcome, store: TensorStore, keep_bytes: int) -> Record:
    """A failure's actual and expected tensors are kept if together they fit in `keep_bytes`."""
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
        **_figures(outcome.report, described["report"], record, store),
        **kept[""],
        **cause_columns(described["report"]),
        "output_digest": digest(output_ids) if outcome.report.parts else output_ids[""],
    }
    record.parts = [
        {
            "name": name,
            "status": part.status,
            **_figures(part, described["report"]["parts"][name], record, store),
            **kept[name],
        }
        for name, part in outcome.report.parts.items()
    ]
    return record


def _keep_failures(outcome: Outcome, record: Record, store: TensorStore, budget: int) -> dict[str, Json]:
    """The columns that name each part's kept tensors. A report that shows a part shares its tensors."""
    kept: dict[int, Json] = {}
    for output in {id(output): output for output in outcome.outputs.values()}.values():
        tensors = {"actual_id": output.actual, "expected_id": output.expected}
        present = {column: tensor for column, tensor in tensors.items() if tensor is not None}
        size = sum(tensor.nbytes for tensor in present.values())
        kept[id(output)] = dict.fromkeys([*tensors, "explorer_id"])
        if output.report.failed and size <= budget:
            budget -= size
            kept[id(output)] |= {column: record.keep(store, tensor) for column, tensor in present.items()}
            kept[id(output)]["explorer_id"] = keep_for_explorer(output, partial(record.keep, store))
    return {part: kept[id(output)] for part, output in outcome.outputs.items()}


def _figures(report: Report, described: Json, record: Record, store: TensorStore) -> Json:
    heatmap_id = record.keep_heatmap(store, report.heatmap.cells) if report.stats.count else None
    return {**figures(described), "heatmap_id": heatmap_id}


def figures(report: Json) -> Json:
    """The columns that hold a report's statistics, or those of the further output that failed it."""
    report = headline_report(report)
    stats, checks, guards = report["stats"], report["checks"], report["guards"]
    shares = [share for check in checks if (share := _sql_float(tolerance_used(check))) is not None]
    return {
        **{name: _sql_float(stats[name]) for name in _STATISTICS},
        "element_count": stats["count"],
        "nonfinite_mismatches": stats["nonfinite_mismatches"],
        "failures": max(
            (check["failures"] for check in checks if check["failures"] is not None), default=None
        ),
        "guard_errors": sum(zone["errors"] for zone in guards.values()) if guards else None,
        "tolerance_used": max(shares, default=None),
    }


def tolerance_used(check: Json) -> float | None:
    """A check's value as a share of its limit. A failure with no finite share is infinite."""
    value, limit = _sql_float(check["value"]), _sql_float(check["limit"])
    if value is None or limit is None:
        return None if check["passed"] else math.inf
    if "min" in check["params"]:
        value, limit = 1 - value, 1 - limit
    share = value / limit if limit else 0.0
    return share if check["passed"] or share >= 1 else math.inf


def _sql_float(value: float | str | None) -> float | None:
    return None if value is None or math.isnan(float(value)) else float(value)
