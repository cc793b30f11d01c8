"""The arithmetic that a kernel declares (`Precision`), and the errors that follow from it (`Arithmetic`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np

from ulpwatch.error_model.budget import (
    Budget,
    Emulation,
    ErrorSize,
    repetition_probability,
    significand_counts,
)
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, FloatFormat, format_of, is_integer
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import AnyCase, Model

# tf32 units may truncate their operands, which costs a whole step; bfloat16 conversions round.
_OPERAND_ERRORS = {None: 0.0, "tf32": 2.0**-10, "bfloat16": 2.0**-8}


class Precision(Model):
    """A case's `precision`: how the kernel computes, beyond what its dtypes say."""

    # The dtype of sums. None means float64 if the data are float64, and otherwise float32.
    accumulate: Annotated[Literal["float64", "float32", "float16", "bfloat16", "int32"], AnyCase] | None = (
        None
    )
    # The format to which a matrix unit narrows the operands of a product.
    inputs: Annotated[Literal["tf32", "bfloat16"], AnyCase] | None = None
    # The dtype in which values between steps may be stored.
    intermediates: Annotated[Literal["float32", "float16", "bfloat16"], AnyCase] | None = None
    flush_to_zero: bool = False
    fast_math: bool = False


@dataclass(frozen=True)
class Arithmetic:
    """What an op's error model may assume of a correct kernel. `Op.noise` receives one."""

    # The format in which the kernel computes.
    accumulator: FloatFormat
    # The 16-bit format in which a kernel with narrow inputs may store an intermediate value. None if all
    # inputs are wider.
    intermediate: FloatFormat | None
    # The relative error with which a matrix unit reads each operand. 0 if it reads them exactly.
    operand_error: float
    # Whether the inputs fit the accumulator and the output has its format. A single operation is then rounded
    # only once.
    rounds_once: bool
    flush_to_zero: bool
    fast_math: bool
    # The declared format in which any value between two steps may be stored.
    stored: FloatFormat | None = None
    # Whether the kernel ran on a CPU, and so may be one of PyTorch's own for that.
    on_cpu: bool = False

    @classmethod
    def derive(cls, precision: Precision, inputs: Sequence[DType], output: DType) -> Self:
        """Combines the declared precision with the dtypes of the inputs and the output."""
        formats = [format_of(dtype) for dtype in inputs if not is_integer(dtype)]
        output_format = None if is_integer(output) else format_of(output)
        widest = max((form.bits for form in formats), default=64)
        double = widest == 64 and (output_format is None or output_format.bits == 64)
        default = DTYPES["float64" if double else "float32"]
        accumulator = FORMATS.get(DTYPES.get(precision.accumulate or "", default), FORMATS[default])
        narrow = [
            FORMATS[DTYPES["bfloat16"]] if form.bits == 8 else form for form in formats if form.bits <= 16
        ]
        fits = len(formats) == len(inputs) and all(form.bits <= accumulator.bits for form in formats)
        return cls(
            accumulator=accumulator,
            intermediate=min(narrow, key=lambda form: form.fraction_bits, default=None),
            operand_error=_OPERAND_ERRORS[precision.inputs],
            rounds_once=fits and output_format == accumulator,
            flush_to_zero=precision.flush_to_zero,
            fast_math=precision.fast_math,
            stored=precision.intermediates and FORMATS[DTYPES[precision.intermediates]],
        )

    @property
    def u(self) -> float:
        """The accumulator's unit roundoff: the largest relative error of one rounding."""
        return self.accumulator.unit_roundoff

    @property
    def underflow(self) -> float:
        """The absolute error that one operation can have near zero."""
        return self.accumulator.smallest_normal if self.flush_to_zero else self.accumulator.smallest_subnormal

    @property
    def function_error(self) -> float:
        """The relative error of exp, a reciprocal square root or a division."""
        return (8 if self.fast_math else 4) * self.u

    def truncation_error(self, length: int) -> float:
        """The error of a dot product of `length` terms on a matrix unit, relative to its partial sums."""
        # Matrix units, which take narrow operands, truncate their accumulator, and such errors do not cancel.
        truncates = self.intermediate is not None or self.operand_error > 0
        return self.u * length / 16 if truncates and self.accumulator.bits > 16 else 0.0

    def constant_error(self, values: Array) -> Array:
        """The error of passing these parameters to a kernel in the accumulator's format."""
        return np.asarray(np.abs(rounding_error(values, self.accumulator)))

    def represents_exactly(self, *tensors: Array) -> Array:
        """A mask of the elements at which the accumulator represents every tensor's value exactly."""
        return np.asarray(sum(self.constant_error(values) for values in tensors) == 0)

    def intermediate_error(self, magnitudes: Array) -> Array:
        """The largest error of rounding values of these magnitudes to the 16-bit intermediate format."""
        if self.intermediate is None:
            return np.zeros_like(magnitudes)
        subnormal = np.minimum(magnitudes, self.intermediate.smallest_subnormal / 2)
        return np.maximum(self.intermediate.unit_roundoff * magnitudes, subnormal)

    def intermediate_budget(self, values: Array) -> Budget:
        """`intermediate_error` as a budget, which also says how much of it fails to average out."""
        if self.intermediate is None:
            return Budget()
        sizes = np.abs(values)
        error = self.intermediate_error(sizes)
        # Subnormal values lie so few steps from zero that their rounding errors need not be symmetric.
        correlated_error = np.where(sizes < self.intermediate.smallest_normal, error, 0.0)
        return Budget(
            repetition_probability(significand_counts(sizes)),
            intermediate=error,
            correlated_error=correlated_error,
        )

    def round_intermediate(self, values: Array) -> Array:
        """The values rounded to the 16-bit intermediate format, if there is one."""
        return values if self.intermediate is None else values + rounding_error(values, self.intermediate)

    def round_uncertain_intermediate(self, values: Array, error: ErrorSize) -> Emulation:
        """As `round_intermediate`, for values that the kernel knows only to within `error`.

        Near a tie such a value may round either way, and the result's slack covers both.
        """
        low, high = self.round_intermediate(values - error), self.round_intermediate(values + error)
        return Emulation((low + high) / 2, (high - low) / 2)


def rounding_error(values: Array, form: FloatFormat) -> Array:
    """The signed error of rounding each value to nearest, ignoring overflow."""
    step = spacing(values, form)
    return np.asarray(np.rint(values / step) * step - values)
