"""Error against magnitude, from a sample whose cost does not grow with the tensor."""

import math
from dataclasses import dataclass

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.html.charts import LogAxis
from ulpwatch.html.explorer.layers import REJECTED, Elements
from ulpwatch.jsonable import Json
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import Subject
from ulpwatch.rules.closeness import AllClose
from ulpwatch.rules.tensile import AlmostEqual
from ulpwatch.tensors.blocks import Block, make_block
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, format_of
from ulpwatch.tensors.rounding import spacing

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


def sample_numbers(size: int) -> Array:
    """Short runs, which read few pages of a file. At random, so as not to follow a kernel's tiles."""
    runs = -(-size // _RUN)
    starts = np.random.default_rng(0).choice(runs, min(runs, SAMPLE_ELEMENTS // _RUN), replace=False)
    numbers = np.add.outer(np.sort(starts) * _RUN, range(_RUN)).ravel()
    return np.asarray(numbers[numbers < size])


def scatter_of(elements: Elements | None) -> Scatter | None:
    """None where there is no error to draw."""
    if elements is None or not elements.actual.size:
        return None
    report, numbers = elements.report, sample_numbers(elements.actual.size)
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
    (rule,) = resolve_checks([{**check["params"], "rule": check["rule"]}], Subject(DTYPES[dtype]))
    if isinstance(rule, AllClose):
        return (rule.atol or 0.0) + (rule.rtol or 0.0) * sizes
    if isinstance(rule, AlmostEqual):
        shares = [rule.first_rejected(make_block(size, size, {})) or 0.0 for size in sizes[:, None]]
        return np.asarray(sizes * shares)
    return np.asarray(rule.model_dump()["max"] * spacing(sizes, format_of(DTYPES[dtype])))
