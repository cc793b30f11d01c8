"""The declarations of precision that a failure may be offered, and how a finding words one."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ulpwatch.diagnose.wording import format_number
from ulpwatch.error_model.hardware import MATRIX_UNITS
from ulpwatch.error_model.matrix_units import MatrixUnit
from ulpwatch.error_model.precision import OPERAND_FORMATS, Arithmetic, Precision
from ulpwatch.tensors.dtypes import DTYPES, DType, format_of, is_integer

_SIXTEEN_BITS = ("float16", "bfloat16")
_EIGHT_BITS = ("float8_e4m3fn", "float8_e5m2")
# What DeepGEMM and most blockwise float8 kernels use.
_USUAL_PROMOTION = 128


class Declaration(NamedTuple):
    """A change to a precision. `subject` names it in a sentence, with its verb."""

    subject: str
    change: dict[str, str | int | None]

    def applied_to(self, precision: Precision) -> Precision:
        return precision.model_copy(update=self.change)

    @property
    def kind(self) -> str:
        return next(iter(self.change))

    @property
    def value(self) -> str:
        return str(self.change[self.kind])

    @property
    def changes_unit(self) -> bool:
        """Whether it changes what a matrix unit cuts off a sum."""
        return self.kind in ("hardware", "promote_every")

    def clause(self, checks: str = "") -> str:
        keys = ", ".join(f"{key} = {json.dumps(x)}" for key, x in self.change.items() if x is not None)
        return f"it passes{checks} if {self.subject} declared" + (f" ({keys})" if keys else "")


def named_in(text: str, offers: Iterable[Declaration]) -> list[Declaration]:
    """The offers whose format the text names, with those of the kind that it describes first."""
    kind = "accumulate" if "accumulator" in text else "intermediates"
    kind = "inputs" if "inputs" in text or "operands" in text else kind
    words = re.findall(r"\w+", text)
    return sorted((x for x in offers if x.value in words), key=lambda x: x.kind != kind)


def sensitivity_cost(before: float | None, after: float | None) -> str:
    """A sentence on what a declaration gives up. Each argument is a report's `sensitivity`."""
    if after is None:
        return "That would cost all sensitivity: no uniform relative error would be caught."
    change = "be" if before is None else f"go from {format_number(before, 2)} to"
    return f"The sensitivity, the smallest relative error caught, would {change} {format_number(after, 2)}."


def declarations(
    precision: Precision, operands: Sequence[DType], output: DType, multiplies: bool, sums: bool
) -> Iterator[Declaration]:
    """Those that could change anything for these dtypes, starting with the one that loosens a check least."""
    floats = [format_of(x) for x in operands if not is_integer(x)]
    widest = max((form.fraction_bits for form in floats), default=52)

    def narrowed(*names: str) -> Iterator[Declaration]:
        for name in names if multiplies else ():
            if OPERAND_FORMATS[name].fraction_bits < widest:
                yield Declaration(f"{name} inputs are", {"inputs": name})

    found = [
        Declaration("fast_math is", {"fast_math": True}),
        *([Declaration("a float32 accumulator is", {"accumulate": "float32"})] if widest > 23 else []),
        *(_matrix_units(precision, operands) if multiplies else ()),
        *([Declaration("Winograd's algorithm is", {"algorithm": "winograd"})] if multiplies else []),
        *narrowed("3xtf32", "tf32", "float16"),
        *(Declaration(f"{x} parts of a split sum are", {"partials": x}) for x in _SIXTEEN_BITS if sums),
        *(Declaration(f"{x} intermediates are", {"intermediates": x}) for x in _SIXTEEN_BITS),
        *narrowed("bfloat16"),
        *(Declaration(f"{x} intermediates are", {"intermediates": x}) for x in _EIGHT_BITS if multiplies),
        *(Declaration(f"a {x} accumulator is", {"accumulate": x}) for x in _SIXTEEN_BITS),
    ]
    for declaration in found:
        # No kernel with a bfloat16 output gives up its range for float16.
        loses_range = (declaration.value, output.name) == ("float16", "bfloat16")
        if not loses_range and declaration.applied_to(precision) != precision:
            yield declaration


def _matrix_units(precision: Precision, operands: Sequence[DType]) -> Iterator[Declaration]:
    """One GPU for each truncating unit. Hardware that is known is not doubted, but its promotion is."""
    if precision.hardware in MATRIX_UNITS:
        if precision.promote_every:
            yield Declaration("no promotion to float32 is", {"promote_every": None})
        return
    # A function's other inputs, such as its scales, may be wider than what it multiplies.
    floats = [x for x in operands if not is_integer(x) and format_of(x).fraction_bits]
    narrowest = sorted(floats, key=lambda dtype: dtype.itemsize)[:2]
    units: dict[MatrixUnit, str] = {}
    for name in ("h100", "a100", "ada", "v100"):
        declared = precision.model_copy(update={"hardware": name})
        if unit := Arithmetic.derive(declared, narrowest, DTYPES["float32"]).truncating_unit:
            units.setdefault(unit, name)
    for unit, name in sorted(units.items(), key=lambda pair: pair[0].is_coarse):
        subject = f"the matrix unit of {name} is"
        if unit.is_coarse and not precision.promote_every:
            yield Declaration(subject, {"hardware": name, "promote_every": _USUAL_PROMOTION})
        yield Declaration(subject, {"hardware": name})
