"""Generates the function that measures a piece of two tensors and paints its part of the heatmap.

It works chunk by chunk, and gives the statistics and verdicts that `numpy_scan` defines.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple

from llvmlite import ir

from ulpwatch.scan.compiled.codegen import (
    F64,
    I8,
    I16,
    I32,
    I64,
    NO_POISON,
    Memory,
    Operand,
    Program,
    Value,
    Variable,
    is_nan,
    larger,
    smaller,
    where,
)
from ulpwatch.scan.compiled.floats import LENGTH_BIAS, NEAR_STEPS, decode, length_code, near_distance
from ulpwatch.scan.compiled.rules import JUDGE_PARAMETERS, JUDGES, VectorPair
from ulpwatch.scan.numpy_scan import JUST_FAILING
from ulpwatch.tensors.dtypes import FloatFormat

# Small enough for the first-level cache.
CHUNK = 1024
LANES = 8

# The function writes a table with a row for each chunk, stored by columns. After these columns, each check
# has its worst value and its failures.
SUMS = ("absolute", "signed", "squares", "actual_squares", "expected_squares", "products")
COLUMNS = (*SUMS, "finite", "mismatches", "max_abs", "max_rel")

_BYTE_LANES = 32
# With more pairs that differ, it is quicker to measure the whole chunk than to gather them.
_MOST_DIFFERING = 128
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

    # Also assumes, unless a tensor is float64, that no distance reaches `NEAR_STEPS`.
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
    table_stride: Value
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
    stride: Value
    severity: Memory
    # Each distance's bin, as a `length_code`.
    codes: Memory
    max_steps: Variable
    # No more than the largest relative error in the piece so far.
    max_rel: Variable


class _Reduction:
    """A sum or a maximum. It has half the lanes of its terms, so that all of them fit in registers."""

    def __init__(self, program: Program, combine: Callable[[Value, Value], Value]) -> None:
        self._lanes, self._combine = Variable(program.constant(0.0, F64, LANES // 2)), combine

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


class _Chunk(NamedTuple):
    """The pairs that are measured together. `size` is a multiple of `_BYTE_LANES`."""

    forms: tuple[FloatFormat, FloatFormat]
    actual: Memory
    expected: Memory
    noise: Memory
    size: Value

    def pairs(self, index: Value, lanes: int, assume_finite: bool) -> VectorPair:
        bits = self.actual.load(index, lanes), self.expected.load(index, lanes)
        return VectorPair(bits, self.forms, lambda: self.noise.load(index, lanes).view(F64), assume_finite)

    def prefetch(self, index: Value) -> None:
        """The processor's own prefetcher stops at each page's end."""
        self.actual.prefetch(index + CHUNK)
        self.expected.prefetch(index + CHUNK)


class _DifferingPairs:
    """Gathers the pairs of a chunk whose bits differ, where they are few, as they often are in 16 bits.

    Every judge accepts an equal, finite pair, and it counts only towards the sums of squares.
    """

    def __init__(self, program: Program, form: FloatFormat) -> None:
        self._program, self._form = program, form
        room = _MOST_DIFFERING + _BYTE_LANES
        self._actual, self._expected = (program.scratch(ir.IntType(form.bits), room) for _ in range(2))
        self._flags, self._squares = program.scratch(I32, CHUNK // 32), Variable(program.constant(0.0, F64))
        # How many there are, and their places in the chunk.
        self.count, self.offsets = Variable(program.constant(0)), program.scratch(I64, room)

    def of(self, chunk: _Chunk, worth_trying: Value) -> _Chunk:
        """The differing pairs, filled up with zeros. Or else the whole chunk."""
        self.count.set(chunk.size)
        with self._program.when(worth_trying):
            self._flag(chunk)
        few = (self.count.value <= _MOST_DIFFERING) & (self._squares.value < math.inf)
        with self._program.when(few):
            self._gather(chunk)
        return chunk._replace(
            actual=self._actual.where(few, chunk.actual),
            expected=self._expected.where(few, chunk.expected),
            size=where(few, (self.count.value + (_BYTE_LANES - 1)) & -_BYTE_LANES, CHUNK),
        )

    def add_equal_pairs(self, out: _Outputs) -> None:
        for column in map(SUMS.index, ("actual_squares", "expected_squares", "products")):
            out.row.store(out.stride * column, out.row.load(out.stride * column) + self._squares.value)

    def _flag(self, chunk: _Chunk) -> None:
        """Sets a bit for each pair that differs, and sums the squares of the others."""
        program = self._program
        sums = [_Reduction(program, add) for _ in range(32 // LANES)]
        self.count.set(program.constant(0))
        with program.counting(0, CHUNK, 32) as index:
            chunk.prefetch(index)
            if self._form.bits == 32:
                chunk.prefetch(index + 16)
            expected = chunk.expected.load(index, 32)
            differs = chunk.actual.load(index, 32).differs(expected)
            self._flags.store(index >> 5, differs.as_bits())
            _count(self.count, differs)
            kept = where(differs, 0, expected)
            for first, total in zip(range(0, 32, LANES), sums, strict=True):
                values = decode(kept.shuffle(range(first, first + LANES)), self._form)
                total.take_products(values, values)
        self._squares.set(reduce(add, (total.result for total in sums)))

    def _gather(self, chunk: _Chunk) -> None:
        program, found = self._program, Variable(self._program.constant(0))
        with program.counting(0, CHUNK, 64) as first:
            flags = Variable(self._flags.load(first >> 5, 2).as_bits())
            with program.repeating(lambda: flags.value.differs(0)):
                offset = first + flags.value.intrinsic("cttz", flags=[NO_POISON])
                self.offsets.store(found.value, offset)
                self._actual.store(found.value, chunk.actual.load(offset))
                self._expected.store(found.value, chunk.expected.load(offset))
                flags.set(flags.value & (flags.value - 1))
                found.set(found.value + 1)
        for values in (self._actual, self._expected):
            values.store(found.value, program.constant(0, ir.IntType(self._form.bits), _BYTE_LANES))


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
    severity, max_rel = program.scratch(F64, CHUNK), Variable(program.constant(0.0, F64))
    codes, max_steps = program.scratch(I8, CHUNK), Variable(program.constant(0))
    path, distances = Variable(program.constant(_Path.ALL_PASS.value)), Memory(given.distances, I64)
    painter = _Painter(program, given)
    # How many pairs of the previous chunk were equal.
    equal = Variable(program.constant(CHUNK))
    # float64 pairs are seldom equal, and `auto` reads a third tensor.
    may_gather = forms[0] == forms[1] and forms[0].bits < 64 and all(x.judge != "auto" for x in checks)
    differing = _DifferingPairs(program, forms[0]) if may_gather else None
    with program.counting(0, given.size, CHUNK) as start:
        row = given.table + (start >> CHUNK.bit_length() - 1) * 8
        out = _Outputs(Memory(row, F64), given.table_stride, severity, codes, max_steps, max_rel)
        chunk = _chunk_at(given, start, forms)
        if differing:
            chunk = differing.of(chunk, worth_trying=equal.value >= CHUNK - _MOST_DIFFERING)
        # A chunk starts on the path that the one before it needed.
        for level in _Path:
            with program.when(path.value.equals(level.value)):
                path.set(_measure_chunk(program, chunk, bound, level, out))
        distances.store(0, _unsigned_max(max_steps.value, distances.load(0)))
        equal.set(_count_bins(program, chunk.size, codes, Memory(given.distances + 8, I64)))
        with program.when(chunk.size.equals(CHUNK)):
            painter.paint(severity, start, smaller(given.size - start, CHUNK))
        if differing:
            with program.when(chunk.size < CHUNK):
                differing.add_equal_pairs(out)
                with program.counting(0, differing.count.value) as index:
                    painter.paint_one(severity.load(index), start + differing.offsets.load(index))
    return program.compile()


def _chunk_at(given: _Arguments, start: Value, forms: tuple[FloatFormat, FloatFormat]) -> _Chunk:
    def chunk_of(body: Value, tail: Value, bits: int) -> Memory:
        address = where(start + CHUNK > given.size, tail, body + start * (bits // 8))
        return Memory(address, ir.IntType(bits))

    return _Chunk(
        forms,
        chunk_of(given.actual, given.actual_tail, forms[0].bits),
        chunk_of(given.expected, given.expected_tail, forms[1].bits),
        chunk_of(given.noise, given.noise_tail, 64),
        start.like(CHUNK),
    )


def _measure_chunk(
    program: Program,
    chunk: _Chunk,
    checks: Sequence[tuple[CompiledCheck, Sequence[Value]]],
    path: _Path,
    out: _Outputs,
) -> Value:
    """Emits one path's loop. Returns the path that the chunk needs: if later, the outputs are void."""

    def counter() -> Variable:
        return Variable(program.constant(0))

    sums = {name: _Reduction(program, add) for name in SUMS}
    max_abs, max_rel, beyond_record = (_Reduction(program, larger) for _ in range(3))
    worsts, failures = [_Reduction(program, larger) for _ in checks], [counter() for _ in checks]
    left_out, mismatches = counter(), counter()
    # Turns NaN if any value is.
    nan_probe = _Reduction(program, add)
    most = Variable(program.constant(0, ir.IntType(chunk.forms[0].bits), LANES))
    # Without float64 the first path leaves out two slow steps, which `_finish_lean_loop` makes up for.
    has_lean_loop = all(form.bits < 64 for form in chunk.forms)
    is_lean, minus_record = has_lean_loop and path == _Path.ALL_PASS, out.max_rel.value * -1.0
    with program.counting(0, chunk.size, LANES) as index:
        chunk.prefetch(index)
        pair = chunk.pairs(index, LANES, path < _Path.GENERAL)
        actual, expected, difference = (
            where(pair.finite, value, 0.0) for value in (pair.actual, pair.expected, pair.difference)
        )
        error = abs(difference)
        sums["absolute"].take(error)
        sums["signed"].take(difference)
        sums["squares"].take_products(difference, difference)
        sums["actual_squares"].take_products(actual, actual)
        sums["expected_squares"].take_products(expected, expected)
        sums["products"].take_products(actual, expected)
        max_abs.take(error)
        if is_lean:
            beyond_record.take(abs(expected).intrinsic("fmuladd", minus_record, error))
        else:
            max_rel.take(_relative(error, expected))
            _store_steps(where(pair.finite, pair.steps, 0), index, most, out)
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
    totals = [each.result for each in sums.values()]
    # A NaN or an infinity in either tensor reaches the sum of the errors.
    finite = (totals[0] < math.inf) & left_out.value.equals(0)
    if is_lean:
        most = _finish_lean_loop(program, chunk, finite & (beyond_record.result > 0.0), max_rel, out)
    out.max_steps.set(most.value.reduce(_unsigned_max).to(I64))
    row = [
        *totals,
        program.constant(CHUNK) - left_out.value,
        mismatches.value,
        max_abs.result,
        max_rel.result,
    ]
    for worst, failed in zip(worsts, failures, strict=True):
        row += [worst.result, failed.value]
    for column, figure in enumerate(row):
        out.row.store(out.stride * column, figure.to(F64))
    # Every judge accepts a value that is 0 or below its limit. The limit itself takes a closer look.
    may_fail = is_nan(nan_probe.result)
    for (_, (limit, *_)), worst in zip(checks, worsts, strict=True):
        may_fail |= (worst.result >= limit) & (worst.result > 0.0)
    too_far = (out.max_steps.value >= NEAR_STEPS) & has_lean_loop
    return where(finite, (may_fail | too_far).to(I64), _Path.GENERAL.value)


def _finish_lean_loop(
    program: Program, chunk: _Chunk, has_record: Value, max_rel: _Reduction, out: _Outputs
) -> Variable:
    """Finds the relative errors and the distances of finite pairs. Returns the largest in each lane.

    Division is the slowest instruction, and few chunks hold a new largest relative error. The loop finds
    those by a product, which for such formats cannot underflow.
    """
    with program.when(has_record):
        with program.counting(0, chunk.size, LANES) as index:
            pair = chunk.pairs(index, LANES, assume_finite=True)
            max_rel.take(_relative(pair.error, pair.expected))
        out.max_rel.set(larger(max_rel.result, out.max_rel.value))
    # Two tensors of one format need no floats here, so more lanes fit in the registers.
    form, lanes = chunk.forms[0], _BYTE_LANES if chunk.forms[0] == chunk.forms[1] else LANES
    most = Variable(program.constant(0, ir.IntType(form.bits), lanes))
    with program.counting(0, chunk.size, lanes) as index:
        pair = chunk.pairs(index, lanes, assume_finite=True)
        _store_steps(
            near_distance(*pair.bits) if form.bits == 32 else pair.steps, index, most, out, near=True
        )
    return most


def _relative(error: Value, expected: Value) -> Value:
    return where(expected.differs(0.0), error / abs(expected), 0.0)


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


def _store_steps(steps: Value, index: Value, most: Variable, out: _Outputs, near: bool = False) -> None:
    most.set(_unsigned_max(steps, most.value))
    out.codes.store(index, length_code(steps, near))


def _count_bins(program: Program, size: Value, codes: Memory, histogram: Memory) -> Value:
    """Adds a chunk to the histogram. Returns how many pairs, with any that were left out, are 0 apart."""
    # One pass over the bytes for each bin in use is far quicker than an increment for each element.
    remaining, number, zeros = Variable(size), Variable(program.constant(0)), histogram.load(0)
    histogram.store(0, zeros + (program.constant(CHUNK) - size))
    with program.repeating(lambda: remaining.value > 0):
        wanted = where(number.value > 0, number.value + LENGTH_BIAS, 0).to(I8).spread(_BYTE_LANES)
        found = Variable(wanted.like(0))

        def take(first: Operand) -> None:
            found.set(found.value + codes.load(first, _BYTE_LANES).equals(wanted).to(I8))

        # Unrolled for a whole chunk.
        with program.when(size.equals(CHUNK)):
            for first in range(0, CHUNK, _BYTE_LANES):
                take(first)
        with program.when(size < CHUNK), program.counting(0, size, _BYTE_LANES) as index:
            take(index)
        count = found.value.to(I16).reduce(Value.__add__).to(I64)
        histogram.store(number.value, histogram.load(number.value) + count)
        remaining.set(remaining.value - count)
        number.set(number.value + 1)
    return histogram.load(0) - zeros


def _unsigned_max(first: Value, second: Value) -> Value:
    return first.intrinsic("umax", second)


class _Painter:
    def __init__(self, program: Program, given: _Arguments) -> None:
        self._program, self._given = program, given
        self._patch = Memory(given.patch, F64)

    def paint_one(self, severity: Value, number: Value) -> None:
        row, column = self._place(number)
        cell = self._first_cell(row) + ((self._given.first_column + column) >> self._given.column_shift)
        self._patch.store(cell, larger(severity, self._patch.load(cell)))

    def paint(self, severity: Memory, start: Value, count: Value) -> None:
        """Takes the elements of the piece from number `start`, one stretch of a row at a time."""
        program, given = self._program, self._given
        done, row, next_column = map(Variable, (program.constant(0), *self._place(start)))
        with program.repeating(lambda: done.value < count):
            first, column, cells = done.value, next_column.value, self._first_cell(row.value)
            end = smaller(first + (given.columns - column), count)
            with program.when(given.column_shift.equals(0)):
                self._paint_narrow(severity, first, end, cells + column - first)
            with program.when(given.column_shift > 0):
                self._paint_wide(severity, first, end, cells, given.first_column + column - first)
            done.set(end)
            row.set(row.value + 1)
            next_column.set(program.constant(0))

    def _place(self, number: Value) -> tuple[Value, Value]:
        """An element's row and column in the piece."""
        row = number // self._given.columns
        return row, number - row * self._given.columns

    def _first_cell(self, row: Value) -> Value:
        return ((self._given.first_row + row) >> self._given.row_shift) * self._given.patch_width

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
