"""Ops that only move data, and so must be exact."""

from typing import ClassVar

import numpy as np
from pydantic import NonNegativeInt

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Op, Tensors, Types
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, Shape


class PadReflect1d(Op):
    """Mirrors each row at both ends without repeating the edge, within ggml's limits."""

    name = "pad_reflect_1d"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    left: NonNegativeInt
    right: NonNegativeInt

    def output_shape(self, types: Types) -> Shape:
        x = types["x"]
        if x.dtype != np.float32 or not 1 <= len(x.shape) <= 4:
            raise InputError(f"pad_reflect_1d takes float32 with 1 to 4 dimensions, got {x}", "x")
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
        return np.asarray(x["x"].take(np.minimum(positions, 2 * last - positions), axis=-1))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> float:
        return 0.0
