"""Tests of many errors together, whose limits come from samples of a correct kernel's error.

Errors that share a cause, such as a row's denominator, do not average out, so no fixed limit suits every
function. Each statistic is instead computed on the samples too, which shows how far it ranges.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.layout import folded_shape

# Every limit, that of single elements too, lies this many standard deviations out. The deviations are
# themselves estimates, and Student's t with 32 degrees of freedom exceeds 8 with a probability of 4e-9.
DEVIATIONS = 8
# A correct kernel may round more often than the reference does. This allows four times as often.
_RMS_MARGIN = 2
# One element that fell on the other side of a tie must not outweigh all the others.
_CLIP = 6
_RMS_STATISTICS = ("rms", "row", "column")


class Spread(NamedTuple):
    """`deviation` is the unit of each element's error. `limits` has those of `error_statistics`."""

    deviation: Array
    limits: Mapping[str, Array]

    def smallest_caught_factor(self, reference: Array) -> float:
        """The uniform relative error that takes the mean error away from zero to its limit."""
        usable = (self.deviation > 0) & np.isfinite(reference)
        size = np.mean(np.abs(reference[usable]) / self.deviation[usable]) if usable.any() else 0.0
        limit = float(self.limits["bias"][1])
        return float(limit / size) if size and limit < _CLIP else math.inf


def error_statistics(error: Array, reference: Array, deviation: Array) -> dict[str, Array]:
    """The RMS of the errors, overall and by row and column, and their mean, upwards and away from zero."""
    shape = folded_shape(reference.shape)
    usable = ((deviation > 0) & np.isfinite(error)).reshape(shape)
    z = np.where(usable, (error / deviation).reshape(shape), 0.0)
    size = np.minimum(np.abs(z), _CLIP)
    z, squares, count = np.sign(z) * size, size * size, max(int(usable.sum()), 1)
    outwards = np.where(usable, z * np.sign(reference).conj().reshape(shape), 0.0)
    return {
        "bias": np.abs([z.real.sum(), outwards.real.sum()]) / count,
        "rms": np.sqrt(squares.sum() / count).reshape(1),
        "row": np.sqrt(squares.sum(1) / np.maximum(usable.sum(1), 1)),
        "column": np.sqrt(squares.sum(0) / np.maximum(usable.sum(0), 1)),
    }


class SpreadSampler:
    """Takes `count` samples of the error. The first half gives the deviation, and the second the limits.

    A kernel's error played no part in the deviation, so neither may the samples that stand in for it.
    """

    def __init__(self, reference: Array, count: int) -> None:
        self._reference, self._half, self._seen = reference, count // 2, 0
        self._root_sum = np.zeros(reference.shape)
        self._statistics: list[dict[str, Array]] = []

    def add(self, error: Array) -> None:
        self._seen += 1
        if self._seen <= self._half:
            self._root_sum = np.hypot(self._root_sum, np.abs(error))
        else:
            self._statistics.append(error_statistics(error, self._reference, self._deviation))

    @property
    def _deviation(self) -> Array:
        return np.asarray(self._root_sum / np.sqrt(self._half))

    def spread(self, rounded: Array) -> Spread:
        """`rounded` is the reference in the output's dtype. Its own bias is always allowed."""
        own = error_statistics(rounded - self._reference, self._reference, self._deviation)
        samples = {name: np.stack([each[name] for each in self._statistics]) for name in own}
        limits = {"bias": own["bias"] + DEVIATIONS * np.sqrt(np.square(samples["bias"]).mean(0))}
        for name in _RMS_STATISTICS:
            variance = samples[name].var(0, ddof=1)
            # Among many rows, some would get a narrow range by chance.
            scatter = np.sqrt(np.maximum(variance, variance.mean()))
            limits[name] = _RMS_MARGIN * np.maximum(samples[name].mean(0), own[name]) + DEVIATIONS * scatter
        return Spread(self._deviation, limits)
