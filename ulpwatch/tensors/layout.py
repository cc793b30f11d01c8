"""Where a tensor's elements lie in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_INTEGER_BITS, MAX_RANK
from ulpwatch.tensors.dtypes import Array, DType, Shape, dtype_of, without_spare_bits


@dataclass(frozen=True)
class TensorType:
    """A tensor's dtype and shape, without its values."""

    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(dtype_of(array), array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


@dataclass(frozen=True)
class Layout:
    """A shape with its strides, which count elements.

    `span` is the number of elements from the first one to the end of the last row's padding.
    """

    shape: Shape
    strides: tuple[int, ...]
    span: int

    @classmethod
    def row_major(cls, shape: Shape, row_pad: int = 0) -> Self:
        padded = (*shape[:-1], shape[-1] + row_pad) if shape else ()
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, strides, math.prod(padded))

    @classmethod
    def strided(cls, shape: Shape, strides: tuple[int, ...]) -> Self:
        if len(strides) != len(shape):
            raise InputError(f"shape {list(shape)} needs {len(shape)} strides, got {len(strides)}")
        if 0 in shape:
            return cls(shape, strides, 0)
        span = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride < span:
                raise InputError(f"strides {list(strides)} make the elements of shape {list(shape)} overlap")
            span += (size - 1) * stride
        return cls(shape, strides, span)

    @classmethod
    def of(cls, array: Array) -> Self:
        """The layout of an existing array. Unlike with `strided`, its elements may overlap."""
        strides = tuple(abs(stride) // array.itemsize for stride in array.strides)
        return cls(array.shape, strides, cls(array.shape, strides, 0).allocated)

    @property
    def allocated(self) -> int:
        """The number of elements from the first to the last, with the padding between them."""
        reaches = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else 1 + sum(reaches)

    @property
    def axes_fastest_first(self) -> tuple[int, ...]:
        return tuple(
            sorted(range(len(self.shape)), key=lambda axis: (self.strides[axis], self.shape[axis], -axis))
        )

    def coordinates(self, numbers: Array) -> tuple[Array, ...]:
        """The index of each element, when they are numbered from the axis with the smallest stride."""
        found = {}
        for axis in self.axes_fastest_first:
            numbers, found[axis] = np.divmod(numbers, self.shape[axis])
        return tuple(found[axis] for axis in range(len(self.shape)))

    def view(self, flat: Array) -> Array:
        """The tensor whose first element is `flat[0]`."""
        byte_strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8).data, strides=byte_strides)


def check_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise InputError(f"a tensor has at most {MAX_RANK} dimensions, got {len(shape)}")
    # Python refuses to print an integer of thousands of digits.
    if any(abs(size) >= 2**MAX_INTEGER_BITS for size in shape):
        raise InputError(f"the shape is too large: a size has over {MAX_INTEGER_BITS} bits")
    if any(size < 0 for size in shape):
        raise InputError(f"shape {list(shape)} has a negative size")
    if math.prod(size or 1 for size in shape) >= 2**56:
        raise InputError(f"shape {list(shape)} is too large")
    return shape


def parse_shape(text: str) -> Shape:
    """Reads `3,4`, `3x4`, `3 4` or `(3, 4)`. No sizes at all is a scalar."""
    sizes = text.strip("()[] ").lower().replace("x", " ").replace(",", " ").split()
    try:
        shape = tuple(int(size) for size in sizes)
    except ValueError:
        raise InputError(f"cannot read {text!r:.60} as a shape; write it like 3,4") from None
    return check_shape(shape)


def folded_shape(shape: Shape) -> tuple[int, int]:
    """A tensor as a matrix: its last axis gives the columns, and all the others the rows."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def row_major_pieces(shape: Shape, limit: int) -> Iterator[tuple[int, tuple[int | slice, ...]]]:
    """Cuts a tensor into runs of at most `limit` elements: each run's first element number, and its index.

    A run is whole rows or part of one row, whatever the strides, so no caller needs a full-size copy.
    """
    size = math.prod(shape)
    if size <= limit:
        yield from [(0, ())] if size else []
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    inner = math.prod(shape[axis + 1 :])
    step = limit // inner
    for number, outer in enumerate(np.ndindex(shape[:axis])):
        for first in range(0, shape[axis], step):
            yield (number * shape[axis] + first) * inner, (*outer, slice(first, first + step))


def flat_piece(array: Array, index: tuple[int | slice, ...]) -> Array:
    """One of `row_major_pieces`: flat, contiguous, aligned, in native byte order, with no spare bit set."""
    piece = array[(*index, ...)]
    if not (piece.dtype.isnative and piece.flags.c_contiguous and piece.flags.aligned):
        piece = piece.astype(dtype_of(piece), order="C")
    return without_spare_bits(piece.reshape(-1))
