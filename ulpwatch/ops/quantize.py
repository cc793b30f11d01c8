"""The op `quantize`: its params, and the shapes and storage of its outputs.

It has no reference of its own, since the right values depend on the scale that the kernel chose.
`quantisation` judges the outputs together.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NoReturn

from pydantic import Field

from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.errors import InputError
from ulpwatch.ops.base import BoundOp, Op, Types
from ulpwatch.ops.block_formats import (
    Block,
    ElementName,
    ScaleLayout,
    ScaleName,
    Words,
    as_scales,
    check_swizzled,
    grid_of,
    scale_dtype_of,
    sized_block,
    swizzled_size,
    unswizzled,
)
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, Shape, Tensors, bits_of, is_integer
from ulpwatch.tensors.layout import TensorType
from ulpwatch.validation import AnyCase, Finite, NonNegative

Recipe = Literal["absmax", "minmax", "floor", "ceil", "even", "rceil"]


class Quantize(Op):
    """Turns x into values `out` and a `scale` for each block, so that x is near (out - zero) * scale."""

    name = "quantize"
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    optional_inputs: ClassVar[tuple[str, ...]] = ("tensor_scale",)
    side_inputs: ClassVar[tuple[str, ...]] = ("tensor_scale",)
    list_params: ClassVar[tuple[str, ...]] = ("block",)

    block: Block = (1, -1)
    recipe: Annotated[Recipe, AnyCase] | None = None
    qmax: Annotated[Finite, Field(gt=0)] | None = None
    min_scale: NonNegative | None = None
    out_dtype: ElementName | None = None
    packing: Annotated[Literal["low_first", "high_first", "none", "awq"], AnyCase] | None = None
    pack_axis: Literal[-1, -2] = -1
    scale_dtype: ScaleName | None = None
    scale_layout: ScaleLayout = "plain"

    def further_outputs(self) -> dict[str, Op]:
        return dict.fromkeys(("scale", "zero", "tensor_scale"), self)

    def output_shape(self, types: Types) -> Shape:
        """The shape of `out` in bytes, if it is packed."""
        x = types["x"]
        if x.dtype not in FORMATS or not x.size or len(x.shape) < -self.pack_axis:
            raise InputError(
                f"quantize takes floats, with an axis {self.pack_axis} to work along; got {x}", "x"
            )
        if "tensor_scale" in types and types["tensor_scale"].size != 1:
            raise InputError(f"expected one number, got {types['tensor_scale']}", "tensor_scale")
        shape = list(x.shape)
        if self.out_dtype and not self.words.is_spread:
            shape[self.pack_axis] = -(-shape[self.pack_axis] * bits_of(DTYPES[self.out_dtype]) // 8)
        return tuple(shape)

    def reference(self, x: Tensors) -> NoReturn:
        raise InputError("the outputs of quantize can only be judged together")

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> float:
        return 0.0

    def scalars(self, types: Types) -> dict[str, Any]:
        sizes = zip(self.block, as_matrices(types["x"].shape)[-2:], strict=True)
        rows, columns = (size if extent == -1 else extent for extent, size in sizes)
        return self.model_dump() | {"block_rows": rows, "block_columns": columns}

    @property
    def words(self) -> Words:
        return Words(DTYPES[self.out_dtype] if self.out_dtype else None, self.packing, self.pack_axis)

    def grid(self, x: Shape) -> Shape:
        """The shape of the scales. A tensor that is one block has one scale, whatever its batch axes."""
        shape = as_matrices(x)
        return (1, 1) if self.block == (-1, -1) else grid_of(shape, sized_block(self.block, shape))

    def decoded(self, name: str, stored: Array, x: Shape) -> Array:
        """An output with its elements unpacked, or its scales in their places on the grid."""
        if name == "out":
            return self.words.unpacked(stored)[tuple(map(slice, x))]
        if name != "scale":
            return stored
        stored = as_scales(stored, self.scale_dtype)
        return unswizzled(stored, self.grid(x)) if self.scale_layout == "swizzled" else stored


@dataclass(frozen=True)
class BoundQuantize(BoundOp):
    """One output of a quantiser. `output_shape` is only its default: words and scales come in many shapes."""

    op: Quantize
    output: str

    def check_output(self, output: TensorType) -> None:
        x = self.types["x"].shape
        if self.output == "out":
            self._check_values(output, x)
            return
        dtype = scale_dtype_of(output.dtype, self.op.scale_dtype) if self.output == "scale" else output.dtype
        if dtype not in FORMATS and not (self.output == "zero" and is_integer(dtype)):
            raise InputError(f"{self.output} cannot be {dtype.name}")
        if self.output == "scale" and self.op.scale_layout == "swizzled":
            check_swizzled(output.shape, self.op.grid(x))
        elif _without_ones(output.shape) != _without_ones(self.output_shape):
            other = self.op.model_copy(update={"block": self.op.block[::-1]})
            hint = f". That fits block = {list(other.block)}" if other.grid(x) == output.shape else ""
            raise InputError(
                f"with block = {list(self.op.block)}, {self.output} has shape {list(self.output_shape)}, "
                f"not {list(output.shape)}{hint}"
            )

    def _check_values(self, output: TensorType, x: Shape) -> None:
        words, shape = self.op.words, list(output.shape)
        if len(shape) == len(x) and words.fit(output, x[words.axis]):
            shape[words.axis] = x[words.axis]
        elif words.hold(output.dtype):
            raise InputError(f"{output} does not hold {list(x)} values, packed along axis {words.axis}")
        if tuple(shape) != x:
            hint = ". If it is packed, give out_dtype" if output.dtype.kind in "iu" else ""
            raise InputError(f"out has the shape of x, {list(x)}, not {shape}{hint}")
        dtype = words.unpacked_type(output).dtype
        if dtype.name in ("bool", "float8_e8m0fnu") or bits_of(dtype) > (16 if is_integer(dtype) else 8):
            raise InputError(
                f"quantize gives floats of up to 8 bits or integers of up to 16, not {dtype.name}"
            )


def bind_quantize(main: BoundOp, op: Quantize, names: Collection[str]) -> dict[str, BoundOp]:
    """A bound op for each of these outputs, which must be enough to dequantise by."""
    if "scale" not in names and ("tensor_scale" not in main.types or len(names) > 1):
        raise InputError("quantize needs the output 'scale' too, or else a given 'tensor_scale' alone")
    if "tensor_scale" in names and "tensor_scale" in main.types:
        raise InputError("tensor_scale is an input or an output, but not both")
    if op.recipe == "minmax" and "zero" not in names:
        raise InputError("the recipe \"minmax\" needs the output 'zero'")
    grid = op.grid(main.types["x"].shape)
    swizzled = (math.prod(grid[:-2]) * swizzled_size(*grid[-2:]),)
    shapes = {"out": main.output_shape, "zero": grid, "tensor_scale": (1,)}
    shapes["scale"] = swizzled if op.scale_layout == "swizzled" else grid
    return {name: BoundQuantize(op, main.types, main.precision, shapes[name], name) for name in names}


def as_matrices(shape: Shape) -> Shape:
    return (1,) * (2 - len(shape)) + shape


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
