"""The error of a single element-wise function. Built-in ops and traced functions both read it here."""

import numpy as np

from ulpwatch.error_model.budget import ErrorSize
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array


def function_noise(name: str, x: Array, result: Array, arithmetic: Arithmetic) -> ErrorSize:
    """The noise of the function `name` at `x`. Most functions get a few ULPs of their result."""
    usual: Array = arithmetic.function_error * np.abs(result) + arithmetic.underflow
    if name == "exp":
        return exp_error(x, arithmetic) * np.abs(result) + arithmetic.underflow
    if name == "sigmoid":
        return sigmoid_noise(x, result, arithmetic)
    if name == "erf" and (arithmetic.fast_math or arithmetic.intermediate):
        # Fast kernels, and PyTorch's 16-bit ones, compute 1 - p(t) exp(-x^2), whose error is absolute.
        return usual + arithmetic.function_error
    if not arithmetic.fast_math:
        return usual
    if name == "expm1":
        # The fast form is exp(x) - 1.
        return np.asarray(usual + exp_error(x, arithmetic) * np.abs(result + 1))
    if name in ("log", "tanh"):
        # The fast forms subtract numbers near 1, so their error is absolute.
        return usual + arithmetic.function_error
    if name in ("sin", "cos"):
        # The fast forms reduce the argument in working precision.
        return usual + (arithmetic.function_error + 2 * arithmetic.u * np.abs(x))
    return usual


def exp_error(x: Array, arithmetic: Arithmetic) -> ErrorSize:
    """The relative error of exp(x)."""
    # A fast exp is exp2(x log2(e)), and the rounding of that product grows with x.
    return arithmetic.function_error + (2 * arithmetic.u * np.abs(x) if arithmetic.fast_math else 0.0)


def sigmoid_noise(x: Array, result: Array, arithmetic: Arithmetic, argument_error: ErrorSize = 0.0) -> Array:
    relative = (exp_error(x, arithmetic) + argument_error) * np.abs(1 - result) + arithmetic.function_error
    # exp(-x) overflows where the result is subnormal, and the kernel then gives 0.
    size = np.abs(result)
    return np.asarray(relative * size + np.minimum(size, arithmetic.accumulator.smallest_normal))
