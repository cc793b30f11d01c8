"""What a truncating matrix unit loses in a matrix product. docs/explanation/tolerance.md derives it.

Simulating the unit would cost a hundred times the product, and hold for one order of the terms only. The loss
has two parts:

- Each term is cut towards zero, to a grid that the partial sum sets. A term whose lowest bit lies on the grid
  loses nothing, and with narrow operands that is most of them.
- The partial sum is cut towards zero after each group of terms.
"""

import math
from itertools import pairwise

import numpy as np

from ulpwatch.error_model.budget import ErrorSize
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.sums import sequential_size
from ulpwatch.tensors.dtypes import Array

# Operands are counted by exponent, in this many powers of two down from this one. Rows are scaled below it.
_BINS, _TOP_EXPONENT = 40, 13
# Sizes are counted in finer bins, since a term below the grid loses exactly its size.
_PER_BINADE = 2
# A partial sum grows through this many grids that matter. The last stands for all finer ones.
_GRIDS = 4
# For each of them, its step and the sum's time on it, relative to the coarsest. The ends are for all others.
_STEPS = np.array([0, 1, 1 / 2, 1 / 4, 1 / 8, 0], np.float32)
_SHARES = np.array([0, 1, 1 / 2, 1 / 4, 1 / 4, 0], np.float32)
# Signs are compared in this many segments, so that opposite leanings along a sum do not cancel.
_SEGMENTS = 4
# The partial sums are sampled at the ends of this many chunks.
_CHUNKS = 16
# They are held for this many rows at a time.
_STRIP_ROWS = 128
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
    deviations = math.sqrt(2 * math.log(max(norm.size, 256) / _FALSE_ALARMS)) - 0.7
    span = min(length, max(arithmetic.promote_every or length, unit.terms))
    magnitude = np.abs(a) @ np.abs(b)
    strips = (np.s_[..., top : top + _STRIP_ROWS, :] for top in range(0, max(a.shape[-2], 1), _STRIP_ROWS))
    size = np.concatenate([_partial_size(a[x], b, norm[x], span, deviations) for x in strips], -2)
    runs = _sign_runs(a) * _sign_runs(b.mT).mT
    # Within a run of one sign the sum grows steadily, though the ends of a chunk may not show it.
    run_terms = np.where(runs > 0.5, 2 / np.maximum(1 - runs, 1e-9) + 1.5 * unit.terms, 0)
    size = np.maximum(size, magnitude / length * np.minimum(run_terms, span))
    size = size + math.sqrt(3 * span / length) * start
    # The total equals the size only if the sum grows steadily.
    unsteady = np.clip(4 * (size / np.abs(a @ b) - 1), 0, 1) if span == length else 1.0
    margin = _STEADY_MARGIN + (_MARGIN - _STEADY_MARGIN) * np.nan_to_num(unsteady, nan=1.0)
    size = np.where(np.isfinite(size) & (size > 0), size, 1.0)
    terms = _Terms(a, b, max(x.fraction_bits for x in arithmetic.operands))
    fraction, exponent = np.frexp(size)
    # In steps of each sum's coarsest grid, which keeps the squares within float32's range.
    coarsest, edge = np.ldexp(1.0, exponent - 1 - unit.kept_bits), (0.5 / fraction).astype(np.float32)
    alike, sums = alike.astype(np.float32), np.zeros((4, *size.shape), np.float32)
    lean, lost, squares, mean_step = sums
    for grid in {int(top) - below for top in np.unique(exponent) for below in range(_GRIDS)}:
        below = exponent - grid
        step = _STEPS.take(below + 1, mode="clip")
        # The share of its way from 0 to `size` that the partial sum spends on this grid, times its step.
        weight = step * np.where(below == 0, 1 - edge, edge * _SHARES.take(below + 1, mode="clip"))
        mean, signed, square, spare = terms.losses(grid - 1 - unit.kept_bits)
        worst = (mean + alike * spare) * weight
        one_sided = (np.abs(signed) + terms.paired_share / 2) / np.maximum(mean, 1e-30)
        # A run that brings the sum down meets coarser grids than the one that took it up.
        lean += worst * np.clip(one_sided, runs / 2, 1)
        lost += worst
        squares += square * weight * step
        mean_step += weight
    lean, lost, mean_step = terms.count * lean * coarsest, lost * coarsest, mean_step * coarsest
    scattered = deviations * np.sqrt(terms.count * squares) * coarsest
    # No sum loses all its terms, since the grid becomes coarse only once the sum has grown.
    most = magnitude * np.fmin((1 + lost / terms.mean_size) / 2, 1)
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
    return np.asarray((arithmetic.passes * cut_terms + cut_sums) / 2)


def _partial_size(a: Array, b: Array, norm: Array, span: int, deviations: float) -> Array:
    """As `sums.partial_sum_size`, for a sum that starts anew after every `span` terms.

    A unit has no vector lanes, so the orders are forwards, backwards and random.
    """
    length = a.shape[-1]
    step = span if span < length else math.ceil(length / _CHUNKS)
    sums = (a[..., k : k + step] @ b[..., k : k + step, :] for k in range(0, length, step))
    # A random order may stray far, or err unusually much, but is unlikely to do both.
    strayed = deviations / 3 * norm
    if span == length:
        chunks = list(sums)
        return np.asarray(np.maximum(sequential_size(chunks), np.hypot(sum(chunks), strayed)))
    return np.asarray(np.sqrt((sum(map(np.square, sums)) + np.square(strayed)) * span / length))


class _Terms:
    """The distribution of each sum's non-zero terms, as if its row and its column were independent."""

    def __init__(self, a: Array, b: Array, fraction_bits: int) -> None:
        rows, columns = _histograms(a, fraction_bits), _histograms(b.mT, fraction_bits)
        self.mean_size = (rows[0, ..., _BINS:] @ _SIZES[:, None]) @ (
            columns[0, ..., _BINS:] @ _SIZES[:, None]
        ).mT
        # Most bins are empty.
        used = [x[0].any(tuple(range(x.ndim - 2))) for x in (rows, columns)]
        self._bins = np.ix_(*used)
        self._rows = rows[..., used[0]].astype(np.float32)
        self._columns = columns[..., used[1]].astype(np.float32).mT
        signs = np.sign(a).astype(np.float32), np.sign(b).astype(np.float32)
        self.count: ErrorSize = a.shape[-1] if a.all() and b.all() else np.abs(signs[0]) @ np.abs(signs[1])
        self.paired_share = _paired_signs(*signs) / np.maximum(self.count, 1, dtype=np.float32)

    def losses(self, grid: int) -> tuple[Array, Array, Array, Array]:
        """A term's loss in steps of 2**`grid`: mean size, mean, mean square, and the most it could add."""
        (rows, signed_rows), (columns, signed_columns) = self._rows, self._columns
        mean, square, spare = (x[self._bins].astype(np.float32) for x in _loss_tables(2.0**grid))
        plain = [np.maximum(rows @ table @ columns, 0) for table in (mean, square, spare)]
        return plain[0], signed_rows @ mean @ signed_columns, plain[1], plain[2]


def _histograms(rows: Array, fraction_bits: int) -> Array:
    """[2, ..., rows, bins]: the share of a row's non-zero values in each bin, and the same with their signs.

    The first bins count values by their lowest set bit, and the others by size.
    """
    fractions, exponents = np.frexp(np.abs(np.nan_to_num(rows, posinf=0, neginf=0)))
    # A scale that was multiplied in adds bits which the unit never sees.
    digits = np.maximum((fractions * 2.0 ** (fraction_bits + 1)).astype(np.int32), 1)
    lowest = exponents - 2 - fraction_bits + np.frexp((digits & -digits).astype(np.float32))[1]
    by_bit = np.clip(_TOP_EXPONENT - 1 - lowest, 0, _BINS - 1)
    by_size = _BINS + np.clip(
        _PER_BINADE * (_TOP_EXPONENT - exponents) + (fractions < 0.5**0.5), 0, _PER_BINADE * _BINS - 1
    )
    width, lines = _BINS * (1 + _PER_BINADE), math.prod(rows.shape[:-1])
    first = (np.arange(lines) * width).reshape(*rows.shape[:-1], 1)
    signs = np.sign(np.nan_to_num(rows))
    counts = [
        sum(np.bincount((first + bins).ravel(), weights.ravel(), lines * width) for bins in (by_bit, by_size))
        for weights in (np.abs(signs), signs)
    ]
    total = np.maximum(np.abs(signs).sum(-1, keepdims=True), 1)
    return np.asarray(np.reshape(np.array(counts), (2, *rows.shape[:-1], width)) / total)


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


def _sign_runs(rows: Array) -> Array:
    """How far neighbours in each row share their sign, from 0 (by chance) to 1 (always)."""
    signs = np.sign(np.nan_to_num(rows))
    pairs = signs[..., 1:] * signs[..., :-1]
    count = np.maximum(np.count_nonzero(pairs, axis=-1, keepdims=True), 1)
    return np.asarray(np.maximum(pairs.sum(-1, keepdims=True) / count, 0), np.float32)


def _paired_signs(a: Array, b: Array) -> Array:
    """How many more terms share a sign than chance and each operand's own signs explain, as in a @ a.T."""
    length = a.shape[-1]
    independent = a.mean(-1, keepdims=True) * b.mean(-2, keepdims=True)
    excess = np.zeros((), np.float32)
    for first, end in pairwise(sorted({length * number // _SEGMENTS for number in range(_SEGMENTS + 1)})):
        net = a[..., first:end] @ b[..., first:end, :] - independent * (end - first)
        excess = excess + np.maximum(np.abs(net) - 3 * math.sqrt(end - first), 0)
    return excess
