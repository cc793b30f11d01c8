"""Tests of many errors together, whose limits come from samples of a correct kernel's error.

Errors that share a cause, such as a row's denominator, do not average out, so no fixed limit suits every
function. Each statistic is instead computed on the samples too, which shows how far it ranges.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.sums import squared
from ulpwatch.tensors.arrays import asarray, piece_size, zeros
from ulpwatch.tensors.dtypes import Array, DType, part_dtype
from ulpwatch.tensors.layout import folded_shape
from ulpwatch.tensors.parallel import PIECE_ELEMENTS, parallel_map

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
    rows, columns = folded_shape(reference.shape)
    tensors = [np.reshape(x, (rows, columns)) for x in (error, reference, deviation)]
    height = max(piece_size(PIECE_ELEMENTS) // max(columns, 1), 1, rows // 64)
    strips = ([x[top : top + height] for x in tensors] for top in range(0, max(rows, 1), height))
    bias, by_row, in_row, by_column, in_column = zip(
        *parallel_map(_sums, strips, rows * columns), strict=True
    )
    squares, counts = np.concatenate(by_row), np.concatenate(in_row)
    count = max(int(counts.sum()), 1)
    return {
        "bias": np.abs(sum(bias)) / count,
        "rms": np.sqrt(squares.sum() / count).reshape(1),
        "row": np.sqrt(squares / np.maximum(counts, 1)),
        "column": np.sqrt(sum(by_column) / np.maximum(sum(in_column), 1)),
    }


def _sums(strip: list[Array]) -> tuple[Array, ...]:
    """For some rows: the sums of the errors, and the sums of their squares with their counts, both ways."""
    error, reference, deviation = strip
    usable = (deviation > 0) & np.isfinite(error)
    z = np.where(usable, error / deviation, 0.0)
    z = np.sign(z) * np.minimum(np.abs(z), _CLIP) if z.dtype.kind == "c" else np.clip(z, -_CLIP, _CLIP, out=z)
    outwards, squares = (z * np.sign(reference).conj()).real.sum(where=usable), squared(z)
    return np.array([z.real.sum(), outwards]), squares.sum(1), usable.sum(1), squares.sum(0), usable.sum(0)


class RootSum:
    """The root of the sum of the squares of many samples, for each element."""

    def __init__(self, like: Array, dtype: DType) -> None:
        # Squares are several times faster than `hypot`, but those of a float64 output's errors may overflow.
        self._uses_squares = part_dtype(dtype).itemsize < 8
        self._total = zeros(like.shape, like)

    def add(self, error: Array) -> None:
        if self._uses_squares:
            self._total += squared(error)
        else:
            np.hypot(self._total, np.abs(error), out=self._total)

    def rms(self, count: int) -> Array:
        return asarray((np.sqrt(self._total) if self._uses_squares else self._total) / math.sqrt(count))


class SpreadSampler:
    """Takes `count` samples of the error. The first half gives the deviation, and the second the limits.

    A kernel's error played no part in the deviation, so neither may the samples that stand in for it.
    """

    def __init__(self, reference: Array, dtype: DType, count: int) -> None:
        self._reference, self._half, self._seen = reference, count // 2, 0
        self._statistics: list[dict[str, Array]] = []
        self._deviation = np.broadcast_to(0.0, reference.shape)
        self.errors = RootSum(reference, dtype)

    def add(self, error: Array) -> None:
        self._seen += 1
        self.errors.add(error)
        if self._seen == self._half:
            self._deviation = self.errors.rms(self._half)
        elif self._seen > self._half:
            self._statistics.append(error_statistics(error, self._reference, self._deviation))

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
