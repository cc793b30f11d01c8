"""A guess at what the kernel computed, and the test of whether it explains the output."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Points, spread
from ulpwatch.tensors.dtypes import DTYPES, Array, widen
from ulpwatch.tensors.rounding import round_to

# A hypothesis must leave no more than this share of the error: about a tenth of its energy.
_LEFT = 1 / 3
# Errors correlate along rows, so more points than this are not taken as more evidence.
_INDEPENDENT = 400
# The odds, in bits, against a match by chance.
_ODDS = 6


class Hypothesis(NamedTuple):
    """`cost` is the number of bits that were chosen to fit the output; a fitted number costs `FITTED`.

    One that fits a number to each row fits anything better, so its fit is not compared with the others'.
    It `yields_to` those that cost up to so much, and beats the rest.
    """

    cause: str
    clause: str
    prediction: Array
    cost: float = 0.0
    yields_to: float | None = None


FITTED = 8.0


def likeliest(points: Points, hypotheses: Iterable[Hypothesis]) -> Hypothesis | None:
    matching = [hypothesis for hypothesis in hypotheses if explains(points, hypothesis)]
    firm = [x for x in matching if not any(gives_way(x, other) for other in matching)]
    return min(firm, key=lambda x: length(points, x), default=None)


def gives_way(hypothesis: Hypothesis, other: Hypothesis) -> bool:
    if hypothesis.yields_to is None:
        return other.yields_to is not None and hypothesis.cost > other.yields_to
    return other.yields_to is None and other.cost <= hypothesis.yields_to


def length(points: Points, hypothesis: Hypothesis) -> float:
    """The bits that describe the output, given the hypothesis."""
    # A prediction that is good to well within a step is better still once rounded.
    rounded = widen(round_to(hypothesis.prediction, points.dtype))
    lefts = ((points.actual - x) / points.unit for x in (hypothesis.prediction, rounded))
    energy = min(float(np.mean(np.fmin(x * x, 1e60) * points.block.finite)) for x in lefts)
    return min(len(points), _INDEPENDENT) * math.log2(energy + 1e-6) / 2 + hypothesis.cost


def explains(points: Points, hypothesis: Hypothesis) -> bool:
    """Whether the output is right by the prediction, which also removes most of the error, not by chance."""
    prediction, wrong = hypothesis.prediction, points.wrong
    residual = np.abs(points.actual - prediction)
    residual[(points.actual == prediction) | (np.isnan(points.actual) & np.isnan(prediction))] = 0
    removes_error = _removes_error(points, residual)
    if not (removes_error or _removes_trend(points, prediction)):
        return False
    # Beside a far larger reference, any small prediction looks close to any small output.
    finite = np.isfinite(points.actual) & np.isfinite(residual)
    if np.sum(residual - points.half_step, where=finite) > np.abs(points.actual).sum(where=finite) / 2:
        return False
    far = ~points.close_to(prediction)
    if far.mean() > 0.005 or far[wrong].sum() > wrong.sum() / 20 or (far & ~points.block.finite).any():
        return False
    if np.array_equal(widen(round_to(prediction, points.dtype)), points.block.wide_rounded):
        return False
    if _odds(points, residual, hypothesis.cost) >= _ODDS + hypothesis.cost:
        return True
    # Well within a step no one element is evidence, but their mean is.
    return removes_error and _removes_trend(points, prediction)


def resembles(points: Points, prediction: Array) -> bool:
    """Whether the prediction removes most of the error, though it need not reproduce the output."""
    residual = np.where(points.actual == prediction, 0.0, np.abs(points.actual - prediction))
    left = points.beyond_rounding(residual).sum()
    return bool(left < _LEFT * points.excess.sum() and _odds(points, residual, 0) >= 2 * _ODDS)


def _removes_error(points: Points, residual: Array) -> bool:
    left, wrong = points.beyond_rounding(residual), points.wrong
    if wrong.any() and not residual[wrong].any():
        return True
    return bool(
        left.sum() < _LEFT * points.excess.sum() or left[wrong].sum() < _LEFT * points.excess[wrong].sum()
    )


def _removes_trend(points: Points, prediction: Array) -> bool:
    """For a fault smaller than the noise: whether the mean error goes, at every size of the reference."""
    finite = points.block.finite
    if points.wrong.mean() > 0.05 or finite.sum() < 256:
        return False
    order = np.flatnonzero(finite)[np.argsort(points.reference[finite])]
    groups = order[: len(order) // 8 * 8].reshape(8, -1)
    before, after = (((points.actual - x) / points.unit)[groups] for x in (points.reference, prediction))
    chance = after.var() / groups.shape[1]
    trend, left = (np.mean(errors.mean(1) ** 2) for errors in (before, after))
    return bool(trend > 16 * chance and left - chance < (_LEFT / 2) ** 2 * trend)


def _odds(points: Points, residual: Array, cost: float) -> float:
    """Landing within d of a value that is e away has a chance of about d / e."""
    floor = np.maximum(residual, points.half_step / 4)
    bits = np.log2(np.maximum(points.block.error, points.half_step / 4) / floor)
    bits = np.where(points.block.finite, np.clip(np.nan_to_num(bits), -24, 24), 8.0 * points.wrong)
    bits = np.where(points.block.same, np.minimum(bits, 0), bits)
    # A fitted number reproduces any one element.
    return float(max(bits.sum(), bits[points.wrong].sum()) - (bits.max() if cost >= FITTED else 0))


# MERGED: What can go wrong with any long sum: terms left out, and a narrow accumulator.


_PARTS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)
_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_ROWS_SEARCHED = 128
# A sum of unrounded terms takes a step in Python for each.
_LONGEST_FUSED = 2**13


class Lost(NamedTuple):
    terms: slice
    words: str
    cost: float


def likeliest_lost(terms: Array, deficit: Array) -> Iterator[Lost]:
    """The runs and the lanes whose sums come nearest to `deficit`. Each row of `terms` is one sum."""
    rows = spread(np.flatnonzero(np.isfinite(deficit) & np.isfinite(terms).all(1)), _ROWS_SEARCHED)
    terms, deficit, length = terms[rows], deficit[rows, None], terms.shape[1]
    if length < 2 or not rows.size:
        return
    sums = np.concatenate([np.zeros((len(rows), 1)), terms.cumsum(1)], 1)

    def nearest(parts: Array) -> int:
        return int(((parts - deficit) ** 2).sum(0).argmin())

    search = math.log2(length) + 0.5
    yield _run(length - 1, length, length, 0)
    start = 1 + nearest(sums[:, -1:] - sums[:, 1:-1])
    yield _run(start, length, length, 2 if any(start == length // size * size for size in _SIZES) else search)
    stop = 1 + nearest(sums[:, 1:-1])
    yield _run(0, stop, length, 2 if stop == 1 else search)
    single = nearest(terms)
    yield _run(single, single + 1, length, search)
    starts, stops = _parts(length)
    part = nearest(sums[:, stops] - sums[:, starts])
    yield _run(int(starts[part]), int(stops[part]), length, math.log2(len(starts)) + 0.5)
    for period in (size for size in (2, 3, 4, 8, 16, 32, 64) if 2 * size <= length):
        lanes = np.pad(terms, ((0, 0), (0, -length % period))).reshape(len(rows), -1, period).sum(1)
        lane = nearest(lanes)
        if ((lanes[:, lane] - deficit[:, 0]) ** 2).sum() < (deficit**2).sum() / 2:
            words = f"one term in every {period} of {length:,}, from term {lane}"
            yield Lost(slice(lane, None, period), words, 7)


def narrow_sums(terms: Array, name: str) -> Iterator[Array]:
    """Each row summed in this format: term by term, by blocks that are summed exactly, and in lanes."""
    dtype, rows = DTYPES[name], len(terms)

    def running(values: Array) -> Array:
        return widen(np.add.accumulate(values.astype(np.float32).astype(dtype), 1)[:, -1])

    yield running(terms)
    if terms.shape[1] <= _LONGEST_FUSED:
        # As with a fused multiply-add, only the total is rounded, not the term.
        total = np.zeros(rows, dtype)
        for column in terms.T.astype(np.float32):
            total = (total.astype(np.float32) + column).astype(dtype)
        yield widen(total)
    for width in (4, 8, 16, 32):
        if 4 * width <= terms.shape[1]:
            blocks = np.pad(terms, ((0, 0), (0, -terms.shape[1] % width))).reshape(rows, -1, width)
            yield running(blocks.sum(2))
            if width == 8:
                yield running(running(blocks))


def _parts(length: int) -> tuple[Array, Array]:
    """The pieces of the usual ways to split a sum: into so many parts, or into parts of some size."""
    edges = [np.arange(parts + 1) * length // parts for parts in _PARTS]
    sizes = {*_SIZES, *(-(-length // parts) for parts in _PARTS), *(length // parts for parts in _PARTS)}
    edges += [np.append(np.arange(0, length, size), length) for size in sorted(sizes) if 0 < size < length]
    starts, stops = (np.concatenate([edge[side] for edge in edges]) for side in (np.s_[:-1], np.s_[1:]))
    return starts[starts < stops], stops[starts < stops]


def _run(start: int, stop: int, length: int, cost: float) -> Lost:
    count = stop - start
    if stop == length or start == 0:
        end = "last" if stop == length else "first"
        words = f"the {end} of {length:,} terms" if count == 1 else f"the {end} {count:,} of {length:,} terms"
    else:
        words = (
            f"term {start:,} of {length:,}"
            if count == 1
            else f"terms {start:,} to {stop - 1:,} of {length:,}"
        )
    return Lost(slice(start, stop), words, cost)
