"""A slice of an op's inputs and output that is small enough to recompute for every hypothesis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Elements, Failure, random_subset, sorted_unique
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

# The most values in one of a slice's inputs, and the most elements in its output.
MAX_TERMS = 2**18
_MAX_ELEMENTS = 2**14

_BY_ELEMENT = Unary | Binary | Glu | Reduction | SumRows | Mean | Conv2d | Matmul | MulMatId


class OpWithInputs(NamedTuple):
    """An op and the tensors to apply it to. `wide` has them in float64, apart from indices."""

    op: Op
    inputs: Tensors

    @property
    def types(self) -> Types:
        return {name: TensorType.of(x) for name, x in self.inputs.items()}

    @property
    def wide(self) -> Tensors:
        return {name: x if name in self.op.index_inputs else widen(x) for name, x in self.inputs.items()}


@dataclass(frozen=True)
class OpSlice:
    """`cut` turns the `whole` op into a smaller one, whose result is the output's elements `numbers`.

    `call`, `op`, `inputs` and `wide` all belong to the smaller one.
    """

    failure: Failure
    whole: OpWithInputs
    cut: Callable[[OpWithInputs], OpWithInputs]
    numbers: Array

    @cached_property
    def call(self) -> OpWithInputs:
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
    def elements(self) -> Elements:
        """The slice's elements that were judged. Every prediction is compared with these."""
        return self.failure.at(self.numbers[self._judged])

    @cached_property
    def raw_actual(self) -> Array:
        """The kernel's output over the whole slice, in the shape of `numbers`."""
        actual = np.atleast_1d(self.failure.actual)
        values = actual[np.unravel_index(self.numbers.ravel(), actual.shape)]
        return np.asarray(values.astype(dtype_of(actual)).reshape(self.numbers.shape))

    @property
    def sample_size(self) -> int | None:
        """The number of `elements`, or None if they are the whole output."""
        return None if len(self.elements) == self.failure.actual.size else len(self.elements)

    def at_elements(self, result: Array) -> Array:
        """Picks the values at `elements` from a result for the whole slice."""
        return np.asarray(np.reshape(result, self.numbers.shape)[self._judged])

    def predict(self, op: Op | None = None, **changed: Array) -> Array:
        """The reference at `elements`, with another op or with some of the slice's inputs replaced."""
        return self.at_elements((op or self.op).reference({**self.wide, **changed}))

    def predict_whole(self, op: Op | None = None, **changed: Array) -> Array:
        """As `predict`, but the replacements are for the whole op, and are cut afterwards."""
        call = self.cut(OpWithInputs(op or self.whole.op, {**self.whole.inputs, **changed}))
        return self.at_elements(call.op.reference(call.wide))

    @cached_property
    def _judged(self) -> Array:
        return self.failure.was_judged(self.numbers)


def slice_op(failure: Failure, whole: OpWithInputs) -> OpSlice | None:
    """A slice around the failure's wrong elements.

    None for a plugin's op, whose structure is unknown, and where a single element needs too many terms.
    """
    op, inputs = whole
    if not type(op).__module__.startswith("ulpwatch.ops.") or any(not x.size for x in inputs.values()):
        return None
    if isinstance(op, Softmax | SoftMax | Norm | PadReflect1d | Rope):
        return _slice_rows(failure, whole)
    if isinstance(op, Attention):
        return _slice_queries(failure, whole, op)
    if isinstance(op, Mean | Reduction):
        terms = inputs["x"].size // failure.actual.size
    else:
        terms = op.dot_length(whole.types) or 1
    if terms <= MAX_TERMS:
        numbers = failure.elements.numbers[
            failure.elements.balanced_subset(min(MAX_TERMS // terms, _MAX_ELEMENTS))
        ]
        cut = partial(select_elements, np.unravel_index(numbers, failure.shape), failure.actual.shape)
        if isinstance(op, _BY_ELEMENT) or op.at(inputs, np.unravel_index(numbers[:1], failure.shape)):
            return OpSlice(failure, whole, cut, numbers)
    if max(failure.actual.size, *(x.size for x in inputs.values())) <= _MAX_ELEMENTS:
        return OpSlice(
            failure, whole, lambda call: call, np.arange(failure.actual.size).reshape(failure.shape)
        )
    return None


def select_elements(index: Index, shape: Shape, call: OpWithInputs) -> OpWithInputs:
    """A smaller op whose flattened result is the elements at `index` of an output of this shape."""
    op, x = call
    if isinstance(op, Unary | Binary | Glu):
        return OpWithInputs(
            op, {name: np.broadcast_to(values, shape or (1,))[index] for name, values in x.items()}
        )
    if isinstance(op, Reduction):
        return OpWithInputs(type(op)(), {"x": np.atleast_2d(np.moveaxis(x["x"], op.axis, -1))[index]})
    if isinstance(op, SumRows | Mean):
        return OpWithInputs(op, {"x": np.atleast_2d(x["x"][index[:-1]])})
    if isinstance(op, Conv2d):
        return _conv_as_dot_products(op, x, index)
    if isinstance(op, MulMatId):
        tokens, slots, rows = index
        a, b = x["a"][x["ids"][tokens, slots], rows], x["b"][tokens, slots % x["b"].shape[1]]
        return OpWithInputs(Matmul(), {"a": a[:, None, :], "b": b[:, :, None]})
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
    return OpWithInputs(*smaller)


def _conv_as_dot_products(op: Conv2d, x: Tensors, index: Index) -> OpWithInputs:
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
    return OpWithInputs(Matmul(), {"a": a[:, None, :], "b": b[:, :, None]})


def _choose_groups(failure: Failure, groups: Array, most: int) -> Array:
    """Up to `most` rows or heads, half of them with a wrong element. `groups` has each element's."""
    wrong = random_subset(sorted_unique(groups[failure.elements.wrong]), (most + 1) // 2)
    others = sorted_unique(groups)
    return sorted_unique(
        np.concatenate([wrong, random_subset(others[~np.isin(others, wrong)], most - len(wrong))])
    )


def _slice_rows(failure: Failure, whole: OpWithInputs) -> OpSlice | None:
    shape = failure.shape
    axis = whole.op.axis % len(shape) if isinstance(whole.op, Softmax) else len(shape) - 1
    length, stride = shape[axis], math.prod(shape[axis + 1 :])
    if length > MAX_TERMS // 2:
        return None
    numbers = failure.elements.numbers
    most = max(1, min(max(2 * _MAX_ELEMENTS // length, 8), MAX_TERMS // 2 // length))
    starts = _choose_groups(failure, numbers - numbers // stride % length * stride, most)
    index = list(np.unravel_index(starts, shape))
    del index[axis]
    numbers = starts[:, None] + np.arange(length) * stride
    return OpSlice(failure, whole, partial(_cut_rows, tuple(index), axis), numbers)


def _cut_rows(index: Index, axis: int, call: OpWithInputs) -> OpWithInputs:
    op, x = call
    if isinstance(op, Rope | SoftMax):
        return OpWithInputs(*op.at_rows(x, index))
    rows = np.atleast_2d(np.moveaxis(x["x"], axis, -1)[index])
    return OpWithInputs(Softmax() if isinstance(op, Softmax) else op, {**x, "x": rows})


def _slice_queries(failure: Failure, whole: OpWithInputs, op: Attention) -> OpSlice | None:
    """Some heads, with a run of their queries, chosen so that a causal mask keeps its alignment."""
    q, k, v = _with_heads(whole)
    queries, keys, width = q.shape[-2], k.shape[-2], v.shape[-1]
    widest = max(width, q.shape[-1])
    count = min(queries, MAX_TERMS // 2 // keys, 2 * _MAX_ELEMENTS // widest)
    if keys * widest > 4 * MAX_TERMS or not count:
        return None
    most = max(1, min(MAX_TERMS // 2 // (keys * max(count, widest)), 2 * _MAX_ELEMENTS // (count * widest)))
    heads = _choose_groups(failure, failure.elements.numbers // (queries * width), most)
    run = slice(queries - count, queries) if op.causal and op.align == "bottom_right" else slice(count)
    numbers = (heads[:, None] * queries + np.arange(queries)[run])[..., None] * width + np.arange(width)
    return OpSlice(failure, whole, partial(_cut_queries, heads, run), numbers)


def _cut_queries(heads: Array, run: slice, call: OpWithInputs) -> OpWithInputs:
    q, k, v = _with_heads(call)
    *batch, head = np.unravel_index(heads, q.shape[:-2])
    shared = (*batch, head * k.shape[-3] // q.shape[-3])
    return OpWithInputs(call.op, {"q": q[..., run, :][(*batch, head)], "k": k[shared], "v": v[shared]})


def _with_heads(call: OpWithInputs) -> list[Array]:
    return [with_rank(call.inputs[name], 3) for name in call.op.inputs]
