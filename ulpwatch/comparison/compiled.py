"""One block measured by the compiled pass. Importing this loads Numba, which takes about a second."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from ulpwatch.comparison import kernels, plain
from ulpwatch.comparison.block import Block
from ulpwatch.comparison.stats import HISTOGRAM_BINS, Stats
from ulpwatch.rules.base import ElementRule, ElementTally
from ulpwatch.tensors.dtypes import FORMATS, Array, DType, widen

_UNUSED = np.empty(0)


def measure(block: Block, rules: Sequence[ElementRule]) -> plain.Measured:
    """As `plain.measure`. A rule with no compiled form is judged by NumPy while the block is in the cache."""
    forms = {number: form for number, rule in enumerate(rules) if (form := rule.compiled_form())}
    tests = np.zeros((len(forms), 5))
    for test, (number, (kind, *parameters)) in zip(tests, forms.items(), strict=True):
        test[: 2 + len(parameters)] = kernels.TEST_KINDS.index(kind), rules[number].limit, *parameters
    severity, sums = np.zeros(block.actual.size), np.zeros(6)
    counted, histogram = np.zeros((len(forms), 2)), np.zeros(HISTOGRAM_BINS, np.int64)
    dtype = block.actual.dtype
    extremes = kernels.scan_block(
        _encoded(block.actual),
        _encoded(block.expected if block.expected.dtype in FORMATS else block.wide_expected),
        dtype not in (block.expected.dtype, np.float64),
        _read_only(block.aids.get("noise", _UNUSED)),
        _grid(dtype),
        tests,
        not rules,
        severity,
        counted,
        sums,
        histogram,
    )
    compiled = {
        number: ElementTally(int(row[0]), row[1]) for number, row in zip(forms, counted.tolist(), strict=True)
    }
    tallies = [
        compiled[number] if number in compiled else plain.apply_rule(rule, block, severity)
        for number, rule in enumerate(rules)
    ]
    return plain.Measured(_stats(block, extremes, sums.tolist(), histogram), tallies, severity)


def _stats(
    block: Block, extremes: tuple[int, int, float, float, int], sums: list[float], histogram: Array
) -> Stats:
    finite, mismatches, max_abs, max_rel, max_ulp = extremes
    absolute, signed, squares, actual_squares, expected_squares, products = sums
    exact = max_abs == 0
    # Only float64 squares can leave float64's range. NumPy then redoes the block with scaling.
    in_range = all(1e-200 < total < 1e200 for total in (actual_squares, expected_squares, exact or squares))
    if not finite or (not in_range and 8 in (block.actual.itemsize, block.expected.itemsize)):
        return plain.block_stats(block)
    norms = math.sqrt(actual_squares) * math.sqrt(expected_squares)
    return Stats(
        count=block.actual.size,
        nonfinite_mismatches=mismatches,
        finite=finite,
        max_abs=max_abs,
        max_rel=max_rel,
        max_ulp=max_ulp,
        mean_abs=absolute / finite,
        mean_signed=signed / finite,
        rms_error=math.sqrt(squares / finite),
        rms_actual=math.sqrt(actual_squares / finite),
        rms_expected=math.sqrt(expected_squares / finite),
        cosine=products / norms if norms else 0.0,
        histogram=histogram,
    )


def _encoded(values: Array) -> tuple[Array, int, Array]:
    table = _value_table(values.dtype) if values.itemsize <= 2 else _UNUSED
    return _read_only(values.view(np.uint8)), values.itemsize, table


def _read_only(array: Array) -> Array:
    """Numba compiles again for each mix of writable and read-only arguments."""
    view = array.view()
    view.flags.writeable = False
    return view


@cache
def _value_table(dtype: DType) -> Array:
    return widen(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype))


@cache
def _grid(dtype: DType) -> kernels.Grid:
    form = FORMATS[dtype]
    overflow = form.largest if form.saturates else math.inf
    infinity = math.inf if form.has_infinity else form.largest
    return kernels.Grid(form.fraction_bits, form.smallest_normal, form.largest, overflow, infinity)
