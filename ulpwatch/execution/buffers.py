"""Lays a plan's tensors in guarded buffers, and reads what the buffers show after a launch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from ulpwatch.cases.plan import CasePlan
from ulpwatch.diagnose.causes.buffers import prepend_findings, with_buffer_findings
from ulpwatch.guards import (
    WRITES_LISTED,
    FlushSide,
    GuardedBuffer,
    UnwrittenCounts,
    bit_patterns,
    fence,
    poison,
)
from ulpwatch.limits import MAX_LISTED_ELEMENTS
from ulpwatch.report.model import Finding, Report
from ulpwatch.tensors.dtypes import Array, widen

Buffers = dict[str, GuardedBuffer]
# Which poison a diagnostic relaunch replaces: "outputs" start as the fence value, or "inputs" are surrounded
# by zeros.
Probe = Literal["outputs", "inputs"] | None
# These causes stay ahead of `nondeterministic`, since they say more about a race.
_PROVED_BY_BUFFERS = ("out_of_bounds", "input_modified")
# Launches that differ by less than this share of the largest error do not account for it.
_NEGLIGIBLE_SHARE = 1 / 64


def make_buffers(
    plan: CasePlan, inputs: Mapping[str, Array], flush: FlushSide = None, probe: Probe = None
) -> Buffers:
    """Copies the inputs into guarded buffers, so that the originals survive a kernel that works in place."""
    aliased = {target.alias for target in plan.outputs.values()}
    buffers: Buffers = {}
    for name, operand in plan.operands.items():
        dtype, is_output = operand.type.dtype, name in plan.outputs
        if is_output and (alias := plan.outputs[name].alias):
            buffers[name] = buffers[alias]
            continue
        fenced = (is_output or name in aliased) and plan.case.guard_mode == "strict"
        around = fence(dtype) if fenced else poison(dtype, is_output)
        if probe == "inputs" and name in plan.inputs:
            around = np.zeros_like(around)
        buffers[name] = GuardedBuffer.surrounded(around, operand.layout, flush)
        start = fence(dtype) if probe == "outputs" else poison(dtype, for_output=True)
        buffers[name].tensor[...] = start[0, ...] if is_output else inputs[name]
    return buffers


def outputs_with_poison(plan: CasePlan, buffers: Buffers) -> list[str]:
    """The outputs that were filled with poison before the launch, and still hold some."""
    return [
        name
        for name, target in plan.outputs.items()
        if not target.alias and buffers[name].holds(poison(target.operand.type.dtype, for_output=True)).any()
    ]


def modified_inputs(plan: CasePlan, inputs: Mapping[str, Array], buffers: Buffers) -> list[str]:
    aliased = {target.alias for target in plan.outputs.values()}
    return [name for name in plan.inputs if name not in aliased and _changed(buffers[name], inputs[name])]


def with_guard_report(
    report: Report,
    plan: CasePlan,
    name: str,
    buffer: GuardedBuffer,
    kernel_wrote_it: bool,
    unwritten: UnwrittenCounts,
) -> Report:
    """Adds to a report the guard zones around the output `name`, and the causes that they prove."""
    case, aliased = plan.case, plan.outputs[name].alias is not None
    if (kernel_wrote_it or aliased) and case.bounds_check != "disable":
        listed = {None: WRITES_LISTED, -1: MAX_LISTED_ELEMENTS}.get(case.print_max, case.print_max or 0)
        zones = buffer.examine(
            case.guard_mode == "compat", report.sampling is not None, min(listed, MAX_LISTED_ELEMENTS)
        )
        report = replace(report, guards=zones)
    return with_buffer_findings(report, unwritten)


def _changed(buffer: GuardedBuffer, original: Array) -> bool:
    if any(zone.errors for zone in buffer.examine().values()):
        return True
    stored = original.astype(buffer.flat.dtype, copy=False)
    return not np.array_equal(bit_patterns(buffer.tensor), bit_patterns(stored))


class Variation:
    """How one output differs from its first launch over repeated launches."""

    def __init__(self) -> None:
        self._first: Array | None = None
        self._differing: Array = np.zeros((), bool)
        self._largest = 0.0
        self.launches = 0
        self.differing_launches = 0

    def add(self, output: Array) -> None:
        self._first = output if self._first is None else self._first
        differing = bit_patterns(output) != bit_patterns(self._first)
        self.launches += 1
        self.differing_launches += bool(differing.any())
        self._differing = self._differing | differing
        with np.errstate(invalid="ignore", over="ignore"):
            changes = np.abs(widen(output[differing]) - widen(self._first[differing]))
        self._largest = max(self._largest, float(np.nan_to_num(changes, nan=np.inf).max(initial=0)))

    def add_to(self, report: Report) -> Report:
        """Names nondeterminism as the cause if it accounts for a failure. Otherwise it is only a warning."""
        elements = int(np.count_nonzero(self._differing))
        report = replace(report, repeats={"launches": self.launches, "differing": self.differing_launches})
        if not elements:
            return report
        message = (
            f"{self.differing_launches:,} of {self.launches:,} launches on the same inputs differ from the "
            f"first, in {elements:,} of {self._differing.size:,} elements."
        )
        if (
            all(check.passed for check in report.checks)
            or self._largest < _NEGLIGIBLE_SHARE * report.stats.max_abs
        ):
            return report.with_warning("nondeterministic", message)
        proved = [finding for finding in report.findings if finding.cause in _PROVED_BY_BUFFERS]
        others = [finding for finding in report.findings if finding not in proved]
        return prepend_findings(
            replace(report, findings=others), [*proved, Finding("nondeterministic", message)]
        )
