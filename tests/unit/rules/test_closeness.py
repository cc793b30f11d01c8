import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import ulpwatch

NAN, INF = np.nan, np.inf


def check(actual, expected, rule, **params):
    return ulpwatch.compare(actual, expected, [{"rule": rule, **params}]).to_dict()["checks"][0]


def single(*values):
    return np.array(values, np.float32)


EVERY_RULE = [
    {"rule": "exact"},
    {"rule": "allclose", "atol": 1e30},
    {"rule": "ulp", "max": 1e18},
    {"rule": "pcc", "min": 0},
    {"rule": "cosine", "min": 0},
    {"rule": "almost_equal"},
    {"rule": "rms", "threshold": 1e30},
    {"rule": "ggml_relative", "tolerance": 1e30},
    {"rule": "ggml_nmse", "threshold": 1e30},
]


@pytest.mark.parametrize("rule", EVERY_RULE, ids=lambda rule: rule["rule"])
@pytest.mark.parametrize(
    ("found", "wanted"), [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (INF, -INF), (NAN, INF)]
)
def test_no_tolerance_excuses_an_unmatched_nan_or_infinity(rule, found, wanted):
    report = ulpwatch.compare(single(1, 2, 3, found), single(1, 2, 3, wanted), [rule]).to_dict()
    assert not report["passed"]
    assert report["stats"]["nonfinite_mismatches"] == 1
    assert report["mismatches"][0]["index"] == [3]


def test_exact_matches_nan_infinity_and_the_two_zeros():
    assert check(single(NAN, INF, 0.0), single(-NAN, INF, -0.0), "exact")["passed"]


def test_allclose_matches_nan_only_on_request():
    assert not check(single(NAN), single(NAN), "allclose")["passed"]
    assert check(single(NAN), single(NAN), "allclose", equal_nan=True)["passed"]


def test_allclose_accepts_the_rounded_reference_by_default():
    expected = np.array([1 / 3, 1e6, 1e-12])
    assert check(np.array([1 / 3, INF, 0], np.float16), expected, "allclose")["passed"]


def test_a_given_tolerance_brings_no_other():
    assert not check(single(0), single(5e-6), "allclose", rtol=1e-3)["passed"]
    assert not check(single(1e6 + 1), single(1e6), "allclose", atol=0.5)["passed"]
    assert check(single(1), single(1), "allclose", atol=0.5)["params"]["rtol"] == 0


@pytest.mark.parametrize(
    "rule",
    [
        {"rule": "allclose", "rtol": 1e-9},
        {"rule": "allclose", "atol": 1e-9, "equal_nan": True},
        {"rule": "allclose", "rtol": 0, "atol": 0},
        {"rule": "ggml_relative", "tolerance": 1e-9},
        {"rule": "ggml_nmse", "threshold": 1e-18},
        {"rule": "rms", "threshold": 1e-9},
        {"rule": "almost_equal", "threshold": 1e-9},
    ],
    ids=str,
)
@pytest.mark.parametrize(("found", "wanted"), [(1, 1 + 4e-8), (INF, 1e39)])
def test_a_given_tolerance_is_not_widened_by_rounding_the_reference(rule, found, wanted):
    assert not ulpwatch.compare(single(1, found), np.array([1, wanted]), [rule])
    assert ulpwatch.compare(single(1, 0.5), np.array([1, 0.5]), [rule])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.array([1]), np.array([1.4])),
        (np.array([True]), np.array([0.9])),
        (np.array([2**62 + 1]), np.array([2.0**62])),
        (np.array([448], float8_e4m3fn), np.array([1e4])),
        (np.array([448], float8_e4m3fn), np.array([INF])),
        (np.array([0], np.float16), np.array([1e-12])),
        (np.array([1], np.complex64), np.array([1 + 1e-9])),
    ],
)
def test_no_tolerance_means_none_in_any_dtype(actual, expected):
    assert not check(actual, expected, "allclose", rtol=0, atol=0)["passed"]
    assert check(actual, actual, "allclose", rtol=0, atol=0)["passed"]


@pytest.mark.parametrize(
    "rule",
    [
        {"rule": "allclose", "rtol": 0, "atol": 0},
        {"rule": "allclose", "atol": 0.5},
        {"rule": "ggml_relative", "tolerance": 0},
        {"rule": "ggml_nmse", "threshold": 0},
        {"rule": "rms", "threshold": 0},
        {"rule": "almost_equal", "threshold": 1e-30},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("near", "exact", "dtype"),
    [(2**62 + 1, 2**62, "i8"), (1 - 2**63, -(2**63), ">i8"), (2**63 - 1, 2**63, "u8")],
)
def test_an_integer_beyond_float64_differs_from_the_nearest_float(rule, near, exact, dtype):
    floats = single(exact, 3)
    report = ulpwatch.compare(floats, np.array([near, 3], dtype), [rule])
    assert (report.passed, report.stats.max_abs) == (False, 1)
    assert ulpwatch.compare(floats, np.array([exact, 3], dtype), [rule])
    if rule["rule"] not in ("ggml_relative", "almost_equal"):
        assert not ulpwatch.compare(np.array([near, 3], dtype), floats, [rule])


@pytest.mark.parametrize("size", [1, 2**19])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_tolerance_is_exact_beside_the_largest_integers(size, dtype):
    actual, expected = np.full(size, 2.0**64, dtype), np.full(size, 2**64 - 3, np.uint64)
    ulpwatch.assert_close(actual, expected, atol=3)
    with pytest.raises(AssertionError):
        ulpwatch.assert_close(actual, expected, atol=2)
    # It is the correctly rounded reference.
    assert ulpwatch.compare(actual, expected, [{"rule": "exact"}])


def test_a_given_threshold_is_not_widened_by_reading_float64_as_float32():
    assert not check(np.array([1.0]), np.array([1 + 1e-9]), "ggml_nmse", threshold=1e-20)["passed"]


def test_a_given_tolerance_still_matches_equal_infinities_and_nan_on_request():
    actual, expected = np.array([INF, -INF, NAN], np.float16), np.array([INF, -INF, NAN])
    assert check(actual, expected, "allclose", rtol=0, equal_nan=True)["passed"]
    assert check(actual, expected, "allclose", rtol=0)["failures"] == 1


@pytest.mark.parametrize("rule", ["cosine", "pcc"])
def test_an_overflow_is_not_left_out_of_a_similarity(rule):
    actual = np.array([1, 2, 4, INF], np.float16)
    assert check(actual, np.array([1, 2, 4, 1e6]), rule, min=0.5)["reason"] == "nonfinite"
    assert check(actual, np.array([1, 2, 4, INF]), rule, min=0.5)["passed"]


def test_an_upstream_rule_rounds_the_reference_where_upstream_has_a_cpu_run():
    a, b = np.float16([0.1, 0.7]), np.float16([0.3, 0.9])
    rule = {"rule": "ggml_relative", "tolerance": 1e-9}
    assert ulpwatch.verify("mul", {"a": a, "b": b}, a * b, checks=[rule])
    assert ulpwatch.compare(a * b, a.astype(float) * b, [{**rule, "mode": "compat"}])


def test_a_wide_reference_is_rounded_once_and_not_by_way_of_float32():
    just_over_a_tie = np.array([1 + 2**-8 + 2**-40])
    assert check(np.array([1 + 2**-7], bfloat16), just_over_a_tie, "exact")["passed"]
    assert not check(np.array([1], bfloat16), just_over_a_tie, "exact")["passed"]


def test_a_float8_reference_saturates():
    assert check(np.array([448, -448], float8_e4m3fn), np.array([1e4, -INF]), "exact")["passed"]
    assert check(np.array([57344, INF], float8_e5m2), np.array([1e6, INF]), "exact")["passed"]


def test_ulps_count_steps_across_zero_and_binades():
    tiny = 2.0**-149
    assert check(single(-tiny), single(2 * tiny), "ulp", max=3)["value"] == 3
    assert check(single(2 - 2**-23), single(2 + 2**-22), "ulp", max=1) == {
        "rule": "ulp",
        "passed": False,
        "failures": 1,
        "value": 2,
        "limit": 1,
        "reason": "element",
        "params": {"max": 1},
        "details": {},
    }


def test_the_largest_value_is_not_one_ulp_from_a_reference_that_overflows():
    assert not check(np.array([65504], np.float16), np.array([1e9]), "ulp", max=5)["passed"]


@pytest.mark.parametrize("rule", ["exact", "allclose", "almost_equal"])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.array([2**62 + 1]), np.array([2**62])),
        (np.array([2**62 + 1]), np.array([2.0**62])),
        (np.array([2**64 - 1], np.uint64), np.array([-1])),
        (np.array([2**64 - 1], np.uint64), np.array([2.0**64])),
        (np.array([44], np.int8), np.array([300])),
        (np.array([127], np.int8), np.array([300])),
        (np.array([0], np.int32), np.array([NAN])),
        (np.array([True]), np.array([2])),
    ],
)
def test_different_integers_never_pass(rule, actual, expected):
    assert not check(actual, expected, rule)["passed"]
    assert check(actual, actual, rule)["passed"]


def test_each_part_of_a_complex_number_counts():
    assert not check(np.array([complex(NAN, 1)]), np.array([complex(NAN, 2)]), "exact")["passed"]
    assert check(np.array([1 + 0j], np.complex64), np.array([1 + 2.0**-148 * 1j]), "ulp", max=9)["value"] == 2


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_pcc_and_cosine_agree_with_numpy_at_any_scale(scale):
    first, noise = np.random.default_rng(2).standard_normal((2, 300))
    second = first + 0.3 * noise + 0.5
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert check(first * scale, second * scale, "cosine", min=0)["value"] == pytest.approx(cosine, rel=1e-12)
    pcc = check(first * scale, second * scale, "pcc", min=0.99)
    assert pcc["value"] == pytest.approx(np.corrcoef(first, second)[0, 1], rel=1e-12)
    assert (pcc["passed"], pcc["reason"]) == (False, "pcc")


def test_pcc_sees_through_a_large_mean():
    first, second = 1e9 + np.random.default_rng(3).standard_normal((2, 300))
    assert check(first, second, "pcc", min=0.9)["value"] == pytest.approx(
        np.corrcoef(first, second)[0, 1], abs=1e-6
    )


def test_an_undefined_similarity_passes_only_equal_tensors():
    tenths = np.full(100, 0.1)
    assert check(tenths, tenths, "pcc", min=0.99)["passed"]
    assert check(tenths, 2 * tenths, "pcc", min=0.99)["reason"] == "undefined"
    assert check(0 * tenths, tenths, "cosine", min=-1)["reason"] == "undefined"


def test_identical_tensors_meet_a_similarity_of_one():
    values = np.random.default_rng(4).standard_normal(999)
    assert ulpwatch.compare(values, values, [{"rule": "pcc", "min": 1}, {"rule": "cosine", "min": 1}]).passed


def test_none_accepts_anything_but_is_not_a_pass():
    report = ulpwatch.compare(single(NAN), single(1), [{"rule": "none"}])
    assert (report.passed, report.status) == (True, "unchecked")


@pytest.mark.parametrize(
    ("actual", "expected", "rule", "codes"),
    [
        (
            np.ones(1, np.float16),
            np.ones(1),
            {"rule": "almost_equal", "threshold": 0.5},
            ["threshold_ignored"],
        ),
        (np.array([1e-170]), np.array([2e-170]), {"rule": "rms"}, ["underflow", "vacuous"]),
        (np.ones(1), np.ones(1, np.float16), {"rule": "exact"}, ["narrow_reference"]),
        (np.ones((0, 3)), np.ones((0, 3)), {"rule": "exact"}, ["empty"]),
    ],
)
def test_a_doubtful_verdict_comes_with_a_warning(actual, expected, rule, codes):
    assert [
        warning["code"] for warning in ulpwatch.compare(actual, expected, [rule]).to_dict()["warnings"]
    ] == codes
