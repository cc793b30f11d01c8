"""Large tensors: the memory that they take, and the threads that scan them."""

import tracemalloc

import numpy as np
import pytest

import ulpwatch
from tests.unit.diagnose.samples import normal
from ulpwatch.diagnose.failure import Failure
from ulpwatch.diagnose.findings import diagnose
from ulpwatch.reference import Reference
from ulpwatch.rules.closeness import AllClose
from ulpwatch.scan import scanner
from ulpwatch.scan.judge import judge

RULES = [AllClose(rtol=1e-5, atol=1e-5)]


@pytest.fixture(scope="module")
def expected():
    return normal(2050, 2047)


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        (np.s_[:], "scaled"),
        (np.s_[:, 2032:], "tail"),
        (np.s_[64:128, 512:576], "tile"),
        (np.s_[:, 5::32], "periodic"),
        (([3, 700, 1500, 1999], [900, 4, 1717, 333]), "sparse"),
    ],
)
def test_a_large_tensor_is_diagnosed_in_less_memory_than_it_takes(expected, where, cause):
    actual = expected.copy()
    actual[where] *= 1.5
    failure = Failure(judge(actual, expected, RULES, {}), actual, Reference(expected, RULES, {}), None)
    tracemalloc.start()
    try:
        found = diagnose(failure, None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [finding.cause for finding in found] == [cause]
    assert peak < actual.nbytes
    assert found[0].message.startswith("In a sample of") == (cause in ("scaled", "tail", "periodic"))


def test_a_large_sample_takes_no_memory_of_its_size():
    actual, expected = (np.broadcast_to(np.float32(value), (4096, 2048)) for value in (1, 2))
    tracemalloc.start()
    report = ulpwatch.compare(actual.copy(), expected, elements_to_validate=2**22)
    peak = tracemalloc.get_traced_memory()[1] - actual.nbytes
    tracemalloc.stop()
    assert report.checks[0].failures > 2**21
    assert peak < 64 * 2**20


def test_one_bad_value_in_100_million_stays_visible_with_no_full_size_temporary():
    expected = np.broadcast_to(np.float16(1), (10_000, 10_000))
    actual = expected.copy()
    actual[6001, 4321] = 1.01
    ulpwatch.compare(
        actual[: scanner.COMPILED_FROM_ELEMENTS // 10_000 + 1],
        expected[: scanner.COMPILED_FROM_ELEMENTS // 10_000 + 1],
    )
    tracemalloc.start()
    report = ulpwatch.compare(actual, expected)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.argwhere(report.heatmap.cells > 1).tolist() == [[6001 // 64, 4321 // 64]]
    assert report.to_dict()["mismatches"][0]["index"] == [6001, 4321]
    assert peak < 32 * 2**20


@pytest.mark.parametrize("op", ["matmul", "gemm"])
@pytest.mark.parametrize("rule", ["auto", "almost_equal"])
def test_the_reference_is_computed_only_at_the_sample(op, rule):
    a = np.random.default_rng(8).standard_normal((1, 4000, 8), np.float32)
    actual = a @ a.mT
    actual[0, 0, 0] += 1
    tracemalloc.start()
    report = ulpwatch.verify(
        op, {"a": a, "b": a.mT}, actual, checks=[{"rule": rule}], elements_to_validate=500
    ).to_dict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [entry["index"] for entry in report["mismatches"]] == [[0, 0, 0]]
    assert peak < actual.nbytes / 4


@pytest.mark.parametrize("checks", [None, [{"rule": "rms", "threshold": 0}, {"rule": "pcc", "min": 1}]])
def test_figures_do_not_depend_on_the_number_of_threads(monkeypatch, checks):
    expected = np.random.default_rng(5).standard_normal(2**22 + 3)
    reports = []
    for threads in (1, 5):
        monkeypatch.setattr(scanner, "THREADS", threads)
        reports.append(ulpwatch.compare(expected.astype(np.float32), expected, checks).to_dict())
    assert reports[0] == reports[1]
