"""Softmax and the norms. Their noise is each rounding error carried to the output, to first order."""

import math
from collections.abc import Iterator
from itertools import product
from typing import ClassVar, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic, rounding_error
from ulpwatch.error_model.sums import sum_budget
from ulpwatch.errors import InputError
from ulpwatch.ops.base import (
    BudgetedOp,
    InputAxes,
    Region,
    Rowwise,
    Types,
    checked_axis,
    last_axes,
    repeats_into,
    tiled,
    with_rank,
)
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import Array, Index, Shape, Tensors, widen
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.validation import Finite, NonNegative


class Softmax(BudgetedOp):
    name = "softmax"
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    axis: int = -1

    def output_shape(self, types: Types) -> Shape:
        checked_axis(self.axis, types["x"].shape)
        return types["x"].shape

    def input_axes(self, types: Types) -> InputAxes:
        rank = len(types["x"].shape)
        return {"x": tuple(None if (axis - self.axis) % rank == 0 else axis for axis in last_axes(rank))}

    def reference(self, x: Tensors) -> Array:
        return softmax(x["x"], self.axis)

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        weights = np.exp(below_maximum(x["x"], self.axis))
        own = weight_errors(x["x"], self.axis, arithmetic)
        relative = own + (reference * own).sum(self.axis, keepdims=True)
        # Vectorised exps return 0 in place of a subnormal weight.
        lost = np.minimum(reference, arithmetic.accumulator.smallest_normal)
        summing = denominator_budget(weights, self.axis, arithmetic).times(reference)
        narrowed = _rounded_weights_budget(weights, self.axis, arithmetic)
        return summing + narrowed + Budget(arithmetic=reference * relative + lost)

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        weights = np.exp(below_maximum(x["x"], self.axis))
        total = weights.sum(self.axis, keepdims=True)
        yield Emulation(arithmetic.round_intermediate(at(weights)) / at(total))


class SoftMax(Rowwise, BudgetedOp):
    """ggml's softmax(scale x + slope mask) on the rows of x [..., heads, rows, n], with ALiBi's slopes.

    A head's sink is one more score in each of its rows, which counts in the denominator and has no output.
    """

    name = "soft_max"
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    optional_inputs: ClassVar[tuple[str, ...]] = ("mask", "sinks")
    side_inputs: ClassVar[tuple[str, ...]] = ("mask", "sinks")

    scale: Finite = 1.0
    max_bias: NonNegative = 0.0
    # Of a tile: which heads it has, and of how many.
    _tile_heads: tuple[slice, int] | None = PrivateAttr(None)

    def output_shape(self, types: Types) -> Shape:
        x = types["x"].shape
        if not x:
            raise InputError("soft_max needs at least one axis", "x")
        if "sinks" in types and types["sinks"].shape != (heads := x[-3:-2] or (1,)):
            raise InputError(
                f"expected one sink for each head, {list(heads)}, got {list(types['sinks'].shape)}", "sinks"
            )
        if "mask" not in types:
            if self.max_bias:
                raise InputError("soft_max needs the input 'mask' unless max_bias is 0")
            return x
        mask = types["mask"].shape
        fits = min(len(x), 2) <= len(mask) <= len(x) and mask[-1] == x[-1] and mask[-2:-1] >= x[-2:-1]
        if not fits or not repeats_into(mask[:-2], x[:-2]):
            raise InputError(
                f"a mask for {list(x)} needs rows as long, at least as many of them, and batch sizes that "
                f"divide those of x; got {list(mask)}",
                "mask",
            )
        return x

    def reference(self, x: Tensors) -> Array:
        return softmax(self._scores(x), -1)[..., : x["x"].shape[-1]]

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        scaled, bias = self.scale * x["x"], self._bias(x)
        # A slope is a power of a rounded base, with an exponent of up to twice the number of heads.
        slope_roundings = 2 + self._own_heads(x)[1] if self.max_bias else 0
        roundings = np.abs(scaled) * (self.scale != 1) + np.abs(bias) * slope_roundings
        roundings = roundings + np.abs(scaled + bias) * (bias != 0)
        shifts = reference * arithmetic.u * np.where(np.isfinite(roundings), roundings, 0.0)
        # A shift of one score moves its own weight up, and through the sum, every weight down.
        moved = shifts * (1 - reference) + reference * (shifts.sum(-1, keepdims=True) - shifts)
        scores = self._scores(x)
        plain = Softmax().budget({"x": scores}, softmax(scores, -1), arithmetic)
        length = reference.shape[-1]
        return Budget(arithmetic=moved) + plain.mapped(lambda size: size[..., :length] if size.ndim else size)

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        length = x["x"].shape[-1]
        return Softmax().emulations(
            {"x": self._scores(x)}, arithmetic, lambda y: at(asarray(y)[..., :length])
        )

    def at_rows(self, x: Tensors, index: Index) -> tuple["SoftMax", Tensors]:
        """An op and inputs that give these rows of the output. Each takes its head's slope and sink along."""
        rows = {"x": np.atleast_2d(x["x"][index])}
        head = index[-2] if len(index) > 1 else np.zeros(len(rows["x"]), int)
        if "mask" in x:
            mask = with_rank(x["mask"], x["x"].ndim)
            masks = widen(np.atleast_2d(mask[tuple(map(np.mod, index, mask.shape))]))
            rows["mask"] = masks * self.slopes(_heads(x["x"]))[head, None]
        if "sinks" in x:
            rows["sinks"] = x["sinks"][head]
        return SoftMax(scale=self.scale), rows

    def input_axes(self, types: Types) -> InputAxes:
        rows = super().input_axes(types)["x"]
        return {"x": rows, "mask": rows, "sinks": (-3,) if len(rows) > 2 else ()}

    def tile(self, inputs: Tensors, region: Region, shape: Shape) -> tuple[Self, Tensors]:
        op, x = self.model_copy(), {**inputs, "x": inputs["x"][region]}
        if len(shape) > 2:
            op._tile_heads = region[-3], shape[-3]
            x |= {"sinks": x["sinks"][region[-3]]} if "sinks" in x else {}
        if "mask" in x:
            mask = with_rank(x["mask"], len(shape))
            spans = zip(region[:-1], mask.shape, strict=False)
            x["mask"] = mask[np.ix_(*(np.arange(span.start, span.stop) % size for span, size in spans))]
        return op, x

    def _own_heads(self, x: Tensors) -> tuple[slice, int]:
        return self._tile_heads or (slice(None), _heads(x["x"]))

    def _scores(self, x: Tensors) -> Array:
        """With the sinks, if there are any, as a last column."""
        scores = asarray(self.scale * x["x"] + self._bias(x))
        if "sinks" not in x:
            return scores
        # The matrix that `at_rows` gives has a sink for each row.
        sinks = x["sinks"].reshape((-1, 1, 1)[: scores.ndim])
        return np.concatenate([scores, np.broadcast_to(sinks, (*scores.shape[:-1], 1))], -1)

    def _bias(self, x: Tensors) -> Array:
        if "mask" not in x:
            return np.zeros(())
        mask = tiled(x["mask"], x["x"].shape)
        own, heads = self._own_heads(x)
        slopes = self.slopes(heads)[own]
        return asarray(mask * (slopes[:, None, None] if mask.ndim > 2 else slopes))

    def slopes(self, heads: int) -> Array:
        """A geometric series over a power of two of the heads. The others fall between its terms."""
        leading, head = 2 ** (max(heads, 1).bit_length() - 1), np.arange(heads)
        steps = np.where(head < leading, head + 1, head - leading + 0.5)
        return asarray(np.exp2(-self.max_bias * steps / leading))


class Norm(Rowwise, BudgetedOp):
    """Normalises the last axis."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)

    eps: NonNegative

    def centred(self, values: Array) -> Array:
        return values

    def reference(self, x: Tensors) -> Array:
        centred = self.centred(x["x"])
        weighted = centred * _inverse_rms(centred, self.eps) * x.get("weight", 1.0)
        return asarray(weighted + x["bias"] if "bias" in x else weighted)

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        whole, rounded = self.centred(x["x"]), arithmetic.round_intermediate
        exact, weight, bias = _inverse_rms(whole, self.eps), at(x.get("weight", 1.0)), at(x.get("bias", 0.0))
        scales = [exact, *_rounded_scales(exact, whole.shape[-1], arithmetic)]
        for centred, scale in product((at(whole), rounded(at(whole))), map(at, scales)):
            for weighted in (
                centred * scale * weight,
                rounded(centred * scale) * weight,
                rounded(centred * weight) * scale,
                centred * rounded(scale * weight),
            ):
                yield Emulation(weighted + bias)
                if "bias" in x:
                    yield Emulation(rounded(weighted) + bias)

    def scaling_budget(self, x: Tensors, values: Array, arithmetic: Arithmetic) -> Budget:
        """The error of the sum of squares, its inverse root, and rounding to 16 bits before the weight."""
        scale = _inverse_rms(values, self.eps)
        normalised, length = np.abs(values) * scale, values.shape[-1]
        squares = sum_budget(values * values, -1, arithmetic).times(scale * scale / (2 * length))
        relative = squares.as_shared() + Budget(arithmetic=arithmetic.function_error)
        # Alone, a 16-bit scale fits the allowance of the normalised value, which is then not rounded.
        if arithmetic.intermediate and len(x) > 1:
            lost = np.abs(np.stack(_rounded_scales(scale, length, arithmetic)) - scale).max(0)
            relative += Budget(
                intermediate=np.minimum(lost / scale, arithmetic.intermediate.unit_roundoff) / 2
            )
        return relative.times(normalised) + arithmetic.intermediate_budget(values * scale)

    def output_shape(self, types: Types) -> Shape:
        shape = types["x"].shape
        if not shape:
            raise InputError(f"{self.name} needs at least one axis", "x")
        for name in self.optional_inputs:
            if name in types and types[name].shape != shape[-1:]:
                raise InputError(f"the shape must be {list(shape[-1:])}, got {list(types[name].shape)}", name)
        return shape


class RmsNorm(Norm):
    name = "rms_norm"
    optional_inputs: ClassVar[tuple[str, ...]] = ("weight",)

    eps: NonNegative = 1e-6

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        budget = self.scaling_budget(x, x["x"], arithmetic).times(np.abs(x.get("weight", 1.0)))
        return budget + Budget(arithmetic=arithmetic.underflow)


class LayerNorm(Norm):
    """The variance is over n, not n - 1."""

    name = "layer_norm"
    optional_inputs: ClassVar[tuple[str, ...]] = ("weight", "bias")

    eps: NonNegative = 1e-5

    def centred(self, values: Array) -> Array:
        return asarray(values - _row_mean(values))

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        centred, size = self.centred(x["x"]), np.abs(x["x"])
        scale = _inverse_rms(centred, self.eps)
        centring = sum_budget(x["x"], -1, arithmetic).times(scale / size.shape[-1]).as_shared()
        # A running variance inherits the rounding of the running mean.
        inherited = arithmetic.u * _row_mean(size) * scale * (1 + np.abs(centred) * scale)
        budget = centring + self.scaling_budget(x, centred, arithmetic)
        budget += Budget(arithmetic=inherited + arithmetic.u * size * scale)
        weight, bias = x.get("weight", 1.0), x.get("bias", 0.0)
        adding = Budget(arithmetic=arithmetic.u * (np.abs(reference) + np.abs(bias)) + arithmetic.underflow)
        return budget.times(np.abs(weight)) + adding


def below_maximum(values: Array, axis: int) -> Array:
    return asarray(values - values.max(axis, keepdims=True, initial=-np.inf))


def softmax(values: Array, axis: int) -> Array:
    weights = np.exp(below_maximum(values, axis))
    return asarray(weights / weights.sum(axis, keepdims=True))


def weight_errors(values: Array, axis: int, arithmetic: Arithmetic) -> Array:
    """The relative error of exp(x - max), which is exact at a masked, infinitely negative x."""
    distance = np.abs(below_maximum(values, axis))
    return np.where(np.isinf(distance), 0.0, arithmetic.function_error + 2 * arithmetic.u * distance)


def denominator_budget(weights: Array, axis: int, arithmetic: Arithmetic) -> Budget:
    """The relative error of adding up exp(x - max). A whole row shares it."""
    total = weights.sum(axis, keepdims=True)
    # An online softmax rescales its sum so far at each new maximum, and on a ramp always by the same factor.
    rises = np.diff(np.maximum.accumulate(weights, axis), axis=axis, prepend=0) > 0
    rescaled = np.where(rises, np.cumsum(weights, axis) - weights, 0).sum(axis, keepdims=True)
    budget = sum_budget(weights, axis, arithmetic) + Budget(drift=arithmetic.u * rescaled)
    return budget.times(1 / total).as_shared()


def _rounded_weights_budget(weights: Array, axis: int, arithmetic: Arithmetic) -> Budget:
    """The error of storing the weights in the 16-bit output until their sum is known.

    PyTorch does that on any axis but the last.
    """
    if arithmetic.intermediate is None:
        return Budget()
    total = weights.sum(axis, keepdims=True)
    # The sum may be that of the rounded weights.
    shift = np.abs(rounding_error(weights, arithmetic.intermediate).sum(axis, keepdims=True)) / total
    # One rounding has a hard bound, and needs a margin only for crossing a power of two.
    own = arithmetic.intermediate_budget(weights)
    own.parts["intermediate"] *= 0.75
    own += Budget(drift=0.75 * shift * weights)
    return own.times(1 / total)


def _row_mean(values: Array) -> Array:
    return asarray(values.sum(-1, keepdims=True) / values.shape[-1])


def _inverse_rms(values: Array, eps: float) -> Array:
    return asarray(1 / np.sqrt(_row_mean(values * values) + eps))


def _rounded_scales(scale: Array, length: int, arithmetic: Arithmetic) -> list[Array]:
    """The scales that a kernel may use if it rounds the scale, or the root it divides by, to 16 bits.

    Near a tie, both neighbours are included.
    """
    error = arithmetic.u * math.sqrt(length) + arithmetic.function_error
    rounded = arithmetic.round_intermediate
    computed = (scale, scale * (1 - error), scale * (1 + error))
    return [found for each in computed for found in (rounded(each), 1 / rounded(1 / each))]


def _heads(x: Array) -> int:
    return int(x.shape[-3]) if x.ndim > 2 else 1
