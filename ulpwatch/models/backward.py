"""Judges each call's share of the backward pass, on the upstream gradients that it really got."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from ulpwatch.kernel_calls import gradient_name, gradients, upstream_gradient
from ulpwatch.models.blame import MOST_DIAGNOSED
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.modules import after_hooks
from ulpwatch.models.recording import PortCall, Recording, Stored
from ulpwatch.models.replay import Operand, Replay
from ulpwatch.models.verdicts import (
    Judge,
    Verdict,
    by_name,
    describe,
    given_to_replay,
    unchecked,
    weights_of,
    why_unmodelled,
)
from ulpwatch.models.weights import Weight
from ulpwatch.report.model import Finding
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array, widen
from ulpwatch.tensors.rounding import round_to
from ulpwatch.tracing.steps import UnmodelledError


class _Piece(NamedTuple):
    """Where a weight of the reference lies in a parameter of the port, which may join or transpose some."""

    parameter: int
    is_transposed: bool = False
    axis: int = 0
    start: int = 0

    def cut(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        tensor = tensor.T if self.is_transposed else tensor
        if not shape:
            return tensor
        return tensor[(slice(None),) * self.axis + (slice(self.start, self.start + shape[self.axis]),)]


def backward_verdicts(root: Call, judge: Judge, recording: Recording) -> Iterator[Verdict]:
    """In the order in which the calls' backward passes finish."""
    boundaries = {call for call in root.finished() if _has_own_gradients(call)}
    if root not in boundaries:
        reason = "The port differentiates an input or an output that the reference does not have."
        yield replace(unchecked(root, "the gradients", root.main_port.array, reason), backward=True)
        return
    budget = MOST_DIAGNOSED
    for call in (x for x in _backwards(root) if x in boundaries):
        verdict = _judged(call, boundaries, judge, recording, diagnoses=bool(budget))
        if verdict:
            budget -= bool(budget and verdict.report.failed)
            yield replace(verdict, backward=True)


def _backwards(call: Call) -> Iterator[Call]:
    for child in reversed(call.children):
        yield from _backwards(child)
    yield call


def _judged(
    call: Call, boundaries: Collection[Call], judge: Judge, recording: Recording, diagnoses: bool
) -> Verdict | None:
    """None if the call's own code passes no gradient to anything."""
    assert call.port
    children = list(_nearest(call, boundaries))
    seeds, found = _gradients_of(call, outputs=True), _gradients_of(call, outputs=False)
    for child in children:
        seeds |= _gradients_of(child, outputs=False)
        found |= _gradients_of(child, outputs=True)
    replay = Replay(call, judge.weights, judge.opened, boundaries=boundaries, wanted=seeds)
    try:
        probe = replay.probe()
    except (UnmodelledError, RuntimeError) as error:
        return unchecked(call, "the gradients", call.main_port.array, why_unmodelled(error))
    # Each gradient's name, with the operands whose gradients add up to it, and the port's.
    groups: dict[str, list[Operand]] = {}
    actuals: dict[str, Callable[[], Array]] = {}
    for slot, gradient in found.items():
        if gradient:
            name = f"the gradient of {describe(slot, call)}"
            groups[name], actuals[name] = [slot], gradient.array
    terms: dict[int, list[Stored]] = {}
    for port in _own_port_calls(call.port, {x.port for x in children}):
        for parameter, term in port.weight_gradients.items():
            terms.setdefault(parameter, []).append(term)
    parameters = {name: x for name, x in recording.parameters.items() if id(x) in terms}
    pieces = _pieces(weights_of(probe), parameters)
    for piece, tied in pieces.items():
        name = f"the gradient of {tied[0].name}"
        groups[name], actuals[name] = [*tied], partial(_total, terms.get(piece.parameter, []), piece, tied[0])
    others = _unknown(parameters, pieces, judge.weights)
    untrained = {
        f"the gradient of {x.name}": x for x in _untrained(weights_of(probe), pieces, recording, bool(others))
    }
    for name, weight in untrained.items():
        groups[name], actuals[name] = [weight], partial(_total, [], _Piece(0), weight)
    # The parameters that either side hooks, with their whole gradients before that.
    hooked: dict[str, Weight] = {}
    totals: dict[str, Array] = {}
    for piece, (weight, *_) in pieces.items():
        before, after = recording.totals.get(piece.parameter, (None, None))
        if before and after and (after is not before or weight.own._backward_hooks):
            name = f"the gradient of {weight.name} after its hooks"
            hooked[name], actuals[name] = weight, partial(_total, [after], piece, weight)
            totals[_unhooked(weight)] = _total([before], piece, weight)
    leaves = [x for group in groups.values() for x in group]
    operands = by_name(dict.fromkeys([*probe.operands, *leaves]))
    upstream = {gradient_name(describe(slot, call)): slot for slot in probe.results}

    def function(tensors: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: tensors[name] for name, x in operands.items() if x in leaves}
        # Copies, since autograd refuses to change a leaf in place.
        results = replay.results(
            given_to_replay(operands, tensors | {name: x.clone() for name, x in inputs.items()})
        )
        outputs = {name: results[slot] for name, slot in upstream.items() if slot in results}
        each = gradients(outputs, {name: tensors[name] for name in outputs}, inputs)
        of = {operands[name]: each[gradient_name(name)] for name in inputs}
        sums = {name: sum((of[x] for x in rest), of[first]) for name, (first, *rest) in groups.items()}
        return sums | {name: after_hooks(x.own, tensors[_unhooked(x)]) for name, x in hooked.items()}

    verdict = None
    if groups:
        values = {name: _upstream(name, slot, seeds[slot]) for name, slot in upstream.items()}
        verdict, _ = judge.judged(
            call, function, operands, values | totals, actuals, next(iter(groups)), diagnoses, leaves
        )
    if verdict and verdict.report.failed:
        return _as_untrained(verdict, untrained[verdict.tensor]) if verdict.tensor in untrained else verdict
    if others:
        reason = (
            f"The reference has no weight with the values of {others[0]}, so its gradient cannot be checked."
        )
        return unchecked(call, f"the gradient of {others[0]}", call.main_port.array, reason)
    if not recording.modules and (hidden := [x.name for x in weights_of(probe) if _is_trained(x)]):
        reason = f"The port is no module, so it does not show the gradient of {hidden[0]}."
        return unchecked(call, f"the gradient of {hidden[0]}", call.main_port.array, reason)
    return verdict


def _unhooked(weight: Weight) -> str:
    return f"the whole gradient of {weight.name}"


def _unknown(
    parameters: Mapping[str, Tensor], pieces: Mapping[_Piece, list[Weight]], weights: list[Weight]
) -> list[str]:
    """The port's parameters that hold values which no weight of the reference accounts for."""
    covered = Counter({id(x.port): x.tensor.numel() for x in weights if x.differs and not x.has_other_class})
    for piece, tied in pieces.items():
        covered[piece.parameter] += tied[0].tensor.numel()
    return [name for name, x in parameters.items() if covered[id(x)] < x.numel()]


def _is_trained(weight: Weight) -> bool:
    return weight.is_parameter and weight.own.requires_grad


def _untrained(
    weights: list[Weight], pieces: Mapping[_Piece, list[Weight]], recording: Recording, has_unknown: bool
) -> Iterator[Weight]:
    """The weights that only the reference trains. An unknown parameter may stand for one not found."""
    found = {id(x.own) for tied in pieces.values() for x in tied}
    for weight in (x for x in weights if recording.modules and _is_trained(x) and id(x.own) not in found):
        if not (has_unknown or (weight.port is not None and weight.port.requires_grad)) or (
            isinstance(weight.port, Parameter) and not weight.port.requires_grad
        ):
            yield weight


def _as_untrained(verdict: Verdict, weight: Weight) -> Verdict:
    message = (
        f"The port computes no gradient for {weight.name}, and the reference does. If it is frozen on "
        "purpose, freeze it in the reference too."
    )
    return replace(verdict, report=replace(verdict.report, findings=[Finding("missing_result", message)]))


def _pieces(weights: list[Weight], parameters: Mapping[str, Tensor]) -> dict[_Piece, list[Weight]]:
    """The weights whose gradients the port computes. Tied ones share a piece."""
    pieces: dict[_Piece, list[Weight]] = {}
    owners = {id(x): name.rpartition(".")[0] for name, x in parameters.items()}
    # For each of the reference's modules, the port's module that holds its matrix, and where that starts.
    beside: dict[str, tuple[str | None, int]] = {}
    for weight in sorted((x for x in weights if x.is_parameter), key=lambda x: -x.tensor.ndim):
        # A weight that is computed, as by a weight norm, is no parameter.
        if weight.port is not None and weight.port.is_leaf and not weight.differs:
            places = [_Piece(id(weight.port))] if weight.port.requires_grad else []
        else:
            places = [x for parameter in parameters.values() for x in _places(weight, parameter)]
        if len(places) > 1:
            # A constant one, such as a bias of zeros, fits many places.
            places = [x for x in places if (owners[x.parameter], x.start) == beside.get(weight.module_name)]
        if len(places) == 1:
            pieces.setdefault(places[0], []).append(weight)
            beside.setdefault(weight.module_name, (owners.get(places[0].parameter), places[0].start))
    return pieces


def _places(weight: Weight, parameter: Tensor) -> Iterator[_Piece]:
    wanted = weight.own.detach().to(parameter)
    for is_transposed in (False, True)[: 1 + (parameter.ndim == 2)] if parameter.ndim == wanted.ndim else ():
        held = parameter.detach().T if is_transposed else parameter.detach()
        axes = [axis for axis, size in enumerate(held.shape) if size != wanted.shape[axis]] or [0]
        if len(axes) > 1 or not wanted.numel() or not wanted.ndim:
            continue
        firsts = held.movedim(axes[0], 0).reshape(held.shape[axes[0]], -1)[:, 0]
        for start in (firsts == wanted.flatten()[0]).nonzero().flatten().tolist():
            piece = _Piece(id(parameter), is_transposed, axes[0], start)
            if piece.cut(parameter.detach(), wanted.shape).equal(wanted):
                yield piece


def _total(terms: list[Stored], piece: _Piece, weight: Weight) -> Array:
    shape = tuple(weight.tensor.shape)
    parts: list[Array] = [piece.cut(x.array(), shape) for x in terms]
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype if parts else as_array(weight.tensor).dtype
    return round_to(sum(map(widen, parts), np.zeros(shape)), dtype)


def _has_own_gradients(call: Call) -> bool:
    """Whether the port's gradients enter and leave the call only through tensors that the reference has."""
    port = call.port
    if not (port and call.main_output and port.output_gradients):
        return False
    for recorded, slots in ((port.argument_gradients, call.inputs), (port.output_gradients, call.outputs)):
        paired = {x.port_path for x in slots.values() if x.port}
        if any(x and path not in paired and x.array().any() for path, x in recorded.items()):
            return False
    return True


def _gradients_of(call: Call, outputs: bool) -> dict[Slot, Stored | None]:
    assert call.port
    recorded = call.port.output_gradients if outputs else call.port.argument_gradients
    slots = call.outputs if outputs else call.inputs
    return {x: recorded[x.port_path] for x in slots.values() if x.port and x.port_path in recorded}


def _nearest(call: Call, boundaries: Collection[Call]) -> Iterator[Call]:
    for child in call.children:
        yield from [child] if child in boundaries else _nearest(child, boundaries)


def _own_port_calls(port: PortCall, others: Collection[PortCall | None]) -> Iterator[PortCall]:
    yield port
    for child in port.children:
        yield from () if child in others else _own_port_calls(child, others)


def _upstream(name: str, slot: Slot, recorded: Stored | None) -> Array:
    """Where the port passes no gradient on, a seeded one shows whether the reference would."""
    assert slot.port
    return recorded.array() if recorded else upstream_gradient(name, slot.shape, slot.port.dtype.name)
