"""Patterns in the positions of the wrong elements: tails, periods, tiles and scattered elements."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations
from operator import mul
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Elements, Failure, finite_median, sorted_unique
from ulpwatch.diagnose.wording import counted, finding
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, Shape

# Errors inside a region must be this many times those outside. Otherwise a general error merely peaks there.
_CONTRAST = 8

_TILES = [2**power for power in range(1, 13)]
# Tiles of register-blocked kernels. They must fit the errors exactly.
_ODD_TILES = [6, 12, 24, 48, 96, 192]

_MOST_BLOCKS = 8
_MOST_ROWS = 4
_SMALLEST_TILE = 16
_LONGEST_LINE = 2**16
_SPARSE_SHARE = 0.05
# If random elements would be just the largest values less than once in this many tries, the errors are taken
# to depend on the values.
_BY_CHANCE = 32


class _Axis(NamedTuple):
    """One way to number the elements. `indices` has each examined element's index along it.

    If it flattens several axes, `inner_sizes` has the sizes of a row, a matrix and so on.
    """

    noun: str
    length: int
    indices: Array
    inner_sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class ErrorMask:
    """The examined elements that a pattern must account for. `flagged` includes every wrong one.

    A region is another mask over the same elements.
    """

    failure: Failure
    flagged: Array

    @classmethod
    def candidates(cls, failure: Failure) -> Iterator["ErrorMask"]:
        """The masks to try. A loose rule rejects only part of a faulty region, so a wider mask is first."""
        elements = failure.elements
        if not elements.wrong.any():
            return
        wider = elements.wrong | (
            elements.excess > max(finite_median(elements.excess[elements.wrong]) / 32, 0.25)
        )
        if elements.wrong.sum() < wider.sum():
            yield cls(failure, wider)
        yield cls(failure, elements.wrong)

    @cached_property
    def count(self) -> int:
        return int(self.flagged.sum())

    @cached_property
    def axes(self) -> list[_Axis]:
        """The tensor's own axes that are longer than 1, the last first."""
        shape = self.failure.shape
        index = np.unravel_index(self.failure.elements.numbers, shape)
        nouns = ["column", "row"] if len(shape) > 1 else ["element"]
        nouns += [f"axis-{axis} slice" for axis in reversed(range(len(shape) - 2))]
        axes = zip(nouns, shape[::-1], index[::-1], strict=True)
        return [_Axis(*axis) for axis in axes if axis[1] > 1]

    @cached_property
    def numberings(self) -> list[_Axis]:
        """The axes, and the ways in which a kernel may flatten them."""
        numbers, size, columns = (
            self.failure.elements.numbers,
            self.failure.actual.size,
            self.failure.shape[-1],
        )
        lengths, flattened = [axis.length for axis in self.axes[:-1]], []
        if len(self.axes) > 2:
            inner_sizes = tuple(accumulate(lengths[columns > 1 :], mul))
            flattened.append(_Axis("flattened row", size // columns, numbers // columns, inner_sizes))
        if len(self.axes) > 1:
            flattened.append(_Axis("element", size, numbers, tuple(accumulate(lengths, mul))))
        return self.axes + flattened

    def density(self, region: Array) -> float:
        """The share of the region that is flagged."""
        weights = self.failure.weights
        return float(weights[region & self.flagged].sum() / weights[region].sum())

    def share(self, region: Array) -> float:
        """The region's share of the whole tensor."""
        return float(self.failure.weights[region].sum() / self.failure.weights.sum())

    def stands_out(self, region: Array) -> bool:
        """Whether the mean error in the region is at least `_CONTRAST` times that outside it."""
        elements = self.failure.elements
        if region.all():
            return False
        # With an exact rule, a wrong element may have next to no excess.
        excess = np.maximum(elements.excess, elements.wrong)
        return bool(excess[region].mean() >= _CONTRAST * excess[~region].mean())

    def covers(self, region: Array, along: _Axis) -> bool:
        """Whether the errors fill the region, and are not just one block of it or a few strays.

        They must either be dense in it, or be too many to lie in it by chance and span most of every axis
        other than `along`.
        """
        if self.density(region) >= 0.6 and (self.failure.has_all_wrong or self.count >= 4):
            return True
        if self.share(region) ** self.count > 1e-4:
            return False
        return all(
            np.ptp(axis.indices[region & self.flagged]) >= 0.7 * np.ptp(axis.indices[region])
            for axis in self.axes
            if axis.noun != along.noun
        )

    def finding(self, cause: str, clause: str) -> Finding:
        failure = self.failure
        if not failure.rules:
            clause = f"counting errors above {failure.elements.gross_error:.2g}, {clause}"
        return finding(cause, clause, None if failure.has_all_wrong else len(failure.elements))


def find_tail(mask: ErrorMask) -> Finding | None:
    """Errors confined to the last partial tile of one axis, or of two."""
    exact = mask.failure.has_all_wrong
    tails = [_tail_from(axis, int(axis.indices[mask.flagged].min()), exact) for axis in mask.numberings]
    # The last elements also lie in the last rows, so the smallest region says most.
    for found in sorted(filter(None, tails), key=lambda x: mask.share(x.region)):
        if single := _tail_finding(mask, found):
            return single
    for first, second in combinations(mask.axes[:3], 2):
        if both := _two_tails(mask, second, first):
            names, divisions = " and ".join(x.name for x in both), " and ".join(x.division for x in both)
            return mask.finding("tail", f"only {names} are wrong: {divisions}")
    return None


def find_edge(mask: ErrorMask) -> Finding | None:
    """Errors confined to the last few rows or columns, where no tile ends: a loop that stops just short."""
    for axis in mask.numberings:
        first = int(axis.indices[mask.flagged].min())
        few = axis.length - first <= min(3, axis.length // 4)
        if few and (found := _tail_finding(mask, _Tail(axis, first, None))):
            return found
    return None


def find_periodic(mask: ErrorMask) -> Finding | None:
    """Errors confined to every n-th row, column or element."""
    for axis in mask.numberings:
        lines = sorted_unique(axis.indices[mask.flagged])
        common = int(np.gcd.reduce(np.diff(lines))) if len(lines) > 1 else 1
        for period in dict.fromkeys([common, *_TILES[:8], 3, 6, 12]):
            if clause := _describe_period(mask, axis, lines, period):
                return mask.finding("periodic", clause)
    return None


def find_tile(mask: ErrorMask) -> Finding | None:
    """Errors confined to a few rectangular blocks."""
    if not mask.axes or mask.count < 4 or mask.share(mask.flagged) > 0.6:
        return None
    indices = np.stack([axis.indices for axis in mask.axes])
    blocks = _find_blocks(mask, indices)
    if not blocks or mask.count < 4 * len(blocks) or _stray_rows(mask, blocks):
        return None
    region = np.logical_or.reduce([_inside(indices, block) for block in blocks])
    if mask.share(region) > 0.6 or not mask.stands_out(region):
        return None
    if run := _flat_block(mask, region):
        return run
    first = min(blocks, key=lambda block: block.min(1)[::-1].tolist())
    some = "one block is wrong:" if len(blocks) == 1 else f"{len(blocks)} blocks are wrong, the first at"
    return mask.finding("tile", f"only {some} {_describe_spans(mask, first.min(1), first.max(1))}")


def find_all_but_first(failure: Failure, thin: bool) -> Finding | None:
    """Only a block at the origin is right. With `thin`, that may be a single row, column or slice.

    The examined elements may miss so small a block, so it is measured by walking along each axis.
    """
    shape, elements = failure.shape, failure.elements
    mask = ErrorMask(failure, elements.wrong)
    if failure.index is not None or mask.share(elements.wrong) < 0.45:
        return None
    # Two lines for each axis, as an element beyond the block may be right by chance.
    sizes = _right_from(failure, [0] * len(shape))
    sizes = list(map(min, sizes, _right_from(failure, [size // 2 for size in sizes])))
    lasts = [size - 1 for size, length in zip(sizes, shape, strict=True) if length > 1]
    run = _right_run(failure, np.arange(min(failure.actual.size, _LONGEST_LINE)))
    if run <= math.prod(sizes) + 2 and _is_only_right_block(mask, shape, sizes, 1 if thin else 2):
        return mask.finding(
            "tile", f"only the first block is right: {_describe_spans(mask, [0] * len(lasts), lasts[::-1])}"
        )
    one_line = run in (math.prod(shape[axis:]) for axis in range(len(shape)))
    if (
        run != math.prod(sizes)
        and (thin or not one_line)
        and _is_only_right_block(mask, (failure.actual.size,), [run], 2)
    ):
        return mask.finding(
            "tile", f"only the first block is right: elements 0 to {run - 1:,} in row-major order"
        )
    return None


def find_sparse(mask: ErrorMask) -> Finding | None:
    """A few wrong elements that depend on neither position nor value, as a race leaves them."""
    failure, elements = mask.failure, mask.failure.elements
    few = mask.share(mask.flagged) <= _SPARSE_SHARE or (mask.count <= 3 and len(elements) >= 8 * mask.count)
    if not few or not _is_isolated(mask) or _is_clustered(mask) or _follows_values(mask):
        return None
    first = [int(place) for place in np.unravel_index(elements.numbers[elements.wrong][0], failure.shape)]
    count = int(elements.wrong.sum())
    total = counted(failure.actual.size, "element") if failure.has_all_wrong else "them"
    where = f"is wrong, at {first}" if count == 1 else f"are wrong, scattered from {first} on"
    return mask.finding("sparse", f"only {count:,} of {total} {where}")


class _Tail(NamedTuple):
    """The indices from `start` to the end of an axis: the remainder after whole tiles, if `tile` is set."""

    axis: _Axis
    start: int
    tile: int | None

    @property
    def region(self) -> Array:
        return np.asarray(self.axis.indices >= self.start)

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


def _tail_finding(mask: ErrorMask, tail: _Tail) -> Finding | None:
    if not (mask.stands_out(tail.region) and mask.covers(tail.region, tail.axis)):
        return None
    verb = "is" if tail.start == tail.axis.length - 1 else "are"
    return mask.finding("tail", f"only {tail.name} {verb} wrong: {tail.division}")


def _tail_from(axis: _Axis, first: int, exact: bool) -> _Tail | None:
    """The last partial tile that starts at `first`, or so little before it that errors may just miss it."""
    length = axis.length
    for tile in _TILES[1:]:
        start = length // tile * tile
        if 0 < start <= first < length and first - start <= (length - start) // (4 if exact else 2):
            return _Tail(axis, start, max(tile, min(start & -start, 16)))
    for tile in _ODD_TILES:
        if first == length // tile * tile > 0 and (length - first) % 4:
            return _Tail(axis, first, tile)
    return None


def _two_tails(mask: ErrorMask, first: _Axis, second: _Axis) -> tuple[_Tail, _Tail] | None:
    """Each tail shows alone in the first half of the other axis."""
    tails = []
    for axis, other in ((first, second), (second, first)):
        indices = axis.indices[mask.flagged & (other.indices < other.length // 2)]
        found = _tail_from(axis, int(indices.min()), mask.failure.has_all_wrong) if indices.size else None
        if found is None:
            return None
        tails.append(found)
    region = tails[0].region | tails[1].region
    confined = not np.any(mask.flagged & ~region) and mask.share(region) ** mask.count < 1e-4
    return (tails[0], tails[1]) if confined and mask.stands_out(region) else None


def _is_column_block(residues: Array, period: int, inner_size: int) -> bool:
    """Whether a period in flat numbering is only the same adjacent columns in every row.

    That is a block, unless it is a single column, which may be a vector's lane.
    """
    columns = sorted_unique(residues % inner_size)
    everywhere = len(residues) == len(columns) * period // inner_size
    lane = len(columns) == 1 and inner_size in _TILES
    return bool(everywhere and np.ptp(columns) < len(columns) and not lane)


def _describe_period(mask: ErrorMask, axis: _Axis, lines: Array, period: int) -> str | None:
    """The finding's clause, if `lines` keep to a few residues modulo `period`, and not by chance."""
    if period < 2 or axis.length <= period or np.ptp(lines) < max(period, axis.length / 2 - period):
        return None
    residues = sorted_unique(lines % period)
    count, repeats = len(residues), len(lines) / len(residues)
    # A period that was read off the lines is confirmed only by a third one.
    confirming = len(lines) - count - (period not in _TILES)
    if 2 * count > period or (count / period) ** confirming > 0.07 or (count > 2 and repeats < 2.5):
        return None
    if any(
        _is_column_block(residues, period, inner_size)
        for inner_size in axis.inner_sizes
        if period % inner_size == 0
    ):
        return None
    region = np.isin(axis.indices % period, residues)
    # Two lone elements are always some distance apart.
    if mask.count < 4 or mask.density(region) < 0.2 or not mask.stands_out(region):
        return None
    if not mask.covers(region, axis):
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


def _is_only_right_block(mask: ErrorMask, shape: Shape, sizes: list[int], thinnest: int) -> bool:
    """Whether the errors start at once where a block of these sizes ends, and fill the rest."""
    failure, elements = mask.failure, mask.failure.elements
    cut = [axis for axis, length in enumerate(shape) if sizes[axis] < length]
    if math.prod(sizes) < _SMALLEST_TILE or max((sizes[axis] for axis in cut), default=0) < thinnest:
        return False

    def at(index: Array) -> Elements:
        return failure.at(sorted_unique(np.ravel_multi_index(tuple(index.T), shape)))

    some = np.random.default_rng(0).integers(sizes, size=(_LONGEST_LINE // 16, len(sizes)))
    inside = at(some)
    beyond = [
        np.where(np.arange(len(shape)) == axis, sizes[axis] + some[:, [axis]] % 4, some) for axis in cut
    ]
    edge = at(np.minimum(np.concatenate(beyond), np.array(shape) - 1))
    outside = np.asarray((np.stack(np.unravel_index(elements.numbers, shape), 1) >= sizes).any(1))
    # Where the reference is small, so are the errors of most faults.
    small = finite_median(np.abs(inside.reference)) <= finite_median(np.abs(elements.reference)) / 4
    if inside.wrong.any() or small or mask.density(outside) < 0.75:
        return False
    floor = max(_CONTRAST * inside.excess.mean(), finite_median(elements.excess[outside]) / 32)
    return finite_median(np.maximum(edge.excess, edge.wrong)) >= floor


def _right_from(failure: Failure, origin: list[int]) -> list[int]:
    """For each axis, how many elements are right at the start of the line through `origin`."""
    strides = [math.prod(failure.shape[axis + 1 :]) for axis in range(len(origin))]
    number = int(np.dot(origin, strides))
    return [
        _right_run(failure, number + (np.arange(min(length, _LONGEST_LINE)) - place) * stride)
        for length, place, stride in zip(failure.shape, origin, strides, strict=True)
    ]


def _right_run(failure: Failure, numbers: Array) -> int:
    return int(np.append(failure.at(numbers).wrong, True).argmax())


def _describe_spans(mask: ErrorMask, lows: Iterable[int], highs: Iterable[int]) -> str:
    spans = [
        f"{axis.noun} {low:,}" if low == high else f"{axis.noun}s {low:,} to {high:,}"
        for axis, low, high in zip(mask.axes, lows, highs, strict=True)
    ]
    return ", ".join(reversed(spans))


def _stray_rows(mask: ErrorMask, blocks: list[Array]) -> bool:
    """Whether the blocks are many single rows. Those more often hold values that bring a fault out."""
    spans = [np.ptp(block, axis=1) for block in blocks]
    rows = sum(span[0] >= 0.75 * mask.axes[0].length and not span[1:].any() for span in spans)
    return bool(rows > _MOST_ROWS)


def _flat_block(mask: ErrorMask, blocks: Array) -> Finding | None:
    """A block of the flattened tensor, if that fits the errors better than blocks of rows and columns."""
    numbers = mask.failure.elements.numbers
    low, high = numbers[mask.flagged][[0, -1]]
    run = (numbers >= low) & (numbers <= high)
    if run.sum() > 0.9 * blocks.sum() or mask.density(run) < 0.75:
        return None
    return mask.finding("tile", f"only one block is wrong: elements {low:,} to {high:,} in row-major order")


def _inside(indices: Array, block: Array) -> Array:
    low, high = block.min(1, keepdims=True), block.max(1, keepdims=True)
    return np.asarray(((indices >= low) & (indices <= high)).all(0))


def _find_blocks(mask: ErrorMask, indices: Array) -> list[Array] | None:
    """Splits the flagged elements at their widest gaps, until each group fills its bounding box."""
    done, waiting = [], [indices[:, mask.flagged]]
    while waiting:
        block = waiting.pop()
        density = mask.density(_inside(indices, block))
        halves = None if density >= 0.75 else _split_at_gap(block)
        if halves is None and density < 0.2:
            return None
        done += [] if halves else [block]
        waiting += halves or []
        if len(done) + len(waiting) > _MOST_BLOCKS:
            return None
    return done


def _split_at_gap(block: Array) -> list[Array] | None:
    """Splits at the relatively widest gap, unless that could be a chance run of elements that passed."""
    widest, below = 0.0, None
    for indices in block:
        lines = sorted_unique(indices)
        gaps = np.diff(lines)
        if gaps.size and gaps.max() > 1:
            # The widest of n random gaps is about log(n) times the usual one.
            chance = (
                1 + 2 * math.log(len(lines)) * finite_median(gaps) if len(indices) < 4 * len(lines) else 1
            )
            if gaps.max() / chance > max(widest, 1):
                widest, below = gaps.max() / chance, indices <= lines[gaps.argmax()]
    return None if below is None else [block[:, below], block[:, ~below]]


def _is_isolated(mask: ErrorMask) -> bool:
    """Whether the errors stand clear of the rest. Otherwise they are only the peak of a general error."""
    elements = mask.failure.elements
    typical, others = finite_median(elements.excess[mask.flagged]), elements.excess[~mask.flagged]
    near = np.count_nonzero(others > typical / 4)
    # Rounding the output can hide a general error in all but a few elements, which then barely fail.
    marginal = "noise" in elements.aux_tensors and typical < 1
    return bool(near <= mask.count / 4 and others.mean() <= typical / 32 and not marginal)


def _is_clustered(mask: ErrorMask) -> bool:
    """Whether the errors lie in far fewer rows or columns than as many random elements would."""
    if mask.count < 6:
        return False
    for axis in mask.axes:
        scattered = axis.length * -math.expm1(-mask.count / axis.length)
        if len(sorted_unique(axis.indices[mask.flagged])) < 0.4 * scattered:
            return True
    return False


def _follows_values(mask: ErrorMask) -> bool:
    """Whether the errors keep to certain ranges of the reference's values, as a race's would not."""
    reference = mask.failure.elements.reference
    size = np.abs(reference)
    if mask.count < 4:
        largest = size[mask.flagged].min() > size[~mask.flagged].max(initial=0)
        return bool(largest and math.comb(len(size), mask.count) >= _BY_CHANCE)
    for values in (size, reference.real):
        own = values[mask.flagged]
        within = (values >= own.min()) & (values <= own.max())
        # With several ranges, such as both ends, the next larger value is still mostly flagged too.
        ordered = mask.flagged[np.argsort(values, kind="stable")]
        if within.sum() < 2 * mask.count or ordered[1:][ordered[:-1]].mean() > (1 + ordered.mean()) / 2:
            return True
    return False
