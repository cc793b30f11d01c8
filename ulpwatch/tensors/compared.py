"""The whole tensors of a comparison, with ways to read parts of them that make no full-size copy."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, cast

import numpy as np

from ulpwatch.tensors.arrays import piece_size
from ulpwatch.tensors.blocks import Block, cached_property, make_block
from ulpwatch.tensors.dtypes import Array, Index, dtype_of, format_of, is_integer, widen
from ulpwatch.tensors.layout import flat_piece, row_major_pieces
from ulpwatch.tensors.parallel import parallel_map

T = TypeVar("T")

SAMPLE_ELEMENTS = 2**12

_BLOCK_ELEMENTS = 2**16

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# A gathered array of more elements than this is never held in memory.
HELD_ELEMENTS = 2**17


@dataclass(frozen=True)
class ComparedTensors:
    """An output, its reference and their auxiliary tensors.

    If only a sample is judged, the tensors are flat, and `index` holds their coordinates in the output.
    """

    actual: Array
    expected: Array
    aux_tensors: Mapping[str, Array] = field(default_factory=dict)
    index: Index | None = None

    def at(self, numbers: Array | None) -> Block:
        """The elements with these row-major numbers, or all, on the host."""
        whole = numbers is None or not self.actual.ndim
        where = () if numbers is None or whole else np.unravel_index(numbers, self.actual.shape)

        def taken(tensor: Array) -> Array:
            return flat_piece(np.asarray(tensor if whole else tensor[where]), ())

        aux_tensors = {name: taken(aux) for name, aux in self.aux_tensors.items()}
        return make_block(taken(self.actual), taken(self.expected), aux_tensors)

    def blocks(self) -> Iterator[Block]:
        """Every element, in order, with no full-size copy."""
        for _, index in row_major_pieces(self.actual.shape, piece_size(_BLOCK_ELEMENTS)):
            aux_tensors = {name: flat_piece(aux, index) for name, aux in self.aux_tensors.items()}
            yield make_block(flat_piece(self.actual, index), flat_piece(self.expected, index), aux_tensors)

    def map_expected(self, work: Callable[[Array], T]) -> list[T]:
        """`work` of each block's widened reference, in order."""
        pieces = (index for _, index in row_major_pieces(self.expected.shape, piece_size(_BLOCK_ELEMENTS)))
        return parallel_map(lambda x: work(widen(flat_piece(self.expected, x))), pieces, self.expected.size)

    def spread_sample(self, count: int) -> Block:
        return self.at(self.sample_numbers(count))

    def sample_numbers(self, count: int) -> Array | None:
        """The numbers of `count` evenly spread elements, or None if the tensor has no more than that.

        The offsets follow the golden ratio, since a regular stride could fall in step with a kernel's tiles.
        """
        size = self.actual.size
        if size <= count:
            return None
        edges = np.arange(count + 1) * size // count
        return np.asarray(
            edges[:-1] + (np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(edges)).astype(np.intp)
        )

    def coordinates(self, numbers: Array | None) -> Index:
        """The coordinates in the output of the elements that `at(numbers)` gives."""
        numbers = np.arange(self.actual.size) if numbers is None else numbers
        if self.index is not None:
            return tuple(np.asarray(axis[numbers]) for axis in self.index)
        return np.unravel_index(numbers, self.actual.shape)

    def position(self, number: int) -> list[int]:
        """An element's index in the output."""
        if self.index is not None:
            return [int(axis[number]) for axis in self.index]
        return [int(position) for position in np.unravel_index(number, self.actual.shape)]

    @cached_property
    def sample(self) -> Block:
        return self.spread_sample(SAMPLE_ELEMENTS)

    @cached_property
    def zeroed_sample(self) -> Block:
        """The sample with an all-zero output, to test whether a check would accept that."""
        return self.sample.with_actual(zeroed(self.sample))

    @property
    def resolution(self) -> float:
        """The relative error below which the rounded output would not change."""
        dtype = dtype_of(self.actual)
        if is_integer(dtype):
            return 0.5 / max(1.0, float(np.fmax.reduce(np.abs(self.sample.wide_expected))))
        return format_of(dtype).unit_roundoff if dtype == dtype_of(self.expected) else 2.0**-53


def zeroed(block: Block) -> Array:
    """An output that is right only where the reference is NaN or infinite, and zero elsewhere."""
    kept = ~np.isfinite(block.wide_rounded)
    zeros = np.zeros_like(block.actual)
    return np.where(kept, block.rounded, zeros) if kept.any() else zeros


class _LazyArray:
    """A flat array whose elements are fetched when indexed. It supports only what a comparison uses."""

    ndim = 1

    def __init__(self, size: int, at: Callable[[Array], Array]) -> None:
        self.size, self.shape, self._at = size, (size,), at
        self.dtype = at(np.arange(0)).dtype

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, tuple):
            key = next((part for part in key if part is not Ellipsis), slice(None))
        return self._at(np.arange(*key.indices(self.size)) if isinstance(key, slice) else np.asarray(key))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def transpose(self, order: object) -> Self:
        return self


def lazy_gather(size: int, at: Callable[[Array], Array]) -> Array:
    """A read-only flat array of `size` elements, which `at` fetches by their numbers."""
    return at(np.arange(size)) if size <= HELD_ELEMENTS else cast(Array, _LazyArray(size, at))


def lazy_take(tensor: Array, index: Index) -> Array:
    """`tensor[index]` as a read-only array, which takes no memory if it is large."""
    return lazy_gather(len(index[0]), lambda numbers: tensor[tuple(axis[numbers] for axis in index)])
