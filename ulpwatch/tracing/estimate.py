"""One output's tolerance, from the samples that a function's noisy runs give."""

import math
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.spread import DEVIATIONS, Spread, SpreadSampler
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import FORMATS, Array, dtype_of, is_integer, part_dtype, widen
from ulpwatch.tensors.rounding import round_to
from ulpwatch.tracing.changes import finite
from ulpwatch.tracing.steps import UnmodelledError
from ulpwatch.tracing.ties import Outcomes, Ranking

# An element is lost if its standard deviation is over this share of its size, and of its tensor's RMS.
_LOST_SHARE = 2.0**-6
# Values from this one down may be a mask's, and so say nothing of a tensor's size.
_MASKED = -1e4
# Underflow is the cause if the noise is this many times less without it. Chance alone gives less.
_UNDERFLOW_RATIO = 4


class Estimate(NamedTuple):
    """One output's reference, and its tolerance."""

    # At a tie, this is the outcome that is nearest to the kernel's.
    expected: Array
    noise: Array
    # The part of the noise that covers several ties at once.
    tie_noise: Array
    # None where errors are too coarse for statistics: in integers, and in float8.
    spread: Spread | None
    # The output's size for inputs like these, if it is so small that it may have cancelled. Otherwise 0.
    usual_size: float


class Sampled(NamedTuple):
    """An estimate, and the elements of which its samples leave too little to test."""

    estimate: Estimate
    lost: Array
    # Those of them that some sample made infinite or NaN.
    not_finite: Array | bool

    def mended(self, unbounded: Estimate) -> Estimate:
        """The estimate, with that of runs in which nothing underflows where underflow lost an element."""
        usual, spread = self.estimate, self.estimate.spread
        taken = self.lost & (self.not_finite | (usual.noise > _UNDERFLOW_RATIO * unbounded.noise))
        if not taken.any():
            return usual
        if spread and unbounded.spread:
            limits = {name: np.maximum(x, unbounded.spread.limits[name]) for name, x in spread.limits.items()}
            spread = Spread(np.where(taken, unbounded.spread.deviation, spread.deviation), limits)
        return usual._replace(
            expected=np.where(taken, unbounded.expected, usual.expected),
            noise=np.where(taken, unbounded.noise, usual.noise),
            tie_noise=np.where(taken, unbounded.tie_noise, usual.tie_noise),
            spread=spread,
        )


class Sampler:
    """Gathers the noisy samples of one output: first those that keep every choice, then those with ties."""

    def __init__(self, reference: Array, actual: Array, count: int) -> None:
        self._reference, self._count, self._dtype = reference, count, dtype_of(actual)
        self._wide, self._actual = widen(reference), actual
        self._spread = SpreadSampler(self._wide, self._dtype, count)
        self._errors = self._spread.errors
        self._ties: Outcomes | None = None
        self._not_finite: Array | bool = False

    def add(self, sample: Array) -> None:
        error = self._error(sample)
        if not (usable := np.isfinite(error)).all():
            self._not_finite = self._not_finite | (~usable & np.isfinite(self._wide))
            error = np.where(usable, error, 0.0)
        self._spread.add(error)

    def add_with_ties(self, sample: Array | None) -> None:
        if self._ties is None:
            self._ties = Outcomes(self._reference, widen(self._actual), self._errors.rms(self._count))
            self._spread = SpreadSampler(self._wide, self._dtype, self._count)
        sample = sample if sample is not None and sample.shape == self._wide.shape else self._reference
        error = finite(self._error(sample))
        self._ties.add(sample, error)
        self._spread.add(error)

    def _error(self, sample: Array) -> Array:
        if sample.shape != self._wide.shape:
            raise UnmodelledError("The shape of the reference's output changes with rounding error.")
        return asarray(widen(sample) - self._wide)

    def finish(self, rankings: list[Ranking], flushed_terms: int) -> Sampled:
        """Losing up to `flushed_terms` values below the output's normal range does not count as a loss."""
        expected, deviation, tie_noise = self._reference, self._errors.rms(self._count), np.zeros(())
        if self._ties:
            expected, deviation, tie_noise = self._ties.resolve(self._count)
        for ranking in rankings if is_integer(expected.dtype) and is_integer(self._dtype) else ():
            expected = ranking.resolve(self._reference, widen(self._actual), expected)
        form = FORMATS.get(part_dtype(self._dtype))
        if form:
            # The function clamped such a value, so that it would not overflow.
            deviation = np.where(np.abs(expected) == form.largest, 0.0, deviation)
        spread = None
        if form and form.bits > 8 and expected.size and not is_integer(expected.dtype):
            spread = self._spread.spread(widen(round_to(self._wide, self._dtype)))
        lost = self._lost(deviation, flushed_terms)
        noise = asarray(deviation * (DEVIATIONS / 2) + tie_noise)
        return Sampled(Estimate(expected, noise, tie_noise, spread, 0.0), lost, self._not_finite)

    def _lost(self, deviation: Array, flushed_terms: int) -> Array:
        form = FORMATS.get(part_dtype(self._dtype))
        if form is None or is_integer(self._reference.dtype):
            return np.zeros((), bool)
        size = finite(np.abs(self._wide))
        rms = math.sqrt(np.square(np.where(self._wide.real > _MASKED, size, 0.0)).sum() / max(size.size, 1))
        least = max(_LOST_SHARE * rms, flushed_terms * form.smallest_normal)
        return asarray(self._not_finite | (deviation > np.maximum(_LOST_SHARE * size, least)))
