"""The compiled forms of `Block` and of the commonest rules' `judge`, for a vector of real floats."""

import math
from collections.abc import Callable
from functools import partial

from ulpwatch.scan.compiled.codegen import (
    F32,
    F64,
    Value,
    is_finite,
    is_nan,
    larger,
    smaller,
    where,
)
from ulpwatch.scan.compiled.floats import (
    binade,
    decode,
    distance,
    round_to,
)
from ulpwatch.tensors.dtypes import FloatFormat

Judged = tuple[Value, Value]

JUDGE_PARAMETERS = 4


class VectorPair:
    """One vector of actual and expected values, with the quantities that a `Block` has.

    With `assume_finite`, tests for NaN and infinity become constants, which the compiler removes.
    """

    def __init__(
        self,
        bits: tuple[Value, Value],
        forms: tuple[FloatFormat, FloatFormat],
        noise: Callable[[], Value],
        assume_finite: bool,
    ) -> None:
        self.form, self.noise = forms[0], noise
        self.actual, self.expected = map(decode, bits, forms)
        self.finite = is_finite(self.actual) & is_finite(self.expected)
        self.finite |= assume_finite
        if forms[0] == forms[1]:
            self.rounded, reference = self.expected, bits[1]
            self.measurable = self.finite
        else:
            self.rounded, reference = round_to(self.expected, self.form, self.finite)
            self.measurable = (is_finite(self.actual) | assume_finite) & is_finite(self.rounded)
        # Both in the output's format. They and the steps are meaningless at a NaN.
        self.bits = bits[0], reference
        self.steps = distance(*self.bits, self.form)
        self.difference = self.actual - self.expected
        self.error = abs(self.difference)
        self.equal = self.actual.equals(self.rounded)
        self.both_nan = ~self.finite & is_nan(self.actual) & is_nan(self.expected)
        self.same = self.equal | self.both_nan


def _allclose(
    pair: VectorPair,
    scaled: bool,
    limit: Value,
    rtol: Value,
    atol: Value,
    equal_nan: Value,
    unrounded: bool = False,
) -> Judged:
    allowance = abs(pair.expected) * rtol + atol
    close = (pair.error <= allowance) & (pair.error < math.inf)
    equal = pair.actual.equals(pair.expected) if unrounded else pair.equal
    accepted = close | equal | (pair.both_nan & equal_nan.differs(0))
    return pair.error / allowance if scaled else pair.error, accepted


def _ulp(pair: VectorPair, scaled: bool, limit: Value, *_: Value) -> Judged:
    steps = pair.steps.wrap(pair.steps.code.uitofp(pair.steps.raw, pair.steps.typed(F64)))
    values = where(pair.same, 0.0, where(pair.measurable, steps, math.inf))
    return values, values <= limit


def _almost_equal(pair: VectorPair, scaled: bool, limit: Value, threshold: Value, *_: Value) -> Judged:
    working = F64 if pair.form.bits == 64 else F32
    device, reference = pair.actual.to(working), pair.rounded.to(working)
    error = abs(reference - device)
    allowance = ((abs(reference) + abs(device)) + 1.0) * threshold.to(working)
    return (error / allowance).to(F64), reference.equals(device) | (error < allowance)


def _auto(pair: VectorPair, scaled: bool, *_: Value) -> Judged:
    form, actual, reference = pair.form, pair.actual, pair.expected
    if form.saturates:
        reference = where(abs(pair.rounded).equals(math.inf), reference, _clip(reference, form.largest))
    else:
        top = 2.0 ** (math.frexp(form.largest)[1] - 1)
        actual = _clip(actual, form.largest + 2 * form.unit_roundoff * top)
    error = abs(actual - reference)
    step = binade(smaller(abs(reference), form.largest), form) * (2 * form.unit_roundoff)
    allowance = step * 0.5 + pair.noise() * 2.0
    return where(pair.measurable, error / allowance, math.inf), pair.same | (error < allowance)


def _clip(value: Value, largest: float) -> Value:
    """NaN stays NaN."""
    return smaller(value.like(largest), larger(value.like(-largest), value))


# Each takes the pair, whether the limit is not 0, the limit, and its rule's `compiled_form` parameters.
JUDGES: dict[str, Callable[..., Judged]] = {
    "allclose": _allclose,
    "allclose_unrounded": partial(_allclose, unrounded=True),
    "ulp": _ulp,
    "almost_equal": _almost_equal,
    "auto": _auto,
}
