"""Elements of 4 or 6 bits, packed without gaps along one axis. The first is in the lowest bits.

So a byte holds two elements of 4 bits, an int32 holds eight, and three bytes hold four elements of 6 bits.
This is the order that DLPack prescribes.
"""

import math

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.tensors.arrays import zeros
from ulpwatch.tensors.dtypes import Array, DType, bits_of, integer_range, is_integer
from ulpwatch.tensors.layout import TensorType, row_major_pieces

_PIECE_ELEMENTS = 2**20


def unpack(words: Array, dtype: DType, axis: int = -1) -> Array:
    """The elements of `dtype` that integers of any width hold. Only `axis` changes its length."""
    bits = _packed_bits(dtype)
    if words.dtype.kind not in "iu":
        raise InputError(
            f"packed {dtype.name} must come as integers of 8 bits or more, not {words.dtype.name}"
        )
    rows = _axis_last(words, axis)
    data = rows.astype(words.dtype.newbyteorder("<"), "C", copy=False).view(np.uint8)
    if data.shape[-1] * 8 % bits:
        raise InputError(
            f"{data.shape[-1]} bytes along axis {axis} do not hold a whole number of {dtype.name} elements"
        )
    return np.moveaxis(_regrouped(data, 8, bits).view(dtype), -1, axis)


def pack(values: Array, axis: int = -1) -> Array:
    """The inverse of `unpack`, as uint8. Zero bits fill up the last byte, or the last three of float6."""
    bits = _packed_bits(values.dtype)
    codes = _axis_last(values, axis).view(np.uint8) & np.uint8(2**bits - 1)
    missing = -codes.shape[-1] % (math.lcm(bits, 8) // bits)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, missing)])
    return np.moveaxis(_regrouped(codes, bits, 8), -1, axis)


def packed_size(tensor: TensorType) -> int | None:
    """The bytes of a tensor that is packed along its last axis, or None if its rows would not fill them."""
    bits = bits_of(tensor.dtype)
    fits = bits < 8 and tensor.shape and tensor.shape[-1] * bits % 8 == 0
    return tensor.size * bits // 8 if fits else None


def require_one_per_byte(values: Array) -> Array:
    """Refuses bytes that hold more than one element of 4 or 6 bits, where the dtype is only a label.

    Ignoring the high bits would leave half of a packed tensor unchecked.
    """
    if (bits := bits_of(values.dtype)) >= 8:
        return values
    # An int4 may be extended with its sign, as in an int8.
    lowest = integer_range(values.dtype)[0] if is_integer(values.dtype) else 0
    for _, index in row_major_pieces(values.shape, _PIECE_ELEMENTS):
        codes = values[(*index, ...)].view(np.int8)
        if (foreign := (codes < lowest) | (codes >= 2**bits)).any():
            raise InputError(
                f"the byte {int(codes[foreign][0]) & 0xFF:#04x} is not one {values.dtype.name}, which has "
                f"{bits} bits; is this packed, or another dtype?"
            )
    return values


def _packed_bits(dtype: DType) -> int:
    if bits_of(dtype) >= 8:
        raise InputError(f"only dtypes of 4 or 6 bits are packed, not {dtype.name}")
    return bits_of(dtype)


def _axis_last(array: Array, axis: int) -> Array:
    if not -array.ndim <= axis < array.ndim:
        raise InputError(f"a tensor of shape {list(array.shape)} has no axis {axis} to be packed along")
    return np.moveaxis(array, axis, -1)


def _regrouped(fields: Array, bits: int, new_bits: int) -> Array:
    """Cuts each row's stream of bits into fields of another width. Every field is held in a uint8."""
    period = math.lcm(bits, new_bits)
    old_count, new_count = period // bits, period // new_bits
    result = zeros((*fields.shape[:-1], fields.shape[-1] // old_count * new_count), fields, np.uint8)
    for new in range(new_count):
        for old in range(old_count):
            shift = old * bits - new * new_bits
            if -bits < shift < new_bits:
                part = fields[..., old::old_count]
                result[..., new::new_count] |= part << shift if shift >= 0 else part >> -shift
    result &= 2**new_bits - 1
    return result
