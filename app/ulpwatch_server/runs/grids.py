"""A sweep as a grid over one or two of its keys. Every value has its own column or row, so long axes wrap."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ulpwatch_server.runs.entries import Entry, Value
from ulpwatch_server.runs.sweeps import ABSENT, Sweep, in_order

# On one page. A larger grid is shown a part at a time.
CELLS_SHOWN = 2500
# A multiple of the usual tiles, so that their pattern lines up from one block to the next.
_BLOCK_SIDE = 48
# A pass is last, so that a cell is a pass only if all its points are.
_WORST_FIRST = ("failed", "error", "running", "queued", "cancelled", "unchecked", "unsupported", "passed")
_BADNESS = {status: -rank for rank, status in enumerate(_WORST_FIRST)}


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
        return [key for key in self.sweep.keys if key not in (self.across, self.down)]

    @property
    def broken(self) -> int:
        return sum(entry.broken for entry in self.sweep.entries)


def grid_of(sweep: Sweep, x: str = "", y: str = "", part: int = 0) -> Grid:
    """An axis or a part that is not given, or that the filters have taken away, is chosen."""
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
        row, column = entry.point.get(down or "", ABSENT), entry.point.get(across, ABSENT)
        bands[band_of[column]].setdefault(row, {}).setdefault(column, []).append(entry)
    for number, band in sorted(bands.items()):
        columns, rows = values[number * width : (number + 1) * width], in_order(band)
        for start in range(0, len(rows), _BLOCK_SIDE):
            yield Block(columns, {row: band[row] for row in rows[start : start + _BLOCK_SIDE]})


def _cell(entries: Sequence[Entry]) -> Cell:
    worst = max(entries, key=lambda entry: (_BADNESS[entry.status], entry.tolerance_used or 0))
    passed = sum(entry.status == "passed" for entry in entries)
    return Cell(worst, len(entries), sum(entry.broken for entry in entries), passed)


def _axes(sweep: Sweep, x: str, y: str) -> tuple[str, str | None]:
    """The keys that best tell failures from passes, with the longer one across."""
    if len(sweep.keys) == 1:
        return next(iter(sweep.keys)), None
    ranked = sorted(sweep.keys, key=lambda key: (-_bearing(sweep, key), -len(sweep.keys[key])))
    if x in sweep.keys:
        return x, next(key for key in (y, *ranked) if key in sweep.keys and key != x)
    if y in sweep.keys:
        return next(key for key in ranked if key != y), y
    down, across = sorted(ranked[:2], key=lambda key: (len(sweep.keys[key]), key))
    return across, down


def _bearing(sweep: Sweep, key: str) -> float:
    """How far the share of failures differs between the key's values."""
    failing = Counter(entry.point.get(key, ABSENT) for entry in sweep.entries if entry.broken)
    if not failing:
        return 0
    points = Counter(entry.point.get(key, ABSENT) for entry in sweep.entries)
    shares = [failing[value] / count for value, count in points.items()]
    return round(max(shares) - min(shares), 1)
