"""How far a bug stands out from a correct port's rounding, measured without ulpwatch."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.models.edits import Edit
from benchmarks.models.outputs import call, rms
from benchmarks.models.pretrained import Inputs, converted

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, transformers.Cache):
        value = [(layer.keys, layer.values) for layer in value.layers]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for member in value:
            yield from _floats(member)
    elif isinstance(value, Tensor) and value.is_floating_point():
        yield value


def _calls(port: nn.Module, inputs: Inputs, module: nn.Module) -> list[Arguments]:
    calls: list[Arguments] = []

    def keep(_module: nn.Module, *arguments: Any) -> None:
        calls.append(copy.deepcopy(arguments))

    with module.register_forward_pre_hook(keep, with_kwargs=True), torch.no_grad():
        call(port, inputs)
    return calls


def _results(module: nn.Module, arguments: Arguments, backward: bool, exact: bool = False) -> list[Tensor]:
    """The outputs and the cache after one call, or else the gradients."""
    args, kwargs = arguments = copy.deepcopy(arguments)
    if exact:
        for tensor in _floats(arguments):
            tensor.data = tensor.data.double()
    if not backward:
        with torch.no_grad():
            output = module(*args, **kwargs)
        caches = [x for x in (*args, *kwargs.values()) if isinstance(x, transformers.Cache)]
        return list(_floats([output, caches]))
    leaves = [x.requires_grad_() for x in _floats(arguments)] + list(module.parameters())
    output = module(*args, **kwargs)
    # Every dtype holds these values exactly.
    upstream = torch.randint(-64, 65, output.shape, generator=torch.Generator().manual_seed(0)) / 64
    return list(torch.autograd.grad(output, leaves, upstream.to(output.dtype)))


def _excess(faulty: Tensor, correct: Tensor, exact: Tensor) -> float:
    error, rounding = rms(faulty - exact), rms(correct - exact)
    if not math.isfinite(error):
        return math.inf
    if error <= rounding:
        return 0.0
    # The faulty module rounds too, and independent errors add in squares.
    return math.sqrt(error**2 - rounding**2) / rounding if rounding else math.inf


def bug_size(port: nn.Module, inputs: Inputs, path: str, edit: Edit, *, backward: bool) -> float:
    """The RMS error that `edit` adds to a module of a correct port, over that module's own RMS error.

    Both are against the module in float64, on the port's weights and on the inputs that it gets there.
    Of several calls and results, the largest counts.
    """
    correct = port.get_submodule(path)
    faulty, exact = copy.deepcopy(correct), converted(correct, torch.float64)
    edit(faulty)
    return max(
        _excess(*results)
        for arguments in _calls(port, inputs, correct)
        for results in zip(
            _results(faulty, arguments, backward),
            _results(correct, arguments, backward),
            _results(exact, arguments, backward, exact=True),
            strict=True,
        )
    )
