"""Reaches the tensors in a module's arguments and outputs, and steps into its calls."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

# The name of the whole model, which PyTorch leaves empty.
ROOT = "(model)"
# Takes a module, the function that really calls it, and the arguments.
Interceptor = Callable[[Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
SCALARS = (type(None), bool, int, float, str)


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def map_leaves(
    value: Any,
    change: Callable[[str, Any], Any],
    leaf: type = Tensor,
    *,
    in_place: bool = False,
    objects: bool = True,
) -> Any:
    """Replaces each leaf, given its path. `objects` says whether to look inside objects, such as caches."""
    return _LeafMap(change, leaf, in_place, objects).of("", value)


@dataclass
class _LeafMap:
    change: Callable[[str, Any], Any]
    leaf: type
    in_place: bool
    objects: bool
    # Each container by its `id`, with its result, so that shared ones stay shared.
    seen: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def of(self, path: str, node: Any) -> Any:
        if isinstance(node, self.leaf):
            return self.change(path, node)
        if isinstance(node, SCALARS):
            return node
        if isinstance(node, tuple) and not isinstance(node, torch.Size):
            items = [self.of(joined(path, number), x) for number, x in enumerate(node)]
            return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
        if id(node) in self.seen:
            return self.seen[id(node)][1]
        members = _members(node) if self.objects or is_dataclass(node) or not has_state(node) else None
        if members is None:
            return node
        result = node if self.in_place else copy.copy(node)
        self.seen[id(node)] = node, result
        for key, member in members.items():
            if (changed := self.of(joined(path, key), member)) is not member:
                _assign(result, key, changed)
        return result


def leaves(value: Any, leaf: type = Tensor, *, objects: bool = True) -> dict[str, Any]:
    """The leaves by their paths, such as `cache.layers.0.keys`. A bare one has the path ""."""
    found: dict[str, Any] = {}
    map_leaves(value, found.setdefault, leaf, in_place=True, objects=objects)
    return found


def has_state(value: object) -> bool:
    """Whether it is an object whose attributes a call may read and change, such as a cache."""
    if isinstance(value, Module):
        return type(value).forward is Module.forward and next(value.parameters(), None) is None
    is_opaque = callable(value) or isinstance(value, Tensor | ModuleType | Enum | Mapping | list | tuple)
    return not is_opaque and (hasattr(value, "__dict__") or bool(_slots(type(value))))


def _slots(kind: type) -> list[str]:
    names = (x for base in reversed(kind.__mro__) for x in vars(base).get("__slots__", ()))
    return [x for x in names if inspect.ismemberdescriptor(getattr(kind, x, None))]


def _members(node: Any) -> dict[Any, Any] | None:
    """A copy of what a list, a dict or an object holds."""
    if isinstance(node, list | MutableMapping):
        return dict(enumerate(node) if isinstance(node, list) else node)
    if not has_state(node):
        return None
    in_slots = {name: getattr(node, name) for name in _slots(type(node)) if hasattr(node, name)}
    return in_slots | getattr(node, "__dict__", {})


def _assign(node: Any, key: Any, value: Any) -> None:
    if isinstance(node, list | MutableMapping):
        node[key] = value
    else:
        # Past a frozen dataclass's refusal.
        object.__setattr__(node, key, value)


def with_numbers_as_tensors(output: Any) -> Any:
    """A model may return a plain number, such as a loss or a length."""
    for kind, dtype in ((float, torch.float64), (int, torch.int64)):
        if leaves(output, kind, objects=False):
            output = map_leaves(output, partial(_as_tensor, dtype), kind, objects=False)
    return output


def _as_tensor(dtype: torch.dtype, _: str, number: float) -> Tensor:
    return torch.tensor(number, dtype=dtype)


def own_state(module: Module) -> dict[str, Tensor]:
    """Its buffers, and the tensors that are plain attributes."""
    return {name: x for name, x in (*module._buffers.items(), *vars(module).items()) if isinstance(x, Tensor)}


def held_state(model: Any) -> dict[str, Tensor]:
    """The `own_state` of the model and all its descendants, by name."""
    modules = named_modules(model)
    return {joined(name, key): x for module, name in modules.items() for key, x in own_state(module).items()}


def copied(value: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
    """A copy that a model may change, with its floats in `dtype`. Tensors that were one stay one."""
    copies: dict[int, Tensor] = {}

    def copy_of(_: str, x: Tensor) -> Tensor:
        if id(x) not in copies:
            copies[id(x)] = x.detach().to(device, dtype if x.is_floating_point() else None, copy=True)
        return copies[id(x)]

    return map_leaves(value, copy_of)


def parameters_of(module: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of `forward`."""
    try:
        return inspect.signature(getattr(module, "forward", module)).parameters
    except ValueError:  # TorchScript, or a built-in
        return {}


def positional_names(module: Any, count: int) -> list[str]:
    names = [x.name for x in parameters_of(module).values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*names, *map(str, range(len(names), count))][:count]


def named_arguments(module: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    args = tuple(args)
    return dict(zip(positional_names(module, len(args)), args, strict=True)) | dict(kwargs)


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any], positional: int) -> Any:
    """The inverse of `named_arguments`: the first few are passed by position."""
    items = list(arguments.items())
    return function(*(x for _, x in items[:positional]), **dict(items[positional:]))


def scalar_arguments(module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, numbers and Nones of a call, with the defaults."""
    defaults = {name: x.default for name, x in parameters_of(module).items()}
    return {name: x for name, x in (defaults | dict(arguments)).items() if isinstance(x, SCALARS)}


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def plain_name(name: str) -> str:
    """A module's or a weight's name, without what `torch.compile` adds to it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def named_modules(model: Any) -> dict[Module, str]:
    """A module that `torch.compile` wraps is listed, and its wrapper is not."""
    modules = model.named_modules() if isinstance(model, Module) else ()
    return {module: plain_name(name) for name, module in modules if uncompiled(module) is module}


@contextmanager
def intercepted(modules: Iterable[Module], interceptor: Interceptor) -> Iterator[None]:
    """Hands each call of these modules to `interceptor`. Unlike a hook, it may leave a call out."""

    def call(module: Module, *args: Any, **kwargs: Any) -> Any:
        return interceptor(module, module._call_impl, args, kwargs)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced(vars(module), "_compiled_call_impl", partial(call, module)))
        yield


@contextmanager
def replaced(holder: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    before = [holder[key]] if key in holder else []
    holder[key] = value
    try:
        yield
    finally:
        if before:
            holder[key] = before[0]
        else:
            del holder[key]


@contextmanager
def attributes_restored(modules: Iterable[Module]) -> Iterator[None]:
    """Undoes what a call assigns or appends to the modules, so that the next starts from the same state."""
    holders: list[Any] = [vars(module) for module in modules]
    for attributes in list(holders):
        kept = (x for name, x in attributes.items() if "_hooks" not in name)
        holders += [x for x in kept if type(x) in (list, dict) or has_state(x)]
    saved = [copy.copy(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, contents in zip(holders, saved, strict=True):
            refill(holder, contents)


@contextmanager
def state_restored(model: Any) -> Iterator[set[str]]:
    """Also undoes changes to the tensors that they hold. The set then has the names of those."""
    before = {name: (x, x.detach().clone()) for name, x in held_state(model).items()}
    changed: set[str] = set()
    with attributes_restored(named_modules(model)):
        try:
            yield changed
        finally:
            after = held_state(model)
            for name, (tensor, values) in before.items():
                if name not in after or not same_values(after[name], values):
                    changed.add(name)
                if not same_values(tensor, values):
                    with torch.inference_mode():
                        tensor.copy_(values)


def refill(holder: Any, contents: Any) -> None:
    """Gives a list, a dict or an object the contents of another."""
    if isinstance(holder, list):
        holder[:] = contents
    elif isinstance(holder, dict):
        holder.clear()
        holder.update(contents)
    elif has_state(holder):
        getattr(holder, "__dict__", {}).clear()
        for key, value in (_members(contents) or {}).items():
            _assign(holder, key, value)


def after_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    """What the parameter's hooks make of its gradient."""
    gradient = gradient.clone()
    for hook in list((parameter._backward_hooks or {}).values()):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient


@contextmanager
def hooks_suspended(tensors: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for hooks in filter(None, (x._backward_hooks for x in tensors)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def is_wide_float(tensor: Tensor) -> bool:
    """Float8 is a format that the code means to store in, and never stands for the model's dtype."""
    return bool(tensor.is_floating_point() and tensor.itemsize > 1)


def same_values(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN."""
    if first.shape != second.shape or first.equal(second):
        return bool(first.shape == second.shape)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
