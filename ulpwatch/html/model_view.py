"""A model's report as the rows and the chart of templates/result/model.html."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

from ulpwatch.html.charts import BandedScale, LinearAxis
from ulpwatch.jsonable import Json
from ulpwatch.report.allowance import defined, tolerance_used

_ERRORS_TOP, _ERRORS_HEIGHT, _SHARES_HEIGHT = 44, 130, 70
_BAND, _BETWEEN_PLOTS, _FOOT = 18, 46, 28
_TICKS = 8


class LayerRow(NamedTuple):
    """One part of the report. The fields from `type` on are those of `report.model.Layer`."""

    number: int
    name: str
    report: Json
    tolerance_used: float | None
    drifted: bool
    type: str
    depth: int
    tensor: str
    backward: bool
    own_error: float | None
    accumulated_error: float | None

    @classmethod
    def of(cls, number: int, name: str, part: Json, drifted: bool) -> Self:
        layer = part.get("layer") or {}
        return cls(
            number,
            name,
            part,
            tolerance_used(part),
            drifted,
            layer.get("type", ""),
            layer.get("depth", 0),
            layer.get("tensor", "the output"),
            layer.get("backward", False),
            defined(layer.get("own_error")),
            defined(layer.get("accumulated_error")),
        )

    @property
    def status(self) -> str:
        return str(self.report["status"])


def is_model(report: Json | None) -> bool:
    # Reports that earlier releases stored have no `layer`.
    return report is not None and any(part.get("layer") for part in report["parts"].values())


@dataclass(frozen=True)
class ModelView:
    """The layers in the order in which they finished. In the chart, x is a layer's number and y is in pixels.

    The chart draws each series as one path, so that it stays small with thousands of layers.
    """

    rows: list[LayerRow]

    @classmethod
    def of(cls, report: Json, drifted: Collection[str] = ()) -> Self:
        parts = enumerate(report["parts"].items(), start=1)
        return cls([LayerRow.of(number, name, part, name in drifted) for number, (name, part) in parts])

    def named(self, name: str | None) -> LayerRow | None:
        return next((row for row in self.rows if row.name == name), None)

    def with_status(self, status: str) -> list[LayerRow]:
        return [row for row in self.rows if row.status == status]

    @property
    def drifted(self) -> list[LayerRow]:
        return [row for row in self.rows if row.drifted]

    @property
    def closest(self) -> LayerRow | None:
        """The passing layer that used the most of its allowance."""
        used = (row for row in self.with_status("passed") if row.tolerance_used)
        return max(used, key=lambda row: row.tolerance_used or 0, default=None)

    @property
    def first_backward(self) -> LayerRow | None:
        return next((row for row in self.rows if row.backward), None)

    @cached_property
    def errors(self) -> BandedScale:
        values = (x for row in self.rows for x in (row.own_error, row.accumulated_error) if x is not None)
        return BandedScale(list(values), _ERRORS_TOP, _ERRORS_HEIGHT, _BAND)

    @cached_property
    def shares(self) -> BandedScale:
        values = [row.tolerance_used for row in self.rows if row.tolerance_used is not None]
        return BandedScale([*values, 1.0], self.errors.bottom + _BETWEEN_PLOTS, _SHARES_HEIGHT, _BAND)

    @property
    def height(self) -> float:
        return self.shares.bottom + _FOOT

    def percent(self, row: LayerRow) -> float:
        """Where the layer is across the chart, for text, which must not be stretched."""
        return round(100 * (row.number - 0.5) / len(self.rows), 2)

    def dots(self, rows: list[LayerRow], field: str) -> str:
        """The path of a dot for each of these layers that has the figure."""
        scale = self.shares if field == "tolerance_used" else self.errors
        values = ((row.number, getattr(row, field)) for row in rows)
        return "".join(f"M{x} {scale.position(y):.0f}h.001" for x, y in values if y is not None)

    def accumulated_line(self) -> str:
        """The line passes over a layer with no figure, and starts anew with the backward pass."""
        known = (row for row in self.rows if row.accumulated_error is not None)
        stretches = (
            " ".join(f"{row.number} {self.errors.position(row.accumulated_error):.1f}" for row in rows)
            for _, rows in groupby(known, lambda row: row.backward)
        )
        return "".join(f"M{stretch}h.001" for stretch in stretches)

    def ticks(self) -> list[tuple[float, str]]:
        """Round numbers of layers, to label the chart with."""
        ticks = LinearAxis(0.5, len(self.rows) + 0.5, 0, 100).ticks(_TICKS)
        return [(x, label) for x, label in ticks if label.isdigit()]
