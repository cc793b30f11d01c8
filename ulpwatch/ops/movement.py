"""Ops that only move data, and so must be exact."""

from typing import ClassVar

import numpy as np
from pydantic import NonNegativeInt

from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.errors import InputError
from ulpwatch.ops.base import (
    Elementwise,
    InputAxes,
    Op,
    Rowwise,
    Types,
    checked_indices,
    last_axes,
    repeats_into,
    tiled,
)
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import Array, Shape, Tensors


class Copy(Op):
    polynomial: ClassVar[bool] = True
    moves: ClassVar[bool] = True

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> float:
        return 0.0


class PadReflect1d(Rowwise, Copy):
    """Mirrors each row at both ends without repeating the edge, within ggml's limits."""

    name = "pad_reflect_1d"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    left: NonNegativeInt
    right: NonNegativeInt

    def output_shape(self, types: Types) -> Shape:
        x = types["x"]
        if not 1 <= len(x.shape) <= 4:
            raise InputError(f"pad_reflect_1d takes 1 to 4 dimensions, got {x}", "x")
        length = x.shape[-1]
        for side, width in (("left", self.left), ("right", self.right)):
            if width >= length:
                raise InputError(
                    f"the pad {side} = {width} must be narrower than the row, of length {length}", "x"
                )
        return (*x.shape[:-1], self.left + length + self.right)

    def reference(self, x: Tensors) -> Array:
        last = x["x"].shape[-1] - 1
        positions = np.abs(np.arange(-self.left, last + 1 + self.right))
        return asarray(x["x"].take(np.minimum(positions, 2 * last - positions), axis=-1))


class Cont(Elementwise, Copy):
    """A contiguous copy. It tests that a kernel follows the strides of its input."""

    name = "cont"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def output_shape(self, types: Types) -> Shape:
        return types["x"].shape

    def reference(self, x: Tensors) -> Array:
        return x["x"].copy()


class GetRows(Copy):
    """Picks rows of x [..., rows, dim] by indices [..., n]."""

    name = "get_rows"
    inputs: ClassVar[tuple[str, ...]] = ("x", "indices")
    index_inputs: ClassVar[tuple[str, ...]] = ("indices",)

    def output_shape(self, types: Types) -> Shape:
        x, indices = types["x"].shape, types["indices"].shape
        if not indices or len(x) != len(indices) + 1 or x[:-2] != indices[:-1]:
            raise InputError(
                f"get_rows needs x [..., rows, dim] and indices [..., n], got {list(x)} and {list(indices)}"
            )
        return (*indices, x[-1])

    def input_axes(self, types: Types) -> InputAxes:
        rank = len(types["indices"].shape)
        return {"x": (*last_axes(rank - 1, 2), None, -1), "indices": last_axes(rank, 1)}

    def index_range(self, name: str, types: Types) -> int:
        return types["x"].shape[-2]

    def check_indices(self, inputs: Tensors) -> None:
        checked_indices(inputs["indices"], inputs["x"].shape[-2], "indices")

    def reference(self, x: Tensors) -> Array:
        indices = checked_indices(x["indices"], x["x"].shape[-2], "indices")
        return np.take_along_axis(x["x"], indices[..., None], -2)


class SetRows(Copy):
    """Writes rows [..., n, dim] into x [..., rows, dim] at indices [..., n], and keeps the other rows."""

    name = "set_rows"
    inputs: ClassVar[tuple[str, ...]] = ("x", "rows", "indices")
    index_inputs: ClassVar[tuple[str, ...]] = ("indices",)
    destination: ClassVar[str | None] = "x"

    def output_shape(self, types: Types) -> Shape:
        x, rows, indices = (types[name].shape for name in self.inputs)
        fits = len(x) == len(rows) >= 2 and x[:-2] == rows[:-2] and x[-1] == rows[-1] and rows[-2] <= x[-2]
        if not fits or indices[-1:] != rows[-2:-1] or not repeats_into(indices[:-1], x[:-2]):
            raise InputError(
                "set_rows needs x [..., at least n, dim], rows [..., n, dim] and indices [..., n], whose "
                f"batch sizes divide those of x; got {list(x)}, {list(rows)} and {list(indices)}"
            )
        return x

    def input_axes(self, types: Types) -> InputAxes:
        return {"x": (-1,), "rows": (-1,)}

    def index_range(self, name: str, types: Types) -> int:
        return types["x"].shape[-2]

    def reference(self, x: Tensors) -> Array:
        indices = checked_indices(x["indices"], x["x"].shape[-2], "indices")
        ordered = np.sort(indices)
        repeated = ordered[..., 1:][np.diff(ordered) == 0]
        if repeated.size:
            raise InputError(f"row {repeated[0]} is set twice, so the result is undefined", "inputs.indices")
        output = x["x"].astype(np.result_type(x["x"], x["rows"]))
        np.put_along_axis(output, tiled(indices, x["rows"].shape[:-1])[..., None], x["rows"], -2)
        return output
