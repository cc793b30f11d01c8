"""The everyday rules: none, exact, ulp and allclose, with allclose's default tolerances.

docs/reference/rules.md explains the figures.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.report.model import Verdict
from ulpwatch.report.stats import with_squares
from ulpwatch.rules.base import CheckContext, CompiledForm, ElementRule, Evidence, Rule, smallest_error_beyond
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.compared import SAMPLE_ELEMENTS, ComparedTensors
from ulpwatch.tensors.dtypes import (
    DTYPES,
    MASKED_BELOW,
    Array,
    DType,
    dtype_of,
    format_of,
    is_integer,
    part_dtype,
)
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import NonNegative

# With fewer values of either sign, there is no evidence that they are sums whose terms cancel.
_FEWEST_OF_A_SIGN = 8
# Up to this RMS, PyTorch's atol already has room for the error of such sums.
_LARGE_RMS = 2.0
# The ratio of the worst of millions of rounding errors to their upper quartile, with a margin.
_NOISE_PEAK = 16
# What a difference that should be zero leaves in float64: a few hundred roundings of values near 1, with few
# significant bits.
_RESIDUE, _RESIDUE_BITS = 2.0**-44, 8
# Values above this may stand for infinity. It leaves room for 1e9 as bfloat16 rounds it.
_MASKED_ABOVE = 9e8
# Lesser masks may instead be peaks, as of a spectrum, with this share of their size left beside them.
_PEAKS_RESIDUE = 2.0**-48


class NoCheck(Rule):
    name = "none"
    judges_whole: ClassVar[bool] = False

    def conclude(self, evidence: Evidence) -> Verdict:
        return self.verdict(None, None, None, failures=0)


class Exact(ElementRule):
    """NaN matches NaN, an infinity matches itself, and the two zeros match. The value is in ULPs."""

    name = "exact"

    @property
    def limit(self) -> float:
        return 0

    def judge(self, block: Block) -> tuple[Array, Array]:
        return block.ulps, block.ulps <= self.limit

    def first_rejected(self, sample: Block) -> float:
        form, rounded = format_of(sample.actual.dtype), np.abs(sample.wide_rounded)
        step = spacing(rounded, form)
        last = rounded + self.limit // 1 * step
        # Steps double in size at the next power of two.
        last += np.maximum(last - step / form.unit_roundoff, 0)
        return smallest_error_beyond(sample, last - np.abs(sample.wide_expected))

    def compiled_form(self) -> CompiledForm:
        return ("ulp",)


class Ulp(Exact):
    """As `exact`, with finite values up to `max` steps apart."""

    name = "ulp"

    max: NonNegative

    @property
    def limit(self) -> float:
        return self.max


class AllClose(ElementRule):
    """|actual - expected| <= atol + rtol |expected|.

    If either tolerance is given, the other is 0 unless it is given too. With neither, `atol` follows the size
    of the reference, and the rounded reference passes as well. An infinity matches only itself, and NaN
    matches NaN only with `equal_nan`.
    """

    name = "allclose"

    rtol: NonNegative | None = None
    atol: NonNegative | None = None
    equal_nan: bool = False
    _atol_derived: bool = PrivateAttr(False)

    def resolve(self, context: CheckContext) -> Self:
        if self.rtol is None and self.atol is None:
            return self.model_copy(update={"rtol": _default_rtol(context.dtype)})
        return self.model_copy(update={"rtol": self.rtol or 0.0, "atol": self.atol or 0.0}).with_unrounded(
            True
        )

    def fit(self, compared: ComparedTensors, room_for_sums: bool = True) -> Self:
        """Without `room_for_sums` it is quicker, and allows no more if the sample is the whole tensor."""
        if self.atol is not None:
            return super().fit(compared)
        fitted = self.model_copy(update={"atol": _default_atol(compared, room_for_sums)})
        fitted._atol_derived = True
        return fitted

    @property
    def limit(self) -> float:
        """With nothing allowed there is no ratio, and the value is the error itself."""
        return 1 if self.rtol or self.atol else 0

    def judge(self, block: Block) -> tuple[Array, Array]:
        allowance = self._allowance(block)
        close = block.error <= allowance
        values = block.error / allowance if self.limit else block.error
        if not math.isfinite(block.max_error):
            close &= np.isfinite(block.error)
        elif np.count_nonzero(close) == close.size:
            return values, close
        judged = self.as_judged(block)
        matches = judged.same if self.equal_nan else judged.equal
        # Beyond 2**53 only `error` tells an integer from a float.
        return values, close | (matches & ~block.finite if self._unrounded else matches)

    def conclude(self, evidence: Evidence) -> Verdict:
        verdict = super().conclude(evidence)
        return replace(verdict, details={"derived": ["atol"]}) if self._atol_derived else verdict

    def first_rejected(self, sample: Block) -> float:
        if self._unrounded and not self.judge(sample.with_actual(sample.rounded))[1].all():
            return 0.0
        return smallest_error_beyond(sample, self._allowance(sample))

    def compiled_form(self) -> CompiledForm:
        judge = "allclose_unrounded" if self._unrounded else "allclose"
        return (judge, self.rtol or 0.0, self.atol or 0.0, self.equal_nan)

    def _allowance(self, block: Block) -> Array:
        allowance = block.magnitude * (self.rtol or 0.0)
        allowance += self.atol or 0.0
        return allowance


class _Defaults(NamedTuple):
    # PyTorch's. It has none for float8 or float6: there rtol is one step, as it is for float16.
    rtol: float
    atol: float
    # The largest atol, as a share of the reference's RMS.
    share: float


_DEFAULTS_BY_NAME = {
    "float64": _Defaults(1e-7, 1e-7, 1e-6),
    "float32": _Defaults(1.3e-6, 1e-5, 5e-5),
    "float16": _Defaults(1e-3, 1e-5, 2e-3),
    "bfloat16": _Defaults(1.6e-2, 1e-5, 1.6e-2),
    "float8_e4m3fn": _Defaults(0.125, 1e-5, 0.125),
    "float8_e4m3fnuz": _Defaults(0.125, 1e-5, 0.125),
    "float8_e5m2": _Defaults(0.25, 1e-5, 0.25),
    "float8_e5m2fnuz": _Defaults(0.25, 1e-5, 0.25),
    "float6_e2m3fn": _Defaults(0.125, 1e-5, 0.125),
    "float6_e3m2fn": _Defaults(0.25, 1e-5, 0.25),
    # A step of these is half the value or more, so only the rounded reference passes.
    "float4_e2m1fn": _Defaults(0.0, 0.0, 0.0),
    "float8_e8m0fnu": _Defaults(0.0, 0.0, 0.0),
}
_DEFAULTS = {DTYPES[name]: defaults for name, defaults in _DEFAULTS_BY_NAME.items()}


class _Norm(NamedTuple):
    """The Euclidean norm of so many values."""

    norm: float
    size: int

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size) if self.size else 0.0


def _default_rtol(dtype: DType) -> float:
    return 0.0 if is_integer(dtype) else _DEFAULTS[part_dtype(dtype)].rtol


def _default_atol(compared: ComparedTensors, room_for_sums: bool) -> float:
    """PyTorch's atol for data of size 1, less for small data, and more for large sums that cancel."""
    dtype = dtype_of(compared.actual)
    if is_integer(dtype):
        return 0.0
    _, usual, share = _DEFAULTS[part_dtype(dtype)]
    sample = compared.sample
    (whole, unmasked), ceiling = _norms(sample.wide_expected), usual
    size = whole.rms
    if room_for_sums and size > _LARGE_RMS:
        spread = _spread_around_zero(_finite_nonzero(sample.wide_expected))
        ceiling = max(usual, min(usual * spread, _NOISE_PEAK * _noise_near_zero(sample)))
    if compared.actual.size > SAMPLE_ELEMENTS and (share * size < ceiling or share * unmasked.rms < usual):
        # The sample may have missed the few large values, or the few that are not masked.
        whole, unmasked = map(_total, zip(*compared.map_expected(_norms), strict=True))
        size = whole.rms
    if unmasked is not whole and _is_small_beside_masks(sample, whole, unmasked):
        size, ceiling = unmasked.rms, usual
    if not size or _is_residue(sample, size):
        return usual
    return min(ceiling, max(share * size, min(format_of(dtype).smallest_subnormal, size / 4)))


def _noise_near_zero(sample: Block) -> float:
    """How widely the errors of the smaller references scatter. An offset or a few faults do not count."""
    sizes, errors = sample.magnitude, sample.difference
    if not math.isfinite(sample.max_error) or np.count_nonzero(sizes) < sizes.size:
        usable = sample.finite & (sizes != 0)
        sizes, errors = sizes[usable], errors[usable]
    if not sizes.size:
        return 0.0
    errors = errors.compress(sizes <= _median(sizes))
    return _upper_quartile(np.abs(errors - _median(errors.real)))


def _median(values: Array) -> float:
    """`np.median` and `np.quantile` would take longer than the rest of a small assertion."""
    ordered, middle = np.sort(values), values.size // 2
    return float(ordered[middle] if values.size % 2 else (ordered[middle - 1] + ordered[middle]) / 2)


def _upper_quartile(values: Array) -> float:
    below, share = divmod(0.75 * (values.size - 1), 1)
    low, high = np.sort(values).take([int(below), int(below) + 1], mode="clip").tolist()
    return float(low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share))


def _is_residue(sample: Block, size: float) -> bool:
    """Whether the reference is a zero that float64 missed, and not small data."""
    if size > _RESIDUE or part_dtype(sample.expected.dtype) != np.float64:
        return False
    if not (values := _finite_nonzero(sample.wide_expected)).size:
        return False
    # A narrower computation misses zero by far more.
    if _norm(_finite_nonzero(sample.wide_actual)).rms > 2.0**16 * size:
        return True
    # What is left of a difference has few bits.
    return bool(size > _RESIDUE**1.5 and not (np.frexp(np.abs(values))[0] * 2**_RESIDUE_BITS % 1).any())


def _is_small_beside_masks(sample: Block, whole: _Norm, unmasked: _Norm) -> bool:
    """If the other values are large too, or there are none, what look like masks are just large data."""
    if unmasked.size == whole.size or not 0 < unmasked.rms <= _LARGE_RMS:
        return False
    height = _Norm(whole.norm, whole.size - unmasked.size).rms
    may_be_peaks = sample.expected.dtype == np.float64 and height < _MASKED_ABOVE
    return not (may_be_peaks and unmasked.rms <= _PEAKS_RESIDUE * height)


def _finite_nonzero(values: Array) -> Array:
    """Leaves out infinite masks and padding, which say nothing of the data's size."""
    kept = np.isfinite(values) & (values != 0)
    return values if np.count_nonzero(kept) == kept.size else values.compress(kept)


def _norms(values: Array) -> tuple[_Norm, _Norm]:
    """Of the values that are finite and not zero, and of those among them that cannot be a mask."""
    whole = _norm(values := _finite_nonzero(values))
    if whole.norm < -MASKED_BELOW or values.dtype.kind == "c":
        return whole, whole
    if whole.norm < _MASKED_ABOVE and values[int(values.argmin())] > MASKED_BELOW:
        return whole, whole
    return whole, _norm(values.compress((values > MASKED_BELOW) & (values < _MASKED_ABOVE)))


def _norm(values: Array) -> _Norm:
    if not values.size:
        return _Norm(0.0, 0)
    _, scale, squares = with_squares(values)
    return _Norm(math.sqrt(squares) * scale, values.size)


def _total(pieces: Sequence[_Norm]) -> _Norm:
    return _Norm(math.hypot(*(piece.norm for piece in pieces)), sum(piece.size for piece in pieces))


def _spread_around_zero(values: Array) -> float:
    """The deviation of a normal distribution that is as dense near zero, on the denser side.

    Sums that cancel are spread like that, and err in proportion to their spread. Outliers, or rows of
    large values beside rows of small ones, do not raise it.
    """
    values = np.concatenate([values.real, values.imag]) if np.iscomplexobj(values) else values
    ordered, first, spreads = np.sort(values), math.ceil(math.sqrt(values.size) / 4), []
    for side in (ordered[ordered.searchsorted(0.0, "right") :], -ordered[: ordered.searchsorted(0.0)][::-1]):
        if side.size < max(_FEWEST_OF_A_SIGN, first):
            return 0.0
        widths = side[first - 1 :] / np.arange(first, side.size + 1.0)
        spreads.append(float(widths.min()) * values.size / math.sqrt(2 * math.pi))
    return min(spreads)
