"""One call's own code as a function of tensors that the port really had.

The reference's module runs, but its children do not: each returns what the port's child returned. Where the
port did not show a tensor that is needed, the code that computes it runs too.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.modules import (
    attributes_restored,
    call_with,
    has_state,
    held_state,
    intercepted,
    leaves,
    map_leaves,
    named_arguments,
    refill,
    with_numbers_as_tensors,
)
from ulpwatch.models.recording import Stored
from ulpwatch.models.weights import Weight, installed
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tracing import torch_tensors
from ulpwatch.tracing.steps import SCOPE, Run, Value

# What a replay computes from: a tensor of the port, or a weight.
Operand = Slot | Weight


class _Needed(BaseException):
    """The code read a tensor that the port did not show. No `except Exception` in that code can hide it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


class _Finished(BaseException):
    """The call under test has returned, so the rest of its ancestors' code need not run."""


class Probe(NamedTuple):
    """What one exact run shows."""

    # The value that the code gives each slot. None if that is the port's own tensor, passed on.
    results: dict[Slot, Value | None]
    operands: list[Operand]
    # The calls whose code computed something.
    scopes: set[str]


@dataclass
class Replay:
    """`opened` holds the calls whose code has to run. It only grows, and all replays of a model share it."""

    target: Call
    weights: list[Weight]
    opened: set[Call]
    # Arguments that the target gets in place of the reference's.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # If given, only these calls take and give the port's tensors, and all others run.
    boundaries: Collection[Call] | None = None
    # If given, only these slots are computed.
    wanted: Collection[Slot] | None = None
    # The call from which the code runs: the target, or the nearest ancestor with the arguments that it needs.
    start: Call = field(init=False)

    def __post_init__(self) -> None:
        self.start = self.target

    def probe(self) -> Probe:
        """Finds which code has to run, and what it reads."""
        while True:
            try:
                return self._probed()
            except _Needed as needed:
                self._provide(needed.slot)

    def _provide(self, slot: Slot) -> None:
        if slot.call is self.start:
            assert self.start.parent, "the root's inputs are all known"
            self.start = self.start.parent
        else:
            assert slot.call not in self.opened, "an opened call computes its own results"
            self.opened.add(slot.call)

    def _probed(self) -> Probe:
        walk, results = _Walk(self, {}), dict[Slot, Tensor | None]()
        weights = {id(x.tensor): x for x in self.weights}
        run = _ProbeRun(lambda tensor: walk.origin_of(tensor) or weights.get(id(tensor)))

        def function(_: object) -> dict[str, Tensor]:
            results.update(walk.run())
            return {str(id(slot)): x for slot, x in results.items() if x is not None}

        values = torch_tensors.evaluate(function, {}, run, ())
        return Probe({slot: values.get(str(id(slot))) for slot in results}, list(run.operands), run.scopes)

    def results(self, operands: Mapping[Operand, Tensor]) -> dict[Slot, Tensor | None]:
        """Runs the code on these stand-ins for the probe's operands."""
        with installed({x: tensor for x, tensor in operands.items() if isinstance(x, Weight)}):
            return _Walk(self, operands).run()

    def is_boundary(self, call: Call) -> bool:
        return call in self.boundaries if self.boundaries is not None else call.main_output is not None


def array_of(operand: Operand) -> Array:
    if isinstance(operand, Weight):
        return as_array(operand.tensor)
    stored = operand.port or operand.exact
    assert stored
    return stored.array()


class _ProbeRun(Run):
    def __init__(self, origin_of: Callable[[object], Operand | None]) -> None:
        super().__init__()
        self._origin_of = origin_of
        self.operands: dict[Operand, None] = {}
        self.scopes: set[str] = set()

    def note_outside(self, tensor: object) -> None:
        operand = self._origin_of(tensor)
        if isinstance(operand, Slot) and not (operand.port or operand.exact):
            raise _Needed(operand)
        if operand:
            self.operands[operand] = None

    def results(self, step: Any) -> list[Array]:
        self.scopes.add(step.site.scope)
        return super().results(step)


class _Walk:
    """One run of a replay."""

    def __init__(self, replay: Replay, operands: Mapping[Operand, Tensor]) -> None:
        self._replay, self._target, self._operands = replay, replay.target, operands
        self._path = {replay.target, *replay.target.ancestors()}
        # Each call that is running, with the children that it has not yet called.
        self._running: list[tuple[Call, list[Call]]] = []
        self._tensors: dict[Slot, Tensor] = {}
        # The tensors that this run made for slots, by their `id`, with their versions then.
        self._origins: dict[int, tuple[Slot, Tensor, int]] = {}
        self._results: dict[Slot, Tensor | None] = {}
        self._undo = ExitStack()

    def origin_of(self, tensor: object) -> Slot | None:
        return self._origins[id(tensor)][0] if id(tensor) in self._origins else None

    def run(self) -> dict[Slot, Tensor | None]:
        start = self._replay.start
        with intercepted({x.module for x in start.finished()}, self._intercept), self._undo:
            try:
                self._execute(start, start.module._call_impl, self._filled(start.arguments))
            except _Finished:
                return self._results
        raise LookupError(f"the reference did not call {self._target.name} again")

    def _intercept(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        waiting = self._running[-1][1]
        call = next((x for x in waiting if x.module is module), None)
        arguments = named_arguments(module, args, kwargs)
        given = leaves(arguments)
        if call:
            waiting.remove(call)
        # At a tie the code may take another branch than the port. That branch has nothing to compare with.
        if call is None or {path: x.shape for path, x in call.inputs.items()} != {
            p: x.shape for p, x in given.items()
        }:
            self._running.append((self._running[-1][0], []))
            try:
                return run(*args, **kwargs)
            finally:
                self._running.pop()
        replay, is_owned = self._replay, self._owns_code
        is_boundary = replay.is_boundary(call)
        uses_port = is_boundary or replay.boundaries is None
        inputs = call.inputs
        for path, slot in inputs.items():
            if slot.port and uses_port:
                if is_owned:
                    self._emit(slot, given[path])
            else:
                self._tensors[slot] = given[path]
        arguments = map_leaves(arguments, lambda path, _: self._tensor(inputs[path]), in_place=True)
        if call in self._path or call in replay.opened or (not is_boundary and (is_owned or not uses_port)):
            output = self._execute(call, run, arguments)
            output = self._with_port_values(call.output, output, uses_port)
            arguments = self._with_port_values(call.after, arguments, uses_port)
        else:
            output, changes = self._filled(call.output), call.changes
            for name, argument in arguments.items():
                if has_state(argument) or (isinstance(argument, list | dict) and changes):
                    refill(argument, self._filled(call.after[name]))
        for path, slot in leaves(call.after, Slot, objects=False).items():
            if path in given and slot is not inputs[path] and given[path] is not self._tensor(slot):
                given[path].copy_(self._tensor(slot))
        return output

    @property
    def _owns_code(self) -> bool:
        """Whether the code that is running is the target's own, or that of a child which the port lacks."""
        calls = (call for call, _ in reversed(self._running))
        return (
            next((x for x in calls if x is self._target or self._replay.is_boundary(x)), None) is self._target
        )

    def _execute(self, call: Call, run: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._undo.enter_context(attributes_restored([call.module]))
        if call is self._target:
            arguments |= map_leaves(self._replay.overrides, lambda _, x: self._tensor(x), Slot)
            for key, x in call.carried.items():
                setattr(call.module, key, self._tensor(x).clone() if isinstance(x, Slot) else x)
        self._running.append((call, list(call.children)))
        try:
            with _scoped(call), call.masked_rows or nullcontext():
                output = call_with(run, arguments, call.positional)
                if call is self._target:
                    self._emit_all(
                        call.outputs, leaves(output if call.parent else with_numbers_as_tensors(output))
                    )
                    self._emit_all(call.changes, leaves(arguments))
                    self._emit_all({x.port_path: x for x in call.buffers.values()}, held_state(call.module))
                    raise _Finished
        finally:
            self._running.pop()
        return output

    def _with_port_values(self, slots: Any, value: Any, uses_port: bool) -> Any:
        by_path = leaves(slots, Slot)

        def chosen(path: str, tensor: Tensor) -> Tensor:
            slot = by_path.get(path)
            if slot and not (slot.port and uses_port and slot.shape == tensor.shape):
                self._tensors[slot] = tensor
            return self._tensor(slot) if slot else tensor

        return map_leaves(value, chosen, in_place=True)

    def _filled(self, structure: Any) -> Any:
        return map_leaves(structure, lambda _, slot: self._tensor(slot), Slot)

    def _tensor(self, wanted: Slot) -> Tensor:
        slot = next((x for x in wanted.lineage() if x.port or x in self._tensors), wanted)
        if slot not in self._tensors:
            stored: Stored | None = slot.port or slot.exact
            with torch._C._DisableTorchDispatch():
                # Memory that nothing reads costs nothing.
                tensor = self._operands.get(slot)
                if tensor is None:
                    tensor = stored.tensor() if stored else torch.empty(slot.shape, dtype=slot.dtype)
            self._tensors[slot], self._origins[id(tensor)] = tensor, (slot, tensor, tensor._version)
        return self._tensors[slot]

    def _emit_all(self, slots: Mapping[str, Slot], tensors: Mapping[str, Tensor]) -> None:
        for path, slot in slots.items():
            if slot.port and path in tensors:
                self._emit(slot, tensors[path])

    def _emit(self, slot: Slot, tensor: Tensor) -> None:
        origin, _, version = self._origins.get(id(tensor), (None, None, None))
        is_passed_on = origin and origin.port is slot.port and version == tensor._version
        # A copy, since later code may change it in place.
        if slot not in self._results and (self._replay.wanted is None or slot in self._replay.wanted):
            self._results[slot] = None if is_passed_on and self._replay.wanted is None else tensor.clone()


@contextmanager
def _scoped(call: Call) -> Iterator[None]:
    """Names the call's steps, and gives them the port's mixed precision."""
    ports = [x.port for x in (call, *call.children) if x.port]
    dtype = next((x.autocast for x in ports if x.autocast), None)
    token = SCOPE.set(call.name)
    try:
        with torch.autocast("cpu", dtype, enabled=bool(dtype), cache_enabled=False) if ports else ExitStack():
            yield
    finally:
        SCOPE.reset(token)
