"""Tensors and heatmaps, each in a file whose SHA-256 is its name."""

import os
import uuid
from pathlib import Path

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from ulpwatch.errors import InputError
from ulpwatch.tensors.dtypes import Array, parse_dtype
from ulpwatch.tensors.identity import canonical_bytes, canonical_header, tensor_id
from ulpwatch.tensors.layout import TensorType, folded_shape, parse_shape


class TensorStore:
    def __init__(self, url: str) -> None:
        try:
            self._files, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise InputError(str(error), "ULPWATCH_STORAGE_URL") from None

    def put(self, tensor: Array) -> str:
        """Returns the id once the tensor is durable."""
        identifier = tensor_id(tensor)
        path = self._path(identifier)
        size = len(canonical_header(TensorType.of(tensor))) + tensor.nbytes
        if self._files.exists(path) and self._files.size(path) == size:
            return identifier
        if isinstance(self._files, LocalFileSystem):
            _write_durably(Path(path), tensor)
        else:
            with self._files.open(path, "wb") as file:
                for piece in canonical_bytes(tensor):
                    file.write(piece)
        return identifier

    def get(self, identifier: str) -> Array:
        """Raises OSError for a damaged file: judging one would blame a kernel for our fault."""
        with self._files.open(self._path(identifier), "rb") as file:
            try:
                dtype, _, shape = file.readline().decode().partition(" ")
                tensor = np.empty(parse_shape(shape.strip()), parse_dtype(dtype))
            except ValueError as error:
                raise OSError(f"the stored tensor {identifier} is damaged") from error
            complete = file.readinto(tensor.reshape(-1).view(np.uint8).data) == tensor.nbytes
        if not complete or tensor_id(tensor) != identifier:
            raise OSError(f"the stored tensor {identifier} is damaged")
        return tensor

    def window(self, identifier: str, tensor: TensorType, rows: range, columns: range) -> Array:
        """Reads only part of the tensor, folded to a matrix."""
        width, itemsize = folded_shape(tensor.shape)[1], tensor.dtype.itemsize
        first = len(canonical_header(tensor)) + columns.start * itemsize
        pieces = []
        with self._files.open(self._path(identifier), "rb") as file:
            for row in rows:
                file.seek(first + row * width * itemsize)
                pieces.append(file.read(len(columns) * itemsize))
        return np.frombuffer(b"".join(pieces), tensor.dtype).reshape(len(rows), len(columns))

    def _path(self, identifier: str) -> str:
        return f"{self._root}/{identifier[:2]}/{identifier}"


def _write_durably(path: Path, tensor: Array) -> None:
    """No reader ever sees half a file, which an object store promises by itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(canonical_bytes(tensor))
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
