import json

import ml_dtypes
import numpy as np
import pytest

import ulpwatch
from ulpwatch import api
from ulpwatch.cases.reported import ReportedCase, check_evidence
from ulpwatch.client.reporting import Reporter, round_up_cells, split_into_runs
from ulpwatch.pytest_plugin.results import SessionResults


def test_a_rerun_hides_no_earlier_attempt():
    results = SessionResults()
    for name, status in [("t\n\ud800", "failed"), ("t\n\ud800", "passed"), ("t\n\ud800 #repeat 2", "passed")]:
        entry = {"case": {"name": name, "status": status}, "status": status, "shared": False}
        results.add(json.dumps({"cases": [entry], "counts": {}, "audit": None}), "t")
    assert [(case["name"], case["status"]) for case in results.cases()] == [
        (r"t\n\ud800", "failed"),
        (r"t\n\ud800 #repeat 2", "passed"),
        (r"t\n\ud800 #repeat 2 #repeat 2", "passed"),
    ]


@pytest.mark.parametrize(("count", "length"), [(20_001, 1), (4000, 9000)])
def test_what_one_run_cannot_hold_is_split_with_the_failures_last(count, length):
    cases = [
        {"name": str(n), "status": "passed" if n else "failed", "message": "x" * length} for n in range(count)
    ]
    runs = split_into_runs({"project": "p"}, cases, "key")
    assert len({run["idempotency_key"] for run in runs}) == 2
    assert all(len(run["cases"]) <= 20_000 and len(json.dumps(run)) < 2**25 for run in runs)
    assert sorted((x for run in runs for x in run["cases"]), key=lambda x: int(x["name"])) == cases
    assert cases[0] in runs[-1]["cases"]


def test_a_report_that_the_server_would_refuse_keeps_its_verdict(monkeypatch):
    cases, reporter = [], Reporter(0)
    monkeypatch.setattr(api, "OBSERVERS", [lambda made: cases.append(reporter.case_of(made))])
    ulpwatch.compare(np.ones((1,) * 17), np.zeros((1,) * 17))
    assert (cases[0]["status"], "at most 16 dimensions" in cases[0]["message"]) == ("failed", True)


def test_rounding_changes_no_cell_s_verdict():
    single = np.finfo(np.float32)
    cells = np.float32([0, single.tiny, 0.99, 1, 1 + single.eps, single.max, np.inf, np.nan])
    expected = [0, single.tiny, 1, 1, 1.25, 1.75 * 2.0**127, np.inf, np.nan]
    np.testing.assert_array_equal(round_up_cells(cells).astype(np.float64), expected)


@pytest.mark.parametrize("budget", [0, 2**23])
def test_every_kind_of_comparison_becomes_a_valid_case(monkeypatch, budget):
    cases, reporter = [], Reporter(budget)
    monkeypatch.setattr(api, "OBSERVERS", [lambda made: cases.append(reporter.case_of(made))])
    x = np.random.default_rng(0).normal(size=(40, 70)).astype(np.float32)
    for actual in (
        x,
        x.T,
        x.ravel(),
        x[0, 0],
        x[:0],
        x.astype(">f4"),
        x * 1j,
        x > 0,
        x.astype(ml_dtypes.bfloat16),
    ):
        ulpwatch.compare(actual, np.ones(actual.shape))
    for selection in ({"elements_to_validate": 0}, {"elements_to_validate": 9}, {"print_max": 2}):
        ulpwatch.compare(x, np.full_like(x, np.nan), **selection)
    huge = np.array([1.7e308 + 1.7e308j, 1])
    ulpwatch.compare(huge, -huge)
    ulpwatch.verify("add", [{"a": x, "b": x}] * 2, [x + x, x])
    ulpwatch.verify("matmul", {"a": x, "b": x.T}, x @ x.T, checks=[{"rule": "tosa_dot_v1"}])
    parsed = [ReportedCase.parse({"name": "x", **case}) for case in cases]
    check_evidence(parsed)
    assert [case.message for case in parsed] == [None] * 15
    assert parsed[0].evidence[""].actual.shape == ([40, 70] if budget else [16, 16])
