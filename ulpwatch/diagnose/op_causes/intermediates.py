"""The values between an op's steps, and what follows when a kernel keeps one in a narrow format."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import step_at
from ulpwatch.diagnose.hypothesis import NARROW, Hypothesis
from ulpwatch.diagnose.op_slice import Crop
from ulpwatch.diagnose.wording import finding
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, format_of, is_integer

_LARGEST = FORMATS[DTYPES["float16"]].largest


class Stage(NamedTuple):
    """`finish` gives the crop's points from other `values`. `peak` is a sum's largest partial sum."""

    noun: str
    values: Array
    finish: Callable[[Array], Array]
    peak: Array | None = None

    def overflowed(self, over: Array) -> Array:
        return self.finish(np.where(over, np.copysign(np.inf, self.values), self.values))


class Overflow(NamedTuple):
    """`reason` ends a sentence about the elements that overflowed. If `alone`, no others are wrong."""

    reason: str
    alone: bool
    everywhere: bool
    finding: Finding


def narrowed(crop: Crop, stages: Iterable[Stage]) -> Iterator[Hypothesis]:
    for stage in stages:
        for name in NARROW if crop.points.dtype == np.float64 else NARROW[:2]:
            step = step_at(stage.values, DTYPES[name])
            for cause, verb, way in (
                ("rounding", "truncated", np.trunc),
                ("low_precision", "rounded", np.rint),
            ):
                values = way(stage.values / step) * step
                if not np.array_equal(values, stage.values, equal_nan=True):
                    clause = f"the output matches {stage.noun} {verb} to {name}"
                    # Truncating a single number gives what rounding it does, half of the time.
                    yield Hypothesis(cause, clause, stage.finish(values), 4 + (way is np.trunc))


def find_overflow(crop: Crop, stages: Iterable[Stage]) -> Overflow | None:
    """The first stage that passes float16's range in just the elements that hold what would come of that."""
    points = crop.points
    # Beyond its range, the output's own dtype is reason enough.
    in_range = np.abs(points.reference) <= (
        np.inf if is_integer(points.dtype) else format_of(points.dtype).largest
    )
    wrong = points.wrong & in_range
    lost = wrong & ~np.isfinite(points.actual)
    for stage in stages:
        size = np.abs(stage.values)
        peak = np.where(np.isfinite(size), size if stage.peak is None else stage.peak, 0)
        if not np.any(peak > _LARGEST):
            continue
        # A kernel may sum in another order, so its peak is only known roughly.
        slack = 0.99 if stage.peak is None else 0.5
        limits = peak > slack * _LARGEST, peak > _LARGEST, np.fmin(size, peak) > 1.1 * _LARGEST
        results = [stage.overflowed(over) for over in limits]
        possible, likely, certain = (
            in_range & ~(np.abs(x - points.reference) <= 4 * points.unit) for x in results
        )
        held = wrong & possible & np.where(np.isfinite(results[0]), points.close_to(results[0]), lost)
        both = np.count_nonzero(held & likely)
        if np.any(lost & ~held) or 2 * both <= held.sum() or 3 * both < 2 * likely.sum():
            continue
        everywhere = bool(held.sum() >= 0.98 * np.count_nonzero(points.reference[in_range]))
        in_half = any(x.dtype == np.float16 for x in (crop.stored, *crop.inputs.values()))
        if np.count_nonzero(certain & ~held) > certain.sum() / 10 or (everywhere and not in_half):
            continue
        # With no element left to compare, it is only a fact about the data.
        verb = "would overflow" if everywhere else "overflows"
        clause = f"{'in all of them' if everywhere else 'just those in which'} {stage.noun} {verb} float16"
        own = finding("low_precision", f"the output matches {stage.noun} overflowing float16", crop.examined)
        return Overflow(f": {clause}", bool(held.sum() >= 0.9 * points.wrong.sum()), everywhere, own)
    return None
