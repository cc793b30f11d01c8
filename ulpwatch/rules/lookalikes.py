"""The test of `auto` for known mistakes that are small enough to fit a declared precision's allowance.

Such an output reproduces the mistake's result, which a correct kernel's does only by chance.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.budget import ErrorSize
from ulpwatch.error_model.matrix_units import promoted_sum
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.ops.activations import Gelu, Glu
from ulpwatch.ops.base import Op
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul, MulMat
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.rules.base import EvaluatedOp, Outcome
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.dtypes import FORMATS, Array, Index
from ulpwatch.tensors.rounding import spacing

# Either of two neighbouring 16-bit values may come by chance, so it takes this many matches. In float32
# a few are proof.
_MATCHES_NEEDED = {16: 12, 32: 4}
# One element that does not match outweighs this many that do.
_MISS_WEIGHT = 4


class Lookalike(NamedTuple):
    """`predict` gives, at some elements, the right result, the mistaken one, and the error of either."""

    test: str
    elements: int
    predict: Callable[[Index], tuple[Array, Array, ErrorSize]]

    def run(self, block: Block, index: Index) -> Outcome:
        """`block` holds the elements at `index`. The value counts those that only the mistake gives."""
        form, (right, wrong, error) = FORMATS[block.actual.dtype], self.predict(index)

        def matches(values: Array) -> Array:
            return np.asarray(np.abs(block.wide_actual - values) <= spacing(values, form) / 2 + error)

        worse = (np.abs(wrong - block.wide_expected) > np.abs(right - block.wide_expected)) & ~block.same
        # Equal results, as from constant inputs, are one piece of evidence.
        found = len(np.unique(wrong[matches(wrong) & ~matches(right) & worse]))
        value = max(found - _MISS_WEIGHT * int(np.count_nonzero(block.finite & ~matches(wrong))), 0)
        limit = _MATCHES_NEEDED[form.bits] - 1
        return Outcome(self.test, value, limit, value <= limit)


def lookalike_of(evaluated: EvaluatedOp, arithmetic: Arithmetic) -> Lookalike | None:
    bound_op, op, unit = evaluated.bound_op, evaluated.bound_op.op, arithmetic.truncating_unit
    if evaluated.dtype not in FORMATS or FORMATS[evaluated.dtype].bits not in _MATCHES_NEEDED:
        return None
    if arithmetic.fast_math and (exact := _with_exact_gelu(op)):
        return Lookalike("formula", 2**12, partial(_other_gelu, evaluated, arithmetic, exact))
    span = bound_op.precision.promote_every
    if not (unit and unit.is_coarse and span and span < (bound_op.dot_length or 0)):
        return None
    # With scales along the sum, or zero points, it could not all stay in the unit.
    is_plain = type(op) in (Matmul, MulMat, Gemm, ScaledMatmul) and not op.rescales_every(bound_op.types)
    has_matrices = min(evaluated.inputs[name].ndim for name in op.inputs) > 1
    if is_plain and has_matrices and {"a_zero", "b_zero"}.isdisjoint(bound_op.types):
        return Lookalike("promotion", 2**8, partial(_no_promotion, evaluated, arithmetic))
    return None


def _with_exact_gelu(op: Op) -> Op | None:
    """The approximate tanh errs by more than GELU's two forms differ."""
    if op == Gelu(approximate="tanh"):
        return Gelu()
    return Glu(variant="geglu_erf") if isinstance(op, Glu) and op.variant == "geglu" else None


def _other_gelu(
    evaluated: EvaluatedOp, arithmetic: Arithmetic, exact: Op, index: Index
) -> tuple[Array, Array, ErrorSize]:
    x = {name: np.asarray(values[index]) for name, values in evaluated.inputs.items()}
    wrong = exact.reference(x)
    return (
        np.asarray(evaluated.reference[index]),
        wrong,
        2 * exact.budget(x, wrong, arithmetic).parts["arithmetic"],
    )


def _no_promotion(
    evaluated: EvaluatedOp, arithmetic: Arithmetic, index: Index
) -> tuple[Array, Array, ErrorSize]:
    smaller, unit = evaluated.bound_op.op.at(evaluated.inputs, index), arithmetic.unit
    assert smaller is not None
    assert unit is not None
    op, x = smaller[0], {name: np.asarray(values) for name, values in smaller[1].items()}

    def output(span: int | None) -> Array:
        a, b, zeros = x["a"][:, 0], x["b"][:, :, 0], np.zeros(len(x["a"]))
        sums = promoted_sum(partial(unit.dot, forms=arithmetic.operands, start=zeros), a, b, span, zeros)
        return op.reference({**x, "a": sums[:, None, None], "b": np.ones((len(sums), 1, 1))}).ravel()

    wrong = output(None)
    # The epilogue may round a few times in float32.
    return output(arithmetic.promote_every), wrong, 4 * arithmetic.u * np.abs(wrong)
