"""Decides which of a kernel's values are right because a choice lay within noise of a tie."""

import math
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.spread import DEVIATIONS
from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.dtypes import Array, is_integer, widen

# A sample that lies this many deviations out got there by a tie.
_JUMP = 6
# A kernel's noise may be this many times the largest that the samples had.
_REACH_MARGIN = 2


class Outcomes:
    """The outcomes that ties give each element of one output. `deviation` is its noise without them."""

    def __init__(self, reference: Array, actual: Array, deviation: Array) -> None:
        self._reference, self._actual, self._deviation = reference, actual, deviation
        self._nearest = reference
        self._root_sum = zeros(reference.shape, reference)
        # Each element's first jump, its largest, and how far apart they all lie.
        self._first = np.zeros_like(widen(reference))
        self._largest, self._apart = zeros(reference.shape, reference), zeros(reference.shape, reference)
        # The largest total of one sample's jumps.
        self._net = 0.0

    def add(self, sample: Array, error: Array) -> None:
        size = np.abs(error)
        jumped = size > _JUMP * self._deviation
        self._root_sum = np.hypot(self._root_sum, np.where(jumped, 0.0, size))
        self._first = np.where(jumped & (self._largest == 0), error, self._first)
        self._apart = np.maximum(self._apart, np.where(jumped, np.abs(error - self._first), 0.0))
        self._largest = np.maximum(self._largest, np.where(jumped, size, 0.0))
        self._net = max(self._net, abs(error.sum(where=jumped)))
        # A tie may also decide whether a value is finite, as a mask of -inf does.
        masked = np.isinf(sample) != np.isinf(self._reference)
        nearer = _distance(sample, self._actual) < _distance(self._nearest, self._actual)
        self._nearest = np.where((jumped | masked) & nearer, sample, self._nearest)

    @property
    def jumps(self) -> Array:
        """The farthest that a tie has moved each element."""
        return self._largest

    def resolve(self, count: int) -> tuple[Array, Array, Array]:
        """The expected values, their deviation, and the noise that covers outcomes which no sample had."""
        deviation = np.maximum(self._deviation, self._root_sum / np.sqrt(count))
        if is_integer(self._reference.dtype):
            return self._nearest, deviation, np.zeros(())
        # The noise around another outcome was not sampled, so it is taken to be as large as any.
        largest, tied = float(deviation.max(initial=0.0)), self._largest > 0
        if self._loses_the_total(tied, largest):
            return self._reference, deviation, np.zeros(())
        several = self._apart > 2 * DEVIATIONS * largest
        expected = np.where(several, self._reference, self._nearest)
        return expected, np.where(tied, largest, deviation), np.where(several, self._largest, 0.0)

    def _loses_the_total(self, tied: Array, deviation: float) -> bool:
        """Whether ties only move values between elements, as in max's gradient, but the kernel does not."""
        jump = float(self._largest.max(initial=0.0))
        slack = max(DEVIATIONS * deviation * math.sqrt(np.count_nonzero(tied)), 2.0**-6 * jump)
        total = abs((self._actual - self._reference).sum(where=tied))
        return bool(self._net < min(slack, jump / 4) and total > 2 * slack)


class Ranking(NamedTuple):
    """A step that gives the positions of the largest or smallest `values` along `axis`, as `indices`.

    `reach` is how far noise moved each value. An axis of None stands for the flattened values.
    """

    values: Array
    reach: Array | float
    axis: int | None
    indices: Array

    def resolve(self, reference: Array, actual: Array, fallback: Array) -> Array:
        """If `reference` is these indices or their first few: the kernel's, where those are as good.

        Samples cannot find every winner of a wide tie, nor see that a kernel names one twice.
        """
        values, reach = widen(self.values), np.broadcast_to(self.reach, self.values.shape)
        if self.axis is None or not values.ndim:
            values, reach = values.ravel(), reach.ravel()
        axis = (self.axis or 0) % values.ndim
        if not reference.size or reference.size % (values.size // values.shape[axis]):
            return fallback
        shape = (*values.shape[:axis], -1, *values.shape[axis + 1 :])
        best, given = reference.reshape(shape), actual.reshape(shape)
        first = self.indices.reshape(shape).take(range(best.shape[axis]), axis, mode="clip")
        if not np.array_equal(first, best):
            return fallback
        places = np.clip(given, 0, values.shape[axis] - 1).astype(np.intp)
        own, right = (np.take_along_axis(values, x, axis) for x in (places, best))
        noise = sum(np.take_along_axis(reach, x, axis) for x in (places, best))
        is_tied = (places == given) & ((own == right) | (np.abs(own - right) <= _REACH_MARGIN * noise))
        repeats = (np.diff(np.sort(given, axis), axis=axis) == 0).any(axis, keepdims=True)
        chosen = np.where(repeats, best, np.where(is_tied, places, fallback.reshape(shape)))
        return asarray(chosen.reshape(reference.shape), reference.dtype)


def _distance(values: Array, actual: Array) -> Array:
    distance = np.abs(widen(values) - actual)
    return np.where(widen(values) == actual, 0.0, np.where(np.isnan(distance), np.inf, distance))
