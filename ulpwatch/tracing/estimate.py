"""One output's tolerance, from the samples that a function's noisy runs give."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.spread import DEVIATIONS, Spread, SpreadSampler
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import FORMATS, MASKED_BELOW, Array, dtype_of, is_integer, part_dtype, widen
from ulpwatch.tensors.rounding import round_to
from ulpwatch.tracing.changes import finite
from ulpwatch.tracing.steps import UnmodelledError
from ulpwatch.tracing.ties import Outcomes, Ranking

# An element is lost if its standard deviation is over this share of its size, and of its tensor's RMS.
_LOST_SHARE = 2.0**-6
# Underflow is the cause if the noise is this many times less without it. Chance alone gives less.
_UNDERFLOW_RATIO = 4
# This many samples show whether underflow matters. One rounds as the reference would, and one does not.
FIRST_SAMPLES = 2
# Marks that differ by less are equal. One lost element moves them about a hundred times as far, or more.
_LEAST_CHANGE = 2.0**-14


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
    """An estimate, and how much of each element's deviation underflow may excuse."""

    estimate: Estimate
    # Below 1 if the element is lost. It falls gradually, so that chance in the samples decides nothing. It is
    # 0 where the deviation does not show the loss: a sample was not finite, or a lost choice moved it.
    excused: Array

    @property
    def has_losses(self) -> bool:
        return bool((self.excused < 1).any())

    def mended(self, unbounded: Estimate) -> Estimate:
        """The estimate, with that of runs in which nothing underflows where underflow lost an element."""
        usual, spread, excused = self.estimate, self.estimate.spread, self.excused
        taken = (excused == 0) | ((excused < 1) & (usual.noise > _UNDERFLOW_RATIO * unbounded.noise))
        if not taken.any():
            return usual
        if spread and unbounded.spread:
            limits = {name: np.maximum(x, unbounded.spread.limits[name]) for name, x in spread.limits.items()}
            deviation = np.fmax(unbounded.spread.deviation, excused * spread.deviation)
            spread = Spread(np.where(taken, deviation, spread.deviation), limits)
        noise = np.fmax(unbounded.noise, excused * (usual.noise - usual.tie_noise))
        return usual._replace(
            expected=np.where(taken, unbounded.expected, usual.expected),
            noise=np.where(taken, noise, usual.noise),
            tie_noise=np.where(taken, unbounded.tie_noise, usual.tie_noise),
            spread=spread,
        )


class Mark(NamedTuple):
    """Sums up an output's first samples, which draw the same random numbers with and without underflow."""

    # For each sample, the sum of its errors as shares, from 0 to 1, of themselves and the values.
    blurs: list[float]
    # The output's number of elements.
    size: int
    # What noise did to the function's choices.
    choices: list[float]

    def may_mend(self, usual: "Mark") -> bool:
        """Whether these samples, in which nothing underflows, differ from the usual ones and leave a result.

        An output that is mostly noise even so, as is a gradient that cancels, has no result to lose.
        """
        pairs = zip([*self.blurs, *self.choices], [*usual.blurs, *usual.choices], strict=True)
        return min(self.blurs) < self.size / 2 and any(abs(a - b) > _LEAST_CHANGE for a, b in pairs)


class Sampler:
    """Gathers the noisy samples of one output: first those that keep every choice, then those with ties."""

    def __init__(self, reference: Array, actual: Array, count: int) -> None:
        self._reference, self._count, self._dtype = reference, count, dtype_of(actual)
        self._wide, self._actual = widen(reference), actual
        self._spread = SpreadSampler(self._wide, self._dtype, count)
        self._errors = self._spread.errors
        self._blurs: list[float] = []
        self._ties: Outcomes | None = None
        self._not_finite: Array | bool = False

    def mark(self, choices: list[float]) -> Mark:
        return Mark(self._blurs, self._reference.size, choices)

    def add(self, sample: Array) -> None:
        error = self._error(sample)
        if not (usable := np.isfinite(error)).all():
            self._not_finite = self._not_finite | (~usable & np.isfinite(self._wide))
            error = np.where(usable, error, 0.0)
        self._spread.add(error)
        if len(self._blurs) < FIRST_SAMPLES:
            size = np.abs(error)
            self._blurs.append(float(finite(size / (size + np.abs(self._wide) + self._rms)).sum()))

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

    def finish(self, rankings: list[Ranking], lost_an_argument: bool, flushed_terms: int) -> Sampled:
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
        least, spoilt = self._least_loss(flushed_terms), self._not_finite
        if self._ties and (
            lost_an_argument or any((relative_reach(x) > _LOST_SHARE).any() for x in rankings)
        ):
            moved = np.maximum(self._ties.jumps, np.abs(widen(expected) - self._wide))
            spoilt = spoilt | (moved > least)
        excused = np.where(spoilt, 0.0, 1.0)
        if not is_integer(expected.dtype) and (is_noisy := deviation > least).any():
            excused = excused * np.where(is_noisy, np.square(least / deviation), 1.0)
        noise = asarray(deviation * (DEVIATIONS / 2) + tie_noise)
        return Sampled(Estimate(expected, noise, tie_noise, spread, 0.0), excused)

    def _least_loss(self, flushed_terms: int) -> Array:
        if is_integer(self._reference.dtype):
            return np.zeros(())
        form = FORMATS.get(part_dtype(self._dtype))
        least = max(_LOST_SHARE * self._rms, flushed_terms * form.smallest_normal if form else 1.0)
        return asarray(np.maximum(_LOST_SHARE * finite(np.abs(self._wide)), least))

    @cached_property
    def _rms(self) -> float:
        size = np.where(self._wide.real > MASKED_BELOW, finite(np.abs(self._wide)), 0.0)
        return math.sqrt(np.square(size).sum() / max(size.size, 1))


def relative_reach(ranking: Ranking) -> Array:
    """How far noise moved each value, as a share of the largest among which it is ranked."""
    values = widen(ranking.values)
    size = np.where(values > MASKED_BELOW, finite(np.abs(values)), 0.0)
    largest = size.max(ranking.axis if size.ndim else None, keepdims=True, initial=0.0)
    return finite(np.where(size > 0, ranking.reach, 0.0) / largest)
