"""Causes in the values alone: an output that is a function of the reference, or holds zeros or NaN."""

import math
from collections.abc import Iterator

import numpy as np

from ulpwatch.diagnose.failure import Elements, Failure, ulp_at
from ulpwatch.diagnose.hypothesis import FITTED_COST, NARROW_FORMATS, Hypothesis, least_squares_slope
from ulpwatch.diagnose.wording import counted, finding, format_number
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, format_of, integer_range, is_integer, widen
from ulpwatch.tensors.rounding import flush_to_zero, round_to

# The ends of every dtype's range, at which an output may saturate. Those below 8 bits are everyday numbers.
_LIMITS = {sign * form.largest for form in FORMATS.values() if form.bits >= 8 for sign in (1, -1)} | {
    float(end) for dtype in DTYPES.values() if dtype.kind in "iu" for end in integer_range(dtype)
}


def value_hypotheses(elements: Elements) -> Iterator[Hypothesis]:
    """The reference clamped, scaled, offset, rounded the wrong way, flushed or narrowed."""
    yield from _clamped(elements)
    yield from factor_and_offset(elements)
    yield from _misrounded(elements)
    if not is_integer(elements.dtype):
        yield from _flushed(elements)
        yield from _narrowed(elements)


def factor_and_offset(elements: Elements) -> Iterator[Hypothesis]:
    """A constant factor and a constant term. A round number is likelier than one that fits no better."""
    if elements.wrong.any() and not elements.actual[elements.wrong].any():
        return
    reference = elements.reference
    change, term = (
        least_squares_slope(elements, reference, reference),
        least_squares_slope(elements, np.ones(len(elements)), reference),
    )
    # Some factor and some term turn any constant into any other, so there only a round one is evidence.
    constant = np.ptp(reference) <= elements.allowance.min()
    for digits, cost in ((1, FITTED_COST), (17, FITTED_COST + 4))[: 1 if constant else 2]:
        factor, added = 1 + float(f"{change:.{digits}g}"), float(f"{term:.{digits}g}")
        near_one = f"(1 {'+' if factor > 1 else '-'} {format_number(abs(factor - 1))})"
        words = near_one if abs(factor - 1) < 1e-3 else format_number(factor, 5)
        # A smaller factor is only what rounding left of 1 + change.
        if 1e-12 < abs(factor) < math.inf:
            yield Hypothesis("scaled", f"the output is the reference times {words}", reference * factor, cost)
        words = f"{'plus' if added > 0 else 'minus'} {format_number(abs(added))}"
        if math.isfinite(added):
            yield Hypothesis("offset", f"the output is the reference {words}", reference + added, cost)


def find_zeros(failure: Failure, reason: str = "") -> Finding | None:
    """A finding if nearly all wrong elements are zero. `reason` ends its sentence."""
    elements = failure.elements
    held = elements.wrong & (elements.actual == 0)
    # Where zero is a common result, as in small integers, a wrong element may be zero by chance.
    # Misplaced values would spoil as many zeros as they bring, so that chance is at most a half.
    chance = 0.5 if elements.dtype.kind == "b" else min(float(np.mean(elements.reference == 0)), 0.5)
    by_chance = chance ** int(held.sum()) > 0.05 and elements.actual.any()
    if by_chance or not _accounts_for(elements, held):
        return None
    largest = float(np.abs(elements.reference[held]).max())
    size = (
        f"'s magnitude reaches {format_number(largest)}" if np.isfinite(largest) else " is not always finite"
    )
    return finding(
        "zeros",
        f"{_describe_count(failure, held)} zero, where the reference{size}{reason}",
        _sample_size(failure),
    )


def find_nonfinite(failure: Failure, reason: str = "") -> Finding | None:
    """A finding if some elements are NaN or infinite where the reference is finite."""
    elements = failure.elements
    held = elements.wrong & ~np.isfinite(elements.actual) & np.isfinite(elements.reference)
    if not held.any():
        return None
    values = elements.actual[held]
    kinds = [name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(values).any()]
    clause = f"{_describe_count(failure, held)} {' or '.join(kinds)} where the reference is finite"
    if not reason and _overflowed(elements, held):
        smallest = float(np.abs(elements.reference[held]).min())
        reason = f": all those from a magnitude of {format_number(smallest)} up"
    return finding("nonfinite", clause + reason, _sample_size(failure))


def _narrower_than(dtype: DType) -> list[str]:
    """The usual formats that hold fewer digits, the narrowest first."""
    digits = 0 if is_integer(dtype) else format_of(dtype).fraction_bits
    return [name for name in NARROW_FORMATS if FORMATS[DTYPES[name]].fraction_bits < digits]


def _clamped(elements: Elements) -> Iterator[Hypothesis]:
    actual, reference, wrong = elements.actual, elements.reference, elements.wrong
    above, below = actual[wrong & (reference > actual)], actual[wrong & (reference < actual)]
    low, high = float(below[0]) if below.size else -np.inf, float(above[0]) if above.size else np.inf
    ends = [end for end in (low, high) if np.isfinite(end)]
    if not (low < high and any(ends)):
        return
    at_a_limit = low <= 0 <= high and set(ends) <= _LIMITS
    # One element that fell short is no clamp, nor is a constant output, unless a format's range ends there.
    held = np.count_nonzero((actual == low) | (actual == high))
    if at_a_limit or len(set(np.abs(ends))) < held < len(elements):
        # A clamp that makes values larger is rare, and a constant term looks much like it.
        cost = -4 if at_a_limit else 0 if low <= 0 <= high else 2 * FITTED_COST
        limits = " and ".join(format_number(end, 6) for end in ends)
        furthest = reference[wrong][elements.block.error[wrong].argmax()]
        reach = f"reaches {format_number(furthest)}" if np.isfinite(furthest) else "is not finite"
        clause = f"the output is clamped at {limits}, where the reference {reach}"
        yield Hypothesis("saturated", clause, np.clip(reference, low, high), cost)


def _flushed(elements: Elements) -> Iterator[Hypothesis]:
    for name in dict.fromkeys([elements.dtype.name, "float32", "float16"]):
        least = format_number(FORMATS[DTYPES[name]].smallest_normal)
        clause = f"results below {least}, the smallest normal {name}, are flushed to zero"
        prediction = flush_to_zero(elements.reference, DTYPES[name])
        lost = elements.reference[prediction != elements.reference]
        # Any tiny tensor of zeros is below another format's range.
        if lost.size and (name == elements.dtype.name or prediction.any()):
            yield Hypothesis("flush_to_zero", clause, prediction, -4 if name == elements.dtype.name else 0)


def _misrounded(elements: Elements) -> Iterator[Hypothesis]:
    reference, sign = elements.reference, np.sign(elements.reference)
    step = ulp_at(reference, elements.dtype)
    if np.mean(elements.block.error > step + 4 * elements.allowance) > 0.5:
        return
    # A narrow output is rounded from float32, in which a value may already sit on a step.
    computed = widen(reference.astype(np.float32)) if elements.dtype.itemsize < 4 else reference
    name, steps = elements.dtype.name, computed / step
    bias = np.where(elements.block.finite, np.clip((elements.actual - reference) / step, -2, 2), 0)
    for way, direction in (("toward zero", -sign), ("away from zero", sign), ("down", -1.0), ("up", 1.0)):
        mean = format_number(float(np.mean(bias * direction)), 2)
        clause = f"the output is rounded to {name} {way}, not to nearest: by {mean} of a step on average"
        yield Hypothesis("rounding", clause, direction * np.ceil(direction * steps) * step)
        # Where the kernel's own noise moves a value across a step, only the mean is predictable.
        yield Hypothesis("rounding", clause, reference + direction * step / 2)
    if not is_integer(elements.dtype):
        # Masking the low bits before a conversion leaves subnormal results to be rounded properly.
        bits = format_of(elements.dtype).fraction_bits
        fraction, exponent = np.frexp(computed)
        masked = np.ldexp(np.trunc(np.ldexp(fraction, bits + 1)), exponent - bits - 1)
        clause = f"the output's fraction is cut to {bits} bits toward zero, not rounded to nearest"
        yield Hypothesis("rounding", clause, masked, 2)
    for way, direction in (("away from zero", sign), ("up", 1.0)):
        ties = np.abs(steps - np.trunc(steps)) == 0.5
        clause = f"the output rounds ties {way}, not to even: {ties.mean():.1%} of the results are ties"
        yield Hypothesis("rounding", clause, direction * np.floor(direction * steps + 0.5) * step, 1)


def _narrowed(elements: Elements) -> Iterator[Hypothesis]:
    for name in _narrower_than(elements.dtype):
        clause = f"the output matches the reference rounded to {name}"
        yield Hypothesis("low_precision", clause, widen(round_to(elements.reference, DTYPES[name])))
        step = ulp_at(elements.reference, DTYPES[name])
        clause = f"the output matches the reference truncated to {name}"
        yield Hypothesis("rounding", clause, np.trunc(elements.reference / step) * step)


def _accounts_for(elements: Elements, held: Array) -> bool:
    return bool(held.any() and held.sum() >= 0.9 * elements.wrong.sum())


def _overflowed(elements: Elements, held: Array) -> bool:
    """Whether these elements are just those with the largest references."""
    size, others = np.abs(elements.reference), ~held & elements.block.finite
    return bool(others.any() and size[held].min() > size[others].max())


def _describe_count(failure: Failure, held: Array) -> str:
    count = int(held.sum())
    total = counted(failure.actual.size, "element") if failure.has_all_wrong else "them"
    return f"{count:,} of {total} {'holds' if count == 1 else 'hold'}"


def _sample_size(failure: Failure) -> int | None:
    return None if failure.has_all_wrong else len(failure.elements)
