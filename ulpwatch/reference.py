"""Computes an op's reference: the expected values, and what the rules need to derive a tolerance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpwatch.ops import bind_op
from ulpwatch.ops.base import BoundOp, ReferenceRequest
from ulpwatch.ops.tiles import Tiling
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import EvaluatedOp, Rule
from ulpwatch.tensors.arrays import zeros
from ulpwatch.tensors.compared import lazy_take
from ulpwatch.tensors.dtypes import Array, DType, Index, Tensors
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tiled_auto import TiledAuto, TiledBudget

# A sampled dot product copies its operands, so at most this many terms are held at once.
_TERMS_AT_ONCE = 2**21
# A dot product that is computed on its own costs as much as this many in a matrix product.
_COST_ALONE = 400
# A sample of a smaller output would leave few rows from which to tell how often their values repeat.
_SKIP_ROWS_FROM = 2**16


class Reference(NamedTuple):
    """What an output is judged against. The arrays are flat if only a sample was asked for."""

    expected: Array
    rules: list[Rule]
    # Per-element values that the rules read, such as the rounding noise for `auto`.
    aux_tensors: dict[str, Array]


class OpCall(NamedTuple):
    """An op with its input tensors, from which a Reference is computed. The rules are not bound yet."""

    bound_op: BoundOp
    inputs: Tensors
    rules: Sequence[Rule]
    request: ReferenceRequest
    # The call as the kernel got it, if `inputs` had to be unpacked from that.
    stored: "OpCall | None" = None

    def decoded(self) -> "OpCall":
        """The call on inputs that hold their values plainly, which is what a reference needs."""
        if (plain := self.bound_op.op.decoded_inputs(self.inputs)) is None:
            return self
        op, inputs = plain
        types = {name: TensorType.of(x) for name, x in inputs.items()}
        return OpCall(bind_op(op, types, self.bound_op.precision), inputs, self.rules, self.request, self)


def compute_reference(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest
) -> Reference:
    """Computes the reference in float64, unless every rule asks for the kernel's own working precision."""
    with np.errstate(all="ignore"):
        if all(rule.takes_working_reference for rule in rules):
            working = bound_op.op.working_reference(inputs, request)
            if working is not None:
                return Reference(working, list(rules), {})
        if tiling := _tiling(bound_op, inputs, rules, request):
            return _compute_tiles(tiling, rules, request)
        if request.index is None:
            return compute_whole(bound_op, inputs, rules, request)
        pieces = list(_compute_sample(bound_op, inputs, rules, request, request.index))
    aux_tensors = {
        name: np.concatenate([piece.aux_tensors[name] for piece in pieces]) for name in pieces[0].aux_tensors
    }
    return Reference(np.concatenate([piece.expected for piece in pieces]), pieces[0].rules, aux_tensors)


def _tiling(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest
) -> Tiling | None:
    """The tiles in which to compute the reference, if that saves memory or time."""
    # Any other rule that derives something from the op may need all of it.
    if not all(type(rule) is Auto or type(rule).bind is Rule.bind for rule in rules):
        return None
    if (tiling := Tiling.of(bound_op, inputs)) is None:
        return None
    index, size = request.index, math.prod(tiling.shape)
    if index and bound_op.op.skips_rows and size >= _SKIP_ROWS_FROM:
        return tiling
    if index and bound_op.op.at(inputs, tuple(axis[:1] for axis in index)):
        # What a survey finds of the whole output need not hold for a sample.
        if _COST_ALONE * len(index[0]) < size or bound_op.op.needs_survey:
            return None
        tiling.judged = len(index[0])
    return tiling if len(tiling) > 1 else None


def _compute_tiles(tiling: Tiling, rules: Sequence[Rule], request: ReferenceRequest) -> Reference:
    dtype, index = request.dtype, request.index
    tiling.bound_op.op.check_indices(tiling.inputs)
    if not any(isinstance(rule, Auto) for rule in rules):
        return Reference(_tiled_values(tiling, dtype, index), list(rules), {})
    if index is None:
        expected = _tiled_values(tiling, dtype, None)
        budget = TiledBudget(tiling, dtype, expected)
        aux_tensors = budget.scanned_tensors()
    else:
        budget = TiledBudget(tiling, dtype, None)
        expected, aux_tensors = budget.sample(index)
    return Reference(
        expected, [TiledAuto.of(budget) if isinstance(x, Auto) else x for x in rules], aux_tensors
    )


def _tiled_values(tiling: Tiling, dtype: DType, index: Index | None) -> Array:
    """The whole reference, or its elements at `index`."""
    if index is not None:
        return tiling.gather(index, lambda x, own: {"": x.bound_op.reference(x.inputs, dtype)[own]})[""]
    expected = None
    for tile in tiling.tiles():
        values = tile.bound_op.reference(tile.inputs, dtype)
        expected = zeros(tiling.shape, values, values.dtype) if expected is None else expected
        expected[tile.region] = values
    assert expected is not None, "an empty output is never tiled"
    return expected


def compute_whole(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest
) -> Reference:
    """Without tiles, so that the auxiliary tensors are plain arrays, as `reference_at` needs."""
    wide = bound_op.widened(inputs)
    computed = EvaluatedOp(bound_op, wide, bound_op.reference(wide, request.dtype), request.dtype)
    bound_rules = [rule.bind(computed) for rule in rules]
    shape = computed.reference.shape
    aux_tensors = {name: np.broadcast_to(aux, shape) for _, own in bound_rules for name, aux in own.items()}
    demanded = rules[0].demanded(aux_tensors) if len(rules) == 1 else None
    expected = computed.reference if demanded is None else demanded
    return Reference(expected, [rule for rule, _ in bound_rules], aux_tensors)


def _compute_sample(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest, index: Index
) -> Iterator[Reference]:
    """Computes only the elements at `index`, in batches, if the op can. Otherwise computes all of them."""
    step = max(1, _TERMS_AT_ONCE // (bound_op.dot_length or 1))
    for first in range(0, len(index[0]), step):
        smaller = bound_op.op.at(inputs, tuple(axis[first : first + step] for axis in index))
        if smaller is None:
            yield reference_at(compute_whole(bound_op, inputs, rules, request), index)
            return
        op, operands = smaller
        part = bind_op(op, {name: TensorType.of(x) for name, x in operands.items()}, bound_op.precision)
        computed = compute_whole(part, operands, rules, replace(request, index=None))
        yield Reference(
            computed.expected.ravel(),
            computed.rules,
            {name: x.ravel() for name, x in computed.aux_tensors.items()},
        )


def reference_at(reference: Reference, index: Index) -> Reference:
    """The elements at `index` of a whole reference."""
    aux_tensors = {name: lazy_take(aux, index) for name, aux in reference.aux_tensors.items()}
    return Reference(lazy_take(reference.expected, index), reference.rules, aux_tensors)
