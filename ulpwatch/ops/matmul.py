"""Matrix products: NumPy's matmul, and ggml's mul_mat and mul_mat_id."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from ulpwatch.error_model.budget import Budget
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.products import product_budget
from ulpwatch.errors import InputError
from ulpwatch.ops.base import (
    BudgetedOp,
    InputAxes,
    Op,
    Types,
    broadcast,
    checked_indices,
    last_axes,
    repeats_into,
    with_rank,
)
from ulpwatch.tensors.arrays import zeros
from ulpwatch.tensors.dtypes import Array, Index, Shape, Tensors

# A region of the output, and the two matrices whose product fills it.
Products = Iterator[tuple[tuple[int | Array, ...], Array, Array]]


# Large, since each tile examines its rows and columns anew.
PRODUCT_TILE_ELEMENTS = 2**23


def product_axes(a: Shape, b: Shape) -> dict[str, tuple[int | None, ...]]:
    """The `InputAxes` of a @ b, for operands of these shapes."""
    batch = last_axes(max(len(a), len(b), 2) - 2, (len(a) > 1) + (len(b) > 1))
    return {
        "a": (*batch, -1 - (len(b) > 1), None) if len(a) > 1 else (),
        "b": (*batch, None, -1) if len(b) > 1 else (),
    }


class Matmul(BudgetedOp):
    """a @ b, with NumPy's treatment of batches and vectors."""

    name = "matmul"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    polynomial: ClassVar[bool] = True
    tile_elements: ClassVar[int] = PRODUCT_TILE_ELEMENTS

    def output_shape(self, types: Types) -> Shape:
        a, b = types["a"].shape, types["b"].shape
        if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
            raise InputError(f"matmul needs shapes [..., M, K] and [..., K, N], got {list(a)} and {list(b)}")
        return (*broadcast(a[:-2], b[:-2], "the batch shapes"), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    def dot_length(self, types: Types) -> int:
        return types["a"].shape[-1]

    def reference(self, x: Tensors) -> Array:
        return x["a"] @ x["b"]

    def input_axes(self, types: Types) -> InputAxes:
        return product_axes(types["a"].shape, types["b"].shape)

    def at(self, inputs: Tensors, index: Index) -> tuple[Op, Tensors] | None:
        a, b = inputs["a"], inputs["b"]
        if min(a.ndim, b.ndim) < 2:
            return None
        *batch, rows, columns = index
        a, b = (
            np.broadcast_to(x, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + x.shape[-2:]) for x in (a, b)
        )
        return self, {"a": a[(*batch, rows)][:, None, :], "b": b.mT[(*batch, columns)][:, :, None]}

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        a, b = np.atleast_2d(x["a"]), x["b"] if x["b"].ndim > 1 else x["b"][:, None]
        return product_budget(a, b, arithmetic).reshaped(reference.shape)


class RowProducts(BudgetedOp):
    """The base of ggml's matrix products, in which both operands have K as their last axis."""

    polynomial: ClassVar[bool] = True
    tile_elements: ClassVar[int] = PRODUCT_TILE_ELEMENTS

    def dot_length(self, types: Types) -> int:
        return types["a"].shape[-1]

    @abstractmethod
    def products(self, x: Tensors) -> Products: ...

    def _multiply_all(self, x: Tensors, shape: Shape) -> Array:
        output = zeros(shape, x["a"], np.result_type(x["a"], x["b"]))
        for where, left, right in self.products(x):
            output[where] = left @ right
        return output

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        budget = Budget()
        for where, left, right in self.products(x):
            budget.set_region(where, product_budget(left, right, arithmetic), reference)
        return budget


class MulMat(RowProducts):
    """a [..., M, K] and b [..., N, K] give [..., N, M]. Neighbouring batches of b may share one of a."""

    name = "mul_mat"
    product_rank: ClassVar[int | None] = 2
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
        return self._multiply_all(x, (*x["b"].shape[:-1], x["a"].shape[-2]))

    def products(self, x: Tensors) -> Products:
        a, b = with_rank(x["a"], x["b"].ndim), x["b"]
        for batch in np.ndindex(b.shape[:-2]):
            shared = tuple(i * a.shape[axis] // b.shape[axis] for axis, i in enumerate(batch))
            yield batch, b[batch], a[shared].T

    def input_axes(self, types: Types) -> InputAxes:
        batch = last_axes(len(types["b"].shape) - 2, 2)
        return {"a": (*batch, -1, None), "b": (*batch, -2, None)}

    def at(self, inputs: Tensors, index: Index) -> tuple[Op, Tensors]:
        a, b = with_rank(inputs["a"], inputs["b"].ndim), inputs["b"]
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

    def input_axes(self, types: Types) -> InputAxes:
        return {"a": (-1, None), "b": (-3, None, None), "ids": (-3, None)}

    def index_range(self, name: str, types: Types) -> int:
        return types["a"].shape[0]

    def check_indices(self, inputs: Tensors) -> None:
        checked_indices(inputs["ids"], len(inputs["a"]), "ids")

    def reference(self, x: Tensors) -> Array:
        return self._multiply_all(x, (*x["ids"].shape, x["a"].shape[1]))

    def products(self, x: Tensors) -> Products:
        a, b = x["a"], x["b"]
        ids = checked_indices(np.asarray(x["ids"]), len(a), "ids")
        for expert in np.unique(ids):
            tokens, slots = np.nonzero(ids == expert)
            yield (tokens, slots), b[tokens, slots % b.shape[1]], a[expert].T
