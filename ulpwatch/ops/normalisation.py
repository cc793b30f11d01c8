"""Softmax and the norms. Their noise is each rounding error carried to the output, to first order."""

import math
from typing import ClassVar

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Op, Tensors, Types, checked_axis
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, Shape
from ulpwatch.validation import NonNegative


def below_maximum(values: Array, axis: int) -> Array:
    return np.asarray(values - values.max(axis, keepdims=True, initial=-np.inf))


def softmax(values: Array, axis: int) -> Array:
    weights = np.exp(below_maximum(values, axis))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def weight_errors(values: Array, axis: int, arithmetic: Arithmetic) -> Array:
    """The relative error of exp(x - max), which is exact at a masked, infinitely negative x."""
    distance = np.abs(below_maximum(values, axis))
    return np.where(np.isinf(distance), 0.0, arithmetic.function_error + 2 * arithmetic.u * distance)


class Softmax(Op):
    name = "softmax"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    axis: int = -1

    def output_shape(self, types: Types) -> Shape:
        checked_axis(self.axis, types["x"].shape)
        return types["x"].shape

    def reference(self, x: Tensors) -> Array:
        return softmax(x["x"], self.axis)

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        own = weight_errors(x["x"], self.axis, arithmetic)
        total = (reference * own).sum(self.axis, keepdims=True) + arithmetic.u * math.sqrt(
            own.shape[self.axis]
        )
        # Vectorised exps return 0 in place of a subnormal weight.
        lost = np.minimum(reference, arithmetic.accumulator.smallest_normal)
        # PyTorch, on any axis but the last, keeps the weights in the 16-bit output until it has their sum.
        largest = reference.max(self.axis, keepdims=True, initial=0)
        narrowed = arithmetic.intermediate_error(reference / largest) * largest
        return np.asarray(reference * (own + total) + lost + narrowed)


class Norm(Op):
    """Normalises the last axis."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def output_shape(self, types: Types) -> Shape:
        shape = types["x"].shape
        if not shape:
            raise InputError(f"{self.name} needs at least one axis", "x")
        for name in self.optional_inputs:
            if name in types and types[name].shape != shape[-1:]:
                raise InputError(f"the shape must be {list(shape[-1:])}, got {list(types[name].shape)}", name)
        return shape


def _row_mean(values: Array) -> Array:
    return np.asarray(values.sum(-1, keepdims=True) / values.shape[-1])


def _inverse_rms(values: Array, eps: float) -> Array:
    return np.asarray(1 / np.sqrt(_row_mean(values * values) + eps))


def _scaling_error(normalised: Array, arithmetic: Arithmetic) -> Array:
    """From the sum of squares, its inverse root, and rounding to 16 bits before the weight."""
    relative = arithmetic.u * math.sqrt(normalised.shape[-1]) / 2 + arithmetic.function_error
    return relative * normalised + arithmetic.intermediate_error(normalised)


class RmsNorm(Norm):
    name = "rms_norm"
    optional_inputs: ClassVar[tuple[str, ...]] = ("weight",)

    eps: NonNegative = 1e-6

    def reference(self, x: Tensors) -> Array:
        return np.asarray(x["x"] * _inverse_rms(x["x"], self.eps) * x.get("weight", 1.0))

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        error = _scaling_error(np.abs(x["x"]) * _inverse_rms(x["x"], self.eps), arithmetic)
        return np.asarray(error * np.abs(x.get("weight", 1.0)) + arithmetic.underflow)


class LayerNorm(Norm):
    """The variance is over n, not n - 1."""

    name = "layer_norm"
    optional_inputs: ClassVar[tuple[str, ...]] = ("weight", "bias")

    eps: NonNegative = 1e-5

    def reference(self, x: Tensors) -> Array:
        centred = x["x"] - _row_mean(x["x"])
        return np.asarray(
            centred * _inverse_rms(centred, self.eps) * x.get("weight", 1.0) + x.get("bias", 0.0)
        )

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        centred, size = x["x"] - _row_mean(x["x"]), np.abs(x["x"])
        scale = _inverse_rms(centred, self.eps)
        normalised = np.abs(centred) * scale
        typical = arithmetic.u * _row_mean(size) * scale
        centring = math.sqrt(size.shape[-1]) * typical + arithmetic.u * size * scale
        # A running variance inherits the rounding of the running mean.
        error = centring + normalised * typical + _scaling_error(normalised, arithmetic)
        bias_error = arithmetic.u * (np.abs(reference) + np.abs(x.get("bias", 0.0)))
        return np.asarray(error * np.abs(x.get("weight", 1.0)) + bias_error + arithmetic.underflow)
