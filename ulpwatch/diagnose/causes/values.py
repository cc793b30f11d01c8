"""Hypotheses in which the output is a function of the reference alone."""

import math
from collections.abc import Iterator

import numpy as np

from ulpwatch.diagnose.failure import Failure, Points, step_at
from ulpwatch.diagnose.hypothesis import FITTED, NARROW, Hypothesis, slope
from ulpwatch.diagnose.wording import counted, finding, number
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, format_of, integer_range, is_integer, widen
from ulpwatch.tensors.rounding import flush_to_zero, round_to

_LIMITS = {sign * form.largest for form in FORMATS.values() for sign in (1, -1)} | {
    float(end) for dtype in DTYPES.values() if dtype.kind in "iu" for end in integer_range(dtype)
}


def of_values(points: Points) -> Iterator[Hypothesis]:
    yield from _clamped(points)
    yield from fitted(points)
    yield from _misrounded(points)
    if not is_integer(points.dtype):
        yield from _flushed(points)
        yield from _narrowed(points)


def narrower_than(dtype: DType) -> list[str]:
    """The usual formats that hold fewer digits, the narrowest first."""
    digits = 0 if is_integer(dtype) else format_of(dtype).fraction_bits
    return [name for name in NARROW if FORMATS[DTYPES[name]].fraction_bits < digits]


def fitted(points: Points) -> Iterator[Hypothesis]:
    """A constant factor and a constant term. A round number is likelier than one that fits no better."""
    if points.wrong.any() and not points.actual[points.wrong].any():
        return
    reference = points.reference
    change, term = slope(points, reference, reference), slope(points, np.ones(len(points)), reference)
    # Some factor and some term turn any constant into any other, so there only a round one is evidence.
    constant = np.ptp(reference) <= points.unit.min()
    for digits, cost in ((1, FITTED), (17, FITTED + 4))[: 1 if constant else 2]:
        factor, added = 1 + float(f"{change:.{digits}g}"), float(f"{term:.{digits}g}")
        near_one = f"(1 {'+' if factor > 1 else '-'} {number(abs(factor - 1))})"
        words = near_one if abs(factor - 1) < 1e-3 else number(factor, 5)
        # A smaller factor is only what rounding left of 1 + change.
        if 1e-12 < abs(factor) < math.inf:
            yield Hypothesis("scaled", f"the output is the reference times {words}", reference * factor, cost)
        words = f"{'plus' if added > 0 else 'minus'} {number(abs(added))}"
        if math.isfinite(added):
            yield Hypothesis("offset", f"the output is the reference {words}", reference + added, cost)


def _clamped(points: Points) -> Iterator[Hypothesis]:
    actual, reference, wrong = points.actual, points.reference, points.wrong
    above, below = actual[wrong & (reference > actual)], actual[wrong & (reference < actual)]
    low, high = float(below[0]) if below.size else -np.inf, float(above[0]) if above.size else np.inf
    ends = [end for end in (low, high) if np.isfinite(end)]
    if not (low < high and any(ends)):
        return
    at_a_limit = low <= 0 <= high and set(ends) <= _LIMITS
    # One element that fell short is no clamp, nor is a constant output, unless a format's range ends there.
    held = np.count_nonzero((actual == low) | (actual == high))
    if at_a_limit or len(set(np.abs(ends))) < held < len(points):
        # A clamp that makes values larger is rare, and a constant term looks much like it.
        cost = -4 if at_a_limit else 0 if low <= 0 <= high else 2 * FITTED
        limits = " and ".join(number(end, 6) for end in ends)
        furthest = reference[wrong][points.block.error[wrong].argmax()]
        reach = f"reaches {number(furthest)}" if np.isfinite(furthest) else "is not finite"
        clause = f"the output is clamped at {limits}, where the reference {reach}"
        yield Hypothesis("saturated", clause, np.clip(reference, low, high), cost)


def _flushed(points: Points) -> Iterator[Hypothesis]:
    for name in dict.fromkeys([points.dtype.name, "float32", "float16"]):
        least = number(FORMATS[DTYPES[name]].smallest_normal)
        clause = f"results below {least}, the smallest normal {name}, are flushed to zero"
        prediction = flush_to_zero(points.reference, DTYPES[name])
        lost = points.reference[prediction != points.reference]
        # Any tiny tensor of zeros is below another format's range.
        if lost.size and (name == points.dtype.name or prediction.any()):
            yield Hypothesis("flush_to_zero", clause, prediction, -4 if name == points.dtype.name else 0)


def _misrounded(points: Points) -> Iterator[Hypothesis]:
    reference, sign = points.reference, np.sign(points.reference)
    step = step_at(reference, points.dtype)
    if np.mean(points.block.error > step + 4 * points.unit) > 0.5:
        return
    # A narrow output is rounded from float32, in which a value may already sit on a step.
    computed = widen(reference.astype(np.float32)) if points.dtype.itemsize < 4 else reference
    name, steps = points.dtype.name, computed / step
    bias = np.where(points.block.finite, np.clip((points.actual - reference) / step, -2, 2), 0)
    for way, direction in (("toward zero", -sign), ("away from zero", sign), ("down", -1.0), ("up", 1.0)):
        mean = number(float(np.mean(bias * direction)), 2)
        clause = f"the output is rounded to {name} {way}, not to nearest: by {mean} of a step on average"
        yield Hypothesis("rounding", clause, direction * np.ceil(direction * steps) * step)
        # Where the kernel's own noise moves a value across a step, only the mean is predictable.
        yield Hypothesis("rounding", clause, reference + direction * step / 2)
    if not is_integer(points.dtype):
        # Masking the low bits before a conversion leaves subnormal results to be rounded properly.
        bits = format_of(points.dtype).fraction_bits
        fraction, exponent = np.frexp(computed)
        masked = np.ldexp(np.trunc(np.ldexp(fraction, bits + 1)), exponent - bits - 1)
        clause = f"the output's fraction is cut to {bits} bits toward zero, not rounded to nearest"
        yield Hypothesis("rounding", clause, masked, 2)
    for way, direction in (("away from zero", sign), ("up", 1.0)):
        ties = np.abs(steps - np.trunc(steps)) == 0.5
        clause = f"the output rounds ties {way}, not to even: {ties.mean():.1%} of the results are ties"
        yield Hypothesis("rounding", clause, direction * np.floor(direction * steps + 0.5) * step, 1)


def _narrowed(points: Points) -> Iterator[Hypothesis]:
    for name in narrower_than(points.dtype):
        clause = f"the output matches the reference rounded to {name}"
        yield Hypothesis("low_precision", clause, widen(round_to(points.reference, DTYPES[name])))
        step = step_at(points.reference, DTYPES[name])
        clause = f"the output matches the reference truncated to {name}"
        yield Hypothesis("rounding", clause, np.trunc(points.reference / step) * step)


# MERGED: What the wrong elements hold: zero, NaN or infinity.


def zeros(failure: Failure, reason: str = "") -> Finding | None:
    points = failure.points
    held = points.wrong & (points.actual == 0)
    # Where zero is a common result, as in small integers, a wrong element may be zero by chance.
    # Misplaced values would spoil as many zeros as they bring, so that chance is at most a half.
    chance = 0.5 if points.dtype.kind == "b" else min(float(np.mean(points.reference == 0)), 0.5)
    by_chance = chance ** int(held.sum()) > 0.05 and points.actual.any()
    if by_chance or not _accounts_for(points, held):
        return None
    largest = float(np.abs(points.reference[held]).max())
    size = f"'s magnitude reaches {number(largest)}" if np.isfinite(largest) else " is not always finite"
    return finding(
        "zeros", f"{_share(failure, held)} zero, where the reference{size}{reason}", _examined(failure)
    )


def nonfinite(failure: Failure, reason: str = "") -> Finding | None:
    points = failure.points
    held = points.wrong & ~np.isfinite(points.actual) & np.isfinite(points.reference)
    if not held.any():
        return None
    values = points.actual[held]
    kinds = [name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(values).any()]
    clause = f"{_share(failure, held)} {' or '.join(kinds)} where the reference is finite"
    if not reason and _overflowed(points, held):
        reason = f": all those from a magnitude of {number(float(np.abs(points.reference[held]).min()))} up"
    return finding("nonfinite", clause + reason, _examined(failure))


def _accounts_for(points: Points, held: Array) -> bool:
    return bool(held.any() and held.sum() >= 0.9 * points.wrong.sum())


def _overflowed(points: Points, held: Array) -> bool:
    """Whether these elements are just those with the largest references."""
    size, others = np.abs(points.reference), ~held & points.block.finite
    return bool(others.any() and size[held].min() > size[others].max())


def _share(failure: Failure, held: Array) -> str:
    count = int(held.sum())
    total = counted(failure.actual.size, "element") if failure.complete else "them"
    return f"{count:,} of {total} {'holds' if count == 1 else 'hold'}"


def _examined(failure: Failure) -> int | None:
    return None if failure.complete else len(failure.points)
