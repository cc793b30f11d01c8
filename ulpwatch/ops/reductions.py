"""Dot products."""

from typing import ClassVar

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Index, Op, Tensors, Types, broadcast, checked_axis
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, Shape, is_complex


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
        terms = x["a"].shape[-1] * (4 if is_complex(reference.dtype) else 1)
        relative = arithmetic.sum_error(terms) + arithmetic.operand_error
        return np.asarray(relative * (np.abs(x["a"]) @ np.abs(x["b"])) + terms * arithmetic.underflow / 2)


class Sum(Op):
    """Sums along `axis`, and drops it."""

    name = "sum"
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    polynomial: ClassVar[bool] = True

    axis: int = -1

    def output_shape(self, types: Types) -> Shape:
        shape = types["x"].shape
        axis = checked_axis(self.axis, shape)
        return shape[:axis] + shape[axis + 1 :]

    def dot_length(self, types: Types) -> int:
        return types["x"].shape[self.axis]

    def reference(self, x: Tensors) -> Array:
        return np.asarray(x["x"].sum(self.axis))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        terms = x["x"].shape[self.axis]
        flushed = terms * arithmetic.underflow / 2 if arithmetic.flush_to_zero else 0.0
        return np.asarray(arithmetic.sum_error(terms) * np.abs(x["x"]).sum(self.axis) + flushed)
