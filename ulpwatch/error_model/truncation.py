"""What a truncating matrix unit loses in a matrix product. docs/explanation/tolerance.md derives it.

Simulating the unit would cost a hundred times the product, and hold for one order of the terms only. The loss
has two parts:

- Each term is cut towards zero, to a grid that the partial sum sets. A term whose lowest bit lies on the grid
  loses nothing, and with narrow operands that is most of them.
- The partial sum is cut towards zero after each group of terms.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.budget import ErrorSize
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.sums import sequential_size
from ulpwatch.tensors.arrays import asarray, piece_size, zeros
from ulpwatch.tensors.dtypes import Array

# Some rows of a matrix, or of each in a batch.
Strip = tuple[EllipsisType, slice, slice]

# Operands are counted by exponent, in this many powers of two down from this one. Rows are scaled below it.
_BINS, _TOP_EXPONENT = 40, 13
# Sizes are counted in finer bins, since a term below the grid loses exactly its size.
_PER_BINADE = 2
# A partial sum grows through this many grids that matter. The last stands for all finer ones.
_GRIDS = 4
# For each of them, its step relative to the coarsest, and the sum's time on it. The ends are for all others.
_STEPS = np.array([0, 1, 1 / 2, 1 / 4, 1 / 8, 0], np.float32)
# The time is a multiple of the size at which the coarsest grid begins. On that grid, it is what is left of 1.
_SHARES = np.array([0, -1, 1 / 2, 1 / 4, 1 / 4, 0], np.float32)
# Signs are compared in this many segments, so that opposite leanings along a sum do not cancel.
_SEGMENTS = 4
# The partial sums are sampled at the ends of this many chunks.
_CHUNKS = 16
# The sums of this many rows, or about this many of an operand's values, stay in the cache together.
_STRIP_ROWS, _STRIP_VALUES = 128, 2**16
# The chance that some element of a correct output is rejected, at which the limits are set.
_FALSE_ALARMS = 1e-5
# The margin for a partial sum that grows steadily, and for any other. One that is large from the start stays
# on a grid that is so much coarser than its size suggests.
_STEADY_MARGIN, _MARGIN = 1.25, 1.7
_SIZES = np.exp2(_TOP_EXPONENT - (np.arange(_PER_BINADE * _BINS) + 0.5) / _PER_BINADE)


def unit_noise(a: Array, b: Array, norm: Array, start: Array, alike: Array, arithmetic: Arithmetic) -> Array:
    """The noise of a [..., M, K] @ b [..., K, N], whose rows and columns are scaled as in `products`.

    `norm` is the root sum of the squared terms, and `start` the size of the accumulator's first value.
    `alike` says how far the terms lose the same amount, from 0 to 1.
    """
    unit, length = arithmetic.truncating_unit, a.shape[-1]
    assert unit is not None
    deviations = math.sqrt(2 * math.log(max(norm.size / arithmetic.product_share, 256) / _FALSE_ALARMS)) - 0.7
    span = min(length, max(arithmetic.promote_every or length, unit.terms))
    terms = _Terms(a, b, max(x.fraction_bits for x in arithmetic.operands))
    noise = zeros(np.broadcast_shapes(norm.shape, start.shape), norm)
    start, alike = np.broadcast_to(start, noise.shape), np.broadcast_to(alike, noise.shape)
    for strip in _strips(a.shape[-2], _STRIP_ROWS):
        size, total = _partial_size(a[strip], b, norm[strip], span, deviations)
        sums = _Sums(size, total, start[strip], alike[strip], span, deviations)
        noise[strip] = _strip_noise(terms, strip, sums, arithmetic)
    return noise


class _Sums(NamedTuple):
    """Some of a product's sums: their `_partial_size` and total, and the rest as in `unit_noise`."""

    size: Array
    total: Array
    start: Array
    alike: Array
    span: int
    deviations: float


def _strip_noise(terms: "_Terms", strip: Strip, sums: _Sums, arithmetic: Arithmetic) -> Array:
    unit, length, (size, total, start, alike, span, deviations) = (
        arithmetic.truncating_unit,
        terms.length,
        sums,
    )
    assert unit is not None
    magnitude, count, runs = terms.magnitude[strip], terms.count[strip], terms.runs(strip)
    # Within a run of one sign the sum grows steadily, though the ends of a chunk may not show it.
    if (runs > 0.5).any():
        run_terms = np.where(runs > 0.5, 2 / np.maximum(1 - runs, 1e-9) + 1.5 * unit.terms, 0)
        size = np.maximum(size, magnitude / length * np.minimum(run_terms, span))
    size = size + math.sqrt(3 * span / length) * start
    # The total equals the size only if the sum grows steadily.
    unsteady = np.fmin(np.maximum(4 * (size / np.abs(total) - 1), 0), 1) if span == length else 1.0
    margin = _STEADY_MARGIN + (_MARGIN - _STEADY_MARGIN) * unsteady
    size = np.where(np.isfinite(size) & (size > 0), size, 1.0)
    fraction, exponent = np.frexp(size)
    # In steps of each sum's coarsest grid, which keeps the squares within float32's range.
    coarsest, edge = size / fraction * 2.0 ** (-1 - unit.kept_bits), (0.5 / fraction).astype(np.float32)
    alike, paired, least = alike.astype(np.float32), terms.paired_share[strip] / 2, runs / 2
    lean, lost, squares, mean_step = zeros((4, *size.shape), size, np.float32)
    lowest = int(exponent.min(initial=2**20))
    tops = lowest + np.flatnonzero(np.bincount((exponent - lowest).ravel()))
    steps, shares = (asarray(table, like=size) for table in (_STEPS, _SHARES))
    for grid in sorted({top - below for top in tops.tolist() for below in range(_GRIDS)}):
        below = (exponent - (grid - 1)).astype(np.intp)
        step = steps.take(below, mode="clip")
        # The share of its way from 0 to `size` that the partial sum spends on this grid, times its step.
        weight = step * ((below == 1) + edge * shares.take(below, mode="clip"))
        mean, signed, square, spare = terms.losses(strip, grid - 1 - unit.kept_bits)
        worst = (mean + alike * spare) * weight
        one_sided = (np.abs(signed) + paired) / np.maximum(mean, 1e-30)
        # A run that brings the sum down meets coarser grids than the one that took it up.
        lean += worst * np.minimum(np.maximum(one_sided, least), 1)
        lost += worst
        squares += square * weight * step
        mean_step += weight
    lean, lost, mean_step = count * lean * coarsest, lost * coarsest, mean_step * coarsest
    scattered = deviations * np.sqrt(count * squares) * coarsest
    # No sum loses all its terms, since the grid becomes coarse only once the sum has grown.
    most = magnitude * np.fmin((1 + lost / terms.mean_size(strip)) / 2, 1)
    cut_terms = np.fmin(margin * lean + scattered, most)
    # The sum is cut where it has a coarser grid than the terms, and else only when its exponent changes.
    groups, coarser = (
        math.ceil(length / unit.terms) * arithmetic.passes,
        2 ** (unit.kept_bits - unit.result_bits),
    )
    cut_sums = mean_step * (
        margin * (1 + alike) * groups * (coarser - 1) / 2 + 2 * coarser * math.sqrt(groups)
    )
    # The small products of 3xtf32 lie far below the grid, so each loses as much again.
    return asarray((arithmetic.passes * cut_terms + cut_sums) / 2)


def _strips(count: int, height: int) -> Iterator[Strip]:
    height = piece_size(height)
    return (np.s_[..., top : top + height, :] for top in range(0, count, height))


def _partial_size(a: Array, b: Array, norm: Array, span: int, deviations: float) -> tuple[Array, Array]:
    """As `sums.partial_sum_size`, for a sum that starts anew after every `span` terms.

    A unit has no vector lanes, so the orders are forwards, backwards and random. The second result is the
    total, of a sum that never starts anew.
    """
    length = a.shape[-1]
    step = span if span < length else math.ceil(length / _CHUNKS)
    sums = (a[..., k : k + step] @ b[..., k : k + step, :] for k in range(0, length, step))
    # A random order may stray far, or err unusually much, but is unlikely to do both.
    strayed = np.square(deviations / 3 * norm)
    if span < length:
        return np.sqrt((sum(map(np.square, sums)) + strayed) * span / length), np.zeros(())
    chunks = list(sums)
    total = sum(chunks[1:], chunks[0])
    return np.maximum(sequential_size(chunks), np.sqrt(np.square(total) + strayed)), total


class _Terms:
    """The distribution of each sum's non-zero terms, as if its row and its column were independent."""

    def __init__(self, a: Array, b: Array, fraction_bits: int) -> None:
        self.length, self.magnitude = a.shape[-1], np.abs(a) @ np.abs(b)
        signs = _signs(a), _signs(b)
        rows, columns = _histograms(a, signs[0], fraction_bits), _histograms(b.mT, signs[1].mT, fraction_bits)
        self._mean_sizes = [x[0, ..., _BINS:] @ _SIZES[:, None] for x in (rows, columns)]
        self._runs = _sign_runs(signs[0]), _sign_runs(signs[1].mT)
        # Most bins are empty.
        used = [np.asarray(x[0].any(tuple(range(x.ndim - 2)))) for x in (rows, columns)]
        self._bins = np.ix_(*used)
        self._rows = rows[..., used[0]].astype(np.float32)
        self._columns = columns[..., used[1]].astype(np.float32).mT
        self._by_grid: dict[int, list[Array]] = {}
        self.count = _nonzero_terms(signs[0] == 0, signs[1] == 0)
        self.paired_share = _paired_signs(*(x.astype(np.float32) for x in signs)) / np.maximum(self.count, 1)

    def mean_size(self, strip: Strip) -> Array:
        return asarray(self._mean_sizes[0][strip] * self._mean_sizes[1].mT)

    def runs(self, strip: Strip) -> Array:
        """How far neighbouring terms share their sign."""
        return asarray(self._runs[0][strip] * self._runs[1].mT)

    def losses(self, strip: Strip, grid: int) -> tuple[Array, Array, Array, Array]:
        """A term's loss in steps of 2**`grid`: mean size, mean, mean square, and the most it could add."""
        (rows, signed_rows), (columns, signed_columns) = self._rows[strip], self._columns
        if grid not in self._by_grid:
            self._by_grid[grid] = [x[self._bins].astype(np.float32) for x in _loss_tables(2.0**grid)]
        tables = self._by_grid[grid]
        plain = [np.maximum(rows @ table @ columns, 0) for table in tables]
        return plain[0], signed_rows @ tables[0] @ signed_columns, plain[1], plain[2]


def _signs(values: Array) -> Array:
    """NaN has none."""
    return asarray((values > 0).view(np.int8) - (values < 0).view(np.int8))


def _nonzero_terms(a_zeros: Array, b_zeros: Array) -> Array:
    """How many each sum has. Only the places where both operands have some zeros take a product."""
    shared = np.flatnonzero(
        a_zeros.any(tuple(range(a_zeros.ndim - 1))) & b_zeros.mT.any(tuple(range(b_zeros.ndim - 1)))
    )
    both = a_zeros[..., shared].astype(np.float32) @ b_zeros[..., shared, :].astype(np.float32)
    either = a_zeros.sum(-1, np.float32, keepdims=True) + b_zeros.sum(-2, np.float32, keepdims=True)
    return asarray(a_zeros.shape[-1] - either + both)


def _histograms(rows: Array, signs: Array, fraction_bits: int) -> Array:
    """[2, ..., rows, bins]: the share of a row's non-zero values in each bin, and the same with their signs.

    The first bins count values by their lowest set bit, and the others by size.
    """
    width = _BINS * (1 + _PER_BINADE)
    shares = zeros((2, *rows.shape[:-1], width), rows)
    for strip in _strips(rows.shape[-2], max(_STRIP_VALUES * rows.shape[-2] // max(rows.size, 1), 16)):
        fractions, exponents = np.frexp(np.abs(rows[strip]))
        # A scale that was multiplied in adds bits which the unit never sees.
        digits = (fractions * 2.0 ** (fraction_bits + 1)).astype(np.int32)
        lowest = exponents - (2 + fraction_bits) + np.bitwise_count(digits ^ (digits - 1))
        by_bit = np.clip(_TOP_EXPONENT - 1 - lowest, 0, _BINS - 1)
        by_size = _BINS + np.clip(
            _PER_BINADE * (_TOP_EXPONENT - exponents) + (fractions < 0.5**0.5), 0, _PER_BINADE * _BINS - 1
        )
        # Each row has a histogram for each of the signs -1, 0 and 1.
        lines = fractions.shape[:-1]
        middle = 3 * np.arange(math.prod(lines), dtype=np.int32).reshape(*lines, 1) + 1
        first = (middle + signs[strip]) * width
        counts = sum(
            np.bincount((first + x).ravel("K"), None, 3 * middle.size * width) for x in (by_bit, by_size)
        )
        negative, _, positive = np.moveaxis(np.reshape(counts, (*lines, 3, width)), -2, 0)
        total = np.maximum((positive + negative)[..., :_BINS].sum(-1, keepdims=True), 1)
        shares[strip] = np.stack([positive + negative, positive - negative]) / total
    return shares


def _loss_tables(step: float) -> Array:
    """For each pair of the operands' bins: a term's mean loss, its mean square, and what it could lose more.

    A term with a bit below the grid loses half a step on average. One that lies below the grid altogether
    loses its own size instead, and the bins by size make that correction.
    """
    bits = np.exp2(_TOP_EXPONENT - 1 - np.arange(_BINS))
    inexact, term = np.outer(bits, bits) < step, np.outer(_SIZES, _SIZES) / step
    # The last bin holds everything smaller too.
    inexact[-1] = inexact[:, -1] = True
    tables = np.zeros((3, _BINS + len(_SIZES), _BINS + len(_SIZES)))
    losses: tuple[tuple[float, ErrorSize], ...] = (1 / 2, term), (1 / 3, term**2), (1 / 2, 0.0)
    for table, (usual, if_below) in zip(tables, losses, strict=True):
        table[:_BINS, :_BINS] = inexact * usual
        table[_BINS:, _BINS:] = np.where(term < 1, if_below - usual, 0.0)
    return tables


def _sign_runs(signs: Array) -> Array:
    """How far neighbours in each row share their sign, from 0 (by chance) to 1 (always)."""
    pairs = signs[..., 1:] * signs[..., :-1]
    count = np.maximum(np.abs(pairs).sum(-1, np.int32, keepdims=True), 1)
    return asarray(np.maximum(pairs.sum(-1, np.int32, keepdims=True) / count, 0), np.float32)


def _paired_signs(a: Array, b: Array) -> Array:
    """How many more terms share a sign than chance and each operand's own signs explain, as in a @ a.T."""
    length = a.shape[-1]
    independent = a.mean(-1, keepdims=True) * b.mean(-2, keepdims=True)
    excess = np.zeros((), np.float32)
    for first, end in pairwise(sorted({length * number // _SEGMENTS for number in range(_SEGMENTS + 1)})):
        net = a[..., first:end] @ b[..., first:end, :] - independent * (end - first)
        excess = excess + np.maximum(np.abs(net) - 3 * math.sqrt(end - first), 0)
    return excess
