"""A stored result's elements, read a tile at a time."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch.html.explorer.embedding import make_sheet, readouts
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
from ulpwatch.html.explorer.planes import TILE_CELLS, Plane
from ulpwatch.jsonable import Json
from ulpwatch_server.explorer.keeping import Manifest
from ulpwatch_server.results.evidence import View
from ulpwatch_server.tensors.queries import describer, dropped_among
from ulpwatch_server.tensors.store import TensorStore

_OVERVIEWS_HELD = 8
# Those that no worker stored: of other slices, of passes, and of results that a client judged.
_overviews: OrderedDict[str, Layers] = OrderedDict()
_making = threading.Lock()


@dataclass(frozen=True)
class Kept:
    store: TensorStore
    report: Json
    actual_id: str
    expected_id: str
    manifest: Manifest

    @classmethod
    def of(cls, session: Session, store: TensorStore, view: View) -> Self | None:
        """None unless both tensors were kept whole."""
        describe, ids = describer(session, view.result.run.project_id), view.stored_ids
        types = [describe(key) for key in ids.values()]
        if view.report is None or len(types) < 2:
            return None
        if not all(kind and kind.size and list(kind.shape) == view.report["shape"] for kind in types):
            return None
        manifest = Manifest.of(store, view.figures)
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
        """A rejected element comes before any other."""
        numbers = plane.flat_indices(plane.region(level, row, column, 1)).ravel()
        numbers = numbers[numbers < self.elements.actual.size]
        if not numbers.size:
            raise InputError("it lies after the last element", "col")
        key = VIEWS[view][0]
        layers = self.elements.measure(numbers, [key, "allowance", "relative"])
        worst = np.lexsort((-np.abs(layers[key]), (layers["marks"] & REJECTED) == 0))[0]
        texts = readouts(self.elements, numbers[worst : worst + 1])
        return {
            "number": int(numbers[worst]),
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
        with _making:
            if key not in _overviews:
                _overviews[key] = overview(self.elements, plane, level, [view])
                if len(_overviews) > _OVERVIEWS_HELD:
                    _overviews.popitem(last=False)
            return _overviews[key]
