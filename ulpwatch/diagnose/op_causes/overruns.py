"""Sums that read past the end of their operands."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Failure, distinct, spread
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_slice import TERMS, Call, Crop, elements
from ulpwatch.diagnose.wording import counted, finding
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul, MulMat
from ulpwatch.ops.normalisation import RmsNorm, Softmax
from ulpwatch.ops.reductions import Mean, Sum, SumRows
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, dtype_of, widen

_FURTHEST = 64
_MOST_LINES = 2**21
_LONGEST_SIDE = 96
_MATRICES = 3
_PAIRED = 48
# How far an extra term's size may be from that of the sum's own terms.
_LIKE_A_TERM = 16


class LowRank(NamedTuple):
    """Errors made of a few outer products, each of `size`. `blur` is the noise in their directions."""

    numbers: Array
    left: Array
    right: Array
    blur: float
    size: float


def values_beyond(crop: Crop) -> dict[str, Array]:
    """By operand, what memory holds after the terms of each of the crop's sums. NaN if it is not known."""
    op, inputs = crop.whole
    axes = _summed_axes(crop.whole)
    if not axes or any(
        inputs[name].size > _MOST_LINES * inputs[name].shape[axis] for name, axis in axes.items()
    ):
        return {}
    stores = {name: _storage(inputs[name], axis) for name, axis in axes.items()}
    # Cut as the operands are, the place of each line's end lands beside its terms.
    ends = crop.cut(Call(op, {**inputs, **{name: end for name, (_, end, _) in stores.items()}})).inputs
    beyond = {}
    for name, (memory, _, stride) in stores.items():
        count = min(_FURTHEST, max(inputs[name].shape[axes[name]] - 1, 1))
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


def overrun(crop: Crop, noun: str, count: int, length: int, prediction: Array) -> Iterator[Hypothesis]:
    """Where what lay beyond is not known, the prediction is NaN, and any output fits."""
    points, unknown = crop.points, np.isnan(prediction)
    if np.count_nonzero(points.wrong & unknown) <= points.wrong.sum() / 3:
        clause = (
            f"the output matches {noun} that reads {counted(count, 'term')} past the end of its {length:,}"
        )
        yield Hypothesis(
            "extra_term", clause, np.where(unknown, points.actual, prediction), 3 if count == 1 else 8
        )


def low_rank_errors(crop: Crop) -> list[LowRank]:
    """Of a part of each of some matrices of a product. Empty unless all have such errors."""
    failure, op = crop.failure, crop.whole.op
    if type(op) not in (Matmul, Gemm, MulMat) or failure.index is not None or len(failure.shape) < 2:
        return []
    height, width = failure.shape[-2:]
    side = min(_LONGEST_SIDE, 4 * TERMS // (op.dot_length(crop.whole.types) or 1))
    rows, columns = (spread(np.arange(size), side) for size in (height, width))
    matrices = spread(distinct(failure.points.numbers // (height * width)), _MATRICES)
    found = [_decomposed(failure, (matrix * height + rows[:, None]) * width + columns) for matrix in matrices]
    return list(filter(None, found)) if all(found) else []


def unknown_terms(crop: Crop, blocks: list[LowRank]) -> Finding | None:
    """Whatever lay past a product's operands, each term read from there adds one outer product to it."""
    counts = {block.left.shape[1] for block in blocks}
    if len(counts) > 1 or not all(_is_foreign(crop, block) for block in blocks):
        return None
    count, length, failure = counts.pop(), crop.whole.op.dot_length(crop.whole.types), crop.failure
    examined = sum(block.numbers.size for block in blocks)
    clause = (
        f"the errors are those of {counted(count, 'term')} from past the operands' {length:,}: "
        f"they have rank {count} and a term's size, and match none of the operands' own"
    )
    return finding("extra_term", clause, None if examined == failure.actual.size else examined)


def _decomposed(failure: Failure, numbers: Array) -> LowRank | None:
    points = failure.at(numbers.ravel())
    errors = (points.actual - points.reference).reshape(numbers.shape)
    scaled = errors / _rms(points.unit)
    # A few wrong rows or columns have a low rank too.
    if min(numbers.shape) < 4 or not np.isfinite(scaled).all() or np.mean(points.excess > 1) < 1 / 3:
        return None
    left, sizes, right = np.linalg.svd(scaled, full_matrices=False)
    # Errors of a unit each have no larger singular value than this.
    rank = int(np.count_nonzero(sizes > sum(map(math.sqrt, numbers.shape))))
    if not 0 < rank <= min(numbers.shape) // 2 or sizes[rank - 1] < 6 * sizes[rank]:
        return None
    blur = 1e-3 + 2 * sizes[rank] / sizes[rank - 1]
    return LowRank(numbers, left[:, :rank], right[:rank].T, blur, _rms(errors) / math.sqrt(rank))


def _is_foreign(crop: Crop, block: LowRank) -> bool:
    """A bias lies along a constant, and a fault in one of the sum's own terms along one of its factors."""
    shape = crop.failure.shape
    for line, space in ((block.numbers[:, 0], block.left), (block.numbers[0], block.right)):
        call = elements(np.unravel_index(line, shape), shape, crop.whole)
        own = np.hstack([widen(call.inputs[name]).reshape(len(line), -1) for name in "ab"])
        outside = _share_outside(own, space)
        # Terms that are paired in the wrong order leave the difference of two factors.
        nearest = own[:, np.argsort(outside)[:_PAIRED]]
        differences = (nearest[:, :, None] - nearest[:, None, :]).reshape(len(line), -1)
        if np.any(outside < block.blur) or np.any(_share_outside(differences, space) < block.blur):
            return False
    term = _rms(crop.wide["a"]) * _rms(crop.wide["b"]) * _gain(crop)
    return bool(1 / _LIKE_A_TERM < block.size / term < _LIKE_A_TERM)


def _share_outside(vectors: Array, space: Array) -> Array:
    """NaN for a vector of zeros."""
    return np.asarray(
        np.linalg.norm(vectors - space @ (space.T @ vectors), axis=0) / np.linalg.norm(vectors, axis=0)
    )


def _gain(crop: Crop) -> float:
    scales = [
        _rms(x) for name, x in crop.wide.items() if name in ("scale_a", "scale_b", "scale_d", "alpha_vec")
    ]
    return abs(getattr(crop.op, "alpha", 1)) * math.prod(scales)


def _rms(values: Array) -> np.float64:
    return np.float64(np.sqrt(np.mean(values**2)))


def _summed_axes(call: Call) -> dict[str, int]:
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
