"""How quantised tensors are stored: blocks that share a scale, elements in words, and swizzled scales.

A block spans a tensor's last two axes. The grid is the shape that has one entry for each block.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator

from ulpwatch.errors import InputError
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Shape, bits_of, dtype_of, widen
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.packing import pack, unpack
from ulpwatch.validation import AnyCase, Whole


def _checked_extent(extent: int) -> int:
    if extent < 1 and extent != -1:
        raise InputError(f"a block's size is positive, or -1 for the whole axis; got {extent}")
    return extent


_Extent = Annotated[Whole, AfterValidator(_checked_extent)]
Block = tuple[_Extent, _Extent]
ElementName = Annotated[
    Literal[
        "float4_e2m1fn",
        "float6_e2m3fn",
        "float6_e3m2fn",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "int4",
        "uint4",
        "int8",
        "uint8",
    ],
    AnyCase,
]
ScaleName = Annotated[Literal["float8_e8m0fnu", "float8_e4m3fn"], AnyCase]
Packing = Annotated[Literal["low_first", "high_first", "none", "gptq", "gptq_v2", "awq"], AnyCase]
ScaleLayout = Annotated[Literal["plain", "swizzled"], AnyCase]

# The nibble of an int32, counted from the lowest, in which AWQ keeps each of eight neighbours.
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
# cuBLAS keeps scales in tiles of 128 x 4, each of which interleaves four groups of 32 rows.
_TILE_ROWS, _TILE_COLUMNS, _GROUP_ROWS = 128, 4, 32


@dataclass(frozen=True)
class Quantised:
    """A matrix, or a batch of them, that stands for `(values - zero) * scale`.

    `scale` and `zero` broadcast to the grid.
    """

    values: Array
    scale: Array | None
    zero: Array | None
    block: Block

    def expanded(self, by_block: Array) -> Array:
        return expand(by_block, self.block, self.values.shape)

    def dequantised(self) -> Array:
        result = widen(self.values)
        if self.zero is not None:
            result = result - self.expanded(widen(self.zero))
        return result if self.scale is None else result * self.expanded(widen(self.scale))

    def transposed(self) -> "Quantised":
        scale, zero = (None if x is None else x.mT for x in (self.scale, self.zero))
        return Quantised(self.values.mT, scale, zero, self.block[::-1])

    def rows(self, batch_shape: Shape, batch: list[Array], rows: Array) -> "Quantised":
        """These rows, as a batch of matrices that have one row each."""

        def pick(x: Array, height: int) -> Array:
            whole = np.broadcast_to(x, batch_shape + x.shape[-2:])
            return asarray(whole[(*batch, rows // height % x.shape[-2])][:, None, :])

        scale, zero = (None if x is None else pick(x, self.block[0]) for x in (self.scale, self.zero))
        return replace(self, values=pick(self.values, 1), scale=scale, zero=zero, block=(1, self.block[1]))


def sized_block(block: Block, shape: Shape) -> Block:
    """The block without -1, and no larger than the matrix."""
    rows, columns = (
        max(1, size if extent == -1 else min(extent, size))
        for extent, size in zip(block, shape[-2:], strict=True)
    )
    return rows, columns


def grid_of(shape: Shape, block: Block) -> Shape:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def expand(by_block: Array, block: Block, shape: Shape) -> Array:
    """Each block's value at each of its elements. An axis of size 1 is left to broadcast."""
    if block[0] > 1 and by_block.shape[-2] > 1:
        by_block = by_block[..., np.arange(shape[-2]) // block[0], :]
    if block[1] > 1 and by_block.shape[-1] > 1:
        by_block = by_block[..., np.arange(shape[-1]) // block[1]]
    return by_block


def infer_block(shape: Shape, grid: Shape) -> Block | None:
    """The block that divides the matrix evenly into this grid, unless a power of two gives that grid too."""

    def extent(size: int, count: int) -> int | None:
        if count in (1, size):
            return max(size, 1) if count == 1 else 1
        if not 0 < count < size or size % count:
            return None
        power = 1 << (size // count - 1).bit_length()
        return size // count if power == size // count or -(-size // power) != count else None

    rows, columns = map(extent, shape[-2:], grid[-2:])
    return (rows, columns) if rows and columns else None


@dataclass(frozen=True)
class Words:
    """How integer words hold the elements of a tensor. With no `dtype`, the tensor is what it seems."""

    dtype: DType | None
    packing: Packing | None
    axis: int

    def hold(self, stored: DType) -> bool:
        return self.dtype is not None and stored != self.dtype

    def unpacked_type(self, stored: TensorType) -> TensorType:
        if self.dtype is None or not self.hold(stored.dtype):
            if self.packing not in (None, "none"):
                raise InputError(
                    f"the packing {self.packing!r} needs integer words and the dtype of the elements in "
                    f"them, but this tensor is plain {stored.dtype.name}"
                )
            return stored
        if stored.dtype.kind not in "iu":
            raise InputError(
                f"this tensor is {stored.dtype.name}, neither {self.dtype.name} nor integers that hold it"
            )
        if self.packing == "awq" and (bits_of(self.dtype), stored.dtype.itemsize) != (4, 4):
            raise InputError(f"AWQ packs 4 bits into int32, not {self.dtype.name} into {stored.dtype.name}")
        if self.packing == "high_first" and bits_of(self.dtype) != 4:
            raise InputError(f"high_first is an order of nibbles, which {self.dtype.name} does not have")
        shape = list(stored.shape)
        if not self.is_spread:
            shape[self.axis], spare = divmod(shape[self.axis] * bits_of(stored.dtype), bits_of(self.dtype))
            if spare:
                raise InputError(f"{stored} does not hold a whole number of {self.dtype.name} elements")
        return TensorType(self.dtype, tuple(shape))

    def unpacked(self, stored: Array) -> Array:
        if self.dtype is None or not self.hold(stored.dtype):
            return stored
        if self.is_spread:
            return asarray(stored.astype(np.uint8) & (2 ** bits_of(self.dtype) - 1)).view(self.dtype)
        if bits_of(self.dtype) == 8:
            lines = np.moveaxis(stored, self.axis, -1).astype(stored.dtype.newbyteorder("<"), "C", copy=False)
            return np.moveaxis(lines.view(self.dtype), -1, self.axis)
        values = unpack(stored, self.dtype, self.axis)
        if self.packing == "high_first":
            return reordered(values, tuple(reversed(range(2 * stored.itemsize))), self.axis)
        return reordered(values, AWQ_NIBBLES, self.axis) if self.packing == "awq" else values

    def packed(self, values: Array, word: DType) -> Array:
        """Words that hold these elements, lowest first."""
        if self.is_spread:
            return values.view(np.uint8).astype(word)
        data = pack(values, self.axis) if bits_of(values.dtype) < 8 else values.view(np.uint8)
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(data, self.axis, -1)).view(word), -1, self.axis)

    def fit(self, stored: TensorType, length: int) -> bool:
        """Whether the words hold `length` elements along their axis, with less than a word left over."""
        held = self.unpacked_type(stored).shape[self.axis]
        if self.dtype is None or not self.hold(stored.dtype) or self.is_spread:
            return held == length
        word, element = bits_of(stored.dtype), bits_of(self.dtype)
        return 0 <= held - length < math.lcm(word, element) // element

    @property
    def is_spread(self) -> bool:
        """Whether each word has one element. That is the default for 6 bits, as in torchao."""
        has_six_bits = self.dtype is not None and bits_of(self.dtype) == 6
        return self.packing == "none" or (self.packing is None and has_six_bits)


def reordered(values: Array, order: tuple[int, ...], axis: int) -> Array:
    """Each run of `len(order)` elements along `axis`, with element `order[i]` in place i."""
    places = np.arange(values.shape[axis])
    sources = places - places % len(order) + np.array(order)[places % len(order)]
    return values.take(np.where(sources < len(places), sources, places), axis)


def scale_dtype_of(stored: DType, declared: str | None) -> DType:
    """The dtype of scales that may come as their bytes."""
    if declared is None and stored == np.uint8:
        raise InputError(
            'uint8 scales need the param scale_dtype to say what their bytes are, such as "float8_e8m0fnu"'
        )
    return DTYPES[declared] if declared and stored in (np.uint8, np.int8) else stored


def as_scales(stored: Array, declared: str | None) -> Array:
    dtype = scale_dtype_of(dtype_of(stored), declared)
    return stored if dtype == dtype_of(stored) else stored.view(dtype)


def swizzled_size(rows: int, columns: int) -> int:
    return (rows + -rows % _TILE_ROWS) * (columns + -columns % _TILE_COLUMNS)


def swizzled_places(rows: int, columns: int) -> Array:
    """The place in swizzled memory of each entry of a grid whose columns run along K."""
    (tile_row, row), (tile_column, column) = (
        np.divmod(np.arange(rows)[:, None], _TILE_ROWS),
        np.divmod(np.arange(columns), _TILE_COLUMNS),
    )
    tile = tile_row * -(-columns // _TILE_COLUMNS) + tile_column
    line = row % _GROUP_ROWS * (_TILE_ROWS // _GROUP_ROWS) + row // _GROUP_ROWS
    return asarray((tile * _TILE_ROWS + line) * _TILE_COLUMNS + column)


def check_swizzled(stored: Shape, grid: Shape) -> None:
    size = math.prod(grid[:-2]) * swizzled_size(*grid[-2:])
    if math.prod(stored) != size:
        raise InputError(
            f"{list(grid)} scales take {size:,} elements when swizzled in tiles of {_TILE_ROWS} x "
            f"{_TILE_COLUMNS}, but these are {list(stored)}"
        )


def unswizzled(stored: Array, grid: Shape) -> Array:
    """The grid's scales, without the padding. Each matrix of a batch is swizzled by itself."""
    # A transposed view of swizzled scales has no meaning of its own: a kernel reads the memory behind it.
    memory = stored.ravel("K").reshape(*grid[:-2], swizzled_size(*grid[-2:]))
    return asarray(memory[..., swizzled_places(*grid[-2:])])
