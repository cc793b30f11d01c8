"""The activations of Tensile's GEMM, in float64. Each takes x and the arguments p and q."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ulpwatch.ops.activations import Gelu, sigmoid, sigmoid_error, swish_error
from ulpwatch.ops.budget import Budget
from ulpwatch.ops.functions import exp_error
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array

_GELU = Gelu(approximate="tanh")


@dataclass(frozen=True)
class Activation:
    function: Callable[[Array, float, float], Array]
    arguments: int = 0
    # The error of evaluating it, from x, the result and p. None if it only selects or multiplies.
    error: Callable[[Array, Array, float, Arithmetic], Array] | None = None

    def budget(self, x: Array, incoming: Budget, p: float, q: float, arithmetic: Arithmetic) -> Budget:
        """The error of the result, where x is already off by `incoming`."""
        result, noise = self.function(x, p, q), incoming.noise
        # Differences over the whole allowance, since a slope would miss a kink or a jump within it.
        below, above = (np.abs(self.function(x + shift * noise, p, q) - result) for shift in (-2, 2))
        slope = np.where(noise > 0, np.maximum(below, above) / (2 * noise), 0.0)
        arguments_error = 2 * arithmetic.u * np.abs(result) if self.arguments else 0.0
        own = self.error(x, result, p, arithmetic) if self.error else 0.0
        return incoming.times(slope) + Budget(arithmetic=arguments_error + own)


def _clamp(x: Array, p: float, q: float) -> Array:
    # Not np.clip: as with C++'s min and max, NaN gives p.
    capped = np.minimum(x, q)
    return np.where(capped > p, capped, p)


def _dgelu(x: Array, p: float, q: float) -> Array:
    inner = 0.0356774 * x**3 + 0.797885 * x
    return np.asarray(0.5 * np.tanh(inner) + (0.0535161 * x**3 + 0.398942 * x) / np.cosh(inner) ** 2 + 0.5)


def _tanh_error(x: Array, result: Array, p: float, arithmetic: Arithmetic) -> Array:
    # The fast form's error is a share of q, which is the result over tanh(p x).
    size = np.abs(result) / np.maximum(np.abs(np.tanh(p * x)), 1e-300) if arithmetic.fast_math else result
    return np.asarray(arithmetic.function_error * np.abs(size))


def _gelu_error(x: Array, result: Array, p: float, arithmetic: Arithmetic) -> Array:
    return _GELU.error(x, result, arithmetic)


GEMM_ACTIVATIONS = {
    "none": Activation(lambda x, p, q: x),
    "abs": Activation(lambda x, p, q: np.abs(x)),
    "relu": Activation(lambda x, p, q: np.where(x > 0, x, 0.0)),
    "leaky_relu": Activation(lambda x, p, q: np.where(x > 0, x, p * x), 1),
    "clipped_relu": Activation(lambda x, p, q: np.where(x > p, np.minimum(x, q), min(0.0, q)), 2),
    "clamp": Activation(_clamp, 2),
    "sigmoid": Activation(lambda x, p, q: sigmoid(x), 0, lambda x, y, p, on: sigmoid_error(x, on)),
    "silu": Activation(lambda x, p, q: x * sigmoid(x), 0, lambda x, y, p, on: swish_error(x, 1, on)),
    "tanh": Activation(lambda x, p, q: q * np.tanh(p * x), 2, _tanh_error),
    "exp": Activation(lambda x, p, q: np.exp(x), 0, lambda x, y, p, on: exp_error(x, on) * y + on.underflow),
    "gelu": Activation(lambda x, p, q: _GELU.function(x), 0, _gelu_error),
    "gelu_scaling": Activation(
        lambda x, p, q: p * _GELU.function(x), 1, lambda x, y, p, on: _GELU.error(p * x, y, on)
    ),
    # Its terms are near 1/2 and cancel, so the error is absolute.
    "dgelu": Activation(_dgelu, 0, lambda x, y, p, on: on.function_error * (1 + np.abs(y))),
}
