"""Judges one call's own code, forwards or backwards, with the tolerance that its replay derives."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpwatch.error_model.precision import Precision
from ulpwatch.execution.check import CheckedOutput, check_output, without_diagnosis
from ulpwatch.execution.function_check import check_function, function_plan, without_verdict
from ulpwatch.function_reference import LocalReference
from ulpwatch.kernel_calls import gradient_name, gradients, upstream_gradient
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.live import MASKED_BELOW
from ulpwatch.models.recording import PortCall, Stored
from ulpwatch.models.replay import Operand, Probe, Replay, array_of
from ulpwatch.models.weights import Weight
from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array, Tensors, dtype_of, is_integer, widen
from ulpwatch.tensors.rounding import round_to
from ulpwatch.tracing.function import Function, TracedFunction
from ulpwatch.tracing.steps import UnmodelledError, Value

if TYPE_CHECKING:
    from ulpwatch.diagnose.failure import Elements
    from ulpwatch.diagnose.hypothesis import Hypothesis

# A full heatmap takes a megabyte, and a model has hundreds of parts.
_HEATMAP_CELLS = 64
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
    failing: list[Slot] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    # The calls whose code computed something for it, and the one whose step explains its failure.
    scopes: Collection[str] = ()
    culprit: str = ""

    def __post_init__(self) -> None:
        if self.checked is None and self.report.stats.count:
            self.report = replace(self.report, heatmap=self.report.heatmap.coarsened(_HEATMAP_CELLS))


@dataclass
class Judge:
    """Has the reference's weights installed while it works."""

    weights: list[Weight]
    precision: Precision
    is_inexact: bool
    opened: set[Call] = field(default_factory=set)

    def forward(self, call: Call, diagnoses: bool = False, overrides: Mapping[str, Any] = {}) -> Verdict:
        replay = Replay(call, self.weights, self.opened, overrides)
        return self._forward(replay, {}, diagnoses)

    def whole(self, root: Call, outputs: Mapping[Slot, Stored]) -> Verdict:
        """Judges these outputs of the whole model, with nothing from between its modules."""
        replay = Replay(root, self.weights, self.opened, boundaries=[root], wanted=outputs)
        return self._forward(replay, outputs, diagnoses=True)

    def _forward(self, replay: Replay, others: Mapping[Slot, Stored], diagnoses: bool) -> Verdict:
        call, main = replay.target, replay.target.main_output
        assert main
        stored = {**others}

        def port(slot: Slot) -> Stored:
            found = stored.get(slot, slot.port)
            assert found
            return found

        try:
            probe = replay.probe()
            slots = {
                _describe(x, call): x for x, value in probe.results.items() if not _is_copy(value, port(x), x)
            }
            replay.wanted = set(slots.values())
            probe.results.clear()
        except UnmodelledError as error:
            return unchecked(call, _describe(main, call), port(main).array, str(error))
        if not slots:
            actual = port(main).array()
            report = compared(actual, actual).report
            return Verdict(
                call, _describe(main, call), report, 0.0, port(main).array, weights=_weights(probe)
            )
        operands = _named(probe.operands)

        def function(tensors: dict[str, Any]) -> dict[str, Any]:
            results = replay.results({x: tensors[name] for name, x in operands.items()})
            return {name: results[slot] for name, slot in slots.items() if slot in results}

        # The output stands for the call, or else the last value that its code computed.
        usual = next((name for name, x in slots.items() if x is main), list(slots)[-1])
        actuals = {name: port(slot).array for name, slot in slots.items()}
        verdict, failing = self._judged(call, function, operands, {}, actuals, usual, diagnoses)
        return replace(
            verdict, failing=[slots[x] for x in failing], weights=_weights(probe), scopes=probe.scopes
        )

    def backward(self, call: Call, boundaries: Collection[Call], diagnoses: bool = False) -> Verdict | None:
        """None if the call's own code passes no gradient to anything."""
        children = list(_nearest(call, boundaries))
        seeds = _gradients_of(call, "outputs") | {
            k: x for y in children for k, x in _gradients_of(y, "inputs").items()
        }
        found = _gradients_of(call, "inputs") | {
            k: x for y in children for k, x in _gradients_of(y, "outputs").items()
        }
        replay = Replay(call, self.weights, self.opened, boundaries=boundaries, wanted=seeds)
        actuals = {f"the gradient of {_describe(x, call)}": y.array for x, y in found.items() if y}
        try:
            probe = replay.probe()
        except UnmodelledError as error:
            each = (unchecked(call, *x, str(error)) for x in actuals.items())
            return next((replace(x, backward=True) for x in each), None)
        groups: dict[str, list[Operand]] = {
            name: [x] for name, x in zip(actuals, filter(found.get, found), strict=True)
        }
        assert call.port
        ports = list(_own_port_calls(call.port, {x.port for x in children}))
        tied: dict[int, list[Weight]] = {}
        for weight in _weights(probe):
            if weight.port is not None and weight.port.requires_grad and not weight.differs:
                tied.setdefault(id(weight.port), []).append(weight)
        for group in tied.values():
            name = f"the gradient of {group[0].name}"
            groups[name], actuals[name] = [*group], _weight_gradient(group[0], ports)
        if not groups:
            return None
        leaves = [x for group in groups.values() for x in group]
        operands = _named(dict.fromkeys([*probe.operands, *leaves]))
        upstream = {gradient_name(_describe(slot, call)): slot for slot in probe.results}

        def function(tensors: dict[str, Any]) -> dict[str, Any]:
            inputs = {name: tensors[name] for name, x in operands.items() if x in leaves}
            # Copies, since autograd refuses to change a leaf in place.
            given = {
                x: tensors[name].clone() if name in inputs else tensors[name] for name, x in operands.items()
            }
            results = replay.results(given)
            outputs = {name: results[slot] for name, slot in upstream.items() if slot in results}
            each = gradients(outputs, {name: tensors[name] for name in outputs}, inputs)
            of = {operands[name]: each[gradient_name(name)] for name in inputs}
            return {name: sum((of[x] for x in rest), of[first]) for name, (first, *rest) in groups.items()}

        values = {name: _upstream(name, slot, seeds[slot]) for name, slot in upstream.items()}
        verdict, _ = self._judged(
            call, function, operands, values, actuals, next(iter(groups)), diagnoses, leaves
        )
        return replace(verdict, backward=True, weights=_weights(probe))

    def _judged(
        self,
        call: Call,
        function: Function,
        operands: Mapping[str, Operand],
        upstream: Tensors,
        readers: Mapping[str, Callable[[], Array]],
        usual: str,
        diagnoses: bool,
        leaves: Collection[Operand] = (),
    ) -> tuple[Verdict, list[str]]:
        """Also gives the names of the tensors that failed. `usual` stands for the call if none did."""
        inputs = {name: array_of(x) for name, x in operands.items()} | dict(upstream)
        inexact = [name for name, x in operands.items() if self._is_inexact(x)]
        actuals = {name: read() for name, read in readers.items()}
        requires_grad = [name for name, x in operands.items() if x in leaves]
        try:
            traced = TracedFunction(function, inputs, "torch", requires_grad, call.module.forward, inexact)
        except UnmodelledError as error:
            return unchecked(call, usual, readers[usual], str(error)), []
        reference = _Explained(traced, upstream)
        dtypes = [dtype_of(x) for x in inputs.values()]
        with nullcontext() if diagnoses else without_diagnosis():
            checked = check_function(function_plan(actuals), reference, actuals, self.precision, dtypes)
        failing = [name for name, x in checked.items() if x.report.failed]
        shown = next(iter([*failing, *(name for name, x in checked.items() if not x.report)]), usual)
        output, hypothesis = checked[shown], reference.found.get(shown)
        is_cause = hypothesis and any(hypothesis.clause[1:] in x.message for x in output.report.findings[:2])
        own_error = None if output.expected is None else relative_error(output.actual, output.expected)
        verdict = Verdict(
            call, shown, output.report, own_error, readers[shown], output if diagnoses else None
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
        self.found: dict[str, Hypothesis | None] = {}

    def explain(self, name: str, elements: "Elements") -> "Hypothesis | None":
        self.found[name] = super().explain(name, elements)
        return self.found[name]


def compared(actual: Array, expected: Array) -> CheckedOutput:
    """The two must be equal."""
    plan = function_plan({"out": actual}, _EXACT)
    return check_output(plan, plan.main, actual, {}, Reference(expected, plan.main.rules, {}))


def relative_error(actual: Array, expected: Array) -> float | None:
    """The RMS error over the reference's RMS, without masked elements."""
    with np.errstate(all="ignore"):
        wanted, error = widen(expected), np.abs(widen(actual) - widen(expected))
        usable = np.isfinite(wanted) & ~((wanted.real < MASKED_BELOW) & (widen(actual).real < MASKED_BELOW))
        error = np.where(np.isnan(error), np.inf, error)
        size = np.linalg.norm(wanted[usable])
        return float(np.linalg.norm(error[usable]) / size) if size else None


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
    if is_result or actual.dtype.kind == "c" or not (masked := value.data < MASKED_BELOW).any():
        return False
    return bool(
        (widen(actual)[masked] < MASKED_BELOW).all()
        and not (value.data[~masked].any() or actual[~masked].any())
    )


def _describe(slot: Slot, target: Call | None = None) -> str:
    call = slot.call
    kinds = {"the output": call.outputs, "the input": call.inputs, "the updated": call.changes | call.buffers}
    kind, path = next(
        ((kind, path) for kind, x in kinds.items() for path in x if x[path] is slot),
        ("the input", slot.port_path),
    )
    words = f"{kind} {path}".strip() if len(kinds[kind]) > 1 or kind == "the updated" else kind
    return words if call is target else f"{words} of {call.name}"


def _named(operands: Collection[Operand]) -> dict[str, Operand]:
    return {x.name if isinstance(x, Weight) else _describe(x): x for x in operands}


def _weights(probe: Probe) -> list[Weight]:
    return [x for x in probe.operands if isinstance(x, Weight)]


def has_own_gradients(call: Call) -> bool:
    """Whether the port's gradients enter and leave the call only through tensors that the reference has."""
    port = call.port
    if not (port and call.main_output and port.output_gradients):
        return False
    for recorded, slots in ((port.argument_gradients, call.inputs), (port.output_gradients, call.outputs)):
        paired = {x.port_path for x in slots.values() if x.port}
        if any(x and path not in paired and x.array().any() for path, x in recorded.items()):
            return False
    return True


def _gradients_of(call: Call, side: str) -> dict[Slot, Stored | None]:
    assert call.port
    recorded = call.port.output_gradients if side == "outputs" else call.port.argument_gradients
    return {
        x: recorded[x.port_path] for x in getattr(call, side).values() if x.port and x.port_path in recorded
    }


def _nearest(call: Call, boundaries: Collection[Call]) -> Iterator[Call]:
    for child in call.children:
        yield from [child] if child in boundaries else _nearest(child, boundaries)


def _own_port_calls(port: PortCall, others: Collection[PortCall | None]) -> Iterator[PortCall]:
    yield port
    for child in port.children:
        yield from () if child in others else _own_port_calls(child, others)


def _weight_gradient(weight: Weight, ports: list[PortCall]) -> Callable[[], Array]:
    terms = [x.weight_gradients[id(weight.port)] for x in ports if id(weight.port) in x.weight_gradients]

    def total() -> Array:
        like = as_array(weight.tensor)
        return round_to(sum((widen(x.array()) for x in terms), np.zeros(like.shape)), like.dtype)

    return terms[0].array if len(terms) == 1 else total


def _upstream(name: str, slot: Slot, recorded: Stored | None) -> Array:
    """Where the port passes no gradient on, a seeded one shows whether the reference would."""
    assert slot.port
    return recorded.array() if recorded else upstream_gradient(name, slot.shape, slot.port.dtype.name)
