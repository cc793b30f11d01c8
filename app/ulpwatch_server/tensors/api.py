"""The API's routes for tensors."""

import tempfile
from collections.abc import Collection
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from ulpwatch.cases.fields import ProjectName, TensorId
from ulpwatch.errors import InputError, within
from ulpwatch.limits import MAX_IDS_ASKED, MAX_UNPACKED_BYTES
from ulpwatch.report.schema import DTypeName
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.file_formats.base import StatedType, check_unpacked
from ulpwatch.tensors.files import OutgoingFile, TensorFile, open_file
from ulpwatch.tensors.layout import TensorType, parse_shape
from ulpwatch_server.db.lookups import NotFoundError, ensure_project, find_project, get_project
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import (
    dropped_among,
    held_among,
    record_tensors,
    record_uses,
    tensor_describer,
)
from ulpwatch_server.web.dependencies import ServiceDep, SessionDep, non_json_response
from ulpwatch_server.web.request_limits import write_router

_FILE_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}

InProject = Annotated[ProjectName, Query(description="The project that owns the tensor.", examples=["hello"])]

reads = APIRouter()
writes = write_router(lambda settings: settings.max_upload_bytes)
lookups = write_router()


class TensorIds(BaseModel):
    ids: Annotated[list[TensorId], Field(max_length=MAX_IDS_ASKED)]


class TensorOut(BaseModel):
    id: str = Field(
        description="The SHA-256 of a line such as `float32 3,4` and the little-endian, row-major bytes."
    )
    dtype: str
    shape: list[int]


class NamedTensorOut(TensorOut):
    name: str


class TensorsOut(BaseModel):
    tensors: list[NamedTensorOut]


@writes.post("/tensors", status_code=HTTPStatus.CREATED, openapi_extra={"requestBody": _FILE_BODY})
async def upload_tensor(
    request: Request,
    service: ServiceDep,
    project: InProject,
    dtype: Annotated[
        DTypeName | None, Query(description="For raw bytes, text, or a .npy that does not record its dtype.")
    ] = None,
    shape: Annotated[str | None, Query(description="For raw bytes or text, such as `3,4`.")] = None,
    name: Annotated[str | None, Query(description="Keep only the tensor of this name.")] = None,
    known: Annotated[
        Literal["text", "raw", "hex", "onnx"] | None,
        Query(alias="format", description="By default the content decides."),
    ] = None,
) -> TensorOut | TensorsOut:
    """The body is one file: .npy, .npz, .safetensors, .gguf, text or raw bytes."""
    with within("shape"):
        sizes = None if shape is None else parse_shape(shape)
    stated = StatedType.parse(dtype, sizes)
    # The file has no name, so not even a killed process leaves it behind.
    with tempfile.TemporaryFile(dir=service.settings.data) as spool:
        async for chunk in request.stream():
            await run_in_threadpool(spool.write, chunk)
        spool.flush()
        file = await run_in_threadpool(
            open_file, Path(f"/dev/fd/{spool.fileno()}"), stated, "", known, is_upload=True
        )
        stored = await run_in_threadpool(_store_upload, service, project, file.pick(name))
    listed = [
        {"name": key, "id": identifier, "dtype": tensor.dtype.name, "shape": tensor.shape}
        for key, (identifier, tensor) in stored.items()
    ]
    return (
        TensorOut.model_validate(listed[0])
        if len(listed) == 1
        else TensorsOut.model_validate({"tensors": listed})
    )


@lookups.post("/tensors/missing")
def missing_tensors(asked: TensorIds, project: InProject, service: ServiceDep) -> TensorIds:
    """Those of the ids that the project does not have intact. The others stay for the run that follows."""
    kept = _reserve(service, project, asked.ids)
    return TensorIds(ids=[key for key in asked.ids if key not in kept])


@reads.head("/tensors/{tensor_id}", response_class=Response)
def has_tensor(tensor_id: str, project: InProject, session: SessionDep, service: ServiceDep) -> Response:
    """200 if the project has this tensor intact, so that it need not be uploaded again; else 404."""
    _require_tensor(session, project, tensor_id)
    session.close()
    if not _reserve(service, project, [tensor_id]):
        raise NotFoundError("The store has lost this tensor, or its copy is damaged.")
    return Response()


@reads.get("/tensors/{tensor_id}", **non_json_response("application/octet-stream"))
def download_upload(tensor_id: str, project: InProject, session: SessionDep, service: ServiceDep) -> Response:
    """The tensor as .npy, or as .safetensors for bfloat16 and smaller floats."""
    _require_tensor(session, project, tensor_id)
    return tensor_response(tensor_id, service.store.checked_map(tensor_id), session)


def tensor_response(name: str, tensor: Array, session: Session) -> Response:
    """Streams a tensor.

    A slow download holds neither the tensor in memory nor a connection to the database.
    """
    session.close()
    file = OutgoingFile.of(name, tensor)
    headers = {"Content-Disposition": f'attachment; filename="{file.name}"', "Content-Length": str(file.size)}
    return StreamingResponse(file.pieces(), media_type="application/octet-stream", headers=headers)


def _reserve(service: Service, project: str, ids: Collection[str]) -> set[str]:
    """Returns those of the ids that the project has intact, and keeps retention off them for its next run."""
    with service.database.writing() as session:
        if (owner := find_project(session, project)) is None:
            return set()
        record_uses(session, held_among(session, owner.id, ids))
        # Retention may have come between, so look again.
        held = held_among(session, owner.id, ids)
    return set(filter(service.store.is_intact, held))


def _require_tensor(session: Session, project: str, tensor_id: str) -> None:
    owner = get_project(session, project).id
    if not tensor_id.isalnum() or tensor_describer(session, owner)(tensor_id) is None:
        raise NotFoundError("The project has no such tensor.")
    if dropped_among(session, owner, [tensor_id]):
        raise NotFoundError("The tensor was dropped to keep storage within its budget.")


def _store_upload(service: Service, project: str, file: TensorFile) -> dict[str, tuple[str, TensorType]]:
    """Stores a file's tensors, and returns each name's id and type. If one cannot be read, none is kept."""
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
