"""The compiled pass over one block of real floats. plain.py and the rules' `judge` define what it computes.

It works tile by tile in the first-level cache, in float64, so that one compilation serves every dtype.
Everything that Numba compiles is in this file, because its cache only notices changes to one file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from ulpwatch.tensors.dtypes import Array

F = TypeVar("F", bound=Callable[..., Any])

TEST_KINDS = ("allclose", "ulp", "almost_equal", "auto")
_ALLCLOSE, _ULP, _ALMOST_EQUAL, _AUTO = range(len(TEST_KINDS))
_TILE = 512
_JUST_FAILING = 1 + 2.0**-23


class Grid(NamedTuple):
    """The values that actual's dtype can hold."""

    fraction_bits: int
    smallest_normal: float
    largest: float
    overflow: float  # what a finite value beyond `largest` rounds to
    infinity: float  # what infinity rounds to


def _compiled(**options: Any) -> Callable[[F], F]:
    return cast(Callable[[F], F], numba.njit(cache=True, nogil=True, error_model="numpy", **options))


@_compiled()
def _bits(value: float) -> Any:
    return np.float64(value).view(np.int64)


@_compiled()
def _from_bits(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@_compiled()
def _binade(value: float, grid: Grid) -> Any:
    """The power of two at or below the value, but no less than the smallest normal number."""
    return max(_from_bits(_bits(value) & (0x7FF << 52)), grid.smallest_normal)


@_compiled()
def _ordinal(value: float, grid: Grid) -> Any:
    """Signed steps from zero. Infinity is one step past the largest value."""
    shift = 52 - grid.fraction_bits
    size = abs(value)
    subnormal = size < grid.smallest_normal
    pattern = _bits(size + grid.smallest_normal if subnormal else size) >> shift
    steps = min(pattern, (_bits(grid.largest) >> shift) + 1) - (_bits(grid.smallest_normal) >> shift)
    steps += 0 if subnormal else 1 << grid.fraction_bits
    return -steps if value < 0 else steps


@_compiled()
def _decode(raw: Array, width: int, table: Array, start: int, out: Array) -> None:
    piece = raw[start * width : (start + out.size) * width]
    if width == 8:
        doubles = piece.view(np.float64)
        for i in range(out.size):
            out[i] = doubles[i]
    elif width == 4:
        singles = piece.view(np.float32)
        for i in range(out.size):
            out[i] = singles[i]
    elif width == 2:
        halves = piece.view(np.uint16)
        for i in range(out.size):
            out[i] = table[halves[i]]
    else:
        for i in range(out.size):
            out[i] = table[piece[i]]


@_compiled()
def _round(values: Array, grid: Grid, out: Array) -> None:
    lift = 2.0 ** (52 - grid.fraction_bits)
    for i in range(values.size):
        value = values[i]
        size = min(abs(value), 2 * grid.largest)
        # Adding this leaves room for just the bits that the grid keeps, so the hardware rounds to even.
        carrier = _binade(size, grid) * lift
        size = (size + carrier) - carrier
        size = grid.overflow if size > grid.largest else size
        size = grid.infinity if abs(value) == np.inf else size
        out[i] = value if value != value else np.copysign(size, value)


@_compiled()
def _measure(
    actual: Array, expected: Array, rounded: Array, grid: Grid, steps: Array, severity: Array
) -> Any:
    """Fills `steps`, and `severity` with the absolute error; returns counts and maxima."""
    finite_pairs = mismatches = max_abs = 0
    max_rel = -1
    max_steps = np.uint64(0)
    for i in range(actual.size):
        a, e, r = actual[i], expected[i], rounded[i]
        finite = (abs(a) < np.inf) & (abs(e) < np.inf)
        same = (a == r) | ((a != a) & (e != e))
        first, second = _ordinal(a, grid), _ordinal(r, grid)
        distance = np.uint64(max(first, second)) - np.uint64(min(first, second))
        error = abs(a - e) if finite else 0.0
        steps[i] = distance
        severity[i] = error if finite | same else np.inf
        finite_pairs += finite
        mismatches += not (finite | same)
        # Non-negative floats order as their bit patterns do, and integer maxima vectorise.
        max_abs = max(max_abs, _bits(error))
        max_rel = max(max_rel, _bits(error / abs(e)) if finite & (e != 0) else -1)
        max_steps = max(max_steps, distance if finite else np.uint64(0))
    return finite_pairs, mismatches, max_abs, max_rel, max_steps


@_compiled(fastmath={"reassoc"})
def _add_sums(actual: Array, expected: Array, sums: Array) -> None:
    """Takes finite values only, since its additions may be reordered."""
    absolute = signed = squares = actual_squares = expected_squares = products = 0.0
    for i in range(actual.size):
        a, e = actual[i], expected[i]
        difference = _subtract(a, e)
        absolute += abs(difference)
        signed += difference
        squares += difference * difference
        actual_squares += a * a
        expected_squares += e * e
        products += a * e
    for position, total in enumerate((absolute, signed, squares, actual_squares, expected_squares, products)):
        sums[position] += total


@_compiled(fastmath=False)
def _subtract(first: float, second: float) -> float:
    """Keeps a subtraction out of its caller's reordering, which would lose it to cancellation."""
    return first - second


@_compiled()
def _drop_nonfinite(actual: Array, expected: Array, steps: Array) -> None:
    for i in range(actual.size):
        if not (np.isfinite(actual[i]) and np.isfinite(expected[i])):
            actual[i] = expected[i] = 0.0
            steps[i] = 0


@_compiled()
def _count_steps(steps: Array, largest: int, histogram: Array) -> None:
    if largest >= 16:
        for distance in steps:
            histogram[np.uint64(64) - leading_zeros(distance)] += 1
        return
    # Rounding noise fills few bins, and one vectorised count for each beats scattered increments.
    remaining = steps.size
    for bits in range(5):
        above = 0
        for i in range(steps.size):
            above += steps[i] >> np.uint64(bits) != 0
        histogram[bits] += remaining - above
        remaining = above
        if not above:
            break


@_compiled()
def _allclose(a: Array, e: Array, r: Array, test: Array, values: Array, accepted: Array) -> None:
    limit, rtol, atol, equal_nan = test[1], test[2], test[3], test[4] != 0
    for i in range(a.size):
        error, allowance = abs(a[i] - e[i]), atol + rtol * abs(e[i])
        values[i] = error / allowance if limit else error
        both_nan = (a[i] != a[i]) & (e[i] != e[i])
        accepted[i] = (a[i] == r[i]) | ((error <= allowance) & (error < np.inf)) | (both_nan & equal_nan)


@_compiled()
def _ulp(a: Array, r: Array, steps: Array, test: Array, values: Array, accepted: Array) -> None:
    limit = test[1]
    for i in range(a.size):
        same = (a[i] == r[i]) | ((a[i] != a[i]) & (r[i] != r[i]))
        measurable = (abs(a[i]) < np.inf) & (abs(r[i]) < np.inf)
        value = 0.0 if same else np.float64(steps[i]) if measurable else np.inf
        values[i] = value
        accepted[i] = value <= limit


@_compiled()
def _almost_equal(a: Array, r: Array, threshold: Any, one: Any, values: Array, accepted: Array) -> None:
    """Works in the precision of `threshold` and `one`."""
    for i in range(a.size):
        device, reference = type(one)(a[i]), type(one)(r[i])
        error = abs(reference - device)
        allowance = threshold * ((abs(reference) + abs(device)) + one)
        values[i] = error / allowance
        accepted[i] = (reference == device) | (error < allowance)


@_compiled()
def _auto(a: Array, e: Array, r: Array, noise: Array, grid: Grid, values: Array, accepted: Array) -> None:
    half_step = 2.0 ** -(grid.fraction_bits + 1)
    beyond = grid.largest + 2 * half_step * _binade(grid.largest, grid) if grid.overflow == np.inf else np.inf
    for i in range(a.size):
        reference = e[i] if abs(r[i]) == np.inf else min(max(e[i], -grid.overflow), grid.overflow)
        error = abs(min(max(a[i], -beyond), beyond) - reference)
        allowance = _binade(min(abs(reference), grid.largest), grid) * half_step + 2 * noise[i]
        same = (a[i] == r[i]) | ((a[i] != a[i]) & (e[i] != e[i]))
        measurable = (a[i] == a[i]) & (e[i] == e[i]) & (error < np.inf)
        accepted[i] = same | (measurable & (error < allowance))
        finite = (abs(a[i]) < np.inf) & (abs(r[i]) < np.inf)
        values[i] = error / allowance if finite else np.inf


@_compiled()
def _tally(values: Array, accepted: Array, limit: float, severity: Array, tally: Array) -> None:
    failures = worst = 0
    for i in range(values.size):
        value, passed = values[i], accepted[i]
        passing = min(value, limit) if value < np.inf else 0.0
        failing = max(value, limit) if value == value else np.inf
        value = passing if passed else failing
        if limit:
            share = value / limit if passed else max(value / limit, _JUST_FAILING)
        else:
            share = 0.0 if passed else value + _JUST_FAILING
        severity[i] = max(severity[i], share)
        failures += not passed
        worst = max(worst, _bits(value))
    tally[0] += failures
    tally[1] = max(tally[1], _from_bits(worst))


@_compiled()
def scan_block(
    actual: tuple[Array, int, Array],
    expected: tuple[Array, int, Array],
    needs_rounding: bool,
    noise: Array,
    grid: Grid,
    tests: Array,
    absolute: bool,
    severity: Array,
    tallies: Array,
    sums: Array,
    histogram: Array,
) -> Any:
    """Each tensor is its bytes, its element width and, for narrow dtypes, the value of every bit pattern.

    A row of `tests` is a kind, a limit and three parameters. The last four arrays are filled in;
    `severity` gets the absolute error if `absolute` is set, and is raised by each test otherwise.
    """
    tiles = np.empty((5, _TILE))
    all_steps, all_accepted = np.empty(_TILE, np.uint64), np.empty(_TILE, np.bool_)
    finite = mismatches = max_abs = 0
    max_rel = -1
    max_steps = np.uint64(0)
    for start in range(0, severity.size, _TILE):
        size = min(_TILE, severity.size - start)
        a, e, values = tiles[0, :size], tiles[1, :size], tiles[2, :size]
        steps, accepted, heat = all_steps[:size], all_accepted[:size], severity[start : start + size]
        _decode(actual[0], actual[1], actual[2], start, a)
        _decode(expected[0], expected[1], expected[2], start, e)
        r = tiles[3, :size] if needs_rounding else e
        if needs_rounding:
            _round(e, grid, r)
        found = _measure(a, e, r, grid, steps, heat if absolute else tiles[4, :size])
        finite, mismatches = finite + found[0], mismatches + found[1]
        max_abs, max_rel, max_steps = max(max_abs, found[2]), max(max_rel, found[3]), max(max_steps, found[4])
        for number in range(len(tests)):
            test = tests[number]
            if test[0] == _ALLCLOSE:
                _allclose(a, e, r, test, values, accepted)
            elif test[0] == _ULP:
                _ulp(a, r, steps, test, values, accepted)
            elif test[0] == _AUTO:
                _auto(a, e, r, noise[start : start + size], grid, values, accepted)
            elif actual[1] == 8:
                _almost_equal(a, r, test[2], 1.0, values, accepted)
            else:
                _almost_equal(a, r, np.float32(test[2]), np.float32(1), values, accepted)
            _tally(values, accepted, test[1], heat, tallies[number])
        if found[0] < size:
            _drop_nonfinite(a, e, steps)
        _add_sums(a, e, sums)
        _count_steps(steps, found[4], histogram)
    histogram[0] -= severity.size - finite
    return finite, mismatches, _from_bits(max_abs), _from_bits(max_rel) if max_rel >= 0 else -1.0, max_steps
