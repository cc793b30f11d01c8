"""Safetensors. Its library checks the header; the tensors are mapped here, since it would copy them."""

import json
from functools import partial
from pathlib import Path

import safetensors

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import DTYPES, Array, bits_of
from ulpwatch.tensors.file_formats.base import (
    TensorEntry,
    check_directory_size,
    check_tensor_count,
    packed_entry,
    view_as,
)
from ulpwatch.tensors.layout import TensorType

_MAX_HEADER = 10**8
SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_safetensors(head: bytes) -> bool:
    return head[8:10] in (b'{"', b"{}", b"{ ", b"{\n") and int.from_bytes(head[:8], "little") < _MAX_HEADER


def safetensors_entries(path: Path, content: Array) -> dict[str, TensorEntry]:
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    check_directory_size(start)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = list(file.keys())
    except safetensors.SafetensorError as error:
        raise InputError(f"the .safetensors file is truncated or damaged: {error}") from None
    check_tensor_count(len(names))
    header = json.loads(content[8:start].tobytes())
    if not all(isinstance(header[name], dict) for name in names):
        raise InputError("the .safetensors header is damaged")
    return {name: _entry(header[name], content[start:]) for name in names}


def _entry(described: Json, data: Array) -> TensorEntry:
    if described["dtype"] not in list(SAFETENSORS_DTYPES):
        return TensorEntry(partial(_refuse, described["dtype"]))
    first, end = described["data_offsets"]
    tensor = TensorType(DTYPES[SAFETENSORS_DTYPES[described["dtype"]]], tuple(described["shape"]))
    if bits_of(tensor.dtype) < 8:
        return packed_entry(data[first:end], tensor)
    return TensorEntry(partial(view_as, data[first:end], tensor))


def _refuse(code: object) -> Array:
    raise InputError(f"the .safetensors dtype {code} is not supported")
