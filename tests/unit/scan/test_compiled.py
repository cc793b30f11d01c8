"""The compiled pass gives the answers of the plain one."""

import sys
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulpwatch
from ulpwatch.ops.base import sanitise_noise
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import CheckContext
from ulpwatch.scan import scanner as scan
from ulpwatch.scan.compiled import codegen as program
from ulpwatch.scan.compiled import floats as formats
from ulpwatch.scan.compiled import measurer as compiled
from ulpwatch.scan.compiled import measurer as transposing
from ulpwatch.scan.compiled import scan_function as scanning
from ulpwatch.scan.judge import judge
from ulpwatch.tensors.dtypes import FORMATS, widen
from ulpwatch.tensors.rounding import round_to

CHECKS = [
    {"rule": "exact"},
    {"rule": "ulp", "max": 2},
    {"rule": "ulp", "max": 40},
    {"rule": "allclose"},
    {"rule": "allclose", "rtol": 0.9, "atol": 0},
    {"rule": "allclose", "rtol": 0, "atol": 0, "equal_nan": True},
    {"rule": "almost_equal"},
    {"rule": "ggml_nmse"},
    {"rule": "auto"},
]
# Several chunks; cells that are wide, tall or both; a matrix large enough for the compiled transposition.
LARGER_SHAPES = [[1100], [2048], [20_011], [3, 8300], [600, 5], [19, 150], [260, 261]]
LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
]
SUMMED = ("mean_abs", "mean_signed", "rmse", "cosine")


def awkward_pair(random, dtype, expected_dtype, shape, wild):
    """Rounding noise, with some of every bit pattern and special value mixed in."""
    form = FORMATS[dtype]
    expected = random.standard_normal(shape) * random.choice([1, form.smallest_normal, form.largest / 8])
    actual = round_to(expected * (1 + 3 * form.unit_roundoff * random.standard_normal(shape)), dtype).copy()
    patterns = np.frombuffer(random.bytes(expected.size * dtype.itemsize), dtype).reshape(shape)
    specials = random.choice(
        [0, -0.0, np.nan, np.inf, -np.inf, form.largest, 1e300, form.smallest_subnormal / 2], shape
    )
    for values in (widen(patterns), specials):
        expected = np.where(random.random(shape) < wild, values, expected)
        actual = np.where(random.random(shape) < wild, round_to(values, dtype), actual)
    return actual, round_to(expected, expected_dtype)


def report_with(actual, expected, checks, noise, **settings):
    rules = [
        Auto() if check["rule"] == "auto" else resolve_checks([check], CheckContext(actual.dtype))[0]
        for check in checks
    ]
    with patch.multiple(scan, **settings):
        return judge(actual, expected, rules, {"noise": noise})


@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(list(FORMATS)),
    expected_dtype=st.sampled_from([None, None, np.dtype(np.float64), *FORMATS]),
    shape=st.lists(st.sampled_from([1, 2, 7, 31]), max_size=3) | st.sampled_from(LARGER_SHAPES),
    checks=st.lists(st.sampled_from(CHECKS), min_size=1, max_size=3),
    wild=st.sampled_from([0, 0.0003, 0.02, 0.5]),
    layout=st.sampled_from(LAYOUTS),
    block=st.sampled_from([700, 3000, 2**16]),
)
def test_both_scans_give_one_report(seed, dtype, expected_dtype, shape, checks, wild, layout, block):
    random = np.random.default_rng(seed)
    actual, expected = awkward_pair(random, dtype, expected_dtype or dtype, shape, wild)
    actual = layout(actual) if shape else actual
    noise = random.random(shape) * FORMATS[dtype].unit_roundoff
    plain = report_with(actual, expected, checks, noise, BLOCK_ELEMENTS=2**16)
    fast = report_with(
        actual,
        expected,
        checks,
        noise,
        BLOCK_ELEMENTS=block,
        COMPILED_PIECE_ELEMENTS=block,
        COMPILED_FROM_ELEMENTS=0,
    )
    np.testing.assert_array_equal(fast.heatmap.cells, plain.heatmap.cells)
    wanted, found = plain.to_dict(), fast.to_dict()
    if plain.stats.max_abs < np.inf:
        for name in SUMMED:
            slack = 1e-12 * (1 if name == "cosine" else plain.stats.max_abs) + 1e-320
            assert found["stats"][name] == pytest.approx(wanted["stats"][name], abs=slack)
    for report in (wanted, found):
        report["stats"] = {name: value for name, value in report["stats"].items() if name not in SUMMED}
    for check in wanted["checks"]:
        if check["rule"] == "ggml_nmse" and isinstance(check["value"], float):
            check["value"] = pytest.approx(check["value"], rel=1e-12)
    assert found == wanted


@pytest.mark.parametrize("converts_halves", [False, program.converts_halves()])
@pytest.mark.parametrize("dtype", [dtype for dtype in FORMATS if dtype.itemsize <= 2], ids=str)
def test_every_bit_pattern_is_read_and_rounded_as_numpy_does(dtype, converts_halves, monkeypatch):
    monkeypatch.setattr(formats, "converts_halves", lambda: converts_halves)
    monkeypatch.setattr(compiled, "compile_scan", scanning.compile_scan.__wrapped__)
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


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_the_compiled_transposition_copies_every_element(dtype):
    matrix = np.random.default_rng(0).integers(0, 255, (150, 21)).astype(dtype).T
    copy = np.zeros(matrix.shape, dtype)
    transposing.copy_row_major(matrix, copy)
    np.testing.assert_array_equal(copy, matrix)


@pytest.mark.parametrize("checks", [None, [{"rule": "rms", "threshold": 0}, {"rule": "pcc", "min": 1}]])
def test_figures_do_not_depend_on_the_number_of_threads(monkeypatch, checks):
    expected = np.random.default_rng(5).standard_normal(2**22 + 3)
    reports = []
    for threads in (1, 5):
        monkeypatch.setattr(scan, "THREADS", threads)
        reports.append(ulpwatch.compare(expected.astype(np.float32), expected, checks).to_dict())
    assert reports[0] == reports[1]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_long_integer_reference_is_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(scan, "COMPILED_FROM_ELEMENTS", 0)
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


@pytest.mark.skipif(sys.platform != "linux", reason="the mode is undone on Linux only")
@pytest.mark.parametrize("size", [9, 2**22])
def test_a_thread_that_flushes_subnormals_still_tells_them_from_zero(size):
    torch = pytest.importorskip("torch")
    tiny = np.full(size, 1e-40, np.float32)
    torch.set_flush_denormal(True)
    try:
        report = ulpwatch.compare(np.zeros_like(tiny), tiny, [{"rule": "exact"}])
        still_flushing = tiny[0] * np.float32(1) == 0
    finally:
        torch.set_flush_denormal(False)
    assert (report.checks[0].failures, still_flushing) == (size, True)
