import numpy as np
import pytest
from numpy import testing as npt

from tests.unit.assertions.recording import passes, record, recording
from ulpwatch.assertions.audit import audit_of_suite, describe_line, shortlist

A = np.linspace(1, 2, 12)
SMALL = A * 1e-4


def keywords_of(text):
    return {key: float(value) for key, value in (each.split("=") for each in text.split(", "))}


def random_call(stream):
    dtype = stream.choice([np.float16, np.float32, np.float64, np.complex64])
    size, error = 10 ** stream.uniform(-6, 2), 10 ** stream.uniform(-9, 0)
    expected = size * stream.normal(size=stream.choice([1, 50]))
    actual = expected + error * stream.normal(size=expected.size) * [size, expected][stream.integers(2)]
    actual, expected = actual.astype(dtype), expected.astype(dtype)
    return [
        (npt.assert_allclose, actual, expected, {"rtol": 10 ** stream.uniform(-3, 0.3), "atol": 0}),
        (npt.assert_allclose, actual, expected, {"rtol": 1e-3, "atol": 10 ** stream.uniform(-5, 1)}),
        (npt.assert_array_almost_equal, actual, expected, {"decimal": stream.integers(5)}),
        (npt.assert_approx_equal, actual[0].real, expected[0].real, {"significant": stream.integers(1, 3)}),
        (npt.assert_array_max_ulp, actual.real, expected.real, {"maxulp": 1000}),
    ][stream.integers(5)]


def test_numpy_confirms_every_claim():
    stream, zeros_passed, suggested = np.random.default_rng(0), 0, set()
    for _ in range(600):
        function, actual, expected, keywords = random_call(stream)
        with np.errstate(all="ignore"), recording() as recorded:
            passed = passes(function, actual, expected, **keywords)
        if not passed or recorded.audit is None:
            continue
        with np.errstate(all="ignore"):
            zeros = np.zeros_like(actual)
            assert recorded.audit["zeros_pass"] == passes(function, zeros, expected, **keywords)
            zeros_passed += recorded.audit["zeros_pass"]
            for line in (line for line in recorded.audit["lines"] if line["suggestion"]):
                tighter = keywords_of(line["suggestion"])
                assert tighter.keys() == keywords.keys()
                assert passes(function, actual, expected, **tighter)
                assert not passes(function, zeros, expected, **tighter)
                suggested |= tighter.keys()
    assert zeros_passed > 30
    assert suggested == {"rtol", "atol", "decimal", "significant", "maxulp"}


def test_the_error_let_through_is_the_largest_that_passes():
    share = record(npt.assert_allclose, A, A, rtol=0.05, atol=0.3).audit["lets_through"]
    assert passes(npt.assert_allclose, A * (1 + 0.999 * share), A, rtol=0.05, atol=0.3)
    assert not passes(npt.assert_allclose, A * (1 + 1.001 * share), A, rtol=0.05, atol=0.3)


def test_a_residual_is_not_weak():
    assert record(npt.assert_allclose, A * 1e-9, 0, atol=1e-6).audit is None
    assert record(npt.assert_allclose, [1e-16, 0], [-2e-16, 1e-17], atol=1e-12).audit is None
    assert record(npt.assert_almost_equal, 0.0, np.cos(np.pi / 2)).audit is None
    assert record(npt.assert_allclose, 0, A * 1e-9, atol=1e-6).audit is None


def test_an_output_that_is_zero_by_mistake_is_no_residual():
    (line,) = record(npt.assert_allclose, 0 * A, A * 1e-15, atol=1e-8).audit["lines"]
    assert (line["zeros_pass"], line["suggestion"]) == (True, None)


@pytest.mark.parametrize(
    ("other", "zeros_pass"),
    [
        (lambda: npt.assert_allclose(A, A), False),
        (lambda: npt.assert_array_equal(A.argsort(), np.arange(12)), False),
        (lambda: npt.assert_equal(SMALL.argmax(), 11), False),
        (lambda: npt.assert_array_less(0, SMALL), False),
        (lambda: npt.assert_equal(SMALL.shape, (12,)), True),
        (lambda: npt.assert_equal(SMALL.dtype, float), True),
        (lambda: npt.assert_equal(SMALL.ndim, 1), True),
    ],
)
def test_the_whole_test_is_judged(other, zeros_pass):
    with recording() as recorded:
        npt.assert_allclose(SMALL, SMALL, atol=1e-2)
        other()
    assert recorded.audit["zeros_pass"] == zeros_pass
    assert [line["zeros_pass"] for line in recorded.audit["lines"]] == [True]


def test_a_loop_is_as_strong_as_its_strongest_call_and_a_suggestion_suits_all():
    calls = [(SMALL + 1e-7, SMALL), (SMALL + 3e-6, SMALL), (0 * A + 2e-5, 0 * A), (A / 10, A / 10)]
    with recording() as recorded:
        for actual, expected in calls:
            npt.assert_allclose(actual, expected, rtol=0, atol=0.1)
    assert (recorded.audit["zeros_pass"], recorded.audit["lets_through"]) == (False, 0.5)
    tighter = keywords_of(recorded.audit["lines"][0]["suggestion"])
    assert all(passes(npt.assert_allclose, *call, **tighter) for call in calls)


def test_the_weakest_come_first():
    limits = {"strong": 1e-9, "loose": 2e-5, "zeros": 1e-3, "worst": 1.0}
    tests = {name: record(npt.assert_allclose, SMALL, SMALL, atol=x).audit for name, x in limits.items()}
    audit = audit_of_suite(tests)
    assert [test["name"] for test in audit["tests"]] == ["worst", "zeros", "loose"]
    assert (audit["audited"], audit["zeros_pass"], audit["weak"]) == (4, 2, 3)


def test_one_tests_parameters_do_not_fill_the_shortlist():
    tests = [{"name": name} for name in ("a[1]", "a[2]", "a[3]", "b")]
    assert [test["name"] for test in shortlist(tests, 3)] == ["a[1]", "a[2]", "b"]


def test_an_absolute_tolerance_is_suggested_where_a_relative_one_is_no_tighter():
    expected = np.array([1, 0.05])
    (line,) = record(npt.assert_allclose, expected + 0.006, expected, rtol=0, atol=0.1).audit["lines"]
    assert line["suggestion"] == "rtol=0, atol=0.03"


def test_no_tolerance_is_fitted_to_an_element_that_was_not_written():
    (line,) = record(npt.assert_allclose, [1.0, 0], [1, 0.15], atol=2).audit["lines"]
    assert line["suggestion"] is None


def test_only_a_large_error_puts_the_output_in_doubt():
    for error, doubted in ((0.03, False), (0.14, True)):
        test = record(npt.assert_almost_equal, 1 + error, 1.0, decimal=1).audit
        assert ("check the output" in [*describe_line(test["lines"][0], test)][1]) == doubted


@pytest.mark.parametrize(
    ("function", "value", "limit"),
    [
        (npt.assert_almost_equal, 1.5, {"decimal": 0}),
        (npt.assert_almost_equal, 1.4, {"decimal": 0}),
        (npt.assert_array_almost_equal_nulp, np.float16(1.9), {"nulp": 2048}),
        (npt.assert_array_almost_equal_nulp, np.float16(1.9), {"nulp": 1024}),
    ],
)
def test_the_audit_and_the_report_agree_with_numpy_on_zeros_at_the_limit(function, value, limit):
    recorded = record(function, value, value, **limit)
    warned = "vacuous" in [warning["code"] for warning in recorded.report["warnings"]]
    assert recorded.audit["zeros_pass"] == warned == passes(function, 0 * value, value, **limit)
    assert recorded.report["sensitivity"] == recorded.audit["lets_through"]
