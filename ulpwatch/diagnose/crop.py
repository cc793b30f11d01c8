"""A bounded slice of a problem, on which hypotheses are recomputed."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.comparison.assess import Posed
from ulpwatch.diagnose.failure import Failure
from ulpwatch.diagnose.points import Points, distinct, spread
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.base import Index, Op, Tensors
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.ops.elementwise import Binary
from ulpwatch.ops.functions import Unary
from ulpwatch.ops.movement import PadReflect1d
from ulpwatch.ops.normalisation import Norm, Softmax
from ulpwatch.ops.reductions import Matmul, Mean, Sum, SumRows
from ulpwatch.tensors.dtypes import Array, dtype_of, widen

# The most values that one of a crop's inputs holds, and the most elements in its output.
TERMS = 2**18
_ELEMENTS = 2**14


@dataclass(frozen=True)
class Crop:
    """`op` of `inputs` gives the output's elements `numbers`, which have the shape of its result."""

    failure: Failure
    op: Op
    inputs: Tensors
    numbers: Array

    @cached_property
    def wide(self) -> Tensors:
        return {name: x if name in self.op.index_inputs else widen(x) for name, x in self.inputs.items()}

    @cached_property
    def points(self) -> Points:
        return self.failure.at(self.numbers[self._judged])

    @cached_property
    def stored(self) -> Array:
        actual = np.atleast_1d(self.failure.actual)
        values = actual[np.unravel_index(self.numbers.ravel(), actual.shape)]
        return np.asarray(values.astype(dtype_of(actual)).reshape(self.numbers.shape))

    @property
    def examined(self) -> int | None:
        """How many points there are, if they are not the whole output."""
        return None if len(self.points) == self.failure.actual.size else len(self.points)

    def flat(self, result: Array) -> Array:
        """A result of the crop, at its points."""
        return np.asarray(np.reshape(result, self.numbers.shape)[self._judged])

    def predict(self, op: Op | None = None, **changed: Array) -> Array:
        return self.flat((op or self.op).reference({**self.wide, **changed}))

    @cached_property
    def _judged(self) -> Array:
        return self.failure.was_judged(self.numbers)


def crop_of(failure: Failure, posed: Posed) -> Crop | None:
    """None for a plugin's op, of which nothing is known, and where one element alone needs too much."""
    op, inputs, terms = posed.problem.op, posed.inputs, posed.problem.dot_length
    if not type(op).__module__.startswith("ulpwatch.ops.") or any(not x.size for x in inputs.values()):
        return None
    if isinstance(op, Softmax | Norm | PadReflect1d):
        return _rows(failure, op, inputs)
    if isinstance(op, Attention):
        return _queries(failure, op, inputs)
    terms = inputs["x"].shape[-1] if isinstance(op, Mean) else terms
    if (terms or 1) <= TERMS:
        numbers = failure.points.numbers[failure.points.telling(min(TERMS // (terms or 1), _ELEMENTS))]
        if smaller := _elements(op, inputs, np.unravel_index(numbers, failure.shape), failure.actual.shape):
            return Crop(failure, *smaller, numbers)
    if max(failure.actual.size, *(x.size for x in inputs.values())) <= _ELEMENTS:
        return Crop(failure, op, inputs, np.arange(failure.actual.size).reshape(failure.shape))
    return None


def _elements(op: Op, x: Tensors, index: Index, shape: tuple[int, ...]) -> tuple[Op, Tensors] | None:
    if isinstance(op, Unary | Binary):
        return op, {name: np.broadcast_to(values, shape or (1,))[index] for name, values in x.items()}
    if isinstance(op, Sum):
        return Sum(), {"x": np.atleast_2d(np.moveaxis(x["x"], op.axis, -1))[index]}
    if isinstance(op, SumRows | Mean):
        return op, {"x": np.atleast_2d(x["x"][index[:-1]])}
    if isinstance(op, Conv2d):
        return _windows(op, x, index)
    if isinstance(op, Matmul) and min(x["a"].ndim, x["b"].ndim) == 1:
        a, b, zero = x["a"], x["b"], np.zeros_like(index[0])
        index = index if shape else ()
        if b.ndim == 1:
            b, index = b[:, None], (*index, zero)
        if a.ndim == 1:
            a, index = a[None], (*index[:-1], zero, index[-1])
        return op.at({"a": a, "b": b}, index)
    return op.at(x, index)


def _windows(op: Conv2d, x: Tensors, index: Index) -> tuple[Op, Tensors]:
    """Each element as a dot product. The bias is its first term."""
    image, weight = x["x"], x["weight"]
    batch, *place, channel = index
    rows, columns = (
        place[axis][:, None] * op.stride[axis]
        + np.arange(weight.shape[axis + 1]) * op.dilation[axis]
        - op.pad[2 * axis]
        for axis in (0, 1)
    )
    inner_rows, inner_columns = np.clip(rows, 0, image.shape[1] - 1), np.clip(columns, 0, image.shape[2] - 1)
    windows = image[batch[:, None, None], inner_rows[:, :, None], inner_columns[:, None, :]]
    windows[(rows != inner_rows)[:, :, None] | (columns != inner_columns)[:, None, :]] = 0
    a, b = windows.reshape(len(batch), -1), weight[channel].reshape(len(batch), -1)
    if "bias" in x:
        bias = np.broadcast_to(x["bias"], weight.shape[:1])[channel, None]
        b = b if bias.dtype == b.dtype else widen(b)
        a, b = np.hstack([np.ones_like(a[:, :1]), a]), np.hstack([bias.astype(b.dtype), b])
    return Matmul(), {"a": a[:, None, :], "b": b[:, :, None]}


def _chosen(failure: Failure, groups: Array, most: int) -> Array:
    """Up to `most` of the groups that the failure's points are in, half of them with a wrong one."""
    wrong = spread(distinct(groups[failure.points.wrong]), (most + 1) // 2)
    others = distinct(groups)
    return distinct(np.concatenate([wrong, spread(others[~np.isin(others, wrong)], most - len(wrong))]))


def _rows(failure: Failure, op: Op, inputs: Tensors) -> Crop | None:
    shape = failure.shape
    axis = op.axis % len(shape) if isinstance(op, Softmax) else len(shape) - 1
    length, stride = shape[axis], math.prod(shape[axis + 1 :])
    if length > TERMS // 2:
        return None
    numbers = failure.points.numbers
    most = max(1, min(max(2 * _ELEMENTS // length, 8), TERMS // 2 // length))
    starts = _chosen(failure, numbers - numbers // stride % length * stride, most)
    index = list(np.unravel_index(starts, shape))
    del index[axis]
    rows = np.atleast_2d(np.moveaxis(inputs["x"], axis, -1)[tuple(index)])
    op = Softmax() if isinstance(op, Softmax) else op
    return Crop(failure, op, {**inputs, "x": rows}, starts[:, None] + np.arange(length) * stride)


def _queries(failure: Failure, op: Attention, inputs: Tensors) -> Crop | None:
    """Some heads, with a run of their queries. Under a mask it starts at the first, to keep its place."""
    q, k, v = (inputs[name] if inputs[name].ndim > 2 else inputs[name][None] for name in op.inputs)
    queries, keys, width = q.shape[-2], k.shape[-2], v.shape[-1]
    widest = max(width, q.shape[-1])
    count = min(queries, TERMS // 2 // keys, 2 * _ELEMENTS // widest)
    if keys * widest > 2 * TERMS or not count:
        return None
    most = max(1, min(TERMS // 2 // (keys * max(count, widest)), 2 * _ELEMENTS // (count * widest)))
    heads = _chosen(failure, failure.points.numbers // (queries * width), most)
    *batch, head = np.unravel_index(heads, q.shape[:-2])
    shared = (*batch, head * k.shape[-3] // q.shape[-3])
    run = slice(queries - count, queries) if op.causal and op.align == "bottom_right" else slice(count)
    numbers = (heads[:, None] * queries + np.arange(queries)[run])[..., None] * width + np.arange(width)
    return Crop(failure, op, {"q": q[..., run, :][(*batch, head)], "k": k[shared], "v": v[shared]}, numbers)
