"""Reductions along an axis: sums, products and means."""

import math
from typing import ClassVar

import numpy as np

from ulpwatch.error_model.budget import Budget
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.sums import sum_budget
from ulpwatch.errors import InputError
from ulpwatch.ops.base import (
    BudgetedOp,
    InputAxes,
    Op,
    Rowwise,
    Types,
    checked_axis,
    last_axes,
)
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import Array, Shape, Tensors, is_complex

# The usual vector widths. A product that is split over lanes has other partial results.
_LANES = (2, 4, 8, 16, 32)


class Reduction(Op):
    """Reduces along `axis`, and drops it."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    polynomial: ClassVar[bool] = True

    axis: int = -1

    def output_shape(self, types: Types) -> Shape:
        shape = types["x"].shape
        axis = checked_axis(self.axis, shape)
        return shape[:axis] + shape[axis + 1 :]

    def input_axes(self, types: Types) -> InputAxes:
        kept, axis = last_axes(len(types["x"].shape) - 1), checked_axis(self.axis, types["x"].shape)
        return {"x": (*kept[:axis], None, *kept[axis:])}


class Sum(Reduction, BudgetedOp):
    name = "sum"

    def dot_length(self, types: Types) -> int:
        return types["x"].shape[self.axis]

    def reference(self, x: Tensors) -> Array:
        return asarray(x["x"].sum(self.axis))

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        budget = sum_budget(x["x"], self.axis, arithmetic, unscaled=True)
        budget = budget.mapped(lambda size: size.squeeze(self.axis))
        if arithmetic.flush_to_zero:
            budget += Budget(flush=x["x"].shape[self.axis] * arithmetic.underflow / 2)
        return budget


class Prod(Reduction, BudgetedOp):
    name = "prod"

    def reference(self, x: Tensors) -> Array:
        return asarray(x["x"].prod(self.axis))

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        # Unlike in a sum, every rounding is at the result's full size, so sqrt(n) alone leaves no margin.
        roundings = max(x["x"].shape[self.axis] - 1, 0) * (4 if is_complex(reference.dtype) else 1)
        likely, each = min(roundings, 1.5 * math.sqrt(roundings)), arithmetic.u * np.abs(reference)
        return Budget(
            arithmetic=likely * each + roundings * arithmetic.underflow / 2,
            reserve=max(roundings / 2 - likely, 0) * each,
        )

    def out_of_range(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | None:
        sizes = np.abs(np.moveaxis(x["x"], self.axis, -1))
        exponents = np.log2(np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0))
        forward = np.cumsum(exponents, -1)
        lanes = [
            exponents[..., lane::count].sum(-1, keepdims=True) for count in _LANES for lane in range(count)
        ]
        partials = np.concatenate([forward, forward[..., -1:] - forward, *lanes], -1)
        form, size = arithmetic.accumulator, np.abs(reference)
        over = (partials.max(-1) > math.log2(form.largest)) & (size <= form.largest)
        under = (partials.min(-1) < form.min_exponent) & (size >= form.smallest_normal)
        return asarray(over | under) if np.any(over | under) else None


class SumRows(Rowwise, BudgetedOp):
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

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        return Sum().budget(x, reference[..., 0], arithmetic).mapped(lambda size: size[..., None])


class Mean(Rowwise, BudgetedOp):
    """Averages along the last axis and keeps it, as ggml does."""

    name = "mean"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def output_shape(self, types: Types) -> Shape:
        if types["x"].shape[-1:] in ((), (0,)):
            raise InputError(f"mean needs rows of at least one element, got {types['x']}", "x")
        return SumRows().output_shape(types)

    def reference(self, x: Tensors) -> Array:
        return asarray(SumRows().reference(x) / x["x"].shape[-1])

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        # A kernel may divide each term first.
        summing = sum_budget(x["x"], -1, arithmetic).times(1 / x["x"].shape[-1])
        if arithmetic.flush_to_zero:
            summing += Budget(flush=arithmetic.underflow / 2)
        dividing = arithmetic.function_error * np.abs(reference) + arithmetic.underflow
        return summing + Budget(arithmetic=dividing)
