"""How a tensor is laid out as a matrix in the explorer, and that matrix's zoom levels.

templates/static/explorer-planes.js repeats this arithmetic, and must change with it.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.report.heatmap import cell_extent
from ulpwatch.tensors.dtypes import Array, Shape
from ulpwatch.tensors.layout import Layout

TILE_CELLS = 256
# The most elements that one tile reads. At coarser levels, tiles are cut from a precomputed overview.
RAW_ELEMENTS = 2**20
_OVERVIEW_CELLS = 2**21
_UNWRAPPED_LENGTH = 16

# Rows and columns.
Region = tuple[range, range]


class Plane(NamedTuple):
    """A matrix of a tensor's elements: a slice, the tensor folded to two axes, or a vector wrapped into rows.

    The element at (row, column) has the row-major index `first + row * row_step + column * column_step`.
    """

    rows: int
    columns: int
    row_step: int
    column_step: int = 1
    first: int = 0

    @classmethod
    def parse(cls, text: str, size: int) -> Self:
        try:
            plane = cls(*map(int, text.split(",")))
        except (TypeError, ValueError):
            raise InputError("expected rows, columns, their steps and the first element", "plane") from None
        if min(plane[:4]) < 1 or plane.first < 0 or max(plane) > size or not plane._lies_in(size):
            raise InputError("it does not lie in this tensor", "plane")
        return plane

    def _lies_in(self, size: int) -> bool:
        """Whether the plane fits a tensor of `size` elements. Only its last row may be incomplete."""
        last_row = self.first + (self.rows - 1) * self.row_step
        return last_row < size and (self.rows - 1) * self.columns < size

    @classmethod
    def matrix(cls, rows: int, columns: int) -> Self:
        return cls(rows, columns, columns)

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        """The plane of all elements. A vector wraps at a power of two, so periodic errors form columns."""
        size, axes = math.prod(shape), _long_axes(shape)
        if len(axes) > 1:
            return cls.matrix(size // shape[axes[-1]], shape[axes[-1]])
        width = size if size <= _UNWRAPPED_LENGTH else 2 ** round(math.log2(size) / 2 + 0.1)
        return cls.matrix(-(-size // width), width)

    @classmethod
    def slice_at(cls, shape: Shape, index: Shape) -> Self:
        """The slice over the last two axes that holds `index`."""
        if len(axes := _long_axes(shape)) < 3:
            return cls.whole(shape)
        strides, (down, across) = Layout.row_major(shape).strides, axes[-2:]
        first = sum(index[axis] * strides[axis] for axis in axes[:-2])
        return cls(shape[down], shape[across], strides[down], strides[across], first)

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @property
    def full_region(self) -> Region:
        return range(self.rows), range(self.columns)

    def flat_indices(self, region: Region) -> Array:
        rows, columns = (np.arange(span.start, span.stop) for span in region)
        return np.asarray((self.first + rows * self.row_step)[:, None] + columns * self.column_step)

    @property
    def top_level(self) -> int:
        """The zoom level at which one tile holds the whole plane. At level 0 a cell is one element."""
        return cell_extent(max(self.rows, self.columns), TILE_CELLS).bit_length() - 1

    def cell(self, level: int) -> tuple[int, int]:
        """A cell's height and width. They double with each level, until their axis fits in one tile."""
        height, width = (min(2**level, cell_extent(length, TILE_CELLS)) for length in self[:2])
        return height, width

    def region(self, level: int, row: int, column: int, cells: int) -> Region:
        """Cuts the plane into squares of `cells` cells a side, and returns the one at `row` and `column`."""
        rows, columns = (
            range(place * cells * extent, min((place + 1) * cells * extent, length))
            for place, extent, length in zip((row, column), self.cell(level), self[:2], strict=True)
        )
        if not (rows and columns):
            raise InputError("it lies outside the plane", "col" if rows else "row")
        return rows, columns

    @property
    def overview_level(self) -> int | None:
        """The finest level to precompute, or None if every tile can be read straight from the tensor."""
        for level in range(self.top_level + 1):
            elements = math.prod(map(len, self.region(level, 0, 0, TILE_CELLS)))
            cells = self.rows * self.columns // math.prod(self.cell(level))
            if elements > RAW_ELEMENTS and cells <= _OVERVIEW_CELLS:
                return level
        return None


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1]
