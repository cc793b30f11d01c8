"""One pass over both tensors, in cache-sized blocks, on threads, with no full-size temporary."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from ulpwatch.comparison import plain
from ulpwatch.comparison.block import Block, make_block
from ulpwatch.comparison.compared import Compared
from ulpwatch.comparison.heatmap import Heatmap, HeatmapPainter
from ulpwatch.comparison.stats import Stats
from ulpwatch.comparison.worst import WorstElements
from ulpwatch.rules.base import ElementRule, ElementTally, Evidence, Rule
from ulpwatch.tensors.dtypes import FORMATS, Array, dtype_of
from ulpwatch.tensors.layout import flat_piece, row_major_pieces

T = TypeVar("T")
Piece = tuple[int, tuple[int | slice, ...]]
Measure = Callable[[Block, Sequence[ElementRule]], plain.Measured]

BLOCK_ELEMENTS = 2**16
# Below this, NumPy has finished long before Numba would have loaded.
COMPILED_FROM_ELEMENTS = 2**21
THREADS = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_BLOCKS_IN_FLIGHT = 256


@dataclass(frozen=True)
class Scan:
    stats: Stats
    evidence: list[Evidence]  # for each rule
    worst: list[tuple[float, int]]
    heatmap: Heatmap


def scan(compared: Compared, rules: Sequence[Rule], painter: HeatmapPainter) -> Scan:
    """Blocks are merged in order, so no figure depends on the number of threads."""
    actual, expected, aids = compared.actual, compared.expected, compared.aids
    element_rules = [rule for rule in rules if isinstance(rule, ElementRule)]
    measure = _choose_measure(actual)
    # A test of the whole tensor can fail with every element accepted; the largest errors are then listed.
    worst = WorstElements(floor=0.0 if any(rule.judges_whole for rule in rules) else 1.0)

    def visit(piece: Piece) -> tuple[Stats, list[ElementTally], list[Any]]:
        start, index = piece
        with np.errstate(all="ignore"):
            pieces = {name: flat_piece(aid, index) for name, aid in aids.items()}
            block = make_block(flat_piece(actual, index), flat_piece(expected, index), pieces)
            measured = measure(block, element_rules)
            painter.paint(start, measured.severity)
            worst.offer(start, measured.severity)
            return measured.stats, measured.tallies, [rule.summarise(block) for rule in rules]

    stats, tallies = Stats(), [ElementTally()] * len(element_rules)
    worst_blocks = [range(0)] * len(element_rules)
    summaries: list[list[Any]] = [[] for _ in rules]
    pieces = row_major_pieces(actual.shape, BLOCK_ELEMENTS)
    visits = map(visit, pieces) if actual.size <= BLOCK_ELEMENTS else _on_threads(visit, pieces)
    for block_stats, block_tallies, block_summaries in visits:
        for number, (total, tally) in enumerate(zip(tallies, block_tallies, strict=True)):
            if tally.worst > total.worst or not stats.count:
                worst_blocks[number] = range(stats.count, stats.count + block_stats.count)
        stats = stats.merged(block_stats)
        tallies = [total.merged(tally) for total, tally in zip(tallies, block_tallies, strict=True)]
        for collected, summary in zip(summaries, block_summaries, strict=True):
            collected += [] if summary is None else [summary]

    remaining = zip(tallies, worst_blocks, strict=True)
    evidence = []
    for rule, collected in zip(rules, summaries, strict=True):
        tally, numbers = next(remaining) if isinstance(rule, ElementRule) else (ElementTally(), range(0))
        evidence.append(Evidence(stats, tally, collected, compared, numbers))
    return Scan(stats, evidence, worst.ranked(), painter.finish("allowance" if element_rules else "absolute"))


def _choose_measure(actual: Array) -> Measure:
    if actual.size < COMPILED_FROM_ELEMENTS or dtype_of(actual) not in FORMATS:
        return plain.measure
    from ulpwatch.comparison import compiled

    return compiled.measure


def _on_threads(visit: Callable[[Piece], T], pieces: Iterator[Piece]) -> Iterator[T]:
    with ThreadPoolExecutor(THREADS) as threads:
        while window := list(islice(pieces, _BLOCKS_IN_FLIGHT)):
            yield from threads.map(visit, window)
