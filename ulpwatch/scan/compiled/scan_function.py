"""Generates the function that measures a piece of two tensors and paints its part of the heatmap.

It works chunk by chunk, and gives the statistics and verdicts that `numpy_scan` defines.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache
from operator import add
from typing import NamedTuple

from llvmlite import ir

from ulpwatch.scan.compiled.codegen import (
    F64,
    I8,
    I16,
    I64,
    Memory,
    Program,
    Value,
    Variable,
    is_nan,
    larger,
    smaller,
    where,
)
from ulpwatch.scan.compiled.floats import bit_length
from ulpwatch.scan.compiled.rules import JUDGE_PARAMETERS, JUDGES, VectorPair
from ulpwatch.scan.numpy_scan import JUST_FAILING
from ulpwatch.tensors.dtypes import FloatFormat

# Small enough for the first-level cache.
CHUNK = 1024
LANES = 8

# The function writes a table with a row for each chunk. After these columns, each check has its worst value
# and its failures.
SUMS = ("absolute", "signed", "squares", "actual_squares", "expected_squares", "products")
COLUMNS = (*SUMS, "finite", "mismatches", "max_abs", "max_rel")

_BYTE_LANES = 32
# Narrower cells are painted column by column, and merged afterwards.
WIDE_CELL = 32


class CompiledCheck(NamedTuple):
    """A check, as far as it shapes the code. `limit` is None unless it is 0 or 1, which need no division."""

    judge: str
    limit: float | None


class _Path(IntEnum):
    """The code paths for a chunk, fastest first. Each assumes less about the data than the one before.

    A path that finds its assumption broken says so, and a later one measures the chunk again.
    """

    ALL_PASS = 0
    FINITE = 1
    GENERAL = 2


class _Arguments(NamedTuple):
    """Addresses and integers. A tail is a tensor's last, partial chunk, filled up with zeros."""

    size: Value
    actual: Value
    actual_tail: Value
    expected: Value
    expected_tail: Value
    noise: Value
    noise_tail: Value
    parameters: Value
    table: Value
    # The ULP histogram follows the largest distance.
    distances: Value
    # A piece is whole rows or part of one. Its first element lies this far into the patch's first cell.
    columns: Value
    first_row: Value
    first_column: Value
    # A cell's sides, as powers of two.
    row_shift: Value
    column_shift: Value
    patch: Value
    patch_width: Value


class _Outputs(NamedTuple):
    row: Memory
    severity: Memory
    bins: Memory
    max_steps: Variable


class _Reduction:
    """A sum or a maximum. It has half the lanes of its terms, so that all of them fit in registers."""

    def __init__(self, first: Value, combine: Callable[[Value, Value], Value]) -> None:
        self._lanes, self._combine = Variable(first), combine

    def take(self, terms: Value) -> None:
        """A maximum skips NaN."""
        for half in terms.halves():
            self._lanes.set(self._combine(half, self._lanes.value))

    def take_products(self, first: Value, second: Value) -> None:
        for left, right in zip(first.halves(), second.halves(), strict=True):
            self._lanes.set(left.intrinsic("fmuladd", right, self._lanes.value))

    @property
    def result(self) -> Value:
        return self._lanes.value.reduce(self._combine)


@lru_cache(maxsize=128)
def compile_scan(
    forms: tuple[FloatFormat, FloatFormat], checks: tuple[CompiledCheck, ...]
) -> Callable[..., None]:
    program = Program(len(_Arguments._fields))
    given = _Arguments(*program.arguments)
    parameters = Memory(given.parameters, F64)
    bound = []
    for number, check in enumerate(checks):
        limit, *rest = (parameters.load(number * JUDGE_PARAMETERS + each) for each in range(JUDGE_PARAMETERS))
        bound.append((check, [limit if check.limit is None else limit.like(check.limit), *rest]))
    severity, bins = program.scratch(F64, CHUNK), program.scratch(I8, CHUNK)
    max_steps = Variable(program.constant(0, ir.IntType(forms[0].bits), LANES))
    path, distances = Variable(program.constant(_Path.ALL_PASS.value)), Memory(given.distances, I64)
    painter = _Painter(program, given)
    with program.counting(0, given.size, CHUNK) as start:
        row = given.table + (start >> CHUNK.bit_length() - 1) * (8 * (len(COLUMNS) + 2 * len(checks)))
        out = _Outputs(Memory(row, F64), severity, bins, max_steps)
        pair_at = _reader(given, start, forms)
        # A chunk starts on the path that the one before it needed.
        for level in _Path:
            with program.when(path.value.equals(level.value)):
                path.set(_measure_chunk(program, pair_at, bound, level, out))
        most = max_steps.value.reduce(lambda first, second: first.intrinsic("umax", second))
        distances.store(0, most.to(I64).intrinsic("umax", distances.load(0)))
        _count_bins(program, bins, Memory(given.distances + 8, I64))
        painter.paint(severity, smaller(given.size - start, CHUNK))
    return program.compile()


def _reader(
    given: _Arguments, start: Value, forms: tuple[FloatFormat, FloatFormat]
) -> Callable[[Value, bool], VectorPair]:
    def chunk_of(body: Value, tail: Value, bits: int) -> Memory:
        address = where(start + CHUNK > given.size, tail, body + start * (bits // 8))
        return Memory(address, ir.IntType(bits))

    actual = chunk_of(given.actual, given.actual_tail, forms[0].bits)
    expected = chunk_of(given.expected, given.expected_tail, forms[1].bits)
    noise = chunk_of(given.noise, given.noise_tail, 64)

    def pair_at(index: Value, assume_finite: bool) -> VectorPair:
        # The processor's own prefetcher stops at each page's end.
        actual.prefetch(index + CHUNK // 2)
        expected.prefetch(index + CHUNK // 2)
        bits = actual.load(index, LANES), expected.load(index, LANES)
        return VectorPair(bits, forms, lambda: noise.load(index, LANES).view(F64), assume_finite)

    return pair_at


def _measure_chunk(
    program: Program,
    pair_at: Callable[[Value, bool], VectorPair],
    checks: Sequence[tuple[CompiledCheck, Sequence[Value]]],
    path: _Path,
    out: _Outputs,
) -> Value:
    """Emits one path's loop. Returns the path that the chunk needs: if later, the outputs are void."""

    def running(first: float, combine: Callable[[Value, Value], Value]) -> _Reduction:
        return _Reduction(program.constant(first, F64, LANES // 2), combine)

    def counter() -> Variable:
        return Variable(program.constant(0))

    sums = {name: running(0.0, add) for name in SUMS}
    max_abs, max_rel = running(0.0, larger), running(-1.0, larger)
    worsts, failures = [running(0.0, larger) for _ in checks], [counter() for _ in checks]
    left_out, mismatches = counter(), counter()
    # Turns NaN if any value is.
    nan_probe = running(0.0, add)
    max_steps = Variable(out.max_steps.value.like(0))
    with program.counting(0, CHUNK, LANES) as index:
        pair = pair_at(index, path < _Path.GENERAL)
        actual, expected, difference = (
            where(pair.finite, value, 0.0) for value in (pair.actual, pair.expected, pair.difference)
        )
        error, steps = abs(difference), where(pair.finite, pair.steps, 0)
        sums["absolute"].take(error)
        sums["signed"].take(difference)
        sums["squares"].take_products(difference, difference)
        sums["actual_squares"].take_products(actual, actual)
        sums["expected_squares"].take_products(expected, expected)
        sums["products"].take_products(actual, expected)
        max_abs.take(error)
        max_rel.take(where(expected.differs(0.0), error / abs(expected), -1.0))
        max_steps.set(steps.intrinsic("umax", max_steps.value))
        out.bins.store(index, bit_length(steps).to(I8))
        _count(left_out, ~pair.finite)
        _count(mismatches, ~(pair.finite | pair.same))
        severity = None if checks else where(pair.finite | pair.same, error, math.inf)
        for (check, (limit, *parameters)), worst, failed in zip(checks, worsts, failures, strict=True):
            values, accepted = JUDGES[check.judge](pair, check.limit != 0, limit, *parameters)
            if path == _Path.ALL_PASS:
                nan_probe.take(values)
                accepted |= True
            else:
                values = _clamp_to_verdict(values, accepted, limit)
            worst.take(values)
            _count(failed, ~accepted)
            share = _severity(values, accepted, limit, check.limit != 0)
            severity = share if severity is None else larger(share, severity)
        assert severity is not None
        out.severity.store(index, severity)
    counts = [program.constant(CHUNK) - left_out.value, mismatches.value]
    row = [*(each.result for each in sums.values()), *counts, max_abs.result, max_rel.result]
    for worst, failed in zip(worsts, failures, strict=True):
        row += [worst.result, failed.value]
    for column, figure in enumerate(row):
        out.row.store(column, figure.to(F64))
    out.max_steps.set(max_steps.value)
    # A NaN or an infinity in either tensor reaches the sum of the errors.
    finite = (row[0] < math.inf) & left_out.value.equals(0)
    # Every judge accepts a value that is 0 or below its limit. The limit itself takes a closer look.
    may_fail = is_nan(nan_probe.result)
    for (_, (limit, *_)), worst in zip(checks, worsts, strict=True):
        may_fail |= (worst.result >= limit) & (worst.result > 0.0)
    return where(finite, may_fail.to(I64), _Path.GENERAL.value)


def _count(counter: Variable, flags: Value) -> None:
    counter.set(counter.value + flags.count())


def _clamp_to_verdict(values: Value, accepted: Value, limit: Value) -> Value:
    """Moves each value to the side of the limit that its verdict is on, as `apply_rule` does."""
    passing = where(values < math.inf, smaller(values, limit), 0.0)
    return where(accepted, passing, where(is_nan(values), math.inf, larger(values, limit)))


def _severity(values: Value, accepted: Value, limit: Value, scaled: bool) -> Value:
    if scaled:
        return where(accepted, values / limit, larger(values / limit, JUST_FAILING))
    return where(accepted, 0.0, values + JUST_FAILING)


def _count_bins(program: Program, bins: Memory, histogram: Memory) -> None:
    """One pass over the bytes for each bin in use is far quicker than an increment for each element."""
    remaining, number = Variable(program.constant(CHUNK)), Variable(program.constant(0))
    with program.repeating(lambda: remaining.value > 0):
        wanted = number.value.to(I8).spread(_BYTE_LANES)
        found = wanted.like(0)
        for first in range(0, CHUNK, _BYTE_LANES):
            found += bins.load(first, _BYTE_LANES).equals(wanted).to(I8)
        count = found.to(I16).reduce(Value.__add__).to(I64)
        histogram.store(number.value, histogram.load(number.value) + count)
        remaining.set(remaining.value - count)
        number.set(number.value + 1)


class _Painter:
    def __init__(self, program: Program, given: _Arguments) -> None:
        self._program, self._given = program, given
        self._patch = Memory(given.patch, F64)
        self._row, self._column = Variable(given.first_row), Variable(program.constant(0))

    def paint(self, severity: Memory, count: Value) -> None:
        """Takes the next elements of the piece, one stretch of a row at a time."""
        program, given = self._program, self._given
        done = Variable(program.constant(0))
        with program.repeating(lambda: done.value < count):
            first, column = done.value, self._column.value
            end = smaller(first + (given.columns - column), count)
            cells = (self._row.value >> given.row_shift) * given.patch_width
            with program.when(given.column_shift.equals(0)):
                self._paint_narrow(severity, first, end, cells + column - first)
            with program.when(given.column_shift > 0):
                self._paint_wide(severity, first, end, cells, given.first_column + column - first)
            wraps = (column + (end - first)).equals(given.columns)
            self._row.set(self._row.value + wraps.to(I64))
            self._column.set(where(wraps, 0, column + (end - first)))
            done.set(end)

    def _paint_narrow(self, severity: Memory, first: Value, end: Value, cell: Value) -> None:
        """Cells one element wide. Element 0 would fall in `cell`."""
        whole = end - ((end - first) & LANES - 1)
        for start, stop, lanes in ((first, whole, LANES), (whole, end, 0)):
            with self._program.counting(start, stop, lanes or 1) as index:
                raised = larger(severity.load(index, lanes), self._patch.load(cell + index, lanes))
                self._patch.store(cell + index, raised)

    def _paint_wide(self, severity: Memory, first: Value, end: Value, cells: Value, column: Value) -> None:
        """Wide cells. Element 0 would fall in `column`."""
        program, shift = self._program, self._given.column_shift
        at = Variable(first)
        # The usual case: whole groups, none of which straddles two cells.
        with program.when(((column + first) & WIDE_CELL - 1).equals(0)):
            at.set(end - ((end - first) & WIDE_CELL - 1))
            with program.counting(first, at.value, WIDE_CELL) as index:
                cell = cells + ((column + index) >> shift)
                peak = severity.load(index, WIDE_CELL).reduce(larger)
                self._patch.store(cell, larger(peak, self._patch.load(cell)))
        with program.repeating(lambda: at.value < end):
            start = at.value
            cell = (column + start) >> shift
            stop = smaller(((cell + 1) << shift) - column, end)
            whole = stop - ((stop - start) & 2 * LANES - 1)
            lanes = Variable(program.constant(0.0, F64, 2 * LANES))
            with program.counting(start, whole, 2 * LANES) as index:
                lanes.set(larger(severity.load(index, 2 * LANES), lanes.value))
            most = Variable(larger(lanes.value.reduce(larger), self._patch.load(cells + cell)))
            with program.counting(whole, stop) as index:
                most.set(larger(severity.load(index), most.value))
            self._patch.store(cells + cell, most.value)
            at.set(stop)
