"""ONNX's TensorProto, as in the .pb files of its test data. The field numbers are those of onnx.proto.

The few fields are read here, so that raw data is mapped in place and the client needs no further package.
"""

from collections import defaultdict

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_LIST_ITEMS
from ulpwatch.tensors.dtypes import DTYPES, Array, bits_of
from ulpwatch.tensors.file_formats.base import TensorEntry, view_as
from ulpwatch.tensors.layout import TensorType, check_shape
from ulpwatch.tensors.packing import unpack

_DIMS, _DATA_TYPE, _RAW, _EXTERNAL = 1, 2, 9, 13
_FLOATS, _INT32S, _INT64S, _DOUBLES, _UINT64S = 4, 5, 7, 10, 11
# Where values are if they are not raw. Those of other dtypes are in _INT32S.
_FIELDS = {
    "float32": _FLOATS,
    "complex64": _FLOATS,
    "float64": _DOUBLES,
    "complex128": _DOUBLES,
    "int64": _INT64S,
    "uint32": _UINT64S,
    "uint64": _UINT64S,
}
# By their codes. Strings are not read.
_DTYPE_NAMES = """
    - float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64 complex64 complex128
    bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn
    float8_e8m0fnu
"""
_LONGEST_VARINT = 10
# The keys of a model's producer and of a sequence's tensors.
_OF_OTHER_MESSAGES = (2 << 3 | 2, 3 << 3 | 2)
_NOT_A_TENSOR = (
    "this is not an ONNX tensor, or it is truncated or damaged; models, sequences and maps are not read"
)


def onnx_entry(content: Array) -> TensorEntry:
    fields = _fields(content)
    codes = _varints(fields[_DATA_TYPE])
    if codes.size != 1:
        raise InputError(_NOT_A_TENSOR)
    if fields[_EXTERNAL].size:
        raise InputError("this ONNX tensor keeps its data in another file; read that as raw bytes")
    name = dict(enumerate(_DTYPE_NAMES.split())).get(int(codes[0]), "-")
    if name == "-":
        raise InputError(f"ONNX's data type {codes[0]} is not read; save a numeric tensor")
    tensor = TensorType(DTYPES[name], check_shape(tuple(_varints(fields[_DIMS]).view(np.int64).tolist())))
    held = _RAW if fields[_RAW].size else _FIELDS.get(name, _INT32S)
    is_packed, is_raw = bits_of(tensor.dtype) < 8, held in (_RAW, _FLOATS, _DOUBLES)

    def read() -> Array:
        # Each integer holds one element's bits, or two elements of 4 bits.
        data = (
            fields[held]
            if is_raw
            else _varints(fields[held]).astype(f"<u{tensor.dtype.itemsize}").view(np.uint8)
        )
        if not is_packed:
            return view_as(data, tensor)
        data = view_as(data, TensorType(DTYPES["uint8"], ((tensor.size + 1) // 2,)))
        return unpack(data, tensor.dtype)[: tensor.size].reshape(tensor.shape)

    return TensorEntry(read, 0 if is_raw and not is_packed else tensor.nbytes)


def _fields(content: Array) -> dict[int, Array]:
    """Each field's bytes, with those of a repeated one joined as if it were packed."""
    pieces: dict[int, list[Array]] = defaultdict(list)
    at = 0
    for _ in range(MAX_LIST_ITEMS):
        if at >= content.size:
            break
        key, at = _varint(content, at)
        if key in _OF_OTHER_MESSAGES:
            break
        if (kind := key & 7) == 2:
            length, at = _varint(content, at)
        else:
            length = _varint(content, at)[1] - at if kind == 0 else {1: 8, 5: 4}.get(kind, content.size)
        pieces[key >> 3].append(content[at : at + length])
        at += length
    if at != content.size:
        raise InputError(_NOT_A_TENSOR)
    joined = {number: x[0] if len(x) == 1 else np.concatenate(x) for number, x in pieces.items()}
    return defaultdict(lambda: np.empty(0, np.uint8), joined)


def _varint(content: Array, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(content[start : start + _LONGEST_VARINT].tolist()):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise InputError(_NOT_A_TENSOR)


def _varints(data: Array) -> Array:
    ends = np.flatnonzero(data < 128) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.sum() != data.size or lengths.max(initial=0) > _LONGEST_VARINT:
        raise InputError(_NOT_A_TENSOR)
    values = np.zeros(ends.size, np.uint64)
    for place in range(lengths.max(initial=0)):
        longer = lengths > place
        values[longer] |= (data[(ends - lengths + place)[longer]] & 127).astype(np.uint64) << np.uint64(
            7 * place
        )
    return values
