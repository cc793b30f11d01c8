"""What a model's modules return, recorded without ulpwatch."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.pretrained import Inputs

Dumps = dict[str, Tensor]


def call(model: nn.Module, inputs: Inputs) -> Any:
    """Calls it on a copy of the inputs, since a call extends a cache."""
    inputs = copy.deepcopy(inputs)
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@contextmanager
def recording(model: nn.Module) -> Iterator[Dumps]:
    """Collects the outputs that are a tensor, or the first member of a tuple, under the names of dumps."""
    dumps: Dumps = {}
    calls = dict.fromkeys((name for name, _ in model.named_modules()), 0)

    def keep(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        calls[name] += 1
        if calls[name] > 1:
            name = f"{name} #{calls[name]}"
        if isinstance(output, tuple):
            name, output = f"{name}.0", output[0]
        if isinstance(output, Tensor):
            # A later step may overwrite it.
            dumps[name] = output.clone()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield dumps


def record(model: nn.Module, inputs: Inputs, *, compiled: bool = False) -> Dumps:
    if compiled:
        # Code that was compiled earlier would skip the new hooks.
        torch.compiler.reset()
    with recording(model) as dumps, torch.no_grad():
        call(torch.compile(model) if compiled else model, inputs)
    return dumps


def rejected_by_assert_close(actual: Dumps, expected: Dumps) -> int:
    """How many layers fail PyTorch's default tolerance for the port's dtype."""
    rejected = 0
    for name, output in actual.items():
        try:
            torch.testing.assert_close(output, expected[name].to(output.dtype))
        except AssertionError:
            rejected += 1
    return rejected


def rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()
