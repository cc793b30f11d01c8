"""NumPy's .npy, and .npz, which is a zip archive of .npy files."""

import ast
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.tensors.dtypes import Array, DType, parse_dtype
from ulpwatch.tensors.file_formats.base import (
    TensorEntry,
    check_directory_size,
    check_tensor_count,
    join_pieces,
    view_as,
)
from ulpwatch.tensors.layout import TensorType

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 2**16
# What np.save writes for the dtypes of ml_dtypes, whose names it does not know.
_UNNAMED_DTYPE_BYTES = {"<V1": 1, "|V1": 1, "<f1": 1, "<V2": 2, "|V2": 2}

_END_RECORD = b"PK\x05\x06"
_ZIP64_LOCATOR = b"PK\x06\x07"
ZIP_MAGIC = (b"PK\x03\x04", _END_RECORD)
PICKLE_ADVICE = (
    "this is a pickle (.pt or .pkl), which is never loaded, because that can run code; "
    "save the tensors with safetensors.torch.save_file or np.save"
)
_LOCAL_HEADER_BYTES = 30
_PIECE_BYTES = 2**20


def read_npy(content: Array, given: DType | None) -> Array:
    """The array in a .npy file's bytes. `given` is the user's dtype, for a file that does not record one."""
    # NumPy's own header reader stops at the `<f1` that np.save writes for float8_e5m2.
    head = content[:12].tobytes()
    if not head.startswith(NPY_MAGIC):
        raise InputError("this is not a .npy array")
    start = 10 if head[6:7] == b"\x01" else 12
    length = int.from_bytes(head[8:start], "little")
    try:
        text = content[start : start + min(length, _MAX_HEADER)].tobytes().decode()
        # Python 2 wrote some sizes as long integers, such as 2L.
        header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))
        shape = tuple(int(size) for size in header["shape"])
        order: Literal["C", "F"] = "F" if header["fortran_order"] else "C"
        descr = header["descr"]
    except (ValueError, SyntaxError, KeyError, TypeError, OverflowError, MemoryError, RecursionError):
        raise InputError("the .npy header is truncated or damaged") from None
    return view_as(content[start + length :], TensorType(_npy_dtype(descr, given), shape), order)


def npz_entries(path: Path, content: Array, dtype: DType | None) -> dict[str, TensorEntry]:
    count, size = _directory_size(content)
    check_tensor_count(count)
    check_directory_size(size)
    with _zip_errors():
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    if any(member.filename.endswith("data.pkl") for member in members):
        raise InputError(PICKLE_ADVICE)
    entries = {
        member.filename.removesuffix(".npy"): TensorEntry(
            partial(_read_member, archive, member, content, dtype),
            0 if member.compress_type == zipfile.ZIP_STORED else member.file_size,
        )
        for member in members
    }
    # A damaged directory can end early, and zipfile then lists fewer members without a word.
    if len(entries) != count or sum(member.compress_size for member in members) > content.size:
        raise InputError("the .npz file is damaged: its members are repeated, lost or overlapping")
    return entries


def _npy_dtype(descr: Any, given: DType | None) -> DType:
    if descr in ("|O", "|O4", "|O8"):
        raise InputError(
            "this .npy holds pickled Python objects, which are never loaded; save a numeric array"
        )
    if not isinstance(descr, str):
        raise InputError("this .npy holds records; save a numeric array")
    if width := _UNNAMED_DTYPE_BYTES.get(descr):
        # ml_dtypes gives the kind `f` to this float8 alone.
        only = "float8_e5m2" if descr == "<f1" else None
        if given is None or given.itemsize != width or only not in (None, given.name):
            likely = only or ("bfloat16" if width == 2 else "float8_e4m3fn, float4_e2m1fn, int4 or the like")
            raise InputError(
                f"np.save did not record this {width}-byte dtype; give it with --dtype ({likely})"
            )
        return given
    try:
        dtype = np.dtype(descr)
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f"the .npy header has the unknown dtype {descr!r:.40}") from None
    if dtype.kind in "SU":
        raise InputError("this .npy holds strings; save a numeric array")
    parse_dtype(dtype.name)
    return dtype


def _directory_size(content: Array) -> tuple[int, int]:
    """The number of members and the directory's bytes, from the records that end the archive.

    A huge directory can thus be refused without being read.
    """
    before, found, record = content[-(2**17) :].tobytes().rpartition(_END_RECORD)
    if not found:
        raise InputError("the .npz file is truncated or damaged: its directory is missing")
    size = before[-36:-28] if before[-20:].startswith(_ZIP64_LOCATOR) else record[8:12]
    return int.from_bytes(record[6:8], "little"), int.from_bytes(size, "little")


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, content: Array, dtype: DType | None
) -> Array:
    # zipfile does not bound what the other methods unpack at once, and NumPy writes none of them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError("this member is damaged, or not compressed as np.savez_compressed does it")
    with _zip_errors(), archive.open(member) as stream:
        pieces = iter(partial(stream.read, _PIECE_BYTES), b"")
        stored = member.compress_type == zipfile.ZIP_STORED
        npy = _map_stored_member(member, content) if stored else join_pieces(pieces, member.file_size)
    return read_npy(npy, dtype)


def _map_stored_member(member: zipfile.ZipInfo, content: Array) -> Array:
    header_end = member.header_offset + _LOCAL_HEADER_BYTES
    start = header_end + sum(struct.unpack("<HH", content[header_end - 4 : header_end].tobytes()))
    npy = content[start : start + member.file_size]
    if zlib.crc32(npy.data) != member.CRC:
        raise zipfile.BadZipFile("a checksum is wrong")
    return npy


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError) as error:
        raise InputError(f"the .npz file is truncated or damaged: {error!s:.200}") from None
