"""The comparisons of ggml. Both read their data as float32, unless that would add to a given tolerance."""

import math
from typing import NamedTuple, Self

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.report.model import Caveat, Verdict
from ulpwatch.report.stats import Stats
from ulpwatch.rules.base import CheckContext, ElementRule, Evidence, Mode, Rule
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, DType, is_integer, widen
from ulpwatch.validation import NonNegative


def _as_ggml_reads(block: Block, unrounded: bool) -> tuple[Array, Array]:
    """The reference and the device's values."""
    if unrounded:
        return block.wide_expected, block.wide_actual
    return block.wide_rounded.astype(np.float32), block.wide_actual.astype(np.float32)


class GgmlRelative(ElementRule):
    """|r - d| / (|r| + 1e-8) <= tolerance.

    Strict: a value that is not finite must be the same on both sides. Compat: a NaN quotient matches.
    """

    name = "ggml_relative"

    tolerance: NonNegative = 1e-5
    mode: Mode = "strict"

    def resolve(self, context: CheckContext) -> Self:
        self.require_real(context)
        if context.dtype == np.float64 or is_integer(context.dtype):
            raise InputError(f"ggml_relative works in float32, which cannot hold {context.dtype.name} values")
        return self.unrounded_if_given("tolerance", context)

    @property
    def limit(self) -> float:
        return self.tolerance

    def judge(self, block: Block) -> tuple[Array, Array]:
        reference, device = _as_ggml_reads(block, self._unrounded)
        error = block.error if self._unrounded else np.abs(reference - device)
        relative = error / (np.abs(reference) + np.float32(1e-8))
        accepted = ~(relative > relative.dtype.type(self.tolerance))
        if self.mode == "strict":
            finite = np.isfinite(reference) & np.isfinite(device)
            accepted = np.where(finite, accepted, self.as_judged(block).same)
        return widen(relative), accepted


class _Squares(NamedTuple):
    first_problem: str | None
    error: float = 0.0
    device: float = 0.0


class GgmlNmse(Rule):
    """sum((d - r)^2) / sum(d^2), after a search for NaN and unmatched infinities.

    In compat mode a NaN value passes, so one pair of matching infinities hides every other error.
    """

    name = "ggml_nmse"

    threshold: NonNegative = 1e-7
    mode: Mode = "strict"

    def resolve(self, context: CheckContext) -> Self:
        self.require_real(context)
        return self.unrounded_if_given("threshold", context)

    def fit(self, compared: ComparedTensors) -> Self:
        # Reading wider values as float32 would add to a given threshold too.
        return self if compared.actual.itemsize > 4 else super().fit(compared)

    def summarise(self, block: Block) -> _Squares:
        reference, device = _as_ggml_reads(block, self._unrounded)
        largest = np.finfo(reference.dtype).max
        huge, device_huge = np.abs(reference) >= largest, np.abs(device) >= largest
        problems = {
            "nan": np.isnan(reference) | np.isnan(device),
            "inf_mismatch": huge != device_huge,
            "inf_sign": huge & (np.signbit(reference) != np.signbit(device)),
        }
        found = {reason: int(where.argmax()) for reason, where in problems.items() if where.any()}
        if found:
            return _Squares(min(found, key=found.__getitem__))
        if self.mode == "strict":
            reference, device = widen(reference[~huge]), widen(device[~huge])
        error = block.difference[~huge] if self._unrounded else device - reference
        return _Squares(None, float(widen(error * error).sum()), float(widen(device * device).sum()))

    def conclude(self, evidence: Evidence) -> Verdict:
        blocks: list[_Squares] = evidence.summaries
        if problem := next((block.first_problem for block in blocks if block.first_problem), None):
            return self.verdict(problem, None, self.threshold)
        error = np.float64(sum(block.error for block in blocks))
        value = float(error / sum(block.device for block in blocks))
        if self.mode == "strict" and error == 0:
            value = 0.0
        passed = value <= self.threshold if self.mode == "strict" else not value > self.threshold
        return self.verdict(None if passed else "nmse", value, self.threshold)

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        # The measure divides by actual, so no enlargement takes it to 1.
        root = math.sqrt(self.threshold)
        return max(root / (1 - root if root < 1 else 1 + root), evidence.compared.resolution)

    def rejects_zeros(self, evidence: Evidence, verdict: Verdict) -> bool | None:
        # In compat mode one infinity anywhere may hide the rest.
        if evidence.stats.finite < evidence.stats.count:
            return False
        return bool(np.square(_as_ggml_reads(evidence.compared.sample, self._unrounded)[0]).any())

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        if verdict.passed and verdict.value == 0 and stats.max_ulp:
            return [
                Caveat("underflow", "The tensors differ, but not once ggml_nmse has read them as float32.")
            ]
        return []
