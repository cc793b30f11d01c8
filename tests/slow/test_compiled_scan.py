"""The compiled scan against the NumPy one, for every rule, dtype and bit pattern."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.scan.both_scans import (
    CHECKS,
    LARGER_SHAPES,
    LAYOUTS,
    assert_scans_agree,
    assert_scans_agree_throughout,
    awkward_pair,
    report_with,
)
from ulpwatch.scan.compiled import COMPILED_FORMATS, codegen, floats, measurer, scan_function
from ulpwatch.tensors.dtypes import FORMATS, widen


@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(list(COMPILED_FORMATS)),
    expected_dtype=st.sampled_from([None, None, np.dtype(np.float64), *FORMATS]),
    shape=st.lists(st.sampled_from([1, 2, 7, 31]), max_size=3) | st.sampled_from(LARGER_SHAPES),
    checks=st.lists(st.sampled_from(CHECKS), min_size=1, max_size=3),
    wild=st.sampled_from([0, 0.0003, 0.02, 0.5]),
    layout=st.sampled_from(LAYOUTS),
    block=st.sampled_from([700, 3000, 2**16]),
)
def test_both_scans_agree_on_random_combinations(
    seed, dtype, expected_dtype, shape, checks, wild, layout, block
):
    random = np.random.default_rng(seed)
    actual, expected = awkward_pair(random, dtype, expected_dtype or dtype, shape, wild)
    actual = layout(actual) if shape else actual
    noise = random.random(shape) * FORMATS[dtype].unit_roundoff
    assert_scans_agree(actual, expected, checks, noise, block)


@pytest.mark.parametrize("converts_halves", [False, codegen.converts_halves()])
@pytest.mark.parametrize("dtype", [dtype for dtype in COMPILED_FORMATS if dtype.itemsize <= 2], ids=str)
def test_every_bit_pattern_is_read_and_rounded_as_numpy_does(dtype, converts_halves, monkeypatch):
    monkeypatch.setattr(floats, "converts_halves", lambda: converts_halves)
    monkeypatch.setattr(measurer, "compile_scan", scan_function.compile_scan.__wrapped__)
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).reshape(-1, 256)
    with np.errstate(all="ignore"):
        ties = (widen(patterns) + np.roll(widen(patterns), 1)) / 2
    for expected in (widen(patterns), ties):
        plain, fast = (
            report_with(patterns, expected, [{"rule": "exact"}], ties, COMPILED_FROM_ELEMENTS=least)
            for least in (2**30, 0)
        )
        np.testing.assert_array_equal(fast.heatmap.cells, plain.heatmap.cells)
        assert (fast.checks, fast.stats.max_abs) == (plain.checks, plain.stats.max_abs)


@pytest.mark.parametrize("check", CHECKS, ids=str)
@pytest.mark.parametrize("dtype", COMPILED_FORMATS, ids=str)
def test_both_scans_agree_on_each_check_alone(dtype, check):
    # Each combination is compiled, so the two kinds of reference take turns.
    is_wide = (CHECKS.index(check) + list(COMPILED_FORMATS).index(dtype)) % 2
    assert_scans_agree_throughout(dtype, np.dtype(np.float64) if is_wide else dtype, [check])
