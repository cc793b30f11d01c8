"""Runs a hand-written kernel under autograd, and injects the bugs that any kernel can have."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

TILE = 16

# Each bug has the cause that describes it. These labels, and those of each kernel, are model-labelled.
COMMON_FORWARD_BUGS = {
    "out_tail_columns": "tail",
    "out_tail_rows": "tail",
    "out_stale_tile": "tile",
    "out_rows_shifted": "shifted",
    "out_truncated": "rounding",
    "out_through_bfloat16": "low_precision",
    "forward_overwrites_input": "input_modified",
}
COMMON_BACKWARD_BUGS = {
    "upstream_first_value": "formula",
    "upstream_ignored": "formula",
    "upstream_strides_ignored": "strides",
    "upstream_in_bfloat16": "low_precision",
    "grad_tail_columns": "tail",
    "grad_tail_rows": "tail",
    "grad_unwritten": "zeros",
    "grad_added_twice": "scaled",
    "grad_truncated": "rounding",
    "backward_overwrites_input": "input_modified",
}


class Kernel:
    """One launch of a kernel that loads its operands as float32 and rounds once, as it stores a result.

    A subclass defines `forward`, which takes the reference's arguments, and `backward`, which takes an
    upstream gradient for each floating-point output and returns the inputs' gradients by name.
    """

    forward_bugs: ClassVar[dict[str, str]] = {}
    backward_bugs: ClassVar[dict[str, str]] = {}
    # For outputs that are not in the inputs' dtype.
    output_dtype: ClassVar[torch.dtype | None] = None

    def __init__(self, dtype: torch.dtype, bug: str) -> None:
        self.dtype, self.bug = dtype, bug

    def load(self, x: Tensor) -> Tensor:
        return x.float().contiguous() if x.is_floating_point() else x

    def stored(self, x: Tensor) -> Tensor:
        """`x` after a trip through memory, or as a matrix unit's operand."""
        return rounded(x, self.dtype)

    def narrowed(self, bug: str, x: Tensor) -> Tensor:
        """`x`, which `bug` rounds to the dtype that ends its name."""
        return rounded(x, getattr(torch, bug.rpartition("_")[2])) if self.bug == bug else x

    def unless(self, bug: str, term: Tensor | float) -> Tensor | float:
        """A term of a sum, which `bug` leaves out."""
        return term * 0 if self.bug == bug else term


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).float()


def truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = x.to(dtype)
    return torch.where(nearest.abs() > x.abs(), nearest.nextafter(torch.zeros_like(nearest)), nearest).float()


def tf32(x: Tensor) -> Tensor:
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def sequential_sum(x: Tensor, dim: int, accumulator: torch.dtype = torch.float32) -> Tensor:
    total = torch.zeros_like(x.select(dim, 0))
    for term in x.unbind(dim):
        total = rounded(total + term, accumulator)
    return total


def row_sum(x: Tensor, accumulator: torch.dtype = torch.float32) -> Tensor:
    """Each of 16 lanes sums its share of a row in order, and then the lanes are summed in order."""
    lanes = torch.nn.functional.pad(x, (0, -x.shape[-1] % TILE)).unflatten(-1, (-1, TILE))
    return sequential_sum(sequential_sum(lanes, -2, accumulator), -1, accumulator)[..., None]


def column_partials(x: Tensor) -> Tensor:
    """A sum down the columns for each tile of rows, as each program of a norm's backward pass leaves."""
    return torch.stack([sequential_sum(tile, 0) for tile in x.split(TILE)])


def tiled_matmul(a: Tensor, b: Tensor, accumulator: torch.dtype = torch.float32) -> Tensor:
    products = [left @ right for left, right in zip(a.split(TILE, -1), b.split(TILE, -2), strict=True)]
    return sequential_sum(torch.stack(products), 0, accumulator)


def whole_tiles(size: int) -> int:
    return size - size % TILE


def _store(x: Tensor, dtype: torch.dtype, bug: str = "") -> Tensor:
    if not x.is_floating_point():
        return x
    x = x.clone(memory_format=torch.contiguous_format)
    if bug == "truncated" and x.ndim:
        x = truncated(x, dtype)
    elif bug == "through_bfloat16" and dtype != torch.bfloat16:
        x = rounded(x, torch.bfloat16)
    elif bug == "unwritten":
        x.zero_()
    elif bug == "added_twice":
        x *= 2
    elif x.ndim >= 2:
        rows, columns = x.shape[-2:]
        if bug == "tail_columns" and columns > TILE:
            x[..., whole_tiles(columns) :] = 0
        elif bug == "tail_rows" and rows > TILE:
            x[..., whole_tiles(rows) :, :] = 0
        elif bug == "stale_tile" and rows >= 2 * TILE and columns > TILE:
            x[..., TILE : 2 * TILE, :TILE] = x[..., :TILE, :TILE].clone()
        elif bug == "rows_shifted":
            x = x.roll(-1, -2)
    return x.to(dtype)


def _load_upstream(gradient: Tensor, bug: str) -> Tensor:
    if bug == "upstream_first_value":
        return gradient.flatten()[0].expand_as(gradient)
    if bug == "upstream_ignored":
        return torch.ones_like(gradient)
    if bug == "upstream_in_bfloat16":
        return gradient.bfloat16()
    if bug == "upstream_strides_ignored":
        memory = gradient.new_empty(0).set_(gradient.untyped_storage())[gradient.storage_offset() :]
        # Zeros stand for whatever lies past an expanded gradient's storage.
        return torch.cat([memory, gradient.new_zeros(gradient.numel())])[: gradient.numel()].view_as(gradient)
    return gradient


def _use_as_scratch(x: Tensor) -> None:
    # Like a write through a pointer, this leaves autograd's version counter alone.
    x.data.mul_(0.5)


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, names, params, keys, *tensors):
        ctx.kernel, ctx.names, ctx.first_input = kernel, names, tensors[0]
        loaded = {name: kernel.load(x.clone()) for name, x in zip(names, tensors, strict=True)}
        result = kernel.forward(**loaded, **params)
        if isinstance(result, dict):
            keys.extend(result)
            result = tuple(result.values())
        first, *others = result if isinstance(result, tuple) else (result,)
        dtype = kernel.output_dtype or kernel.dtype
        bug = kernel.bug.removeprefix("out_") if kernel.bug in COMMON_FORWARD_BUGS else ""
        if kernel.bug == "forward_overwrites_input":
            _use_as_scratch(tensors[0])
        return _store(first, dtype, bug), *(_store(x, dtype) for x in others)

    @staticmethod
    def backward(ctx, *upstream):
        kernel = ctx.kernel
        floats = [x for x in upstream if x is not None and x.is_floating_point()]
        gradients = kernel.backward(*(kernel.load(_load_upstream(x, kernel.bug)) for x in floats))
        bug = kernel.bug.removeprefix("grad_") if kernel.bug in COMMON_BACKWARD_BUGS else ""
        first = next(iter(gradients))
        stored = {
            name: _store(x, kernel.dtype, bug if name == first else "") for name, x in gradients.items()
        }
        if kernel.bug == "backward_overwrites_input":
            _use_as_scratch(ctx.first_input)
        return None, None, None, None, *map(stored.get, ctx.names)


def launcher(kernel: type[Kernel], names: tuple[str, ...], bug: str = "") -> Callable:
    """A function with the reference's arguments. `names` are its tensors, a floating-point one first."""

    def launch(**arguments):
        tensors = [arguments.pop(name) for name in names]
        keys = []
        outputs = _Launch.apply(kernel(tensors[0].dtype, bug), names, arguments, keys, *tensors)
        if keys:
            return dict(zip(keys, outputs, strict=True))
        return outputs if len(outputs) > 1 else outputs[0]

    return launch
