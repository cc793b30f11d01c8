"""Ops on one element at a time."""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np

from ulpwatch.ops.base import Op, Tensors, Types, broadcast
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, Shape, is_complex
from ulpwatch.validation import AnyCase


class Unary(Op):
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def output_shape(self, types: Types) -> Shape:
        return types["x"].shape


class Exp(Unary):
    name = "exp"

    def reference(self, x: Tensors) -> Array:
        return np.exp(x["x"])

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        # A fast exp is exp2(x log2(e)), and the rounding of that product grows with x.
        scaling = 2 * arithmetic.u * np.abs(x["x"]) if arithmetic.fast_math else 0.0
        return np.asarray((arithmetic.function_error + scaling) * reference + arithmetic.underflow)


class Gelu(Unary):
    name = "gelu"

    approximate: Annotated[Literal["none", "tanh"], AnyCase] = "none"

    def reference(self, x: Tensors) -> Array:
        # Both forms avoid 1 + erf and 1 + tanh, which cancel in the negative tail.
        value = x["x"]
        if self.approximate == "tanh":
            return np.asarray(value / (1 + np.exp(-math.sqrt(8 / math.pi) * (value + 0.044715 * value**3))))
        return np.asarray(0.5 * value * _erfc(-value / math.sqrt(2)))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        # Kernels do add 1 to erf, so their error follows x even where the result is tiny.
        return np.asarray(
            arithmetic.function_error * (np.abs(x["x"]) + np.abs(reference)) + arithmetic.underflow
        )


def _erfc(values: Array) -> Array:
    # A generator, since a bare map() would hold the GIL throughout and starve a worker's heartbeat.
    results = (math.erfc(value) for value in np.ravel(values).data)
    return np.fromiter(results, np.float64, np.size(values)).reshape(np.shape(values))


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
        return 0.0 if arithmetic.rounds_once else arithmetic.u * (np.abs(x["a"]) + np.abs(x["b"]))


class Mul(Binary):
    name = "mul"

    def reference(self, x: Tensors) -> Array:
        return x["a"] * x["b"]

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | float:
        if arithmetic.rounds_once and not is_complex(reference.dtype):
            return 0.0
        return np.asarray(2 * arithmetic.u * np.abs(reference) + arithmetic.underflow)
