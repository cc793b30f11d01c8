"""ggml's matrix products, in which both operands have K as their last axis."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Budgeted, Index, Op, Tensors, Types, checked_indices, padded, repeats_into
from ulpwatch.ops.budget import Budget
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.ops.products import product_budget
from ulpwatch.ops.reductions import Matmul
from ulpwatch.tensors.dtypes import Array, Shape

# A region of the output, and the two matrices whose product fills it.
Products = Iterator[tuple[tuple[int | Array, ...], Array, Array]]


class RowProducts(Budgeted):
    polynomial: ClassVar[bool] = True

    def dot_length(self, types: Types) -> int:
        return types["a"].shape[-1]

    @abstractmethod
    def products(self, x: Tensors) -> Products: ...

    def filled(self, x: Tensors, shape: Shape) -> Array:
        output = np.zeros(shape, np.result_type(x["a"], x["b"]))
        for where, left, right in self.products(x):
            output[where] = left @ right
        return output

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        budget = Budget()
        for where, left, right in self.products(x):
            budget.store(where, product_budget(left, right, arithmetic), reference.shape)
        return budget


class MulMat(RowProducts):
    """a [..., M, K] and b [..., N, K] give [..., N, M]. Neighbouring batches of b may share one of a."""

    name = "mul_mat"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b")

    def output_shape(self, types: Types) -> Shape:
        a, b = types["a"].shape, types["b"].shape
        if not 2 <= len(a) <= len(b) or a[-1] != b[-1] or not repeats_into(a[:-2], b[:-2]):
            raise InputError(
                "mul_mat needs a [..., M, K] and b [..., N, K], with each batch size of a dividing that "
                f"of b; got {list(a)} and {list(b)}"
            )
        return (*b[:-1], a[-2])

    def reference(self, x: Tensors) -> Array:
        return self.filled(x, (*x["b"].shape[:-1], x["a"].shape[-2]))

    def products(self, x: Tensors) -> Products:
        a, b = padded(x["a"], x["b"].ndim), x["b"]
        for batch in np.ndindex(b.shape[:-2]):
            shared = tuple(i * a.shape[axis] // b.shape[axis] for axis, i in enumerate(batch))
            yield batch, b[batch], a[shared].T

    def at(self, inputs: Tensors, index: Index) -> tuple[Op, Tensors]:
        a, b = padded(inputs["a"], inputs["b"].ndim), inputs["b"]
        shared = (i * a.shape[axis] // b.shape[axis] for axis, i in enumerate(index[:-2]))
        return Matmul(), {"a": a[(*shared, index[-1])][:, None, :], "b": b[index[:-1]][:, :, None]}


class MulMatId(RowProducts):
    """A mixture of experts: slot s of token t is a[ids[t, s]] times b[t, s mod its slots]."""

    name = "mul_mat_id"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b", "ids")
    index_inputs: ClassVar[tuple[str, ...]] = ("ids",)

    def output_shape(self, types: Types) -> Shape:
        a, b, ids = (types[name].shape for name in self.inputs)
        fits = (len(a), len(b), len(ids)) == (3, 3, 2) and a[2] == b[2] and b[0] == ids[0]
        if not fits or not repeats_into(b[1:2], ids[1:]):
            raise InputError(
                "mul_mat_id needs a [experts, M, K], b [tokens, slots or a divisor, K] and "
                f"ids [tokens, slots]; got {list(a)}, {list(b)} and {list(ids)}"
            )
        return (*ids, a[1])

    def index_range(self, name: str, types: Types) -> int:
        return types["a"].shape[0]

    def reference(self, x: Tensors) -> Array:
        return self.filled(x, (*x["ids"].shape, x["a"].shape[1]))

    def products(self, x: Tensors) -> Products:
        a, b = x["a"], x["b"]
        ids = checked_indices(x["ids"], len(a), "ids")
        for expert in np.unique(ids):
            tokens, slots = np.nonzero(ids == expert)
            yield (tokens, slots), b[tokens, slots % b.shape[1]], a[expert].T
