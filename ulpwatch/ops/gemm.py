"""Tensile's GEMM with its epilogue. docs/reference/tensile.md gives the steps.

Besides the float64 reference it has a working reference, in the kernel's compute type. That takes a fast path
(BLAS in float32) where Tensile would, and otherwise adds the products with k ascending.
"""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic, Precision
from ulpwatch.error_model.products import product_budget
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BudgetedOp, InputAxes, Op, ReferenceRequest, Types, last_axes
from ulpwatch.ops.gemm_params import GEMM_ACTIVATIONS, VECTORS, GemmParams
from ulpwatch.ops.matmul import PRODUCT_TILE_ELEMENTS
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import (
    DTYPES,
    Array,
    DType,
    Index,
    Shape,
    Tensors,
    dtype_of,
    is_complex,
    is_integer,
    widen,
)
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.tensors.rounding import round_to

_FAST_DTYPES = ("float32", "float16", "bfloat16")
_GENERAL_PATH_ONLY = {"scale_c", "scale_d", "e", "amax"}
# Sums are built up in strips that stay in the cache.
_SUMS_AT_ONCE = 2**16

Multiply = Callable[[Array, Array], Array]

_TERMS_AT_ONCE = 2**22
_UNNARROWED = Precision()


class Gemm(GemmParams, BudgetedOp):
    name = "gemm"
    # Whether the fast path can compute this output. The further outputs cannot use it.
    has_fast_path: ClassVar[bool] = True
    # The epilogue holds about as much as the product.
    tile_elements: ClassVar[int] = PRODUCT_TILE_ELEMENTS // 2

    def further_outputs(self) -> dict[str, Op]:
        return {"e": _Auxiliary(**dict(self)), "amax": _Amax(**dict(self))}

    def reference(self, x: Tensors) -> Array:
        return self._solve(x, np.result_type(*x.values()), np.matmul)

    def working_reference(self, inputs: Tensors, request: ReferenceRequest) -> Array:
        if self.takes_fast_path(inputs, request):
            whole = self._solve(inputs, DTYPES["float32"], np.matmul)
            return round_to(whole if request.index is None else whole[request.index], request.dtype)
        compute = self.compute_type({name: TensorType.of(x) for name, x in inputs.items()}, request.precision)
        if request.index is None:
            result = self._solve(inputs, compute, _ascending_product, request.precision)
        else:
            result = self._solve_at(inputs, request.index, compute, request.precision)
        return round_to(result, request.dtype)

    def takes_fast_path(self, inputs: Tensors, request: ReferenceRequest) -> bool:
        shape = self.product_shape(inputs["a"].shape, inputs["b"].shape)
        return (
            self.has_fast_path
            and self.fast_path
            and fast_path_is_eligible(inputs, shape, request)
            and _fast_path_is_worthwhile(request.elements_to_validate, math.prod(shape))
        )

    def at(self, inputs: Tensors, index: Index) -> tuple[Op, Tensors] | None:
        return self._as_batch_of_elements(inputs, index)

    def input_axes(self, types: Types) -> InputAxes | None:
        batch = last_axes(max(len(types[name].shape) for name in "ab") - 2, 2)
        return {
            "a": (*batch, None, -2) if self.trans_a else (*batch, -2, None),
            "b": (*batch, -1, None) if self.trans_b else (*batch, None, -1),
            "c": (*batch, -2, -1),
        } | {name: (*batch, self._axis(name)) for name in VECTORS}

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        _, budget = self._activated_with_budget(x, arithmetic)
        if "scale_d" not in x:
            return budget
        return budget.times(np.abs(x["scale_d"])) + Budget(arithmetic=arithmetic.u * np.abs(reference))

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        terms = self.aligned(x)
        if "bias" in terms and not is_complex(np.result_type(*x.values())):
            sums, budget = self._linear_with_budget({n: x[n] for n in x if n != "bias"}, arithmetic)
            rounded = arithmetic.round_output(sums, 2 * budget.noise)
            low, high = (
                self._finish(rounded.values + way * rounded.slack + terms["bias"], terms) for way in (-1, 1)
            )
            yield Emulation(at(low + high) / 2, at(np.abs(high - low)) / 2)

    def _as_batch_of_elements(self, inputs: Tensors, index: Index) -> tuple["Gemm", Tensors]:
        """Each element as a 1 x 1 problem of its own, all in one batch."""
        shape = self.product_shape(inputs["a"].shape, inputs["b"].shape)
        *batch, rows, columns = index
        a, b = (np.broadcast_to(x, shape[:-2] + x.shape[-2:]) for x in self.matrices(inputs))
        picked = {"a": a[(*batch, rows)][:, None, :], "b": b.mT[(*batch, columns)][:, :, None]}
        for name, values in self.aligned(inputs).items():
            each = np.broadcast_to(values, shape)[index][:, None]
            picked[name] = each[:, None] if name == "c" else each
        picked |= {name: inputs[name] for name in ("scale_c", "scale_d") if name in inputs}
        return self.model_copy(update={"trans_a": False, "trans_b": False}), picked

    def _solve_at(self, inputs: Tensors, index: Index, compute: DType, precision: Precision) -> Array:
        result = np.empty(len(index[0]), compute)
        step = max(1, _TERMS_AT_ONCE // max(1, self.matrices(inputs)[0].shape[-1]))
        for first in range(0, len(result), step):
            part = slice(first, first + step)
            op, operands = self._as_batch_of_elements(inputs, tuple(axis[part] for axis in index))
            result[part] = op._solve(operands, compute, _ascending_product, precision).ravel()
        return result

    def _solve(
        self, x: Tensors, compute: DType, multiply: Multiply, precision: Precision = _UNNARROWED
    ) -> Array:
        terms = {name: _to_compute_type(values, compute) for name, values in self.aligned(x).items()}
        product = self._factor(terms, compute) * self._sums(x, compute, multiply, precision)
        if "alpha_vec" in terms:
            product = product * terms["alpha_vec"]
        return self._finish(sum(self._addends(terms, compute), product), terms)

    def _sums(self, x: Tensors, compute: DType, multiply: Multiply, precision: Precision) -> Array:
        if not self.alpha:
            return np.zeros(self.product_shape(x["a"].shape, x["b"].shape), compute)
        a, b = (_to_compute_type(_narrow_operand(matrix, precision), compute) for matrix in self.matrices(x))
        if is_complex(compute):
            a, b = a.conj() if self.conj_a else a, b.conj() if self.conj_b else b
        return multiply(a, b)

    def _factor(self, terms: Tensors, compute: DType) -> Array:
        return _times(_constant(self.alpha, compute), terms, "scale_a", "scale_b")

    def _addends(self, terms: Tensors, compute: DType) -> list[Array]:
        beta = self.beta_given("c" in terms)
        kept = [_times(_constant(beta, compute), terms, "c", "scale_c")] if beta else []
        return kept + ([terms["bias"]] if "bias" in terms else [])

    def _finish(self, before: Array, terms: Tensors) -> Array:
        return _times(self._activate(before), terms, "scale_d")

    def _activate(self, before: Array) -> Array:
        if self.activation == "none":
            return before
        p, q = (float(round_to(np.array(value), before.dtype)) for value in self.arguments)
        return round_to(GEMM_ACTIVATIONS[self.activation].function(widen(before), p, q), before.dtype)

    def _activated_with_budget(self, x: Tensors, arithmetic: Arithmetic) -> tuple[Array, Budget]:
        before, budget = self._linear_with_budget(x, arithmetic)
        if self.activation == "none":
            return before, budget
        activation = GEMM_ACTIVATIONS[self.activation]
        return self._activate(before), activation.budget(before, budget, *self.arguments, arithmetic)

    def _linear_with_budget(self, x: Tensors, arithmetic: Arithmetic) -> tuple[Array, Budget]:
        """The value that enters the activation, and its error."""
        wide, terms = np.result_type(*x.values()), self.aligned(x)
        factor, addends = _times(self._factor(terms, wide), terms, "alpha_vec"), self._addends(terms, wide)
        product = factor * self._sums(x, wide, np.matmul, _UNNARROWED)
        added, gain = sum(np.abs(addend) for addend in addends), np.abs(factor)
        a, b = self.matrices(x)
        steps = (a.shape[-1] * bool(self.alpha) + len(addends)) * (4 if is_complex(wide) else 1)
        scaling = (2 + len(addends) / 2) * arithmetic.u * (np.abs(product) + added)
        budget = Budget(arithmetic=scaling + steps * arithmetic.underflow / 2)
        if self.alpha:
            a, b = a.conj() if self.conj_a else a, b.conj() if self.conj_b else b
            # A kernel may start its accumulator from the addends.
            start = np.where(gain > 0, added / gain, 0.0)
            budget += product_budget(a, b, arithmetic, start, bool(np.all(gain == 1))).times(gain)
        total = sum(addends, product)
        if "bias" in terms and not is_complex(wide):
            # In x @ w + b, the product is stored in the output's dtype before the bias is added.
            budget += arithmetic.output_rounding(total - terms["bias"])
        return total, budget


class _Auxiliary(Gemm):
    """E: the value that enters the activation."""

    has_fast_path: ClassVar[bool] = False

    def further_outputs(self) -> dict[str, Op]:
        return {}

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        return self._linear_with_budget(x, arithmetic)[1]

    def _finish(self, before: Array, terms: Tensors) -> Array:
        return before


class _Amax(Gemm):
    """The largest magnitude that leaves the activation, NaNs aside."""

    has_fast_path: ClassVar[bool] = False

    def further_outputs(self) -> dict[str, Op]:
        return {}

    def output_shape(self, types: Types) -> Shape:
        super().output_shape(types)
        if any(is_complex(tensor.dtype) for tensor in types.values()):
            raise InputError("amax is defined for real numbers only")
        return (1,)

    def at(self, inputs: Tensors, index: Index) -> None:
        return None

    def input_axes(self, types: Types) -> None:
        return None

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        # Any element within its allowance of the largest may be the kernel's largest.
        values, budget = self._activated_with_budget(x, arithmetic)
        sizes = np.abs(values)
        likely, worst = (
            (_largest(sizes + 2 * noise) - _largest(sizes)) / 2
            for noise in (budget.noise, budget.noise + budget.parts.get("reserve", 0.0))
        )
        return Budget(arithmetic=likely, reserve=worst - likely)

    def _solve_at(self, inputs: Tensors, index: Index, compute: DType, precision: Precision) -> Array:
        return self._solve(inputs, compute, _ascending_product, precision)[index]

    def _finish(self, before: Array, terms: Tensors) -> Array:
        return _largest(np.abs(widen(self._activate(before))))


def fast_path_is_eligible(inputs: Tensors, shape: Shape, request: ReferenceRequest) -> bool:
    """Whether the fast path can take this problem. `request.strides` names any further outputs."""
    dtypes = [request.dtype, *(inputs[name].dtype for name in "abc" if name in inputs)]
    shapes = {"a": inputs["a"].shape, "b": inputs["b"].shape, "out": shape}
    a, b, out = (_unit_strides(shapes[name], request.strides.get(name, ())) for name in shapes)
    return (
        all(dtype.name in _FAST_DTYPES for dtype in dtypes)
        and request.precision.inputs is None
        and inputs["a"].ndim == 3
        and _GENERAL_PATH_ONLY.isdisjoint([*inputs, *request.strides])
        and any(a)
        and any(b)
        and any(out[:1])
    )


def _unit_strides(shape: Shape, strides: tuple[int, ...]) -> list[bool]:
    """For the rows and the columns. An axis of size 1 counts, since libraries give it any stride."""
    return [1 in pair for pair in zip(shape[-2:], strides[-2:], strict=False)]


def _fast_path_is_worthwhile(elements_to_validate: int, size: int) -> bool:
    """Whether so many elements are checked that computing all of them at once is quicker."""
    return elements_to_validate == -1 or 5 * elements_to_validate >= size


def _to_compute_type(values: Array, compute: DType) -> Array:
    return values.astype(compute, copy=False) if is_integer(compute) else round_to(values, compute)


def _narrow_operand(operand: Array, precision: Precision) -> Array:
    """A float32 or complex64 operand as a narrower matrix unit sees it."""
    if precision.inputs in (None, "3xtf32") or operand.dtype.name not in ("float32", "complex64"):
        return operand
    parts = np.ascontiguousarray(operand, dtype_of(operand)).view(np.float32)
    if precision.inputs == "tf32":
        parts = (parts.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    else:
        parts = round_to(parts, DTYPES[str(precision.inputs)]).astype(np.float32)
    return parts.view(dtype_of(operand))


def _ascending_product(a: Array, b: Array) -> Array:
    """a @ b with k ascending, and every product and partial sum rounded to their dtype."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    sums = np.zeros((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    columns = np.ascontiguousarray(np.moveaxis(a, -1, 0))[..., None]
    rows = np.ascontiguousarray(np.moveaxis(b, -2, 0))[..., None, :]
    height = max(1, _SUMS_AT_ONCE // max(1, sums[..., :1, :].size))
    for first in range(0, a.shape[-2], height):
        strip = sums[..., first : first + height, :]
        for column, row in zip(columns[..., first : first + height, :], rows, strict=True):
            strip += column * row
    return sums


def _largest(magnitudes: Array) -> Array:
    return asarray(np.fmax.reduce(magnitudes.ravel(), initial=0.0, keepdims=True))


def _constant(value: complex, compute: DType) -> Array:
    return np.array(value, compute) if is_complex(compute) else round_to(np.array(value.real), compute)


def _times(value: Array, terms: Tensors, *names: str) -> Array:
    """`value` multiplied in turn by those of the named terms that are present."""
    for name in names:
        if name in terms:
            value = value * terms[name]
    return value
