"""The points of a swept case: what its failures have in common, its grid, and the colours of the cells."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ulpwatch_server.runs.results_table import Entry, Value

_ABSENT = "none"
_MAX_VALUES_LISTED = 6
_TILES = tuple(2**power for power in range(1, 11))
# The most cells on one page. A larger grid is shown a part at a time.
CELLS_SHOWN = 2500
# A multiple of the usual tiles, so that their pattern lines up from one block to the next.
_BLOCK_SIDE = 48
# A pass is last, so that a cell is a pass only if all its points are.
_WORST_FIRST = ("failed", "error", "running", "queued", "cancelled", "unchecked", "unsupported", "passed")
_BADNESS = {status: -rank for rank, status in enumerate(_WORST_FIRST)}
_USAGE_STEPS = (0.01, 0.1, 0.5, 0.8)
_USAGE_BY_STATUS = {"failed": "failed", "error": "error", "queued": "waiting", "running": "waiting"}


@dataclass(frozen=True)
class Sweep:
    name: str
    entries: list[Entry]

    @cached_property
    def keys(self) -> dict[str, list[Value]]:
        """The keys that take more than one value, each with its values in order."""
        points = [entry.point for entry in self.entries] if len(self.entries) > 1 else []
        names = sorted(set().union(*points))
        values = {name: {point.get(name, _ABSENT) for point in points} for name in names}
        # A client's crash has no dtype, which is not another dtype.
        return {name: _in_order(taken) for name, taken in values.items() if len(taken - {"unknown"}) > 1}

    @cached_property
    def judged(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.broken or entry.status == "passed"]

    def shared_by(self, members: Sequence[Entry]) -> list[str]:
        """Returns phrases that together pick exactly these points, or else the bounds that they keep to."""
        own = {key: _values_of(key, members) for key in self.keys}
        bounds = {key: values for key, values in own.items() if values != _values_of(key, self.judged)}
        phrases = [describe_values(key, values, self.keys[key]) for key, values in bounds.items()]
        inside = [entry for entry in self.entries if all(_holds(entry, bounds))]
        if len(inside) == len(members):
            free = [key for key in self.keys if len(own[key]) == len(self.keys[key])]
            # A client that posts only failures may have run only those, as `pytest --last-failed` does.
            whole = members[0].judged_by == "worker" or len(members) < len(self.entries)
            return phrases + ([f"at every {', '.join(free)}"] if free and whole else [])
        if len(set(inside).intersection(self.judged)) == len(members):
            return phrases
        return self._alternatives(members) or ([f"only where {' and '.join(phrases)}"] if phrases else [])

    def _alternatives(self, members: Sequence[Entry]) -> list[str]:
        """Returns a phrase such as "M = 17 or N = 17", if each condition is enough."""
        others = set(self.entries).difference(members)
        enough = {key: set(values) - _values_of(key, others) for key, values in self.keys.items()}
        enough = {key: values for key, values in enough.items() if values}
        if not all(any(_holds(entry, enough)) for entry in members):
            return []
        return [" or ".join(describe_values(key, values, self.keys[key]) for key, values in enough.items())]


def _holds(entry: Entry, conditions: Mapping[str, set[Value]]) -> Iterator[bool]:
    return (entry.point.get(key, _ABSENT) in values for key, values in conditions.items())


def sweeps_of(entries: Iterable[Entry]) -> dict[str, Sweep]:
    families = defaultdict(list)
    for entry in entries:
        families[entry.family].append(entry)
    return {name: Sweep(name, members) for name, members in families.items()}


def _values_of(key: str, entries: Iterable[Entry]) -> set[Value]:
    return {entry.point.get(key, _ABSENT) for entry in entries}


def _in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def describe_values(key: str, own: set[Value], tried: Collection[Value]) -> str:
    """Describes some of a key's values.

    It names a rule only if that picks exactly these out of those tried.
    """
    ordered, everything = _in_order(own), _in_order(tried)
    sizes = [value for value in everything if isinstance(value, int)]
    if len(own) > 2 and len(sizes) == len(everything):
        if rule := _tile_rule(own, sizes):
            return f"{key} {rule}"
        if ordered == everything[-len(own) :]:
            return f"{key} ≥ {ordered[0]}"
        if ordered == everything[: len(own)]:
            return f"{key} ≤ {ordered[-1]}"
    others = [value for value in everything if value not in own]
    if len(own) > _MAX_VALUES_LISTED >= len(others):
        return f"{key} ≠ {_listed(others)}"
    return f"{key} = {_listed(ordered)}"


def _tile_rule(own: set[Value], sizes: Sequence[int]) -> str | None:
    """Names the largest tile that fits: with sizes 16, 17, 32 and 33, the tile is not 2."""
    for tile in reversed(_TILES):
        ragged = {size for size in sizes if size % tile}
        if own == ragged:
            return f"not a multiple of {tile}"
        if own == {size for size in ragged if size > tile} and any(size % tile == 0 for size in sizes):
            return f"above {tile} and not a multiple of it"
    return None


def _listed(values: Sequence[Value]) -> str:
    if len(values) <= _MAX_VALUES_LISTED:
        return ", ".join(map(str, values))
    return f"{', '.join(map(str, values[: _MAX_VALUES_LISTED - 2]))} … {values[-1]} ({len(values):,} values)"


class Cell(NamedTuple):
    """The points that differ only in the keys that are not drawn."""

    worst: Entry
    points: int
    broken: int
    passed: int


class Block(NamedTuple):
    columns: Sequence[Value]
    # By row and column. A client's sweep may have holes.
    rows: dict[Value, dict[Value, list[Entry]]]

    @property
    def size(self) -> int:
        return len(self.columns) * len(self.rows)

    @property
    def broken(self) -> int:
        return sum(entry.broken for row in self.rows.values() for own in row.values() for entry in own)

    def cells(self, row: Value) -> Iterator[Cell | None]:
        return (_cell(own) if own else None for own in map(self.rows[row].get, self.columns))


@dataclass(frozen=True)
class Grid:
    """A sweep over one or two of its keys.

    Every value has its own column or row, so long axes wrap into blocks.
    """

    sweep: Sweep
    across: str
    down: str | None
    parts: list[list[Block]]
    # Counts from 1.
    part: int

    @property
    def shown(self) -> list[Block]:
        return self.parts[self.part - 1]

    @property
    def mixed(self) -> bool:
        cells = (cell for block in self.shown for row in block.rows for cell in block.cells(row))
        return any(cell and cell.broken and cell.passed for cell in cells)

    @property
    def folded(self) -> list[str]:
        """The keys that are not drawn."""
        return [key for key in self.sweep.keys if key not in (self.across, self.down)]

    @property
    def broken(self) -> int:
        return sum(entry.broken for entry in self.sweep.entries)


def grid_of(sweep: Sweep, x: str = "", y: str = "", part: int = 0) -> Grid:
    """Chooses an axis or a part itself if that is not given, or if the filters have taken it away."""
    across, down = _axes(sweep, x, y)
    parts: list[list[Block]] = [[]]
    for block in _blocks(sweep, across, down):
        if sum(each.size for each in (*parts[-1], block)) > CELLS_SHOWN:
            parts.append([])
        parts[-1].append(block)
    if not 1 <= part <= len(parts):
        part = next((n for n, own in enumerate(parts, 1) if any(block.broken for block in own)), 1)
    return Grid(sweep, across, down, parts, part)


def _blocks(sweep: Sweep, across: str, down: str | None) -> Iterator[Block]:
    """With one key there is one row, which the page wraps."""
    width, values = _BLOCK_SIDE if down else CELLS_SHOWN, sweep.keys[across]
    band_of = {value: number // width for number, value in enumerate(values)}
    bands: Mapping[int, dict[Value, dict[Value, list[Entry]]]] = defaultdict(dict)
    for entry in sweep.entries:
        row, column = entry.point.get(down or "", _ABSENT), entry.point.get(across, _ABSENT)
        bands[band_of[column]].setdefault(row, {}).setdefault(column, []).append(entry)
    for number, band in sorted(bands.items()):
        columns, rows = values[number * width : (number + 1) * width], _in_order(band)
        for start in range(0, len(rows), _BLOCK_SIDE):
            yield Block(columns, {row: band[row] for row in rows[start : start + _BLOCK_SIDE]})


def _cell(entries: Sequence[Entry]) -> Cell:
    worst = max(entries, key=lambda entry: (_BADNESS[entry.status], entry.tolerance_used or 0))
    passed = sum(entry.status == "passed" for entry in entries)
    return Cell(worst, len(entries), sum(entry.broken for entry in entries), passed)


def _axes(sweep: Sweep, x: str, y: str) -> tuple[str, str | None]:
    """Returns the keys that best tell failures from passes, with the longer one across."""
    if len(sweep.keys) == 1:
        return next(iter(sweep.keys)), None
    ranked = sorted(sweep.keys, key=lambda key: (-_failure_spread(sweep, key), -len(sweep.keys[key])))
    if x in sweep.keys:
        return x, next(key for key in (y, *ranked) if key in sweep.keys and key != x)
    if y in sweep.keys:
        return next(key for key in ranked if key != y), y
    down, across = sorted(ranked[:2], key=lambda key: (len(sweep.keys[key]), key))
    return across, down


def _failure_spread(sweep: Sweep, key: str) -> float:
    """Returns how far the share of failures differs between the key's values."""
    failing = Counter(entry.point.get(key, _ABSENT) for entry in sweep.entries if entry.broken)
    if not failing:
        return 0
    points = Counter(entry.point.get(key, _ABSENT) for entry in sweep.entries)
    shares = [failing[value] / count for value, count in points.items()]
    return round(max(shares) - min(shares), 1)


def usage_class(status: str, tolerance_used: float | None) -> str:
    """Returns the CSS class of `templates/static/usage.css` for the share of its tolerance that a result
    uses.

    The status decides first: a stray write fails with a small share, and some rules pass with a large one.
    """
    if status != "passed":
        return f"usage usage-{_USAGE_BY_STATUS.get(status, 'none')}"
    return f"usage usage-{'passed' if tolerance_used is None else bisect_right(_USAGE_STEPS, tolerance_used)}"


def usage_figure(tolerance_used: float | None) -> str:
    """Formats the share for a cell, with 1 as the limit. Rounding never carries a share across it."""
    if tolerance_used is None:
        return ""
    if math.isinf(tolerance_used):
        return "∞"
    if tolerance_used >= 1e4:
        return f"{tolerance_used:.0e}".replace("e+0", "e").replace("e+", "e")
    if tolerance_used >= 10 or tolerance_used == 0:
        return f"{tolerance_used:,.0f}"
    if tolerance_used < 0.01:
        return "<0.01"
    hundredths = round(100 * tolerance_used, 9)
    return f"{(math.ceil(hundredths) if tolerance_used > 1 else math.floor(hundredths)) / 100:.2f}"
