"""Scaled dot-product attention."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import (
    SIGNIFICAND_BINS,
    Budget,
    Emulation,
    significand_counts,
)
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.products import RowProfile, product_budget
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BudgetedOp, InputAxes, Region, Types, last_axes
from ulpwatch.ops.normalisation import below_maximum, denominator_budget, softmax, weight_errors
from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.dtypes import Array, FloatFormat, Shape, Tensors
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.validation import AnyCase, Finite

# The score matrix is never held whole: at long sequences it dwarfs the inputs.
_SCORES_AT_ONCE = 2**20


class _Strip(NamedTuple):
    """A few queries of one head, the keys and values that they may see, and their masked scores."""

    where: tuple[int | slice | Array, ...]
    q: Array
    k: Array
    v: Array
    scores: Array
    # The share of the strip's queries that is here. The others are in another tile, or are not wanted.
    share: float


class Attention(BudgetedOp):
    """On [..., heads, seq, dim]. Query heads may share key heads. A query that sees no key gives zeros."""

    name = "attention"
    inputs: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    weighting_inputs: ClassVar[tuple[str, ...]] = ("q", "k")
    product_rank: ClassVar[int | None] = 0
    skips_rows: ClassVar[bool] = True

    causal: bool = False
    align: Annotated[Literal["top_left", "bottom_right"], AnyCase] = "top_left"
    scale: Finite | None = None
    # Of a tile: its first query's number, and how many the whole op has.
    _tile_queries: tuple[int, int] | None = PrivateAttr(None)

    def output_shape(self, types: Types) -> Shape:
        q, k, v = (types[name].shape for name in self.inputs)
        fits = len(q) == len(k) >= 2 and k[:-1] == v[:-1] and q[:-3] == k[:-3] and q[-1] == k[-1] > 0
        if not fits or (len(q) > 2 and q[-3] != k[-3] and (not k[-3] or q[-3] % k[-3])):
            raise InputError(
                "attention needs q [..., heads, L, dim], k [..., kv_heads, S, dim] and v [..., kv_heads, S, "
                f"dim_v], with kv_heads dividing heads; got {list(q)}, {list(k)} and {list(v)}"
            )
        return (*q[:-1], v[-1])

    def scalars(self, types: Types) -> dict[str, Any]:
        return {**super().scalars(types), "scale": self._scale(types["q"].shape[-1])}

    def unit_of_work(self, shapes: Mapping[str, Shape]) -> int:
        """One head's scores or keys, whichever are more."""
        return math.prod(shapes.get("k", ())[-2:-1]) * max(shapes.get("q", ())[-2:], default=0)

    def input_axes(self, types: Types) -> InputAxes:
        heads = last_axes(len(types["q"].shape) - 2, 2)
        return {"q": (*heads, -2, None), "k": (*heads, None, None), "v": (*heads, None, None)}

    def tile(self, inputs: Tensors, region: Region, shape: Shape) -> tuple["Attention", Tensors]:
        op = self.model_copy()
        op._tile_queries = region[-2].start, shape[-2]
        return op, super().tile(inputs, region, shape)[1]

    def reference(self, x: Tensors) -> Array:
        output = zeros((*x["q"].shape[:-1], x["v"].shape[-1]), x["q"])
        for where, _, _, v, scores, _ in self._strips(x):
            output[where] = softmax(scores, -1) @ v
        return output

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        arithmetic = _with_format_of_weights(arithmetic)
        budget, counts, shared = (
            Budget(),
            zeros([SIGNIFICAND_BINS], reference),
            zeros(reference.shape, reference),
        )
        for where, q, k, v, scores, share in self._strips(x) if x["k"].size else ():
            arithmetic = replace(arithmetic, product_share=share)
            raw, result = np.exp(below_maximum(scores, -1)), reference[where]
            total = raw.sum(-1, keepdims=True)
            weights = raw / total
            own = Budget(arithmetic=weight_errors(scores, -1, arithmetic))
            shifts = (self._score_budget(q, k, arithmetic) + own).times(weights)
            piece = _propagate_weight_errors(shifts, v, result) + product_budget(
                weights, v, arithmetic, unscaled=False
            )
            piece += denominator_budget(raw, -1, arithmetic).times(np.abs(result))
            # Vectorised exps return 0 in place of a subnormal weight.
            lost = np.minimum(weights, arithmetic.accumulator.smallest_normal)
            piece += Budget(arithmetic=(arithmetic.function_error * weights + lost) @ np.abs(v))
            if arithmetic.intermediate:
                piece += _narrowed_weights(weights, v, arithmetic, arithmetic.intermediate)
                # The largest weight is 1 before its division, which is exact.
                inexact = np.where(raw < 1, weights, 0.0)
                counts += significand_counts(raw, inexact)
                shared[where] = np.maximum(np.abs(inexact @ v), np.sqrt(np.square(inexact) @ np.square(v)))
            budget.set_region(where, piece, reference)
        if "intermediate" not in budget.parts:
            return budget
        # A whole row shares its weights' roundings, which average out only over different weights. A kernel
        # that works in tiles rounds other weights than `emulations` does.
        return budget + Budget(None, counts, shared_error=arithmetic.intermediate_error(shared))

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        """The weights are rounded before their division (summed unrounded or rounded), or after it."""
        arithmetic = _with_format_of_weights(arithmetic)
        outputs = zeros((3, *x["q"].shape[:-1], x["v"].shape[-1]), x["q"])
        for where, _, _, v, scores, _ in self._strips(x):
            raw = np.exp(below_maximum(scores, -1))
            rounded, total = arithmetic.round_intermediate(raw), raw.sum(-1, keepdims=True)
            outputs[0][where] = rounded @ v / total
            outputs[1][where] = rounded @ v / rounded.sum(-1, keepdims=True)
            outputs[2][where] = arithmetic.round_intermediate(raw / total) @ v
        return (Emulation(at(output)) for output in outputs)

    def _score_budget(self, q: Array, k: Array, arithmetic: Arithmetic) -> Budget:
        u, dim = arithmetic.u, q.shape[-1]
        if arithmetic.unit and arithmetic.unit.is_coarse:
            # The bound below would be as large as the output.
            scores = product_budget(q, k.T, replace(arithmetic, partials=None))
            return scores.times(abs(self._scale(dim)))
        sizes = np.abs(q) @ np.abs(k).T * abs(self._scale(dim))
        correlation = np.minimum(RowProfile(q).correlation(u), RowProfile(k).correlation(u).T)
        budget = Budget(
            arithmetic=u * (math.sqrt(dim) + 2),
            drift=u * dim / 4 * correlation + arithmetic.truncation_error(dim),
            reserve=u * dim / 2,
        )
        if arithmetic.operand_error:
            budget += Budget(operands=arithmetic.operand_error)
        return budget.times(sizes)

    def _scale(self, dim: int) -> float:
        return 1 / math.sqrt(dim) if self.scale is None else self.scale

    def _strips(self, x: Tensors) -> Iterator[_Strip]:
        """Where the strips begin decides how many keys their sums have, so a tile keeps the whole op's."""
        held, keys = x["q"].shape[-2], x["k"].shape[-2]
        offset, queries = self._tile_queries or (0, held)
        diagonal = keys - queries if self.align == "bottom_right" else 0
        first_seeing = max(0, -diagonal) if self.causal else 0
        step = max(1, _SCORES_AT_ONCE // max(keys, 1))
        for head in np.ndindex(x["q"].shape[:-2]):
            shared = (*head[:-1], head[-1] * x["k"].shape[-3] // x["q"].shape[-3]) if head else ()
            k, v = x["k"][shared], x["v"][shared]
            starts = set(range(first_seeing, queries, step))
            if self.causal:
                # A weight of 0 would not cancel a NaN, so strips are cut where a NaN key becomes visible.
                nonfinite_keys = np.flatnonzero(~(np.isfinite(k).all(-1) & np.isfinite(v).all(-1))) - diagonal
                starts.update(
                    nonfinite_keys[(nonfinite_keys > first_seeing) & (nonfinite_keys < queries)].tolist()
                )
            for first, end in pairwise([*sorted(starts), queries]):
                rows = np.arange(max(first - offset, 0), min(end - offset, held))
                if self._wanted_rows is not None:
                    rows = rows[self._wanted_rows[head][rows]]
                if not rows.size:
                    continue
                is_run = rows[-1] - rows[0] < rows.size
                where = (*head, slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows)
                q, seen = x["q"][where], min(keys, end + diagonal) if self.causal else keys
                scores = q @ k[:seen].T * self._scale(q.shape[-1])
                if self.causal:
                    last_seen = asarray(rows[:, None] + (offset + diagonal), like=scores)
                    scores[np.arange(seen) > last_seen] = -np.inf
                yield _Strip(where, q, k[:seen], v[:seen], scores, rows.size / (end - first))


def _with_format_of_weights(arithmetic: Arithmetic) -> Arithmetic:
    """A kernel whose q, k and v are all float8 rounds the weights to that too, to multiply them by v."""
    if arithmetic.stored and arithmetic.stored.bits == 8:
        return replace(arithmetic, intermediate=arithmetic.stored)
    if len(arithmetic.operands) == 3 and all(form.bits == 8 for form in arithmetic.operands):
        return replace(arithmetic, intermediate=arithmetic.operands[-1])
    return arithmetic


def _propagate_weight_errors(shifts: Budget, v: Array, result: Array) -> Budget:
    """Carries errors in the softmax weights to the output.

    An error in one weight moves the denominator too, so it acts on the distance from v to the result. The
    distances of both from any centre bound that. The mean suits values with an offset, but not a row whose
    weight lies on keys far from it, as on an attention sink.
    """

    def around(centre: Array | float) -> Budget:
        values, distance = np.abs(v - centre), np.abs(result - centre)
        return shifts.mapped(lambda shift: shift @ values + shift.sum(-1, keepdims=True) * distance)

    mean, plain = v.mean(0), around(0.0)
    if not (has_offset := np.abs(mean) > v.std(0)).any():
        return plain
    centred = around(np.where(has_offset, mean, 0.0))
    return Budget(**{name: np.minimum(x, centred.parts[name]) for name, x in plain.parts.items()})


def _narrowed_weights(weights: Array, v: Array, arithmetic: Arithmetic, form: FloatFormat) -> Budget:
    """The error of rounding the weights. The errors are independent unless weights are equal."""
    # Where even shares of 1 would all but vanish, a kernel rounds the weights before it divides them.
    vanish = weights.shape[-1] * form.smallest_subnormal > (1 / 2 if arithmetic.stored else 1 / 4)
    scale = weights.max(-1, keepdims=True) if vanish else 1.0
    errors, profile = scale * arithmetic.intermediate_error(weights / scale), RowProfile(weights)
    seen, net = np.maximum(np.count_nonzero(weights, axis=-1, keepdims=True), 1), np.abs(errors @ v)
    # Both the numerator and the denominator may see the roundings. This is a bound, so it needs no margin.
    worst = (errors @ np.abs(v) + errors.sum(-1, keepdims=True) * np.abs(weights @ v)) / 2
    # The allowance, which is twice this, is six standard deviations.
    scattered = 1.75 * np.sqrt((1 + profile.repetition * seen) * (np.square(errors) @ np.square(v)))
    correlated = profile.correlation(form.unit_roundoff / seen) * net
    subnormal_error = np.abs(np.where(weights < scale * form.smallest_normal, errors, 0.0) @ v)
    likely = np.minimum(np.maximum(scattered, correlated) + subnormal_error, worst)
    return Budget(intermediate=likely, correlated_error=subnormal_error, reserve=worst - likely)
