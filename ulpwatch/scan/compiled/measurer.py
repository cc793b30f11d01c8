"""Measures pieces of real floats with the generated code, which takes a fifth of a second to compile."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache, reduce

import numpy as np
from llvmlite import ir

from ulpwatch.report.heatmap import HeatmapPainter
from ulpwatch.report.stats import HISTOGRAM_BINS, Stats, WorstElements
from ulpwatch.rules.base import ElementRule, ElementTally
from ulpwatch.scan.compiled import COMPILED_FORMATS
from ulpwatch.scan.compiled.codegen import Memory, Program
from ulpwatch.scan.compiled.rules import JUDGE_PARAMETERS
from ulpwatch.scan.compiled.scan_function import CHUNK, COLUMNS, SUMS, WIDE_CELL, CompiledCheck, compile_scan
from ulpwatch.scan.numpy_scan import (
    BLOCK_ELEMENTS,
    BlockMeasurement,
    Measurer,
    apply_rules,
    block_stats,
    severities,
)
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, dtype_of, widen
from ulpwatch.tensors.layout import flat_piece

_FLOAT64 = np.dtype(np.float64)
_MAX_ABS, _MISMATCHES = COLUMNS.index("max_abs"), COLUMNS.index("mismatches")

_TILE_SIDE = 8
# The columns that are copied together, so that each cache line is used whole before it is lost.
_STRIP_COLUMNS = 64


class CompiledMeasurer(Measurer):
    """A `Measurer` for real floats. Every rule must have a compiled form."""

    def __init__(
        self, compared: ComparedTensors, rules: Sequence[ElementRule], painter: HeatmapPainter, floor: float
    ) -> None:
        super().__init__(compared, rules, painter, floor)
        # The worst elements lie in the chunks with the worst peaks.
        self._worst_chunks = WorstElements(floor)
        self._parameters = np.zeros((len(rules), JUDGE_PARAMETERS))
        tests = []
        for row, rule in zip(self._parameters, rules, strict=True):
            judge, *parameters = rule.compiled_form() or ("",)
            row[: 1 + len(parameters)] = rule.limit, *parameters
            tests.append(CompiledCheck(judge, float(rule.limit) if rule.limit in (0, 1) else None))
        self.needs = ("noise",) if any(test.judge == "auto" for test in tests) else ()
        reference = dtype_of(compared.expected)
        self._widens = reference not in COMPILED_FORMATS
        forms = (
            COMPILED_FORMATS[dtype_of(compared.actual)],
            COMPILED_FORMATS[_FLOAT64 if self._widens else reference],
        )
        self._function = compile_scan(forms, tuple(tests))
        self._buffers = threading.local()

    def flatten(self, role: str, piece: Array) -> Array:
        if not is_column_major(piece):
            return flat_piece(piece, ())
        # Reused, as fresh memory costs more than the copy.
        buffer = vars(self._buffers).get(role)
        if buffer is None or buffer.size < piece.size:
            buffer = vars(self._buffers)[role] = np.empty(piece.size, piece.dtype)
        copy_row_major(piece, buffer[: piece.size].reshape(piece.shape))
        return buffer[: piece.size]

    def measure(self, start: int, block: Block) -> BlockMeasurement:
        table, distances = self._run(start, block)
        worsts, failures = table[len(COLUMNS) :: 2], table[len(COLUMNS) + 1 :: 2]
        tallies, places, peaks = [], [], []
        for rule, worst, failed in zip(self.rules, worsts, failures, strict=True):
            chunk = int(worst.argmax())
            tallies.append(ElementTally(int(failed.sum()), float(worst[chunk])))
            places.append(range(start + chunk * CHUNK, start + min((chunk + 1) * CHUNK, block.actual.size)))
            peaks.append(severities(worst, failed == 0, rule.limit))
        peak = reduce(np.maximum, peaks) if peaks else np.where(table[_MISMATCHES], np.inf, table[_MAX_ABS])
        self._worst_chunks.offer(start, peak, step=CHUNK)
        return BlockMeasurement(_stats(block, table, distances), tallies, places)

    def worst(self) -> list[tuple[float, int]]:
        starts = [start for _, start in self._worst_chunks.ranked()]
        if starts:
            numbers = np.unique(np.add.outer(starts, np.arange(CHUNK)))
            numbers = numbers[numbers < self.compared.actual.size]
            with np.errstate(all="ignore"):
                severity = apply_rules(self.rules, self.compared.at(numbers))[0]
            self.worst_elements.offer(0, severity)
        return [(severity, int(numbers[offset])) for severity, offset in super().worst()]

    def _run(self, start: int, block: Block) -> tuple[Array, Array]:
        """Gives a column of figures for each chunk, and the largest ULP distance with the histogram."""
        size, (height, width) = block.actual.size, self.painter.cell_shape
        row, column = divmod(start, self.painter.columns)
        columns, width = min(size, self.painter.columns), width if width >= WIDE_CELL else 1
        first = row % height, column % width
        patch = np.zeros((-(-(first[0] + size // columns) // height), -(-(first[1] + columns) // width)))
        chunks = -(-size // CHUNK)
        # Padded, or every column could fall in the same set of the cache.
        table = np.empty((len(COLUMNS) + 2 * len(self.rules), chunks + 8))
        distances = np.zeros(1 + HISTOGRAM_BINS, np.uint64)
        expected = block.wide_expected if self._widens else block.expected
        noise = widen(block.aux_tensors["noise"]) if self.needs else block.actual
        arrays = [part for whole in (block.actual, expected, noise) for part in (whole, _padded_tail(whole))]
        self._function(
            size,
            *map(_address, (*arrays, self._parameters, table)),
            *(table.shape[1], _address(distances)),
            *(columns, *first, height.bit_length() - 1, width.bit_length() - 1),
            *(_address(patch), patch.shape[1]),
        )
        self.painter.paint_patch(patch, (row, column), (height, width))
        return table[:, :chunks], distances


def _address(array: Array) -> int:
    return array.ctypes.data


def _padded_tail(values: Array) -> Array:
    """Every judge accepts a pair of zeros, and it changes no sum or maximum."""
    if not (extra := values.size % CHUNK):
        return values
    tail = np.zeros(CHUNK, values.dtype)
    tail[:extra] = values[-extra:]
    return tail


def _stats(block: Block, table: Array, distances: Array) -> Stats:
    size, padding = block.actual.size, -block.actual.size % CHUNK
    *sums, counted, mismatches = table[: len(SUMS) + 2].sum(axis=1).tolist()
    absolute, signed, squares, actual_squares, expected_squares, products = sums
    max_abs, max_rel = table[_MAX_ABS : _MAX_ABS + 2].max(axis=1).tolist()
    if not (finite := int(counted) - padding):
        return Stats(size, int(mismatches))
    totals = (actual_squares, expected_squares, max_abs == 0 or squares)
    # Only float64 squares can leave float64's range. NumPy then redoes the piece with scaling.
    if 8 in (block.actual.itemsize, block.expected.itemsize) and not all(1e-200 < x < 1e200 for x in totals):
        parts = (slice(first, first + BLOCK_ELEMENTS) for first in range(0, size, BLOCK_ELEMENTS))
        return reduce(Stats.merged, (block_stats(block.subset(part)) for part in parts))
    histogram = distances[1:].astype(np.int64)
    histogram[0] -= size + padding - finite
    norms = math.sqrt(actual_squares) * math.sqrt(expected_squares)
    return Stats(
        count=size,
        nonfinite_mismatches=int(mismatches),
        finite=finite,
        max_abs=max_abs,
        max_rel=max_rel if expected_squares else -1.0,
        max_ulp=int(distances[0]),
        mean_abs=absolute / finite,
        mean_signed=signed / finite,
        rms_error=math.sqrt(squares / finite),
        rms_actual=math.sqrt(actual_squares / finite),
        rms_expected=math.sqrt(expected_squares / finite),
        cosine=products / norms if norms else 0.0,
        histogram=histogram,
    )


def is_column_major(matrix: Array) -> bool:
    wide = matrix.ndim == 2 and matrix.shape[0] >= _TILE_SIDE and matrix.shape[1] >= _STRIP_COLUMNS
    return wide and matrix.strides[0] == matrix.itemsize and matrix.dtype.isnative


def copy_row_major(matrix: Array, copy: Array) -> None:
    """Copies a column-major matrix tile by tile. NumPy would read a cache line for each element."""
    rows, columns = (
        matrix.shape[0] // _TILE_SIDE * _TILE_SIDE,
        matrix.shape[1] // _STRIP_COLUMNS * _STRIP_COLUMNS,
    )
    source, target = (matrix.ctypes.data, matrix.strides[1]), (copy.ctypes.data, copy.strides[0])
    _transposer(matrix.itemsize)(rows, columns, *source, *target)
    np.copyto(copy[rows:], matrix[rows:])
    np.copyto(copy[:rows, columns:], matrix[:rows, columns:])


@cache
def _transposer(itemsize: int) -> Callable[..., None]:
    program, element = Program(6), ir.IntType(8 * itemsize)
    rows, columns, source, column_bytes, target, row_bytes = program.arguments
    low, high = ([lane for at in half for lane in (at, at + _TILE_SIDE)] for half in (range(4), range(4, 8)))
    with (
        program.counting(0, columns, _STRIP_COLUMNS) as strip,
        program.counting(0, rows, _TILE_SIDE) as row,
        program.counting(strip, strip + _STRIP_COLUMNS, _TILE_SIDE) as column,
    ):
        sources = [Memory(source + (column + at) * column_bytes, element) for at in range(_TILE_SIDE)]
        for each in sources:
            each.prefetch(row + 4 * _TILE_SIDE)
        lines = [each.load(row, _TILE_SIDE) for each in sources]
        # Three perfect shuffles transpose an 8 x 8 square.
        for _ in range(3):
            lines = [lines[at].shuffle(order, lines[at + 4]) for at in range(4) for order in (low, high)]
        for at, line in enumerate(lines):
            Memory(target + (row + at) * row_bytes, element).store(column, line)
    return program.compile()
