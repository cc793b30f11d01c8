"""The result of a case, and the status of a run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ulpwatch.errors import NoVerdictError
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.execution.kernels.runner import Trace
from ulpwatch.jsonable import Json
from ulpwatch.report.model import Report


@dataclass
class CaseResult:
    """It is filled in as the case runs, so an error keeps the log and the ids that came before it."""

    report: Report | None = None
    error: NoVerdictError | None = None
    trace: Trace = field(default_factory=Trace)
    input_ids: dict[str, str] = field(default_factory=dict)
    # Why the backend declined the case.
    declined: str | None = None
    # Each output, by the name of its part. The one that the report itself describes is also under "".
    outputs: dict[str, CheckedOutput] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.report is not None:
            return self.report.status
        return "error" if self.declined is None else "unsupported"

    def to_dict(self) -> Json:
        return {
            "status": self.status,
            "report": None if self.report is None else self.report.to_dict(),
            "error": self.error and {"kind": self.error.kind, "message": self.error.message},
            "note": self.declined,
            "environment": self.trace.environment,
            "log": str(self.trace.log),
        }


def has_no_verdict(report: Json | None) -> bool:
    """Whether a check could not have failed. Unlike other `unchecked` results, it fails its run."""
    return report is not None and report["status"] == "unchecked" and not report["passed"]


def status_of_results(results: Iterable[Json]) -> str:
    results = list(results)
    no_verdict = sum(has_no_verdict(result.get("report")) for result in results)
    return run_status(Counter(result["status"] for result in results), no_verdict)


def run_status(counts: Mapping[str, int], no_verdict: int = 0) -> str:
    """A run's status, from the number of its results that have each status."""
    present = {status for status, count in counts.items() if count}
    if present & {"queued", "running"}:
        return "queued" if present == {"queued"} else "running"
    if "cancelled" in present:
        return "cancelled"
    if "failed" in present:
        return "failed"
    return "error" if no_verdict or "error" in present or "passed" not in present else "passed"
