"""The everyday rules: none, exact, ulp and allclose."""

from typing import ClassVar, Self

import numpy as np

from ulpwatch.comparison.block import Block
from ulpwatch.comparison.report import Verdict
from ulpwatch.rules.base import CompiledForm, ElementRule, Evidence, Rule, Subject, first_beyond
from ulpwatch.tensors.dtypes import Array, format_of, part_dtype
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import NonNegative

# (rtol, atol). PyTorch's, which has none for float8: there rtol is one step, as it is for float16.
_DEFAULT_TOLERANCES = {
    "float64": (1e-7, 1e-7),
    "float32": (1.3e-6, 1e-5),
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float8_e4m3fn": (0.125, 1e-5),
    "float8_e4m3fnuz": (0.125, 1e-5),
    "float8_e5m2": (0.25, 1e-5),
    "float8_e5m2fnuz": (0.25, 1e-5),
}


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
        return first_beyond(sample, last - np.abs(sample.wide_expected))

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
    """|actual - expected| <= atol + rtol |expected|, or actual is the rounded reference.

    An infinity matches only itself, and NaN matches NaN only with `equal_nan`.
    """

    name = "allclose"

    rtol: NonNegative | None = None
    atol: NonNegative | None = None
    equal_nan: bool = False

    def resolve(self, subject: Subject) -> Self:
        rtol, atol = _DEFAULT_TOLERANCES.get(part_dtype(subject.dtype).name, (0.0, 0.0))
        return self.model_copy(update={"rtol": rtol, "atol": atol, **self.model_dump(exclude_none=True)})

    @property
    def limit(self) -> float:
        """With nothing allowed there is no ratio, and the value is the error itself."""
        return 1 if self.rtol or self.atol else 0

    def judge(self, block: Block) -> tuple[Array, Array]:
        allowance = self._allowance(block)
        close = (block.error <= allowance) & np.isfinite(block.error)
        values = block.error / allowance if self.limit else block.error
        return values, close | (block.same if self.equal_nan else block.equal)

    def first_rejected(self, sample: Block) -> float:
        return first_beyond(sample, self._allowance(sample))

    def compiled_form(self) -> CompiledForm:
        return ("allclose", self.rtol or 0.0, self.atol or 0.0, self.equal_nan)

    def _allowance(self, block: Block) -> Array:
        return np.asarray((self.atol or 0.0) + (self.rtol or 0.0) * np.abs(block.wide_expected))
