"""The two ways to a GEMM's sums in its compute type, and the choice between them."""

import numpy as np

from ulpwatch.ops.base import Request, Tensors
from ulpwatch.ops.precision import Precision
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Shape, dtype_of, is_integer
from ulpwatch.tensors.rounding import round_to

_FAST_DTYPES = ("float32", "float16", "bfloat16")
_GENERAL_ONLY = {"scale_c", "scale_d", "e", "amax"}
# Sums are built up in strips that stay in the cache.
_SUMS_AT_ONCE = 2**16


def is_eligible(inputs: Tensors, shape: Shape, request: Request) -> bool:
    """Whether the fast path can take this problem. `request.strides` names any further outputs."""
    dtypes = [request.dtype, *(inputs[name].dtype for name in "abc" if name in inputs)]
    shapes = {"a": inputs["a"].shape, "b": inputs["b"].shape, "out": shape}
    a, b, out = (_unit_strides(shapes[name], request.strides.get(name, ())) for name in shapes)
    return (
        all(dtype.name in _FAST_DTYPES for dtype in dtypes)
        and request.precision.inputs is None
        and inputs["a"].ndim == 3
        and _GENERAL_ONLY.isdisjoint([*inputs, *request.strides])
        and any(a)
        and any(b)
        and any(out[:1])
    )


def _unit_strides(shape: Shape, strides: tuple[int, ...]) -> list[bool]:
    """For the rows and the columns. An axis of size 1 counts, since libraries give it any stride."""
    return [1 in pair for pair in zip(shape[-2:], strides[-2:], strict=False)]


def is_worthwhile(elements_to_validate: int, size: int) -> bool:
    """Whether so many elements are checked that computing all of them at once is quicker."""
    return elements_to_validate == -1 or 5 * elements_to_validate >= size


def converted(values: Array, compute: DType) -> Array:
    return values.astype(compute, copy=False) if is_integer(compute) else round_to(values, compute)


def narrowed(operand: Array, precision: Precision) -> Array:
    """A float32 or complex64 operand as a tf32 or bfloat16 matrix unit sees it."""
    if precision.inputs is None or operand.dtype.name not in ("float32", "complex64"):
        return operand
    parts = np.ascontiguousarray(operand, dtype_of(operand)).view(np.float32)
    if precision.inputs == "tf32":
        parts = (parts.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    else:
        parts = round_to(parts, DTYPES["bfloat16"]).astype(np.float32)
    return parts.view(dtype_of(operand))


def ascending_product(a: Array, b: Array) -> Array:
    """a @ b with k ascending, and every product and partial sum rounded to their dtype."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    sums = np.zeros((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    columns = np.ascontiguousarray(np.moveaxis(a, -1, 0))[..., None]
    rows = np.ascontiguousarray(np.moveaxis(b, -2, 0))[..., None, :]
    height = max(1, _SUMS_AT_ONCE // max(1, sums[..., :1, :].size))
    for first in range(0, a.shape[-2], height):
        strip = sums[..., first : first + height, :]
        for column, row in zip(columns[..., first : first + height, :], rows, strict=True):
            strip += column * row
    return sums
