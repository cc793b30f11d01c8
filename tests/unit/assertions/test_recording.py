import gc
import inspect
import sys
import threading
import warnings
from decimal import Decimal
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy import testing as npt
from numpy.testing import assert_allclose as imported_early

from tests.unit.assertions.recording import passes, record, recording
from ulpwatch.assertions import log
from ulpwatch.assertions.log import RESULTS_PER_LINE

A = np.linspace(1, 2, 12).reshape(3, 4)
NAN, INF = np.nan, np.inf
BOUND_EARLY = partial(imported_early, rtol=0, atol=0.5)


def allclose(rtol, atol, equal_nan=True):
    return "allclose", {"rtol": rtol, "atol": pytest.approx(atol, rel=1e-12, abs=0), "equal_nan": equal_nan}


# With the error at which each starts to fail, for an expected value of 2.
@pytest.mark.parametrize(
    ("function", "keywords", "check", "edge"),
    [
        (imported_early, {}, allclose(1e-7, 0), 2e-7),
        (BOUND_EARLY, {}, allclose(0, 0.5), 0.5),
        (npt.assert_allclose, {"rtol": 0.1, "atol": 0.3, "equal_nan": False}, allclose(0.1, 0.3, False), 0.5),
        (npt.assert_almost_equal, {}, allclose(0, 1.5e-7), 1.5e-7),
        (npt.assert_array_almost_equal, {}, allclose(0, 1.5e-6), 1.5e-6),
        (npt.assert_array_almost_equal, {"decimal": 2}, allclose(0, 0.015), 0.015),
        (npt.assert_approx_equal, {}, allclose(0, 1e-6), 1e-6),
        (npt.assert_approx_equal, {"significant": 3}, allclose(0, 0.01), 0.01),
        (npt.assert_array_max_ulp, {"maxulp": 100}, ("ulp", {"max": 100}), 100 * 2.0**-51),
        (npt.assert_array_almost_equal_nulp, {"nulp": 100}, ("ulp", {"max": 100}), 100 * 2.0**-51),
        (npt.assert_array_equal, {}, ("exact", {}), 2.0**-52),
        (npt.assert_equal, {}, ("exact", {}), 2.0**-52),
    ],
)
def test_the_check_is_the_tolerance_that_was_applied(function, keywords, check, edge):
    for share, status in ((0.98, "passed"), (1.02, "failed")):
        report = record(function, 2 + share * edge, 2.0, **keywords).report
        assert report["status"] == status
        assert [(x["rule"], x["params"]) for x in report["checks"]] == [check]
        # Neither side of the limit needed the library's verdict to overrule ours.
        assert report["checks"][0]["reason"] in (None, "element")
        assert not report["warnings"]


MASKED = np.ma.array([1.0, 99.0], mask=[0, 1])
WITH_FIGURES = [
    (A, A + 1e-9),
    (A, A + 1),
    (np.ones((2, 3)), 1),
    (1.0, np.ones(3)),
    ([[1, 2.5]], [[1, 2.5]]),
    ((1, 2), (1, 3)),
    (range(3), [0, 1, 2]),
    ([NAN, INF, -INF], [NAN, INF, -INF]),
    ([NAN, INF], [1.0, -INF]),
    (A + 1j, A + 1j),
    (A, A + 1j),
    (A.astype(np.longdouble) / 3, A.astype(np.longdouble) / 3),
    (A.astype(">f4")[::-1], A.astype(np.float32)[::-1]),
    (A.astype(np.float16), A),
    (A.astype(ml_dtypes.bfloat16), A.astype(ml_dtypes.bfloat16)),
    (np.array([2**63 - 1]), np.array([2**63 - 2])),
    (np.array([1e308]), np.array([1e308])),
    (MASKED, np.array([1.0, 2.0])),
    (MASKED, np.array([3.0, 2.0])),
    (0.0, -0.0),
]


@pytest.mark.parametrize("function", [npt.assert_allclose, npt.assert_equal, npt.assert_almost_equal])
def test_any_numbers_get_figures_and_the_originals_verdict(function):
    for actual, expected in WITH_FIGURES:
        with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
            assert record(function, actual, expected).report["stats"]["count"]


class Lazy:
    reads = 0

    def __array__(self, dtype=None, copy=None):
        self.reads += 1
        return A


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (npt.assert_equal, ("a", "b"), "no numbers"),
        (npt.assert_array_equal, (np.array(["a"]), ["a"]), "no numbers"),
        (npt.assert_equal, (A.dtype, np.float64), "no numbers"),
        (npt.assert_allclose, (A[:0], A[:0]), "no numbers"),
        (npt.assert_equal, (2**70, 2**70), "Python objects"),
        (npt.assert_almost_equal, (Decimal(1), Decimal(2)), "Decimal"),
        (npt.assert_allclose, (A, A.T), "the shapes differ: [3, 4] and [4, 3]"),
        (npt.assert_equal, ({"a": A}, {"b": A}), "keys differ"),
        (npt.assert_array_almost_equal_nulp, (A.astype(np.longdouble), A), "long doubles"),
        (npt.assert_array_less, (A, A + 1), "an order"),
        (npt.assert_equal, ([A] * 300, [A] * 300), "more than 256"),
    ],
)
def test_the_rest_get_the_verdict_and_a_reason(function, arguments, reason):
    assert reason in record(function, *arguments).cases[0]["message"]


def test_a_failure_that_is_not_in_the_values_is_still_a_failure():
    report = record(npt.assert_allclose, A.astype(np.float32), A.astype(np.float32) + 0j, strict=True).report
    assert (report["status"], report["stats"]["max_abs"]) == ("failed", 0)
    assert "dtypes float32, complex64 mismatch" in report["findings"][0]["message"]


def test_a_pass_that_exact_arithmetic_would_reject_says_so():
    report = record(npt.assert_equal, np.float32(0.1), 0.1).report
    assert (report["status"], report["warnings"][0]["code"]) == ("passed", "borderline")


def test_a_container_is_one_result_with_parts():
    report = record(npt.assert_equal, {"x": [A, A + 1], "s": "a"}, {"x": [A, A], "s": "a"}).report
    assert {name: part["status"] for name, part in report["parts"].items()} == {
        "x.0": "passed",
        "x.1": "failed",
    }


def test_the_functions_look_and_fail_as_before():
    def look():
        with pytest.raises(AssertionError) as caught:
            npt.assert_allclose(A, A + 1, err_msg="mine")
        with pytest.raises(TypeError) as misused:
            npt.assert_allclose(A)
        shown = [entry.name for entry in caught.traceback.filter(caught)]
        texts = str(caught.value), str(misused.value), inspect.getsource(npt.assert_allclose)
        return texts, shown, inspect.signature(npt.assert_allclose), npt.assert_array_max_ulp(1.0, 1.0)

    before, code = look(), npt.assert_allclose.__code__
    with recording() as recorded:
        assert look() == before
    assert recorded.statuses == ["failed", "passed"]
    assert (npt.assert_allclose.__code__, vars(npt.assert_allclose)) == (code, {})


def test_recording_leaves_no_trace_in_the_test():
    actual, lazy, iterator = A.copy(), Lazy(), iter([1, 2])
    with recording() as recorded:
        npt.assert_allclose(A, A)
        references = sys.getrefcount(actual)
        gc.collect()
        npt.assert_allclose(actual, A)
        assert not passes(npt.assert_allclose, actual, A + 1)
        assert (sys.getrefcount(actual), gc.collect()) == (references, 0)
        actual += 5
        npt.assert_allclose(lazy, A)
        npt.assert_equal(iterator, iterator)
    assert (lazy.reads, list(iterator)) == (1, [1, 2])
    assert [case["report"]["stats"]["max_abs"] for case in recorded.cases[1:3]] == [0, pytest.approx(1)]


def test_each_thread_is_recorded():
    with recording() as recorded:
        threads = [threading.Thread(target=passes, args=[npt.assert_equal, [A, n], [A, 0]]) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(recorded.statuses) == ["failed"] * 3 + ["passed"]


def test_a_long_loop_keeps_its_closest_call():
    with recording() as recorded:
        for number in range(500):
            npt.assert_allclose(A + (0.25 if number == 300 else 0.125), A, atol=1)
    assert (len(recorded.cases), recorded.log.passes) == (RESULTS_PER_LINE + 1, 500)
    rest = recorded.cases[-1]["report"]
    assert rest["stats"]["max_abs"] == pytest.approx(0.25)
    assert f"{500 - RESULTS_PER_LINE} further calls" in rest["warnings"][-1]["message"]


def test_a_long_loop_drops_no_failure():
    with recording() as recorded:
        for number in range(200):
            passes(npt.assert_allclose, A + (number % 10 == 9) * number, A)
    assert recorded.statuses.count("failed") == 20
    assert recorded.cases[-1]["report"]["stats"]["max_abs"] == pytest.approx(199)


def test_past_the_memory_limit_nothing_is_copied(monkeypatch):
    monkeypatch.setattr(log, "_HELD_BYTES", 3 * A.nbytes)
    with recording() as recorded:
        for number in range(3):
            npt.assert_allclose(A + number, A, atol=2)
    assert [assertion.nbytes for assertion in recorded.kept] == [2 * A.nbytes, 0, 0]
    assert [case["report"]["stats"]["max_abs"] for case in recorded.cases] == pytest.approx([0, 1, 2])


def test_only_the_very_same_comparison_shares_a_report():
    calls = [(A, A, 1), (A.copy(), A, 1), (A, A, 2), (A + 0.5, A, 1), (A.reshape(4, 3), A.reshape(4, 3), 1)]
    with recording() as recorded:
        for actual, expected, atol in calls:
            npt.assert_allclose(actual, expected, atol=atol)
    assert [case is recorded.cases[0] for case in recorded.cases] == [True, True, False, False, False]


def test_large_tensors_that_differ_in_one_bit_are_told_apart():
    zeros, other = np.zeros((2, 2**14))
    other[-1] = 5e-324
    with recording() as recorded:
        for actual, expected in ((zeros, zeros.copy()), (other, zeros), (zeros, other)):
            npt.assert_allclose(actual, expected, atol=1)
    assert [case["report"]["stats"]["max_ulp"] for case in recorded.cases] == [0, 1, 1]


def test_an_assertion_keeps_its_arguments_for_those_who_inspect_it():
    before = inspect.getfullargspec(npt.assert_allclose)
    with recording():
        assert inspect.getfullargspec(npt.assert_allclose) == before
