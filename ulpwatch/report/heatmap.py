"""Where the errors are. A cell holds the worst of its elements, so one bad value never averages away."""

import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import FORMATS, Array, Shape
from ulpwatch.tensors.layout import folded_shape

MAX_CELLS_PER_SIDE = 256
_SINGLE = FORMATS[np.dtype(np.float32)]

Metric = Literal["allowance", "absolute"]


@dataclass(frozen=True)
class Heatmap:
    """The errors of a tensor folded to a matrix, in cells of `cell_shape` elements.

    With the metric `allowance`, a cell above 1 holds a rejected element.
    """

    metric: Metric
    cell_shape: tuple[int, int]
    cells: Array

    def coarsened(self, most_cells: int) -> "Heatmap":
        """With at most this many cells to a side."""
        rows, columns = (cell_extent(length, most_cells) for length in self.cells.shape)
        cell_shape = self.cell_shape[0] * rows, self.cell_shape[1] * columns
        return Heatmap(self.metric, cell_shape, max_pool(self.cells, (rows, columns), maximum=np.fmax))

    def to_dict(self) -> Json:
        return {"metric": self.metric, "shape": self.cells.shape, "cell_shape": self.cell_shape}


class HeatmapPainter:
    """Collects the severities of blocks that arrive in any order, from any thread."""

    def __init__(self, shape: Shape) -> None:
        rows, self.columns = folded_shape(shape)
        self.cell_shape = (
            cell_extent(rows, MAX_CELLS_PER_SIDE),
            cell_extent(self.columns, MAX_CELLS_PER_SIDE),
        )
        self._cells = np.zeros((-(-rows // self.cell_shape[0]), -(-self.columns // self.cell_shape[1])))
        self._lock = threading.Lock()

    def paint(self, start: int, severity: Array) -> None:
        """Takes whole rows or part of one row, starting at element number `start`."""
        matrix = severity.reshape(-1, min(severity.size, self.columns))
        self.paint_patch(matrix, divmod(start, self.columns), (1, 1))

    def paint_patch(self, maxima: Array, corner: tuple[int, int], extents: tuple[int, int]) -> None:
        """Merges in the maxima of smaller cells, each of `extents`, which must divide the map's own cells.

        The first of them holds the element at `corner`.
        """
        (row, column), (height, width) = corner, self.cell_shape
        ratios = height // extents[0], width // extents[1]
        patch = max_pool(maxima, ratios, (row // extents[0], column // extents[1]))
        top, left = row // height, column // width
        with self._lock:
            cells = self._cells[top : top + patch.shape[0], left : left + patch.shape[1]]
            np.maximum(cells, patch, out=cells)

    def finish(self, metric: Metric) -> Heatmap:
        # Clipped, so that in float32 no error becomes zero and no finite one infinite.
        clipped = np.minimum(np.maximum(self._cells, _SINGLE.smallest_normal), _SINGLE.largest)
        cells = np.where((self._cells == 0) | np.isinf(self._cells), self._cells, clipped)
        return Heatmap(metric, self.cell_shape, cells.astype(np.float32))


class SamplePainter(HeatmapPainter):
    """Paints a flat sample onto its tensor's map. A cell with no sampled element is NaN."""

    def __init__(self, shape: Shape, index: tuple[Array, ...]) -> None:
        super().__init__(shape)
        self._shape, self._index = shape, index
        self._cells[...] = np.nan

    def paint(self, start: int, severity: Array) -> None:
        index = tuple(axis[start : start + severity.size] for axis in self._index)
        rows, places = np.divmod(np.ravel_multi_index(index, self._shape), self.columns)
        cells = rows // self.cell_shape[0], places // self.cell_shape[1]
        with self._lock:
            np.fmax.at(self._cells, cells, severity)


def cell_extent(length: int, max_cells: int) -> int:
    """A cell's side: a power of two, so that the edges of cells fall on the edges of a kernel's tiles."""
    return 1 << (max(length - 1, 0) // max_cells).bit_length()


def max_pool(
    matrix: Array,
    cell_shape: tuple[int, int],
    origin: tuple[int, int] = (0, 0),
    maximum: np.ufunc = np.maximum,
) -> Array:
    """The maximum of each cell that `matrix` touches, when its corner lies at `origin`."""
    # A block is usually a few long rows of one cell, and `reduceat` is slow for each cell that it gives.
    if 1 < len(matrix) <= cell_shape[0] - origin[0] % cell_shape[0]:
        matrix = maximum.reduce(matrix, keepdims=True)
    for axis in (1, 0):
        extent = cell_shape[axis]
        if extent > 1 and matrix.shape[axis] != 1:
            edges = np.arange(-(origin[axis] % extent), matrix.shape[axis], extent)
            matrix = maximum.reduceat(matrix, np.maximum(edges, 0), axis=axis)
    return matrix
