"""Reading and writing tensor files. The format is detected from the content, and no file's code is run."""

import io
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ulpwatch.errors import InputError, unknown
from ulpwatch.limits import MAX_UNPACKED_BYTES
from ulpwatch.tensors.dtypes import Array, Shape, bits_of, is_numpy_dtype
from ulpwatch.tensors.file_formats.base import StatedType, TensorEntry, check_unpacked, raw_entry
from ulpwatch.tensors.file_formats.gguf import GGUF_MAGIC, gguf_entries
from ulpwatch.tensors.file_formats.hex import HEX_SUFFIXES, STARTS_AS_HEX, read_hex
from ulpwatch.tensors.file_formats.npy import NPY_MAGIC, PICKLE_ADVICE, ZIP_MAGIC, npz_entries, read_npy
from ulpwatch.tensors.file_formats.onnx import onnx_entry
from ulpwatch.tensors.file_formats.pytorch import LEGACY_TORCH_MAGIC, is_torch_archive, torch_entries
from ulpwatch.tensors.file_formats.safetensors import SAFETENSORS_DTYPES, is_safetensors, safetensors_entries
from ulpwatch.tensors.file_formats.text import Table, check_text_size, read_table, text_shape, text_values
from ulpwatch.tensors.identity import canonical_bytes
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.packing import pack, packed_size

Format = Literal["npy", "npz", "safetensors", "gguf", "pt", "onnx", "hex", "text", "raw"]

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x19]")


def load(
    path: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    shape: Sequence[int] | None = None,
    name: str | None = None,
) -> Any:
    """Reads a tensor file as a read-only array, or one with several tensors as a dict of them by name.

    Args:
        path: A .npy, .npz, .safetensors, .gguf, .pt, .pb, hex, text or raw file.
        dtype: The dtype's name, for a file that does not record it. A file's own dtype wins.
        shape: The shape, for a file that does not record it. Raw bytes need both this and `dtype`.
        name: The one tensor to read from a file that names its tensors.

    Raises:
        InputError: The file is unreadable, damaged, a pickle of objects, or past a size limit.
    """
    file = open_file(Path(path), StatedType.parse(dtype, shape), label=str(path)).pick(name)
    return file.read() if len(file.entries) == 1 else file.read_all()


@dataclass(frozen=True)
class TensorFile:
    """An opened file, whose tensors are listed but not yet read. `table` is set for text."""

    # What messages call the file. It is empty where the path would mean nothing to the user.
    label: str
    format: Format
    stated: StatedType
    # A format without names has one entry, under "".
    entries: dict[str, TensorEntry]
    table: Table | None = None

    @property
    def has_names(self) -> bool:
        return self.format in ("npz", "safetensors", "gguf") or "" not in self.entries

    def pick(self, name: str | None) -> "TensorFile":
        """The file as if it held only that tensor."""
        if name is None:
            return self
        with label_errors(self.label):
            if not self.has_names:
                raise InputError(f"a {self.format} file has no names, so there is no {name!r:.100} to pick")
            if name not in self.entries:
                raise InputError(f"{unknown('tensor', name, self.entries):.500}")
        return TensorFile(self.label, self.format, self.stated, {name: self.entries[name]})

    def read(self) -> Array:
        """The file's only tensor. Raises InputError if it has several."""
        if len(self.entries) > 1:
            with label_errors(self.label):
                names = f"{', '.join(self.entries):.200}"
                raise InputError(f"the file holds {len(self.entries)} tensors; pick one by name: {names}")
        return next(iter(self.read_all().values()))

    def read_all(self, limit: int = MAX_UNPACKED_BYTES) -> dict[str, Array]:
        tensors = {}
        with label_errors(self.label):
            check_unpacked(self.entries.values(), limit)
            for name, entry in self.entries.items():
                with label_errors(f"tensor {name!r:.100}" if self.has_names else ""):
                    tensors[name] = entry.read()
                tensors[name].flags.writeable = False
        return tensors


def open_file(
    path: Path, stated: StatedType, label: str, known: Format | None = None, is_upload: bool = False
) -> TensorFile:
    """Lists a file's tensors. The file is mapped once, however many it holds. `known` skips detection.

    A server unpickles no upload, even with restrictions, since it runs outside the sandbox.
    """
    with label_errors(label):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("this is not a regular file")
        content = np.asarray(np.memmap(path, np.uint8, "r")) if status.st_size else np.empty(0, np.uint8)
        kind = known or _detect_format(path, content, stated)
        if kind == "pt" and is_upload:
            raise InputError(PICKLE_ADVICE)
        if kind == "text":
            table = read_table(path)
            entry = TensorEntry(
                lambda: text_values(table, stated.dtype).reshape(text_shape(table, stated.shape))
            )
            return TensorFile(label, kind, stated, {"": entry}, table)
        entries = _list_entries(kind, path, content, stated)
        if not entries:
            raise InputError("the file holds no tensors")
        return TensorFile(label, kind, stated, entries)


def read_tensor(path: Path, dtype_name: str | None, shape: Sequence[int] | None) -> Array:
    """The only tensor of a file. Errors leave out the path, which would mean nothing to the user."""
    return open_file(path, StatedType.parse(dtype_name, shape), label="").read()


@dataclass(frozen=True)
class OutgoingFile:
    """A tensor written as a file piece by piece, so that no full-size copy is made."""

    name: str
    header: bytes
    tensor: Array
    is_packed: bool = False

    @classmethod
    def of(cls, name: str, tensor: Array) -> "OutgoingFile":
        """Uses .npy, or .safetensors for the floats that NumPy lacks.

        That packs float4 and float6, so it takes them only in rows of whole bytes.
        """
        kind = TensorType.of(tensor)
        code = next((code for code, dtype in SAFETENSORS_DTYPES.items() if dtype == kind.dtype.name), None)
        is_packed = bits_of(kind.dtype) < 8
        size = packed_size(kind) if is_packed else kind.nbytes
        if is_numpy_dtype(kind.dtype) or code is None or size is None:
            return cls(f"{name}.npy", _npy_header(kind), tensor)
        return cls(
            f"{name}.safetensors", _safetensors_header(name, code, kind.shape, size), tensor, is_packed
        )

    @property
    def size(self) -> int:
        bits = bits_of(self.tensor.dtype) if self.is_packed else 8
        return len(self.header) + self.tensor.nbytes * bits // 8

    def pieces(self) -> Iterator[bytes]:
        yield self.header
        for piece in islice(canonical_bytes(self.tensor), 1, None):
            yield pack(np.frombuffer(piece, self.tensor.dtype)).tobytes() if self.is_packed else bytes(piece)


def as_file(name: str, tensor: Array) -> tuple[str, bytes]:
    """The name and the whole content of a file that holds the tensor."""
    file = OutgoingFile.of(name, tensor)
    return file.name, b"".join(file.pieces())


@contextmanager
def label_errors(label: str) -> Iterator[None]:
    """Starts the message of any InputError or OSError from the `with` block with this label."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {label or 'the file'}: {error.strerror or error}") from error
    except InputError as error:
        if not label:
            raise
        raise InputError(f"{label}: {error}") from error


def _detect_format(path: Path, content: Array, stated: StatedType) -> Format:
    head, suffix = content[:4096].tobytes(), path.suffix.lower()
    if head.startswith(NPY_MAGIC):
        return "npy"
    if is_safetensors(head):
        return "safetensors"
    if is_torch_archive(head) or head.startswith(LEGACY_TORCH_MAGIC):
        return "pt"
    if suffix == ".pb":
        return "onnx"
    is_text = bool(head) and not _BINARY.search(head)
    is_raw_size = stated.type and content.size in (stated.type.nbytes, packed_size(stated.type))
    if (suffix in HEX_SUFFIXES and (is_text or not is_raw_size)) or (
        is_text and STARTS_AS_HEX.match(head) and not (is_raw_size and suffix in (".bin", ".raw"))
    ):
        return "hex"
    has_digits = is_text and re.search(rb"\d|nan|inf", head, re.IGNORECASE)
    may_be_text = has_digits and suffix not in (".bin", ".raw")
    named_otherwise = suffix in (".npz", ".gguf") or (suffix in _TEXT_SUFFIXES and is_text)
    # Raw values may look like anything, so a file of exactly the stated size is taken to be raw.
    if stated.type and is_raw_size and not named_otherwise:
        return "text" if may_be_text and b"\n" in head and _holds_numbers(path, stated.type.size) else "raw"
    if head.startswith(ZIP_MAGIC):
        return "npz"
    if head.startswith(GGUF_MAGIC):
        return "gguf"
    if suffix in _PICKLE_SUFFIXES:
        raise InputError(PICKLE_ADVICE)
    if head and suffix in (".npy", ".npz", ".safetensors", ".gguf"):
        raise InputError(f"this is not a {suffix} file, or its start is truncated or damaged")
    return "text" if may_be_text or (head and suffix in _TEXT_SUFFIXES) else "raw"


def _holds_numbers(path: Path, count: int) -> bool:
    """Whether a file of the stated raw size is really text with `count` values: `1.5,` is 4 bytes too.

    One raw value can spell a number by chance, but hardly several.
    """
    # Text that is too large to read must not pass for raw bytes.
    check_text_size(path)
    try:
        return count > 1 and read_table(path).values.size == count
    except InputError:
        return False


def _list_entries(kind: Format, path: Path, content: Array, stated: StatedType) -> dict[str, TensorEntry]:
    if kind == "npz":
        return npz_entries(path, content, stated.dtype)
    if kind == "safetensors":
        return safetensors_entries(path, content)
    if kind == "gguf":
        return gguf_entries(path)
    if kind == "pt":
        return torch_entries(path, is_torch_archive(content[:4096].tobytes()))
    if kind == "onnx":
        return {"": onnx_entry(content)}
    if kind == "hex":
        return {"": TensorEntry(lambda: read_hex(path, stated))}
    if kind == "npy":
        return {"": TensorEntry(lambda: read_npy(content, stated.dtype))}
    if (described := stated.type) is None:
        raise InputError(_why_unreadable(content[:2].tobytes()))
    return {"": raw_entry(content, described)}


def _why_unreadable(head: bytes) -> str:
    if not head:
        return "the file is empty"
    if head in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return f"{PICKLE_ADVICE}. If it is raw bytes, give both dtype and shape"
    return (
        "this is not a .npy, .npz, .safetensors, .gguf, .pt or UTF-8 text file; "
        "if it is raw bytes, give both dtype and shape"
    )


def _npy_header(kind: TensorType) -> bytes:
    # NumPy reads a name such as int4 once ml_dtypes is imported, though it never writes one.
    descr = kind.dtype.str if is_numpy_dtype(kind.dtype) else kind.dtype.name
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        buffer, {"descr": descr, "fortran_order": False, "shape": kind.shape}
    )
    return buffer.getvalue()


def _safetensors_header(name: str, code: str, shape: Shape, size: int) -> bytes:
    """Padded with spaces, so that the elements are aligned."""
    described = {name: {"dtype": code, "shape": shape, "data_offsets": [0, size]}}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
