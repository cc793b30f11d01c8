"""The values between an op's steps, and what follows when a kernel keeps one in a narrow format."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import ulp_at
from ulpwatch.diagnose.hypothesis import NARROW_FORMATS, Hypothesis
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.diagnose.wording import finding
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, format_of, is_integer

_FLOAT16_MAX = FORMATS[DTYPES["float16"]].largest


class Intermediate(NamedTuple):
    """A value between two steps of an op, such as a row's sum. `noun` names it in a finding.

    `finish` computes the slice's elements from other `values`. For a sum, `peak` is its largest partial sum.
    """

    noun: str
    values: Array
    finish: Callable[[Array], Array]
    peak: Array | None = None

    def overflowed(self, over: Array) -> Array:
        return self.finish(np.where(over, np.copysign(np.inf, self.values), self.values))


class Overflow(NamedTuple):
    """An intermediate value that overflowed float16.

    `reason` ends a sentence about the elements affected. `alone` means that no others are wrong, and
    `everywhere` that no element escaped.
    """

    reason: str
    alone: bool
    everywhere: bool
    finding: Finding


def narrowed_intermediates(op_slice: OpSlice, intermediates: Iterable[Intermediate]) -> Iterator[Hypothesis]:
    """Each intermediate value rounded or truncated to each narrow format."""
    for intermediate in intermediates:
        for name in NARROW_FORMATS if op_slice.elements.dtype == np.float64 else NARROW_FORMATS[:2]:
            step = ulp_at(intermediate.values, DTYPES[name])
            for cause, verb, way in (
                ("rounding", "truncated", np.trunc),
                ("low_precision", "rounded", np.rint),
            ):
                values = way(intermediate.values / step) * step
                if not np.array_equal(values, intermediate.values, equal_nan=True):
                    clause = f"the output matches {intermediate.noun} {verb} to {name}"
                    # Truncating a single number gives what rounding it does, half of the time.
                    yield Hypothesis(cause, clause, intermediate.finish(values), 4 + (way is np.trunc))


def find_overflow(op_slice: OpSlice, intermediates: Iterable[Intermediate]) -> Overflow | None:
    """The first intermediate value whose overflow in float16 predicts both which elements are wrong and their
    values.
    """
    elements = op_slice.elements
    # Beyond its range, the output's own dtype is reason enough.
    in_range = np.abs(elements.reference) <= (
        np.inf if is_integer(elements.dtype) else format_of(elements.dtype).largest
    )
    wrong = elements.wrong & in_range
    lost = wrong & ~np.isfinite(elements.actual)
    for intermediate in intermediates:
        size = np.abs(intermediate.values)
        peak = np.where(np.isfinite(size), size if intermediate.peak is None else intermediate.peak, 0)
        if not np.any(peak > _FLOAT16_MAX):
            continue
        # A kernel may sum in another order, so its peak is only known roughly.
        slack = 0.99 if intermediate.peak is None else 0.5
        limits = peak > slack * _FLOAT16_MAX, peak > _FLOAT16_MAX, np.fmin(size, peak) > 1.1 * _FLOAT16_MAX
        results = [intermediate.overflowed(over) for over in limits]
        possible, likely, certain = (
            in_range & ~(np.abs(x - elements.reference) <= 4 * elements.allowance) for x in results
        )
        held = wrong & possible & np.where(np.isfinite(results[0]), elements.close_to(results[0]), lost)
        both = np.count_nonzero(held & likely)
        if np.any(lost & ~held) or 2 * both <= held.sum() or 3 * both < 2 * likely.sum():
            continue
        everywhere = bool(held.sum() >= 0.98 * np.count_nonzero(elements.reference[in_range]))
        in_half = any(x.dtype == np.float16 for x in (op_slice.raw_actual, *op_slice.inputs.values()))
        if np.count_nonzero(certain & ~held) > certain.sum() / 10 or (everywhere and not in_half):
            continue
        # With no unaffected element to compare, the overflow is only a fact about the data.
        verb = "would overflow" if everywhere else "overflows"
        clause = (
            f"{'in all of them' if everywhere else 'just those in which'} {intermediate.noun} {verb} float16"
        )
        own = finding(
            "low_precision",
            f"the output matches {intermediate.noun} overflowing float16",
            op_slice.sample_size,
        )
        return Overflow(f": {clause}", bool(held.sum() >= 0.9 * elements.wrong.sum()), everywhere, own)
    return None
