"""The comparisons of AMD's Tensile."""

import math
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.errors import InputError
from ulpwatch.report.model import Caveat, Verdict
from ulpwatch.report.stats import Stats
from ulpwatch.rules.base import CheckContext, CompiledForm, ElementRule, Evidence, Mode, Rule
from ulpwatch.tensors.blocks import Block, ComplexBlock, IntegerBlock
from ulpwatch.tensors.dtypes import Array, DType, is_integer, part_dtype, widen
from ulpwatch.validation import Finite, NonNegative

_THRESHOLDS = {
    "float64": 1e-12,
    "float32": 1e-4,
    "float16": 0.01,
    "bfloat16": 0.1,
    "float8_e4m3fn": 0.125,
    "float8_e4m3fnuz": 0.125,
    "float8_e5m2": 0.25,
    "float8_e5m2fnuz": 0.25,
}


class AlmostEqual(ElementRule):
    """r = d, or |r - d| < t (|r| + |d| + 1). NaN never matches, and integers must be equal."""

    name = "almost_equal"
    takes_working_reference: ClassVar[bool] = True

    threshold: Finite | None = None
    mode: Mode = "strict"
    _threshold_in_force: float = PrivateAttr(0.0)

    def resolve(self, context: CheckContext) -> Self:
        resolved = self.model_copy()
        if context.dtype == np.float32 and self.threshold is not None and self.threshold > 0:
            resolved = self.unrounded_if_given("threshold", context)
            resolved._threshold_in_force = self.threshold
        elif not is_integer(context.dtype):
            if (name := part_dtype(context.dtype).name) not in _THRESHOLDS:
                raise InputError(f"almost_equal has no threshold for {name}; use allclose, ulp or auto")
            resolved._threshold_in_force = _THRESHOLDS[name]
        return resolved

    @property
    def limit(self) -> float:
        return 1 if self._threshold_in_force else 0

    def judge(self, block: Block) -> tuple[Array, Array]:
        if isinstance(block, IntegerBlock):
            return block.ulps, block.equal
        if isinstance(block, ComplexBlock):
            real, imaginary = map(self.judge, block.parts)
            return np.maximum(real[0], imaginary[0]), real[1] & imaginary[1]
        if self._unrounded:
            allowance = self._threshold_in_force * (block.magnitude + np.abs(block.wide_actual) + 1)
            matches = block.promoted.equal & ~block.finite
            return block.error / allowance, matches | (block.error < allowance)
        working: Any = np.float64 if block.actual.itemsize == 8 else np.float32
        device, reference = block.actual.astype(working), block.rounded.astype(working)
        error = np.abs(reference - device)
        allowance = working(self._threshold_in_force) * ((np.abs(reference) + np.abs(device)) + working(1))
        return widen(error / allowance), (reference == device) | (error < allowance)

    def first_rejected(self, sample: Block) -> float | None:
        threshold = self._threshold_in_force
        if not 2.0**-20 < threshold < 1:
            return None
        return threshold * (2 + 1 / float(np.abs(sample.wide_expected).max())) / (1 - threshold)

    def compiled_form(self) -> CompiledForm | None:
        return None if self._unrounded else ("almost_equal", self._threshold_in_force)

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        if self.threshold is None or self.threshold <= 0 or dtype == np.float32:
            return []
        message = f"almost_equal takes a threshold for float32 only; it has no effect on {dtype.name}."
        return [Caveat("threshold_ignored", message)]


class Rms(Rule):
    """The RMS error over the largest magnitude. NaN or infinity fails in strict mode and passes in compat."""

    name = "rms"
    takes_working_reference: ClassVar[bool] = True

    threshold: NonNegative = 1e-7
    mode: Mode = "strict"

    def resolve(self, context: CheckContext) -> Self:
        return self.unrounded_if_given("threshold", context)

    def summarise(self, block: Block) -> tuple[float, float, float]:
        if self._unrounded:
            squares, sizes = block.error * block.error, [block.magnitude, np.abs(block.wide_actual)]
        elif self.mode == "compat":
            squares = _narrow_squares(block.rounded, block.actual)
            sizes = [widen(np.abs(values)) for values in (block.rounded, block.actual)]
        else:
            error = (
                block.ulps
                if isinstance(block, IntegerBlock)
                else np.abs(block.wide_rounded - block.wide_actual)
            )
            squares = error * error
            sizes = [np.abs(values) for values in (block.wide_rounded, block.wide_actual)]
        max_ref, max_dev = (float(np.fmax.reduce(values, initial=0.0)) for values in sizes)
        return float(squares.sum()), max_ref, max_dev

    def conclude(self, evidence: Evidence) -> Verdict:
        blocks = np.array(evidence.summaries).reshape(-1, 3)
        max_ref, max_dev = blocks[:, 1:].max(axis=0, initial=0.0).tolist()
        scale = math.sqrt(evidence.stats.count) * max(max_ref, max_dev, 2.0**-1022)
        value = float(np.sqrt(blocks[:, 0].sum()) / scale)
        passed = value <= self.threshold if self.mode == "strict" else not value > self.threshold
        return self.verdict(
            None if passed else "rms", value, self.threshold, max_ref=max_ref, max_dev=max_dev
        )

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        # An enlargement raises the largest magnitude too, so the value never reaches that of zeros.
        room = _value_of_zeros(evidence, verdict) - self.threshold
        return max(self.threshold / room, evidence.compared.resolution) if room > 0 else math.inf

    def rejects_zeros(self, evidence: Evidence, verdict: Verdict) -> bool:
        # Squares that underflow, and in compat mode a NaN, could pass zeros after all.
        visible = self.summarise(evidence.compared.zeroed_sample)[0] > 0
        finite = evidence.stats.finite == evidence.stats.count
        return visible and finite and _value_of_zeros(evidence, verdict) > 2 * self.threshold

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        if verdict.value == 0 and stats.max_ulp:
            return [
                Caveat("underflow", "The tensors differ, but rms sees nothing: its squared errors underflow.")
            ]
        return []


def _value_of_zeros(evidence: Evidence, verdict: Verdict) -> float:
    """The value that `rms` would give an all-zero output."""
    largest: float = verdict.details["max_ref"]
    return evidence.stats.rms_expected / largest if largest else 0.0


def _narrow_squares(reference: Array, device: Array) -> Array:
    """The squared errors with every step rounded to the element type, as Tensile computes them."""
    if device.dtype.name == "bfloat16":
        error = np.abs(_drop_low_half(reference.astype(np.float32) - device.astype(np.float32)))
        return widen(_drop_low_half(error * error))
    error = reference != device if device.dtype.kind == "b" else np.abs(reference - device)
    return widen(error * error)


def _drop_low_half(values: Array) -> Array:
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
