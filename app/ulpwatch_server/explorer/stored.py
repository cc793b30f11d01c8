import logging
from urllib.parse import urlencode

from sqlalchemy.orm import Session

from ulpwatch.html.explorer.embedding import (
    PICTURE_SIZE,
    describe_region,
    heatmap_sheet,
    make_embedding,
    window_sheet,
)
from ulpwatch.html.explorer.layers import Elements, rebuild_element_rules
from ulpwatch.html.explorer.planes import Plane, Region
from ulpwatch.jsonable import Json
from ulpwatch_server.explorer.kept import Kept
from ulpwatch_server.results.evidence import View
from ulpwatch_server.tensors.store import TensorStore

logger = logging.getLogger(__name__)


def for_result(session: Session, store: TensorStore, view: View) -> Json:
    if view.report is None or 0 in view.report["shape"]:
        return {}
    try:
        return _from_store(session, store, view, view.report)
    except OSError:
        # A lost or damaged file costs the picture, and not the verdict.
        logger.exception("Result %d cannot be explored", view.result.id)
        return {}


def _from_store(session: Session, store: TensorStore, view: View, report: Json) -> Json:
    kept, heatmap_id = Kept.of(session, store, view), view.heatmap_id
    views, sheets, notes = kept.views if kept else [], [], []
    if heatmap_id and report["heatmap"]["metric"] not in views:
        sheets.append(heatmap_sheet(report, store.get(heatmap_id)))
    if view.window and not kept:
        window, views, region = _client_window(store, report, view.window)
        sheets.append(window)
        notes.append(f"Single elements were kept only around the worst: {describe_region(region)}.")
    elif not kept:
        notes.append(_only_summary(view, report))
    if not (kept or sheets):
        return {}
    part = {} if view.part is None else {"part": view.part}
    picture = f"/api/v1/results/{view.result.id}/heatmap.png?{urlencode({**part, 'size': PICTURE_SIZE})}"
    remote = {"url": f"/results/{view.result.id}/explorer", "query": part, "views": views} if kept else None
    return make_embedding(report, views, sheets, notes, heatmap_id and picture, remote)


def kept_elements(session: Session, store: TensorStore, view: View) -> Elements | None:
    """The whole output, or else a client's window of it."""
    if kept := Kept.of(session, store, view):
        return kept.elements
    return _window_elements(store, view.report, view.window)[0] if view.report and view.window else None


def _only_summary(view: View, report: Json) -> str:
    if view.output_dropped:
        reason = "the tensors were dropped"
    elif view.result.judged_by == "client" and not view.uploaded:
        reason = "the client did not send its tensors"
    elif report["sampling"]:
        reason = "a sample has no full reference"
    elif report["status"] == "passed":
        reason = "a pass does not keep its tensors"
    elif report["status"] == "unchecked":
        reason = "only a failure keeps its tensors"
    else:
        reason = "the tensors were larger than ULPWATCH_KEEP_TENSOR_BYTES"
    return f"Only a summary was kept, since {reason}."


def _window_elements(store: TensorStore, report: Json, window: Json) -> tuple[Elements, Plane]:
    actual, expected = (store.get(window["ids"][role]) for role in ("actual", "expected"))
    elements = Elements(actual.reshape(-1), expected.reshape(-1), report, rebuild_element_rules(report))
    return elements, Plane.matrix(*actual.shape)


def _client_window(store: TensorStore, report: Json, window: Json) -> tuple[Json, list[str], Region]:
    elements, own = _window_elements(store, report, window)
    found, region = window_sheet(elements, own, window["row"], window["col"])
    return found, elements.views, region
