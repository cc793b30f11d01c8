"""Which of a traced function's ATen ops may run on a GPU.

A GPU answers a bad index with an assertion that breaks every later call in the process. Noise can lead a
function to one, so each index is checked first, and an op that may assert anything else is left to the CPU,
as is any that the tracer does not know, unless it is element-wise.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_INDICES = ("index", "indices", "sorter", "repeats")
_ASSERTING = ("_assert_async", "masked_scatter")


def require_safe(name: str, arguments: Mapping[str, Any]) -> None:
    """`arguments` are the op's, by the names in its schema."""
    if name in _ASSERTING:
        raise NotImplementedError(f"{name} on a device")
    for index, low, size in _ranges(name, arguments):
        if index.numel() and not low <= index.min().item() <= index.max().item() < size:
            raise IndexError(f"an index of {name} is out of range for a size of {size}")


def _ranges(name: str, arguments: Mapping[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with the least that it may hold and the size that it indexes."""
    given = next((arguments[key] for key in _INDICES if isinstance(arguments.get(key), Tensor | list)), None)
    # A pooling's gradient gets the indices that the pooling itself gave.
    if given is None or "max_pool" in name:
        return
    if isinstance(given, list):
        axis = 0
        for index in given:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                size = arguments["self"].shape[axis]
                yield index, -size, size
            axis += index.ndim if is_mask else 1
    elif name.startswith("embedding"):
        yield given, 0, arguments["num_weights"] if "num_weights" in arguments else len(arguments["weight"])
    elif "index" in arguments and "dim" in arguments:
        yield given, 0, torch.atleast_1d(arguments["self"]).shape[arguments["dim"]]
    else:
        raise NotImplementedError(f"{name} on a device")
