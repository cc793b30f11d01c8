"""The tensor store. Each tensor or heatmap is a file whose name is its SHA-256."""

import errno
import hashlib
import mmap
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Array, parse_dtype
from ulpwatch.tensors.identity import canonical_bytes, tensor_id
from ulpwatch.tensors.layout import TensorType, folded_shape, parse_shape
from ulpwatch_server.storage.packing import INLINE, from_inline_id, inline_id, pack, unpack

_LOCAL_COPIES = 8
PACKED = ".packed"
_PARTIAL = ".partial"
_STAMP = "used-by-database-"
# More than the longest header.
_HEADER_BYTES = 1024
# The size of one request to a remote store.
_BLOCK_BYTES = 2**24
_HASHED_BYTES = 2**20
# Up to this size, hashing a tensor costs about as much as showing a window of it.
_ALWAYS_CHECKED_BYTES = 2**18
FILE_NAME = re.compile(r"[0-9a-f]{64}(\.packed)?")
# Up to this size, a tensor takes less room in its row than in a file, and saves two waits for the disk.
_MAX_INLINE_BYTES = 2048
_PAGE_BYTES = 1024
# A request costs more than a gap of this many pages does.
_GAP_PAGES = 4
_PAGES_AT_ONCE = 2**14

# From the starts and ends of byte ranges, counted from the first element, to their content.
ReadRanges = Callable[[list[int], list[int]], Sequence[bytes]]


class MissingTensorError(FileNotFoundError):
    """The file is not in the store."""


class DamagedTensorError(MissingTensorError):
    """The file's content does not match its name. It counts as missing, so storing it again repairs it."""

    def __init__(self, identifier: str) -> None:
        super().__init__(f"the stored tensor {identifier} is damaged")


class MappedTensor(NamedTuple):
    """A memory-mapped tensor.

    Its elements may be read once `fetch` has been given their row-major positions.
    """

    array: Array
    # None for a local file, which is all there.
    fetch: Callable[[Array], None] | None = None

    def window(self, rows: range, columns: range) -> Array:
        """Returns part of the tensor, folded to a matrix."""
        matrix = self.array.reshape(folded_shape(self.array.shape))
        if self.fetch:
            self.fetch(np.add.outer(np.array(rows, int) * matrix.shape[1], np.array(columns, int)))
        return matrix[rows.start : rows.stop, columns.start : columns.stop].copy()


class _SparseCopy:
    """A local copy of a remote tensor, of which only the parts that are looked at are downloaded.

    `array` maps a sparse file, and holds zeros wherever `fetch` has not been asked for the elements.
    """

    def __init__(self, kind: TensorType, read_ranges: ReadRanges) -> None:
        self._read_ranges = read_ranges
        self._present = np.zeros(-(-kind.nbytes // _PAGE_BYTES), bool)
        # It has no name, so its space is freed when the map goes.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(max(kind.nbytes, 1))
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self.array: Array = np.ndarray(kind.shape, kind.dtype, mapped)

    def fetch(self, positions: Array) -> None:
        """Downloads the elements at these row-major positions.

        Overlapping threads only write the same bytes.
        """
        pages = np.minimum(positions.ravel(), self.array.size - 1) // (_PAGE_BYTES // self.array.itemsize)
        missing = np.unique(pages[~self._present[pages]])
        for first in range(0, missing.size, _PAGES_AT_ONCE):
            wanted = missing[first : first + _PAGES_AT_ONCE]
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > _GAP_PAGES) + 1)
            starts = [int(run[0]) * _PAGE_BYTES for run in runs]
            ends = [min((int(run[-1]) + 1) * _PAGE_BYTES, self.array.nbytes) for run in runs]
            for start, content in zip(starts, self._read_ranges(starts, ends), strict=True):
                # Not through the map, where a full disk would be a SIGBUS.
                if os.pwrite(self._file.fileno(), content, start) < len(content):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._present[wanted] = True


class TensorStore:
    def __init__(
        self,
        url: str,
        before_write: Callable[[], None] = lambda: None,
        before_reuse: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`before_reuse` is called with the id of a file that is there already, to keep it from being
        deleted.
        """
        self._url, self._before_write, self._before_reuse = url, before_write, before_reuse
        try:
            # Other processes add and delete files, so no listing may be remembered.
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(str(error), "ULPWATCH_STORAGE_URL") from None
        self._is_local = isinstance(self._files, LocalFileSystem)
        self._sparse_copy = lru_cache(_LOCAL_COPIES)(self._new_sparse_copy)

    def without_database(self) -> "TensorStore":
        """Returns a store of the same files that leaves no stamp and records no use."""
        return TensorStore(self._url)

    def put(self, tensor: Array) -> str:
        """Returns the id once the tensor is durable."""
        identifier = tensor_id(tensor)
        self.write(identifier, canonical_bytes(tensor))
        return identifier

    def put_packed(self, tensor: Array) -> str:
        """Stores a tensor that has few distinct values, compactly. `mapped` cannot read it."""
        packed = pack(tensor)
        if len(packed) <= _MAX_INLINE_BYTES:
            return inline_id(packed)
        identifier = _packed_id(packed)
        self.write(identifier, [packed])
        return identifier

    def write(self, identifier: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Replaces a damaged file, and leaves an intact one alone."""
        self._before_write()
        if self.has(identifier):
            self._before_reuse(identifier)
            if self.is_intact(identifier):
                return
        self._write_whole(self._path(identifier), pieces)

    def _write_whole(self, path: str, pieces: Iterable[bytes | memoryview]) -> None:
        if self._is_local:
            write_durably(Path(path), pieces)
            return
        file = self._files.open(path, "wb", block_size=_BLOCK_BYTES)
        try:
            for piece in pieces:
                file.write(piece)
            file.close()
        except BaseException:
            # Closing would publish what has been written so far, and so would garbage collection.
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True
            raise

    def get(self, identifier: str) -> Array:
        """Reads a whole tensor. A damaged file raises OSError, or a kernel would be blamed for our fault."""
        if identifier.startswith(INLINE):
            return from_inline_id(identifier)
        if identifier.endswith(PACKED):
            with self.open(identifier) as file:
                packed = file.read()
            if _packed_id(packed) != identifier:
                raise DamagedTensorError(identifier)
            return unpack(packed)
        with self.open(identifier) as file:
            kind = _read_header(file, identifier)
            tensor = np.empty(kind.shape, kind.dtype)
            file.readinto(tensor.reshape(-1).view(np.uint8).data)
        if tensor_id(tensor) != identifier:
            raise DamagedTensorError(identifier)
        return tensor

    def mapped(self, identifier: str) -> MappedTensor:
        """Maps a tensor.

        A large one is read only where it is touched, and not hashed. It may be unaligned.
        """
        if self._is_local:
            with self.open(identifier) as file:
                tensor = _map(file, identifier)
            self._check_if_small(identifier, tensor.nbytes)
            return MappedTensor(tensor)
        with _as_missing_tensor(identifier):
            copy = self._sparse_copy(identifier, self._files.ukey(self._path(identifier)))
        return MappedTensor(copy.array, copy.fetch)

    def _check_if_small(self, identifier: str, size: int) -> None:
        if size <= _ALWAYS_CHECKED_BYTES and not self.is_intact(identifier):
            raise DamagedTensorError(identifier)

    def _new_sparse_copy(self, identifier: str, version: str) -> _SparseCopy:
        """`version` is for the cache, which must forget a damaged file once that is replaced."""
        with self.open(identifier, _HEADER_BYTES) as file:
            kind, first = _read_header(file, identifier), file.tell()
        self._check_if_small(identifier, kind.nbytes)

        def read_ranges(starts: list[int], ends: list[int]) -> list[bytes]:
            paths = [self._path(identifier)] * len(starts)
            with _as_missing_tensor(identifier):
                found = self._files.cat_ranges(paths, [first + x for x in starts], [first + x for x in ends])
                for content, start, end in zip(found, starts, ends, strict=True):
                    if isinstance(content, Exception):
                        raise content
                    if len(content) != end - start:
                        raise DamagedTensorError(identifier)
            return list(found)

        return _SparseCopy(kind, read_ranges)

    def checked_map(self, identifier: str) -> Array:
        """Like `get`, but the tensor is memory-mapped, so that a download need not fit in memory."""
        if identifier.startswith(INLINE) or identifier.endswith(PACKED):
            return self.get(identifier)
        tensor = self.mapped(identifier).array if self._is_local else self._download(identifier)
        if tensor_id(tensor) != identifier:
            raise DamagedTensorError(identifier)
        return tensor

    def _download(self, identifier: str) -> Array:
        """Maps a local copy. The copy has no name, so its space is freed when the map goes."""
        with self.open(identifier) as remote, tempfile.TemporaryFile() as file:
            shutil.copyfileobj(remote, file)
            file.seek(0)
            return _map(file, identifier)

    @contextmanager
    def open(self, identifier: str, read_ahead: int = _BLOCK_BYTES) -> Iterator[BufferedReader]:
        path = self._path(identifier)
        with _as_missing_tensor(identifier), self._files.open(path, "rb", block_size=read_ahead) as file:
            yield file

    def check(self) -> None:
        """Raises unless the store can be written, read, listed and deleted from."""
        if self._is_local:
            Path(self._root).mkdir(0o770, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._root) as file:
                file.write(b"ok")
            return
        self._files.pipe_file(probe := f"{self._root}/healthz", b"ok")
        self._files.cat_file(probe)
        self._files.ls(self._root)
        # Another process may be reading the probe. Deleting a key that is not there needs the same right.
        self._remove(f"{probe}-absent")

    def has(self, identifier: str) -> bool:
        return bool(self._files.exists(self._path(identifier)))

    def is_intact(self, identifier: str) -> bool:
        """Whether the file is there and matches its name. It reads the whole file."""
        digest = hashlib.sha256()
        try:
            with self.open(identifier) as file:
                while piece := file.read(_HASHED_BYTES):
                    digest.update(piece)
        except MissingTensorError:
            return False
        return identifier.startswith(digest.hexdigest())

    def stamps(self) -> set[str]:
        """Returns the stamps that databases have left here. See `storage.ownership`."""
        try:
            # fsspec would stat each entry of a folder, and could so miss both an old stamp and its successor.
            paths = (
                list(Path(self._root).iterdir())
                if self._is_local
                else self._files.ls(self._root, detail=False)
            )
        except FileNotFoundError:
            return set()
        names = (Path(path).name for path in paths)
        return {name.removeprefix(_STAMP) for name in names if name.startswith(_STAMP)}

    def add_stamp(self, stamp: str) -> None:
        self._write_whole(f"{self._root}/{_STAMP}{stamp}", [])

    def remove_stamp(self, stamp: str) -> None:
        self._remove(f"{self._root}/{_STAMP}{stamp}")

    def listing(self) -> Iterator[tuple[str, int]]:
        """Yields each file's id and size. Files that the store did not write are left out."""
        for folder in self._list(self._root):
            if re.fullmatch("[0-9a-f]{2}", prefix := Path(folder["name"]).name):
                for file in self._list(folder["name"]):
                    if FILE_NAME.fullmatch(name := Path(file["name"]).name) and name.startswith(prefix):
                        yield name, file["size"]

    def _list(self, folder: str) -> list[Json]:
        try:
            return list(self._files.ls(folder, detail=True))
        except FileNotFoundError:
            return []

    def partial_files(self) -> Iterable[Path]:
        """Returns the files that are being written, or that a killed process left.

        An object store has none.
        """
        return Path(self._root).glob(f"??/*{_PARTIAL}") if self._is_local else ()

    def written_before(self, identifier: str, moment: datetime) -> bool:
        try:
            return bool(self._files.modified(self._path(identifier)) < moment)
        except FileNotFoundError:
            return False

    def delete(self, identifier: str) -> None:
        self._remove(self._path(identifier))

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(path)

    def _path(self, identifier: str) -> str:
        return f"{self._root}/{identifier[:2]}/{identifier}"


def write_durably(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Writes, syncs and renames, so that no reader ever sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _packed_id(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest() + PACKED


@contextmanager
def _as_missing_tensor(identifier: str) -> Iterator[None]:
    try:
        yield
    except MissingTensorError:
        raise
    except FileNotFoundError:
        raise MissingTensorError(f"the tensor {identifier} is no longer in the store") from None


def _read_header(file: IO[bytes], identifier: str) -> TensorType:
    """Checks the header against the file's size, and leaves the file at the first element."""
    line, newline, _ = file.read(_HEADER_BYTES).partition(b"\n")
    try:
        dtype, _, shape = line.decode().partition(" ")
        kind = TensorType(parse_dtype(dtype), parse_shape(shape))
    except ValueError as error:
        raise DamagedTensorError(identifier) from error
    if not newline or file.seek(0, os.SEEK_END) != len(line) + 1 + kind.nbytes:
        raise DamagedTensorError(identifier)
    file.seek(len(line) + 1)
    return kind


def _map(file: IO[bytes], identifier: str) -> Array:
    kind, start = _read_header(file, identifier), file.tell()
    return np.ndarray(kind.shape, kind.dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), start)
