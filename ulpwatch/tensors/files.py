"""Tensor files. They are read by their content, whatever their name, and nothing is unpickled."""

import ast
import io
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import safetensors
import safetensors.numpy

from ulpwatch.errors import InputError, within
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, Shape, parse_dtype
from ulpwatch.tensors.layout import TensorType, check_shape

_NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER = 2**16
_MAX_SAFETENSORS_HEADER = 10**8
_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# What np.save writes for bfloat16 and float8, whose names it does not know.
_NAMELESS_WIDTHS = {"<V1": 1, "|V1": 1, "<f1": 1, "<V2": 2, "|V2": 2}


def load(
    path: str | os.PathLike[str], *, dtype: str | None = None, shape: Sequence[int] | None = None
) -> Array:
    """Reads a .npy, .safetensors or raw file as a read-only array.

    `dtype` and `shape` describe a file that lacks them; a file's own description wins.
    """
    try:
        return read_tensor(Path(path), dtype, None if shape is None else tuple(shape))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_tensor(path: Path, dtype_name: str | None, shape: Shape | None) -> Array:
    """As `load`, for a file whose path would mean nothing to the user."""
    with within("dtype"):
        dtype = None if dtype_name is None else parse_dtype(dtype_name)
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError("this is not a regular file")
    with path.open("rb") as file:
        head = file.read(10)
        if head.startswith(_NPY_MAGIC):
            return _read_npy(path, file, dtype)
    header_length = int.from_bytes(head[:8], "little")
    if head[8:] in (b'{"', b"{}", b"{ ", b"{\n") and header_length < _MAX_SAFETENSORS_HEADER:
        return _read_safetensors(path, header_length)
    if dtype is None or shape is None:
        raise InputError(_why_unreadable(head))
    return _map(path, TensorType(dtype, shape), offset=0)


def as_file(name: str, tensor: Array) -> tuple[str, bytes]:
    """The file's name and content. A .npy cannot say that it holds bfloat16 or float8."""
    if tensor.dtype in FORMATS and not issubclass(tensor.dtype.type, np.floating):
        return f"{name}.safetensors", safetensors.numpy.save({name: tensor})
    buffer = io.BytesIO()
    np.save(buffer, tensor, allow_pickle=False)
    return f"{name}.npy", buffer.getvalue()


def _why_unreadable(head: bytes) -> str:
    if not head:
        return "the file is empty"
    if head.startswith(b"PK\x03\x04"):
        return "this is a zip archive (.npz or .pt); save the one tensor as .npy or .safetensors"
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "this looks like a pickle, which is never loaded; if it is raw bytes, give dtype and shape"
    return "this is not a .npy or .safetensors file; if it is raw bytes, give both dtype and shape"


def _read_npy(path: Path, file: BinaryIO, given: DType | None) -> Array:
    # NumPy's own header reader stops at the `<f1` that np.save writes for float8_e5m2.
    file.seek(len(_NPY_MAGIC))
    length_width = 2 if file.read(2).startswith(b"\x01") else 4
    length = int.from_bytes(file.read(length_width), "little")
    try:
        header = ast.literal_eval(file.read(min(length, _MAX_NPY_HEADER)).decode())
        shape = tuple(int(size) for size in header["shape"])
        order: Literal["C", "F"] = "F" if header["fortran_order"] else "C"
        descr = header["descr"]
    except (ValueError, SyntaxError, KeyError, TypeError, OverflowError, MemoryError, RecursionError):
        raise InputError("the .npy header is truncated or damaged") from None
    offset = len(_NPY_MAGIC) + 2 + length_width + length
    return _map(path, TensorType(_npy_dtype(descr, given), shape), offset, order)


def _npy_dtype(descr: Any, given: DType | None) -> DType:
    if descr == "|O":
        raise InputError(
            "this .npy holds pickled Python objects, which are never loaded; save a numeric array"
        )
    if not isinstance(descr, str):
        raise InputError("this .npy holds records; save a numeric array")
    if width := _NAMELESS_WIDTHS.get(descr):
        if given is None or given.itemsize != width:
            likely = "bfloat16" if width == 2 else "float8_e4m3fn or another float8"
            raise InputError(
                f"np.save did not record this {width}-byte dtype; give it with --dtype ({likely})"
            )
        return given
    try:
        dtype = np.dtype(descr)
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f"the .npy header has the unknown dtype {descr!r:.40}") from None
    parse_dtype(dtype.name)
    return dtype


def _read_safetensors(path: Path, header_length: int) -> Array:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = list(file.keys())
            if len(names) != 1:
                raise InputError(
                    f"this .safetensors file holds {len(names)} tensors, not one: {names!s:.200}"
                )
            entry = file.get_slice(names[0])
            code, shape = entry.get_dtype(), tuple(entry.get_shape())
    except safetensors.SafetensorError as error:
        raise InputError(f"the .safetensors file is truncated or damaged: {error}") from None
    if code not in _SAFETENSORS_DTYPES:
        raise InputError(f"the .safetensors dtype {code} is not supported")
    return _map(path, TensorType(DTYPES[_SAFETENSORS_DTYPES[code]], shape), offset=8 + header_length)


def _map(path: Path, tensor: TensorType, offset: int, order: Literal["C", "F"] = "C") -> Array:
    with within("shape"):
        check_shape(tensor.shape)
    present = max(0, path.stat().st_size - offset)
    if present != tensor.nbytes:
        state = "truncated" if present < tensor.nbytes else "too long"
        raise InputError(f"the file is {state}: {tensor} takes {tensor.nbytes} bytes, but it holds {present}")
    if tensor.size == 0:
        return np.empty(tensor.shape, tensor.dtype)
    flat = np.asarray(np.memmap(path, np.uint8, "r", offset, (tensor.nbytes,)))
    return flat.view(tensor.dtype).reshape(tensor.shape, order=order)
