"""The product of quantised matrices. docs/reference/ops.md defines its inputs and params."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import Budget, significand_counts
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.products import product_budget
from ulpwatch.errors import InputError, within
from ulpwatch.ops.base import BudgetedOp, InputAxes, Op, Region, Types, broadcast, cut_along, last_axes
from ulpwatch.ops.block_formats import (
    Block,
    ElementName,
    Packing,
    Quantised,
    ScaleLayout,
    ScaleName,
    Words,
    as_scales,
    check_swizzled,
    grid_of,
    infer_block,
    scale_dtype_of,
    sized_block,
    unswizzled,
)
from ulpwatch.ops.dequantisation import Dequantisation, Way, lean_of
from ulpwatch.ops.matmul import PRODUCT_TILE_ELEMENTS, product_axes
from ulpwatch.tensors.convert import float4_along, is_packed_float4
from ulpwatch.tensors.dtypes import (
    DTYPES,
    Array,
    DType,
    Index,
    Shape,
    Tensors,
    bits_of,
    dtype_of,
    is_complex,
    is_integer,
)
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import Finite

K_AXES = {"a": -1, "b": -2}
_SIDE_INPUTS = ("a_scale", "b_scale", "a_zero", "b_zero", "bias")
_CHECKPOINT_PACKINGS = ("gptq", "gptq_v2", "awq")
_HALVES = (DTYPES["float16"], DTYPES["bfloat16"])


class _Layout(NamedTuple):
    """An operand as it is once unpacked."""

    shape: Shape
    block: Block

    @property
    def grid(self) -> Shape:
        return grid_of(self.shape, self.block)


class ScaledMatmul(BudgetedOp):
    """alpha (a - a_zero) a_scale @ (b - b_zero) b_scale + bias, with a scale and a zero for each block.

    The inputs may be packed and swizzled. All that needs their values follows `decoded_inputs`.
    """

    name = "scaled_matmul"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    optional_inputs: ClassVar[tuple[str, ...]] = _SIDE_INPUTS
    side_inputs: ClassVar[tuple[str, ...]] = _SIDE_INPUTS
    polynomial: ClassVar[bool] = True
    saturates: ClassVar[bool] = True
    tile_elements: ClassVar[int] = PRODUCT_TILE_ELEMENTS // 2
    list_params: ClassVar[tuple[str, ...]] = ("a_block", "b_block")

    a_block: Block | None = None
    b_block: Block | None = None
    alpha: Finite = 1.0
    a_dtype: ElementName | None = None
    b_dtype: ElementName | None = None
    a_packing: Packing | None = None
    b_packing: Packing | None = None
    a_pack_axis: Literal["k", "m"] = "k"
    b_pack_axis: Literal["k", "n"] = "k"
    scale_dtype: ScaleName | None = None
    a_scale_layout: ScaleLayout = "plain"
    b_scale_layout: ScaleLayout = "plain"

    # The dtypes of a and b, which `budget` cannot tell from widened inputs.
    _dtypes: dict[str, DType] = PrivateAttr(default_factory=dict)
    # Of a tile: the whole op's `lean_of`.
    _whole_lean: float | None = PrivateAttr(None)

    def output_shape(self, types: Types) -> Shape:
        if complex_ones := [name for name, x in types.items() if is_complex(x.dtype)]:
            raise InputError("scaled_matmul takes real numbers", complex_ones[0])
        a, b = (layout.shape for layout in self._layouts(types).values())
        shape = (*broadcast(a[:-2], b[:-2], "the batch shapes"), a[-2], b[-1])
        if "bias" in types and not _broadcasts_to(types["bias"].shape, shape):
            raise InputError(
                f"the shape must be [{shape[-1]}], or broadcast to {list(shape)}; "
                f"got {list(types['bias'].shape)}",
                "bias",
            )
        return shape

    def dot_length(self, types: Types) -> int:
        return self._shapes(types)["a"][-1]

    def rescales_every(self, types: Types) -> int | None:
        blocks = [
            x.block[K_AXES[name]] for name, x in self._layouts(types).items() if f"{name}_scale" in types
        ]
        return min((size for size in blocks if size < self.dot_length(types)), default=None)

    def scalars(self, types: Types) -> dict[str, Any]:
        (m, a_k), (b_k, n) = (
            tuple(x if given is None or given[axis] < 0 else given[axis] for axis, x in enumerate(own.block))
            for given, own in zip((self.a_block, self.b_block), self._layouts(types).values(), strict=True)
        )
        return self.model_dump() | {"a_block_m": m, "a_block_k": a_k, "b_block_k": b_k, "b_block_n": n}

    def decoded_inputs(self, inputs: Tensors) -> tuple[Self, Tensors]:
        """The same product with every element unpacked, and every scale and zero in its place on the grid."""
        layouts = self._layouts({name: TensorType.of(x) for name, x in inputs.items()})
        plain = dict(inputs)
        for name, layout in layouts.items():
            plain[name] = self.words(name).unpacked(inputs[name])[tuple(map(slice, layout.shape))]
            if (scale := inputs.get(f"{name}_scale")) is not None:
                plain[f"{name}_scale"] = self._plain_scale(name, scale, layout.grid)
            if (zero := inputs.get(f"{name}_zero")) is not None:
                plain[f"{name}_zero"] = self._plain_zero(name, zero, dtype_of(inputs[name]), layout.grid)
        op = type(self)(a_block=layouts["a"].block, b_block=layouts["b"].block, alpha=self.alpha)
        op._dtypes = {name: dtype_of(plain[name]) for name in self.inputs}
        return op, plain

    def with_float4_axes(self, given: Mapping[str, object], inputs: Tensors) -> Tensors:
        """Unpacks PyTorch's float4 along the declared axis, or along K if only that makes the shapes fit.

        `inputs` are the tensors `given`, unpacked by their strides.
        """
        if any(name not in inputs or inputs[name].ndim < 2 for name in self.inputs):
            return inputs
        packed = [name for name in self.inputs if is_packed_float4(given[name])]
        declared = [name for name in packed if f"{name}_pack_axis" in self.model_fields_set]
        for names in (declared, packed) if packed else ():
            tensors = {**inputs, **{x: float4_along(given[x], self.words(x).axis) for x in names}}
            with suppress(InputError):
                self._shapes({name: TensorType.of(tensors[name]) for name in self.inputs})
                return tensors
        return {**inputs, **{x: float4_along(given[x], self.words(x).axis) for x in declared}}

    def operand(self, name: str, x: Tensors) -> Quantised:
        block = self.a_block if name == "a" else self.b_block
        assert block is not None, "the inputs must be decoded first"
        return Quantised(x[name], x.get(f"{name}_scale"), x.get(f"{name}_zero"), block)

    def reference(self, x: Tensors) -> Array:
        return self.finish(self.operand("a", x).dequantised() @ self.operand("b", x).dequantised(), x)

    def usual_steps(self, x: Tensors) -> Array:
        # NVFP4's alpha is two tensor scales, each of which a kernel may fold into its operand.
        root = abs(self.alpha) ** 0.5
        left, right = (self.operand(name, x).dequantised() * root for name in self.inputs)
        product: Array = left @ right if self.alpha >= 0 else -(left @ right)
        return product + x["bias"] if "bias" in x else product

    def finish(self, sums: Array, x: Tensors) -> Array:
        product = sums if self.alpha == 1 else self.alpha * sums
        return product + x["bias"] if "bias" in x else product

    def at(self, inputs: Tensors, index: Index) -> tuple[Op, Tensors]:
        a, b = self.operand("a", inputs), self.operand("b", inputs)
        batch_shape = np.broadcast_shapes(a.values.shape[:-2], b.values.shape[:-2])
        *batch, rows, columns = index
        picked = {}
        if "bias" in inputs:
            shape = (*batch_shape, a.values.shape[-2], b.values.shape[-1])
            picked["bias"] = np.broadcast_to(inputs["bias"], shape)[index][:, None, None]
        a, b = a.rows(batch_shape, batch, rows), b.transposed().rows(batch_shape, batch, columns).transposed()
        for name, operand in (("a", a), ("b", b)):
            parts = {name: operand.values, f"{name}_scale": operand.scale, f"{name}_zero": operand.zero}
            picked |= {key: x for key, x in parts.items() if x is not None}
        return self.model_copy(update={"a_block": a.block, "b_block": b.block}), picked

    def input_axes(self, types: Types) -> InputAxes:
        axes = product_axes(types["a"].shape, types["b"].shape)
        return axes | {"bias": last_axes(len(axes["a"]))}

    def tile(self, inputs: Tensors, region: Region, shape: Shape) -> tuple[Self, Tensors]:
        """Each row of a and each column of b takes its block's scales along, so a tile may cut a block."""
        x, blocks = dict(super().tile(inputs, region, shape)[1]), {}
        for name, k_axis in K_AXES.items():
            block, axis = self.operand(name, inputs).block, -3 - k_axis
            lines = np.arange(region[axis].start, region[axis].stop) // block[axis]
            for key in {f"{name}_scale", f"{name}_zero"} & x.keys():
                grid = cut_along(x[key], (*last_axes(len(shape) - 2, 2), None, None), region, shape)
                x[key] = grid.take(lines, axis, mode="wrap")
            blocks[f"{name}_block"] = (1, block[1]) if name == "a" else (block[0], 1)
        return self.model_copy(update=blocks), x

    @property
    def needs_survey(self) -> bool:
        return self._weights is not None

    def surveyed(self, tiles: Iterable[tuple[Region, Op, Tensors]], shape: Shape) -> Self:
        axis, means = K_AXES[self._weights or "b"], dict[tuple[Way, bool], Array]()
        for region, op, x in tiles:
            assert isinstance(op, ScaledMatmul)
            lines = tuple(span for number, span in enumerate(region) if number != axis % len(shape))
            left, right = (op.operand(name, x).dequantised() for name in op.inputs)
            for key, sums in op._dequantisation(x, left, right).sums(axis).items():
                means.setdefault(key, np.zeros(np.delete(shape, axis)))[lines] += sums / shape[axis]
        op = self.model_copy()
        op._whole_lean = lean_of(means.values())
        return op

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        a, b = self.operand("a", x), self.operand("b", x)
        left, right, gain = a.dequantised(), b.dequantised(), abs(self.alpha)
        bias = x.get("bias", np.zeros(()))
        product, added = np.abs(reference - bias), np.abs(bias)
        # A kernel may start its accumulator from the bias, and may apply each factor at any step.
        budget = product_budget(left, right, arithmetic, added / gain if gain else 0.0, unscaled=False)
        if a.zero is not None or b.zero is not None:
            budget += _separate_zero_budget(a, b, arithmetic)
        if self._weights is not None:
            budget += self._dequantisation(x, left, right).budget(K_AXES[self._weights], self._whole_lean)
        budget = budget.times(gain) + Budget(arithmetic=arithmetic.u * (3 * product + added))
        budget += self._epilogue_budget(x, product, arithmetic)
        if "intermediate" not in budget.parts or (form := arithmetic.output) is None:
            return budget
        # Those errors can be reached, and may carry a value over a power of two, where steps are longer.
        longer = spacing(np.abs(reference) + 2 * budget.noise, form) - spacing(reference, form)
        return budget + Budget(intermediate=longer / 4)

    def words(self, name: str) -> Words:
        dtype, packing, along = (getattr(self, f"{name}_{key}") for key in ("dtype", "packing", "pack_axis"))
        dtype = dtype or ("uint4" if packing in _CHECKPOINT_PACKINGS else None)
        along_k = along == "k" and packing != "awq"
        axis = K_AXES[name] if along_k else -3 - K_AXES[name]
        return Words(DTYPES[dtype] if dtype else None, packing, axis)

    def words_of(self, name: str, types: Types) -> Words | None:
        """How this input holds its elements, if it is only words to hold them."""
        operand, _, role = name.partition("_")
        if role == "zero":
            return self._zero_words(operand, types[name], types[operand].dtype)
        if role == "scale":
            words = Words(scale_dtype_of(types[name].dtype, self.scale_dtype), "none", -1)
        else:
            words = self.words(name) if name in self.inputs else Words(None, None, -1)
        return words if words.hold(types[name].dtype) else None

    def is_swizzled(self, name: str) -> bool:
        return bool(getattr(self, f"{name}_scale_layout") == "swizzled")

    def _shapes(self, types: Types) -> dict[str, Shape]:
        """The operands' shapes once unpacked. If one ends in a partly filled word, the other gives K."""
        shapes = {}
        for name in self.inputs:
            with within(name):
                if len(types[name].shape) < 2:
                    raise InputError(f"scaled_matmul takes matrices, got {types[name]}")
                shapes[name] = list(self.words(name).unpacked_type(types[name]).shape)
        length = min(shapes[name][axis] for name, axis in K_AXES.items())
        for name, axis in K_AXES.items():
            words = self.words(name)
            if shapes[name][axis] != length and not (words.axis == axis and words.fit(types[name], length)):
                raise InputError(self._mismatch(types, shapes))
        for name, axis in K_AXES.items():
            shapes[name][axis] = length
        return {name: tuple(shape) for name, shape in shapes.items()}

    def _mismatch(self, types: Types, shapes: dict[str, list[int]]) -> str:
        message = (
            f"scaled_matmul needs shapes [..., M, K] and [..., K, N], got {shapes['a']} and {shapes['b']}"
        )
        if any(shapes[name] != list(types[name].shape) for name in shapes):
            return f"{message} after unpacking"
        if any(types[name].dtype.name == "float4_e2m1fn" for name in shapes):
            message += (
                ". PyTorch's float4_e2m1fn_x2 counts as unpacked along its axis of stride 1, unless "
                "a_pack_axis or b_pack_axis names another"
            )
        words = [name for name in shapes if types[name].dtype.kind in "iu"]
        return f"{message}. If {words[-1]} is packed, give {words[-1]}_dtype" if words else message

    def _layouts(self, types: Types) -> dict[str, _Layout]:
        layouts = {}
        for name, shape in self._shapes(types).items():
            layouts[name] = layout = _Layout(shape, self._block(name, shape, types))
            if scale := types.get(f"{name}_scale"):
                with within(f"{name}_scale"):
                    self._check_scale(name, scale, layout)
            if zero := types.get(f"{name}_zero"):
                with within(f"{name}_zero"):
                    self._check_zero(name, zero, types[name].dtype, layout)
        return layouts

    def _block(self, name: str, shape: Shape, types: Types) -> Block:
        if block := getattr(self, f"{name}_block"):
            return sized_block(block, shape)
        source = next((key for key in (f"{name}_scale", f"{name}_zero") if key in types), None)
        if source is None:
            return sized_block((-1, -1), shape)
        if self.is_swizzled(name):
            raise InputError(f"swizzled scales do not show their block; give {name}_block", source)
        if block := infer_block(shape, _as_matrix(name, types[source].shape)):
            return block
        raise InputError(
            f"the shape {list(types[source].shape)} does not show which elements of {name}, {list(shape)}, "
            f"share a value; give {name}_block",
            source,
        )

    def _check_scale(self, name: str, scale: TensorType, layout: _Layout) -> None:
        scale_dtype_of(scale.dtype, self.scale_dtype)
        if self.is_swizzled(name):
            check_swizzled(scale.shape, _lines_first(name, layout.grid))
            return
        shape, grid = _as_matrix(name, scale.shape), layout.grid
        if shape[-2:] != grid[-2:] or not _broadcasts_to(shape, grid):
            block = (getattr(self, f"{name}_block") or layout.block)[::-1]
            other = grid_of(layout.shape, sized_block(block, layout.shape))[-2:]
            hints = {
                other[::-1]: f"Transpose them, and give {name}_block = {list(block)}",
                grid[:-3:-1]: "Transpose them",
                other: f"They fit {name}_block = {list(block)}",
            }
            hint = hints.get(shape[-2:], f"If swizzled, give {name}_scale_layout")
            raise InputError(
                f"{name} is {list(layout.shape)}, so blocks of {list(layout.block)} need {list(grid)} "
                f"scales, not {list(scale.shape)}. {hint}"
            )

    def _check_zero(self, name: str, zero: TensorType, stored: DType, layout: _Layout) -> None:
        shape, grid = _as_matrix(name, zero.shape), layout.grid
        if words := self._zero_words(name, zero, stored):
            unpacked = list(shape)
            unpacked[words.axis] = grid[words.axis] if words.fit(zero, grid[words.axis]) else -1
            shape = tuple(unpacked)
        if not _broadcasts_to(shape, grid):
            raise InputError(
                f"{name} is {list(layout.shape)}, so blocks of {list(layout.block)} need {list(grid)} "
                f"zero points{', packed as the weights are' if words else ''}; got {list(zero.shape)}"
            )

    def _zero_words(self, name: str, zero: TensorType, stored: DType) -> Words | None:
        """GPTQ and AWQ pack their zero points too, and both do so across K."""
        words = self.words(name)
        is_packed = words.packing in _CHECKPOINT_PACKINGS and zero.dtype == stored and len(zero.shape) > 1
        return replace(words, axis=-3 - K_AXES[name]) if is_packed else None

    def _plain_scale(self, name: str, scale: Array, grid: Shape) -> Array:
        scale = as_scales(scale, self.scale_dtype)
        if not self.is_swizzled(name):
            return scale.reshape(_as_matrix(name, scale.shape))
        lines = unswizzled(scale, _lines_first(name, grid))
        return lines if name == "a" else lines.mT

    def _plain_zero(self, name: str, zero: Array, stored: DType, grid: Shape) -> Array:
        words = self._zero_words(name, TensorType.of(zero), stored)
        if words is None:
            return zero.reshape(_as_matrix(name, zero.shape))
        zero = words.unpacked(zero)[..., : grid[-2], : grid[-1]]
        # GPTQ's first format stores each zero point less one.
        return zero.astype(np.int16) + 1 if words.packing == "gptq" else zero

    @property
    def _weights(self) -> str | None:
        """The quantised operand, if the other has 16 bits, to which nearly every kernel converts it."""
        for name, other in ("ab", "ba"):
            dtype = self._dtypes[name]
            if self._dtypes[other] in _HALVES and (is_integer(dtype) or bits_of(dtype) <= 8):
                return name
        return None

    def _dequantisation(self, x: Tensors, left: Array, right: Array) -> Dequantisation:
        name, other = ("a", "b") if self._weights == "a" else ("b", "a")
        half, element = self._dtypes[other], self._dtypes[name]
        return Dequantisation.of(self.operand(name, x), left, right, name == "a", half, element, self.alpha)

    def _epilogue_budget(self, x: Tensors, product: Array, arithmetic: Arithmetic) -> Budget:
        """A 16-bit output may be rounded before a factor that is constant along K, and before the bias."""
        budget, form = Budget(), arithmetic.output
        if form is None or form.bits != 16:
            return budget
        scales = [x[f"{name}_scale"].shape[axis] for name, axis in K_AXES.items() if f"{name}_scale" in x]
        if self._weights is not None and (1 in scales or self.alpha != 1):
            budget += Budget(intermediate=form.unit_roundoff * product / 2)
        if "bias" in x:
            # Rounded sums that get the same bias all round the same way again.
            budget += Budget(significand_counts(np.abs(x["bias"]))) + arithmetic.output_rounding(product)
        return budget


def _separate_zero_budget(a: Quantised, b: Quantised, arithmetic: Arithmetic) -> Budget:
    """For a kernel that sums the values as stored and then subtracts zero * sum(a), which is as large.

    No kernel could afford that cancellation in 16 bits.
    """
    if arithmetic.accumulator.bits < 32:
        return Budget()
    left, right = (replace(x, zero=None).dequantised() for x in (a, b))
    return product_budget(left, right, arithmetic, unscaled=False).as_shared().times(2)


def _as_matrix(name: str, shape: Shape) -> Shape:
    """A vector of scales or zeros has one for each row of a, or each column of b."""
    return (*shape, 1) if len(shape) == 1 and name == "a" else (1,) * (2 - len(shape)) + shape


def _lines_first(name: str, grid: Shape) -> Shape:
    """The grid with K last, as it is swizzled for either operand."""
    return grid if name == "a" else (*grid[:-2], grid[-1], grid[-2])


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
