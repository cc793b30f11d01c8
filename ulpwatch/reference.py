"""From an op and its inputs to what the scan needs: the reference, the finished rules and their aids."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpwatch.ops import bind_op
from ulpwatch.ops.base import BoundOp, ReferenceRequest
from ulpwatch.rules.base import EvaluatedOp, Rule
from ulpwatch.tensors.compared import lazy_take
from ulpwatch.tensors.dtypes import Array, Index, Tensors
from ulpwatch.tensors.layout import TensorType

# A sampled dot product gathers its operands, so only this many terms are held at once.
_TERMS_AT_ONCE = 2**21


class Reference(NamedTuple):
    """Flat where only some elements were asked for."""

    expected: Array
    rules: list[Rule]
    aux_tensors: dict[str, Array]


class OpCall(NamedTuple):
    """The op that an output is judged against. `rules` are not yet bound to it."""

    bound_op: BoundOp
    inputs: Tensors
    rules: Sequence[Rule]
    request: ReferenceRequest


def compute_reference(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest
) -> Reference:
    with np.errstate(all="ignore"):
        if all(rule.takes_working_reference for rule in rules):
            working = bound_op.op.working_reference(inputs, request)
            if working is not None:
                return Reference(working, list(rules), {})
        if request.index is None:
            return _solve_whole(bound_op, inputs, rules, request)
        pieces = list(_solve_sampled(bound_op, inputs, rules, request, request.index))
    aux_tensors = {
        name: np.concatenate([piece.aux_tensors[name] for piece in pieces]) for name in pieces[0].aux_tensors
    }
    return Reference(np.concatenate([piece.expected for piece in pieces]), pieces[0].rules, aux_tensors)


def _solve_whole(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest
) -> Reference:
    wide = bound_op.widened(inputs)
    solved = EvaluatedOp(bound_op, wide, bound_op.reference(wide, request.dtype), request.dtype)
    bound = [rule.bind(solved) for rule in rules]
    shape = solved.reference.shape
    aux_tensors = {name: np.broadcast_to(aux, shape) for _, own in bound for name, aux in own.items()}
    return Reference(solved.reference, [rule for rule, _ in bound], aux_tensors)


def _solve_sampled(
    bound_op: BoundOp, inputs: Tensors, rules: Sequence[Rule], request: ReferenceRequest, index: Index
) -> Iterator[Reference]:
    step = max(1, _TERMS_AT_ONCE // (bound_op.dot_length or 1))
    for first in range(0, len(index[0]), step):
        smaller = bound_op.op.at(inputs, tuple(axis[first : first + step] for axis in index))
        if smaller is None:
            yield reference_at(_solve_whole(bound_op, inputs, rules, request), index)
            return
        op, operands = smaller
        part = bind_op(op, {name: TensorType.of(x) for name, x in operands.items()}, bound_op.precision)
        solved = _solve_whole(part, operands, rules, replace(request, index=None))
        yield Reference(
            solved.expected.ravel(), solved.rules, {name: x.ravel() for name, x in solved.aux_tensors.items()}
        )


def reference_at(solution: Reference, index: Index) -> Reference:
    aux_tensors = {name: lazy_take(aux, index) for name, aux in solution.aux_tensors.items()}
    return Reference(lazy_take(solution.expected, index), solution.rules, aux_tensors)
