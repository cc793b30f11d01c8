"""The geometry of the charts that pages draw as inline SVG: axes, histogram, guard zones and scatter plot.

Coordinates are usually percentages. A chart with no viewBox then fills any width, and its text keeps its
size.
"""

import math
from collections.abc import Sequence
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

_MIN_BINS, _MAX_BINS = 8, 66
_HISTOGRAM_LABELS = 6

# The scatter plot draws a sample, so that its cost does not grow with the tensor.
SAMPLE_ELEMENTS = 2048
_SAMPLE_RUN_LENGTH = 8
_WORST_SHOWN = 100
_CURVE_POINTS = 200
# The gap, in percent, between the largest finite error and the row of infinite ones.
_INFINITY_HEADROOM = 14

Point = tuple[float, float]


@dataclass(frozen=True)
class LinearAxis:
    """Puts `low` at the coordinate `start` and `high` at `end`. Values outside are clamped."""

    low: float
    high: float
    start: float
    end: float

    def position(self, value: float) -> float:
        # Halved first, since the difference of two floats can overflow.
        span = self.high / 2 - self.low / 2
        share = min(max((value / 2 - self.low / 2) / span, 0.0), 1.0) if span else 0.5
        return round(self.start + share * (self.end - self.start), 2)

    def ticks(self, most: int = 6) -> list[tuple[float, str]]:
        """Positions and labels, at the multiples of 1, 2 or 5 times a power of ten."""
        least = (self.high / 2 - self.low / 2) / max(most - 1, 2) * 2
        if least < 1e-300:
            return [(self.position(self.low), _tick_label(self.low))]
        power = 10.0 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.position(count * step), _tick_label(count * step)) for count in counts]


@dataclass(frozen=True)
class LogAxis:
    """Like LinearAxis, on a logarithmic scale. `low` and `high` must be positive and finite."""

    low: float
    high: float
    start: float
    end: float

    def position(self, value: float) -> float:
        exponents = LinearAxis(math.log10(self.low), math.log10(self.high), self.start, self.end)
        return exponents.position(math.log10(max(value, self.low)))

    def ticks(self, most: int = 8) -> list[tuple[float, str]]:
        """Positions and labels, at powers of ten, with 2 and 5 between them where there is room."""
        first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
        values = self._within(range(first, last + 1), (1, 2, 5))
        stride = 1
        while len(values) > most:
            values = self._within(range(first + -first % stride, last + 1, stride), (1,))
            stride += 1
        if len(values) < 2:
            values = sorted({self.low, self.high})
        return [(self.position(value), _tick_label(value)) for value in values]

    def _within(self, exponents: range, factors: tuple[int, ...]) -> list[float]:
        values = (float(f"{factor}e{exponent}") for exponent in exponents for factor in factors)
        return [value for value in values if self.low <= value <= self.high]


class BandedScale:
    """A log axis that is `height` pixels high, with a band for each kind of value that has no logarithm."""

    def __init__(self, values: Sequence[float | None], top: float, height: float, band_height: float) -> None:
        present = {_band(value) for value in values}
        above = [band for band in ("n/a", "∞") if band in present]
        self.top = top
        self.bands: dict[str, float] = {band: top + band_height * number for number, band in enumerate(above)}
        self.bottom = top = top + band_height * len(above)
        self.axis = None
        if sizes := [math.log10(value) for value in values if value and _band(value) is None]:
            low, high = math.floor(min(sizes) - 0.01), math.ceil(max(sizes) + 0.01)
            self.bottom += height
            self.axis = LogAxis(float(f"1e{max(low, -323)}"), float(f"1e{min(high, 308)}"), self.bottom, top)
        if "0" in present:
            self.bands["0"] = self.bottom = self.bottom + (band_height if self.axis else 0)

    def position(self, value: float | None) -> float:
        band = _band(value)
        return self.axis.position(value) if self.axis and value and not band else self.bands[band or ""]


def _band(value: float | None) -> str | None:
    if value is None:
        return "n/a"
    return "0" if value <= 0 else "∞" if math.isinf(value) else None


def _tick_label(value: float) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:.6g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


class Bar(NamedTuple):
    left: float
    top: float
    bin: Json


@dataclass(frozen=True)
class Histogram:
    """The ULP histogram. `counts` and `labels` are the ticks of its vertical and horizontal axes."""

    bars: list[Bar]
    width: float
    counts: list[tuple[float, str]]
    labels: list[tuple[float, str]]


def histogram_of(stats: Json) -> Histogram | None:
    used = [x for x in stats["ulp_histogram"][:_MAX_BINS] if x["count"] and not isinstance(x["min"], str)]
    if not used:
        return None
    bins = [min(int(x["min"]).bit_length(), _MAX_BINS) for x in used]
    slots = max(_MIN_BINS, max(bins) + 1)
    width = 100 / slots
    # The axis starts at 0.5, so that a count of one has a visible bar.
    y_axis = LogAxis(0.5, 10.0 ** max(1, math.ceil(math.log10(max(x["count"] for x in used)))), 100, 0)
    bars = [Bar(number * width, y_axis.position(x["count"]), x) for number, x in zip(bins, used, strict=True)]
    labels = [
        ((number + 0.5) * width, _bin_label(number))
        for number in range(0, slots, -(-slots // _HISTOGRAM_LABELS))
    ]
    return Histogram(bars, width, [tick for tick in y_axis.ticks(6) if tick[1] != "0.5"], labels)


def _bin_label(number: int) -> str:
    """The smallest ULP distance in a bin."""
    if number <= 10:
        return str(2**number // 2)
    return "2" + str(number - 1).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))


@dataclass(frozen=True)
class GuardDiagram:
    """A tensor of `span` elements between its guard zones, with the positions of the listed stray writes."""

    span: int
    start: float
    end: float
    stray_writes: list[float]


def guard_diagram_of(report: Json) -> GuardDiagram | None:
    zones = report["guards"]
    if not zones:
        return None
    before, inside, after = (zones.get(name, {}).get("checked", 0) for name in ("before", "inside", "after"))
    span = math.prod(report["shape"]) + inside
    axis = LinearAxis(-before, span + after, 0, 100)
    stray_writes = {
        axis.position(write["offset"] + 0.5) for zone in zones.values() for write in zone["writes"]
    }
    return GuardDiagram(span, axis.position(0), axis.position(span), sorted(stray_writes))


@dataclass(frozen=True)
class Scatter:
    """A plot of error against the reference's magnitude. Coordinates are in percent."""

    x_axis: LogAxis
    y_axis: LogAxis
    # The sampled elements, except those in `rejected`.
    points: list[Point]
    rejected: list[Point]
    worst: list[Point]
    allowance: list[Point]
    rule: str | None
    sampled: int
    exact: int
    unbounded: bool


def scatter_of(elements: Elements | None) -> Scatter | None:
    """The scatter plot of a sample and of the worst elements, or None if there is no error to draw."""
    if elements is None or not elements.actual.size:
        return None
    report, indices = elements.report, sample_indices(elements.actual.size)
    sample, rejected = (
        _error_points(elements.block(indices)),
        elements.measure(indices, [])["marks"] & REJECTED > 0,
    )
    drawn = (sample[1] != 0) | rejected
    found, rejected, worst = sample[:, drawn], rejected[drawn], _worst_points(report)
    everything = np.concatenate([found, worst], axis=1)
    if not everything.size:
        return None
    x_axis, unbounded = _decade_axis(everything[0], 0, 100), not np.isfinite(everything[1]).all()
    rule, curve = _allowance_curve(report, np.geomspace(x_axis.low, x_axis.high, _CURVE_POINTS))
    y_axis = _decade_axis(
        np.concatenate([everything[1], curve[1, -1:]]), 100, _INFINITY_HEADROOM if unbounded else 0
    )

    def placed(points: Array) -> list[Point]:
        return [
            (x_axis.position(x) if x < math.inf else 100, y_axis.position(y) if y < math.inf else 0)
            for x, y in points.T.tolist()
        ]

    dots = placed(found[:, ~rejected]), placed(found[:, rejected]), placed(worst)
    line = placed(curve[:, curve[1] >= y_axis.low])
    return Scatter(x_axis, y_axis, *dots, line, rule, indices.size, indices.size - found.shape[1], unbounded)


def sample_indices(size: int) -> Array:
    """Flat indices in short runs, to read few pages of a file. Random, so as not to align with tiles."""
    runs = -(-size // _SAMPLE_RUN_LENGTH)
    starts = np.random.default_rng(0).choice(
        runs, min(runs, SAMPLE_ELEMENTS // _SAMPLE_RUN_LENGTH), replace=False
    )
    indices = np.add.outer(np.sort(starts) * _SAMPLE_RUN_LENGTH, range(_SAMPLE_RUN_LENGTH)).ravel()
    return np.asarray(indices[indices < size])


def _error_points(block: Block) -> Array:
    """A row of magnitudes and a row of errors."""
    with np.errstate(all="ignore"):
        errors = np.where(block.finite, block.error, np.where(block.same, 0.0, np.inf))
        return np.stack([np.abs(block.wide_expected), errors])


def _worst_points(report: Json) -> Array:
    listed = [(_number(x["actual"]), _number(x["expected"])) for x in report["mismatches"][:_WORST_SHOWN]]
    actual, expected = np.array(listed, complex).reshape(-1, 2).T
    with np.errstate(all="ignore"):
        return np.stack([np.abs(expected), np.abs(actual - expected)])


def _number(value: float | str | list[float | str]) -> complex:
    return complex(*map(float, value)) if isinstance(value, list) else float(value)


def _decade_axis(values: Array, start: float, end: float) -> LogAxis:
    """A logarithmic axis over the whole decades that hold the values."""
    exponents = np.log10(values[np.isfinite(values) & (values > 0)]).clip(-300, 300).tolist() or [0.0]
    return LogAxis(10.0 ** math.floor(min(exponents)), 10.0 ** (math.floor(max(exponents)) + 1), start, end)


def _allowance_curve(report: Json, sizes: Array) -> tuple[str | None, Array]:
    """The name and curve of the first rule whose allowance depends only on the reference's magnitude."""
    for check in report["checks"]:
        if check["rule"] in ("allclose", "ulp", "almost_equal") and DTYPES[report["dtype"]] in FORMATS:
            try:
                with np.errstate(all="ignore"):
                    allowed = _allowed_error(check, report["dtype"], sizes)
            except InputError:
                # A report from another version's client may have parameters that we do not know.
                continue
            if (allowed > 0).all():
                return check["rule"], np.stack([sizes, allowed])
    return None, np.empty((2, 0))


def _allowed_error(check: Json, dtype: str, sizes: Array) -> Array:
    if not check["params"]:
        raise InputError("the report does not say what was allowed")
    (rule,) = resolve_checks([{**check["params"], "rule": check["rule"]}], CheckContext(DTYPES[dtype]))
    if isinstance(rule, AllClose):
        return (rule.atol or 0.0) + (rule.rtol or 0.0) * sizes
    if isinstance(rule, AlmostEqual):
        shares = [rule.first_rejected(make_block(size, size, {})) or 0.0 for size in sizes[:, None]]
        return np.asarray(sizes * shares)
    return np.asarray(rule.model_dump()["max"] * spacing(sizes, format_of(DTYPES[dtype])))
