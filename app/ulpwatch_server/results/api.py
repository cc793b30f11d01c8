from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response

from ulpwatch.cases.repro import case_of
from ulpwatch.html.heatmap import render_png
from ulpwatch_server.hosts.queries import unserved_queues
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.results.evidence import View, get_tensor, read_elements, view_of
from ulpwatch_server.results.models import Status
from ulpwatch_server.results.queries import get_result, list_results, point_of
from ulpwatch_server.results.schemas import ElementsOut, ResultOut
from ulpwatch_server.runs.queries import get_run
from ulpwatch_server.tensors.api import tensor_response
from ulpwatch_server.web import BaseUrl, Page, Paged, Reading, TheService, answers_with

reads = APIRouter()

MAX_WINDOW_SIDE = 256
_PART = "One of the report's `parts`, or empty for the main output. By default, the first output that failed."
Corner = Annotated[
    int | None, Query(ge=0, description="Where the window starts. By default it holds the worst element.")
]
Side = Annotated[int, Query(ge=1, le=MAX_WINDOW_SIDE, description="The window's size.")]


def _view(
    result_id: int,
    session: Reading,
    part: Annotated[str | None, Query(description=_PART)] = None,
) -> View:
    return view_of(session, get_result(session, result_id), part)


Viewed = Annotated[View, Depends(_view)]


@reads.get("/runs/{run_id:id}/results")
def read_results(
    run_id: int,
    session: Reading,
    paging: Paged,
    base_url: BaseUrl,
    status: Annotated[Status | None, Query(description="Only results with this status.")] = None,
) -> Page[ResultOut]:
    """A run's results, in the order of its cases."""
    results, cursor = paging.split(list_results(session, get_run(session, run_id).id, status, paging))
    unserved = unserved_queues(session, run_id)
    return Page(items=[ResultOut.of(result, base_url, unserved) for result in results], next=cursor)


@reads.get("/results/{result_id:id}")
def read_result(result_id: int, session: Reading, base_url: BaseUrl) -> ResultOut:
    """One result, with its report or its error."""
    result = get_result(session, result_id)
    return ResultOut.of(result, base_url, unserved_queues(session, result.run_id))


@reads.get("/results/{result_id:id}/case")
def read_case(result_id: int, session: Reading) -> dict[str, Any]:
    """This result's case without its sweeps, ready to be posted or run again."""
    result = get_result(session, result_id)
    if result.judged_by == "client":
        raise NotFoundError(
            "This result was judged elsewhere, so there is no case to run again. "
            f"Run {result.name} where it came from."
        )
    return case_of(point_of(result))


@reads.get("/results/{result_id:id}/heatmap.png", **answers_with("image/png"))
def read_heatmap(
    view: Viewed,
    service: TheService,
    size: Annotated[int, Query(ge=16, le=2048, description="The most pixels on a side.")] = 512,
) -> Response:
    """Where the errors are. At any size, a cell shows the worst of its elements."""
    if view.figures.heatmap_id in view.dropped:
        raise NotFoundError("The heatmap was dropped to keep storage within its budget.")
    if view.figures.heatmap_id is None or view.report is None:
        raise NotFoundError("This result has no heatmap: no element was compared, or none was sent.")
    picture = render_png(service.store.get(view.figures.heatmap_id), view.report, size)
    return Response(picture, media_type="image/png", headers={"Cache-Control": "private, max-age=3600"})


@reads.get("/results/{result_id:id}/elements")
def read_window(
    view: Viewed,
    session: Reading,
    service: TheService,
    row: Corner = None,
    col: Corner = None,
    rows: Side = 16,
    cols: Side = 16,
) -> ElementsOut:
    """A window of kept values. The last axis gives the columns, and the others the rows."""
    return read_elements(session, service.store, view, (row, col), (rows, cols))


@reads.get("/results/{result_id:id}/tensors/{name}", **answers_with("application/octet-stream"))
def download_tensor(view: Viewed, name: str, session: Reading, service: TheService) -> Response:
    """`actual`, `expected` or a regenerated input, as .npy (.safetensors for bfloat16 and float8)."""
    if name in view.stored_ids:
        return tensor_response(name, service.store.checked_map(view.stored_ids[name]), session)
    return tensor_response(name, get_tensor(session, service.store, view, name), session)
