"""The arithmetic that a kernel declares, and the sizes of error that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np

from ulpwatch.error_model.budget import Budget, Emulation, Size, repetition, significand_counts
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, FloatFormat, format_of, is_integer
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import AnyCase, Model

# tf32 units may truncate their operands, which costs a whole step; bfloat16 conversions round.
_OPERAND_ERRORS = {None: 0.0, "tf32": 2.0**-10, "bfloat16": 2.0**-8}


class Precision(Model):
    accumulate: Annotated[Literal["float64", "float32", "float16", "bfloat16", "int32"], AnyCase] | None = (
        None
    )
    inputs: Annotated[Literal["tf32", "bfloat16"], AnyCase] | None = None
    flush_to_zero: bool = False
    fast_math: bool = False


@dataclass(frozen=True)
class Arithmetic:
    """What an op's error model may assume of a correct kernel."""

    accumulator: FloatFormat
    # The 16-bit format in which a kernel on narrow inputs may keep an intermediate value.
    intermediate: FloatFormat | None
    # The relative error of each operand of a matrix product.
    operand_error: float
    # Whether the inputs fit the accumulator and the output is the accumulator, so one operation rounds once.
    rounds_once: bool
    flush_to_zero: bool
    fast_math: bool

    @classmethod
    def derive(cls, precision: Precision, inputs: Sequence[DType], output: DType) -> Self:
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
        )

    @property
    def u(self) -> float:
        """The accumulator's unit roundoff."""
        return self.accumulator.unit_roundoff

    @property
    def underflow(self) -> float:
        """What one operation can lose near zero."""
        return self.accumulator.smallest_normal if self.flush_to_zero else self.accumulator.smallest_subnormal

    @property
    def function_error(self) -> float:
        """The relative error of exp, a reciprocal square root or a division."""
        return (8 if self.fast_math else 4) * self.u

    def truncation_error(self, length: int) -> float:
        """What a dot product loses on a matrix unit, relative to its partial sums."""
        # Matrix units, which take narrow operands, truncate their accumulator, and such errors do not cancel.
        truncates = self.intermediate is not None or self.operand_error > 0
        return self.u * length / 16 if truncates and self.accumulator.bits > 16 else 0.0

    def constant_error(self, values: Array) -> Array:
        """What these parameters lose when a kernel receives them in the accumulator's format."""
        return np.asarray(np.abs(rounding_error(values, self.accumulator)))

    def holds(self, *tensors: Array) -> Array:
        """Where the accumulator holds all of these values exactly."""
        return np.asarray(sum(self.constant_error(values) for values in tensors) == 0)

    def intermediate_error(self, magnitudes: Array) -> Array:
        """What rounding these values to the 16-bit intermediate format can cost."""
        if self.intermediate is None:
            return np.zeros_like(magnitudes)
        subnormal = np.minimum(magnitudes, self.intermediate.smallest_subnormal / 2)
        return np.maximum(self.intermediate.unit_roundoff * magnitudes, subnormal)

    def narrowed(self, values: Array) -> Budget:
        """As `intermediate_error`, with what keeps those errors from averaging out."""
        if self.intermediate is None:
            return Budget()
        sizes = np.abs(values)
        error = self.intermediate_error(sizes)
        # Subnormal values lie too few steps from zero for their roundings to be even-handed.
        alike = np.where(sizes < self.intermediate.smallest_normal, error, 0.0)
        return Budget(repetition(significand_counts(sizes)), intermediate=error, alike=alike)

    def stored(self, values: Array) -> Array:
        """These values after rounding to the 16-bit intermediate format."""
        return values if self.intermediate is None else values + rounding_error(values, self.intermediate)

    def stored_within(self, values: Array, error: Size) -> Emulation:
        """As `stored`, for values that the kernel knows only to this error: near a tie, either way."""
        low, high = self.stored(values - error), self.stored(values + error)
        return Emulation((low + high) / 2, (high - low) / 2)


def rounding_error(values: Array, form: FloatFormat) -> Array:
    step = spacing(values, form)
    return np.asarray(np.rint(values / step) * step - values)
