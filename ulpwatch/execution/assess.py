"""One output, from the choice of its elements to its report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpwatch.ops.base import BoundOp, ReferenceRequest
from ulpwatch.progress import progress
from ulpwatch.reference import OpCall, Reference, compute_reference, reference_at
from ulpwatch.report.model import Caveat, Report
from ulpwatch.rules.base import Rule
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.scan.judge import judge
from ulpwatch.scan.listing import pointwise_listing
from ulpwatch.scan.sampling import Sample, Selection
from ulpwatch.scan.vacuous_pass import withhold_vacuous_pass
from ulpwatch.tensors.compared import ComparedTensors, lazy_take
from ulpwatch.tensors.dtypes import Array, Index, Tensors, dtype_of
from ulpwatch.tensors.layout import Layout
from ulpwatch.tensors.rounding import keep_subnormals

_diagnosing = ContextVar("diagnosing", default=True)
_on_failure: ContextVar[Callable[["Assessed"], None] | None] = ContextVar("on_failure", default=None)


class Assessed(NamedTuple):
    report: Report
    actual: Array
    # None where it was computed at a sample only.
    expected: Array | None
    # Of a failure in which every element was judged: the rules and aids that say which were rejected.
    solution: Reference | None = None


@contextmanager
def undiagnosed() -> Iterator[None]:
    """For reports whose findings nobody will read."""
    token = _diagnosing.set(False)
    try:
        yield
    finally:
        _diagnosing.reset(token)


@contextmanager
def on_failure(listener: Callable[[Assessed], None]) -> Iterator[None]:
    """The listener hears of each failed output before it is diagnosed, and may hear of it again later."""
    token = _on_failure.set(listener)
    try:
        yield
    finally:
        _on_failure.reset(token)


def announce_failures(outputs: Iterable[Assessed]) -> None:
    for output in outputs:
        if output.report.failed and (listener := _on_failure.get()):
            listener(output)


def against_tensor(actual: Array, layout: Layout, solution: Reference, selection: Selection) -> Assessed:
    def at(index: Index | None) -> Reference:
        return solution if index is None else reference_at(solution, index)

    return _assess(actual, layout, at, selection)._replace(expected=solution.expected)


def against_op(
    actual: Array,
    layouts: Mapping[str, Layout],
    bound_op: BoundOp,
    inputs: Tensors,
    rules: Sequence[Rule],
    selection: Selection,
) -> Assessed:
    """`layouts` has each input's, and the output's as `out`."""
    strides = {name: layout.strides for name, layout in layouts.items()}
    request = ReferenceRequest(dtype_of(actual), strides, bound_op.precision, selection.elements_to_validate)

    def at(index: Index | None) -> Reference:
        held = index and tuple(map(np.asarray, index))
        return compute_reference(bound_op, inputs, rules, replace(request, index=held))

    return _assess(actual, layouts["out"], at, selection, OpCall(bound_op, inputs, rules, request))


@keep_subnormals()
def _assess(
    actual: Array,
    layout: Layout,
    solution_at: Callable[[Index | None], Reference],
    selection: Selection,
    posed: OpCall | None = None,
) -> Assessed:
    sample = Sample.of(layout, selection.elements_to_validate)
    if sample.step == 0:
        nothing = np.empty(0, actual.dtype)
        report = replace(judge(nothing, nothing, [NoCheck()], {}), shape=actual.shape, sampling={"step": 0})
        warning = Caveat("sampled", "elements_to_validate is 0, so no element was judged.")
        return Assessed(replace(report, warnings=[warning]), actual, None)
    solution = solution_at(sample.index)
    judged = actual if sample.index is None else lazy_take(actual, sample.index)
    with np.errstate(all="ignore"):
        fitted = [rule.fit(ComparedTensors(judged, solution.expected)) for rule in solution.rules]
    solution = solution._replace(rules=fitted)
    report = judge(actual, *solution, index=sample.index)
    report = withhold_vacuous_pass(report, solution, posed, sample.index)
    if sample.index is not None:
        message = (
            f"Only {report.stats.count:,} of {actual.size:,} elements were judged: one in {sample.step:,}."
        )
        report = replace(report, sampling={"step": sample.step}).with_warning("sampled", message)
    if report.failed and _diagnosing.get():
        whole = (solution.expected, solution) if sample.index is None else (None, None)
        announce_failures([Assessed(report, actual, *whole)])
        progress.begin("diagnosing its failure")
        report = _diagnosed(report, actual, solution, sample.index, posed)
    if selection.wants_listing:
        report = replace(report, listing=pointwise_listing(judged, solution, sample, selection))
    if sample.index is not None:
        return Assessed(report, actual, None)
    return Assessed(report, actual, solution.expected, solution if report.failed else None)


def _diagnosed(
    report: Report, actual: Array, solution: Reference, index: Index | None, posed: OpCall | None
) -> Report:
    # Imported here, so that a passing case does not pay for it.
    from ulpwatch.diagnose.failure import Failure
    from ulpwatch.diagnose.findings import diagnose

    return replace(report, findings=diagnose(Failure(report, actual, solution, index), posed))
