"""A tensor's id: the same whatever file, byte order or strides it came in."""

import hashlib
from collections.abc import Iterator

import numpy as np

from ulpwatch.tensors.dtypes import Array, name_of
from ulpwatch.tensors.layout import TensorType, flat_piece, row_major_pieces

_PIECE_ELEMENTS = 2**20


def canonical_header(tensor: TensorType) -> bytes:
    return f"{name_of(tensor.dtype)} {','.join(map(str, tensor.shape))}\n".encode()


def canonical_bytes(array: Array) -> Iterator[bytes | memoryview]:
    """A line such as `float32 3,4`, then the elements, row-major. Every supported host is little-endian."""
    yield canonical_header(TensorType.of(array))
    for _, index in row_major_pieces(array.shape, _PIECE_ELEMENTS):
        yield flat_piece(array, index).view(np.uint8).data


def tensor_id(array: Array) -> str:
    digest = hashlib.sha256()
    for piece in canonical_bytes(array):
        digest.update(piece)
    return digest.hexdigest()
