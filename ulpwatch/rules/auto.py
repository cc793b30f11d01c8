"""The derived tolerance. docs/tolerance.md explains it; each op supplies its own noise."""

from typing import Self

import numpy as np

from ulpwatch.comparison.block import Block, ComplexBlock, IntegerBlock
from ulpwatch.errors import InputError
from ulpwatch.rules.base import CompiledForm, ElementRule, Solved, Subject
from ulpwatch.tensors.dtypes import Array, format_of
from ulpwatch.tensors.rounding import spacing


class Auto(ElementRule):
    """Actual is the rounded reference, or within half a step of the output plus twice the op's noise.

    The inequality is strict, since the value below a power of two is only half a step away.
    NaN and infinity must stand exactly where the rounded reference has them.
    """

    name = "auto"

    def resolve(self, subject: Subject) -> Self:
        if subject.problem is None and not subject.calibrated:
            raise InputError(
                "auto derives its tolerance from an op and its inputs; give those, or another rule"
            )
        return self

    def bind(self, solved: Solved) -> tuple[Self, dict[str, Array]]:
        return self, {"noise": solved.problem.noise(solved.inputs, solved.reference, solved.dtype)}

    def judge(self, block: Block) -> tuple[Array, Array]:
        error, half_step = _error_and_half_step(block)
        allowance = half_step + 2 * block.aids["noise"]
        measurable = np.isfinite(block.wide_actual) & np.isfinite(block.wide_rounded)
        return np.where(measurable, error / allowance, np.inf), block.same | (
            measurable & (error < allowance)
        )

    def compiled_form(self) -> CompiledForm:
        return ("auto",)


def _error_and_half_step(block: Block) -> tuple[Array, Array | float]:
    if isinstance(block, IntegerBlock):
        return block.error, 0.5
    if isinstance(block, ComplexBlock):
        real, imaginary = (_error_and_half_step(part)[1] for part in block.parts)
        return block.error, np.hypot(real, imaginary)
    output, reference = format_of(block.actual.dtype), block.wide_expected
    if output.saturates:
        reference = np.clip(reference, -output.largest, output.largest)
    return np.abs(block.wide_actual - reference), spacing(reference, output) / 2
