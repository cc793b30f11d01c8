"""Functions that only compare and select, and so must be exact."""

from typing import Self

import numpy as np
from pydantic import model_validator

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Op
from ulpwatch.ops.functions import Unary
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array


class Exact(Unary):
    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array | float:
        return 0.0


class Abs(Exact):
    name = "abs"

    def function(self, x: Array) -> Array:
        return np.abs(x)


class Neg(Exact):
    name = "neg"

    def function(self, x: Array) -> Array:
        return -x


class Sgn(Exact):
    """NaN gives 0."""

    name = "sgn"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, 1.0, np.where(x < 0, -1.0, 0.0))


class Step(Exact):
    """Zero and NaN give 0."""

    name = "step"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, 1.0, 0.0)


class Relu(Exact):
    """NaN gives 0, as in ggml and Tensile."""

    name = "relu"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, x, 0.0)


class Floor(Exact):
    name = "floor"

    def function(self, x: Array) -> Array:
        return np.floor(x)


class Ceil(Exact):
    name = "ceil"

    def function(self, x: Array) -> Array:
        return np.ceil(x)


class Trunc(Exact):
    name = "trunc"

    def function(self, x: Array) -> Array:
        return np.trunc(x)


class Round(Exact):
    """Ties go away from zero, as in C and ggml."""

    name = "round"

    def function(self, x: Array) -> Array:
        whole = np.trunc(x)
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


class Clamp(Exact):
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
