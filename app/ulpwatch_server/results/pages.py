from typing import Annotated

from fastapi import APIRouter, Form, Query, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.html.charts import scatter_of
from ulpwatch.html.heatmap import ColourScale, render_png
from ulpwatch.html.report_page import ReportContext
from ulpwatch_server.auth.writes import TokenName, action_router
from ulpwatch_server.explorer.stored import for_result, kept_elements
from ulpwatch_server.history.api import create_acknowledgement, withdraw_acknowledgement
from ulpwatch_server.history.schemas import AcknowledgementIn
from ulpwatch_server.hosts.queries import unserved_queues
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.rendering import render
from ulpwatch_server.results.evidence import View, view_of
from ulpwatch_server.results.models import Part, Result
from ulpwatch_server.results.queries import get_result
from ulpwatch_server.results.standing import baseline_view, standing_of
from ulpwatch_server.results.what_if import rules_to_try, try_rule
from ulpwatch_server.tensors.queries import unless_dropped
from ulpwatch_server.tensors.store import TensorStore
from ulpwatch_server.web import BaseUrl, Reading, TheService, see_other

router = APIRouter()
forms = action_router()

_PICTURE_SIZE = 512
Typed = Annotated[str, Query(max_length=1000)]


@router.get("/results/{result_id:id}")
def result_page(
    result_id: int,
    session: Reading,
    service: TheService,
    base_url: BaseUrl,
    part: str | None = None,
    rule: Typed = "",
    settings: Typed = "",
) -> HTMLResponse:
    result = get_result(session, result_id)
    view = view_of(session, result, part)
    waiting = result.status in ("queued", "running")
    standing = None if waiting or view.uploaded else standing_of(session, result)
    baseline = standing and baseline_view(session, standing, view)
    return render(
        "result.html",
        result=result,
        view=view,
        waiting=waiting,
        uploaded=view.uploaded,
        base_url=base_url,
        report_context=_shown(session, service.store, view),
        standing=standing,
        baseline=baseline,
        legend=ColourScale.of(view.report).legend() if baseline and view.report else None,
        pictured=_parts_with_heatmaps(session, result),
        unserved=unserved_queues(session, result.run_id) if waiting else {},
        rules=rules_to_try(session, view),
        asked={"rule": rule, "settings": settings},
        trial=try_rule(session, service.store, view, rule, settings) if rule else None,
    )


def _shown(session: Session, store: TensorStore, view: View) -> ReportContext | None:
    if view.report is None:
        return None
    try:
        scatter = scatter_of(kept_elements(session, store, view))
    except (OSError, ValueError):
        # A lost or damaged tensor costs one chart, and not the verdict.
        scatter = None
    return ReportContext.of(view.report, for_result(session, store, view), scatter, view.part)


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
    result_id: int, other_id: int, session: Reading, service: TheService, part: str | None = None
) -> Response:
    """Another result's heatmap, in the colours of this one's."""
    own, other = (view_of(session, get_result(session, key), part) for key in (result_id, other_id))
    if own.report is None or other.heatmap_id is None:
        raise NotFoundError("This result has no heatmap, or it was dropped.")
    picture = render_png(service.store.get(other.heatmap_id), own.report, _PICTURE_SIZE)
    return Response(picture, media_type="image/png", headers={"Cache-Control": "private, max-age=3600"})


@forms.post("/results/{result_id:id}/acknowledge")
def acknowledge_result(
    result_id: int,
    service: TheService,
    token: TokenName,
    kind: Annotated[str, Form()],
    note: Annotated[str, Form()] = "",
    link: Annotated[str, Form()] = "",
) -> RedirectResponse:
    body = AcknowledgementIn.parse({"kind": kind, "note": note, "link": link.strip() or None})
    create_acknowledgement(result_id, body, service, token)
    return see_other(f"/results/{result_id}")


@forms.post("/results/{result_id:id}/withdraw/{acknowledgement_id:id}")
def withdraw_from_result(result_id: int, acknowledgement_id: int, service: TheService) -> RedirectResponse:
    withdraw_acknowledgement(acknowledgement_id, service)
    return see_other(f"/results/{result_id}")
