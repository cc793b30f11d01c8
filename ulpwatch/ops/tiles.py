"""Cuts a large op into tiles: smaller ops that each give a box of the output, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self, TypeVar

import numpy as np

from ulpwatch.ops.base import BoundOp, InputAxes, Op, Region
from ulpwatch.tensors.arrays import is_working_on_device
from ulpwatch.tensors.dtypes import Array, Index, Shape, Tensors
from ulpwatch.tensors.layout import TensorType

Key = TypeVar("Key")

# A band is the tiles that together make up a row-major run of the output. It has at most this many elements.
BAND_ELEMENTS = 2**22
# An output element takes this many times the memory of an input element, while its budget is derived.
_OUTPUT_WEIGHT = 4
# Only a long dot product needs a large tile, to spread the cost of examining its operands.
_ELEMENTS_PER_TERM = 2**12
# A cut that saves less than this share of the memory would only repeat the work on what the halves share.
_LEAST_SAVING = 1 / 8
# A GPU's tile is this many of a CPU's, so that it launches fewer kernels.
_DEVICE_TILES = 8


class Tile(NamedTuple):
    """The op that gives `region` of the output, with its widened inputs."""

    region: Region
    bound_op: BoundOp
    inputs: Tensors


class Tiling:
    """A regular grid of tiles over an op's output. Each has about `limit` elements, with its inputs."""

    def __init__(self, bound_op: BoundOp, inputs: Tensors, axes: InputAxes, limit: int) -> None:
        self.bound_op, self.inputs, self.shape = bound_op, inputs, bound_op.output_shape
        self._extents = extents = _extents(bound_op, axes, limit)
        self._cuttable = _cuttable(axes, len(self.shape))
        # The number of a product's elements that are judged, if not all.
        self.judged: int | None = None
        self._grid = tuple(-(-size // extent) for size, extent in zip(self.shape, extents, strict=True))
        self._band_rank = 1 + next((axis for axis, x in enumerate(extents) if x > 1), len(extents) - 1)

    @classmethod
    def of(cls, bound_op: BoundOp, inputs: Tensors) -> Self | None:
        """None if the op cannot be cut."""
        op, shape = bound_op.op, bound_op.output_shape
        if not (op.is_built_in and shape and all(x.size for x in inputs.values())):
            return None
        # Winograd's errors reach an output from its neighbours. Stored values are simulated, and a step that
        # happens to be exact in one tile would be allowed nothing there.
        if bound_op.precision.algorithm or bound_op.precision.intermediates:
            return None
        if 0 in shape or (axes := op.input_axes(bound_op.types)) is None:
            return None
        is_costly = any(x.dtype.kind == "c" for x in inputs.values())
        limit = min(op.tile_elements, max(Op.tile_elements, _ELEMENTS_PER_TERM * (bound_op.dot_length or 0)))
        limit *= _DEVICE_TILES if is_working_on_device() else 1
        return cls(bound_op, inputs, axes, limit // (4 if is_costly else 1))

    def __len__(self) -> int:
        return math.prod(self._grid)

    @property
    def bands(self) -> list[Region]:
        """In row-major order."""
        rest = tuple(slice(0, size) for size in self.shape[self._band_rank :])
        return [self._region(place) + rest for place in np.ndindex(self._grid[: self._band_rank])]

    def tiles(self, within: Region | None = None) -> Iterator[Tile]:
        """Those of one band, or all."""
        within = within or tuple(slice(0, size) for size in self.shape)
        spans = (
            range(x.start // step, -(-x.stop // step)) for x, step in zip(within, self._extents, strict=True)
        )
        return (self._cut(self._region(place)) for place in product(*spans))

    def survey(self) -> None:
        """Call it before any tile's budget is derived."""
        if (op := self.bound_op.op).needs_survey:
            tiles = ((x.region, x.bound_op.op, x.inputs) for x in self.tiles())
            self.bound_op = replace(self.bound_op, op=op.surveyed(tiles, self.shape))

    def gather(
        self, index: Index, evaluate: Callable[[Tile, Index], Mapping[Key, Array | float]]
    ) -> dict[Key, Array]:
        """Flat arrays of what `evaluate` finds at `index`. It gets each tile with the elements' places in it.

        A tile leaves out what it can of the other elements. A key that it does not give counts as zero.
        """
        places = tuple(axis // extent for axis, extent in zip(index, self._extents, strict=True))
        numbers, found = np.ravel_multi_index(places, self._grid), dict[Key, Array]()
        order = np.argsort(numbers, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if order.size else ():
            own = tuple(axis[chosen] for axis in index)
            region = self._region(tuple(int(axis[chosen[0]]) for axis in places))
            if not self.bound_op.op.skips_rows:
                tight = {
                    axis: slice(int(own[axis].min()), int(own[axis].max()) + 1) for axis in self._cuttable
                }
                region = tuple(tight.get(axis, span) for axis, span in enumerate(region))
            own = tuple(axis - span.start for axis, span in zip(own, region, strict=True))
            for key, values in evaluate(self._cut(region, own), own).items():
                if key not in found:
                    found[key] = np.zeros(len(numbers), np.result_type(values))
                found[key][chosen] = values
        return found

    def _region(self, place: tuple[int, ...]) -> Region:
        spans = zip(place, self._extents, self.shape, strict=False)
        return tuple(slice(at * extent, min((at + 1) * extent, size)) for at, extent, size in spans)

    def _cut(self, region: Region, wanted: Index | None = None) -> Tile:
        whole, shape = self.bound_op, shape_of(region)
        op, inputs = whole.op.tile(self.inputs, region, self.shape)
        if wanted and op.skips_rows:
            op = op.model_copy()
            op._wanted_rows = np.zeros(shape[:-1], bool)
            op._wanted_rows[wanted[:-1]] = True
        types = {name: TensorType.of(inputs[name]) for name in whole.types}
        first = 0 if op.product_rank is None else len(shape) - op.product_rank
        share = math.prod(shape[first:]) / (self.judged or math.prod(self.shape[first:]))
        bound_op = replace(whole, op=op, types=types, output_shape=shape, product_share=share)
        return Tile(region, bound_op, bound_op.widened(inputs))


def shape_of(region: Region) -> Shape:
    return tuple(span.stop - span.start for span in region)


def _cuttable(axes: InputAxes, rank: int) -> list[int]:
    return sorted({axis % rank for own in axes.values() for axis in own if axis is not None})


def _extents(bound_op: BoundOp, axes: InputAxes, limit: int) -> Shape:
    """Halves a band until it and its inputs have `limit` elements, as far as the op allows."""
    shape = bound_op.output_shape
    cuttable = _cuttable(axes, len(shape))

    def cost(extents: Shape) -> float:
        total: float = _OUTPUT_WEIGHT * math.prod(extents)
        for name, tensor in bound_op.types.items():
            pairs = zip(reversed(tensor.shape), reversed(axes.get(name, ())), strict=False)
            # A shorter axis is repeated up to the output's length, as `cut_along` does.
            shares = (extents[axis] / min(size, shape[axis]) for size, axis in pairs if axis and size > 1)
            total += tensor.size * math.prod(shares)
        return total

    def halved(extents: Shape, axis: int) -> Shape:
        return (*extents[:axis], -(-extents[axis] // 2), *extents[axis + 1 :])

    extents = shape
    for axis in range(len(shape)):
        if axis not in cuttable:
            break
        while extents[axis] > 1 and math.prod(extents) > BAND_ELEMENTS:
            extents = halved(extents, axis)
    while (now := cost(extents)) > limit:
        savings = {axis: 1 - cost(halved(extents, axis)) / now for axis in cuttable}
        if (most := max(savings.values(), default=0)) < _LEAST_SAVING:
            break
        # An early axis keeps the rows whole, which are read faster.
        extents = halved(extents, next(axis for axis in cuttable if savings[axis] >= 0.9 * most))
    return extents
