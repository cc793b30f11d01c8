"""What the readers of all file formats share."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulpwatch.errors import InputError, within
from ulpwatch.limits import MAX_DIRECTORY_BYTES, MAX_TENSORS_PER_FILE
from ulpwatch.tensors.dtypes import Array, DType, Shape, parse_dtype
from ulpwatch.tensors.layout import TensorType, check_shape
from ulpwatch.tensors.packing import packed_size, require_one_per_byte, unpack

_SPOOLED_FROM_BYTES = 2**24
# A whole number of elements of 4 bits, and of 6.
_PACKED_PIECE_BYTES = 3 * 2**18


@dataclass(frozen=True)
class StatedType:
    """The dtype and shape that the user gives for a file that does not record them."""

    dtype: DType | None = None
    shape: Shape | None = None

    @classmethod
    def parse(cls, dtype: str | None, shape: Iterable[int] | None) -> "StatedType":
        with within("dtype"):
            parsed = None if dtype is None else parse_dtype(dtype)
        with within("shape"):
            return cls(parsed, None if shape is None else check_shape(tuple(shape)))

    @property
    def type(self) -> TensorType | None:
        return None if self.dtype is None or self.shape is None else TensorType(self.dtype, self.shape)


@dataclass(frozen=True)
class TensorEntry:
    """One tensor of a file. It is read on demand, so a damaged or huge one does not affect the others."""

    read: Callable[[], Array]
    # The size after decompressing or dequantising. 0 if the tensor is mapped in place.
    unpacked_bytes: int = 0


def view_as(content: Array, tensor: TensorType, order: Literal["C", "F"] = "C") -> Array:
    """The bytes as a tensor, without a copy."""
    with within("shape"):
        check_shape(tensor.shape)
    if content.size != tensor.nbytes:
        state = "truncated" if content.size < tensor.nbytes else "too long"
        raise InputError(
            f"the file is {state}: {tensor} takes {tensor.nbytes} bytes, but it holds {content.size}"
        )
    if tensor.size == 0:
        return np.empty(tensor.shape, tensor.dtype)
    return require_one_per_byte(content.view(tensor.dtype)).reshape(tensor.shape, order=order)


def packed_entry(content: Array, tensor: TensorType) -> TensorEntry:
    """A row-major tensor whose elements of 4 or 6 bits follow each other without gaps."""

    def read() -> Array:
        starts = range(0, content.size, _PACKED_PIECE_BYTES)
        pieces = (unpack(content[at : at + _PACKED_PIECE_BYTES], tensor.dtype).tobytes() for at in starts)
        return view_as(join_pieces(pieces, tensor.nbytes), tensor)

    return TensorEntry(read, tensor.nbytes)


def raw_entry(content: Array, tensor: TensorType) -> TensorEntry:
    """The size tells whether elements of 4 or 6 bits are packed."""
    packed = packed_size(tensor)
    if content.size == packed:
        return packed_entry(content, tensor)
    if packed and content.size != tensor.nbytes:
        raise InputError(
            f"{tensor} takes {tensor.nbytes} bytes, or {packed} packed, but the file holds {content.size}"
        )
    return TensorEntry(lambda: view_as(content, tensor))


def join_pieces(pieces: Iterable[bytes], size: int) -> Array:
    """Joins unpacked pieces into one array of bytes. A large one is a mapped temporary file."""
    if size < _SPOOLED_FROM_BYTES:
        return np.frombuffer(b"".join(pieces), np.uint8)
    with tempfile.TemporaryFile() as spool:
        spool.writelines(pieces)
        spool.flush()
        return np.asarray(np.memmap(spool, np.uint8, "r"))


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS_PER_FILE:
        raise InputError(f"the file holds more tensors than the limit of {MAX_TENSORS_PER_FILE:,}")


def check_directory_size(size: int) -> None:
    if size > MAX_DIRECTORY_BYTES:
        raise InputError(
            f"the file's list of tensors is damaged, or past the limit of {MAX_DIRECTORY_BYTES:,} bytes"
        )


def check_unpacked(entries: Iterable[TensorEntry], limit: int) -> None:
    if (total := sum(entry.unpacked_bytes for entry in entries)) > limit:
        raise InputError(
            f"this unpacks to {total:,} bytes, past the limit of {limit:,}; "
            "pick one tensor by name, or save them uncompressed"
        )
