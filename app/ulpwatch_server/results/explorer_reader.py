"""Reads a stored result for the heatmap explorer: what its page embeds, and the tiles that it fetches."""

import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Self
from urllib.parse import urlencode

import numpy as np
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch.html.explorer.embedding import (
    PICTURE_SIZE,
    describe_region,
    heatmap_sheet,
    make_embedding,
    make_sheet,
    readouts,
    window_sheet,
)
from ulpwatch.html.explorer.layers import (
    REJECTED,
    VIEWS,
    Elements,
    Layers,
    available_views,
    overview,
    pool_layers,
    rebuild_element_rules,
)
from ulpwatch.html.explorer.planes import TILE_CELLS, Plane, Region
from ulpwatch.jsonable import Json
from ulpwatch_server.results.evidence import OutputView
from ulpwatch_server.results.explorer_writer import Manifest
from ulpwatch_server.storage.catalog import dropped_among, tensor_describer
from ulpwatch_server.storage.store import TensorStore

logger = logging.getLogger(__name__)

_OVERVIEWS_CACHED = 8

# A cache of the overviews that no worker stored: of other slices, of passes, and of clients' results.
_overviews: OrderedDict[str, Layers] = OrderedDict()
_overview_lock = threading.Lock()


@dataclass(frozen=True)
class ExplorerReader:
    """Reads an output whose actual and expected tensors were both kept whole."""

    store: TensorStore
    report: Json
    actual_id: str
    expected_id: str
    manifest: Manifest

    @classmethod
    def of(cls, session: Session, store: TensorStore, view: OutputView) -> Self | None:
        """Returns None unless both tensors were kept whole."""
        describe, ids = tensor_describer(session, view.result.run.project_id), view.stored_ids
        types = [describe(key) for key in ids.values()]
        if view.report is None or len(types) < 2:
            return None
        if not all(kind and kind.size and list(kind.shape) == view.report["shape"] for kind in types):
            return None
        manifest = Manifest.of(store, view.columns)
        if dropped_among(session, view.result.run.project_id, manifest.ids):
            manifest = Manifest()
        return cls(store, view.report, ids["actual"], ids["expected"], manifest)

    @cached_property
    def views(self) -> list[str]:
        return available_views(bool(self.manifest.severity or rebuild_element_rules(self.report)))

    @cached_property
    def elements(self) -> Elements:
        ids = self.actual_id, self.expected_id, self.manifest.severity
        tensors = [self.store.mapped(key) for key in ids if key]
        actual, expected, *severity = (tensor.array.reshape(-1) for tensor in tensors)
        rules, fetchers = (
            rebuild_element_rules(self.report),
            [tensor.fetch for tensor in tensors if tensor.fetch],
        )
        return Elements(actual, expected, self.report, rules, severity[0] if severity else None, fetchers)

    def tile(self, plane: Plane, view: str, level: int, row: int, column: int) -> Json:
        region, cell = plane.region(level, row, column, TILE_CELLS), plane.cell(level)
        base = plane.overview_level
        if base is None or level < base:
            return make_sheet(plane, region, cell, self.elements.pooled(plane, region, cell, VIEWS[view]))
        fine = plane.cell(base)
        part = tuple(slice(span.start // x, -(-span.stop // x)) for span, x in zip(region, fine, strict=True))
        layers = self._stored_overview(plane, view, part) or {
            name: self._overview(plane, base, view)[name][part] for name in (*VIEWS[view], "marks")
        }
        layers["marks"] = layers["marks"].astype(np.uint8)
        return make_sheet(plane, region, cell, pool_layers(layers, (cell[0] // fine[0], cell[1] // fine[1])))

    def worst_in_cell(self, plane: Plane, view: str, level: int, row: int, column: int) -> Json:
        """Describes a cell's worst element. A rejected one comes before any other."""
        indices = plane.flat_indices(plane.region(level, row, column, 1)).ravel()
        indices = indices[indices < self.elements.actual.size]
        if not indices.size:
            raise InputError("it lies after the last element", "col")
        key = VIEWS[view][0]
        layers = self.elements.measure(indices, [key, "allowance", "relative"])
        worst = np.lexsort((-np.abs(layers[key]), (layers["marks"] & REJECTED) == 0))[0]
        texts = readouts(self.elements, indices[worst : worst + 1])
        return {
            "number": int(indices[worst]),
            **{name: text for name, (text,) in texts.items()},
            **{name: str(layers[name][worst].item()) for name in layers.keys() & {"allowance", "relative"}},
            "marks": int(layers["marks"][worst]),
        }

    def _stored_overview(self, plane: Plane, view: str, part: tuple[slice, ...]) -> Layers | None:
        stored, names = self.manifest.overviews.get(str(plane)), self.manifest.layers
        if not (stored and set(names) >= set(VIEWS[view])):
            return None
        stack, layers = self.store.mapped(stored), {}
        height, width = stack.array.shape[1:]
        for name in (*VIEWS[view], "marks"):
            rows = range(names.index(name) * height, (names.index(name) + 1) * height)
            layers[name] = stack.window(rows[part[0]], range(width)[part[1]])
        return layers

    def _overview(self, plane: Plane, level: int, view: str) -> Layers:
        key = repr((self, plane, view))
        if (held := _overviews.get(key)) is not None:
            return held
        with _overview_lock:
            if key not in _overviews:
                _overviews[key] = overview(self.elements, plane, level, [view])
                if len(_overviews) > _OVERVIEWS_CACHED:
                    _overviews.popitem(last=False)
            return _overviews[key]


def explorer_context(session: Session, store: TensorStore, view: OutputView) -> Json:
    """Returns the data that the result page embeds, or nothing if there is nothing to explore."""
    if view.report is None or 0 in view.report["shape"]:
        return {}
    try:
        return _from_store(session, store, view, view.report)
    except OSError:
        # A lost or damaged file costs the picture, and not the verdict.
        logger.exception("Result %d cannot be explored", view.result.id)
        return {}


def _from_store(session: Session, store: TensorStore, view: OutputView, report: Json) -> Json:
    reader, heatmap_id = ExplorerReader.of(session, store, view), view.heatmap_id
    views, sheets, notes = reader.views if reader else [], [], []
    if heatmap_id and report["heatmap"]["metric"] not in views:
        sheets.append(heatmap_sheet(report, store.get(heatmap_id)))
    if view.window and not reader:
        window, views, region = _client_window(store, report, view.window)
        sheets.append(window)
        notes.append(f"Single elements were kept only around the worst: {describe_region(region)}.")
    elif not reader:
        notes.append(_why_only_summary(view, report))
    if not (reader or sheets):
        return {}
    part = {} if view.part is None else {"part": view.part}
    picture = f"/api/v1/results/{view.result.id}/heatmap.png?{urlencode({**part, 'size': PICTURE_SIZE})}"
    remote = {"url": f"/results/{view.result.id}/explorer", "query": part, "views": views} if reader else None
    return make_embedding(report, views, sheets, notes, heatmap_id and picture, remote)


def kept_elements(session: Session, store: TensorStore, view: OutputView) -> Elements | None:
    """Returns the whole output, or else a client's window of it."""
    if reader := ExplorerReader.of(session, store, view):
        return reader.elements
    return _window_elements(store, view.report, view.window)[0] if view.report and view.window else None


def _why_only_summary(view: OutputView, report: Json) -> str:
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
