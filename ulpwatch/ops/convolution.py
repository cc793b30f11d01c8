"""Convolution, in TOSA's layouts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.products import product_budget, winograd_budget
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BudgetedOp, InputAxes, Region, Types
from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.dtypes import Array, Shape, Tensors
from ulpwatch.tensors.layout import row_major_pieces
from ulpwatch.tensors.parallel import Slicer

_TERMS_AT_ONCE = 2**21
# Winograd's largest usual tile has 6 x 6 outputs.
_TILE_REACH = 5
_PARTS = {"pad": ("top", "bottom", "left", "right"), "stride": ("y", "x"), "dilation": ("y", "x")}


class Conv2d(BudgetedOp):
    """Cross-correlates x [N, IH, IW, IC] with weight [OC, KH, KW, IC], giving [N, OH, OW, OC]."""

    name = "conv2d"
    inputs: ClassVar[tuple[str, ...]] = ("x", "weight")
    optional_inputs: ClassVar[tuple[str, ...]] = ("bias",)
    polynomial: ClassVar[bool] = True
    list_params: ClassVar[tuple[str, ...]] = tuple(_PARTS)
    tile_elements: ClassVar[int] = 2**21
    product_rank: ClassVar[int | None] = 0
    skips_rows: ClassVar[bool] = True

    pad: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] = (0, 0, 0, 0)
    stride: tuple[PositiveInt, PositiveInt] = (1, 1)
    dilation: tuple[PositiveInt, PositiveInt] = (1, 1)

    def output_shape(self, types: Types) -> Shape:
        x, weight = types["x"].shape, types["weight"].shape
        if len(x) != 4 or len(weight) != 4 or x[3] != weight[3] or 0 in weight[1:3]:
            raise InputError(
                "conv2d needs x [N, IH, IW, IC] and weight [OC, KH, KW, IC], "
                f"got {list(x)} and {list(weight)}"
            )
        if "bias" in types and types["bias"].shape not in (weight[:1], (1,)):
            raise InputError(
                f"the shape must be [{weight[0]}] or [1], got {list(types['bias'].shape)}", "bias"
            )
        shape = self._shape(x, weight)
        if min(shape[1:3]) < 1:
            raise InputError(
                f"a {weight[1]} x {weight[2]} window with dilation {list(self.dilation)} does not fit "
                f"a {x[1]} x {x[2]} image with pad {list(self.pad)}"
            )
        return shape

    def dot_length(self, types: Types) -> int:
        return math.prod(types["weight"].shape[1:])

    def scalars(self, types: Types) -> dict[str, Any]:
        return {
            f"{name}_{part}": value
            for name, parts in _PARTS.items()
            for part, value in zip(parts, getattr(self, name), strict=True)
        }

    def input_axes(self, types: Types) -> InputAxes:
        return {"x": (-4, -3, None, None)}

    def tile(self, inputs: Tensors, region: Region, shape: Shape) -> tuple[Self, Tensors]:
        image, rows = inputs["x"][region[0]], region[1]
        reach = (inputs["weight"].shape[1] - 1) * self.dilation[0] + 1
        top, bottom = (at * self.stride[0] - self.pad[0] for at in (rows.start, rows.stop - 1))
        # A tile that lies in the padding still gets a row, which a negative pad then takes away.
        first = min(max(top, 0), image.shape[1] - 1)
        end = max(min(bottom + reach, image.shape[1]), first + 1)
        pad = (first - top, bottom + reach - end, *self.pad[2:])
        return self.model_copy(update={"pad": pad}), {**inputs, "x": image[:, first:end]}

    def reference(self, x: Tensors) -> Array:
        image, weight = x["x"], x["weight"]
        output = zeros(self._shape(image.shape, weight.shape), image, np.result_type(image, weight))
        rows, columns = (
            list(self._taps(axis, image.shape[axis + 1], weight.shape[axis + 1], output.shape[axis + 1]))
            for axis in (0, 1)
        )
        for ky, to_rows, from_rows in rows:
            for kx, to_columns, from_columns in columns:
                to, read = np.s_[:, to_rows, to_columns], image[:, from_rows, from_columns]
                if self._wanted_rows is None:
                    output[to] += read @ weight[:, ky, kx].T
                else:
                    wanted = np.nonzero(self._wanted_rows[to])
                    output[to][wanted] += read[wanted] @ weight[:, ky, kx].T
        return asarray(output + x.get("bias", 0.0))

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        image, weight, bias = x["x"], x["weight"], np.abs(x.get("bias", 0.0))
        length = math.prod(weight.shape[1:])
        filters, budget = weight.reshape(len(weight), length).T, Budget()
        places = reference.shape[:-1] if image.size else (0,)
        for first, where in row_major_pieces(places, max(1, _TERMS_AT_ONCE // max(length, 1))):
            numbers = strip = first + np.arange(math.prod(reference[where].shape[:-1]))
            if (
                self._wanted_rows is not None
                and not (numbers := strip[self._wanted_rows[where].ravel()]).size
            ):
                continue
            pixels = np.unravel_index(numbers, places)
            windows = self._windows(image, weight.shape, pixels).reshape(-1, length)
            piece = product_budget(
                windows, filters, replace(arithmetic, product_share=numbers.size / strip.size), bias
            )
            budget.set_region(pixels, piece, reference)
        sums = reference - x.get("bias", 0.0)
        if arithmetic.winograd and image.size and max(weight.shape[1:3]) > 1:
            norms = np.sqrt(self.reference({"x": np.square(image), "weight": np.square(weight)}))
            budget += winograd_budget(
                self._largest_in_tile(np.maximum(norms, np.abs(sums))), length, arithmetic
            )
        if "bias" in x:
            # cuDNN stores the sum in the output, and PyTorch then adds the bias to it.
            budget += arithmetic.output_rounding(sums)
        return budget + Budget(arithmetic=arithmetic.u * bias)

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        if "bias" in x:
            unbiased = {name: x[name] for name in self.inputs}
            sums = self.reference(unbiased)
            noise = self.budget(unbiased, sums, arithmetic).noise
            rounded = arithmetic.round_output(at(sums), 2 * at(noise))
            yield Emulation(rounded.values + at(x["bias"]), rounded.slack)

    def _largest_in_tile(self, sizes: Array) -> Array:
        """For each output, the largest size in any tile that it could belong to."""
        for axis in (1, 2):
            reach = _TILE_REACH * self.dilation[axis - 1]
            padded = np.pad(sizes, [(reach, reach) if n == axis else (0, 0) for n in range(4)])
            sizes = np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1, axis).max(-1)
        return sizes

    def _windows(self, image: Array, weight: Shape, pixels: tuple[Array, ...]) -> Array:
        """What each of these output pixels reads, as [pixels, KH, KW, IC]."""
        rows, columns = (
            pixels[axis + 1][:, None] * self.stride[axis]
            + np.arange(weight[axis + 1]) * self.dilation[axis]
            - self.pad[2 * axis]
            for axis in (0, 1)
        )
        rows, columns = rows[:, :, None], columns[:, None, :]
        near_rows, near_columns = rows.clip(0, image.shape[1] - 1), columns.clip(0, image.shape[2] - 1)
        inside = (rows == near_rows) & (columns == near_columns)
        return np.where(inside[..., None], image[pixels[0][:, None, None], near_rows, near_columns], 0)

    def _shape(self, x: Shape, weight: Shape) -> Shape:
        padded = (x[1] + sum(self.pad[:2]), x[2] + sum(self.pad[2:]))
        sizes = (
            (size - 1 - (taps - 1) * dilation) // stride + 1
            for size, taps, dilation, stride in zip(
                padded, weight[1:3], self.dilation, self.stride, strict=True
            )
        )
        return (x[0], *sizes, weight[0])

    def _taps(self, axis: int, size: int, taps: int, outputs: int) -> Iterator[tuple[int, slice, slice]]:
        """Each tap of the window, the outputs for which it misses the padding, and what it reads for them."""
        stride = self.stride[axis]
        for tap in range(taps):
            shift = tap * self.dilation[axis] - self.pad[2 * axis]
            first, last = max(0, -(shift // stride)), min(outputs - 1, (size - 1 - shift) // stride)
            if first <= last:
                reads = slice(first * stride + shift, last * stride + shift + 1, stride)
                yield tap, slice(first, last + 1), reads
