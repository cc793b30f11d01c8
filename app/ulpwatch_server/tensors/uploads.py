"""Keeps the tensors of an uploaded file."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_UNPACKED_BYTES
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.file_formats.base import StatedType, check_unpacked
from ulpwatch.tensors.files import TensorFile
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.projects.queries import ensure_project
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.queries import record_tensors

# What is so named gets deleted, and the data folder may hold a person's own files.
_FOLDER_START, _FOLDER_END = "upload-", ".ulpwatch-partial"


def upload_folder(service: Service) -> TemporaryDirectory[str]:
    return TemporaryDirectory(_FOLDER_END, _FOLDER_START, service.settings.data)


def upload_folders(service: Service) -> Iterable[Path]:
    """In use, or left by a killed process."""
    return service.settings.data.glob(f"{_FOLDER_START}*{_FOLDER_END}")


def store_upload(service: Service, project: str, file: TensorFile) -> dict[str, tuple[str, TensorType]]:
    """Each name's id and type. If one tensor cannot be read, none is kept."""
    limit = min(service.settings.max_upload_bytes, MAX_UNPACKED_BYTES)
    check_unpacked(file.entries.values(), limit)

    # Many tensors are read twice, so that only one at a time is unpacked.
    @lru_cache(maxsize=1)
    def read(name: str) -> Array:
        return file.pick(name if file.has_names else None).read()

    types = {name: TensorType.of(read(name)) for name in file.entries}
    _check_stated(file.stated, types.values())
    stored = {name: (service.store.put(read(name)), kind) for name, kind in types.items()}
    with service.database.writing() as session:
        record_tensors(session, ensure_project(session, project).id, dict(stored.values()))
    return stored


def _check_stated(stated: StatedType, found: Collection[TensorType]) -> None:
    message = f"the file says that it is {' and '.join(map(str, found)):.200}"
    if stated.dtype is not None and all(tensor.dtype != stated.dtype for tensor in found):
        raise InputError(message, "dtype")
    if stated.shape is not None and all(tensor.shape != stated.shape for tensor in found):
        raise InputError(message, "shape")
