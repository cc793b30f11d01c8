"""The causes that the guarded buffers prove, and their place among the others."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ulpwatch.comparison.report import Finding, Report, Zone

_PLACES = {
    "before": "before the output",
    "inside": "in the output's padding",
    "after": "past the end of the output",
}


def with_buffer_findings(report: Report, unwritten: int) -> Report:
    """`unwritten` counts the output's elements that still hold the poison."""
    if unwritten:
        report = _with_unwritten(report, unwritten)
    proven = [_stray(name, zone) for name, zone in (report.guards or {}).items() if zone.errors]
    proven += [
        Finding(
            "input_modified",
            f"The kernel wrote to or beside its input {name}, which the output does not alias.",
        )
        for name in report.modified_inputs
    ]
    return with_first(report, proven)


def with_first(report: Report, proven: Sequence[Finding]) -> Report:
    """Puts these findings before the report's own. `unknown` never stands beside a cause."""
    if not proven:
        return report
    return replace(report, findings=[*proven, *(x for x in report.findings if x.cause != "unknown")])


def _with_unwritten(report: Report, count: int) -> Report:
    message = (
        f"{count:,} of {math.prod(report.shape):,} elements still hold the poison: "
        "the kernel never wrote them, or wrote that very value."
    )
    if all(check.passed for check in report.checks):
        return report.warned("unwritten", message)
    finding, unmatched = Finding("unwritten", message), report.stats.nonfinite_mismatches
    causes = [own.cause for own in report.findings]
    others = [own for own in report.findings if own.cause not in ("unwritten", "unknown")]
    if "unwritten" in causes or count == unmatched or report.dtype.startswith(("int", "uint")):
        # The poison is all that is not finite, so `nonfinite` would only repeat it.
        return replace(report, findings=[finding, *(own for own in others if own.cause != "nonfinite")])
    # The reference has infinities too, or the kernel computed others, so these may well be results.
    return replace(report, findings=[*others, finding])


def _stray(name: str, zone: Zone) -> Finding:
    count = "1 element" if zone.errors == 1 else f"{zone.errors:,} elements"
    first = f", from offset {zone.writes[0].offset:,}" if zone.writes else ""
    return Finding("out_of_bounds", f"The kernel wrote {count} {_PLACES[name]}{first}.")
