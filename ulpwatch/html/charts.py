"""Axes for the charts that pages draw as inline SVG.

An axis puts `low` at the coordinate `start` and `high` at `end`, and what lies outside at the nearer one.
Coordinates may be percentages: a chart with no viewBox then fills any width, and its text keeps its size.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.html.explorer.layers import REJECTED, Elements
from ulpwatch.jsonable import Json
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext
from ulpwatch.rules.closeness import AllClose
from ulpwatch.rules.tensile import AlmostEqual
from ulpwatch.tensors.blocks import Block, make_block
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, format_of
from ulpwatch.tensors.rounding import spacing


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
class GuardDiagram:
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


def guard_diagram_of(report: Json) -> GuardDiagram | None:
    zones = report["guards"]
    if not zones:
        return None
    before, inside, after = (zones.get(name, {}).get("checked", 0) for name in ("before", "inside", "after"))
    span = math.prod(report["shape"]) + inside
    axis = LinearAxis(-before, span + after, 0, 100)
    strays = {axis.position(write["offset"] + 0.5) for zone in zones.values() for write in zone["writes"]}
    return GuardDiagram(span, axis.position(0), axis.position(span), sorted(strays))


# MERGED: Error against magnitude, from a sample whose cost does not grow with the tensor.


SAMPLE_ELEMENTS = 2048
_RUN = 8
_WORST_SHOWN = 100
_CURVE_POINTS = 200
# Sets an unbounded error apart from the largest finite one.
_HEADROOM = 14

Point = tuple[float, float]


@dataclass(frozen=True)
class Scatter:
    """Coordinates are in percent."""

    across: LogAxis
    up: LogAxis
    # Less those that the verdict is known to reject.
    points: list[Point]
    rejected: list[Point]
    worst: list[Point]
    allowance: list[Point]
    rule: str | None
    sampled: int
    exact: int
    unbounded: bool


def sample_indices(size: int) -> Array:
    """Short runs, which read few pages of a file. At random, so as not to follow a kernel's tiles."""
    runs = -(-size // _RUN)
    starts = np.random.default_rng(0).choice(runs, min(runs, SAMPLE_ELEMENTS // _RUN), replace=False)
    numbers = np.add.outer(np.sort(starts) * _RUN, range(_RUN)).ravel()
    return np.asarray(numbers[numbers < size])


def scatter_of(elements: Elements | None) -> Scatter | None:
    """None where there is no error to draw."""
    if elements is None or not elements.actual.size:
        return None
    report, numbers = elements.report, sample_indices(elements.actual.size)
    sample, rejected = _errors(elements.block(numbers)), elements.measure(numbers, [])["marks"] & REJECTED > 0
    drawn = (sample[1] != 0) | rejected
    found, rejected, worst = sample[:, drawn], rejected[drawn], _worst(report)
    everything = np.concatenate([found, worst], axis=1)
    if not everything.size:
        return None
    across, unbounded = _axis(everything[0], 0, 100), not np.isfinite(everything[1]).all()
    rule, curve = _allowance(report, np.geomspace(across.low, across.high, _CURVE_POINTS))
    up = _axis(np.concatenate([everything[1], curve[1, -1:]]), 100, _HEADROOM if unbounded else 0)

    def placed(points: Array) -> list[Point]:
        return [
            (across.position(x) if x < math.inf else 100, up.position(y) if y < math.inf else 0)
            for x, y in points.T.tolist()
        ]

    dots = placed(found[:, ~rejected]), placed(found[:, rejected]), placed(worst)
    line = placed(curve[:, curve[1] >= up.low])
    return Scatter(across, up, *dots, line, rule, numbers.size, numbers.size - found.shape[1], unbounded)


def _errors(block: Block) -> Array:
    """A row of magnitudes and a row of errors."""
    with np.errstate(all="ignore"):
        errors = np.where(block.finite, block.error, np.where(block.same, 0.0, np.inf))
        return np.stack([np.abs(block.wide_expected), errors])


def _worst(report: Json) -> Array:
    listed = [(_number(x["actual"]), _number(x["expected"])) for x in report["mismatches"][:_WORST_SHOWN]]
    actual, expected = np.array(listed, complex).reshape(-1, 2).T
    with np.errstate(all="ignore"):
        return np.stack([np.abs(expected), np.abs(actual - expected)])


def _number(value: float | str | list[float | str]) -> complex:
    return complex(*map(float, value)) if isinstance(value, list) else float(value)


def _axis(values: Array, start: float, end: float) -> LogAxis:
    """Whole decades."""
    exponents = np.log10(values[np.isfinite(values) & (values > 0)]).clip(-300, 300).tolist() or [0.0]
    return LogAxis(10.0 ** math.floor(min(exponents)), 10.0 ** (math.floor(max(exponents)) + 1), start, end)


def _allowance(report: Json, sizes: Array) -> tuple[str | None, Array]:
    """Of the first rule whose allowance depends on nothing but the reference's magnitude."""
    for check in report["checks"]:
        if check["rule"] in ("allclose", "ulp", "almost_equal") and DTYPES[report["dtype"]] in FORMATS:
            try:
                with np.errstate(all="ignore"):
                    allowed = _allowed(check, report["dtype"], sizes)
            except InputError:
                # A client's report may give a rule parameters that ours has not.
                continue
            if (allowed > 0).all():
                return check["rule"], np.stack([sizes, allowed])
    return None, np.empty((2, 0))


def _allowed(check: Json, dtype: str, sizes: Array) -> Array:
    if not check["params"]:
        raise InputError("the report does not say what was allowed")
    (rule,) = resolve_checks([{**check["params"], "rule": check["rule"]}], CheckContext(DTYPES[dtype]))
    if isinstance(rule, AllClose):
        return (rule.atol or 0.0) + (rule.rtol or 0.0) * sizes
    if isinstance(rule, AlmostEqual):
        shares = [rule.first_rejected(make_block(size, size, {})) or 0.0 for size in sizes[:, None]]
        return np.asarray(sizes * shares)
    return np.asarray(rule.model_dump()["max"] * spacing(sizes, format_of(DTYPES[dtype])))
