"""The API's routes for results, and their JSON."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.cases.repro import case_of
from ulpwatch.errors import ErrorKind
from ulpwatch.html.heatmap import at_reported_shape, render_png
from ulpwatch.jsonable import Json
from ulpwatch_server.db.lookups import NotFoundError, get_result, get_run
from ulpwatch_server.db.tables import Result, Status
from ulpwatch_server.results.evidence import ElementsOut, OutputView, get_tensor, read_elements, view_of
from ulpwatch_server.results.recording import point_of
from ulpwatch_server.tensors.api import tensor_response
from ulpwatch_server.web.dependencies import (
    BaseUrl,
    Page,
    Paging,
    PagingDep,
    ServiceDep,
    SessionDep,
    non_json_response,
)
from ulpwatch_server.workers.queues import unserved_queues

_MAX_WINDOW_SIDE = 256
_PART_HELP = (
    "One of the report's `parts`, or empty for the main output. By default, the first output that failed."
)

Corner = Annotated[
    int | None, Query(ge=0, description="Where the window starts. By default it holds the worst element.")
]
Side = Annotated[int, Query(ge=1, le=_MAX_WINDOW_SIDE, description="The window's size.")]

reads = APIRouter()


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


def _view(
    result_id: int,
    session: SessionDep,
    part: Annotated[str | None, Query(description=_PART_HELP)] = None,
) -> OutputView:
    return view_of(session, get_result(session, result_id), part)


OutputDep = Annotated[OutputView, Depends(_view)]


@reads.get("/runs/{run_id:id}/results")
def read_results(
    run_id: int,
    session: SessionDep,
    paging: PagingDep,
    base_url: BaseUrl,
    status: Annotated[Status | None, Query(description="Only results with this status.")] = None,
) -> Page[ResultOut]:
    """A run's results, in the order of its cases."""
    results, cursor = paging.split(_list_results(session, get_run(session, run_id).id, status, paging))
    unserved = unserved_queues(session, run_id)
    return Page(items=[ResultOut.of(result, base_url, unserved) for result in results], next=cursor)


@reads.get("/results/{result_id:id}")
def read_result(result_id: int, session: SessionDep, base_url: BaseUrl) -> ResultOut:
    """One result, with its report or its error."""
    result = get_result(session, result_id)
    return ResultOut.of(result, base_url, unserved_queues(session, result.run_id))


@reads.get("/results/{result_id:id}/case")
def read_case(result_id: int, session: SessionDep) -> dict[str, Any]:
    """This result's case without its sweeps, ready to be posted or run again."""
    result = get_result(session, result_id)
    if result.judged_by == "client":
        raise NotFoundError(
            "This result was judged elsewhere, so there is no case to run again. "
            f"Run {result.name} where it came from."
        )
    return case_of(point_of(result))


@reads.get("/results/{result_id:id}/heatmap.png", **non_json_response("image/png"))
def read_heatmap(
    view: OutputDep,
    service: ServiceDep,
    size: Annotated[int, Query(ge=16, le=2048, description="The most pixels on a side.")] = 512,
) -> Response:
    """Where the errors are. At any size, a cell shows the worst of its elements."""
    if view.columns.heatmap_id in view.dropped:
        raise NotFoundError("The heatmap was dropped to keep storage within its budget.")
    if view.columns.heatmap_id is None or view.report is None:
        raise NotFoundError("This result has no heatmap: no element was compared, or none was sent.")
    cells = at_reported_shape(service.store.get(view.columns.heatmap_id), view.report)
    picture = render_png(cells, view.report, size)
    return Response(picture, media_type="image/png", headers={"Cache-Control": "private, max-age=3600"})


@reads.get("/results/{result_id:id}/elements")
def read_window(
    view: OutputDep,
    session: SessionDep,
    service: ServiceDep,
    row: Corner = None,
    col: Corner = None,
    rows: Side = 16,
    cols: Side = 16,
) -> ElementsOut:
    """A window of kept values. The last axis gives the columns, and the others the rows."""
    return read_elements(session, service.store, view, (row, col), (rows, cols))


@reads.get("/results/{result_id:id}/tensors/{name}", **non_json_response("application/octet-stream"))
def download_tensor(view: OutputDep, name: str, session: SessionDep, service: ServiceDep) -> Response:
    """`actual`, `expected` or a regenerated input, as .npy (.safetensors for bfloat16 and smaller floats)."""
    if name in view.stored_ids:
        return tensor_response(name, service.store.checked_map(view.stored_ids[name]), session)
    return tensor_response(name, get_tensor(session, service.store, view, name), session)


def _list_results(session: Session, run_id: int, status: str | None, paging: Paging) -> Sequence[Result]:
    """In the order of submission, which stays the same while results arrive."""
    query = select(Result).where(Result.run_id == run_id, Result.id > (paging.cursor or 0))
    if status:
        query = query.where(Result.status == status)
    return session.scalars(query.order_by(Result.id).limit(paging.limit + 1)).all()
