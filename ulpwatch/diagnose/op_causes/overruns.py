"""Sums that read past the end of their operands.

If the memory that follows is known, its values are tried as extra terms. Otherwise a matrix product still
shows the fault, since each extra term adds an error matrix of rank 1.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Failure, random_subset, sorted_unique
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_slice import MAX_TERMS, OpSlice, OpWithInputs, select_elements
from ulpwatch.diagnose.wording import counted, finding
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul, MulMat
from ulpwatch.ops.normalisation import RmsNorm, Softmax
from ulpwatch.ops.reductions import Mean, Sum, SumRows
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, dtype_of, widen

_MAX_OVERRUN = 64
_MOST_LINES = 2**21
_LONGEST_SIDE = 96
_MATRICES = 3
_PAIRED = 48
# An extra term must be within this factor of the size of the sum's own terms.
_TERM_SIZE_RATIO = 16


class LowRank(NamedTuple):
    """A block of errors that is the sum of a few outer products, each of about `size`.

    `left` and `right` are its singular vectors, and `angle_noise` is the uncertainty of their directions.
    """

    numbers: Array
    left: Array
    right: Array
    angle_noise: float
    size: float


def values_beyond(op_slice: OpSlice) -> dict[str, Array]:
    """By operand, what memory holds after the terms of each of the slice's sums. NaN if it is not known."""
    op, inputs = op_slice.whole
    axes = _summed_axes(op_slice.whole)
    if not axes or any(
        inputs[name].size > _MOST_LINES * inputs[name].shape[axis] for name, axis in axes.items()
    ):
        return {}
    stores = {name: _storage(inputs[name], axis) for name, axis in axes.items()}
    # Cut as the operands are, the place of each line's end lands beside its terms.
    ends = op_slice.cut(
        OpWithInputs(op, {**inputs, **{name: end for name, (_, end, _) in stores.items()}})
    ).inputs
    beyond = {}
    for name, (memory, _, stride) in stores.items():
        count = min(_MAX_OVERRUN, max(inputs[name].shape[axes[name]] - 1, 1))
        places = ends[name].reshape(-1, 1) + stride * np.arange(count)
        inside = (places >= 0) & (places < memory.size)
        beyond[name] = np.where(inside, widen(memory[places * inside].astype(dtype_of(memory))), np.nan)
    return beyond


def likeliest_overrun(extra: Array, weights: Array, surplus: Array) -> Iterator[tuple[int, Array]]:
    """How many of each row's `extra` terms come nearest to `surplus` once weighted, and their sums."""
    sums = extra.cumsum(1)
    if sums.shape[0] != len(surplus):
        return
    misses = (sums * weights[:, None] - surplus[:, None]) ** 2
    known = np.isfinite(misses)
    # The last row has no neighbour, but most must have one.
    usable = known.sum(0) >= max(0.75 * len(sums), min(len(sums), 3))
    if usable.any():
        count = int(np.where(usable, misses.sum(0, where=known) / known.sum(0), np.inf).argmin())
        yield count + 1, sums[:, count]


def overrun_hypothesis(
    op_slice: OpSlice, noun: str, count: int, length: int, prediction: Array
) -> Iterator[Hypothesis]:
    """The hypothesis of `count` extra terms. Any output fits where their values are unknown (NaN)."""
    elements, unknown = op_slice.elements, np.isnan(prediction)
    if np.count_nonzero(elements.wrong & unknown) <= elements.wrong.sum() / 3:
        clause = (
            f"the output matches {noun} that reads {counted(count, 'term')} past the end of its {length:,}"
        )
        yield Hypothesis(
            "extra_term", clause, np.where(unknown, elements.actual, prediction), 3 if count == 1 else 8
        )


def low_rank_errors(op_slice: OpSlice) -> list[LowRank]:
    """Decomposes the errors in a block of a few of the output's matrices. Empty unless all have low rank."""
    failure, op = op_slice.failure, op_slice.whole.op
    if type(op) not in (Matmul, Gemm, MulMat) or failure.index is not None or len(failure.shape) < 2:
        return []
    height, width = failure.shape[-2:]
    side = min(_LONGEST_SIDE, 4 * MAX_TERMS // (op.dot_length(op_slice.whole.types) or 1))
    rows, columns = (random_subset(np.arange(size), side) for size in (height, width))
    matrices = random_subset(sorted_unique(failure.elements.numbers // (height * width)), _MATRICES)
    found = [
        _low_rank_part(failure, (matrix * height + rows[:, None]) * width + columns) for matrix in matrices
    ]
    return list(filter(None, found)) if all(found) else []


def unknown_terms(op_slice: OpSlice, blocks: list[LowRank]) -> Finding | None:
    """Whatever lay past a product's operands, each term read from there adds one outer product to it."""
    counts = {block.left.shape[1] for block in blocks}
    if len(counts) > 1 or not all(_comes_from_outside(op_slice, block) for block in blocks):
        return None
    count, length, failure = (
        counts.pop(),
        op_slice.whole.op.dot_length(op_slice.whole.types),
        op_slice.failure,
    )
    sample_size = sum(block.numbers.size for block in blocks)
    clause = (
        f"the errors are those of {counted(count, 'term')} from past the operands' {length:,}: "
        f"they have rank {count} and a term's size, and match none of the operands' own"
    )
    return finding("extra_term", clause, None if sample_size == failure.actual.size else sample_size)


def _low_rank_part(failure: Failure, numbers: Array) -> LowRank | None:
    """The errors' largest singular values, if a few stand above the noise and six times above the rest."""
    elements = failure.at(numbers.ravel())
    errors = (elements.actual - elements.reference).reshape(numbers.shape)
    scaled = errors / _rms(elements.allowance)
    # A few wrong rows or columns have a low rank too.
    if min(numbers.shape) < 4 or not np.isfinite(scaled).all() or np.mean(elements.excess > 1) < 1 / 3:
        return None
    left, sizes, right = np.linalg.svd(scaled, full_matrices=False)
    # Random errors of one allowance each have no larger singular value than this.
    rank = int(np.count_nonzero(sizes > sum(map(math.sqrt, numbers.shape))))
    if not 0 < rank <= min(numbers.shape) // 2 or sizes[rank - 1] < 6 * sizes[rank]:
        return None
    angle_noise = 1e-3 + 2 * sizes[rank] / sizes[rank - 1]
    return LowRank(numbers, left[:, :rank], right[:rank].T, angle_noise, _rms(errors) / math.sqrt(rank))


def _comes_from_outside(op_slice: OpSlice, block: LowRank) -> bool:
    """Whether the errors have a term's size, yet line up with none of the operands' own rows or columns.

    A fault in one of the sum's own terms would lie along one of that term's factors.
    """
    shape = op_slice.failure.shape
    for line, space in ((block.numbers[:, 0], block.left), (block.numbers[0], block.right)):
        call = select_elements(np.unravel_index(line, shape), shape, op_slice.whole)
        own = np.hstack([widen(call.inputs[name]).reshape(len(line), -1) for name in "ab"])
        outside = _share_outside(own, space)
        # Terms that are paired in the wrong order leave the difference of two factors.
        nearest = own[:, np.argsort(outside)[:_PAIRED]]
        differences = (nearest[:, :, None] - nearest[:, None, :]).reshape(len(line), -1)
        if np.any(outside < block.angle_noise) or np.any(
            _share_outside(differences, space) < block.angle_noise
        ):
            return False
    term = _rms(op_slice.wide["a"]) * _rms(op_slice.wide["b"]) * _gain(op_slice)
    return bool(1 / _TERM_SIZE_RATIO < block.size / term < _TERM_SIZE_RATIO)


def _share_outside(vectors: Array, space: Array) -> Array:
    """The share of each column of `vectors` that lies outside `space`. NaN for a column of zeros."""
    return np.asarray(
        np.linalg.norm(vectors - space @ (space.T @ vectors), axis=0) / np.linalg.norm(vectors, axis=0)
    )


def _gain(op_slice: OpSlice) -> float:
    scales = [
        _rms(x) for name, x in op_slice.wide.items() if name in ("scale_a", "scale_b", "scale_d", "alpha_vec")
    ]
    return abs(getattr(op_slice.op, "alpha", 1)) * math.prod(scales)


def _rms(values: Array) -> np.float64:
    return np.float64(np.sqrt(np.mean(values**2)))


def _summed_axes(call: OpWithInputs) -> dict[str, int]:
    op = call.op
    if isinstance(op, Gemm):
        return {"a": -2 if op.trans_a else -1, "b": -1 if op.trans_b else -2}
    if isinstance(op, Matmul | MulMat):
        return {"a": -1, "b": -2 if isinstance(op, Matmul) and call.inputs["b"].ndim > 1 else -1}
    return {"x": getattr(op, "axis", -1)} if isinstance(op, Sum | SumRows | Mean | Softmax | RmsNorm) else {}


def _storage(x: Array, axis: int) -> tuple[Array, Array, int]:
    """The array that `x` is a view of, the place in it after each line along `axis`, and the stride."""
    owner = x
    while isinstance(owner.base, np.ndarray) and owner.base.dtype == x.dtype:
        owner = owner.base
    if not owner.flags.forc:
        owner = x = np.ascontiguousarray(x)
    strides = [stride // x.itemsize for stride in x.strides]
    places: list[Array] = list(np.indices(x.shape, sparse=True))
    places[axis] = np.full((1,) * x.ndim, x.shape[axis])
    start = (x.ctypes.data - owner.ctypes.data) // x.itemsize
    return owner.ravel("K"), np.asarray(start + sum(map(np.multiply, places, strides))), strides[axis]
