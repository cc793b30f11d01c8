"""The result page, its forms, and the routes that its heatmap explorer fetches from."""

import math
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError, unknown
from ulpwatch.html.charts import scatter_of
from ulpwatch.html.explorer.planes import Plane
from ulpwatch.html.heatmap import ColourScale, at_reported_shape, render_png
from ulpwatch.html.model_view import ModelView, is_model
from ulpwatch.html.report_page import ReportContext
from ulpwatch_server.auth.callers import TokenName
from ulpwatch_server.commits.lineage import commit_lineage
from ulpwatch_server.db.lookups import NotFoundError, get_result
from ulpwatch_server.db.tables import Acknowledgement, Part, Result
from ulpwatch_server.history.api import AcknowledgementIn, create_acknowledgement, withdraw_acknowledgement
from ulpwatch_server.history.changes import changes_of_result
from ulpwatch_server.history.parts import Followed, drifted_layers
from ulpwatch_server.history.timeline import Blame, blame
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.results.api import OutputDep
from ulpwatch_server.results.evidence import OutputView, view_of
from ulpwatch_server.results.explorer_reader import ExplorerReader, explorer_context, kept_elements
from ulpwatch_server.results.what_if import rules_to_try, try_rule
from ulpwatch_server.storage.catalog import unless_dropped
from ulpwatch_server.storage.store import TensorStore
from ulpwatch_server.web.dependencies import BaseUrl, ServiceDep, SessionDep, render, see_other
from ulpwatch_server.web.request_limits import form_router
from ulpwatch_server.workers.queues import unserved_queues

_PICTURE_SIZE = 512
_CACHED = {"Cache-Control": "private, max-age=3600"}

QueryField = Annotated[str, Query(max_length=1000)]
TileIndex = Annotated[int, Query(ge=0, lt=2**56)]

router = APIRouter()
forms = form_router()


@dataclass(frozen=True)
class ResultHistory:
    """What history says of one result, and the result that it is compared with."""

    # By the name of each list of its run's changes that the result is in.
    changes: dict[str, Change]
    blame: Blame
    acknowledgement: Acknowledgement | None
    baseline: Result | None
    # The kind of acknowledgement that the result can be given.
    offer: str | None


@router.get("/results/{result_id:id}")
def result_page(
    result_id: int,
    session: SessionDep,
    service: ServiceDep,
    base_url: BaseUrl,
    part: str | None = None,
    rule: QueryField = "",
    settings: QueryField = "",
) -> HTMLResponse:
    result = get_result(session, result_id)
    view = view_of(session, result, part)
    waiting = result.status in ("queued", "running")
    result_history = None if waiting or view.uploaded else _result_history_of(session, result)
    model = _model_view(session, result, result_history)
    if (
        model
        and part is None
        and result.status == "passed"
        and (notable := next(iter(model.drifted), model.closest))
    ):
        view = view_of(session, result, notable.name)
    baseline = result_history and _baseline_view(session, result_history, view)
    return render(
        "result.html",
        result=result,
        view=view,
        waiting=waiting,
        uploaded=view.uploaded,
        base_url=base_url,
        report_context=_report_context(session, service.store, view),
        result_history=result_history,
        baseline=baseline,
        legend=ColourScale.of(view.report).legend() if baseline and view.report else None,
        model=model,
        with_heatmaps=set() if model else _parts_with_heatmaps(session, result),
        unserved=unserved_queues(session, result.run_id) if waiting else {},
        rules=rules_to_try(session, view),
        asked={"rule": rule, "settings": settings},
        trial=try_rule(session, service.store, view, rule, settings) if rule else None,
    )


def _report_context(session: Session, store: TensorStore, view: OutputView) -> ReportContext | None:
    if view.report is None:
        return None
    try:
        scatter = scatter_of(kept_elements(session, store, view))
    except (OSError, ValueError):
        # A lost or damaged tensor costs one chart, and not the verdict.
        scatter = None
    return ReportContext.of(view.report, explorer_context(session, store, view), scatter, view.part)


def _model_view(session: Session, result: Result, result_history: ResultHistory | None) -> ModelView | None:
    if result.report is None or not is_model(result.report):
        return None
    baseline = result_history and result_history.baseline
    return ModelView.of(result.report, drifted_layers(session, baseline.id, result.id) if baseline else ())


def _parts_with_heatmaps(session: Session, result: Result) -> set[str]:
    """The empty name stands for the main output."""
    if not (result.report and result.report["parts"]):
        return set()
    has_own = session.scalar(select(unless_dropped(Result.heatmap_id)).where(Result.id == result.id))
    own = [""] if has_own else []
    query = select(Part.name).where(Part.result_id == result.id, unless_dropped(Part.heatmap_id).is_not(None))
    return {*own, *session.scalars(query)}


@router.get("/results/{result_id:id}/beside/{other_id:id}.png")
def heatmap_beside(
    result_id: int, other_id: int, session: SessionDep, service: ServiceDep, part: str | None = None
) -> Response:
    """Draws another result's heatmap in the colours of this one's."""
    own, other = (view_of(session, get_result(session, key), part) for key in (result_id, other_id))
    if own.report is None or other.report is None or other.heatmap_id is None:
        raise NotFoundError("This result has no heatmap, or it was dropped.")
    cells = at_reported_shape(service.store.get(other.heatmap_id), other.report)
    picture = render_png(cells, own.report, _PICTURE_SIZE)
    return Response(picture, media_type="image/png", headers={"Cache-Control": "private, max-age=3600"})


@forms.post("/results/{result_id:id}/acknowledge")
def acknowledge_result(
    result_id: int,
    service: ServiceDep,
    token: TokenName,
    kind: Annotated[str, Form()],
    note: Annotated[str, Form()] = "",
    link: Annotated[str, Form()] = "",
) -> RedirectResponse:
    body = AcknowledgementIn.parse({"kind": kind, "note": note, "link": link.strip() or None})
    create_acknowledgement(result_id, body, service, token)
    return see_other(f"/results/{result_id}")


@forms.post("/results/{result_id:id}/withdraw/{acknowledgement_id:id}")
def withdraw_from_result(result_id: int, acknowledgement_id: int, service: ServiceDep) -> RedirectResponse:
    withdraw_acknowledgement(acknowledgement_id, service)
    return see_other(f"/results/{result_id}")


def _result_history_of(session: Session, result: Result) -> ResultHistory:
    run = result.run
    changes, at_baseline = changes_of_result(session, run, result.series_id)
    record = next((change.acknowledgement for change in changes.values() if change.acknowledgement), None)
    broken = any(change.after and change.after.broken for change in changes.values())
    offer = "known_failure" if broken else "accepted_drift" if "drifted" in changes else None
    since = Blame()
    if broken and run.commit:
        since = blame(session, commit_lineage(session, run.commit), Followed(result.series_id))
    before = next((change.before for change in changes.values() if change.before), at_baseline)
    return ResultHistory(
        changes, since, record, before and get_result(session, before.id), None if record else offer
    )


def _baseline_view(session: Session, result_history: ResultHistory, view: OutputView) -> OutputView | None:
    """Returns the same part of the baseline, if both have a heatmap."""
    before = result_history.baseline
    if before is None or before.report is None or (view.part and view.part not in before.report["parts"]):
        return None
    old = view_of(session, before, view.part or "")
    return old if old.heatmap_id and view.heatmap_id else None


def _reader(view: OutputDep, session: SessionDep, service: ServiceDep) -> ExplorerReader:
    if reader := ExplorerReader.of(session, service.store, view):
        return reader
    raise NotFoundError(view.why_not_kept if view.report else "This result has no output.")


ReaderDep = Annotated[ExplorerReader, Depends(_reader)]


@dataclass
class TileQuery:
    plane: str
    view: str
    level: Annotated[int, Query(ge=0, le=56)]
    row: TileIndex
    col: TileIndex

    def checked(self, reader: ExplorerReader) -> tuple[Plane, str, int, int, int]:
        if self.view not in reader.views:
            raise InputError(unknown("view of this result", self.view, reader.views), "view")
        plane = Plane.parse(self.plane, math.prod(reader.report["shape"]))
        return plane, self.view, self.level, self.row, self.col


@router.get("/results/{result_id:id}/explorer/tile")
def read_tile(reader: ReaderDep, query: Annotated[TileQuery, Depends()]) -> JSONResponse:
    """`row` and `col` count the level's tiles."""
    return JSONResponse(reader.tile(*query.checked(reader)), headers=_CACHED)


@router.get("/results/{result_id:id}/explorer/element")
def read_element(reader: ReaderDep, query: Annotated[TileQuery, Depends()]) -> JSONResponse:
    """`row` and `col` count the level's cells."""
    return JSONResponse(reader.worst_in_cell(*query.checked(reader)), headers=_CACHED)
