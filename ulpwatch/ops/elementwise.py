"""Element-wise ops: arithmetic on pairs, the functions of a maths library, and exact piecewise functions."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.primitives import function_noise
from ulpwatch.errors import InputError
from ulpwatch.ops.base import Elementwise, Op, Types, broadcast
from ulpwatch.tensors.arrays import OnDevice, asarray
from ulpwatch.tensors.dtypes import Array, Shape, Tensors, is_complex
from ulpwatch.tensors.parallel import Slicer


class Binary(Elementwise):
    """An op on two inputs, which broadcast as in NumPy."""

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
        exact = not is_complex(reference.dtype) and arithmetic.represents_exactly(x["a"], x["b"], reference)
        return np.where(exact, 0.0, arithmetic.u * (np.abs(x["a"]) + np.abs(x["b"])))


class Mul(Binary):
    name = "mul"

    def reference(self, x: Tensors) -> Array:
        return x["a"] * x["b"]

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | float:
        real = not is_complex(reference.dtype)
        if arithmetic.rounds_once and real:
            return 0.0
        exact = real and arithmetic.represents_exactly(x["a"], x["b"], reference)
        return np.where(exact, 0.0, 2 * arithmetic.u * np.abs(reference) + arithmetic.underflow)


class Unary(Elementwise):
    """A function of one input. A subclass implements `function`, and `error` if a few ULPs are too few."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)

    @abstractmethod
    def function(self, x: Array) -> Array: ...

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array | float:
        return function_noise(self.name, x, result, arithmetic)

    def output_shape(self, types: Types) -> Shape:
        return types["x"].shape

    def reference(self, x: Tensors) -> Array:
        return asarray(self.function(x["x"]))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | float:
        return self.error(x["x"], reference, arithmetic)


def map_scalar(function: Callable[[float], float], values: Array) -> Array:
    """A function of `math` that NumPy lacks."""
    if isinstance(values, OnDevice):
        return values.map_by_name(function.__name__)
    # A generator, since a bare map() would hold the GIL throughout and starve a worker's heartbeat.
    results = (function(value) for value in np.ravel(values).data)
    return np.fromiter(results, np.float64, np.size(values)).reshape(np.shape(values))


class Exp(Unary):
    name = "exp"

    def function(self, x: Array) -> Array:
        return np.exp(x)


class Expm1(Unary):
    name = "expm1"

    def function(self, x: Array) -> Array:
        return np.expm1(x)


class Log(Unary):
    name = "log"

    def function(self, x: Array) -> Array:
        return np.log(x)


class Tanh(Unary):
    name = "tanh"

    def function(self, x: Array) -> Array:
        return np.tanh(x)


class Erf(Unary):
    name = "erf"

    def function(self, x: Array) -> Array:
        return map_scalar(math.erf, x)


class Sin(Unary):
    name = "sin"

    def function(self, x: Array) -> Array:
        return np.sin(x)


class Cos(Unary):
    name = "cos"

    def function(self, x: Array) -> Array:
        return np.cos(x)


class Reciprocal(Unary):
    name = "reciprocal"

    def function(self, x: Array) -> Array:
        return 1 / x


class Sqrt(Unary):
    name = "sqrt"

    def function(self, x: Array) -> Array:
        return np.sqrt(x)


class Rsqrt(Unary):
    name = "rsqrt"

    def function(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        # The root may be rounded to 16 bits before the division.
        narrowed = arithmetic.intermediate_budget(1 / reference).times(reference * reference)
        return super().budget(x, reference, arithmetic) + narrowed

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        yield Emulation(1 / arithmetic.round_intermediate(np.sqrt(at(x["x"]))))


class Sqr(Unary):
    name = "sqr"

    def function(self, x: Array) -> Array:
        return x * x

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array | float:
        return 0.0 if arithmetic.rounds_once else 2 * arithmetic.u * result + arithmetic.underflow


FUNCTIONS: list[type[Op]] = [Exp, Expm1, Log, Tanh, Erf, Sin, Cos, Reciprocal, Sqrt, Rsqrt, Sqr]


class ExactUnary(Unary):
    """A function that only compares and selects, and so must be exact."""

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array | float:
        return 0.0


class Abs(ExactUnary):
    name = "abs"

    def function(self, x: Array) -> Array:
        return np.abs(x)


class Neg(ExactUnary):
    name = "neg"

    def function(self, x: Array) -> Array:
        return -x


class Sgn(ExactUnary):
    """NaN gives 0."""

    name = "sgn"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, 1.0, np.where(x < 0, -1.0, 0.0))


class Step(ExactUnary):
    """Zero and NaN give 0."""

    name = "step"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, 1.0, 0.0)


class Relu(ExactUnary):
    """NaN gives 0, as in ggml and Tensile."""

    name = "relu"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, x, 0.0)


class Floor(ExactUnary):
    name = "floor"

    def function(self, x: Array) -> Array:
        return np.floor(x)


class Ceil(ExactUnary):
    name = "ceil"

    def function(self, x: Array) -> Array:
        return np.ceil(x)


class Trunc(ExactUnary):
    name = "trunc"

    def function(self, x: Array) -> Array:
        return np.trunc(x)


class Round(ExactUnary):
    """Ties go away from zero, as in C and ggml."""

    name = "round"

    def function(self, x: Array) -> Array:
        whole = np.trunc(x)
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


class Clamp(ExactUnary):
    """NaN stays NaN."""

    name = "clamp"

    min: float = -np.inf
    max: float = np.inf

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if not self.min <= self.max:
            raise InputError(f"min = {self.min} must be at most max = {self.max}")
        return self

    def function(self, x: Array) -> Array:
        return np.clip(x, self.min, self.max)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # A kernel receives the limits rounded to its own precision.
        return np.where(result == x, 0.0, arithmetic.constant_error(result) / 2)


PIECEWISE: list[type[Op]] = [Abs, Neg, Sgn, Step, Relu, Floor, Ceil, Trunc, Round, Clamp]
