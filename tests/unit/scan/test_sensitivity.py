"""Reports say what their checks could have caught."""

from typing import ClassVar

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ulpwatch
from ulpwatch.rules.base import ElementRule, Rule
from ulpwatch.scan import sensitivity
from ulpwatch.scan.judge import judge
from ulpwatch.tensors.rounding import round_to

REFERENCE = np.random.default_rng(0).standard_normal(1000)
SCALE_AWARE = [
    {"rule": "ulp", "max": 50},
    {"rule": "allclose"},
    {"rule": "allclose", "rtol": 0.01, "atol": 0.1},
    {"rule": "almost_equal"},
    {"rule": "ggml_relative"},
    {"rule": "ggml_nmse"},
    {"rule": "rms", "threshold": 1e-4},
    {"rule": "tosa_ulp", "ulp": 30},
    {"rule": "tosa_dot_2023", "ks": 1000},
]


def compare(expected, check, error=0.0, dtype=np.float32):
    actual = round_to(expected * (1 + error), np.dtype(dtype))
    bound = np.abs(expected) + 1 if check["rule"].startswith("tosa_dot") else None
    return ulpwatch.compare(actual, expected, [check], bound=bound)


def vacuous(report):
    return [warning["message"] for warning in report.to_dict()["warnings"] if warning["code"] == "vacuous"]


@pytest.mark.parametrize("check", SCALE_AWARE, ids=str)
def test_sensitivity_is_where_a_scaled_output_begins_to_fail(check):
    report = compare(REFERENCE, check)
    smallest = report.to_dict()["sensitivity"]
    assert compare(REFERENCE, check, 0.9 * smallest).passed
    assert not compare(REFERENCE, check, 1.1 * smallest).passed
    assert not vacuous(report)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int16])
def test_exact_catches_half_a_step(dtype):
    expected = (REFERENCE * 100).astype(dtype).astype(np.float64)
    smallest = compare(expected, {"rule": "exact"}, dtype=dtype).sensitivity
    assert compare(expected, {"rule": "exact"}, 0.9 * smallest, dtype).passed
    assert not compare(expected, {"rule": "exact"}, 1.1 * smallest, dtype).passed


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("op", ["rms_norm", "softmax", "exp", "sum"])
def test_the_sensitivity_of_auto_covers_both_its_tests(op, dtype):
    x = np.random.default_rng(1).standard_normal((60, 64)).astype(dtype)
    wide = x.astype(np.float64)
    exact = {
        "rms_norm": wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-6),
        "softmax": np.exp(wide) / np.exp(wide).sum(-1, keepdims=True),
        "exp": np.exp(wide),
        "sum": wide.sum(-1),
    }[op]

    def scaled(error):
        return ulpwatch.verify(op, {"x": x}, round_to(exact * (1 + error), np.dtype(dtype)))

    smallest = scaled(0).sensitivity
    assert not scaled(2 * smallest).passed
    assert scaled(smallest / 4).passed


@pytest.mark.parametrize(
    "check", [{"rule": "pcc", "min": 0.99}, {"rule": "cosine", "min": 0.99}, {"rule": "none"}]
)
def test_a_rule_that_is_blind_to_a_factor_has_no_sensitivity(check):
    report = compare(REFERENCE, check)
    assert report.sensitivity is None
    assert not vacuous(report)


@pytest.mark.parametrize("check", [*SCALE_AWARE, {"rule": "exact"}, {"rule": "pcc", "min": 0.9}], ids=str)
def test_an_all_zero_reference_is_vacuous(check):
    report = compare(np.zeros(10), check)
    assert report.sensitivity is None
    assert vacuous(report) == ["An all-zero output would pass this check."]


def test_the_warning_names_the_sensitivity():
    report = compare(np.full(5, 1e-7), {"rule": "allclose", "rtol": 0, "atol": 1e-5})
    assert report.sensitivity == pytest.approx(100)
    assert vacuous(report)[0].endswith("it would catch is 100.")


def test_zeros_must_pass_every_check():
    small = (REFERENCE / 100).astype(bfloat16)
    loose, tight = {"rule": "almost_equal"}, {"rule": "ulp", "max": 2}
    assert vacuous(ulpwatch.compare(small, small, [loose, {"rule": "none"}]))
    both = ulpwatch.compare(small, small, [loose, tight])
    assert not vacuous(both)
    assert both.sensitivity == ulpwatch.compare(small, small, [tight]).sensitivity


def test_verify_warns_too():
    x = np.full(8, -40, np.float16)
    assert vacuous(ulpwatch.verify("exp", {"x": x}, np.zeros_like(x)))


def test_one_value_that_the_sample_misses_is_enough():
    expected = np.zeros(300_000)
    expected[200_001] = 1
    report = compare(expected, {"rule": "allclose", "rtol": 0.01, "atol": 0})
    assert not vacuous(report)
    assert report.sensitivity == pytest.approx(0.01, abs=2.0**-23)  # a step of the output


@pytest.mark.parametrize("check", [*SCALE_AWARE, {"rule": "pcc", "min": 0.9}], ids=str)
def test_an_ordinary_pass_takes_no_second_scan(check, monkeypatch):
    monkeypatch.delattr(sensitivity, "scan")
    assert compare(REFERENCE, check).passed


class Within(ElementRule):
    name: ClassVar[str] = "within"

    def judge(self, block):
        return block.error / 0.5, block.error <= 0.5


class MeanWithin(Rule):
    name: ClassVar[str] = "mean_within"

    def conclude(self, evidence):
        error = evidence.stats.mean_abs
        return self.verdict("mean" if error > 0.5 else None, error, 0.5)


@pytest.mark.parametrize("rule", [Within(), MeanWithin()])
def test_a_plugin_needs_no_closed_form(rule):
    large, small = (judge(values, values, [rule], {}) for values in (np.full(9, 100.0), np.full(9, 0.1)))
    assert large.sensitivity == pytest.approx(0.005, rel=0.03)
    assert small.sensitivity == pytest.approx(5, rel=0.03)
    assert (bool(vacuous(large)), bool(vacuous(small))) == (False, True)
