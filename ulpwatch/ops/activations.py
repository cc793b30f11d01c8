"""The smooth activations. Each reference avoids the cancellation that its usual kernels have."""

import math
from typing import Annotated, Literal

import numpy as np

from ulpwatch.ops.base import Op
from ulpwatch.ops.functions import Unary, each, exp_error
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array
from ulpwatch.validation import AnyCase, Finite

QUICK_SLOPE = 1.702


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def sigmoid_error(x: Array, arithmetic: Arithmetic, argument_error: Array | float = 0.0) -> Array:
    result = sigmoid(x)
    relative = (exp_error(x, arithmetic) + argument_error) * (1 - result) + arithmetic.function_error
    # exp(-x) overflows where the result is subnormal, and the kernel then gives 0.
    return np.asarray(relative * result + np.minimum(result, arithmetic.accumulator.smallest_normal))


def swish_error(x: Array, slope: float, arithmetic: Arithmetic) -> Array:
    """The error of x sigmoid(slope x)."""
    argument_error = 0.0 if slope == 1 else 2 * arithmetic.u * np.abs(slope * x)
    return np.asarray(np.abs(x) * sigmoid_error(slope * x, arithmetic, argument_error) + arithmetic.underflow)


class Sigmoid(Unary):
    name = "sigmoid"

    def function(self, x: Array) -> Array:
        return sigmoid(x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        return sigmoid_error(x, arithmetic)


class Silu(Unary):
    name = "silu"

    def function(self, x: Array) -> Array:
        return x * sigmoid(x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        return swish_error(x, 1, arithmetic)


class GeluQuick(Unary):
    name = "gelu_quick"

    def function(self, x: Array) -> Array:
        return x * sigmoid(QUICK_SLOPE * x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        return swish_error(x, QUICK_SLOPE, arithmetic)


class Gelu(Unary):
    name = "gelu"

    approximate: Annotated[Literal["none", "tanh"], AnyCase] = "none"

    def function(self, x: Array) -> Array:
        if self.approximate == "tanh":
            return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        return 0.5 * x * each(math.erfc, -x / math.sqrt(2))

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # Kernels add 1 to erf, so their error follows x even where the result is tiny.
        return np.asarray(arithmetic.function_error * (np.abs(x) + np.abs(result)) + arithmetic.underflow)


class Elu(Unary):
    name = "elu"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, x, np.expm1(x))

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # Kernels subtract 1 from exp(x), so their error is absolute.
        return np.where(x > 0, 0.0, arithmetic.function_error)


class Xielu(Unary):
    """The coefficients are those that the kernel multiplies by, after any softplus."""

    name = "xielu"

    alpha_n: Finite = 0.8
    alpha_p: Finite = 0.8
    beta: Finite = 0.5
    eps: Finite = -1e-6

    def function(self, x: Array) -> Array:
        below = self.alpha_n * (np.expm1(np.minimum(x, self.eps)) - x)
        return np.asarray(np.where(x > 0, self.alpha_p * x * x, below) + self.beta * x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        below = abs(self.alpha_n) * (np.abs(np.expm1(np.minimum(x, self.eps))) + np.abs(x))
        terms = np.where(x > 0, abs(self.alpha_p) * x * x, below) + np.abs(self.beta * x)
        return np.asarray(arithmetic.function_error * terms + arithmetic.underflow)


class Softplus(Unary):
    name = "softplus"

    def function(self, x: Array) -> Array:
        return np.logaddexp(0, x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # Kernels add 1 to exp(x), which loses the whole of a result below u.
        rounded = np.minimum(result, arithmetic.function_error if arithmetic.fast_math else arithmetic.u)
        return np.asarray(arithmetic.function_error * (result + sigmoid(x)) + rounded + arithmetic.underflow)


class HardSigmoid(Unary):
    name = "hardsigmoid"

    def function(self, x: Array) -> Array:
        return np.asarray(np.clip((x + 3) / 6, 0, 1))

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # x / 6 + 1 / 2 cancels near -3. Beyond the ramp the result is exact.
        return np.where(np.abs(x) <= 3, arithmetic.function_error * result + arithmetic.u, 0.0)


class HardSwish(Unary):
    name = "hardswish"

    def function(self, x: Array) -> Array:
        return np.asarray(x * HardSigmoid().function(x))

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        ramp = np.where(np.abs(x) <= 3, arithmetic.u * np.abs(x), 0.0)
        return np.asarray(ramp + super().error(x, result, arithmetic))


ACTIVATIONS: list[type[Op]] = [Sigmoid, Silu, Gelu, GeluQuick, Elu, Xielu, Softplus, HardSigmoid, HardSwish]
