"""The test of `auto` for a float8 kernel that declares `promote_every` and leaves the promotion out.

In a short sum that costs too little to exceed the allowance. But such a kernel has the very bits of a sum
that never left the matrix unit, which a kernel that promotes has only by chance.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul, MulMat
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.rules.base import EvaluatedOp, Outcome
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.dtypes import Array, Index, format_of, is_complex, is_integer
from ulpwatch.tensors.rounding import spacing

SAMPLED_ELEMENTS = 256
# Either of two neighbouring 16-bit values may come by chance, so it takes this many matches. In float32
# a few are proof.
_MATCHES_NEEDED = {16: 20, 32: 4}
# One element that does not match outweighs this many that do.
_MISS_WEIGHT = 4


@dataclass(frozen=True)
class PromotionTest:
    evaluated: EvaluatedOp
    arithmetic: Arithmetic

    @classmethod
    def of(cls, evaluated: EvaluatedOp, arithmetic: Arithmetic) -> Self | None:
        """None unless the op is a product on a coarse unit, whose whole sum could stay in that unit."""
        bound_op, unit, dtype = evaluated.bound_op, arithmetic.truncating_unit, evaluated.dtype
        op, span = bound_op.op, bound_op.precision.promote_every
        if not (unit and unit.is_coarse and span and span < (bound_op.dot_length or 0)):
            return None
        is_plain = type(op) in (Matmul, MulMat, Gemm, ScaledMatmul) and not op.rescales_every(bound_op.types)
        has_zeros = not {"a_zero", "b_zero"}.isdisjoint(bound_op.types)
        if not is_plain or has_zeros or is_integer(dtype) or is_complex(dtype):
            return None
        return cls(evaluated, arithmetic) if format_of(dtype).bits in _MATCHES_NEEDED else None

    def run(self, block: Block, index: Index) -> Outcome | None:
        """`block` holds the elements at `index`. The value counts those with the bits of no promotion."""
        smaller = self.evaluated.bound_op.op.at(self.evaluated.inputs, index)
        if smaller is None:
            return None
        (op, x), arithmetic, form = smaller, self.arithmetic, format_of(block.actual.dtype)
        a, b, unit = x["a"][:, 0], x["b"][:, :, 0], arithmetic.unit
        assert unit is not None

        def output(span: int | None) -> Array:
            sums = unit.promoted_dot(a, b, arithmetic.operands, span)
            return op.reference({**x, "a": sums[:, None, None], "b": np.ones((len(a), 1, 1))}).ravel()

        def matches(values: Array) -> Array:
            # The epilogue may round a few times in float32.
            slack = spacing(values, form) / 2 + 4 * arithmetic.u * np.abs(values)
            return np.asarray(np.abs(block.wide_actual - values) <= slack)

        promoted, unpromoted = output(arithmetic.promote_every), output(None)
        worse = np.abs(unpromoted - block.wide_expected) > np.abs(promoted - block.wide_expected)
        # Equal results, as from constant inputs, are one piece of evidence.
        found = len(np.unique(unpromoted[matches(unpromoted) & ~matches(promoted) & worse]))
        value = max(found - _MISS_WEIGHT * int(np.count_nonzero(block.finite & ~matches(unpromoted))), 0)
        limit = _MATCHES_NEEDED[form.bits] - 1
        return Outcome("promotion", value, limit, value <= limit)
