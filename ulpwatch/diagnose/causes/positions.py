"""The places of the wrong elements, and the tests that any pattern in them must pass."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations
from operator import mul
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Failure, Points, distinct, median
from ulpwatch.diagnose.wording import counted, finding
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, Shape

# Errors inside a region must be this many times those outside, or it is only where they happen to peak.
CONTRAST = 8


class Axis(NamedTuple):
    """One way to number the elements. `places` has the number of each point.

    If it flattens several axes, `laps` has the sizes of a row, a matrix and so on.
    """

    noun: str
    length: int
    places: Array
    laps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Marks:
    """`marked` picks from the failure's points. It holds every wrong one."""

    failure: Failure
    marked: Array

    @classmethod
    def candidates(cls, failure: Failure) -> Iterator["Marks"]:
        """A loose rule rejects only part of a faulty region, so first add the rest that stands out."""
        points = failure.points
        if not points.wrong.any():
            return
        wider = points.wrong | (points.excess > max(median(points.excess[points.wrong]) / 32, 0.25))
        if points.wrong.sum() < wider.sum():
            yield cls(failure, wider)
        yield cls(failure, points.wrong)

    @cached_property
    def count(self) -> int:
        return int(self.marked.sum())

    @cached_property
    def axes(self) -> list[Axis]:
        """The tensor's own axes that are longer than 1, the last first."""
        shape = self.failure.shape
        index = np.unravel_index(self.failure.points.numbers, shape)
        nouns = ["column", "row"] if len(shape) > 1 else ["element"]
        nouns += [f"axis-{axis} slice" for axis in reversed(range(len(shape) - 2))]
        axes = zip(nouns, shape[::-1], index[::-1], strict=True)
        return [Axis(*axis) for axis in axes if axis[1] > 1]

    @cached_property
    def numberings(self) -> list[Axis]:
        """The axes, and the ways in which a kernel may flatten them."""
        numbers, size, columns = self.failure.points.numbers, self.failure.actual.size, self.failure.shape[-1]
        lengths, flattened = [axis.length for axis in self.axes[:-1]], []
        if len(self.axes) > 2:
            laps = tuple(accumulate(lengths[columns > 1 :], mul))
            flattened.append(Axis("flattened row", size // columns, numbers // columns, laps))
        if len(self.axes) > 1:
            flattened.append(Axis("element", size, numbers, tuple(accumulate(lengths, mul))))
        return self.axes + flattened

    def density(self, region: Array) -> float:
        weights = self.failure.weights
        return float(weights[region & self.marked].sum() / weights[region].sum())

    def share(self, region: Array) -> float:
        return float(self.failure.weights[region].sum() / self.failure.weights.sum())

    def stands_out(self, region: Array) -> bool:
        points = self.failure.points
        if region.all():
            return False
        # With an exact rule, a wrong element may have next to no excess.
        excess = np.maximum(points.excess, points.wrong)
        return bool(excess[region].mean() >= CONTRAST * excess[~region].mean())

    def fills(self, region: Array, along: Axis) -> bool:
        """Whether the marks cover a band across `along`, and are not one block of it or a few strays."""
        if self.density(region) >= 0.6 and (self.failure.complete or self.count >= 4):
            return True
        if self.share(region) ** self.count > 1e-4:
            return False
        return all(
            np.ptp(axis.places[region & self.marked]) >= 0.7 * np.ptp(axis.places[region])
            for axis in self.axes
            if axis.noun != along.noun
        )

    def finding(self, cause: str, clause: str) -> Finding:
        failure = self.failure
        if not failure.rules:
            clause = f"counting errors above {failure.points.gross:.2g}, {clause}"
        return finding(cause, clause, None if failure.complete else len(failure.points))


# MERGED: Errors that keep to whole rows or columns: the last few, or every n-th.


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


# MERGED: Errors in a few blocks, or in none at all.


_MOST_BLOCKS = 8
_MOST_ROWS = 4
_SMALLEST_TILE = 16
_LONGEST_LINE = 2**16
_SPARSE_SHARE = 0.05
# A race that hits just the largest values once in this many tries is taken for no race.
_BY_CHANCE = 32


def tile(marks: Marks) -> Finding | None:
    if not marks.axes or marks.count < 4 or marks.share(marks.marked) > 0.6:
        return None
    places = np.stack([axis.places for axis in marks.axes])
    blocks = _blocks(marks, places)
    if not blocks or marks.count < 4 * len(blocks) or _stray_rows(marks, blocks):
        return None
    region = np.logical_or.reduce([_inside(places, block) for block in blocks])
    if marks.share(region) > 0.6 or not marks.stands_out(region):
        return None
    if run := _run(marks, region):
        return run
    first = min(blocks, key=lambda block: block.min(1)[::-1].tolist())
    some = "one block is wrong:" if len(blocks) == 1 else f"{len(blocks)} blocks are wrong, the first at"
    return marks.finding("tile", f"only {some} {_spans(marks, first.min(1), first.max(1))}")


def all_but_first(failure: Failure, thin: bool) -> Finding | None:
    """Only a block at the origin is right. With `thin`, that may be a single row, column or slice.

    The failure's points may miss so small a block, so it is measured along lines of its own.
    """
    shape, points = failure.shape, failure.points
    marks = Marks(failure, points.wrong)
    if failure.index is not None or marks.share(points.wrong) < 0.45:
        return None
    # Two lines for each axis, as an element beyond the block may be right by chance.
    sizes = _right_from(failure, [0] * len(shape))
    sizes = list(map(min, sizes, _right_from(failure, [size // 2 for size in sizes])))
    lasts = [size - 1 for size, length in zip(sizes, shape, strict=True) if length > 1]
    run = _right_run(failure, np.arange(min(failure.actual.size, _LONGEST_LINE)))
    if run <= math.prod(sizes) + 2 and _only_right(marks, shape, sizes, 1 if thin else 2):
        return marks.finding(
            "tile", f"only the first block is right: {_spans(marks, [0] * len(lasts), lasts[::-1])}"
        )
    one_line = run in (math.prod(shape[axis:]) for axis in range(len(shape)))
    if (
        run != math.prod(sizes)
        and (thin or not one_line)
        and _only_right(marks, (failure.actual.size,), [run], 2)
    ):
        return marks.finding(
            "tile", f"only the first block is right: elements 0 to {run - 1:,} in row-major order"
        )
    return None


def _only_right(marks: Marks, shape: Shape, sizes: list[int], thinnest: int) -> bool:
    """Whether the errors start at once where a block of these sizes ends, and fill the rest."""
    failure, points = marks.failure, marks.failure.points
    cut = [axis for axis, length in enumerate(shape) if sizes[axis] < length]
    if math.prod(sizes) < _SMALLEST_TILE or max((sizes[axis] for axis in cut), default=0) < thinnest:
        return False

    def at(index: Array) -> Points:
        return failure.at(distinct(np.ravel_multi_index(tuple(index.T), shape)))

    some = np.random.default_rng(0).integers(sizes, size=(_LONGEST_LINE // 16, len(sizes)))
    inside = at(some)
    beyond = [
        np.where(np.arange(len(shape)) == axis, sizes[axis] + some[:, [axis]] % 4, some) for axis in cut
    ]
    edge = at(np.minimum(np.concatenate(beyond), np.array(shape) - 1))
    outside = np.asarray((np.stack(np.unravel_index(points.numbers, shape), 1) >= sizes).any(1))
    # Where the reference is small, so are the errors of most faults.
    small = median(np.abs(inside.reference)) <= median(np.abs(points.reference)) / 4
    if inside.wrong.any() or small or marks.density(outside) < 0.75:
        return False
    floor = max(CONTRAST * inside.excess.mean(), median(points.excess[outside]) / 32)
    return median(np.maximum(edge.excess, edge.wrong)) >= floor


def _right_from(failure: Failure, point: list[int]) -> list[int]:
    """For each axis, how many elements are right at the start of the line through this point."""
    strides = [math.prod(failure.shape[axis + 1 :]) for axis in range(len(point))]
    number = int(np.dot(point, strides))
    return [
        _right_run(failure, number + (np.arange(min(length, _LONGEST_LINE)) - place) * stride)
        for length, place, stride in zip(failure.shape, point, strides, strict=True)
    ]


def _right_run(failure: Failure, numbers: Array) -> int:
    return int(np.append(failure.at(numbers).wrong, True).argmax())


def _spans(marks: Marks, lows: Iterable[int], highs: Iterable[int]) -> str:
    spans = [
        f"{axis.noun} {low:,}" if low == high else f"{axis.noun}s {low:,} to {high:,}"
        for axis, low, high in zip(marks.axes, lows, highs, strict=True)
    ]
    return ", ".join(reversed(spans))


def sparse(marks: Marks) -> Finding | None:
    failure, points = marks.failure, marks.failure.points
    few = marks.share(marks.marked) <= _SPARSE_SHARE or (marks.count <= 3 and len(points) >= 8 * marks.count)
    if not few or not _isolated(marks) or _clustered(marks) or _follows_values(marks):
        return None
    first = [int(place) for place in np.unravel_index(points.numbers[points.wrong][0], failure.shape)]
    count = int(points.wrong.sum())
    total = counted(failure.actual.size, "element") if failure.complete else "them"
    where = f"is wrong, at {first}" if count == 1 else f"are wrong, scattered from {first} on"
    return marks.finding("sparse", f"only {count:,} of {total} {where}")


def _stray_rows(marks: Marks, blocks: list[Array]) -> bool:
    """Single rows here and there are more often those whose values bring a fault out."""
    spans = [np.ptp(block, axis=1) for block in blocks]
    rows = sum(span[0] >= 0.75 * marks.axes[0].length and not span[1:].any() for span in spans)
    return bool(rows > _MOST_ROWS)


def _run(marks: Marks, blocks: Array) -> Finding | None:
    """A block of the flattened tensor, where that fits the marks better than blocks of rows and columns."""
    numbers = marks.failure.points.numbers
    low, high = numbers[marks.marked][[0, -1]]
    run = (numbers >= low) & (numbers <= high)
    if run.sum() > 0.9 * blocks.sum() or marks.density(run) < 0.75:
        return None
    return marks.finding("tile", f"only one block is wrong: elements {low:,} to {high:,} in row-major order")


def _inside(places: Array, block: Array) -> Array:
    low, high = block.min(1, keepdims=True), block.max(1, keepdims=True)
    return np.asarray(((places >= low) & (places <= high)).all(0))


def _blocks(marks: Marks, places: Array) -> list[Array] | None:
    """Cuts the marks at their widest gaps until each group fills its bounding box."""
    done, waiting = [], [places[:, marks.marked]]
    while waiting:
        block = waiting.pop()
        density = marks.density(_inside(places, block))
        halves = None if density >= 0.75 else _cut(block)
        if halves is None and density < 0.2:
            return None
        done += [] if halves else [block]
        waiting += halves or []
        if len(done) + len(waiting) > _MOST_BLOCKS:
            return None
    return done


def _cut(block: Array) -> list[Array] | None:
    """At the gap that is widest for its axis, if it is too wide to be a run of elements that passed."""
    widest, below = 0.0, None
    for places in block:
        lines = distinct(places)
        gaps = np.diff(lines)
        if gaps.size and gaps.max() > 1:
            # The widest of n random gaps is about log(n) times the usual one.
            chance = 1 + 2 * math.log(len(lines)) * median(gaps) if len(places) < 4 * len(lines) else 1
            if gaps.max() / chance > max(widest, 1):
                widest, below = gaps.max() / chance, places <= lines[gaps.argmax()]
    return None if below is None else [block[:, below], block[:, ~below]]


def _isolated(marks: Marks) -> bool:
    """Whether the errors stand clear of the rest. Otherwise they are only the peak of a general error."""
    points = marks.failure.points
    typical, others = median(points.excess[marks.marked]), points.excess[~marks.marked]
    near = np.count_nonzero(others > typical / 4)
    # Rounding the output can hide a general error in all but a few elements, which then barely fail.
    marginal = "noise" in points.aux_tensors and typical < 1
    return bool(near <= marks.count / 4 and others.mean() <= typical / 32 and not marginal)


def _clustered(marks: Marks) -> bool:
    """Whether the marks share far fewer rows or columns than scattered ones would."""
    if marks.count < 6:
        return False
    for axis in marks.axes:
        scattered = axis.length * -math.expm1(-marks.count / axis.length)
        if len(distinct(axis.places[marks.marked])) < 0.4 * scattered:
            return True
    return False


def _follows_values(marks: Marks) -> bool:
    """Whether the marks keep to certain ranges of values, as a race's would not."""
    reference = marks.failure.points.reference
    size = np.abs(reference)
    if marks.count < 4:
        largest = size[marks.marked].min() > size[~marks.marked].max(initial=0)
        return bool(largest and math.comb(len(size), marks.count) >= _BY_CHANCE)
    for values in (size, reference.real):
        own = values[marks.marked]
        within = (values >= own.min()) & (values <= own.max())
        # With several ranges, such as both ends, the next larger value is still mostly marked too.
        ordered = marks.marked[np.argsort(values, kind="stable")]
        if within.sum() < 2 * marks.count or ordered[1:][ordered[:-1]].mean() > (1 + ordered.mean()) / 2:
            return True
    return False
