"""Calls a user's kernel or reference: with its arguments by name, and through its backward pass."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.inputs.generators import seeded_stream
from ulpwatch.tensors.convert import is_torch
from ulpwatch.tensors.dtypes import DTYPES, Array, Shape, is_complex
from ulpwatch.tensors.nested import members
from ulpwatch.tensors.rounding import round_to

# How autograd hands an upstream gradient over. `sum().backward()` gives an expanded one, `sum(-1)` one
# that repeats a value along each row, and a transposed or sliced output a strided one.
UpstreamLayout = Literal["contiguous", "strided", "expanded", "expanded along rows"]
# Among so few values, one may by chance be near 0 or 1, and either would hide a bug.
_FEW_VALUES = 8


def gradient_name(name: str) -> str:
    """The name of an input's gradient, or of an output's upstream gradient."""
    return f"grad_{name}"


def upstream_gradient(name: str, shape: Shape, dtype: str) -> Array:
    """The seeded upstream gradient for the output `name`."""
    stream = seeded_stream("upstream", name)
    values = np.asarray(stream.standard_normal(shape))
    if values.size < _FEW_VALUES:
        values = np.asarray(values + np.copysign(1.25, values))
    if is_complex(DTYPES[dtype]):
        values = np.asarray(values + 1j * stream.standard_normal(shape))
    return round_to(values, DTYPES[dtype])


def call_by_name(function: Callable[..., Any], inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
    """Passes the inputs in order to a function that has other names for them all, such as `torch.softmax`."""
    if getattr(function, "__name__", "") == "apply":
        # An autograd.Function, which takes no keywords.
        return function(*inputs.values(), *params.values())
    by_name = any(x.kind is x.VAR_KEYWORD or x.name in inputs for x in _keyword_parameters(function) or ())
    return function(**inputs, **params) if by_name else function(*inputs.values(), **params)


def accepted_params(function: Callable[..., Any], params: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = _keyword_parameters(function)
    if parameters is None or any(x.kind is x.VAR_KEYWORD for x in parameters):
        return params
    return {x.name: params[x.name] for x in parameters if x.name in params}


def _keyword_parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None for a built-in that has no signature."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:
        return None
    return [x for x in parameters if x.kind not in (x.POSITIONAL_ONLY, x.VAR_POSITIONAL)]


def named_outputs(returned: object) -> dict[str, Any]:
    """A single tensor is `out`. Those of a tuple or a dict are named by their paths, and None is skipped."""
    if returned is None or (isinstance(returned, Mapping | tuple) and not returned):
        return {}
    return {path or "out": member.actual for path, member in members(returned, returned, None).items()}


def gradients(
    outputs: Mapping[str, Any], upstream: Mapping[str, Any], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """The gradient of each input, by its part's name. `upstream` is keyed by the outputs' names."""
    import torch

    used = [name for name in upstream if outputs[name].requires_grad]
    found = [None] * len(inputs)
    if used:
        pairs = [outputs[name] for name in used], [upstream[name].to(outputs[name].dtype) for name in used]
        found = torch.autograd.grad(pairs[0], list(inputs.values()), pairs[1], allow_unused=True)
    return {
        gradient_name(name): torch.zeros_like(x)
        if gradient is None or gradient._is_zerotensor()
        else gradient.to_dense()
        for (name, x), gradient in zip(inputs.items(), found, strict=True)
    }


def require_differentiable(outputs: Mapping[str, Any], role: str) -> None:
    if not any(is_torch(output) and output.requires_grad for output in outputs.values()):
        raise InputError(
            f"autograd cannot differentiate any output of the {role}. `backward` needs PyTorch code, or a "
            "torch.autograd.Function around other code",
            "backward",
        )


def with_backward(
    forward: Callable[[dict[str, Any]], Mapping[str, Any]], leaves: Collection[str], outputs: Collection[str]
) -> Callable[[dict[str, Any]], Mapping[str, Any]]:
    """A reference that also takes the upstream gradients of `outputs`, and returns those of `leaves`."""

    def both(tensors: dict[str, Any]) -> Mapping[str, Any]:
        upstream = {name: tensors.pop(gradient_name(name)) for name in outputs}
        inputs = {name: tensors[name] for name in leaves}
        # Copies, since autograd refuses to change a leaf in place.
        results = forward(tensors | {name: x.clone() for name, x in inputs.items()})
        require_differentiable(results, "reference")
        # An output that is missing or misshapen is reported when the outputs are compared.
        fitting = {
            name: x for name, x in upstream.items() if name in results and results[name].shape == x.shape
        }
        return {**results, **gradients(results, fitting, inputs)}

    return both


def repeated(values: Array, layout: UpstreamLayout) -> Array:
    """The values that `laid_out` gives."""
    if not layout.startswith("expanded") or values.size < 2:
        return values
    return np.broadcast_to(values.flat[:1] if layout == "expanded" else values[..., :1], values.shape).copy()


def laid_out(values: Any, layout: UpstreamLayout) -> Any:
    """A copy of a PyTorch tensor. An expanded one repeats the first value, of all or of each row.

    Its memory is never less than a contiguous tensor's, so that a kernel which ignores strides reads wrong
    values and does not crash.
    """
    import torch

    if layout == "contiguous" or values.numel() < 2:
        return values.clone(memory_format=torch.contiguous_format)
    if layout == "expanded":
        return torch.cat([values.flatten()[:1], -values.flatten()])[0].expand(values.shape)
    if layout == "expanded along rows":
        firsts = values[..., :1]
        return (
            torch.cat([firsts.flatten(), -values.flatten()])[: firsts.numel()]
            .view(firsts.shape)
            .expand_as(values)
        )
    if sum(size > 1 for size in values.shape) == 1:
        return torch.stack([values, -values], -1)[..., 0]
    reverse = list(range(values.ndim))[::-1]
    return values.permute(reverse).contiguous().permute(reverse)
