"""The smooth activations and the gated linear units.

Each reference avoids the cancellation that its usual kernels have.
"""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.primitives import approximate_tanh_noise, sigmoid_noise
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BudgetedOp, Elementwise, Op, Types
from ulpwatch.ops.elementwise import Relu, Unary, map_scalar
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import Array, Shape, Tensors
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.validation import AnyCase, Finite, NonNegative

QUICK_SLOPE = 1.702

Variant = Literal["reglu", "geglu", "geglu_erf", "geglu_quick", "swiglu", "swiglu_oai"]


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return asarray(np.where(x < 0, small, 1) / (1 + small))


def swish_error(x: Array, slope: float, arithmetic: Arithmetic) -> Array:
    """The error of x sigmoid(slope x)."""
    argument_error = 0.0 if slope == 1 else 2 * arithmetic.u * np.abs(slope * x)
    gate = sigmoid_noise(slope * x, sigmoid(slope * x), arithmetic, argument_error)
    return asarray(np.abs(x) * gate + arithmetic.underflow)


class Sigmoid(Unary):
    name = "sigmoid"

    def function(self, x: Array) -> Array:
        return sigmoid(x)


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
        return 0.5 * x * map_scalar(math.erfc, -x / math.sqrt(2))

    def usual_steps(self, x: Tensors) -> Array:
        # The exact form has the same cancellation, and NumPy has no erf.
        return asarray(
            0.5 * x["x"] * (1 + np.tanh(math.sqrt(2 / math.pi) * (x["x"] + 0.044715 * x["x"] ** 3)))
        )

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # Kernels add 1 to erf, so their error follows x even where the result is tiny.
        approximate = approximate_tanh_noise(arithmetic) / 2 if self.approximate == "tanh" else 0.0
        relative = arithmetic.function_error + arithmetic.u + approximate * np.minimum(np.abs(x), 1)
        return asarray(
            relative * np.abs(x) + arithmetic.function_error * np.abs(result) + arithmetic.underflow
        )


class Elu(Unary):
    name = "elu"

    def function(self, x: Array) -> Array:
        return np.where(x > 0, x, np.expm1(x))

    def usual_steps(self, x: Tensors) -> Array:
        return np.where(x["x"] > 0, x["x"], np.exp(x["x"]) - 1)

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
        return asarray(np.where(x > 0, self.alpha_p * x * x, below) + self.beta * x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        below = abs(self.alpha_n) * (np.abs(np.expm1(np.minimum(x, self.eps))) + np.abs(x))
        terms = np.where(x > 0, abs(self.alpha_p) * x * x, below) + np.abs(self.beta * x)
        return asarray(arithmetic.function_error * terms + arithmetic.underflow)


class Softplus(Unary):
    name = "softplus"

    def function(self, x: Array) -> Array:
        return np.logaddexp(0, x)

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # Kernels add 1 to exp(x), which loses the whole of a result below u.
        rounded = np.minimum(result, arithmetic.function_error if arithmetic.fast_math else arithmetic.u)
        return asarray(arithmetic.function_error * (result + sigmoid(x)) + rounded + arithmetic.underflow)


class HardSigmoid(Unary):
    name = "hardsigmoid"

    def function(self, x: Array) -> Array:
        return asarray(np.clip((x + 3) / 6, 0, 1))

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        # x / 6 + 1 / 2 cancels near -3. Beyond the ramp the result is exact.
        return np.where(np.abs(x) <= 3, arithmetic.function_error * result + arithmetic.u, 0.0)


class HardSwish(Unary):
    name = "hardswish"

    def function(self, x: Array) -> Array:
        return asarray(x * HardSigmoid().function(x))

    def error(self, x: Array, result: Array, arithmetic: Arithmetic) -> Array:
        ramp = np.where(np.abs(x) <= 3, arithmetic.u * np.abs(x), 0.0)
        return asarray(ramp + super().error(x, result, arithmetic))


ACTIVATIONS: list[type[Op]] = [Sigmoid, Silu, Gelu, GeluQuick, Elu, Xielu, Softplus, HardSigmoid, HardSwish]


_GATES: dict[str, Unary] = {
    "reglu": Relu(),
    "geglu": Gelu(approximate="tanh"),
    "geglu_erf": Gelu(),
    "geglu_quick": GeluQuick(),
    "swiglu": Silu(),
}


class Glu(Elementwise, BudgetedOp):
    """A gated linear unit in ggml's form: an activation of a, times b.

    Only swiglu_oai uses `alpha` and `limit`.
    """

    name = "glu"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b")

    variant: Annotated[Variant, AnyCase] = "swiglu"
    alpha: Finite = QUICK_SLOPE
    limit: NonNegative = 7.0

    def output_shape(self, types: Types) -> Shape:
        a, b = types["a"].shape, types["b"].shape
        if a != b:
            raise InputError(f"glu needs equal shapes, got {list(a)} and {list(b)}")
        return a

    def reference(self, x: Tensors) -> Array:
        return asarray(self._gate(x["a"]) * self._value(x["b"]))

    def usual_steps(self, x: Tensors) -> Array:
        gate = _GATES.get(self.variant)
        return self.reference(x) if gate is None else gate.usual_steps({"x": x["a"]}) * x["b"]

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        gate, value = self._gate(x["a"]), np.abs(self._value(x["b"]))
        gate_error: Array | float
        if self.variant == "swiglu_oai":
            gate_error = swish_error(np.minimum(x["a"], self.limit), self.alpha, arithmetic)
            value_error = arithmetic.u * (value + 1) + arithmetic.intermediate_error(value)
        else:
            gate_error, value_error = _GATES[self.variant].error(x["a"], gate, arithmetic), np.zeros(())
        # The gate may be rounded to 16 bits before the product, unless it is a or 0 already.
        narrowed = Budget() if self.variant == "reglu" else arithmetic.intermediate_budget(gate).times(value)
        product_error = arithmetic.u * np.abs(reference) + arithmetic.underflow
        own = gate_error * value + np.abs(gate) * value_error + product_error
        return Budget(arithmetic=own) + narrowed

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        yield Emulation(arithmetic.round_intermediate(self._gate(at(x["a"]))) * self._value(at(x["b"])))

    def _gate(self, a: Array) -> Array:
        if self.variant != "swiglu_oai":
            return _GATES[self.variant].function(a)
        capped = np.minimum(a, self.limit)
        return asarray(capped * sigmoid(self.alpha * capped))

    def _value(self, b: Array) -> Array:
        return np.clip(b, -self.limit, self.limit) + 1 if self.variant == "swiglu_oai" else b
