"""From an op and its inputs to what the scan needs: the reference, the finished rules and their aids."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpwatch.ops import pose
from ulpwatch.ops.base import Problem, Request
from ulpwatch.rules.base import Rule, Solved
from ulpwatch.tensors.blocks import sampled
from ulpwatch.tensors.dtypes import Array, Index, Tensors
from ulpwatch.tensors.layout import TensorType

# A sampled dot product gathers its operands, so only this many terms are held at once.
_TERMS_AT_ONCE = 2**21


class Solution(NamedTuple):
    """Flat where only some elements were asked for."""

    expected: Array
    rules: list[Rule]
    aids: dict[str, Array]


class Posed(NamedTuple):
    """The op that an output is judged against. `rules` are not yet bound to it."""

    problem: Problem
    inputs: Tensors
    rules: Sequence[Rule]
    request: Request


def solve(problem: Problem, inputs: Tensors, rules: Sequence[Rule], request: Request) -> Solution:
    with np.errstate(all="ignore"):
        if all(rule.takes_working_reference for rule in rules):
            working = problem.op.working_reference(inputs, request)
            if working is not None:
                return Solution(working, list(rules), {})
        if request.index is None:
            return _solve_whole(problem, inputs, rules, request)
        pieces = list(_solve_sampled(problem, inputs, rules, request, request.index))
    aids = {name: np.concatenate([piece.aids[name] for piece in pieces]) for name in pieces[0].aids}
    return Solution(np.concatenate([piece.expected for piece in pieces]), pieces[0].rules, aids)


def _solve_whole(problem: Problem, inputs: Tensors, rules: Sequence[Rule], request: Request) -> Solution:
    wide = problem.widened(inputs)
    solved = Solved(problem, wide, problem.reference(wide, request.dtype), request.dtype)
    bound = [rule.bind(solved) for rule in rules]
    shape = solved.reference.shape
    aids = {name: np.broadcast_to(aid, shape) for _, own in bound for name, aid in own.items()}
    return Solution(solved.reference, [rule for rule, _ in bound], aids)


def _solve_sampled(
    problem: Problem, inputs: Tensors, rules: Sequence[Rule], request: Request, index: Index
) -> Iterator[Solution]:
    step = max(1, _TERMS_AT_ONCE // (problem.dot_length or 1))
    for first in range(0, len(index[0]), step):
        smaller = problem.op.at(inputs, tuple(axis[first : first + step] for axis in index))
        if smaller is None:
            yield picked(_solve_whole(problem, inputs, rules, request), index)
            return
        op, operands = smaller
        part = pose(op, {name: TensorType.of(x) for name, x in operands.items()}, problem.precision)
        solved = _solve_whole(part, operands, rules, replace(request, index=None))
        yield Solution(
            solved.expected.ravel(), solved.rules, {name: x.ravel() for name, x in solved.aids.items()}
        )


def picked(solution: Solution, index: Index) -> Solution:
    aids = {name: sampled(aid, index) for name, aid in solution.aids.items()}
    return Solution(sampled(solution.expected, index), solution.rules, aids)
