"""A guess at what the kernel computed, and the test of whether it explains the output."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Points
from ulpwatch.tensors.dtypes import Array, widen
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


NARROW = ("bfloat16", "float16", "float32")


def slope(points: Points, change: Array, start: Array) -> float:
    """The multiple of `change` that, added to `start`, comes nearest to the output."""
    x, y = change / points.unit, (points.actual - start) / points.unit
    usable = np.isfinite(x) & np.isfinite(y)
    largest = np.abs(x[usable]).max(initial=0)
    x = x[usable] / largest
    return float((x * y[usable]).sum() / (x * x).sum() / largest)
