"""The error of a single element-wise function. Built-in ops and traced functions both read it here."""

import numpy as np

from ulpwatch.error_model.budget import ErrorSize
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import Array

# OpenCL allows its library functions this many ULPs, where that is more than usual. CUDA's are within these.
_LIBRARY_ULPS = {"tanh": 5, "tan": 5, "atan": 5, "atan2": 6, "erf": 16, "erfc": 16}
# The relative error of NVIDIA's tanh.approx, which CUDA's fast math uses.
_APPROXIMATE_TANH = 2.0**-11


def function_noise(
    name: str, x: Array, result: Array, arithmetic: Arithmetic, fused: bool = False
) -> ErrorSize:
    """The noise of the function `name` at `x`. Most functions get a few ULPs of their result.

    `fused` says that it is one step of a larger kernel.
    """
    relative = max(arithmetic.function_error, _LIBRARY_ULPS.get(name, 0) * arithmetic.u)
    usual: Array = relative * np.abs(result) + arithmetic.underflow
    if name == "exp":
        return exp_error(x, arithmetic) * np.abs(result) + arithmetic.underflow
    if name == "sigmoid":
        return sigmoid_noise(x, result, arithmetic)
    if name == "erf" and (arithmetic.fast_math or arithmetic.intermediate or fused):
        # Fast kernels, and PyTorch's 16-bit ones, compute 1 - p(t) exp(-x^2), whose error is absolute.
        return usual + arithmetic.function_error * (2 if fused and not arithmetic.fast_math else 1)
    if name == "tanh" and (arithmetic.fast_math or fused):
        # One fast form subtracts numbers near 1, so its error is absolute.
        # A traced function takes noise for four deviations, and this error may lie evenly within its limit.
        approximate = approximate_tanh_noise(arithmetic) * (3 if fused else 1)
        return usual + 8 * arithmetic.u + approximate * np.abs(result)
    if not arithmetic.fast_math:
        return usual
    if name == "expm1":
        # The fast form is exp(x) - 1.
        return asarray(usual + exp_error(x, arithmetic) * np.abs(result + 1))
    if name == "log":
        # The fast form subtracts numbers near 1, so its error is absolute.
        return usual + arithmetic.function_error
    if name in ("sin", "cos"):
        # The fast forms reduce the argument in working precision.
        return usual + (arithmetic.function_error + 2 * arithmetic.u * np.abs(x))
    return usual


def exp_error(x: Array, arithmetic: Arithmetic) -> ErrorSize:
    """The relative error of exp(x)."""
    # A fast exp is exp2(x log2(e)), and the rounding of that product grows with x. On a GPU it is the usual
    # one: Triton has no other by default.
    is_fast = arithmetic.fast_math or (arithmetic.on_gpu and arithmetic.accumulator.bits < 64)
    return arithmetic.function_error + (2 * arithmetic.u * np.abs(x) if is_fast else 0.0)


def approximate_tanh_noise(arithmetic: Arithmetic) -> float:
    """Relative to the result. There is no such instruction for float64."""
    return _APPROXIMATE_TANH / 2 if arithmetic.fast_math and arithmetic.accumulator.bits < 64 else 0.0


def sigmoid_noise(x: Array, result: Array, arithmetic: Arithmetic, argument_error: ErrorSize = 0.0) -> Array:
    relative = (exp_error(x, arithmetic) + argument_error) * np.abs(1 - result) + arithmetic.function_error
    # exp(-x) overflows where the result is subnormal, and the kernel then gives 0.
    size = np.abs(result)
    lost = np.minimum(size, arithmetic.accumulator.smallest_normal)
    # Fast GPU kernels, such as CUTLASS's, get it from tanh.approx.
    from_tanh = approximate_tanh_noise(arithmetic) * np.abs(result - 0.5) if arithmetic.on_gpu else 0.0
    return asarray(relative * size + lost + from_tanh)
