"""Right values in the wrong places."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Elements, Failure, random_subset
from ulpwatch.diagnose.wording import counted, finding
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, Shape, widen

# A move is first tried on this many wrong elements, and then confirmed on up to `_CHECKED`.
_PROBES = 24
_CHECKED = 2**12
_SHIFTS = np.array([sign * size for size in (*range(1, 65), 128, 256, 512, 1024) for sign in (1, -1)])
_TILES = (2, 4, 8, 16, 32, 64)


class _Move(NamedTuple):
    """A guess at where each element's value came from.

    `source` maps element numbers to the numbers in the reference, with -1 for an element that has none.
    """

    cause: str
    clause: str
    source: Callable[[Array], Array]


class _Line(NamedTuple):
    """An axis of the tensor, or the whole tensor flattened, along which values may have moved."""

    name: str
    length: int
    stride: int


def find_misplaced(failure: Failure) -> Finding | None:
    """Finds a transposition, a shift, a shuffle or a wrong row pitch."""
    return _first_confirmed(failure, _moves)


def find_mirrored(failure: Failure) -> Finding | None:
    """Finds the shift that a reflection leaves at both ends of each row if it repeats the edge."""
    columns = failure.shape[-1]
    line = _Line(f"along axis {len(failure.shape) - 1}", columns, 1)
    source = partial(_along, line, lambda place: place + np.sign(columns - 1 - 2 * place))
    move = _Move("shifted", f"from 1 place nearer the middle {line.name}", source)
    places = failure.elements.numbers[failure.elements.wrong] % columns
    at_both_ends = 0 in places and columns - 1 in places
    return _first_confirmed(failure, lambda *_: [move]) if at_both_ends else None


def _first_confirmed(
    failure: Failure, moves: Callable[[Failure, Elements], Iterable[_Move]]
) -> Finding | None:
    if failure.index is not None or failure.elements.wrong.sum() < 2:
        return None
    wrong = failure.elements.take(random_subset(np.flatnonzero(failure.elements.wrong), _CHECKED))
    probes = wrong.take(random_subset(np.arange(len(wrong)), _PROBES))
    sample = None if failure.has_all_wrong and len(wrong) == failure.elements.wrong.sum() else len(wrong)
    for move in moves(failure, probes):
        promising = _matches_source(failure, probes, move.source(probes.numbers)).mean() >= 0.5
        if promising and _is_confirmed(failure, wrong, move):
            return finding(move.cause, f"the wrong elements hold the reference {move.clause}", sample)
    return None


def _matches_source(failure: Failure, elements: Elements, sources: Array) -> Array:
    """Whether each element holds the value at its source, to within a small part of its error."""
    values = widen(failure.reference.expected[np.unravel_index(np.maximum(sources, 0), failure.shape)])
    error = np.where(elements.block.finite, elements.block.error, 0)
    allowed = np.maximum(error / 32, np.clip(error / 2, elements.allowance, 4 * elements.allowance))
    return np.asarray((sources >= 0) & (np.abs(elements.actual - values) <= allowed))


def _is_confirmed(failure: Failure, wrong: Elements, move: _Move) -> bool:
    """Whether 95% of the wrong elements match their source, at odds of 2**18 to 1 against chance.

    The chance of one match is measured with random sources.
    """
    sources = move.source(wrong.numbers)
    if move.cause == "shifted" and np.ptp(wrong.actual.real) == 0:
        return False
    held, possible = int(_matches_source(failure, wrong, sources).sum()), int(np.count_nonzero(sources >= 0))
    anywhere = np.random.default_rng(0).integers(failure.actual.size, size=(8, len(wrong)))
    chance = max(float(_matches_source(failure, wrong, anywhere).mean()), 1 / 64)
    return held >= 0.95 * possible and chance < 0.75 and -held * math.log2(chance) >= 18


def _moves(failure: Failure, probes: Elements) -> Iterator[_Move]:
    shape = failure.shape
    yield from _transposes(shape)
    lines = [
        _Line(f"along axis {axis}", shape[axis], math.prod(shape[axis + 1 :]))
        for axis in reversed(range(len(shape)))
        if shape[axis] > 1
    ]
    for line in lines + ([_Line("in row-major order", math.prod(shape), 1)] if len(lines) > 1 else []):
        shifts = _SHIFTS[np.abs(_SHIFTS) < line.length]
        matches = _matches_source(failure, probes, _shifted(line, shifts[:, None], probes.numbers))
        shift = int(shifts[matches.sum(1).argmax()])
        way = "later" if shift > 0 else "earlier"
        clause = f"from {counted(abs(shift), 'place')} {way} {line.name}"
        yield _Move("shifted", clause, partial(_shifted, line, shift))
    for line in lines:
        yield from _shuffles(line)
    if len(lines) > 1 and shape[-1] > 1:
        yield from _pitches(shape[-1], math.prod(shape))


def _pitches(width: int, size: int) -> Iterator[_Move]:
    """Moves that come from a leading dimension other than the row's length."""
    pitches = {width - 1, width + 1, size // width} | {width + -width % tile for tile in _TILES}
    for pitch in sorted(pitches - {width}):
        for verb, source in (("written", (pitch, width)), ("read", (width, pitch))):
            clause = f"with its rows {verb} {counted(pitch, 'element')} apart, not {width:,}"
            yield _Move("shifted", clause, partial(_repitched, *source, width, size))


def _repitched(written: int, read: int, width: int, size: int, numbers: Array) -> Array:
    row, column = np.divmod(numbers, written)
    source = row * read + column
    return np.where((column < width) & (source < size), source, -1)


def _shuffles(line: _Line) -> Iterator[_Move]:
    last = line.length - 1
    ways: dict[str, Callable[[Array], Array]] = {"in reverse": lambda place: last - place}
    for size in (1, *_TILES[:5]):
        ways[f"with places {size} apart swapped"] = partial(np.bitwise_xor, size)
    for words, way in ways.items():
        yield _Move("shifted", f"{words} {line.name}", partial(_along, line, way))


def _along(line: _Line, way: Callable[[Array], Array], numbers: Array) -> Array:
    place = numbers // line.stride % line.length
    source = way(place)
    return np.where((source >= 0) & (source < line.length), numbers + (source - place) * line.stride, -1)


def _shifted(line: _Line, shift: Array | int, numbers: Array) -> Array:
    return _along(line, lambda place: place + shift, numbers)


def _transposes(shape: Shape) -> Iterator[_Move]:
    axes = [axis for axis, size in enumerate(shape) if size > 1][-4:]
    for first, second in reversed(list(combinations(axes, 2))):
        swapped = list(shape)
        swapped[first], swapped[second] = shape[second], shape[first]
        clause = f"with axes {first} and {second} swapped, of sizes {shape[first]:,} and {shape[second]:,}"
        yield _Move("transposed", clause, partial(_swapped, tuple(swapped), shape, first, second))
        yield _Move("transposed", clause, partial(_swapped, shape, tuple(swapped), first, second))
    if len(axes) > 1:
        for size in (*_TILES, max(shape[-2:])):
            yield _Move(
                "transposed", f"with each {size} x {size} tile transposed", partial(_in_tiles, shape, size)
            )


def _swapped(written: Shape, read: Shape, first: int, second: int, numbers: Array) -> Array:
    index = list(np.unravel_index(numbers, written))
    index[first], index[second] = index[second], index[first]
    return np.asarray(np.ravel_multi_index(tuple(index), read))


def _in_tiles(shape: Shape, size: int, numbers: Array) -> Array:
    height, width = shape[-2:]
    row, column = numbers // width % height, numbers % width
    change = column % size - row % size
    return np.where((row + change < height) & (column - change < width), numbers + change * (width - 1), -1)
