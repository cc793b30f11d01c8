"""Stores what the heatmap explorer needs for a failure, besides actual and expected.

A row's `explorer_id` holds a manifest: JSON, packed as a tensor of bytes. It names the elements' severities,
where the report's checks cannot give them again, and an overview of each large plane that a page opens on.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np

from ulpwatch.execution.check import CheckedOutput
from ulpwatch.html.explorer.layers import elements_of, overview, worst_index
from ulpwatch.html.explorer.planes import Plane
from ulpwatch.tensors.dtypes import Array
from ulpwatch_server.db.tables import ReportColumns
from ulpwatch_server.storage.packing import INLINE, inline_id, pack
from ulpwatch_server.storage.store import TensorStore


@dataclass
class Manifest:
    severity: str | None = None
    # By plane. Each is a stack of the layers that `layers` names.
    overviews: dict[str, str] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)

    @property
    def ids(self) -> list[str]:
        return [key for key in (self.severity, *self.overviews.values()) if key]

    @classmethod
    def of(cls, store: TensorStore, columns: ReportColumns) -> Self:
        return cls(**json.loads(store.get(columns.explorer_id).tobytes())) if columns.explorer_id else cls()


def write_explorer_data(output: CheckedOutput, keep: Callable[[Array], str]) -> str | None:
    """Returns the manifest's id, or None where actual and expected are enough."""
    if output.expected is None or not output.actual.size:
        return None
    report = output.report.to_dict()
    elements = elements_of(output, report)
    manifest = Manifest(severity=None if elements.severity is None else keep(elements.severity))
    shape = output.actual.shape
    for plane in {Plane.whole(shape), Plane.slice_at(shape, worst_index(report))}:
        if (level := plane.overview_level) is not None:
            layers = overview(elements, plane, level, elements.views)
            manifest.layers = list(layers)
            manifest.overviews[str(plane)] = keep(np.stack(list(layers.values())))
    if manifest == Manifest():
        return None
    return inline_id(pack(np.frombuffer(json.dumps(asdict(manifest)).encode(), np.uint8)))


def tensor_ids_of(store: TensorStore, columns: ReportColumns) -> set[str]:
    """Returns the files that a result's or a part's row names. Uploads and windows are named by its case."""
    own = columns.heatmap_id, columns.actual_id, columns.expected_id, columns.explorer_id
    named = *own, *Manifest.of(store, columns).ids
    return {key for key in named if key and not key.startswith(INLINE)}
