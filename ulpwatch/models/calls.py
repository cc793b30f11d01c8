"""The reference's tree of calls, with the port's tensor beside each of its own."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ulpwatch.models.live import Inputs
from ulpwatch.models.masked_rows import MaskedRows
from ulpwatch.models.modules import (
    ROOT,
    SCALARS,
    Interceptor,
    call_with,
    copied,
    held_state,
    intercepted,
    is_wide_float,
    joined,
    leaves,
    map_leaves,
    named_arguments,
    named_modules,
    own_state,
    same_values,
    scalar_arguments,
    state_restored,
    with_numbers_as_tensors,
)
from ulpwatch.models.order import WaitingCalls, argument_paths
from ulpwatch.models.recording import PortCall, Recording, Stored, TensorStore
from ulpwatch.tensors.dtypes import Shape
from ulpwatch.tracing.torch_tensors import plain_ops


@dataclass(eq=False)
class Slot:
    """A tensor that one of the reference's calls takes or gives."""

    call: "Call"
    shape: Shape
    dtype: torch.dtype
    # The port's own, and its path in the port's call.
    port: Stored | None = None
    port_path: str = ""
    # The earlier slot whose very tensor the reference passes on here.
    source: "Slot | None" = None
    # Integers are exact, so the reference's can stand in for those that the port did not show.
    exact: Stored | None = None

    def lineage(self) -> Iterator["Slot"]:
        slot: Slot | None = self
        while slot:
            yield slot
            slot = slot.source


@dataclass(eq=False, repr=False)
class Call:
    """One call of one of the reference's modules. Its arguments and its output have slots for tensors."""

    module: Module
    # The module's name, and how often it was called before.
    module_name: str
    number: int
    parent: "Call | None"
    port: PortCall | None
    positional: int
    scalars: dict[str, Any]
    children: list["Call"] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    output: Any = None
    # The arguments as the call left them, and the module's own buffers that it changed.
    after: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Slot] = field(default_factory=dict)
    # Where an earlier call changed the module's buffers: their slots, and its numbers and flags by then.
    carried: dict[str, Any] = field(default_factory=dict)
    # The integers that it changed in its arguments, such as a cache's length, by the port's paths.
    counters: dict[str, int] = field(default_factory=dict)
    # How the port treats wholly masked rows of attention, if not as the reference does.
    masked_rows: MaskedRows | None = None

    @property
    def name(self) -> str:
        """The name of its part in the report."""
        return (self.module_name or ROOT) + (f" #{self.number + 1}" if self.number else "")

    @cached_property
    def inputs(self) -> dict[str, Slot]:
        return leaves(self.arguments, Slot)

    @cached_property
    def outputs(self) -> dict[str, Slot]:
        return leaves(self.output, Slot)

    @property
    def changes(self) -> dict[str, Slot]:
        """The tensors that it wrote into its arguments, such as a cache."""
        inputs = self.inputs
        return {path: x for path, x in leaves(self.after, Slot).items() if x is not inputs.get(path)}

    @property
    def main_output(self) -> Slot | None:
        """The first output that the port has too. A call without one is checked as a part of its parent."""
        return next((x for x in self.outputs.values() if x.port), None)

    @property
    def main_port(self) -> Stored:
        return next(x.port for x in self.outputs.values() if x.port)

    @property
    def is_judged(self) -> bool:
        """The root also answers for dumped inputs, if its own output was not dumped."""
        inputs = (x for call in self.finished() if call.parent for x in call.inputs.values())
        return bool(self.main_output) or (self.parent is None and any(x.port for x in inputs))

    def ancestors(self) -> Iterator["Call"]:
        call = self.parent
        while call:
            yield call
            call = call.parent

    def finished(self) -> Iterator["Call"]:
        """Its descendants and then itself, in the order in which they finished."""
        for child in self.children:
            yield from child.finished()
        yield self


def pair_calls(reference: Module, inputs: Inputs, recording: Recording, store: TensorStore) -> Call:
    """Runs the reference with the port's values between its modules, so that both take the same branches."""
    calls = dict(recording.calls)
    while True:
        pairing = _Pairing(reference, inputs, calls, recording.dtype, store)
        run_reference(reference, inputs, pairing.intercept)
        # A port that works in chunks, say, has calls that are not the reference's.
        uneven = [
            name for name, count in pairing.counts.items() if len(calls.get(name, [0] * count)) != count
        ]
        if not uneven:
            return pairing.root
        calls = {name: x for name, x in calls.items() if name not in uneven}


def run_reference(
    reference: Module, inputs: Inputs, interceptor: Interceptor, dtype: torch.dtype | None = None
) -> Any:
    """Takes the path that a traced run will, and leaves the reference unchanged.

    The inputs go to its device, and to its dtype unless another is given.
    """
    weight = next(filter(is_wide_float, reference.parameters()), None)
    device, dtype = (None, dtype) if weight is None else (weight.device, dtype or weight.dtype)
    with (
        plain_ops(),
        torch.no_grad(),
        state_restored(reference),
        intercepted(named_modules(reference), interceptor),
    ):
        args, kwargs = copied(inputs, device, dtype)
        return reference(*args, **kwargs)


class _Pairing:
    def __init__(
        self,
        reference: Module,
        inputs: Inputs,
        calls: Mapping[str, list[PortCall | None]],
        dtype: torch.dtype,
        store: TensorStore,
    ) -> None:
        # What the reference holds in the dtype of its weights, the port holds in its own.
        self._dtypes = {x.dtype: dtype for x in reference.parameters() if x.is_floating_point()}
        self._names, self._waiting, self._store = named_modules(reference), WaitingCalls(calls), store
        self._given = store.keep_all(leaves(named_arguments(reference, *inputs)))
        self._open: list[Call] = []
        # The latest slot of each tensor, and the tensor's version then.
        self._latest = WeakIdKeyDictionary()
        # The latest slot of each buffer that a call changed, and the values that it left there.
        self._left: dict[str, tuple[Slot, Tensor]] = {}
        self.counts: Counter[str] = Counter()
        self.root: Call

    def intercept(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments = named_arguments(module, args, kwargs)
        call = self._begin(module, len(args), arguments)
        port = call.port or PortCall({})
        port_path = argument_paths(list(arguments), port.names)
        originals = leaves(arguments, objects=False)

        def taken(path: str) -> tuple[Stored | None, str]:
            # The root's inputs are the user's, whatever the port calls them.
            return port.arguments.get(port_path(path)) if call.parent else self._given.get(path), port_path(
                path
            )

        call.arguments, arguments = self._paired(call, arguments, taken)
        before = {(path, id(x), _version(x)): x for path, x in leaves(arguments).items()}
        buffers, counters = (
            {name: x.clone() for name, x in held_state(module).items()},
            leaves(arguments, int),
        )
        try:
            returned = call_with(run, arguments, len(args))
        finally:
            self._open.pop()
        returned = returned if call.parent else with_numbers_as_tensors(returned)
        self._pair_buffers(call, buffers)
        call.counters = {
            port_path(path): x for path, x in leaves(arguments, int).items() if counters.get(path) != x
        }
        inputs, left = call.inputs, leaves(arguments)
        unchanged = {path: inputs[path] for path, x in left.items() if (path, id(x), _version(x)) in before}
        # The port need not return its result in place, just because the reference does.
        results = {id(x) for x in leaves(returned, objects=False).values()} & set(map(id, before.values()))
        output_path = _output_paths(leaves(returned), port.outputs)
        call.output, output = self._paired(
            call, returned, lambda path: (port.outputs.get(output_path(path)), output_path(path))
        )

        written = [path for path, x in port.after.items() if x is not port.arguments.get(path)]
        change_path = _output_paths([port_path(x) for x in left if x not in unchanged], written)

        def changed(path: str) -> tuple[Stored | None, str]:
            other = change_path(port_path(path))
            return None if id(left[path]) in results else port.after.get(other), other

        call.after, arguments = self._paired(call, arguments, changed, unchanged)
        for path, slot in leaves(call.after, Slot, objects=False).items():
            if path in originals and path not in unchanged:
                originals[path].copy_(leaves(arguments)[path])
                self._latest[originals[path]] = slot, _version(originals[path])
        return output

    def _begin(self, module: Module, positional: int, arguments: Mapping[str, Any]) -> Call:
        name, parent = self._names[module], self._open[-1] if self._open else None
        number = self.counts[name]
        self.counts[name] += 1
        port = self._waiting.take(name, arguments, next((x.port for x in self._open[::-1] if x.port), None))
        call = Call(module, name, number, parent, port, positional, scalar_arguments(module, arguments))
        for key, buffer in own_state(module).items():
            slot, left = self._left.get(joined(name, key), (None, buffer))
            if slot and slot.port and same_values(left, buffer):
                call.carried |= {k: x for k, x in vars(module).items() if isinstance(x, SCALARS)} | {
                    key: slot
                }
        if parent:
            parent.children.append(call)
        else:
            self.root = call
        self._open.append(call)
        return call

    def _pair_buffers(self, call: Call, before: Mapping[str, Tensor]) -> None:
        of_descendants = {name for other in call.finished() for name in other.buffers}
        for name, buffer in held_state(call.module).items():
            whole = joined(call.module_name, name)
            if whole not in of_descendants and not (name in before and same_values(before[name], buffer)):
                port = call.port.buffers.get(name) if call.port else None
                call.buffers[whole] = self._slot(call, buffer, port, name)
                self._left[whole] = call.buffers[whole], buffer.clone()

    def _paired(
        self,
        call: Call,
        value: Any,
        recorded: Callable[[str], tuple[Stored | None, str]],
        known: Mapping[str, Slot] = {},
    ) -> tuple[Any, Any]:
        """The structure with slots, and with the port's values. `recorded` finds one, and its port path."""
        slots: dict[tuple[int, Stored | None], tuple[Slot, Tensor, Tensor]] = {}

        def paired(path: str, tensor: Tensor) -> tuple[Slot, Tensor, Tensor]:
            if path in known:
                return known[path], tensor, tensor
            port, port_path = recorded(path)
            if (key := (id(tensor), port)) not in slots:
                slot = self._slot(call, tensor, port, port_path)
                slots[key] = slot, slot.port.tensor().to(tensor) if slot.port else tensor, tensor
            return slots[key]

        structure = map_leaves(value, lambda path, x: paired(path, x)[0])
        value = map_leaves(value, lambda path, x: paired(path, x)[1], in_place=True)
        for slot, *tensors in slots.values():
            for tensor in tensors:
                self._latest[tensor] = slot, _version(tensor)
        return structure, value

    def _slot(self, call: Call, tensor: Tensor, port: Stored | None, port_path: str) -> Slot:
        dtype = self._dtypes.get(tensor.dtype, tensor.dtype)
        slot = Slot(call, tuple(tensor.shape), dtype, None, port_path, self._source(tensor))
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if port and (port.shape, port.is_float) == (slot.shape, is_float):
            slot.port = port
        elif not is_float:
            slot.exact = self._store.keep(tensor)
        return slot

    def _source(self, tensor: Tensor) -> Slot | None:
        slot, version = self._latest.get(tensor, (None, None))
        return slot if version == _version(tensor) else None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _output_paths(own: Collection[str], ports: Collection[str]) -> Callable[[str], str]:
    """Outputs pair by path, or else in order, as where one side returns a tuple and the other a dict."""
    pairs = [(x, other) for x, other in zip(own, ports, strict=False) if x not in ports and other not in own]
    return lambda path: dict(pairs).get(path, path)
