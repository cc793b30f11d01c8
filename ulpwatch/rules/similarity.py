"""Rules on the direction of the whole tensor. Both are blind to a constant factor."""

import math
from abc import abstractmethod
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from ulpwatch.report.model import Verdict
from ulpwatch.report.stats import dot, normalised
from ulpwatch.rules.base import CheckContext, Evidence, Rule
from ulpwatch.tensors.blocks import Block


class Similarity(Rule):
    """The base of cosine and pcc.

    An unmatched NaN or infinity fails. Where the measure is undefined, only equal tensors pass.
    """

    min: Annotated[float, Field(ge=-1, le=1)]

    @abstractmethod
    def similarity(self, evidence: Evidence) -> float | None: ...

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        # Where the measure is undefined, any change at all fails.
        exact = verdict.value is None and evidence.stats.rms_expected > 0
        return evidence.compared.resolution if exact and not evidence.stats.max_abs else math.inf

    def rejects_zeros(self, evidence: Evidence, verdict: Verdict) -> bool:
        rounded = evidence.compared.sample.wide_rounded
        return bool(rounded[np.isfinite(rounded)].any())

    def conclude(self, evidence: Evidence) -> Verdict:
        stats, value = evidence.stats, self.similarity(evidence)
        if value is not None:
            # Rounding in the sums must not fail identical tensors at min = 1.
            value = 1.0 if stats.max_abs == 0 else float(np.clip(value, -1, 1))
        reason: str | None
        if stats.nonfinite_mismatches or (stats.finite < stats.count and _hides_overflow(evidence)):
            reason = "nonfinite"
        elif value is None:
            reason = "undefined" if stats.max_ulp else None
        else:
            reason = None if value >= self.min else self.name
        return self.verdict(reason, value, self.min)


def _hides_overflow(evidence: Evidence) -> bool:
    """Whether a pair is left out of the measure only because the reference rounds to actual's value."""
    return any((~block.finite & ~block.promoted.same).any() for block in evidence.compared.blocks())


class Cosine(Similarity):
    name = "cosine"

    def similarity(self, evidence: Evidence) -> float | None:
        return evidence.stats.cosine if evidence.stats.has_cosine else None


class _Moments(NamedTuple):
    """One block's centred sums, with each tensor in units of its own scale."""

    size: int
    actual_scale: float
    expected_scale: float
    actual_mean: float
    expected_mean: float
    actual_squares: float
    expected_squares: float
    products: float


class Pcc(Similarity):
    """Pearson's correlation. The sums are centred, since raw ones cancel when the mean dwarfs the spread."""

    name = "pcc"

    def resolve(self, context: CheckContext) -> Self:
        self.require_real(context)
        return self

    def summarise(self, block: Block) -> _Moments | None:
        if not block.finite.any():
            return None
        actual, actual_scale = normalised(block.wide_actual[block.finite])
        expected, expected_scale = normalised(block.wide_expected[block.finite])
        # Measured from the first value, so that a constant block has exactly no spread.
        means = [float(values[0] + (values - values[0]).mean()) for values in (actual, expected)]
        actual, expected = actual - means[0], expected - means[1]
        sums = dot(actual, actual), dot(expected, expected), dot(actual, expected)
        return _Moments(actual.size, actual_scale, expected_scale, means[0], means[1], *sums)

    def similarity(self, evidence: Evidence) -> float | None:
        if not evidence.summaries:
            return None
        blocks = np.array(evidence.summaries)
        sizes, scales, means, squares, products = (
            blocks[:, :1],
            blocks[:, 1:3],
            blocks[:, 3:5],
            blocks[:, 5:7],
            blocks[:, 7],
        )
        scales = np.where((means == 0) & (squares == 0), 0, scales)
        scales /= np.maximum(scales.max(axis=0), math.ulp(0))
        shifts = means * scales - means[0] * scales[0]
        shifts -= (shifts * sizes).sum(axis=0) / sizes.sum()
        spreads = np.sqrt((squares * scales**2 + sizes * shifts**2).sum(axis=0))
        covariance = (products * scales.prod(axis=1) + sizes[:, 0] * shifts.prod(axis=1)).sum()
        return float(covariance / spreads.prod()) if spreads.all() else None
