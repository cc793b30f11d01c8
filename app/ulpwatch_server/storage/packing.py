"""A compact form for tensors with few distinct values, and the rounding that makes a heatmap one."""

import base64
import io
import zlib

import numpy as np

from ulpwatch.tensors.dtypes import Array

# An id with this prefix is the packed tensor itself. It needs no file, and is as durable as its row.
INLINE = "inline:"
_SINGLE = np.finfo(np.float32)
_TWO_DIGITS = [float(f"{digits}e{power}") for power in range(-39, 38) for digits in range(10, 100)]
_STEPS = np.array(
    [0, *(x for x in _TWO_DIGITS if x < float(_SINGLE.max)), _SINGLE.max, np.inf, np.nan], np.float32
)


def rounded_up(cells: Array) -> Array:
    """Rounds a heatmap up to two digits, but not past its worst cell.

    A cell is zero, above 1, infinite or NaN exactly when it was before.
    """
    return np.asarray(np.minimum(_STEPS[np.searchsorted(_STEPS, cells)], np.fmax.reduce(cells, axis=None)))


def pack(tensor: Array) -> bytes:
    """Compresses the distinct values, and each element's index among them."""
    values, places = np.unique(tensor, return_inverse=True)
    buffer = io.BytesIO()
    np.save(buffer, values)
    # Byte by byte, low bytes first, since the high ones hardly vary.
    shifts = range(0, values.size.bit_length(), 8)
    np.save(buffer, np.stack([(places.reshape(tensor.shape) >> shift).astype(np.uint8) for shift in shifts]))
    return zlib.compress(buffer.getvalue())


def unpack(packed: bytes) -> Array:
    buffer = io.BytesIO(zlib.decompress(packed))
    values, planes = np.load(buffer), np.load(buffer)
    places = sum(plane.astype(np.intp) << 8 * number for number, plane in enumerate(planes))
    return np.asarray(values[places])


def inline_id(packed: bytes) -> str:
    return INLINE + base64.b64encode(packed).decode()


def from_inline_id(identifier: str) -> Array:
    return unpack(base64.b64decode(identifier.removeprefix(INLINE)))
