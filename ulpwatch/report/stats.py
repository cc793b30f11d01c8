"""Error statistics and the worst elements, both gathered block by block."""

import math
import threading
from dataclasses import dataclass, field

import numpy as np

from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Array

HISTOGRAM_BINS = 65  # bin k holds the distances of bit length k: 0, 1, 2-3, 4-7 and so on

WORST_LISTED = 20


@dataclass(frozen=True)
class Stats:
    """Statistics of the errors. All but the first two fields cover only the pairs in which both are finite.

    Means are kept in place of sums, so that float64 data near either end of its range cannot overflow them.
    """

    count: int = 0
    nonfinite_mismatches: int = 0
    finite: int = 0
    max_abs: float = 0.0
    max_rel: float = -1.0  # negative until a reference is not zero
    max_ulp: int = 0
    mean_abs: float = 0.0
    mean_signed: float = 0.0
    rms_error: float = 0.0
    rms_actual: float = 0.0
    rms_expected: float = 0.0
    cosine: float = 0.0
    histogram: Array = field(default_factory=lambda: np.zeros(HISTOGRAM_BINS, np.int64))

    @property
    def has_cosine(self) -> bool:
        return self.rms_actual > 0 and self.rms_expected > 0

    def merged(self, other: "Stats") -> "Stats":
        if not self.count:
            return other
        finite = self.finite + other.finite
        shares = [(part, part.finite / finite) for part in (self, other) if part.finite]
        rms_actual = math.hypot(*(part.rms_actual * math.sqrt(share) for part, share in shares))
        rms_expected = math.hypot(*(part.rms_expected * math.sqrt(share) for part, share in shares))
        return Stats(
            count=self.count + other.count,
            nonfinite_mismatches=self.nonfinite_mismatches + other.nonfinite_mismatches,
            finite=finite,
            max_abs=max(self.max_abs, other.max_abs),
            max_rel=max(self.max_rel, other.max_rel),
            max_ulp=max(self.max_ulp, other.max_ulp),
            mean_abs=sum(part.mean_abs * share for part, share in shares),
            mean_signed=sum(part.mean_signed * share for part, share in shares),
            rms_error=math.hypot(*(part.rms_error * math.sqrt(share) for part, share in shares)),
            rms_actual=rms_actual,
            rms_expected=rms_expected,
            cosine=sum(
                part.cosine * share * (part.rms_actual / rms_actual) * (part.rms_expected / rms_expected)
                for part, share in shares
                if part.has_cosine and rms_actual and rms_expected
            ),
            histogram=self.histogram + other.histogram,
        )

    def to_dict(self) -> Json:
        """An undefined statistic is None. The histogram ends at its last bin in use."""
        measured = {
            "max_abs": self.max_abs,
            "mean_abs": self.mean_abs,
            "mean_signed": None if math.isnan(self.mean_signed) else self.mean_signed,
            "max_rel": self.max_rel if self.max_rel >= 0 else None,
            "max_ulp": self.max_ulp,
            "rmse": self.rms_error,
            "cosine": max(-1.0, min(1.0, self.cosine)) if self.has_cosine else None,
        }
        counts = self.histogram[: self.max_ulp.bit_length() + 1].tolist() if self.finite else []
        return {
            "count": self.count,
            "finite": self.finite,
            **(measured if self.finite else dict.fromkeys(measured)),
            "nonfinite_mismatches": self.nonfinite_mismatches,
            "ulp_histogram": [
                {"min": 2**bits // 2, "max": 2**bits - 1, "count": count} for bits, count in enumerate(counts)
            ],
        }


def normalised(values: Array) -> tuple[Array, float]:
    """The values divided by a power of two that lets them be squared safely, and that power."""
    largest = float(np.abs(values).max())
    if largest == 0 or 1e-60 < largest < 1e60:
        return values, 1.0
    scale = 2.0 ** max(-1000, math.frexp(min(largest, 1e308))[1] - 1)
    return values * (1 / scale), scale


def with_squares(values: Array) -> tuple[Array, float, float]:
    """What `normalised` gives, and the sum of those values' squares."""
    squares = dot(values, values)
    # Such a sum shows that they need no scaling, without a search for the largest.
    if 1e-100 < squares < 1e100:
        return values, 1.0, squares
    values, scale = normalised(values)
    return values, scale, squares if scale == 1 else dot(values, values)


def dot(first: Array, second: Array) -> float:
    # Not BLAS, whose sums depend on its thread count.
    return float(np.add.reduce((first * second.conj()).real, axis=None))


class WorstElements:
    """Keeps the most severe elements above `floor`, from any thread.

    Ties go to the earlier element, so the order in which blocks arrive does not matter.
    """

    def __init__(self, floor: float) -> None:
        self._ranked: list[tuple[float, int]] = []
        self._to_beat = (floor, -1)
        self._lock = threading.Lock()

    def offer(self, start: int, severity: Array, step: int = 1) -> None:
        """The severities belong to the elements `start`, `start + step` and so on."""
        floor, last_number = self._to_beat
        offsets = np.flatnonzero(severity >= floor if start < last_number else severity > floor)
        if not offsets.size:
            return
        if offsets.size > WORST_LISTED:
            values = severity[offsets]
            cut = np.partition(values, -WORST_LISTED)[-WORST_LISTED]
            offsets = np.concatenate([offsets[values > cut], offsets[values == cut][:WORST_LISTED]])
        found = list(zip(severity[offsets].tolist(), (offsets * step + start).tolist(), strict=True))
        with self._lock:
            self._ranked = sorted(self._ranked + found, key=lambda entry: (-entry[0], entry[1]))[
                :WORST_LISTED
            ]
            if len(self._ranked) == WORST_LISTED:
                self._to_beat = self._ranked[-1]

    def ranked(self) -> list[tuple[float, int]]:
        """Severity and element number, worst first."""
        return self._ranked
