"""What a kernel gives on a slice of an op if it computes as some declaration of precision says."""

from collections.abc import Iterator

import numpy as np

from ulpwatch.diagnose.declarations import Declaration
from ulpwatch.diagnose.op_causes.dots import DotFamily
from ulpwatch.diagnose.op_causes.families import Family
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.error_model.precision import OPERAND_FORMATS, Arithmetic, round_to_format, rounding_error
from ulpwatch.ops.activations import Glu
from ulpwatch.ops.attention import Attention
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
    elif isinstance(family, DotFamily) and (declaration.changes_unit or declaration.kind == "inputs"):
        yield from _matrix_unit(family, arithmetic)
    elif isinstance(op_slice.op, Attention) and "float8" in declaration.value:
        for weighted in op_slice.op.emulations(op_slice.wide, arithmetic, np.asarray):
            yield f"weights that are rounded to {declaration.value}", op_slice.at_elements(weighted.values)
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
    if (unit := arithmetic.truncating_unit) is None:
        return
    elements, sizes = family.op_slice.elements, np.abs(family.terms)
    length = sizes.shape[1]
    # Simulating is slow, so first see whether the errors are small enough.
    relative = 16 * arithmetic.truncation_error(length + 32) + 2 * arithmetic.operand_error
    most = relative * sizes.sum(1) * np.abs(family.gain) + elements.allowance
    if np.mean(elements.block.error <= most) < 0.9:
        return
    a, b = family.op_slice.wide["a"][:, 0], family.op_slice.wide["b"][:, :, 0]
    stored, forms = np.abs(a * b), arithmetic.operands
    span, sums = arithmetic.promote_every or length, np.zeros(len(a))
    for run in (np.s_[:, first : first + span] for first in range(0, length, span)):
        # A scaled product's unit sums the values as they are stored.
        scale = np.nan_to_num(sizes[run].sum(1) / stored[run].sum(1))
        sums += scale * unit.dot(*_as_multiplied(a[run], b[run], arithmetic), forms, np.zeros(len(a)))
    words = f"the matrix unit of {arithmetic.hardware}"
    if arithmetic.operand_error:
        words += f" on {arithmetic.narrowing} inputs"
    if unit.is_coarse and length > unit.terms:
        words += (
            f", promoted to float32 every {span:,} terms"
            if span < length
            else " with no promotion to float32"
        )
    yield words, family.finish(sums)


def _as_multiplied(a: Array, b: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    """Rows of operands, narrowed as declared. For 3xtf32, each instruction's terms become three in a row."""
    if not arithmetic.operand_error:
        return a, b
    if arithmetic.passes == 1:
        return a + rounding_error(a, arithmetic.operands[0]), b + rounding_error(b, arithmetic.operands[-1])
    high_a, high_b = (round_to_format(x, OPERAND_FORMATS["tf32"], np.trunc) for x in (a, b))

    def in_turn(*parts: Array) -> Array:
        padded = (np.pad(x, ((0, 0), (0, -x.shape[1] % 8))).reshape(len(x), -1, 8) for x in parts)
        return np.stack(list(padded), 2).reshape(len(a), -1)

    return in_turn(a - high_a, high_a, high_a), in_turn(high_b, b - high_b, high_b)
