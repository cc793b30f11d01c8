"""What can go wrong with any long sum: terms left out or repeated, and a narrow accumulator."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import random_subset
from ulpwatch.tensors.dtypes import DTYPES, Array, widen

_PARTS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

_ROWS_SEARCHED = 128

# A sum of unrounded terms takes a step in Python for each.
_LONGEST_FUSED = 2**13


class TermRange(NamedTuple):
    """Some of a sum's terms, with their description and the cost in bits of having picked them."""

    terms: slice
    words: str
    cost: float


def likeliest_terms(terms: Array, deficit: Array) -> Iterator[TermRange]:
    """The runs and vector lanes of terms whose sums best match `deficit`. Each row is one sum."""
    rows = random_subset(np.flatnonzero(np.isfinite(deficit) & np.isfinite(terms).all(1)), _ROWS_SEARCHED)
    terms, deficit, length = terms[rows], deficit[rows, None], terms.shape[1]
    if length < 2 or not rows.size:
        return
    sums = np.concatenate([np.zeros((len(rows), 1)), terms.cumsum(1)], 1)

    def nearest(parts: Array) -> int:
        return int(((parts - deficit) ** 2).sum(0).argmin())

    def roundest(edge: int) -> int:
        """Terms that are zero, as quantised ones often are, let a run end at any of several places."""
        same = np.union1d(np.flatnonzero((sums[:, 1:-1] == sums[:, edge, None]).all(0)) + 1, [edge])
        return int(same[(same & -same).argmax()])

    search = math.log2(length) + 0.5
    yield _term_range(length - 1, length, length, 0)
    start = roundest(1 + nearest(sums[:, -1:] - sums[:, 1:-1]))
    yield _term_range(
        start, length, length, 2 if any(start == length // size * size for size in _SIZES) else search
    )
    stop = roundest(1 + nearest(sums[:, 1:-1]))
    yield _term_range(0, stop, length, 2 if stop == 1 else search)
    single = nearest(terms)
    yield _term_range(single, single + 1, length, search)
    starts, stops = _usual_splits(length)
    part = nearest(sums[:, stops] - sums[:, starts])
    yield _term_range(int(starts[part]), int(stops[part]), length, math.log2(len(starts)) + 0.5)
    for period in (size for size in (2, 3, 4, 8, 16, 32, 64) if 2 * size <= length):
        lanes = np.pad(terms, ((0, 0), (0, -length % period))).reshape(len(rows), -1, period).sum(1)
        lane = nearest(lanes)
        if ((lanes[:, lane] - deficit[:, 0]) ** 2).sum() < (deficit**2).sum() / 2:
            words = f"one term in every {period} of {length:,}, from term {lane}"
            yield TermRange(slice(lane, None, period), words, 7)


def narrow_sums(terms: Array, name: str) -> Iterator[Array]:
    """Each row summed in this format: term by term, by blocks that are summed exactly, and in lanes."""
    dtype, rows = DTYPES[name], len(terms)

    def running(values: Array) -> Array:
        return widen(np.add.accumulate(values.astype(np.float32).astype(dtype), 1)[:, -1])

    yield running(terms)
    if terms.shape[1] <= _LONGEST_FUSED:
        # As with a fused multiply-add, only the total is rounded, not the term.
        total = np.zeros(rows, dtype)
        for column in terms.T.astype(np.float32):
            total = (total.astype(np.float32) + column).astype(dtype)
        yield widen(total)
    for width in (4, 8, 16, 32):
        if 4 * width <= terms.shape[1]:
            blocks = np.pad(terms, ((0, 0), (0, -terms.shape[1] % width))).reshape(rows, -1, width)
            yield running(blocks.sum(2))
            if width == 8:
                yield running(running(blocks))


def _usual_splits(length: int) -> tuple[Array, Array]:
    """The pieces of the usual ways to split a sum: into so many parts, or into parts of some size."""
    edges = [np.arange(parts + 1) * length // parts for parts in _PARTS]
    sizes = {*_SIZES, *(-(-length // parts) for parts in _PARTS), *(length // parts for parts in _PARTS)}
    edges += [np.append(np.arange(0, length, size), length) for size in sorted(sizes) if 0 < size < length]
    starts, stops = (np.concatenate([edge[side] for edge in edges]) for side in (np.s_[:-1], np.s_[1:]))
    return starts[starts < stops], stops[starts < stops]


def _term_range(start: int, stop: int, length: int, cost: float) -> TermRange:
    count = stop - start
    if stop == length or start == 0:
        end = "last" if stop == length else "first"
        words = f"the {end} of {length:,} terms" if count == 1 else f"the {end} {count:,} of {length:,} terms"
    else:
        words = (
            f"term {start:,} of {length:,}"
            if count == 1
            else f"terms {start:,} to {stop - 1:,} of {length:,}"
        )
    return TermRange(slice(start, stop), words, cost)
