"""The compiled scan gives the answers of the NumPy one. tests/slow/test_compiled_scan.py is exhaustive."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.scan.both_scans import (
    CHECKS,
    assert_scans_agree,
    assert_scans_agree_throughout,
    mostly_equal_pairs,
    report_with,
)
from ulpwatch.ops.base import sanitise_noise
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext, ElementRule
from ulpwatch.scan import scanner
from ulpwatch.scan.compiled import measurer
from ulpwatch.scan.compiled.rules import JUDGES
from ulpwatch.tensors.dtypes import DTYPES


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_the_compiled_transposition_copies_every_element(dtype):
    matrix = np.random.default_rng(0).integers(0, 255, (150, 21)).astype(dtype).T
    copy = np.zeros(matrix.shape, dtype)
    measurer.copy_row_major(matrix, copy)
    np.testing.assert_array_equal(copy, matrix)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_long_integer_reference_is_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(scanner, "COMPILED_FROM_ELEMENTS", 0)
    just_above_a_tie = np.full(9, 2**60 + 2**36 + 1, dtype)
    for value, passes in ((2**60, False), (2**60 + 2**37, True)):
        report = ulpwatch.compare(np.full(9, value, np.float32), just_above_a_tie, [{"rule": "exact"}])
        assert report.passed == passes


@pytest.mark.parametrize("noise", [-1.0, np.nan, np.inf])
def test_an_ops_senseless_noise_allows_nothing(noise):
    actual, expected, noises = (
        np.full(1024, 2, np.float32),
        np.ones(1024),
        sanitise_noise(np.full(1024, noise)),
    )
    report = report_with(actual, expected, [{"rule": "auto"}], noises, COMPILED_FROM_ELEMENTS=0)
    assert report.checks[0].failures == 1024


@pytest.mark.parametrize(
    ("dtype", "expected_dtype"),
    [("float32", "float64"), ("bfloat16", "bfloat16"), ("float8_e4m3fn", "float32")],
)
def test_both_scans_agree_on_all_checks_together(dtype, expected_dtype):
    assert_scans_agree_throughout(DTYPES[dtype], DTYPES[expected_dtype], CHECKS)


@pytest.mark.parametrize(
    ("dtype", "number"), [("float32", 1), ("bfloat16", 4), ("float16", 7), ("float8_e5m2fnuz", 10)]
)
def test_both_scans_agree_where_few_pairs_differ(dtype, number):
    for actual, expected in mostly_equal_pairs(np.random.default_rng(1), DTYPES[dtype], DTYPES[dtype]):
        assert_scans_agree(actual, expected, [CHECKS[number]], np.zeros(actual.shape), 2**16)


@pytest.mark.parametrize("steps", [2**23 - 1, 2**23, 2**24 - 1, 2**25 - 1, 2**31 - 2**23 - 1])
@pytest.mark.parametrize("sign", [0, 2**31])
def test_a_far_float32_is_counted_in_its_own_bin(steps, sign):
    actual, expected = np.ones(2048, np.uint32), np.zeros(2048, np.uint32)
    actual[1500], expected[1500] = steps, sign
    pair = actual.view(np.float32), expected.view(np.float32)
    stats = report_with(*pair, [{"rule": "ulp", "max": 2**32}], pair[1], COMPILED_FROM_ELEMENTS=0).stats
    assert (stats.max_ulp, stats.histogram[1], stats.histogram[steps.bit_length()]) == (steps, 2047, 1)


def test_the_checks_cover_every_compiled_judge():
    context = CheckContext(DTYPES["float32"], traced=True)
    rules = [resolve_checks([check], context)[0] for check in CHECKS]
    assert {rule.compiled_form()[0] for rule in rules if isinstance(rule, ElementRule)} == set(JUDGES)
