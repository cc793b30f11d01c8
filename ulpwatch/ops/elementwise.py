"""Arithmetic on pairs of elements."""

from typing import ClassVar

import numpy as np

from ulpwatch.ops.base import Op, Tensors, Types, broadcast
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, Shape, is_complex


class Binary(Op):
    """The inputs broadcast, as in NumPy."""

    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    polynomial: ClassVar[bool] = True

    def output_shape(self, types: Types) -> Shape:
        return broadcast(types["a"].shape, types["b"].shape, "the shapes")


class Add(Binary):
    name = "add"

    def reference(self, x: Tensors) -> Array:
        return x["a"] + x["b"]

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | float:
        if arithmetic.rounds_once:
            return 0.0
        exact = not is_complex(reference.dtype) and arithmetic.holds(x["a"], x["b"], reference)
        return np.where(exact, 0.0, arithmetic.u * (np.abs(x["a"]) + np.abs(x["b"])))


class Mul(Binary):
    name = "mul"

    def reference(self, x: Tensors) -> Array:
        return x["a"] * x["b"]

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | float:
        real = not is_complex(reference.dtype)
        if arithmetic.rounds_once and real:
            return 0.0
        exact = real and arithmetic.holds(x["a"], x["b"], reference)
        return np.where(exact, 0.0, 2 * arithmetic.u * np.abs(reference) + arithmetic.underflow)
