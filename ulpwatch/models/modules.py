"""Reaches the tensors in a module's arguments and outputs, and steps into its calls."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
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
    seen: dict[int, tuple[Any, Any]] = {}

    def mapped(path: str, node: Any) -> Any:
        if isinstance(node, leaf):
            return change(path, node)
        if isinstance(node, tuple) and not isinstance(node, torch.Size):
            members = [mapped(joined(path, number), x) for number, x in enumerate(node)]
            return type(node)(*members) if hasattr(node, "_fields") else type(node)(members)
        if id(node) in seen:
            return seen[id(node)][1]
        if not (isinstance(node, list | MutableMapping) or (objects and has_state(node))):
            return node
        result = node if in_place else copy.copy(node)
        seen[id(node)] = node, result
        members_of: Any = result if isinstance(node, list | MutableMapping) else vars(result)
        for key, member in list(enumerate(node) if isinstance(node, list) else members_of.items()):
            if (changed := mapped(joined(path, key), member)) is not member:
                members_of[key] = changed
        return result

    return mapped("", value)


def leaves(value: Any, leaf: type = Tensor, *, objects: bool = True) -> dict[str, Any]:
    """The leaves by their paths, such as `cache.layers.0.keys`. A bare one has the path ""."""
    found: dict[str, Any] = {}
    map_leaves(value, found.setdefault, leaf, in_place=True, objects=objects)
    return found


def has_state(value: object) -> bool:
    """Whether it is a plain object, whose attributes a call may read and change."""
    return hasattr(value, "__dict__") and not (
        callable(value) or isinstance(value, Tensor | ModuleType | Enum)
    )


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
        kept = [x for name, x in attributes.items() if "_hooks" not in name]
        holders += [x for x in kept if type(x) in (list, dict)] + [vars(x) for x in kept if has_state(x)]
    saved = [copy.copy(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, contents in zip(holders, saved, strict=True):
            refill(holder, contents)


@contextmanager
def state_restored(model: Any) -> Iterator[set[str]]:
    """Also undoes changes to the buffers. Afterwards, the set has the names of those that did change."""
    modules, changed = named_modules(model), set[str]()
    buffers = [
        (module, name, x, x.detach().clone())
        for module in modules
        for name, x in module.named_buffers(recurse=False)
    ]
    with attributes_restored(modules):
        try:
            yield changed
        finally:
            for module, name, buffer, before in buffers:
                if getattr(module, name) is not buffer or not same_values(buffer, before):
                    changed.add(joined(modules[module], name))
                    with torch.inference_mode():
                        buffer.copy_(before)


def refill(holder: Any, contents: Any) -> None:
    """Gives a list, a dict or an object the contents of another."""
    if isinstance(holder, list):
        holder[:] = contents
    elif isinstance(holder, dict):
        holder.clear()
        holder.update(contents)
    elif has_state(holder):
        refill(vars(holder), vars(contents))


def same_values(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN."""
    if first.shape != second.shape or first.equal(second):
        return bool(first.shape == second.shape)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
