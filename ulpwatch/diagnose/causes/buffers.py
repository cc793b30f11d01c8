"""The causes that guard zones prove: stray writes, stray reads and unwritten elements."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ulpwatch.diagnose.wording import counted
from ulpwatch.guards import UnwrittenCounts
from ulpwatch.report.model import Finding, GuardZone, Report

_PLACES = {
    "before": "before the output",
    "inside": "in the output's padding",
    "after": "past the end of the output",
}
_SPATIAL_CAUSES = ("tail", "periodic", "tile", "sparse")
_NONE_UNWRITTEN = UnwrittenCounts()


def with_buffer_findings(report: Report, counts: UnwrittenCounts = _NONE_UNWRITTEN) -> Report:
    """The report with findings for its stray writes and unwritten elements put first."""
    if any(counts):
        report = _with_unwritten(report, counts)
    proven = [_stray_write_finding(name, zone) for name, zone in (report.guards or {}).items() if zone.errors]
    proven += [
        Finding(
            "input_modified",
            f"The kernel wrote to or beside its input {name}, which the output does not alias.",
        )
        for name in report.modified_inputs
    ]
    return prepend_findings(report, proven)


def prepend_findings(report: Report, proven: Sequence[Finding]) -> Report:
    """Puts these findings before the report's own, and drops `unknown`."""
    if not proven:
        return report
    return replace(report, findings=[*proven, *(x for x in report.findings if x.cause != "unknown")])


def with_stray_read(report: Report, count: int, is_extra_term: bool) -> Report:
    """Adds the finding that `count` elements are NaN only when the inputs are surrounded by NaN."""
    spoiled = f"the NaN that lies there reached {counted(count, 'element')}"
    if is_extra_term:
        message = f"The sum reads past its operands: {spoiled}, and it passes with zeros there."
        return prepend_findings(report, [Finding("extra_term", message)])
    return prepend_findings(
        report, [Finding("stray_read", f"The kernel reads outside its inputs: {spoiled}.")]
    )


def _with_unwritten(report: Report, counts: UnwrittenCounts) -> Report:
    count, size = sum(counts), math.prod(report.shape)
    if counts.read_first:
        # Any element that looks unwritten was then also read, and had zero added to it.
        message = f"The kernel read {count:,} of the output's {size:,} elements before it had written them."
        finding = Finding("reads_output", message)
    else:
        finding = Finding("unwritten", f"The kernel never wrote {count:,} of {size:,} elements.")
    if all(check.passed for check in report.checks):
        return report.with_warning(finding.cause, finding.message)
    unmatched = report.stats.nonfinite_mismatches
    others = [x for x in report.findings if x.cause != "nonfinite" or count < unmatched]
    if count >= max(unmatched, *(check.failures or 0 for check in report.checks)):
        # Nothing else is wrong, so any other cause was only a pattern seen in the poison.
        others = [x for x in others if x.cause in _SPATIAL_CAUSES]
    return prepend_findings(replace(report, findings=others), [finding])


def _stray_write_finding(name: str, zone: GuardZone) -> Finding:
    count = counted(zone.errors, "element")
    first = f", from offset {zone.writes[0].offset:,}" if zone.writes else ""
    return Finding("out_of_bounds", f"The kernel wrote {count} {_PLACES[name]}{first}.")
