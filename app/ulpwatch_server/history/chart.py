"""Where everything goes on the history chart. x is in percent of its width, and y in pixels."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ulpwatch.html.charts import LogAxis
from ulpwatch_server.history.chart_rows import Entry, Measured, Row

_TOP, _PLOT, _BAND, _FOOT = 30, 230, 30, 40
_LABELS = 9
# Devices stand a little apart, or one would hide another that has the same error.
_DODGE = 1.3


class Point(NamedTuple):
    x: float
    y: float
    slot: int
    entry: Entry
    measured: Measured


class Stroke(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    dashed: bool = False


class Scale:
    """A log axis, with a band of its own for each kind of value that has no logarithm."""

    def __init__(self, values: Sequence[float | None]) -> None:
        present = {_band(value) for value in values}
        above = [band for band in ("n/a", "∞") if band in present]
        self.bands: dict[str, float] = {band: _TOP + _BAND * number for number, band in enumerate(above)}
        self.bottom = top = _TOP + _BAND * len(above)
        self.axis = None
        if sizes := [math.log10(value) for value in values if value and _band(value) is None]:
            low, high = math.floor(min(sizes) - 0.01), math.ceil(max(sizes) + 0.01)
            self.bottom += _PLOT
            self.axis = LogAxis(float(f"1e{max(low, -323)}"), float(f"1e{min(high, 308)}"), self.bottom, top)
        if "0" in present:
            self.bands["0"] = self.bottom = self.bottom + (_BAND if self.axis else 0)

    def position(self, value: float | None) -> float:
        band = _band(value)
        return self.axis.position(value) if self.axis and value and not band else self.bands[band or ""]


def _band(value: float | None) -> str | None:
    if value is None:
        return "n/a"
    return "0" if value <= 0 else "∞" if math.isinf(value) else None


class Chart:
    """Each row has a slot, oldest first, and so has each stretch of untested commits."""

    def __init__(self, rows: Sequence[Row], devices: Sequence[str], metric: str) -> None:
        self.metric, self.devices = metric, devices
        self.slots: list[Row | int] = [slot for row in reversed(rows) for slot in (row, row.untested) if slot]
        self.width = 100 / len(self.slots)
        entries = [entry for row in rows for entry in row.entries.values()]
        self._limits = {entry.worst.limits.get(metric) for entry in entries}
        values = [each.figures[metric] for entry in entries for each in (entry.worst, *entry.reruns)]
        self.scale = Scale(values + [limit for limit in self._limits if limit is not None])
        self.height = self.scale.bottom + _FOOT
        self.marks = {mark for entry in entries for mark in entry.marks}
        self.has_reruns = any(entry.reruns for entry in entries)
        self.statuses = {entry.worst.sample.status for entry in entries}

    def points(self, device: str) -> list[Point]:
        dodge = min(_DODGE, 0.7 * self.width / len(self.devices))
        shift = dodge * (self.devices.index(device) - (len(self.devices) - 1) / 2)
        return [
            Point(self._x(slot, shift), self._y(entry.worst), slot, entry, entry.worst)
            for slot, row in enumerate(self.slots)
            if isinstance(row, Row) and (entry := row.entries.get(device))
        ]

    def reruns(self, point: Point) -> list[Point]:
        return [point._replace(y=self._y(each), measured=each) for each in point.entry.reruns]

    def strokes(self, device: str) -> list[Stroke]:
        """Dashed across commits at which the device has no figure."""
        known = [point for point in self.points(device) if point.measured.figures[self.metric] is not None]
        return [Stroke(a.x, a.y, b.x, b.y, b.slot > a.slot + 1) for a, b in pairwise(known)]

    def limits(self) -> list[Stroke]:
        """One line if every result has the same limit, and else a piece under each commit's own."""
        if len(self._limits) == 1:
            spans = {(0.0, 100.0, limit) for limit in self._limits}
        else:
            spans = {
                (slot * self.width, (slot + 1) * self.width, entry.worst.limits.get(self.metric))
                for slot, row in enumerate(self.slots)
                if isinstance(row, Row)
                for entry in row.entries.values()
            }
        drawn = {(a, self.scale.position(limit), b) for a, b, limit in spans if limit is not None}
        return [Stroke(round(a, 2), y, round(b, 2), y) for a, y, b in sorted(drawn)]

    def gaps(self) -> list[tuple[float, int]]:
        """The left edge of each untested stretch, and its number of commits."""
        return [
            (round(n * self.width, 2), slot) for n, slot in enumerate(self.slots) if isinstance(slot, int)
        ]

    def labels(self) -> Iterator[tuple[float, Row]]:
        """Newest first, and far enough apart to read."""
        stride, free = math.ceil(len(self.slots) / _LABELS), len(self.slots)
        for slot, row in reversed(list(enumerate(self.slots))):
            if isinstance(row, Row) and slot <= free:
                free = slot - stride
                yield self._x(slot), row

    def _x(self, slot: int, shift: float = 0) -> float:
        return round((slot + 0.5) * self.width + shift, 2)

    def _y(self, measured: Measured) -> float:
        return self.scale.position(measured.figures[self.metric])
