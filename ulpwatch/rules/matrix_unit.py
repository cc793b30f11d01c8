"""The rule `matrix_unit`, which demands the very bits that a GPU's matrix unit gives for a sum in order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np

from ulpwatch.error_model.hardware import MATRIX_UNITS
from ulpwatch.error_model.matrix_units import promoted_sum
from ulpwatch.error_model.precision import Arithmetic, rint_away, round_to_format
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.ops.base import BoundOp
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul, MulMat
from ulpwatch.report.model import Verdict
from ulpwatch.rules.base import CheckContext, ElementRule, EvaluatedOp, Evidence, smallest_error_beyond
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.dtypes import (
    DTYPES,
    FORMATS,
    Array,
    DType,
    Tensors,
    format_of,
    is_complex,
    is_integer,
    widen,
)
from ulpwatch.tensors.rounding import round_to, spacing

_TERMS_AT_ONCE = 2**21
_PREFIX = "bits."


class MatrixUnitBits(ElementRule):
    """An element's value is its distance, in ULPs, from the nearest result that the hardware can give.

    There are up to a few such results, such as with a bias that is added first or last. The whole output must
    follow one of them.
    """

    name = "matrix_unit"

    @property
    def limit(self) -> float:
        return 0

    def resolve(self, context: CheckContext) -> Self:
        bound_op = context.bound_op
        if bound_op is None or type(bound_op.op) not in (Matmul, MulMat, Gemm):
            raise InputError("matrix_unit needs the op matmul, mul_mat or gemm")
        if is_complex(context.dtype) or is_integer(context.dtype):
            raise InputError(f"matrix_unit is not defined for {context.dtype.name}")
        if isinstance(op := bound_op.op, Gemm):
            addends = bound_op.types.keys() - {"a", "b"}
            is_plain = op.alpha == 1 and op.beta_given("c" in addends) in (0, 1) and op.activation == "none"
            if not is_plain or addends not in (set(), {"c"}, {"bias"}):
                raise InputError(
                    "matrix_unit takes a gemm of a @ b plus either c or bias. The hardware does not fix the "
                    "order of scales and activations; use auto for those"
                )
        # A suite learns its hardware only when its kernel has run.
        if bound_op.precision.hardware:
            _arithmetic(bound_op, context.dtype)
        return self

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        bound_op, shape = evaluated.bound_op, evaluated.reference.shape
        arithmetic, results = _arithmetic(bound_op, evaluated.dtype), dict[str, Array]()
        for where, a, b, addend in _dot_products(bound_op, evaluated.inputs, evaluated.reference.size):
            for way, sums in unit_results(a, b, addend, arithmetic):
                results.setdefault(way, np.zeros(evaluated.reference.size))[where] = sums
        return self, {
            _PREFIX + way: widen(round_to(sums, evaluated.dtype)).reshape(shape)
            for way, sums in results.items()
        }

    def demanded(self, aux_tensors: Tensors) -> Array | None:
        return np.array(*aux_tensors.values()) if len(aux_tensors) == 1 else None

    def first_rejected(self, sample: Block) -> float:
        return smallest_error_beyond(sample, np.zeros(()))

    def judge(self, block: Block) -> tuple[Array, Array]:
        distances = np.min(list(_distances(block).values()), 0)
        return distances, distances == 0

    def summarise(self, block: Block) -> dict[str, int]:
        return {way: int(np.count_nonzero(x)) for way, x in _distances(block).items()}

    def conclude(self, evidence: Evidence) -> Verdict:
        ways = evidence.summaries[0] if evidence.summaries else {}
        misses = {way: sum(summary[way] for summary in evidence.summaries) for way in ways}
        if not misses:
            return self.verdict(None, 0.0, self.limit, 0)
        way, worst = min(misses, key=misses.__getitem__), 0.0
        details: Json = {"way": way}
        numbers = 0
        for block in evidence.compared.blocks() if misses[way] else ():
            distances = _distances(block)[way]
            if distances.max() > worst:
                at, worst = int(distances.argmax()), float(distances.max())
                details["worst_index"] = evidence.compared.position(numbers + at)
                details["hardware_value"] = float(block.aux_tensors[_PREFIX + way][at])
            numbers += distances.size
        return self.verdict("element" if misses[way] else None, worst, self.limit, misses[way], **details)


def unit_results(
    a: Array, b: Array, addend: Array | None, arithmetic: Arithmetic
) -> Iterator[tuple[str, Array]]:
    """Each result that the hardware can give for the dot products of these rows, and the way to get it."""
    zeros = np.zeros(len(a))
    for narrowing, way in _narrowings(arithmetic).items():
        x, y = (round_to_format(x, form, way) for x, form in zip((a, b), arithmetic.operands, strict=True))
        for instruction, total in _sums(x, y, zeros, arithmetic):
            words = instruction + narrowing
            yield (words, total) if addend is None else (f"{words}, addend last", _added(total, addend))
        for instruction, total in () if addend is None else _sums(x, y, addend, arithmetic):
            yield f"{instruction}{narrowing}, addend first", total


def _sums(a: Array, b: Array, start: Array, arithmetic: Arithmetic) -> Iterator[tuple[str, Array]]:
    unit, (left, right), half = arithmetic.unit, arithmetic.operands, arithmetic.accumulator.bits == 16
    assert unit is not None
    if span := arithmetic.promote_every:
        dot = partial(unit.dot, forms=(left, right), start=np.zeros(len(a)), half=half)
        yield "in order", promoted_sum(dot, a, b, span, start)
    else:
        yield "in order", unit.dot(a, b, (left, right), start, half)
        if arithmetic.hardware == "b200" and left.bits == right.bits == 8 and not half:
            yield "by mma.sync", promoted_sum(_widened_float8, a, b, 32, start)


def _widened_float8(a: Array, b: Array) -> Array:
    """B200's older instruction widens 32 float8 terms to float16, and sums alternate pairs in turn."""
    total, form = np.zeros(len(a)), FORMATS[DTYPES["float16"]]
    for turn in (0, 1):
        terms = np.arange(a.shape[1]) // 2 % 2 == turn
        total = MATRIX_UNITS["b200"]["float16"].dot(a[:, terms], b[:, terms], (form, form), total)
    return total


def _added(first: Array, second: Array) -> Array:
    return widen(round_to(first + second, DTYPES["float32"]))


def _narrowings(arithmetic: Arithmetic) -> dict[str, Callable[[Array], Array]]:
    """How operands reach the unit's format. The unit itself truncates to tf32, but libraries round first."""
    if not arithmetic.operand_error or arithmetic.operands[0].bits == 16:
        return {"": np.rint}
    return {
        ", operands truncated": np.trunc,
        ", operands rounded": np.rint,
        ", operands rounded with ties away": rint_away,
    }


def _arithmetic(bound_op: BoundOp, dtype: DType) -> Arithmetic:
    arithmetic, precision = bound_op.arithmetic(dtype), bound_op.precision
    if not arithmetic.on_gpu:
        raise InputError(f"matrix_unit needs one of the GPUs {', '.join(MATRIX_UNITS)}", "precision.hardware")
    if arithmetic.passes > 1 or precision.partials:
        raise InputError(
            "3xtf32 and split sums have no one order, so matrix_unit cannot judge them", "precision"
        )
    unit, accumulate = arithmetic.unit, precision.accumulate or "float32"
    is_half = (
        accumulate == "float16" and unit and unit.truncates and arithmetic.operands[0].min_exponent > -16
    )
    # Only the float8 formats and narrower ones can be mixed.
    is_pair = len(forms := arithmetic.operands) == 2 and (
        forms[0] == forms[1] or max(x.bits for x in forms) <= 8
    )
    if unit is None or not is_pair or not (accumulate == "float32" or is_half):
        a, b = (bound_op.types[name].dtype.name for name in "ab")
        advice = '; declare `inputs`, such as "tf32"' if "float32" in (a, b) and not precision.inputs else ""
        raise InputError(
            f"{precision.hardware} has no modelled unit that sums {a} times {b} in {accumulate}{advice}",
            "precision",
        )
    return arithmetic


def _dot_products(
    bound_op: BoundOp, inputs: Tensors, size: int
) -> Iterator[tuple[slice, Array, Array, Array | None]]:
    """Batches of the flattened output, each with its rows of a and b, and what is added to their products."""
    op, shape = bound_op.op, bound_op.output_shape
    if isinstance(op, Matmul):
        inputs = {
            "a": np.atleast_2d(inputs["a"]),
            "b": inputs["b"] if inputs["b"].ndim > 1 else inputs["b"][:, None],
        }
        shape = (
            *np.broadcast_shapes(*(x.shape[:-2] for x in inputs.values())),
            inputs["a"].shape[-2],
            inputs["b"].shape[-1],
        )
    step = max(1, _TERMS_AT_ONCE // (bound_op.dot_length or 1))
    for first in range(0, size, step):
        smaller = op.at(inputs, np.unravel_index(np.arange(first, min(first + step, size)), shape))
        assert smaller is not None
        x = smaller[1]
        addend = x.get("bias") if isinstance(op, Gemm) and op.beta == 0 else x.get("c", x.get("bias"))
        yield (
            slice(first, first + step),
            x["a"][:, 0],
            x["b"][:, :, 0],
            None if addend is None else addend.ravel(),
        )


def _distances(block: Block) -> dict[str, Array]:
    """In ULPs, from each of the hardware's results. NaN matches NaN, and the sign of zero is ignored."""
    actual, found = block.wide_actual, {}
    for key, bits in block.aux_tensors.items():
        if key.startswith(_PREFIX):
            same = (actual == bits) | (np.isnan(actual) & np.isnan(bits))
            steps = np.abs(actual - bits) / spacing(bits, format_of(block.actual.dtype))
            found[key.removeprefix(_PREFIX)] = np.where(
                same, 0.0, np.nan_to_num(steps, nan=np.inf, posinf=np.inf)
            )
    return found
