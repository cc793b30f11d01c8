"""What a kernel gives on a slice of an op if it computes as some declaration of precision says."""

from collections.abc import Iterator

import numpy as np

from ulpwatch.diagnose.declarations import Declaration
from ulpwatch.diagnose.op_causes.dots import DotFamily
from ulpwatch.diagnose.op_causes.families import Family
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.error_model.precision import Arithmetic, rounding_error
from ulpwatch.ops.activations import Glu
from ulpwatch.ops.elementwise import Unary
from ulpwatch.tensors.dtypes import DTYPES, Array, widen
from ulpwatch.tensors.rounding import round_to
from ulpwatch.tracing.function import TracedFunction

# The usual numbers of parts in a split sum.
_SPLITS = (2, 3, 4, 8, 16, 32)
# A kernel in a few words, and its results at the slice's elements.
Emulations = Iterator[tuple[str, Array]]


def emulate(
    declaration: Declaration, arithmetic: Arithmetic, op_slice: OpSlice, family: Family | None
) -> Emulations:
    """`arithmetic` already has the declaration applied."""
    if isinstance(family, DotFamily) and declaration.kind == "partials":
        yield from _split_sums(family, declaration.value)
    elif isinstance(family, DotFamily) and declaration.kind in ("hardware", "promote_every"):
        yield from _matrix_unit(family, arithmetic)
    elif isinstance(op_slice.op, Unary | Glu) and declaration.kind == "intermediates":
        steps = TracedFunction(lambda x: {"": op_slice.op.usual_steps(x)}, op_slice.wide, "numpy")
        yield (
            f"storing every step in {declaration.value}",
            op_slice.at_elements(steps.rounded(arithmetic)[""]),
        )


def _split_sums(family: DotFamily, dtype: str) -> Emulations:
    for parts in (parts for parts in _SPLITS if 16 * parts <= family.terms.shape[1]):
        sums = np.stack([part.sum(1) for part in np.array_split(family.terms, parts, 1)], 1)
        stored = round_to(sums, DTYPES[dtype])
        words = f"a sum split into {parts} parts that are stored in {dtype}"
        yield words, family.finish(widen(stored).sum(1))
        yield f"{words} and added one by one", family.finish(widen(np.add.accumulate(stored, 1)[:, -1]))


def _matrix_unit(family: DotFamily, arithmetic: Arithmetic) -> Emulations:
    elements, unit, sizes = family.op_slice.elements, arithmetic.unit, np.abs(family.terms)
    length = sizes.shape[1]
    # Simulating is slow, so first see whether the errors are small enough.
    most = 16 * arithmetic.truncation_error(length + 32) * sizes.sum(1) * np.abs(family.gain)
    if unit is None or np.mean(elements.block.error <= most + elements.allowance) < 0.9:
        return
    a, b = family.op_slice.wide["a"][:, 0], family.op_slice.wide["b"][:, :, 0]
    forms, stored = (arithmetic.operands[0], arithmetic.operands[-1]), np.abs(a * b)
    if arithmetic.operand_error:
        a, b = a + rounding_error(a, forms[0]), b + rounding_error(b, forms[1])
    span, sums = arithmetic.promote_every or length, np.zeros(len(a))
    for run in (np.s_[:, first : first + span] for first in range(0, length, span)):
        # A scaled product's unit sums the values as they are stored.
        scale = np.nan_to_num(sizes[run].sum(1) / stored[run].sum(1))
        sums += scale * unit.dot(a[run], b[run], forms, np.zeros(len(a)))
    words = f"the matrix unit of {arithmetic.hardware}"
    if unit.is_coarse and length > unit.terms:
        words += (
            f", promoted to float32 every {span:,} terms"
            if span < length
            else " with no promotion to float32"
        )
    yield words, family.finish(sums)
