"""The causes that the guarded buffers prove."""

import math
from dataclasses import replace

from ulpwatch.comparison.report import Caveat, Finding, Report, Zone

_PLACES = {
    "before": "before the output",
    "inside": "in the output's padding",
    "after": "past the end of the output",
}


def with_buffer_findings(report: Report, unwritten: int) -> Report:
    """`unwritten` counts the output's elements that still hold the poison."""
    findings = [_stray(name, zone) for name, zone in (report.guards or {}).items() if zone.errors]
    findings += [
        Finding(
            "input_modified",
            f"The kernel wrote to or beside its input {name}, which the output does not alias.",
        )
        for name in report.modified_inputs
    ]
    if unwritten:
        message = (
            f"{unwritten:,} of {math.prod(report.shape):,} elements still hold the poison: "
            "the kernel never wrote them, or wrote that very value."
        )
        if not all(check.passed for check in report.checks):
            findings.append(Finding("unwritten", message))
        else:
            report = replace(report, warnings=[*report.warnings, Caveat("unwritten", message)])
    return replace(report, findings=findings + report.findings)


def _stray(name: str, zone: Zone) -> Finding:
    count = "1 element" if zone.errors == 1 else f"{zone.errors:,} elements"
    first = f", from offset {zone.writes[0].offset:,}" if zone.writes else ""
    return Finding("out_of_bounds", f"The kernel wrote {count} {_PLACES[name]}{first}.")
