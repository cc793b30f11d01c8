"""The error of a sum whose order is unknown. docs/explanation/tolerance.md derives the constants."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ulpwatch.error_model.budget import Budget, Size
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.tensors.dtypes import Array, is_complex
from ulpwatch.tensors.parallel import in_pieces
from ulpwatch.tensors.rounding import spacing

_CHUNKS = 8
_LANES = 16
_STRETCHES = 4
_BINADES = 6


def unit_scale(magnitudes: Array, axis: int) -> Array:
    """A power of two near the largest along `axis`. Values divided by it can be squared safely."""
    exponents = np.frexp(magnitudes.max(axis, keepdims=True, initial=0.0))[1]
    return np.asarray(np.ldexp(1.0, exponents - 1))


def _runs(length: int, count: int) -> list[slice]:
    count = max(1, min(length, count))
    return [slice(*ends) for ends in pairwise(length * number // count for number in range(count + 1))]


def reach(part: Callable[[slice], Array], norm: Array, length: int) -> Array:
    """sqrt(3) times the RMS partial sum, in the worst of the usual orders: the total, for equal terms.

    `part` sums a slice of the terms into a new array, and `norm` is the root of the sum of their squares.
    """
    # What piles up within a chunk or a lane this short is no more than a random walk is allowed.
    count = 2 ** math.ceil(math.log2(max(math.sqrt(length) / 8, _CHUNKS)))
    sums = [part(run) for run in _runs(length, count)]
    in_order = in_pieces(norm.shape, lambda cut: {"reach": _in_order([cut(x) for x in sums])})["reach"]
    # Terms of alternating sign cancel in order, but pile up in the lanes of a vector.
    lanes, wide_lanes, width = np.zeros_like(norm), np.zeros_like(norm), max(count, _LANES)
    for lane in range(min(length, _LANES)):
        totals = [part(slice(first, None, width)) for first in range(lane, width, _LANES)]
        if len(totals) > 1:
            wide_lanes += sum(map(squared, totals)) / width
        total = sum(totals[1:], totals[0])
        lanes += np.abs(total, out=None if is_complex(total.dtype) else total)
    # Any other order is a random walk.
    walk = 3 * (np.maximum(norm, np.sqrt(wide_lanes)) if width > _LANES else norm)
    return np.asarray(np.maximum(in_order, np.maximum(lanes / 2, walk)))


def _in_order(sums: Sequence[Array]) -> Array:
    *partial_sums, total = accumulate(sums)
    forward = squared(total) / 2
    backward = forward.copy()
    for done in partial_sums:
        forward += squared(done)
        backward += squared(total - done)
    return np.asarray(np.sqrt(np.maximum(forward, backward) * (3 / len(sums))))


def squared(values: Array) -> Array:
    return np.asarray(np.square(np.abs(values) if is_complex(values.dtype) else values))


def sum_budget(terms: Array, axis: int, arithmetic: Arithmetic, unscaled: bool = False) -> Budget:
    """For the sums along `axis`, which is kept with size 1. For `unscaled`, see `drift_bound`."""
    terms = np.moveaxis(terms, axis, -1)
    if is_complex(terms.dtype):
        budget = _real_budget(terms.real, arithmetic, unscaled) + _real_budget(
            terms.imag, arithmetic, unscaled
        )
    else:
        budget = _real_budget(terms, arithmetic, unscaled)
    return budget.mapped(lambda size: np.moveaxis(size, -1, axis))


def _real_budget(terms: Array, arithmetic: Arithmetic, unscaled: bool) -> Budget:
    length, sizes = terms.shape[-1], np.abs(terms)
    scale = unit_scale(sizes, -1)
    terms, magnitude = terms / scale, _total(sizes / scale)
    norm = np.sqrt(_total(terms * terms))
    partial = reach(lambda run: _total(terms[..., run]), norm, length)
    worst = arithmetic.u * length * magnitude / 2
    rounding = np.minimum(arithmetic.u * math.sqrt(length) * np.minimum(partial, 2 * magnitude), worst)
    # Half as much again is allowed, since a kernel that rescales its sum meets other grids.
    drift = 0.75 * _drift(terms, spacing(np.minimum(partial, magnitude), arithmetic.accumulator))
    drift = np.minimum(drift, worst - rounding)
    if (drift > rounding).any():
        ends = terms.min(-1, keepdims=True), terms.max(-1, keepdims=True)
        drift = np.fmin(drift, drift_bound(*ends, length, 0.0, arithmetic, unscaled) / 2)
    return Budget(rounding=rounding, drift=drift, reserve=worst - rounding - drift).times(scale)


def drift_bound(
    low: Array, high: Array, length: int, start: Size, arithmetic: Arithmetic, unscaled: bool
) -> Array:
    """The most that a sum of terms between `low` and `high` can lose in any order: tight for equal terms.

    Each addition rounds its term to the grid of the partial sum, and a running sum meets the coarsest grids.
    `unscaled` says that the kernel adds these very terms, so that their place on each grid is known.
    """
    u, largest = arithmetic.u, np.maximum(np.abs(low), np.abs(high))
    # Terms that round up make the sum grow faster.
    rate = largest * (1 + min(1.0, u * length))
    end = start + rate * length
    if not unscaled:
        # Reached where the total is 4/3 of a power of two.
        return np.asarray(u * length * (0.375 * rate * length + start))
    middle, doubt = (low + high) / 2, (high - low) / 2 + 2 * u * largest
    step, left, lost = spacing(end, arithmetic.accumulator), np.asarray(float(length)), np.zeros(())
    for binade in range(_BINADES + 1):
        edge = step / (2 * u)
        count = left if binade == _BINADES else np.clip((end - edge) / rate + 1, 0, left)
        lost = lost + count * np.minimum(step / 2, np.abs(np.rint(middle / step) * step - middle) + doubt)
        left, end, step = left - count, edge, step / 2
    return lost


def _total(terms: Array) -> Array:
    return np.asarray(terms.sum(-1, keepdims=True))


def _drift(terms: Array, coarsest: Array) -> Array:
    """What the terms lose, beyond chance, on the worst of the grids that a partial sum passes through.

    Adding a term rounds it to the partial sum's grid, so equal terms err alike and small ones vanish.
    """
    length = terms.shape[-1]
    runs = _runs(length, _STRETCHES)
    chance = math.sqrt(length / len(runs) / 12)
    steps, drift = terms / coarsest, np.zeros(coarsest.shape)
    # On finer grids than these, even the worst case is within what chance is allowed.
    for halvings in range(length.bit_length() // 2):
        lost = np.rint(steps)
        lost -= steps
        excess = sum(np.maximum(np.abs(_total(lost[..., run])) - chance, 0) for run in runs)
        drift = np.maximum(drift, excess * 0.5**halvings)
        steps *= 2
    return np.asarray(drift * coarsest)
