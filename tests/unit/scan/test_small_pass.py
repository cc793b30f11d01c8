"""A small pass is decided before its report is built. Both must be what the scan gives at once."""

import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import ulpwatch
from tests.unit.scan.both_scans import LAYOUTS, awkward_pair
from ulpwatch.report.model import DeferredPass
from ulpwatch.scan import small_pass
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, widen
from ulpwatch.tensors.rounding import round_to

CHECKS = [
    None,
    None,
    [{"rule": "exact"}],
    [{"rule": "ulp", "max": 12}],
    [{"rule": "allclose", "equal_nan": True}],
    [{"rule": "allclose", "rtol": 0.01, "atol": 1e-5}],
    [{"rule": "allclose", "rtol": 0, "atol": 0}],
    [{"rule": "allclose", "atol": 1}, {"rule": "ulp", "max": 4}],
]


def random_pair(random, dtype):
    expected_dtype = DTYPES["float64"] if random.random() < 0.3 else dtype
    shape = [(1,), (3, 5), (40, 25), (70, 70)][random.integers(4)]
    if dtype in FORMATS and random.random() < 0.3:
        return awkward_pair(random, dtype, expected_dtype, shape, random.choice([0, 0.002]))
    expected = round_to(random.standard_normal(shape) * random.choice([1e-3, 1, 300]), expected_dtype)
    # Scatter that only the room for sums allows, and one element on either side of its tolerance.
    actual = widen(expected) + random.choice([0, 0, 1e-5]) * random.standard_normal(shape)
    actual.flat[-1] += random.choice([0, 0, 0.99e-5, 1.01e-5, 1, np.nan if dtype in FORMATS else 2])
    return round_to(actual, dtype), expected


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int8", "int64"]
)
def test_it_passes_exactly_what_the_scan_passes_and_gives_the_same_report(dtype, monkeypatch):
    random, verdicts = np.random.default_rng(0), Counter()
    monkeypatch.setattr("ulpwatch.execution.check._with_findings", lambda report, *_: report)
    for number in range(120):
        with np.errstate(all="ignore"):
            actual, expected = random_pair(random, DTYPES[dtype])
        arguments = LAYOUTS[number % len(LAYOUTS)](actual), expected, CHECKS[number % len(CHECKS)]
        report = ulpwatch.compare(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(small_pass, "_MOST_ELEMENTS", 0)
            scanned = ulpwatch.compare(*arguments)
        assert (type(report) is DeferredPass) == scanned.passed
        assert report.to_dict() == scanned.to_dict()
        verdicts[scanned.passed] += 1
    assert min(verdicts[True], verdicts[False]) >= 15


def test_the_report_is_of_the_values_that_were_compared():
    actual, expected, checks = np.full(9, 1.25), np.ones(9), [{"rule": "allclose", "atol": 0.5}]
    report = ulpwatch.assert_close(actual, expected, checks)
    actual[:], expected[:], checks[0]["atol"] = np.nan, 7, 0.0
    found = report.to_dict()
    assert (found["passed"], found["stats"]["max_abs"], found["checks"][0]["value"]) == (True, 0.25, 0.5)
    assert not ulpwatch.compare(np.full(9, 1.25), np.ones(9), checks)


@pytest.mark.parametrize(
    "read", [copy.copy, copy.deepcopy, replace, lambda report: pickle.loads(pickle.dumps(report))]
)
def test_an_unread_report_can_be_copied(read):
    unread, other = (ulpwatch.compare([1.0, 2.0], [1.0, 2.0]) for _ in range(2))
    assert read(unread).to_dict() == other.to_dict()
    assert type(unread) is ulpwatch.Report


def test_an_unread_report_is_immutable_like_any_other():
    with pytest.raises(FrozenInstanceError):
        ulpwatch.compare([1.0], [1.0]).passed = False


def test_threads_may_read_one_report_at_once():
    report = ulpwatch.compare(np.ones(60_000), np.ones(60_000))
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: report.stats.count, range(8))) == {60_000}


def test_remembered_checks_do_not_excuse_an_equal_value_of_the_wrong_type():
    assert ulpwatch.compare([1.0], [1.0], [{"rule": "ulp", "max": 1}])
    with pytest.raises(ulpwatch.InputError, match="expected a number, got True"):
        ulpwatch.compare([1.0], [1.0], [{"rule": "ulp", "max": True}])
