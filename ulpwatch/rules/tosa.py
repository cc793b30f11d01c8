"""TOSA's rules that judge each element on its own, and the bounds and limits that `tosa_dot` shares."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from ulpwatch.errors import InputError
from ulpwatch.ops.base import BoundOp
from ulpwatch.report.model import Caveat, Verdict
from ulpwatch.report.stats import Stats
from ulpwatch.rules.base import CheckContext, ElementRule, EvaluatedOp, Evidence, Mode, smallest_error_beyond
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.dtypes import Array, DType, FloatFormat, Tensors, format_of, widen
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import NonNegative

DOT_OPS = ("matmul", "conv2d", "sum")
FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")

_ULPS = {"add": 0.5, "mul": 0.5, "reciprocal": 1.0, "rsqrt": 2.0, "erf": 5.0}
# Each function's bound tensor, from the magnitude of its input.
_FUNCTION_BOUNDS: dict[str, Callable[[Array], Array]] = {
    "exp": lambda size: 2 * size,
    "tanh": lambda size: 8 * size,
    "sigmoid": lambda size: 2 * size,
    "log": np.zeros_like,
    "sin": lambda size: size,
    "cos": lambda size: 1 + size,
}


class TosaRule(ElementRule):
    mode: Mode = "strict"

    @property
    def bound_name(self) -> str:
        """The name of the auxiliary tensor that this check derives. Checks that share it derive the same."""
        return self.name

    def bound(self, block: Block) -> Array:
        return widen(block.aux_tensors[self.bound_name if self.bound_name in block.aux_tensors else "bound"])

    def require_bound(self, context: CheckContext) -> None:
        if not context.has_bound:
            raise InputError(f"without an op, {self.name} needs a `bound` tensor")

    def with_defaults(self, **derived: Any) -> Self:
        """With these values for the parameters that the check does not state."""
        stated = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return self.model_copy(update={name: value for name, value in derived.items() if name not in stated})

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        if not (exempt := verdict.details.get("exempt")):
            return []
        message = (
            f"{self.name} accepts any value at {exempt:,} of {stats.count:,} elements, "
            "where its bound is NaN or overflows."
        )
        return [Caveat("exempt", message)]


class IntervalRule(TosaRule):
    """Accepts what lies within an allowance of the reference, or has overflowed or been flushed there."""

    @abstractmethod
    def allowance(self, block: Block, form: FloatFormat) -> Array: ...

    def judge(self, block: Block) -> tuple[Array, Array]:
        form = format_of(block.actual.dtype)
        allowance = self.allowance(block, form)
        inside = np.isinf(allowance) | _in_interval(block, allowance, form)
        accepted = np.where(np.isnan(block.wide_expected), np.isnan(block.wide_actual), inside)
        return block.error / allowance, accepted

    def first_rejected(self, sample: Block) -> float:
        return smallest_error_beyond(sample, self.allowance(sample, format_of(sample.actual.dtype)))

    def summarise(self, block: Block) -> int:
        allowance = self.allowance(block, format_of(block.actual.dtype))
        return int(np.count_nonzero(np.isinf(allowance) & ~np.isnan(block.wide_expected)))

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        reason = "element" if failures else None
        return self.verdict(reason, worst, self.limit, failures, exempt=sum(evidence.summaries))


class TosaUlp(IntervalRule):
    """Unlike `ulp`, it measures from the unrounded reference, so half a ULP means correctly rounded."""

    name = "tosa_ulp"

    ulp: NonNegative | None = None

    def resolve(self, context: CheckContext) -> Self:
        require_dtype(self.name, context.dtype)
        if self.ulp is not None:
            return self
        if not context.bound_op or context.bound_op.op.name not in _ULPS:
            raise InputError(f"{self.name} needs `ulp`, which it derives only for the ops {', '.join(_ULPS)}")
        ulps = _ULPS[context.bound_op.op.name]
        return self.with_defaults(ulp=max(ulps, 1.0) if context.dtype.name == "bfloat16" else ulps)

    @property
    def limit(self) -> float:
        return self.ulp or 0

    def allowance(self, block: Block, form: FloatFormat) -> Array:
        reference = block.wide_expected
        return np.where(np.isfinite(reference) & (reference != 0), self.limit * spacing(reference, form), 0.0)

    def judge(self, block: Block) -> tuple[Array, Array]:
        _, accepted = super().judge(block)
        return block.error / spacing(block.wide_expected, format_of(block.actual.dtype)), accepted


class TosaAbsError(IntervalRule):
    name = "tosa_abs_error"
    takes_bound: ClassVar[bool] = True

    base_bound: NonNegative = 0.0
    lower_bound: NonNegative = 0.0
    normal_divisor: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    bound_as_magnitude: bool = False
    max_compare: NonNegative = 0.0

    def resolve(self, context: CheckContext) -> Self:
        require_dtype(self.name, context.dtype)
        if not context.bound_op:
            self.require_bound(context)
            return self
        op = context.bound_op.op.name
        if op not in _FUNCTION_BOUNDS:
            raise InputError(f"{self.name} derives a bound for {', '.join(_FUNCTION_BOUNDS)}, and not {op}")
        return self.with_defaults(**_function_parameters(op, context.dtype))

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        return self, {
            self.bound_name: _FUNCTION_BOUNDS[evaluated.bound_op.op.name](np.abs(evaluated.inputs["x"]))
        }

    def allowance(self, block: Block, form: FloatFormat) -> Array:
        bound = self.bound(block)
        magnitude = bound if self.bound_as_magnitude else block.wide_expected
        factor = self.base_bound + (np.zeros_like(bound) if self.bound_as_magnitude else bound)
        size = np.maximum(np.abs(magnitude), form.smallest_normal)
        if self.lower_bound > 0:
            size = np.maximum(size, self.lower_bound / factor)
        allowance = 2.0 ** (-form.fraction_bits / self.normal_divisor) * size * factor
        allowance = np.where(~np.isfinite(factor) & (magnitude == 0), 0.0, allowance)
        return np.asarray(np.fmax(allowance, self.max_compare))


class TosaReduceProduct(IntervalRule):
    name = "tosa_reduce_product"

    n: Annotated[int, Field(ge=0, le=2**53)] | None = None

    def resolve(self, context: CheckContext) -> Self:
        require_dtype(self.name, context.dtype)
        bound_op = context.bound_op
        if bound_op and bound_op.op.name == "prod":
            return self.with_defaults(
                n=bound_op.types["x"].shape[bound_op.op.scalars(bound_op.types)["axis"]]
            )
        if self.n is None:
            raise InputError(f"{self.name} needs `n`, the number of factors, unless the op is prod")
        return self

    def allowance(self, block: Block, form: FloatFormat) -> Array:
        growth = np.power(1 + form.unit_roundoff, self.n or 0) - 1
        return np.asarray(np.maximum(np.abs(block.wide_expected), form.smallest_normal) * growth)


class TosaFpSpecial(TosaRule):
    """For dot products of special values. It compares the kind of each result, and never its size."""

    name = "tosa_fp_special"
    takes_bound: ClassVar[bool] = True

    local_bound: bool = False

    @property
    def bound_name(self) -> str:
        return f"{self.name}_local" if self.local_bound else self.name

    def resolve(self, context: CheckContext) -> Self:
        require_dtype(self.name, context.dtype)
        if context.bound_op:
            require_dot_product(self.name, context.bound_op)
            require_float_inputs(self.name, context.bound_op)
        else:
            self.require_bound(context)
        return self

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        return self, {self.bound_name: floored_bound(evaluated.bound_op, evaluated.inputs, self.local_bound)}

    @property
    def limit(self) -> float:
        return 0

    def judge(self, block: Block) -> tuple[Array, Array]:
        actual, expected = block.wide_actual, block.wide_expected
        same_kind = (np.isfinite(actual) == np.isfinite(expected)) & (
            np.signbit(actual) == np.signbit(expected)
        )
        accepted = np.where(
            np.isnan(actual),
            np.isnan(expected) | np.isnan(self.bound(block)),
            (same_kind & ~np.isnan(expected)) | ((actual == 0) & (expected == 0)),
        )
        return np.where(accepted, 0.0, 1.0), accepted


def require_dtype(rule: str, dtype: DType, names: Sequence[str] = FLOATS) -> None:
    if dtype.name not in names:
        raise InputError(f"{rule} is defined for {', '.join(names[:-1])} and {names[-1]}, not {dtype.name}")


def require_dot_product(rule: str, bound_op: BoundOp) -> None:
    if bound_op.op.name not in DOT_OPS:
        raise InputError(
            f"{rule} judges dot products ({', '.join(DOT_OPS)}), and {bound_op.op.name} is not one of them"
        )


def require_float_inputs(rule: str, bound_op: BoundOp) -> None:
    for name, tensor in bound_op.types.items():
        if tensor.dtype.name not in FLOATS:
            raise InputError(f"{rule} takes inputs of {', '.join(FLOATS)}, but {name} is {tensor.dtype.name}")


def plain_bound(bound_op: BoundOp, wide: Tensors) -> Array:
    """The bound of the 2023 rule: the op on its inputs' magnitudes."""
    return bound_op.op.reference({name: np.abs(values) for name, values in wide.items()})


def floored_bound(bound_op: BoundOp, wide: Tensors, local: bool) -> Array:
    """The bound of the 1.x rules, in which no magnitude is below its dtype's smallest normal number."""
    magnitudes = {
        name: np.maximum(np.abs(values), format_of(bound_op.types[name].dtype).smallest_normal)
        for name, values in wide.items()
    }
    if bound_op.op.name == "conv2d" and not local:
        # fmax, because one NaN in the input must not exempt every output.
        largest = np.fmax.reduce(magnitudes["x"], axis=None, initial=0.0)
        magnitudes["x"] = np.full_like(magnitudes["x"], largest)
    return bound_op.op.reference(magnitudes)


def require_accumulator(accumulator: DType, output: DType) -> None:
    if accumulator.kind in "iubc" or format_of(accumulator).fraction_bits < format_of(output).fraction_bits:
        raise InputError(
            f"TOSA needs a float accumulator at least as precise as the output, {output.name}, "
            f"but `accumulate` is {accumulator.name}"
        )


def scaled_length(length: int, accumulator: DType, output: DType, nonzero_bias: bool) -> int:
    """TOSA's `ksb`. A wider accumulator rounds less, which counts as a shorter sum."""
    spare_bits = format_of(accumulator).fraction_bits - format_of(output).fraction_bits
    return math.ceil(length / 2 ** (spare_bits / 2)) + nonzero_bias


def error_limits(ksb: int, operands: Sequence[DType], accumulator: DType) -> dict[str, float]:
    if accumulator == np.float32 and all(dtype.itemsize == 1 for dtype in operands):
        run = min(ksb, 64)
        return {"abs_bound": 2.0 * max(ksb, 2**10 * run), "variance_bound": 1.6 * max(ksb, 2**20 * run)}
    factor = 6.0 if all(dtype == np.float32 for dtype in operands) else 2.0
    return {"abs_bound": factor * ksb, "variance_bound": 1.6 * ksb}


def _in_interval(block: Block, allowance: Array, form: FloatFormat) -> Array:
    actual = np.where(block.wide_expected < 0, -block.wide_actual, block.wide_actual)
    size = np.abs(block.wide_expected)
    low, high = (
        np.where(np.abs(end) > form.largest, np.copysign(np.inf, end), end)
        for end in (size - allowance, size + allowance)
    )
    flushed = (actual == 0) & (low < form.smallest_normal) & (form.bits > 8)
    # A format with no infinity overflows to NaN.
    overflowed = np.isnan(actual) & (high == np.inf) & (not form.has_infinity)
    return np.asarray(flushed | overflowed | ((low <= actual) & (actual <= high)))


def _function_parameters(op: str, dtype: DType) -> dict[str, Any]:
    exp_base = 3.0 if dtype == np.float32 else 1.0
    periodic = {"bound_as_magnitude": True, "normal_divisor": 2.0}
    parameters: dict[str, dict[str, Any]] = {
        "exp": {"base_bound": exp_base},
        "tanh": {"base_bound": 4 * exp_base, "lower_bound": 0.5},
        "sigmoid": {"base_bound": 2.0},
        "log": {"base_bound": 5.0, "lower_bound": 0.5},
        "sin": {**periodic, "base_bound": 2.0, "max_compare": math.pi * format_of(dtype).smallest_normal},
        "cos": {**periodic, "base_bound": 1.0},
    }
    return parameters[op]
