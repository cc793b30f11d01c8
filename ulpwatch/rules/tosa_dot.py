"""TOSA's two rules for dot products. Each tests every scaled error, then their sum, then their squares."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from ulpwatch.errors import InputError
from ulpwatch.ops.base import BoundOp
from ulpwatch.report.model import Caveat, Verdict
from ulpwatch.report.stats import Stats
from ulpwatch.rules.base import CheckContext, EvaluatedOp, Evidence, Outcome
from ulpwatch.rules.tosa import (
    FLOATS,
    TosaRule,
    error_limits,
    floored_bound,
    plain_bound,
    require_accumulator,
    require_dot_product,
    require_dtype,
    require_float_inputs,
    scaled_length,
)
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, format_of
from ulpwatch.validation import NonNegative

Length = Annotated[int, Field(ge=0, le=2**53)]

# What the standard asks of a test, since the sums of fewer errors scatter too widely.
ENOUGH_OUTPUTS = 1000


class DotRule(TosaRule):
    judges_whole: ClassVar[bool] = True
    takes_bound: ClassVar[bool] = True
    dtypes: ClassVar[tuple[str, ...]]
    # The parameters that an op would give, and that a check without one must state.
    required: ClassVar[tuple[str, ...]]

    s: Annotated[int, Field(ge=-1, le=5)] | None = None

    @abstractmethod
    def scaled_errors(self, block: Block) -> tuple[Array, Array]:
        """Each signed error in roundoffs of its bound, and whether it is valid."""

    @abstractmethod
    def sum_limits(self, count: int) -> tuple[float | None, float]:
        """The limits of the bias test, if this data set has one, and of the variance test."""

    def exempt(self, block: Block) -> Array:
        """Where any finite value would be accepted."""
        return np.isinf(self.bound(block)) & np.isfinite(block.wide_expected)

    def resolve(self, context: CheckContext) -> Self:
        require_dtype(self.name, context.dtype, self.dtypes)
        if context.bound_op:
            require_dot_product(self.name, context.bound_op)
        else:
            self.require_bound(context)
            self.require_limits()
        if context.data_set is None:
            return self.with_defaults(s=-1)
        if self.s not in (None, context.data_set):
            raise InputError(f"the inputs are data set {context.data_set}, not {self.s}; leave `s` out", "s")
        return self.with_defaults(s=context.data_set)

    def require_limits(self) -> None:
        if missing := [f"`{name}`" for name in self.required if getattr(self, name) is None]:
            raise InputError(f"without an op, {self.name} needs {' and '.join(missing)}")

    def judge(self, block: Block) -> tuple[Array, Array]:
        errors, valid = self.scaled_errors(block)
        return np.abs(errors), valid

    def summarise(self, block: Block) -> tuple[float, float, int]:
        errors, valid = self.scaled_errors(block)
        errors = errors[valid]
        return float(errors.sum()), float((errors * errors).sum()), int(np.count_nonzero(self.exempt(block)))

    def sum_tests(self, total: float, squares: float, count: int) -> list[Outcome]:
        bias_limit, variance_limit = self.sum_limits(count)
        unbiased = None if bias_limit is None else abs(total) <= bias_limit
        low_variance = None if unbiased is False else squares <= variance_limit
        return [
            Outcome("bias", abs(total), bias_limit, unbiased),
            Outcome("variance", squares, variance_limit, low_variance),
        ]

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        total, squares, exempt = np.array(evidence.summaries).reshape(-1, 3).sum(axis=0).tolist()
        sum_tests = self.sum_tests(total, squares, evidence.stats.count)
        if failures:
            # Sums that leave out the worst errors would mislead.
            total = squares = None
            sum_tests = [outcome._replace(value=None, passed=None) for outcome in sum_tests]
        outcomes = [Outcome("element", worst, self.limit, not failures), *sum_tests]
        return self.verdict_of_tests(
            outcomes, failures, err_sum=total, err_sum_sq=squares, exempt=int(exempt)
        )

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        # Zeros are a relative error of 1, and the scaled errors are proportional to it.
        errors, count = self.scaled_errors(evidence.compared.zeroed_sample)[0], evidence.stats.count
        errors = np.where(np.isfinite(errors), errors, 0.0)
        if not errors.any():
            return math.inf
        bias_limit, variance_limit = self.sum_limits(count)
        smallest = np.sqrt(variance_limit / (count * np.square(errors).mean()))
        # Only what stands out from the sample's own scatter says anything of the whole sum.
        mean = abs(errors.mean()) - (3 * errors.std() / math.sqrt(errors.size) if errors.size < count else 0)
        if bias_limit is not None and mean > 0:
            smallest = min(smallest, bias_limit / (count * mean))
        return max(float(smallest), evidence.compared.resolution)

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        caveats = super().caveats(dtype, verdict, stats)
        if verdict.reason in ("bias", "variance") and stats.count < ENOUGH_OUTPUTS:
            message = (
                f"The {verdict.reason} test of {self.name} is statistical, and a correct kernel can fail it "
                f"on {stats.count:,} outputs. TOSA asks for at least {ENOUGH_OUTPUTS:,}."
            )
            caveats.append(Caveat("few_outputs", message))
        return caveats


class TosaDot2023(DotRule):
    """It makes no allowance for underflow or a wider accumulator, and NaN never passes."""

    name = "tosa_dot_2023"
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float16")
    required: ClassVar[tuple[str, ...]] = ("ks",)

    ks: Length | None = None

    def resolve(self, context: CheckContext) -> Self:
        rule = super().resolve(context)
        return rule.with_defaults(ks=context.bound_op.dot_length) if context.bound_op else rule

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        return self, {self.bound_name: plain_bound(evaluated.bound_op, evaluated.inputs)}

    @property
    def limit(self) -> float:
        return self.ks or 0

    def scaled_errors(self, block: Block) -> tuple[Array, Array]:
        bound = self.bound(block)
        scaled = block.difference / format_of(block.actual.dtype).unit_roundoff / bound
        errors = np.where(bound == 0, _errors_at_zero_bound(block), scaled)
        return errors, np.abs(errors) <= self.limit

    def sum_limits(self, count: int) -> tuple[float | None, float]:
        return None if self.s in (1, 2) else 2 * math.sqrt(self.limit * count), (0.4 * self.limit) * count


class TosaDotV1(DotRule):
    name = "tosa_dot_v1"
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    required: ClassVar[tuple[str, ...]] = ("abs_bound", "variance_bound")

    ksb: Length | None = None
    abs_bound: NonNegative | None = None
    variance_bound: NonNegative | None = None
    local_bound: bool = False

    @property
    def bound_name(self) -> str:
        return f"{self.name}_local" if self.local_bound else self.name

    def resolve(self, context: CheckContext) -> Self:
        rule = super().resolve(context)
        if context.bound_op:
            require_float_inputs(self.name, context.bound_op)
            require_accumulator(_accumulator(context.bound_op), context.dtype)
        return rule

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        bound_op, accumulator = evaluated.bound_op, _accumulator(evaluated.bound_op)
        biased = bool(np.any(evaluated.inputs.get("bias", 0)))
        length = scaled_length(bound_op.dot_length or 0, accumulator, evaluated.dtype, biased)
        ksb = length if self.ksb is None else self.ksb
        operands = [tensor.dtype for name, tensor in bound_op.types.items() if name != "bias"]
        rule = self.with_defaults(ksb=ksb, **error_limits(ksb, operands, accumulator))
        return rule, {self.bound_name: floored_bound(bound_op, evaluated.inputs, self.local_bound)}

    @property
    def limit(self) -> float:
        return self.abs_bound or 0

    def exempt(self, block: Block) -> Array:
        form, bound = format_of(block.actual.dtype), self.bound(block)
        # Half a step above the largest value, from where a number rounds to infinity.
        overflow = form.largest + math.ldexp(form.unit_roundoff, math.frexp(form.largest)[1] - 1)
        reach = bound * (1 + self.limit * form.unit_roundoff)
        unbounded = np.isnan(bound) | (reach >= (overflow if form.has_infinity else math.inf))
        return np.asarray(unbounded & ~np.isnan(block.wide_expected))

    def scaled_errors(self, block: Block) -> tuple[Array, Array]:
        form, bound = format_of(block.actual.dtype), self.bound(block)
        errors = np.select(
            [np.isnan(block.wide_expected), self.exempt(block), bound == 0],
            [np.where(np.isnan(block.wide_actual), 0.0, np.inf), 0.0, _errors_at_zero_bound(block)],
            block.difference / np.maximum(bound * form.unit_roundoff, form.smallest_normal),
        )
        return errors, np.abs(errors) <= self.limit

    def sum_limits(self, count: int) -> tuple[float | None, float]:
        variance = self.variance_bound or 0
        return math.sqrt((10 * variance) * count) if self.s in (3, 4, 5) else None, variance * count


def _accumulator(bound_op: BoundOp) -> DType:
    return DTYPES[bound_op.precision.accumulate or "float32"]


def _errors_at_zero_bound(block: Block) -> Array:
    return np.where((block.wide_actual == 0) & (block.wide_expected == 0), 0.0, np.inf)
