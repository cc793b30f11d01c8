"""The error of a sum whose order of addition is unknown. docs/explanation/tolerance.md derives it.

Each addition rounds its term to the grid of the partial sum. That gives two sources of error:

- rounding: errors of random sign, which grow with the square root of the length.
- drift: errors of one sign, which grow with the length. Equal terms all round the same way, and a term
  below half a step of the sum is lost altogether.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ulpwatch.error_model.budget import (
    Budget,
    ErrorSize,
    correlated_share,
    repetition_probability,
    significand_counts,
)
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.dtypes import Array, is_complex
from ulpwatch.tensors.parallel import map_pieces
from ulpwatch.tensors.rounding import spacing

# Partial sums are sampled at the ends of at least this many chunks, and in this many vector lanes.
_MIN_CHUNKS = 8
_LANES = 16
# Drift is measured in this many segments, so that opposite drifts along a sum do not cancel.
_DRIFT_SEGMENTS = 4
# `drift_bound` follows the partial sum through this many powers of two below its final value.
_BINADES = 6


def sum_budget(terms: Array, axis: int, arithmetic: Arithmetic, unscaled: bool = False) -> Budget:
    """The budget of the sums of `terms` along `axis`, which is kept with size 1.

    Set `unscaled` if the kernel adds exactly these terms, and not some multiple of them. That tightens the
    bound on drift.
    """
    terms = np.moveaxis(terms, axis, -1)
    if is_complex(terms.dtype):
        budget = _real_sum_budget(terms.real, arithmetic, unscaled) + _real_sum_budget(
            terms.imag, arithmetic, unscaled
        )
    else:
        budget = _real_sum_budget(terms, arithmetic, unscaled)
    return budget.mapped(lambda size: np.moveaxis(size, -1, axis))


def accumulation_budget(
    count: Array,
    norm: Array,
    total: Array,
    operands: Sequence[Array],
    multiplies: bool,
    arithmetic: Arithmetic,
) -> Budget:
    """For sums of which only the `count` of terms, their root sum of squares and `total` are known.

    The terms are the elements of `operands` or, if it `multiplies`, their products.
    """
    additions, partial = np.maximum(count - (0 if multiplies else 1), 0), np.maximum(total, 3 * norm)
    repetitions = [repetition_probability(significand_counts(np.abs(x))) for x in operands]
    repetition = math.prod(repetitions) if multiplies else max(repetitions)
    # Equal terms round alike. Beyond sqrt(count) of them, that outweighs the random error.
    drift = arithmetic.u * additions * total * correlated_share(repetition) / 4
    budget = Budget(rounding=arithmetic.u * np.sqrt(additions) * partial, drift=drift)
    if multiplies:
        # The terms' magnitudes add up to somewhat less than this bound.
        one_sided = np.nan_to_num(2 * total / (np.sqrt(count) * norm))
        truncation = arithmetic.truncation_error(int(np.max(additions, initial=0)), one_sided) * partial
        budget += Budget(drift=np.maximum(truncation - drift, 0), operands=arithmetic.operand_error * partial)
    return budget + arithmetic.partials_error(partial, norm)


def partial_sum_size(sum_of: Callable[[slice], Array], norm: Array, length: int) -> Array:
    """How large a sum's partial sums are, in the worst of the usual orders of addition.

    The orders are forwards, backwards, in vector lanes and random. The size is sqrt(3) times the RMS partial
    sum, which for equal terms is the total. `sum_of` adds up a slice of the terms into a new array, and
    `norm` is the root of the sum of their squares.
    """
    # A chunk or a lane this short accumulates no more than is allowed for a random walk.
    count = 2 ** math.ceil(math.log2(max(math.sqrt(length) / 8, _MIN_CHUNKS)))
    sums = [sum_of(run) for run in _equal_slices(length, count)]
    in_order = map_pieces(norm.shape, lambda cut: {"reach": sequential_size([cut(x) for x in sums])})["reach"]
    # Terms of alternating sign cancel in order, but pile up in the lanes of a vector.
    lanes, wide_lanes, width = np.zeros_like(norm), np.zeros_like(norm), max(count, _LANES)
    for lane in range(min(length, _LANES)):
        totals = [sum_of(slice(first, None, width)) for first in range(lane, width, _LANES)]
        if len(totals) > 1:
            wide_lanes += sum(map(squared, totals)) / width
        total = sum(totals[1:], totals[0])
        lanes += np.abs(total, out=None if is_complex(total.dtype) else total)
    # Any other order is a random walk.
    random_walk = 3 * (np.maximum(norm, np.sqrt(wide_lanes)) if width > _LANES else norm)
    return asarray(np.maximum(in_order, np.maximum(lanes / 2, random_walk)))


def drift_bound(
    low: Array, high: Array, length: int, start: ErrorSize, arithmetic: Arithmetic, unscaled: bool
) -> Array:
    """The largest error of a sum of terms between `low` and `high`, in any order.

    It is tight for equal terms.

    The accumulator begins at a value of size `start`. Adding term by term is the worst order, as it meets the
    coarsest grids. If `unscaled`, the kernel adds exactly these terms, so their place on each grid is known.
    """
    u, largest = arithmetic.u, np.maximum(np.abs(low), np.abs(high))
    # Terms that round up make the sum grow faster.
    rate = largest * (1 + min(1.0, u * length))
    end = start + rate * length
    if not unscaled:
        # The bound is reached where the total is 4/3 of a power of two.
        return asarray(u * length * (0.375 * rate * length + start))
    middle, uncertainty = (low + high) / 2, (high - low) / 2 + 2 * u * largest
    step, left, lost = spacing(end, arithmetic.accumulator), asarray(float(length)), np.zeros(())
    for binade in range(_BINADES + 1):
        edge = step / (2 * u)
        count = left if binade == _BINADES else np.clip((end - edge) / rate + 1, 0, left)
        lost = lost + count * np.minimum(
            step / 2, np.abs(np.rint(middle / step) * step - middle) + uncertainty
        )
        left, end, step = left - count, edge, step / 2
    return lost


def unit_scale(magnitudes: Array, axis: int) -> Array:
    """A power of two near the largest magnitude along `axis`. Values divided by it can be squared safely."""
    exponents = np.frexp(magnitudes.max(axis, keepdims=True, initial=0.0))[1]
    return asarray(np.ldexp(1.0, exponents - 1))


def squared(values: Array) -> Array:
    return asarray(np.square(np.abs(values) if is_complex(values.dtype) else values))


def _real_sum_budget(terms: Array, arithmetic: Arithmetic, unscaled: bool) -> Budget:
    length, sizes = terms.shape[-1], np.abs(terms)
    scale = unit_scale(sizes, -1)
    terms, magnitude = terms / scale, _row_sums(sizes / scale)
    norm = np.sqrt(_row_sums(terms * terms))
    partial_size = partial_sum_size(lambda run: _row_sums(terms[..., run]), norm, length)
    worst = arithmetic.u * length * magnitude / 2
    rounding = np.minimum(arithmetic.u * math.sqrt(length) * np.minimum(partial_size, 2 * magnitude), worst)
    # Noise is half the allowance, so this allows 1.5 times the measured drift. The margin is for a kernel
    # that rescales its sum, and so meets other grids.
    drift = 0.75 * _measured_drift(
        terms, spacing(np.minimum(partial_size, magnitude), arithmetic.accumulator)
    )
    drift = np.minimum(drift, worst - rounding)
    if (drift > rounding).any():
        ends = terms.min(-1, keepdims=True), terms.max(-1, keepdims=True)
        drift = np.fmin(drift, drift_bound(*ends, length, 0.0, arithmetic, unscaled) / 2)
    budget = Budget(rounding=rounding, drift=drift, reserve=worst - rounding - drift)
    return (budget + arithmetic.partials_error(np.minimum(partial_size, magnitude), norm)).times(scale)


def _measured_drift(terms: Array, coarsest: Array) -> Array:
    """The terms' net rounding error, beyond chance, on the worst grid that a partial sum passes through.

    `coarsest` is the step of the largest partial sum.
    """
    length = terms.shape[-1]
    runs = _equal_slices(length, _DRIFT_SEGMENTS)
    chance = math.sqrt(length / len(runs) / 12)
    steps, drift = terms / coarsest, zeros(coarsest.shape, terms)
    # On finer grids than these, even the worst case is within what chance is allowed.
    for halvings in range(length.bit_length() // 2):
        lost = np.rint(steps)
        lost -= steps
        excess = sum(np.maximum(np.abs(_row_sums(lost[..., run])) - chance, 0) for run in runs)
        drift = np.maximum(drift, excess * 0.5**halvings)
        steps *= 2
    return asarray(drift * coarsest)


def sequential_size(sums: Sequence[Array]) -> Array:
    """`partial_sum_size` for adding chunks with these sums forwards or backwards, whichever is worse."""
    *partial_sums, total = accumulate(sums)
    forward = squared(total) / 2
    backward = forward.copy()
    for done in partial_sums:
        forward += squared(done)
        backward += squared(total - done)
    return asarray(np.sqrt(np.maximum(forward, backward) * (3 / len(sums))))


def _equal_slices(length: int, count: int) -> list[slice]:
    count = max(1, min(length, count))
    return [slice(*ends) for ends in pairwise(length * number // count for number in range(count + 1))]


def _row_sums(terms: Array) -> Array:
    return asarray(terms.sum(-1, keepdims=True))
