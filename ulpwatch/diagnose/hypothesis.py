"""A guess at what the kernel computed, and the tests of whether it explains the output.

Evidence is counted in bits: n bits are odds of 2**n to 1 against a match by chance.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Elements
from ulpwatch.tensors.dtypes import Array, widen
from ulpwatch.tensors.rounding import round_to

# A hypothesis must leave no more than this share of the error, which is about a tenth of its energy.
_MAX_RESIDUAL = 1 / 3
# Errors correlate along rows, so more elements than this are not taken as more evidence.
_MAX_INDEPENDENT = 400
# The evidence that a hypothesis needs, on top of its own cost.
_MIN_EVIDENCE_BITS = 6

# The cost of one number that was fitted to the output.
FITTED_COST = 8.0

NARROW_FORMATS = ("bfloat16", "float16", "float32")


class Hypothesis(NamedTuple):
    """A prediction of the faulty output. `clause` describes it in the finding.

    `cost` is the number of bits that were chosen to fit the output, so a costlier hypothesis needs more
    evidence.

    A hypothesis that fits a number to each row fits anything better, so its fit cannot be compared with
    others'. It sets `yields_to`, and then loses to any that costs at most that much, and beats the rest.
    """

    cause: str
    clause: str
    prediction: Array
    cost: float = 0.0
    yields_to: float | None = None
    # In a model, the module's call whose step it changes.
    scope: str = ""


def likeliest(elements: Elements, hypotheses: Iterable[Hypothesis]) -> Hypothesis | None:
    """Of the hypotheses that explain the output, the one that describes it in the fewest bits."""
    matching = [hypothesis for hypothesis in hypotheses if explains(elements, hypothesis)]
    unbeaten = [x for x in matching if not any(loses_to(x, other) for other in matching)]
    return min(unbeaten, key=lambda x: description_length(elements, x), default=None)


def explains(elements: Elements, hypothesis: Hypothesis) -> bool:
    """Whether the prediction removes most of the error, fits nearly all elements, and not by chance."""
    prediction, wrong = hypothesis.prediction, elements.wrong
    residual = np.abs(elements.actual - prediction)
    residual[(elements.actual == prediction) | (np.isnan(elements.actual) & np.isnan(prediction))] = 0
    removes_error = _removes_error(elements, residual)
    if not (removes_error or _removes_trend(elements, prediction)):
        return False
    # Beside a far larger reference, any small prediction looks close to any small output.
    finite = np.isfinite(elements.actual) & np.isfinite(residual)
    if np.sum(residual - elements.half_step, where=finite) > np.abs(elements.actual).sum(where=finite) / 2:
        return False
    far = ~elements.close_to(prediction)
    if far.mean() > 0.005 or far[wrong].sum() > wrong.sum() / 20 or (far & ~elements.block.finite).any():
        return False
    if np.array_equal(widen(round_to(prediction, elements.dtype)), elements.block.wide_rounded):
        return False
    if _evidence_bits(elements, residual, hypothesis.cost) >= _MIN_EVIDENCE_BITS + hypothesis.cost:
        return True
    # If errors are well within a step, no single element is evidence, but their mean is.
    return removes_error and _removes_trend(elements, prediction)


def resembles(elements: Elements, prediction: Array) -> bool:
    """Whether the prediction removes most of the error, though it need not reproduce the output."""
    residual = np.where(elements.actual == prediction, 0.0, np.abs(elements.actual - prediction))
    left = elements.beyond_rounding(residual).sum()
    return bool(
        left < _MAX_RESIDUAL * elements.excess.sum()
        and _evidence_bits(elements, residual, 0) >= 2 * _MIN_EVIDENCE_BITS
    )


def description_length(elements: Elements, hypothesis: Hypothesis) -> float:
    """The bits needed to describe the output: those of the hypothesis, plus those of its residuals."""
    # A prediction that is good to well within a step is better still once rounded.
    rounded = widen(round_to(hypothesis.prediction, elements.dtype))
    residuals = ((elements.actual - x) / elements.allowance for x in (hypothesis.prediction, rounded))
    energy = min(float(np.mean(np.fmin(x * x, 1e60) * elements.block.finite)) for x in residuals)
    return min(len(elements), _MAX_INDEPENDENT) * math.log2(energy + 1e-6) / 2 + hypothesis.cost


def loses_to(hypothesis: Hypothesis, other: Hypothesis) -> bool:
    """Whether `yields_to` decides for `other`, whatever the two fits are."""
    if hypothesis.yields_to is None:
        return other.yields_to is not None and hypothesis.cost > other.yields_to
    return other.yields_to is None and other.cost <= hypothesis.yields_to


def least_squares_slope(elements: Elements, change: Array, start: Array) -> float:
    """The multiple of `change` that, added to `start`, comes nearest to the output."""
    x, y = change / elements.allowance, (elements.actual - start) / elements.allowance
    usable = np.isfinite(x) & np.isfinite(y)
    largest = np.abs(x[usable]).max(initial=0)
    x = x[usable] / largest
    return float((x * y[usable]).sum() / (x * x).sum() / largest)


def _removes_error(elements: Elements, residual: Array) -> bool:
    """Whether under a third of the error is left, over all elements or over the wrong ones."""
    left, wrong = elements.beyond_rounding(residual), elements.wrong
    if wrong.any() and not residual[wrong].any():
        return True
    return bool(
        left.sum() < _MAX_RESIDUAL * elements.excess.sum()
        or left[wrong].sum() < _MAX_RESIDUAL * elements.excess[wrong].sum()
    )


def _removes_trend(elements: Elements, prediction: Array) -> bool:
    """The test for a fault that is smaller than the noise.

    The elements are put in eight groups by the size of their reference. The groups' mean errors must be four
    standard errors from zero, and the prediction must remove five sixths of them.
    """
    finite = elements.block.finite
    if elements.wrong.mean() > 0.05 or finite.sum() < 256:
        return False
    order = np.flatnonzero(finite)[np.argsort(elements.reference[finite])]
    groups = order[: len(order) // 8 * 8].reshape(8, -1)
    before, after = (
        ((elements.actual - x) / elements.allowance)[groups] for x in (elements.reference, prediction)
    )
    chance = after.var() / groups.shape[1]
    trend, left = (np.mean(errors.mean(1) ** 2) for errors in (before, after))
    return bool(trend > 16 * chance and left - chance < (_MAX_RESIDUAL / 2) ** 2 * trend)


def _evidence_bits(elements: Elements, residual: Array, cost: float) -> float:
    """How unlikely it is that the prediction comes this close by chance.

    Landing within d of a value that is e away has a probability of about d / e. The elements' bits add up.
    """
    floor = np.maximum(residual, elements.half_step / 4)
    bits = np.log2(np.maximum(elements.block.error, elements.half_step / 4) / floor)
    bits = np.where(elements.block.finite, np.clip(np.nan_to_num(bits), -24, 24), 8.0 * elements.wrong)
    bits = np.where(elements.block.same, np.minimum(bits, 0), bits)
    # A fitted number can reproduce any one element, so the best one does not count.
    return float(max(bits.sum(), bits[elements.wrong].sum()) - (bits.max() if cost >= FITTED_COST else 0))
