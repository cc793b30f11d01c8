"""Axes for the charts that pages draw as inline SVG.

An axis puts `low` at the coordinate `start` and `high` at `end`, and what lies outside at the nearer one.
Coordinates may be percentages: a chart with no viewBox then fills any width, and its text keeps its size.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ulpwatch.jsonable import Json


@dataclass(frozen=True)
class LinearAxis:
    low: float
    high: float
    start: float
    end: float

    def position(self, value: float) -> float:
        # In halves, as the distance between two floats need not be one.
        span = self.high / 2 - self.low / 2
        share = min(max((value / 2 - self.low / 2) / span, 0.0), 1.0) if span else 0.5
        return round(self.start + share * (self.end - self.start), 2)

    def ticks(self, most: int = 6) -> list[tuple[float, str]]:
        """At the multiples of 1, 2 or 5 times a power of ten."""
        least = (self.high / 2 - self.low / 2) / max(most - 1, 2) * 2
        if least < 1e-300:
            return [(self.position(self.low), _label(self.low))]
        power = 10.0 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.position(count * step), _label(count * step)) for count in counts]


@dataclass(frozen=True)
class LogAxis:
    """`low` and `high` are positive and finite."""

    low: float
    high: float
    start: float
    end: float

    def position(self, value: float) -> float:
        exponents = LinearAxis(math.log10(self.low), math.log10(self.high), self.start, self.end)
        return exponents.position(math.log10(max(value, self.low)))

    def ticks(self, most: int = 8) -> list[tuple[float, str]]:
        """At powers of ten, with 2 and 5 between them where there is room."""
        first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
        values = self._within(range(first, last + 1), (1, 2, 5))
        stride = 1
        while len(values) > most:
            values = self._within(range(first + -first % stride, last + 1, stride), (1,))
            stride += 1
        if len(values) < 2:
            values = sorted({self.low, self.high})
        return [(self.position(value), _label(value)) for value in values]

    def _within(self, exponents: range, factors: tuple[int, ...]) -> list[float]:
        values = (float(f"{factor}e{exponent}") for exponent in exponents for factor in factors)
        return [value for value in values if self.low <= value <= self.high]


def _label(value: float) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:.6g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


# MERGED: The geometry of a report's ULP histogram and guard zones, in percent.


_FEWEST_BINS, _MOST_BINS = 8, 66
_LABELS = 6


class Bar(NamedTuple):
    left: float
    top: float
    counted: Json


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    width: float
    counts: list[tuple[float, str]]
    labels: list[tuple[float, str]]


@dataclass(frozen=True)
class Buffer:
    """The tensor between its zones. `strays` are the listed writes."""

    span: int
    start: float
    end: float
    strays: list[float]


def histogram_of(stats: Json) -> Histogram | None:
    used = [x for x in stats["ulp_histogram"][:_MOST_BINS] if x["count"] and not isinstance(x["min"], str)]
    if not used:
        return None
    places = [min(int(x["min"]).bit_length(), _MOST_BINS) for x in used]
    slots = max(_FEWEST_BINS, max(places) + 1)
    width = 100 / slots
    # From a half, so that a single element has a bar.
    up = LogAxis(0.5, 10.0 ** max(1, math.ceil(math.log10(max(x["count"] for x in used)))), 100, 0)
    bars = [Bar(place * width, up.position(x["count"]), x) for place, x in zip(places, used, strict=True)]
    labels = [((place + 0.5) * width, _lowest(place)) for place in range(0, slots, -(-slots // _LABELS))]
    return Histogram(bars, width, [tick for tick in up.ticks(6) if tick[1] != "0.5"], labels)


def _lowest(place: int) -> str:
    """Of the distances in a bin."""
    if place <= 10:
        return str(2**place // 2)
    return "2" + str(place - 1).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))


def buffer_of(report: Json) -> Buffer | None:
    zones = report["guards"]
    if not zones:
        return None
    before, inside, after = (zones.get(name, {}).get("checked", 0) for name in ("before", "inside", "after"))
    span = math.prod(report["shape"]) + inside
    axis = LinearAxis(-before, span + after, 0, 100)
    strays = {axis.position(write["offset"] + 0.5) for zone in zones.values() for write in zone["writes"]}
    return Buffer(span, axis.position(0), axis.position(span), sorted(strays))
