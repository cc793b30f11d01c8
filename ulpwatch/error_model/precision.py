"""The arithmetic that a kernel declares (`Precision`), and the errors that follow from it (`Arithmetic`)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from ulpwatch.error_model.budget import (
    Budget,
    Emulation,
    ErrorSize,
    significand_counts,
)
from ulpwatch.error_model.hardware import MATRIX_UNITS, Hardware, OperandKind
from ulpwatch.error_model.matrix_units import MatrixUnit
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, FloatFormat, format_of, is_integer
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import AnyCase, Model

_FLOAT32, _FLOAT16, _BFLOAT16 = (FORMATS[DTYPES[name]] for name in ("float32", "float16", "bfloat16"))
# What a matrix unit sees of its operands under each declaration of `inputs`.
OPERAND_FORMATS = {
    "3xtf32": replace(_FLOAT32, fraction_bits=21),
    "tf32": replace(_FLOAT32, fraction_bits=10),
    "float16": _FLOAT16,
    "bfloat16": _BFLOAT16,
}

Narrow = Literal["float32", "float16", "bfloat16"]


class Precision(Model):
    """A case's `precision`: how the kernel computes, beyond what its dtypes say."""

    # None means that the output is in host memory, and that nothing says where it was computed.
    hardware: Annotated[Hardware, AnyCase] | None = None
    # The dtype of sums. None means float64 if the data are float64, and otherwise float32.
    accumulate: Annotated[Literal["float64", Narrow, "int32"], AnyCase] | None = None
    # A matrix unit's sum moves to ordinary float32 after this many terms.
    promote_every: Annotated[int, Field(gt=0)] | None = None
    # The dtype in which the parts of a split sum are stored.
    partials: Annotated[Narrow, AnyCase] | None = None
    # The format to which a matrix unit narrows the operands of a product.
    inputs: Annotated[Literal["3xtf32", "tf32", "float16", "bfloat16"], AnyCase] | None = None
    # The dtype in which values between steps may be stored. Only a product's operands are ever in float8.
    intermediates: Annotated[Literal[Narrow, "float8_e4m3fn", "float8_e5m2"], AnyCase] | None = None
    algorithm: Annotated[Literal["winograd"], AnyCase] | None = None
    flush_to_zero: bool = False
    fast_math: bool = False

    def on(self, hardware: Hardware | None) -> Self:
        """This precision, with the hardware filled in unless it was declared."""
        return self if self.hardware or not hardware else self.model_copy(update={"hardware": hardware})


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
    output: FloatFormat | None = None
    hardware: Hardware | None = None
    # The unit that would multiply these operands, if the hardware is known and has one.
    unit: MatrixUnit | None = None
    # The formats in which a product gets its operands. Integers have none.
    operands: tuple[FloatFormat, ...] = ()
    # The declared `inputs`.
    narrowing: str | None = None
    promote_every: int | None = None
    partials: FloatFormat | None = None
    winograd: bool = False
    # The share of a product's elements that is at hand. Limits are set for all of them.
    product_share: float = 1.0

    @classmethod
    def derive(
        cls,
        precision: Precision,
        inputs: Sequence[DType],
        output: DType,
        operands: Sequence[DType] | None = None,
    ) -> Self:
        """Combines the declared precision with the dtypes of the inputs and the output.

        `operands` are those of the inputs that a matrix product would multiply, if not all.
        """
        formats = _formats(inputs)
        output_format = None if is_integer(output) else format_of(output)
        widest = max((form.bits for form in formats), default=64)
        double = widest == 64 and (output_format is None or output_format.bits == 64)
        default = DTYPES["float64" if double else "float32"]
        accumulator = FORMATS.get(DTYPES.get(precision.accumulate or "", default), FORMATS[default])
        narrow = [_BFLOAT16 if form.bits <= 8 else form for form in formats if form.bits <= 16]
        fits = len(formats) == len(inputs) and all(form.bits <= accumulator.bits for form in formats)
        derived = cls(
            accumulator=accumulator,
            intermediate=min(narrow, key=lambda form: form.fraction_bits, default=None),
            operand_error=0.0,
            rounds_once=fits and output_format == accumulator,
            flush_to_zero=precision.flush_to_zero,
            fast_math=precision.fast_math,
            stored=precision.intermediates and FORMATS[DTYPES[precision.intermediates]],
            output=output_format,
            hardware=precision.hardware,
            narrowing=precision.inputs,
            promote_every=precision.promote_every,
            partials=precision.partials and FORMATS[DTYPES[precision.partials]],
            winograd=precision.algorithm == "winograd",
        )
        multiplied = inputs if operands is None else operands
        return derived.multiplying([None if is_integer(x) else format_of(x) for x in multiplied])

    def multiplying(self, forms: Sequence[FloatFormat | None]) -> Self:
        """The arithmetic of a product whose operands have these formats. None stands for an integer."""
        declared, error = self.narrowing, 0.0
        narrowed = tuple(_narrowed(form, declared) for form in forms if form)
        if declared and narrowed != tuple(forms):
            # tf32 units may truncate their operands, which costs a whole step. Conversions round.
            error = OPERAND_FORMATS[declared].unit_roundoff * (2 if "tf32" in declared else 1)
        unit = _unit_for(self.hardware, narrowed) if self.accumulator.bits <= 32 else None
        return replace(self, operands=narrowed, operand_error=error, unit=unit)

    @property
    def on_cpu(self) -> bool:
        """Whether the kernel may have run on a CPU, and so be one of PyTorch's own for that."""
        return self.hardware in (None, "cpu")

    @property
    def on_gpu(self) -> bool:
        return self.hardware in MATRIX_UNITS

    @property
    def truncating_unit(self) -> MatrixUnit | None:
        """The matrix unit, if it can lose more than ordinary additions in the accumulator do."""
        return self.unit if self.unit and self.unit.truncates and self.accumulator.bits == 32 else None

    @property
    def passes(self) -> int:
        """How many products a matrix unit computes for each term."""
        return 3 if OPERAND_FORMATS["3xtf32"] in self.operands else 1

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

    def truncation_error(self, length: int, one_sided: ErrorSize = 1.0) -> ErrorSize:
        """The error of a dot product of `length` terms on a matrix unit, relative to its partial sums.

        `one_sided` is the share of the terms that none of the other sign offsets. `truncation.unit_noise`
        is sharper, where the operands are at hand.
        """
        if unit := self.truncating_unit:
            span = max(min(length, self.promote_every or length), 1)
            of_terms = 2.0**-unit.kept_bits * np.minimum(one_sided + 4 / math.sqrt(span), 1)
            of_sums = (2.0**-unit.result_bits - 2.0**-unit.kept_bits / 2) / unit.terms
            return asarray(span * self.passes * (of_terms + of_sums) / 4)
        # Nothing is known of the unit, but those that take narrow operands truncate their accumulator.
        is_narrow = self.intermediate is not None or self.operand_error > 0
        is_unknown = self.hardware in (None, "other")
        return (
            self.u * length * self.passes / 16
            if is_unknown and is_narrow and self.accumulator.bits > 16
            else 0.0
        )

    def partials_error(self, partial_size: Array, norm: Array) -> Budget:
        """The error of storing the parts of a split sum, whose terms have this root sum of squares.

        It also covers up to about eight parts that are added one by one to a stored total.
        """
        if self.partials is None or self.partials.fraction_bits >= self.accumulator.fraction_bits:
            return Budget()
        error = self.partials.unit_roundoff * partial_size
        # Parts that differ by less than a step between elements all round the same way.
        return Budget(partials=1.5 * error, correlated_error=np.where(norm < 4 * error, error, 0.0))

    def constant_error(self, values: Array) -> Array:
        """The error of passing these parameters to a kernel in the accumulator's format."""
        return asarray(np.abs(rounding_error(values, self.accumulator)))

    def represents_exactly(self, *tensors: Array) -> Array:
        """A mask of the elements at which the accumulator represents every tensor's value exactly."""
        return asarray(sum(self.constant_error(values) for values in tensors) == 0)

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
            significand_counts(sizes),
            intermediate=error,
            correlated_error=correlated_error,
        )

    def round_output(self, values: Array, error: ErrorSize) -> Emulation:
        """As `round_uncertain_intermediate`, in the output's format if that has 16 bits."""
        return self._with_output_as_intermediate.round_uncertain_intermediate(values, error)

    def output_rounding(self, values: Array) -> Budget:
        """The error of storing a sum in a 16-bit output, before a bias is added to it."""
        if form := self._with_output_as_intermediate.intermediate:
            return Budget(intermediate=spacing(values, form) / 4)
        return Budget()

    @property
    def _with_output_as_intermediate(self) -> Self:
        return replace(self, intermediate=self.output if self.output and self.output.bits == 16 else None)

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
    return asarray(np.rint(values / step) * step - values)


def round_to_format(values: Array, form: FloatFormat, way: Callable[[Array], Array]) -> Array:
    """The values in this format, ignoring overflow. `way` rounds a number of steps, as `np.trunc` does."""
    step = spacing(values, form)
    return np.where(np.isfinite(values), way(values / step) * step, values)


def rint_away(values: Array) -> Array:
    """As `np.rint`, with ties away from zero. A GPU converts to tf32 so."""
    return asarray(np.trunc(values + np.copysign(0.5, values)))


def _formats(dtypes: Sequence[DType]) -> list[FloatFormat]:
    return [format_of(dtype) for dtype in dtypes if not is_integer(dtype)]


def _narrowed(form: FloatFormat, declared: str | None) -> FloatFormat:
    narrow = OPERAND_FORMATS.get(declared or "", form)
    return narrow if narrow.fraction_bits < form.fraction_bits else form


def _unit_for(hardware: Hardware | None, operands: Sequence[FloatFormat]) -> MatrixUnit | None:
    """The unit that takes the widest operand. Plain float32 goes to none."""
    if hardware not in MATRIX_UNITS or not operands:
        return None
    widest = max(operands, key=lambda form: form.fraction_bits)
    if widest.fraction_bits >= _FLOAT32.fraction_bits:
        return None
    kind: OperandKind = "tf32" if widest.bits == 32 else "bfloat16" if widest == _BFLOAT16 else "float16"
    # A GPU with coarse float8 units has none for float4, which it would widen to 16 bits.
    if widest.bits == 8 or (widest.bits < 8 and hardware == "b200"):
        kind = "float8"
    return MATRIX_UNITS[hardware].get(kind)
