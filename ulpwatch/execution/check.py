"""Checks one output of a plan: gets its reference, judges it, and diagnoses a failure.

This is the path that `verify`, `compare` and every case of a suite share.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ulpwatch.error_model.precision import Precision
from ulpwatch.ops.base import ReferenceRequest
from ulpwatch.plan import OutputPlan, Plan
from ulpwatch.progress import progress
from ulpwatch.reference import OpCall, Reference, compute_reference, reference_at
from ulpwatch.report.model import Caveat, Report
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.scan.judge import judge
from ulpwatch.scan.listing import pointwise_listing
from ulpwatch.scan.sampling import Sample, Selection
from ulpwatch.scan.vacuous_pass import withhold_vacuous_pass
from ulpwatch.tensors.compared import ComparedTensors, lazy_take
from ulpwatch.tensors.dtypes import Array, Index, Tensors, dtype_of
from ulpwatch.tensors.rounding import keep_subnormals

if TYPE_CHECKING:
    from ulpwatch.diagnose.findings import Explain


class CheckedOutput(NamedTuple):
    """An output's report, with the tensors behind it."""

    report: Report
    actual: Array
    # None if the reference was computed only for a sample of the elements.
    expected: Array | None
    # Kept for a failure that was not sampled, so that a page can show which elements were rejected.
    reference: Reference | None = None


# A plan's outputs by name, the main one first.
CheckedOutputs = dict[str, CheckedOutput]


class CheckedCall(NamedTuple):
    """The judged outputs of one call, with what the call was given."""

    outputs: CheckedOutputs
    inputs: Tensors
    precision: Precision
    # Those of a function. An op holds its own.
    params: Mapping[str, Any] = {}


_diagnosing = ContextVar("diagnosing", default=True)
_on_failure: ContextVar[Callable[[CheckedOutput], None] | None] = ContextVar("on_failure", default=None)


def check_output(
    plan: Plan,
    output: OutputPlan,
    actual: Array,
    inputs: Tensors,
    reference: Reference | None = None,
    explain: "Explain | None" = None,
) -> CheckedOutput:
    """Judges `actual` against `reference` if one is given, and otherwise against the output's op.

    `explain` searches for a cause in the function that gave the reference.
    """
    if reference is not None:
        return _check(actual, output, reference, plan.selection, explain)._replace(
            expected=reference.expected
        )
    assert output.bound_op is not None
    strides = {name: x.layout.strides for name, x in {**plan.operands, "out": output.operand}.items()}
    sample_size = plan.selection.elements_to_validate
    request = ReferenceRequest(dtype_of(actual), strides, output.bound_op.precision, sample_size)
    call = OpCall(output.bound_op, inputs, output.rules, request).decoded()
    return _check(actual, output, call, plan.selection)


def combined_report(outputs: Mapping[str, CheckedOutput]) -> Report:
    """The main output's report, with the further outputs as its parts."""
    main, *further = outputs
    parts = {name: outputs[name].report for name in further}
    return replace(outputs[main].report, parts=parts) if parts else outputs[main].report


def part_names(outputs: Iterable[str], member: str = "") -> dict[str, str]:
    """Each output's name in the report. `member` is the outputs' problem, if they belong to a group."""
    main, *further = outputs
    return {main: member} | {name: f"{member}.{name}" if member else name for name in further}


def is_diagnosing() -> bool:
    return _diagnosing.get()


@contextmanager
def without_diagnosis() -> Iterator[None]:
    """Skips the search for a cause, for reports whose findings nobody will read."""
    token = _diagnosing.set(False)
    try:
        yield
    finally:
        _diagnosing.reset(token)


@contextmanager
def on_failure(listener: Callable[[CheckedOutput], None]) -> Iterator[None]:
    """Calls `listener` with each failed output before its diagnosis, and perhaps again afterwards."""
    token = _on_failure.set(listener)
    try:
        yield
    finally:
        _on_failure.reset(token)


def announce_failures(outputs: Iterable[CheckedOutput]) -> None:
    for output in outputs:
        if output.report.failed and (listener := _on_failure.get()):
            listener(output)


@keep_subnormals()
def _check(
    actual: Array,
    output: OutputPlan,
    source: Reference | OpCall,
    selection: Selection,
    explain: "Explain | None" = None,
) -> CheckedOutput:
    sample = Sample.of(output.operand.layout, selection.elements_to_validate)
    if sample.step == 0:
        return CheckedOutput(_empty_report(actual), actual, None)
    index, call = sample.index, source if isinstance(source, OpCall) else None
    judged = actual if index is None else lazy_take(actual, index)
    reference = _reference_at(source, index)
    with np.errstate(all="ignore"):
        fitted = [rule.fit(ComparedTensors(judged, reference.expected)) for rule in reference.rules]
    reference = reference._replace(rules=fitted)

    report = withhold_vacuous_pass(judge(actual, *reference, index=index), reference, call, index)
    if index is not None:
        message = (
            f"Only {report.stats.count:,} of {actual.size:,} elements were judged: one in {sample.step:,}."
        )
        report = replace(report, sampling={"step": sample.step}).with_warning("sampled", message)

    def checked() -> CheckedOutput:
        if index is not None:
            return CheckedOutput(report, actual, None)
        return CheckedOutput(report, actual, reference.expected, reference if report.failed else None)

    if report.failed and _diagnosing.get():
        announce_failures([checked()])
        progress.begin("diagnosing its failure")
        report = _with_findings(report, actual, reference, index, call, explain)
    if selection.wants_listing:
        report = replace(report, listing=pointwise_listing(judged, reference, sample, selection))
    return checked()


def _reference_at(source: Reference | OpCall, index: Index | None) -> Reference:
    """The reference for the elements at `index`, or for all of them."""
    if isinstance(source, Reference):
        return source if index is None else reference_at(source, index)
    request = replace(source.request, index=index and tuple(map(np.asarray, index)))
    return compute_reference(source.bound_op, source.inputs, source.rules, request)


def _empty_report(actual: Array) -> Report:
    nothing = np.empty(0, actual.dtype)
    warning = Caveat("sampled", "elements_to_validate is 0, so no element was judged.")
    report = judge(nothing, nothing, [NoCheck()], {})
    return replace(report, shape=actual.shape, sampling={"step": 0}, warnings=[warning])


def _with_findings(
    report: Report,
    actual: Array,
    reference: Reference,
    index: Index | None,
    call: OpCall | None,
    explain: "Explain | None",
) -> Report:
    # Imported here, so that a passing check does not pay for it.
    from ulpwatch.diagnose.failure import Failure
    from ulpwatch.diagnose.findings import diagnose

    return replace(report, findings=diagnose(Failure(report, actual, reference, index), call, explain))
