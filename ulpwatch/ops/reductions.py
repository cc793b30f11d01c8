"""Dot products, and reductions along an axis."""

import math
from typing import ClassVar

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Index, Op, Tensors, Types, broadcast, checked_axis
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, DType, Shape, is_complex


def dot_noise(magnitudes: Array, length: int, dtype: DType, arithmetic: Arithmetic) -> Array:
    """The error of sums of `length` products, given the sums of their magnitudes."""
    terms = length * (4 if is_complex(dtype) else 1)
    relative = arithmetic.sum_error(terms) + arithmetic.operand_error
    return np.asarray(relative * magnitudes + terms * arithmetic.underflow / 2)


class Matmul(Op):
    """a @ b, with NumPy's treatment of batches and vectors."""

    name = "matmul"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    polynomial: ClassVar[bool] = True

    def output_shape(self, types: Types) -> Shape:
        a, b = types["a"].shape, types["b"].shape
        if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
            raise InputError(f"matmul needs shapes [..., M, K] and [..., K, N], got {list(a)} and {list(b)}")
        return (*broadcast(a[:-2], b[:-2], "the batch shapes"), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    def dot_length(self, types: Types) -> int:
        return types["a"].shape[-1]

    def reference(self, x: Tensors) -> Array:
        return x["a"] @ x["b"]

    def at(self, inputs: Tensors, index: Index) -> tuple[Op, Tensors] | None:
        a, b = inputs["a"], inputs["b"]
        if min(a.ndim, b.ndim) < 2:
            return None
        *batch, rows, columns = index
        a, b = (
            np.broadcast_to(x, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + x.shape[-2:]) for x in (a, b)
        )
        return self, {"a": a[(*batch, rows)][:, None, :], "b": b.mT[(*batch, columns)][:, :, None]}

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        return dot_noise(np.abs(x["a"]) @ np.abs(x["b"]), x["a"].shape[-1], reference.dtype, arithmetic)


class Reduction(Op):
    """Reduces along `axis`, and drops it."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    polynomial: ClassVar[bool] = True

    axis: int = -1

    def output_shape(self, types: Types) -> Shape:
        shape = types["x"].shape
        axis = checked_axis(self.axis, shape)
        return shape[:axis] + shape[axis + 1 :]


class Sum(Reduction):
    name = "sum"

    def dot_length(self, types: Types) -> int:
        return types["x"].shape[self.axis]

    def reference(self, x: Tensors) -> Array:
        return np.asarray(x["x"].sum(self.axis))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        terms = x["x"].shape[self.axis]
        flushed = terms * arithmetic.underflow / 2 if arithmetic.flush_to_zero else 0.0
        return np.asarray(arithmetic.sum_error(terms) * np.abs(x["x"]).sum(self.axis) + flushed)


class Prod(Reduction):
    name = "prod"

    def reference(self, x: Tensors) -> Array:
        return np.asarray(x["x"].prod(self.axis))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        # Unlike in a sum, every rounding is at the result's full size, so sqrt(n) alone leaves no margin.
        roundings = max(x["x"].shape[self.axis] - 1, 0) * (4 if is_complex(reference.dtype) else 1)
        relative = arithmetic.u * min(roundings, 1.5 * math.sqrt(roundings))
        return np.asarray(relative * np.abs(reference) + roundings * arithmetic.underflow / 2)


class SumRows(Op):
    """Sums along the last axis and keeps it, as ggml does."""

    name = "sum_rows"
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    polynomial: ClassVar[bool] = True

    def output_shape(self, types: Types) -> Shape:
        return (*Sum().output_shape(types), 1)

    def dot_length(self, types: Types) -> int:
        return types["x"].shape[-1]

    def reference(self, x: Tensors) -> Array:
        return Sum().reference(x)[..., None]

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        return Sum().noise(x, reference[..., 0], arithmetic)[..., None]


class Mean(Op):
    """Averages along the last axis and keeps it, as ggml does."""

    name = "mean"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def output_shape(self, types: Types) -> Shape:
        if types["x"].shape[-1:] in ((), (0,)):
            raise InputError(f"mean needs rows of at least one element, got {types['x']}", "x")
        return SumRows().output_shape(types)

    def reference(self, x: Tensors) -> Array:
        return np.asarray(SumRows().reference(x) / x["x"].shape[-1])

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        summing = SumRows().noise(x, reference, arithmetic) / x["x"].shape[-1]
        return np.asarray(summing + arithmetic.function_error * np.abs(reference) + arithmetic.underflow)
