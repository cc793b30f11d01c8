"""A bounded slice of a problem, on which hypotheses are recomputed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Failure, Points, distinct, spread
from ulpwatch.ops.activations import Glu
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.base import Op, Types, with_rank
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.ops.elementwise import Binary, Unary
from ulpwatch.ops.matmul import Matmul, MulMatId
from ulpwatch.ops.movement import PadReflect1d
from ulpwatch.ops.normalisation import Norm, SoftMax, Softmax
from ulpwatch.ops.reductions import Mean, Reduction, SumRows
from ulpwatch.ops.rope import Rope
from ulpwatch.tensors.dtypes import Array, Index, Shape, Tensors, dtype_of, widen
from ulpwatch.tensors.layout import TensorType

# The most values that one of a crop's inputs holds, and the most elements in its output.
TERMS = 2**18
_ELEMENTS = 2**14


class Call(NamedTuple):
    op: Op
    inputs: Tensors

    @property
    def types(self) -> Types:
        return {name: TensorType.of(x) for name, x in self.inputs.items()}

    @property
    def wide(self) -> Tensors:
        return {name: x if name in self.op.index_inputs else widen(x) for name, x in self.inputs.items()}


@dataclass(frozen=True)
class Crop:
    """`cut` turns `whole` into a smaller call, whose result is the output's elements `numbers`."""

    failure: Failure
    whole: Call
    cut: Callable[[Call], Call]
    numbers: Array

    @cached_property
    def call(self) -> Call:
        return self.cut(self.whole)

    @property
    def op(self) -> Op:
        return self.call.op

    @property
    def inputs(self) -> Tensors:
        return self.call.inputs

    @cached_property
    def wide(self) -> Tensors:
        return self.call.wide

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

    def predict_whole(self, op: Op | None = None, **changed: Array) -> Array:
        """As `predict`, with the change made before the cut."""
        call = self.cut(Call(op or self.whole.op, {**self.whole.inputs, **changed}))
        return self.flat(call.op.reference(call.wide))

    @cached_property
    def _judged(self) -> Array:
        return self.failure.was_judged(self.numbers)


def crop_of(failure: Failure, whole: Call) -> Crop | None:
    """None for a plugin's op, of which nothing is known, and where one element alone needs too much."""
    op, inputs = whole
    if not type(op).__module__.startswith("ulpwatch.ops.") or any(not x.size for x in inputs.values()):
        return None
    if isinstance(op, Softmax | SoftMax | Norm | PadReflect1d | Rope):
        return _rows(failure, whole)
    if isinstance(op, Attention):
        return _queries(failure, whole, op)
    if isinstance(op, Mean | Reduction):
        terms = inputs["x"].size // failure.actual.size
    else:
        terms = op.dot_length(whole.types) or 1
    if terms <= TERMS:
        numbers = failure.points.numbers[failure.points.telling(min(TERMS // terms, _ELEMENTS))]
        cut = partial(elements, np.unravel_index(numbers, failure.shape), failure.actual.shape)
        if isinstance(op, _BY_ELEMENT) or op.at(inputs, np.unravel_index(numbers[:1], failure.shape)):
            return Crop(failure, whole, cut, numbers)
    if max(failure.actual.size, *(x.size for x in inputs.values())) <= _ELEMENTS:
        return Crop(failure, whole, lambda call: call, np.arange(failure.actual.size).reshape(failure.shape))
    return None


_BY_ELEMENT = Unary | Binary | Glu | Reduction | SumRows | Mean | Conv2d | Matmul | MulMatId


def elements(index: Index, shape: Shape, call: Call) -> Call:
    """A call whose flattened result is these elements of an output of that shape."""
    op, x = call
    if isinstance(op, Unary | Binary | Glu):
        return Call(op, {name: np.broadcast_to(values, shape or (1,))[index] for name, values in x.items()})
    if isinstance(op, Reduction):
        return Call(type(op)(), {"x": np.atleast_2d(np.moveaxis(x["x"], op.axis, -1))[index]})
    if isinstance(op, SumRows | Mean):
        return Call(op, {"x": np.atleast_2d(x["x"][index[:-1]])})
    if isinstance(op, Conv2d):
        return _windows(op, x, index)
    if isinstance(op, MulMatId):
        tokens, slots, rows = index
        a, b = x["a"][x["ids"][tokens, slots], rows], x["b"][tokens, slots % x["b"].shape[1]]
        return Call(Matmul(), {"a": a[:, None, :], "b": b[:, :, None]})
    if isinstance(op, Matmul) and min(x["a"].ndim, x["b"].ndim) == 1:
        a, b, zero = x["a"], x["b"], np.zeros_like(index[0])
        index = index if shape else ()
        if b.ndim == 1:
            b, index = b[:, None], (*index, zero)
        if a.ndim == 1:
            a, index = a[None], (*index[:-1], zero, index[-1])
        x = {"a": a, "b": b}
    smaller = op.at(x, index)
    assert smaller is not None
    return Call(*smaller)


def _windows(op: Conv2d, x: Tensors, index: Index) -> Call:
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
    return Call(Matmul(), {"a": a[:, None, :], "b": b[:, :, None]})


def _chosen(failure: Failure, groups: Array, most: int) -> Array:
    """Up to `most` of the groups that the failure's points are in, half of them with a wrong one."""
    wrong = spread(distinct(groups[failure.points.wrong]), (most + 1) // 2)
    others = distinct(groups)
    return distinct(np.concatenate([wrong, spread(others[~np.isin(others, wrong)], most - len(wrong))]))


def _rows(failure: Failure, whole: Call) -> Crop | None:
    shape = failure.shape
    axis = whole.op.axis % len(shape) if isinstance(whole.op, Softmax) else len(shape) - 1
    length, stride = shape[axis], math.prod(shape[axis + 1 :])
    if length > TERMS // 2:
        return None
    numbers = failure.points.numbers
    most = max(1, min(max(2 * _ELEMENTS // length, 8), TERMS // 2 // length))
    starts = _chosen(failure, numbers - numbers // stride % length * stride, most)
    index = list(np.unravel_index(starts, shape))
    del index[axis]
    numbers = starts[:, None] + np.arange(length) * stride
    return Crop(failure, whole, partial(_cut_rows, tuple(index), axis), numbers)


def _cut_rows(index: Index, axis: int, call: Call) -> Call:
    op, x = call
    rows = np.atleast_2d(np.moveaxis(x["x"], axis, -1)[index])
    if isinstance(op, Rope):
        return Call(op, {**x, "x": rows[:, None], "positions": x["positions"][index[-2]]})
    if isinstance(op, SoftMax) and "mask" in x:
        # Each row takes its head's slope along, in its mask.
        mask = with_rank(x["mask"], x["x"].ndim)
        masks = widen(np.atleast_2d(mask[tuple(map(np.mod, index, mask.shape))]))
        slopes = op.slopes(x["x"].shape[-3])[index[-2], None] if len(index) > 1 else op.slopes(1)
        return Call(SoftMax(scale=op.scale), {"x": rows, "mask": masks * slopes})
    return Call(Softmax() if isinstance(op, Softmax) else op, {**x, "x": rows})


def _queries(failure: Failure, whole: Call, op: Attention) -> Crop | None:
    """Some heads, with a run of their queries. Under a mask it starts at the first, to keep its place."""
    q, k, v = _with_heads(whole)
    queries, keys, width = q.shape[-2], k.shape[-2], v.shape[-1]
    widest = max(width, q.shape[-1])
    count = min(queries, TERMS // 2 // keys, 2 * _ELEMENTS // widest)
    if keys * widest > 4 * TERMS or not count:
        return None
    most = max(1, min(TERMS // 2 // (keys * max(count, widest)), 2 * _ELEMENTS // (count * widest)))
    heads = _chosen(failure, failure.points.numbers // (queries * width), most)
    run = slice(queries - count, queries) if op.causal and op.align == "bottom_right" else slice(count)
    numbers = (heads[:, None] * queries + np.arange(queries)[run])[..., None] * width + np.arange(width)
    return Crop(failure, whole, partial(_cut_queries, heads, run), numbers)


def _cut_queries(heads: Array, run: slice, call: Call) -> Call:
    q, k, v = _with_heads(call)
    *batch, head = np.unravel_index(heads, q.shape[:-2])
    shared = (*batch, head * k.shape[-3] // q.shape[-3])
    return Call(call.op, {"q": q[..., run, :][(*batch, head)], "k": k[shared], "v": v[shared]})


def _with_heads(call: Call) -> list[Array]:
    return [with_rank(call.inputs[name], 3) for name in call.op.inputs]
