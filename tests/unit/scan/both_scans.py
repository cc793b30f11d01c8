"""Inputs and assertions that hold the compiled scan to the NumPy one."""

from unittest.mock import patch

import numpy as np
import pytest

from ulpwatch.rules import resolve_checks
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import CheckContext
from ulpwatch.scan import scanner
from ulpwatch.scan.judge import judge
from ulpwatch.tensors.dtypes import FORMATS, dtype_of, widen
from ulpwatch.tensors.rounding import round_to

CHECKS = [
    {"rule": "exact"},
    {"rule": "ulp", "max": 2},
    {"rule": "ulp", "max": 40},
    {"rule": "allclose"},
    {"rule": "allclose", "rtol": 0.9, "atol": 0},
    {"rule": "allclose", "rtol": 0, "atol": 0, "equal_nan": True},
    {"rule": "allclose", "equal_nan": True},
    {"rule": "almost_equal"},
    {"rule": "almost_equal", "threshold": 0.3, "mode": "compat"},
    {"rule": "ggml_nmse"},
    {"rule": "none"},
    {"rule": "auto"},
]

# Several chunks; cells that are wide, tall or both; a matrix large enough for the compiled transposition.
LARGER_SHAPES = [[1100], [2048], [20_011], [3, 8300], [600, 5], [19, 150], [260, 261]]

LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
    lambda x: x.astype(x.dtype.newbyteorder()) if x.itemsize > 2 else x,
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


def mostly_equal_pairs(random, dtype, expected_dtype):
    """From chunk to chunk, none, few or many of the pairs differ. Rows are narrow, wide and very wide."""
    for shape, wild in (((2100, 5), 0.02), ((35, 300), 0), ((1, 10_500), 0.001)):
        actual, expected = awkward_pair(random, dtype, expected_dtype, shape, wild)
        shares = np.repeat([0.02, 0, 0.12, 0.14, 1, 0.05, 0.05, 0.001, 0.1, 0.1, 0.1], 1024)[: actual.size]
        differs = random.random(shape) < shares.reshape(shape)
        # Equal NaNs and infinities stay in only some chunks.
        expected = np.where(np.isfinite(expected) | differs, expected, np.zeros_like(expected))
        expected.flat[[5000, 7000]] = round_to(np.array([np.nan, -np.inf]), expected_dtype)
        yield np.where(differs, actual, round_to(expected, dtype)), expected


def report_with(actual, expected, checks, noise, **settings):
    rules = [
        Auto() if check["rule"] == "auto" else resolve_checks([check], CheckContext(dtype_of(actual)))[0]
        for check in checks
    ]
    with patch.multiple(scanner, **settings):
        return judge(actual, expected, rules, {"noise": noise})


def special_pairs(dtype, expected_dtype):
    """Every special value of the format, with either sign, against every other."""
    form = FORMATS[dtype]
    step = 2 * form.unit_roundoff
    small = [0, form.smallest_subnormal / 2, form.smallest_subnormal, form.smallest_normal]
    sizes = np.array([*small, 1, 1 + step / 2, 1 + step, form.largest, 1e300, np.inf, np.nan])
    actual, expected = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    return round_to(actual, dtype), round_to(expected, expected_dtype)


def assert_scans_agree(actual, expected, checks, noise, block):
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


def assert_scans_agree_throughout(dtype, expected_dtype, checks):
    """On every special value and every layout, in blocks of less than a row and of several chunks."""
    random = np.random.default_rng(0)
    trials = [(*special_pairs(dtype, expected_dtype), 29)]
    for layout, wild in zip(LAYOUTS, (0, 0.02, 0.5, 0.0003, 0.02), strict=True):
        for shape, block in (((9, 31), 29), ((19, 150), 3000)):
            actual, expected = awkward_pair(random, dtype, expected_dtype, shape, wild)
            trials.append((layout(actual), expected, block))
    trials += [(*pair, 5000) for pair in mostly_equal_pairs(random, dtype, expected_dtype)]
    for actual, expected, block in trials:
        noise = random.random(actual.shape) * FORMATS[dtype].unit_roundoff
        assert_scans_agree(actual, expected, checks, noise, block)
