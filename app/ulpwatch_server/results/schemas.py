from collections.abc import Mapping
from datetime import datetime
from typing import Self

from pydantic import BaseModel, Field

from ulpwatch.errors import ErrorKind
from ulpwatch.jsonable import Json
from ulpwatch_server.results.models import Result, Status


class ErrorOut(BaseModel):
    kind: ErrorKind
    message: str


class Digests(BaseModel):
    inputs: str | None
    output: str | None
    kernel: str | None
    checks: str


class ResultOut(BaseModel):
    id: int
    run_id: int
    url: str
    name: str
    base_name: str
    status: Status
    device: str
    backend: str
    op: str | None
    dtype: str
    dims: dict[str, int]
    params: Json
    report: Json | None = Field(description="Null until it is judged, for an error, and for a bare status.")
    cause: str | None = Field(description="A failure's likeliest cause.")
    headline: str | None = Field(description="Why it failed, in a sentence that names the failing part.")
    error: ErrorOut | None
    note: str | None = Field(
        description="Why it is unsupported, the worker it waits for, or a client's message."
    )
    judged_by: str
    digests: Digests
    log: str = Field(description="What the compiler and the kernel printed.")
    environment: Json | None
    kernel_seconds: float | None
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def of(cls, result: Result, base_url: str, unserved: Mapping[str, str]) -> Self:
        waits = result.status == "queued" and result.queue in unserved
        derived = {
            "note": f"Waiting for {unserved[result.queue]}." if waits else result.note,
            "url": f"{base_url}/results/{result.id}",
            "error": {"kind": result.error_kind, "message": result.error_message}
            if result.status == "error"
            else None,
            "digests": {name: getattr(result, f"{name}_digest") for name in Digests.model_fields},
        }
        copied = {name: getattr(result, name) for name in cls.model_fields if name not in derived}
        return cls.model_validate({**copied, **derived})


class ElementsOut(BaseModel):
    """A window of the output folded to a matrix: the last axis gives the columns, the others the rows."""

    shape: list[int]
    row: int
    col: int
    actual: list[list[object]]
    expected: list[list[object]]
    error: list[list[object]] = Field(description="The magnitude of actual minus expected.")
    ulps: list[list[object]]
    note: str | None = Field(description="Which rows and columns were kept, if not all.")
