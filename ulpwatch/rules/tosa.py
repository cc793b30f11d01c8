"""The dot-product checks of Arm's TOSA."""

import math
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from ulpwatch.comparison.block import Block
from ulpwatch.comparison.report import Verdict
from ulpwatch.errors import InputError
from ulpwatch.rules.base import ElementRule, Evidence, Mode, Rule, Solved, Subject
from ulpwatch.tensors.dtypes import Array, format_of, widen


class TosaDot2023(ElementRule):
    """Tests each scaled error, then their sum, then the sum of their squares. NaN never passes."""

    name = "tosa_dot_2023"
    judges_whole: ClassVar[bool] = True

    ks: Annotated[int, Field(ge=0, le=2**53)] | None = None
    s: Annotated[int, Field(ge=-1, le=5)] = -1
    mode: Mode = "strict"

    def resolve(self, subject: Subject) -> Self:
        if subject.dtype not in (np.float32, np.float16):
            raise InputError(f"{self.name} is defined for float32 and float16, not {subject.dtype.name}")
        if subject.problem:
            length = subject.problem.dot_length
            if length is None:
                raise InputError(f"{self.name} judges dot products, and {subject.problem.op.name} is not one")
            return self if self.ks is not None else self.model_copy(update={"ks": length})
        if self.ks is None or not subject.has_bound:
            raise InputError(f"without an op, {self.name} needs `ks` and a `bound` tensor")
        return self

    def bind(self, solved: Solved) -> tuple[Self, dict[str, Array]]:
        magnitudes = {name: np.abs(values) for name, values in solved.inputs.items()}
        return self, {"bound": solved.problem.op.reference(magnitudes)}

    @property
    def limit(self) -> float:
        return self.ks or 0

    def judge(self, block: Block) -> tuple[Array, Array]:
        errors, valid = self.scaled_errors(block)
        return np.abs(errors), valid

    def scaled_errors(self, block: Block) -> tuple[Array, Array]:
        """Each error in roundoffs of its bound, and whether it is valid."""
        bound = widen(block.aids["bound"])
        both_zero = (block.wide_actual == 0) & (block.wide_expected == 0)
        scaled = block.difference / format_of(block.actual.dtype).unit_roundoff / bound
        errors = np.where(bound == 0, np.where(both_zero, 0.0, np.inf), scaled)
        return errors, np.abs(errors) <= self.limit

    def summarise(self, block: Block) -> tuple[float, float]:
        errors, valid = self.scaled_errors(block)
        errors = errors[valid]
        return float(errors.sum()), float((errors * errors).sum())

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        if failures:
            return self.verdict("element", worst, self.limit, failures, err_sum=None, err_sum_sq=None)
        total, squares = np.array(evidence.summaries).reshape(-1, 2).sum(axis=0).tolist()
        sums = {"err_sum": total, "err_sum_sq": squares}
        bias_limit = 2 * math.sqrt(self.limit * evidence.stats.count)
        if self.s not in (1, 2) and not abs(total) <= bias_limit:
            return self.verdict("bias", abs(total), bias_limit, 0, **sums)
        variance_limit = (0.4 * self.limit) * evidence.stats.count
        if not squares <= variance_limit:
            return self.verdict("variance", squares, variance_limit, 0, **sums)
        return self.verdict(None, worst, self.limit, 0, **sums)


RULES: list[type[Rule]] = [TosaDot2023]
