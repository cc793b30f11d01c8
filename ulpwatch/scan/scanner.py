"""One pass over both tensors, in cache-sized blocks, on threads, with no full-size temporary."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from ulpwatch.jit import has_compiler
from ulpwatch.report.heatmap import Heatmap, HeatmapPainter
from ulpwatch.report.stats import Stats
from ulpwatch.rules.base import ElementRule, ElementTally, Evidence, Rule
from ulpwatch.scan.compiled import COMPILED_FORMATS
from ulpwatch.scan.numpy_scan import BLOCK_ELEMENTS, BlockMeasurement, Measurer
from ulpwatch.tensors.arrays import is_working_on_device, piece_size
from ulpwatch.tensors.blocks import make_block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, dtype_of
from ulpwatch.tensors.layout import row_major_pieces
from ulpwatch.tensors.parallel import THREADS, keep_freed_memory

T = TypeVar("T")
Piece = tuple[int, tuple[int | slice, ...]]

# Compiled code has no temporaries, so its pieces can be large.
COMPILED_PIECE_ELEMENTS = 2**21
_FEWEST_PIECES = 8
# Below this, NumPy has finished long before the machine code is made.
COMPILED_FROM_ELEMENTS = 2**19
_BLOCKS_IN_FLIGHT = 256
# What all threads together may spend on copies and temporaries, and what NumPy needs for an element.
_SCRATCH_BYTES = 48 * 2**20
_NUMPY_BYTES = 128

# A callback that receives the number of elements scanned so far, and the total.
progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)


@dataclass(frozen=True)
class Scan:
    stats: Stats
    evidence: list[Evidence]  # for each rule
    worst: list[tuple[float, int]]
    heatmap: Heatmap


def scan(compared: ComparedTensors, rules: Sequence[Rule], painter: HeatmapPainter) -> Scan:
    """Blocks are merged in order, so no figure depends on the number of threads."""
    actual, expected = compared.actual, compared.expected
    element_rules = [rule for rule in rules if isinstance(rule, ElementRule)]
    # A test of the whole tensor can fail with every element accepted; the largest errors are then listed.
    floor = 0.0 if any(rule.judges_whole for rule in rules) else 1.0
    measurer = _choose_measurer(compared, element_rules)(compared, element_rules, painter, floor)
    uses_numpy = type(measurer) is Measurer or any(type(r).summarise is not Rule.summarise for r in rules)
    aux_tensors = (
        compared.aux_tensors if uses_numpy else {name: compared.aux_tensors[name] for name in measurer.needs}
    )

    def visit(piece: Piece) -> tuple[BlockMeasurement, list[Any]]:
        start, index = piece

        def cut(role: str, tensor: Array) -> Array:
            return measurer.flatten(role, tensor[(*index, ...)])

        with np.errstate(all="ignore"):
            pieces = {name: cut(f"aux.{name}", aux) for name, aux in aux_tensors.items()}
            block = make_block(cut("actual", actual), cut("expected", expected), pieces)
            return measurer.measure(start, block), [rule.summarise(block) for rule in rules]

    stats, tallies = Stats(), [ElementTally()] * len(element_rules)
    worst_blocks = [range(0)] * len(element_rules)
    summaries: list[list[Any]] = [[] for _ in rules]
    size, scratch = _piece_size([actual, expected, *aux_tensors.values()], uses_numpy)
    pieces, report = row_major_pieces(actual.shape, size), progress.get()
    is_serial = actual.size <= size or is_working_on_device()
    visits = map(visit, pieces) if is_serial else _on_threads(visit, pieces, scratch)
    for measured, block_summaries in visits:
        for number, (total, tally) in enumerate(zip(tallies, measured.tallies, strict=True)):
            if tally.worst > total.worst or not stats.count:
                worst_blocks[number] = measured.places[number]
        stats = stats.merged(measured.stats)
        tallies = [total.merged(tally) for total, tally in zip(tallies, measured.tallies, strict=True)]
        for collected, summary in zip(summaries, block_summaries, strict=True):
            collected += [] if summary is None else [summary]
        if report:
            report(stats.count, actual.size)

    remaining = zip(tallies, worst_blocks, strict=True)
    evidence = []
    for rule, collected in zip(rules, summaries, strict=True):
        tally, numbers = next(remaining) if isinstance(rule, ElementRule) else (ElementTally(), range(0))
        evidence.append(Evidence(stats, tally, collected, compared, numbers))
    return Scan(
        stats, evidence, measurer.worst(), painter.finish("allowance" if element_rules else "absolute")
    )


def _choose_measurer(compared: ComparedTensors, rules: Sequence[ElementRule]) -> type[Measurer]:
    actual = compared.actual
    if (
        actual.size < COMPILED_FROM_ELEMENTS
        or is_working_on_device()
        or dtype_of(actual) not in COMPILED_FORMATS
        or compared.index is not None
    ):
        return Measurer
    # Machine code reads an integer as float64, and would round one beyond 2**53 twice on the way to float32.
    rounds_twice = compared.expected.dtype.kind in "iu" and compared.expected.itemsize == 8
    if rounds_twice or not all(rule.compiled_form() for rule in rules) or not has_compiler():
        return Measurer
    from ulpwatch.scan.compiled.measurer import CompiledMeasurer

    return CompiledMeasurer


def _piece_size(tensors: Sequence[Array], uses_numpy: bool) -> tuple[int, int]:
    """The elements in a piece, and the bytes of its copies and temporaries."""
    if is_working_on_device():
        return piece_size(BLOCK_ELEMENTS), 0
    if uses_numpy:
        # Threads wait for the interpreter's lock after each NumPy call, so a long scan makes fewer.
        size = BLOCK_ELEMENTS * (2 if tensors[0].size >= 2 * COMPILED_PIECE_ELEMENTS else 1)
        return size, size * _NUMPY_BYTES
    if copied := _copied_bytes(tensors):
        return COMPILED_PIECE_ELEMENTS, COMPILED_PIECE_ELEMENTS * copied
    # Each piece evicts the interpreter from the caches, so the fewer the better, if all threads have one.
    share = -(-tensors[0].size // _FEWEST_PIECES)
    return min(max(share, COMPILED_PIECE_ELEMENTS), 4 * COMPILED_PIECE_ELEMENTS), 0


def _copied_bytes(tensors: Sequence[Array]) -> int:
    """For each element of a piece that machine code reads."""
    return sum(
        (0 if each.flags.c_contiguous and each.flags.aligned and each.dtype.isnative else each.itemsize)
        + (0 if dtype_of(each) in COMPILED_FORMATS else 8)
        for each in tensors
    )


def _on_threads(visit: Callable[[Piece], T], pieces: Iterator[Piece], scratch_bytes: int) -> Iterator[T]:
    keep_freed_memory()
    with ThreadPoolExecutor(max(1, min(THREADS, _SCRATCH_BYTES // max(scratch_bytes, 1)))) as threads:
        while window := list(islice(pieces, _BLOCKS_IN_FLIGHT)):
            yield from threads.map(visit, window)
