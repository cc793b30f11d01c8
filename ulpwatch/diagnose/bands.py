"""Errors that keep to whole rows or columns: the last few, or every n-th."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ulpwatch.comparison.report import Finding
from ulpwatch.diagnose.marks import Axis, Marks
from ulpwatch.diagnose.points import distinct
from ulpwatch.tensors.dtypes import Array

_TILES = [2**power for power in range(1, 13)]
# Tiles of register-blocked kernels. They must fit the errors exactly.
_ODD_TILES = [6, 12, 24, 48, 96, 192]


class _Tail(NamedTuple):
    axis: Axis
    start: int
    tile: int | None

    @property
    def region(self) -> Array:
        return np.asarray(self.axis.places >= self.start)

    @property
    def name(self) -> str:
        count = self.axis.length - self.start
        return f"the last {self.axis.noun}" if count == 1 else f"the last {count:,} {self.axis.noun}s"

    @property
    def division(self) -> str:
        length = self.axis.length
        if self.tile is None:
            return f"{length:,} = {self.start:,} + {length - self.start:,}"
        return f"{length:,} = {self.start // self.tile:,} x {self.tile} + {length - self.start:,}"


def tail(marks: Marks) -> Finding | None:
    """The last partial tile of one axis, or of two."""
    exact = marks.failure.complete
    tails = [_tail_from(axis, int(axis.places[marks.marked].min()), exact) for axis in marks.numberings]
    # The last elements also lie in the last rows, so the smallest region says most.
    for found in sorted(filter(None, tails), key=lambda x: marks.share(x.region)):
        if single := _band(marks, found):
            return single
    for first, second in combinations(marks.axes[:3], 2):
        if both := _two_tails(marks, second, first):
            names, divisions = " and ".join(x.name for x in both), " and ".join(x.division for x in both)
            return marks.finding("tail", f"only {names} are wrong: {divisions}")
    return None


def edge(marks: Marks) -> Finding | None:
    """The last few lines, where no tile ends: a loop that stops just short."""
    for axis in marks.numberings:
        first = int(axis.places[marks.marked].min())
        few = axis.length - first <= min(3, axis.length // 4)
        if few and (found := _band(marks, _Tail(axis, first, None))):
            return found
    return None


def periodic(marks: Marks) -> Finding | None:
    for axis in marks.numberings:
        lines = distinct(axis.places[marks.marked])
        common = int(np.gcd.reduce(np.diff(lines))) if len(lines) > 1 else 1
        for period in dict.fromkeys([common, *_TILES[:8], 3, 6, 12]):
            if clause := _with_period(marks, axis, lines, period):
                return marks.finding("periodic", clause)
    return None


def _band(marks: Marks, band: _Tail) -> Finding | None:
    if not (marks.stands_out(band.region) and marks.fills(band.region, band.axis)):
        return None
    verb = "is" if band.start == band.axis.length - 1 else "are"
    return marks.finding("tail", f"only {band.name} {verb} wrong: {band.division}")


def _tail_from(axis: Axis, first: int, exact: bool) -> _Tail | None:
    """The last partial tile that starts at `first`, or so little before it that the marks may just miss."""
    length = axis.length
    for tile in _TILES[1:]:
        start = length // tile * tile
        if 0 < start <= first < length and first - start <= (length - start) // (4 if exact else 2):
            return _Tail(axis, start, max(tile, min(start & -start, 16)))
    for tile in _ODD_TILES:
        if first == length // tile * tile > 0 and (length - first) % 4:
            return _Tail(axis, first, tile)
    return None


def _two_tails(marks: Marks, first: Axis, second: Axis) -> tuple[_Tail, _Tail] | None:
    """Each tail shows alone in the first half of the other axis."""
    tails = []
    for axis, other in ((first, second), (second, first)):
        places = axis.places[marks.marked & (other.places < other.length // 2)]
        found = _tail_from(axis, int(places.min()), marks.failure.complete) if places.size else None
        if found is None:
            return None
        tails.append(found)
    region = tails[0].region | tails[1].region
    confined = not np.any(marks.marked & ~region) and marks.share(region) ** marks.count < 1e-4
    return (tails[0], tails[1]) if confined and marks.stands_out(region) else None


def _one_band(residues: Array, period: int, lap: int) -> bool:
    """A band of columns recurs in every row, but is a block. One column may also be a vector's lane."""
    columns = distinct(residues % lap)
    everywhere = len(residues) == len(columns) * period // lap
    lane = len(columns) == 1 and lap in _TILES
    return bool(everywhere and np.ptp(columns) < len(columns) and not lane)


def _with_period(marks: Marks, axis: Axis, lines: Array, period: int) -> str | None:
    if period < 2 or axis.length <= period or np.ptp(lines) < max(period, axis.length / 2 - period):
        return None
    residues = distinct(lines % period)
    count, repeats = len(residues), len(lines) / len(residues)
    # A period that was read off the lines is confirmed only by a third one.
    confirming = len(lines) - count - (period not in _TILES)
    if 2 * count > period or (count / period) ** confirming > 0.07 or (count > 2 and repeats < 2.5):
        return None
    if any(_one_band(residues, period, lap) for lap in axis.laps if period % lap == 0):
        return None
    region = np.isin(axis.places % period, residues)
    # Two lone elements are always some distance apart.
    if marks.count < 4 or marks.density(region) < 0.2 or not marks.stands_out(region):
        return None
    if not marks.fills(region, axis):
        return None
    listed = ", ".join(str(residue) for residue in residues[:8]) + (" and more" if count > 8 else "")
    if count > 2 and np.ptp(residues) < count:
        listed = f"{residues[0]} to {residues[-1]}"
    some = (
        f"one {axis.noun} in every {period:,} is"
        if count == 1
        else f"{count} {axis.noun}s in every {period} are"
    )
    return f"only {some} wrong: index mod {period} = {listed}"
