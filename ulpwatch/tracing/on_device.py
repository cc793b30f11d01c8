"""Runs a traced function's ATen ops on a GPU so that they give the CPU's results, or else refuses.

A GPU answers a bad index with an assertion that breaks every later call in the process. Noise can lead a
function to one, so each index is checked first, and an op that may assert anything else is left to the CPU,
as is any that the tracer does not know, unless it is an element-wise one of PyTorch's.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_INDICES = ("index", "indices", "sorter", "repeats")
_ASSERTING = ("_assert_async", "masked_scatter")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def call_on_device(op: Any, arguments: Mapping[str, Any]) -> Any:
    """`arguments` are the op's, by the names in its schema."""
    name, first = op._opname, arguments.get("self")
    _require_safe(name, arguments)
    # A GPU multiplies by a number's reciprocal, so that 49 / 49 is less than 1. It does divide by a tensor.
    if name == "mean":
        total = torch.ops.aten.sum(**arguments)
        return total / total.new_full((), arguments["self"].numel() // max(total.numel(), 1))
    if name in ("div", "floor_divide") and isinstance(first, Tensor) and first.is_floating_point():
        divisor = arguments["other"]
        divisor = divisor if isinstance(divisor, Tensor) else first.new_full((), divisor)
        return op.overloadpacket(**{**arguments, "other": divisor})
    return op(**arguments)


def _require_safe(name: str, arguments: Mapping[str, Any]) -> None:
    if name in _ASSERTING:
        raise NotImplementedError(f"{name} on a device")
    if name in _DIVISIONS and (name != "div" or arguments.get("rounding_mode")):
        divisor = torch.as_tensor(arguments["other"])
        if not (divisor.is_floating_point() or divisor.all()):
            raise ZeroDivisionError("a GPU would give an arbitrary integer")
    for index, low, size in _ranges(name, arguments):
        if index.numel() and not low <= index.min().item() <= index.max().item() < size:
            raise IndexError(f"an index of {name} is out of range for a size of {size}")


def _ranges(name: str, arguments: Mapping[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with the least that it may hold and the size that it indexes."""
    given = next((arguments[key] for key in _INDICES if isinstance(arguments.get(key), Tensor | list)), None)
    # A pooling's gradient gets the indices that the pooling itself gave, and `repeat` only numbers.
    if given is None or "max_pool" in name or name == "repeat":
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
