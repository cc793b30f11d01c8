"""The compiled pass gives the answers of the plain one."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulpwatch
from ulpwatch.comparison import scan
from ulpwatch.comparison.judge import judge
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import Subject
from ulpwatch.tensors.dtypes import FORMATS, widen
from ulpwatch.tensors.rounding import round_to

CHECKS = [
    {"rule": "exact"},
    {"rule": "ulp", "max": 2},
    {"rule": "allclose"},
    {"rule": "allclose", "rtol": 0, "atol": 0, "equal_nan": True},
    {"rule": "almost_equal"},
    {"rule": "ggml_nmse"},
    {"rule": "auto"},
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
        Auto() if check["rule"] == "auto" else resolve_checks([check], Subject(actual.dtype))[0]
        for check in checks
    ]
    with patch.multiple(scan, **settings):
        return judge(actual, expected, rules, {"noise": noise})


@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(list(FORMATS)),
    expected_dtype=st.sampled_from([None, None, np.dtype(np.float64), *FORMATS]),
    shape=st.lists(st.sampled_from([1, 2, 7, 31]), min_size=1, max_size=3) | st.just([1100]),
    checks=st.lists(st.sampled_from(CHECKS), min_size=1, max_size=3),
    wild=st.sampled_from([0, 0.02, 0.5]),
    transposed=st.booleans(),
    block=st.sampled_from([50, 700, 2**16]),
)
def test_both_scans_give_one_report(seed, dtype, expected_dtype, shape, checks, wild, transposed, block):
    random = np.random.default_rng(seed)
    actual, expected = awkward_pair(random, dtype, expected_dtype or dtype, shape, wild)
    actual = np.asfortranarray(actual) if transposed else actual
    noise = random.random(shape) * FORMATS[dtype].unit_roundoff
    plain = report_with(actual, expected, checks, noise, BLOCK_ELEMENTS=2**16)
    compiled = report_with(actual, expected, checks, noise, BLOCK_ELEMENTS=block, COMPILED_FROM_ELEMENTS=0)
    np.testing.assert_array_equal(compiled.heatmap.cells, plain.heatmap.cells)
    wanted, found = plain.to_dict(), compiled.to_dict()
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


def test_figures_do_not_depend_on_the_number_of_threads(monkeypatch):
    expected = np.random.default_rng(5).standard_normal(2**21 + 3)
    reports = []
    for threads in (1, 5):
        monkeypatch.setattr(scan, "THREADS", threads)
        reports.append(
            ulpwatch.compare(
                expected.astype(np.float32),
                expected,
                [{"rule": "rms", "threshold": 0}, {"rule": "pcc", "min": 1}],
            ).to_dict()
        )
    assert reports[0] == reports[1]
