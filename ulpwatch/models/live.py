"""Runs a live port, and records each call of its modules."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ulpwatch.error_model.hardware import Hardware, hardware_of
from ulpwatch.errors import InputError
from ulpwatch.kernel_calls import upstream_gradient
from ulpwatch.models.modules import (
    SCALARS,
    after_hooks,
    copied,
    held_state,
    hooks_suspended,
    intercepted,
    is_wide_float,
    joined,
    leaves,
    map_leaves,
    named_arguments,
    named_modules,
    replaced,
    scalar_arguments,
    state_restored,
    uncompiled,
    with_numbers_as_tensors,
)
from ulpwatch.models.recording import PortCall, Recording, Stored, TensorStore, by_reference_name, renamed
from ulpwatch.report.model import join_names
from ulpwatch.tensors.convert import as_torch
from ulpwatch.tensors.dtypes import MASKED_BELOW

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def record(
    model: Any, inputs: Inputs, names: Mapping[str, str], backward: bool, store: TensorStore
) -> Recording:
    """Runs the model, and leaves it as it was. Where watching changes the run, it also runs unwatched."""
    modules, is_compiled, unobserved = named_modules(model), _is_compiled(model), {}
    if backward or is_compiled:
        with state_restored(model), _padding_kept(modules), torch.no_grad():
            args, kwargs = copied(inputs)
            unobserved = store.keep_all(leaves(with_numbers_as_tensors(model(*args, **kwargs))))
    recorder = _Recorder(store, _device_type(model, inputs), backward)
    with (
        state_restored(model) as changed,
        _padding_kept(modules),
        torch.inference_mode(False),
        torch.set_grad_enabled(backward),
    ):
        recorder.run(model, inputs, is_compiled)
    by_name = {name: module for module, name in modules.items()}
    paired = {theirs: by_name[own] for theirs, own in by_reference_name(list(by_name), names).items()}
    calls: dict[str, list[PortCall | None]] = {name: [*recorder.calls[x]] for name, x in paired.items()}
    sizes: Counter[torch.dtype] = Counter()
    for weight in (x for module in modules for x in module.parameters(recurse=False)):
        sizes[weight.dtype] += weight.numel() if is_wide_float(weight) else 0
    floats = [getattr(torch, x.dtype.name) for x in recorder.root.outputs.values() if x.is_float]
    recording = Recording(
        {name: x for name, x in calls.items() if x} | {"": [recorder.root]},
        next(iter([*(x for x, _ in (+sizes).most_common()), *floats]), torch.float32),
        is_inexact=is_compiled,
        hardware=recorder.hardware,
        modules=paired,
        parameters=dict(uncompiled(model).named_parameters()) if backward and modules else {},
        totals=recorder.totals,
        state={renamed(name, names)[0] for name in changed},
        unobserved=unobserved,
    )
    if backward and is_compiled:
        recording.warnings["compiled"] = (
            "A compiled backward pass shows no gradients between modules, so it is judged as a whole, with a "
            "looser tolerance."
        )
    # They may step an optimiser or wait for other processes, so they are not safe to run.
    if late := [name for name, x in recording.parameters.items() if x._post_accumulate_grad_hooks]:
        recording.warnings["hooks"] = (
            f"Hooks that follow the accumulation of a gradient are not run or checked: {join_names(late)}."
        )
    return recording


class _Frame(NamedTuple):
    """A call that has begun."""

    call: PortCall
    module: Any
    # Undoes the call's views of its parameters.
    undo: ExitStack[Any]
    # Each argument whose gradient is watched, with the copy that the module got.
    copies: list[tuple[Tensor, Tensor, int]]


class _Recorder:
    """For `backward`, each module gets its own copies of its tensors, so that their gradients are its own."""

    def __init__(self, store: TensorStore, device: str, backward: bool) -> None:
        self._store, self._device, self._backward = store, device, backward
        self._frames: list[_Frame] = []
        # What compiled hooks saw. They can only hand tensors out of their graph.
        self._deferred: list[tuple[Any, ...]] = []
        self._parameters: dict[Module, dict[str, Tensor]] = {}
        self._leaves: list[Tensor] = []
        self.calls: dict[Module, list[PortCall]] = defaultdict(list)
        self.totals: dict[int, tuple[Stored, Stored]] = {}
        self.hardware: Hardware | None = None
        self.root = PortCall({})

    def run(self, model: Any, inputs: Inputs, is_compiled: bool) -> None:
        root = uncompiled(model)
        modules = named_modules(model)
        if self._backward:
            self._parameters = {
                x: dict(x.named_parameters(recurse=False, remove_duplicate=False)) for x in modules
            }
            self._leaves = [x for own in self._parameters.values() for x in own.values() if x.requires_grad]
        with ExitStack() as stack:
            stack.callback(lambda: [frame.undo.close() for frame in reversed(self._frames)])
            inner = [x for x in modules if x is not root and not isinstance(x, torch.jit.ScriptModule)]
            # Only hooks reach into a compiled graph. Elsewhere they would turn PyTorch's fused paths off.
            stack.enter_context(self._hooked(inner) if is_compiled else intercepted(inner, self._intercept))
            args, kwargs = copied(inputs)
            if self._backward:
                self._leaves += _differentiated(
                    named_arguments(root, *inputs), named_arguments(root, args, kwargs)
                )
            args, kwargs = self._begin(root, args, kwargs, self._autocast(), self._backward)
            output = with_numbers_as_tensors(model(*args, **kwargs))
            self._catch_up()
            self.root, self.hardware = self._frames[0].call, hardware_of(leaves(output))
            output = self._end(root, args, kwargs, output, self._backward)
        if self._backward:
            self._differentiate(output)

    def _autocast(self) -> torch.dtype | None:
        is_on = torch.amp.is_autocast_available(self._device) and torch.is_autocast_enabled(self._device)
        return torch.get_autocast_dtype(self._device) if is_on else None

    def _intercept(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Under `no_grad` it has no gradients of its own. The caller, who chose that, answers for it.
        watches = self._backward and torch.is_grad_enabled()
        args, kwargs = self._begin(module, args, kwargs, self._autocast(), watches)
        return self._end(module, args, kwargs, run(*args, **kwargs), watches)

    @contextmanager
    def _hooked(self, modules: list[Module]) -> Iterator[None]:
        """Code that was compiled earlier would ignore the hooks, and each block now needs its own graph."""
        with ExitStack() as stack:
            torch.compiler.reset()
            stack.callback(torch.compiler.reset)
            stack.enter_context(
                torch._dynamo.config.patch(recompile_limit=10**4, accumulated_recompile_limit=10**5)
            )
            for module in modules:
                stack.enter_context(
                    module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._after, with_kwargs=True))
            yield

    def _before(self, module: Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            self._deferred.append((True, module, _cloned(args), _cloned(kwargs), self._autocast()))
        else:
            self._catch_up()
            self._begin(module, args, kwargs, self._autocast(), False)

    def _after(self, module: Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            self._deferred.append((False, module, (), {}, _cloned(output)))
        else:
            self._catch_up()
            self._end(module, args, kwargs, output, False)

    def _catch_up(self) -> None:
        while self._deferred:
            begins, module, args, kwargs, last = self._deferred.pop(0)
            (self._begin if begins else self._end)(module, args, kwargs, last, False)

    def _begin(self, module: Any, args: Any, kwargs: Any, autocast: Any, watches: bool) -> Inputs:
        arguments = named_arguments(module, args, kwargs)
        call = PortCall(
            {},
            self._store.keep_all(leaves(arguments)),
            list(arguments),
            scalar_arguments(module, arguments),
            autocast=autocast,
        )
        frame = _Frame(call, module, ExitStack(), [])
        if self._frames:
            call.parent = self._frames[-1].call
            call.parent.children.append(call)
        self._frames.append(frame)
        if not watches:
            return args, kwargs
        watched = self._watched(arguments, call.argument_gradients, frame.copies, in_place=True)
        self._watch_parameters(frame)
        values = list(watched.values())
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def _end(self, module: Any, args: Any, kwargs: Any, output: Any, watches: bool) -> Any:
        # The port may have caught an exception of a module that it called.
        while (frame := self._frames.pop()).module is not module:
            frame.undo.close()
        frame.undo.close()
        call = frame.call
        call.outputs = self._store.keep_all(leaves(output))
        left = named_arguments(module, args, kwargs)
        call.after, call.counters = self._store.keep_all(leaves(left)), leaves(left, int)
        call.buffers = self._store.keep_all(held_state(module))
        self.calls[module].append(call)
        if not watches:
            return output
        watched = self._watched(output, call.output_gradients, [], in_place=False)
        # The caller's lists and dicts get their own tensors back.
        originals = {id(own): original for original, own, _ in frame.copies}
        map_leaves(left, lambda _, x: originals.get(id(x), x), in_place=True, objects=False)
        for original, own, version in frame.copies:
            if own._version != version and self._frames:
                original.copy_(watched if own is output else own)
                watched = original if own is output else watched
        return watched

    def _watched(
        self,
        tensors: Any,
        gradients: dict[str, Stored | None],
        copies: list[tuple[Tensor, Tensor, int]],
        in_place: bool,
    ) -> Any:
        """Copies of the tensors that autograd follows, whose gradients will be recorded."""

        def watch(path: str, tensor: Tensor) -> Tensor:
            if earlier := [own for original, own, _ in copies if original is tensor]:
                return earlier[0]
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                gradients.update({path: None} if tensor.is_floating_point() or tensor.is_complex() else {})
                return tensor
            own = tensor.clone()
            gradients[path] = self._store.keep(torch.zeros_like(own))
            self._keep_gradient(own, gradients, path)
            copies.append((tensor, own, own._version))
            return own

        return map_leaves(tensors, watch, in_place=in_place, objects=False)

    def _watch_parameters(self, frame: _Frame) -> None:
        """Also those of its children, which a fused module uses without calling them."""
        views: dict[int, Tensor] = {}
        for module in named_modules(frame.module):
            for name, parameter in self._parameters[module].items():
                if parameter.requires_grad and id(parameter) not in views:
                    # Unlike other views, this one lets a sparse gradient through.
                    view = views[id(parameter)] = torch.ops.aten.alias(parameter)
                    if view.requires_grad:
                        self._keep_gradient(view, frame.call.weight_gradients, id(parameter))
                if id(parameter) in views:
                    frame.undo.enter_context(replaced(module._parameters, name, views[id(parameter)]))

    def _keep_gradient(self, tensor: Tensor, gradients: dict[Any, Any], key: object) -> None:
        def keep(arriving: tuple[Tensor | None, ...]) -> None:
            if arriving[0] is not None:
                gradients[key] = self._store.keep(arriving[0].to_dense())

        # On the node, so that it follows any hook that the port puts on the tensor.
        assert tensor.grad_fn
        tensor.grad_fn.register_prehook(keep)

    def _differentiate(self, output: Any) -> None:
        outputs = {path: x for path, x in leaves(output, objects=False).items() if x.requires_grad}
        if not (outputs and self._leaves):
            raise InputError("autograd cannot differentiate any output of the model", "backward")
        upstream = [
            as_torch(upstream_gradient(joined("out", path), tuple(x.shape), _dtype_name(x))).to(x.device)
            for path, x in outputs.items()
        ]
        # Not `backward`, which would add to the parameters' own gradients.
        unique = list({id(x): x for x in self._leaves}.values())
        with hooks_suspended(unique):
            totals = torch.autograd.grad(list(outputs.values()), unique, upstream, allow_unused=True)
        for leaf, total in zip(unique, totals, strict=True):
            if total is not None:
                before = self._store.keep(total.to_dense())
                after = (
                    self._store.keep(after_hooks(leaf, total).to_dense()) if leaf._backward_hooks else before
                )
                self.totals[id(leaf)] = before, after


def _differentiated(given: Mapping[str, Any], copies: Mapping[str, Any]) -> list[Tensor]:
    """The copies of the inputs that require a gradient or, if none does, of all floats apart from masks."""
    floats = {path: x for path, x in leaves(given, objects=False).items() if x.is_floating_point()}
    paths = [path for path, x in floats.items() if x.requires_grad] or [
        path for path, x in floats.items() if "mask" not in path.lower() and not (x < MASKED_BELOW).any()
    ]
    return [x.requires_grad_() for path, x in leaves(copies, objects=False).items() if path in paths]


@contextmanager
def _padding_kept(modules: Iterable[Module]) -> Iterator[None]:
    """PyTorch's encoder would pass nested tensors between its layers, and give zeros for padding."""
    with ExitStack() as stack:
        for module in (x for x in modules if isinstance(x, torch.nn.TransformerEncoder)):
            stack.enter_context(replaced(vars(module), "use_nested_tensor", False))
        yield


def _cloned(value: Any) -> Any:
    """Copies of the tensors, by code that is simple enough to be compiled. Objects are left out."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, list | tuple):
        return [_cloned(member) for member in value]
    if isinstance(value, dict):
        return {key: _cloned(member) for key, member in value.items()}
    return value if isinstance(value, SCALARS) else ...


def _is_compiled(model: Any) -> bool:
    modules = model.modules() if isinstance(model, Module) else ()
    return any(
        uncompiled(x) is not x
        or x._compiled_call_impl
        or hasattr(vars(x).get("forward") or vars(type(x)).get("forward"), "_torchdynamo_orig_callable")
        for x in modules
    )


def _device_type(model: Any, inputs: Inputs) -> str:
    tensors = [*(model.parameters() if isinstance(model, Module) else ()), *leaves(inputs).values()]
    return next((x.device.type for x in tensors if x.device.type != "cpu"), "cpu")


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
