"""Judges one call's own code, with the tolerance that its replay derives."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ulpwatch.error_model.precision import Precision
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, check_output, without_diagnosis
from ulpwatch.execution.function_check import check_function, function_plan, without_verdict
from ulpwatch.execution.placement import on_device_first
from ulpwatch.function_reference import LocalReference
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.recording import Stored
from ulpwatch.models.replay import Operand, Probe, Replay, array_of
from ulpwatch.models.weights import Weight
from ulpwatch.reference import Reference
from ulpwatch.report.model import Finding, Report
from ulpwatch.report.model import Verdict as CheckVerdict
from ulpwatch.tensors.arrays import on_host
from ulpwatch.tensors.dtypes import MASKED_BELOW, Array, Tensors, dtype_of, is_integer, widen
from ulpwatch.tracing.function import Function, TracedFunction
from ulpwatch.tracing.steps import UnmodelledError, Value

if TYPE_CHECKING:
    from ulpwatch.diagnose.failure import Elements
    from ulpwatch.diagnose.hypothesis import Hypothesis

# A full heatmap takes a megabyte, and a model has hundreds of parts.
_HEATMAP_CELLS = 64
_MOST_MASK_VALUES = 3
# The lowest values of float16 and of the wider floats, with which scores are masked.
_LOWEST_HALF, _LOWEST_WIDE = -65504, -1e30
_EXACT = [{"rule": "exact"}]


@dataclass
class Verdict:
    """One call's tensors, judged. Only the one that stands for them all keeps its report."""

    call: Call
    # Words for that tensor, as in "the input x of mlp".
    tensor: str
    report: Report
    own_error: float | None
    # Reads the port's tensor again, so that it need not stay in memory.
    actual: Callable[[], Array]
    # Kept only by a diagnosis.
    checked: CheckedOutput | None = None
    backward: bool = False
    # The relative error of each tensor that failed.
    failing: dict[Slot, float] = field(default_factory=dict)
    weights: list[Weight] = field(default_factory=list)
    # The calls whose code computed something for it, and the one whose step explains its failure.
    scopes: Collection[str] = ()
    culprit: str = ""

    def __post_init__(self) -> None:
        if self.checked is None and self.report.stats.count:
            self.report = replace(self.report, heatmap=self.report.heatmap.coarsened(_HEATMAP_CELLS))


Verdicts = dict[Call, Verdict]


@dataclass
class Judge:
    """Has the reference's weights installed while it works."""

    weights: list[Weight]
    precision: Precision
    is_inexact: bool
    # The GPU on which to derive the tolerances, or None.
    device: Any
    opened: set[Call] = field(default_factory=set)

    def forward(self, call: Call, diagnoses: bool = False, overrides: Mapping[str, Any] = {}) -> Verdict:
        replay = Replay(call, self.weights, self.opened, overrides)
        return self._forward(replay, {}, diagnoses)

    def whole(self, root: Call, outputs: Mapping[Slot, Stored]) -> Verdict:
        """Judges these outputs of the whole model, with nothing from between its modules."""
        replay = Replay(root, self.weights, self.opened, boundaries=[root], wanted=outputs)
        return self._forward(replay, outputs, diagnoses=True)

    def _forward(self, replay: Replay, others: Mapping[Slot, Stored], diagnoses: bool) -> Verdict:
        call = replay.target
        inputs = (x for other in call.finished() if other is not call for x in other.inputs.values())
        main = call.main_output or next(x for x in inputs if x.port)
        stored = {**others}

        def port(slot: Slot) -> Stored:
            found = stored.get(slot, slot.port)
            assert found
            return found

        try:
            probe = replay.probe()
            slots = {
                describe(x, call): x for x, value in probe.results.items() if not _is_copy(value, port(x), x)
            }
            replay.wanted = set(slots.values())
            probe.results.clear()
        except (UnmodelledError, RuntimeError) as error:
            return unchecked(call, describe(main, call), port(main).array, why_unmodelled(error))
        if not slots:
            actual = port(main).array()
            report = compared(actual, actual).report
            return Verdict(
                call, describe(main, call), report, 0.0, port(main).array, weights=weights_of(probe)
            )
        operands = by_name(probe.operands)

        def function(tensors: dict[str, Any]) -> dict[str, Any]:
            results = replay.results(given_to_replay(operands, tensors))
            return {name: results[slot] for name, slot in slots.items() if slot in results}

        # The output stands for the call, or else the last value that its code computed.
        usual = next((name for name, x in slots.items() if x is main), list(slots)[-1])
        actuals = {name: port(slot).array for name, slot in slots.items()}
        verdict, failing = self.judged(call, function, operands, {}, actuals, usual, diagnoses)
        return replace(
            verdict,
            failing={slots[name]: x for name, x in failing.items()},
            weights=weights_of(probe),
            scopes=probe.scopes,
        )

    def judged(
        self,
        call: Call,
        function: Function,
        operands: Mapping[str, Operand],
        upstream: Tensors,
        readers: Mapping[str, Callable[[], Array]],
        usual: str,
        diagnoses: bool,
        leaves: Collection[Operand] = (),
    ) -> tuple[Verdict, dict[str, float]]:
        """Also gives the error of each tensor that failed. `usual` stands for the call if none did."""
        inputs = {name: array_of(x) for name, x in operands.items()} | dict(upstream)
        inexact = [name for name, x in operands.items() if self._is_inexact(x)]
        actuals = {name: read() for name, read in readers.items()}
        requires_grad = [name for name, x in operands.items() if x in leaves]
        dtypes = [dtype_of(x) for x in inputs.values()]
        reference: _Explained

        def check(inputs: Tensors, actuals: Tensors) -> CheckedOutputs:
            nonlocal reference
            traced = TracedFunction(function, inputs, "torch", requires_grad, call.module.forward, inexact)
            reference = _Explained(traced, upstream)
            with nullcontext() if diagnoses else without_diagnosis():
                return check_function(function_plan(actuals), reference, actuals, self.precision, dtypes)

        try:
            checked = on_device_first(check, inputs, actuals, device=None if diagnoses else self.device)
        except UnmodelledError as error:
            return unchecked(call, usual, readers[usual], str(error)), {}
        failing = {
            name: relative_error(x.actual, reference.outputs[name]) or math.inf
            for name, x in checked.items()
            if x.report.failed
        }
        shown = next(iter([*failing, *(name for name, x in checked.items() if not x.report)]), usual)
        output, hypothesis = checked[shown], reference.found.get(shown)
        is_cause = hypothesis and any(hypothesis.clause[1:] in x.message for x in output.report.findings[:2])
        own_error = (
            None if output.expected is None else relative_error(actuals[shown], on_host(output.expected))
        )
        verdict = Verdict(
            call, shown, output.report, own_error, readers[shown], output if diagnoses and failing else None
        )
        return replace(verdict, culprit=hypothesis.scope if hypothesis and is_cause else ""), failing

    def _is_inexact(self, operand: Operand) -> bool:
        if isinstance(operand, Weight):
            return operand.is_inexact
        return self.is_inexact and (
            operand.call.parent is not None or operand not in operand.call.inputs.values()
        )


class _Explained(LocalReference):
    """Remembers each explanation, for the call in which it lies."""

    def __init__(self, function: TracedFunction, upstream: Collection[str]) -> None:
        super().__init__(function, upstream)
        self.outputs = function.outputs
        self.found: dict[str, Hypothesis | None] = {}

    def explain(self, name: str, elements: "Elements") -> "Hypothesis | None":
        self.found[name] = super().explain(name, elements)
        return self.found[name]


def compared(actual: Array, expected: Array) -> CheckedOutput:
    """The two must be equal."""
    plan = function_plan({"out": actual}, _EXACT)
    return check_output(plan, plan.main, actual, {}, Reference(expected, plan.main.rules, {}))


def failed(verdict: Verdict, finding: Finding) -> Verdict:
    """The verdict with a failure that lies in no tensor's values."""
    check = CheckVerdict("structure", False, None, None, None, finding.cause, {}, {})
    return replace(
        verdict, report=replace(verdict.report, checks=[*verdict.report.checks, check], findings=[finding])
    )


def relative_error(actual: Array, expected: Array) -> float | None:
    """The RMS error over the reference's RMS, without masked elements."""
    with np.errstate(all="ignore"):
        wanted, error = widen(expected), np.abs(widen(actual) - widen(expected))
        usable = np.isfinite(wanted) & (wanted.real > _LOWEST_WIDE) & (wanted.real != _LOWEST_HALF)
        error = np.where(np.isnan(error), np.inf, error)
        size = np.linalg.norm(wanted[usable])
        return float(np.linalg.norm(error[usable]) / size) if size else None


def why_unmodelled(error: Exception) -> str:
    """One module that cannot be followed must not cost the others their verdicts."""
    is_ours = isinstance(error, UnmodelledError)
    return (
        str(error) if is_ours else f"On the port's tensors in float64, the reference raises {error!r:.300}."
    )


def unchecked(call: Call, tensor: str, read: Callable[[], Array], reason: str) -> Verdict:
    actuals = {tensor: read()}
    return Verdict(
        call, tensor, without_verdict(function_plan(actuals), actuals, reason)[tensor].report, None, read
    )


def _is_copy(value: Value | None, port: Stored, slot: Slot) -> bool:
    """Whether the code only moves values, and the port has the same. It then needs no tolerance."""
    if value is None:
        return True
    actual = port.array()
    if value.data.shape != actual.shape:
        raise UnmodelledError("The shape of the reference's output changes with rounding error.")
    exact = actual if is_integer(actual.dtype) else widen(actual) if value.raw else None
    if exact is not None and np.array_equal(value.data, exact, equal_nan=True):
        return True
    # Ports mask with -10,000, the dtype's lowest value or minus infinity.
    is_result = slot.call.parent is None
    return (
        not is_result
        and _is_mask(value.data)
        and _is_mask(actual)
        and np.array_equal(value.data == 0, actual == 0)
    )


def _is_mask(values: Array) -> bool:
    """Zeros, and a very low constant. Where two masks were added, there are a few such."""
    if values.dtype.kind == "c" or is_integer(values.dtype) or values.all():
        return False
    masked = widen(values[values != 0])
    return bool(masked.size and (masked < MASKED_BELOW).all() and np.unique(masked).size <= _MOST_MASK_VALUES)


def describe(slot: Slot, target: Call | None = None) -> str:
    call = slot.call
    kinds = {"the output": call.outputs, "the input": call.inputs, "the updated": call.changes | call.buffers}
    kind, path = next(
        ((kind, path) for kind, x in kinds.items() for path in x if x[path] is slot),
        ("the input", slot.port_path),
    )
    words = f"{kind} {path}".strip() if len(kinds[kind]) > 1 or kind == "the updated" else kind
    return words if call is target else f"{words} of {call.name}"


def given_to_replay(operands: Mapping[str, Operand], tensors: Mapping[str, Any]) -> dict[Operand, Any]:
    """What another module computed counts as computed, so that it may be narrowed to meet 16-bit weights."""
    given = {x: tensors[name] for name, x in operands.items()}
    if any(isinstance(x, Weight) and x.tensor.itemsize == 2 for x in given):
        given |= {x: y * 1 for x, y in given.items() if isinstance(x, Slot) and y.dtype == torch.float32}
    return given


def by_name(operands: Collection[Operand]) -> dict[str, Operand]:
    return {x.name if isinstance(x, Weight) else describe(x): x for x in operands}


def weights_of(probe: Probe) -> list[Weight]:
    return [x for x in probe.operands if isinstance(x, Weight)]
