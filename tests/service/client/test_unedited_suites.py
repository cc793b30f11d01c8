"""`pytest --ulpwatch` on suites that know nothing of ulpwatch, in real pytest processes."""

import json
import re

import pytest

from tests.service.client.test_plugin import record, run_pytest

CONFTEST = """
from functools import partial
from numpy.testing import assert_allclose
close = partial(assert_allclose, atol=1e-2)
"""
SUITE = """
import sys, unittest
import numpy as np, pytest
from conftest import close
A = np.linspace(1, 2, 4096).reshape(64, 64)

def test_weak(): close(A * 1e-4, A * 1e-4)

def test_strong(monkeypatch): np.testing.assert_allclose(A, A); monkeypatch.setattr('json.dumps', None)

def test_tail():
    wrong = A.copy()
    wrong[:, -1] = 0
    close(A * 1e-4, A * 1e-4)
    close(wrong, A)

def test_expects_a_failure():
    with pytest.raises(AssertionError): close(A + 1, A)

@pytest.mark.no_ulpwatch
def test_left_out(): close(A * 1e-4, A * 1e-4)

class TestOld(unittest.TestCase):
    def test_loop(self):
        for number in range(1000): close(A[0] + (number == 700), A[0])

def test_own():
    import ulpwatch
    ulpwatch.assert_close(A, A, rtol=0.5)

def test_nothing_else_was_imported(): assert not {"torch", "triton", "httpx"} & sys.modules.keys()
"""


def run_suite(folder, *arguments):
    folder.mkdir(exist_ok=True)
    (folder / "conftest.py").write_text(CONFTEST)
    return run_pytest(folder, SUITE, "-W", "error", *arguments)


def summary(done):
    return re.search(r"= ulpwatch =+\n(.*?)\n(=|Wrote)", done.stdout, re.DOTALL)[1]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("plain"), "--ulpwatch")


def test_the_summary_ranks_the_weak_tests(plain):
    assert (plain.returncode, "2 failed, 6 passed" in plain.stdout) == (1, True), plain.stdout
    assert summary(plain).splitlines() == [
        "707 comparisons: 704 passed, 2 failed, 1 failed as expected.",
        "All zeros would pass 1 of 3 passing tests. 1 more is weak.",
        "  1. test_k.py::test_weak: all zeros would pass; it lets through an error of 50 times the values",
        "       test_k.py:7: assert_allclose(rtol=1e-07, atol=0.01) on values up to 0.0002",
        "       the largest error is 0, so rtol=5e-16, atol=0 would do",
        "  2. test_k.py::test_own: lets through an error of 50%",
        "       test_k.py:29: assert_close(rtol=0.5, atol=0) on values up to 2",
        "       the largest error is 0, so rtol=5e-16, atol=0 would do",
    ]


def test_a_failing_test_is_diagnosed(plain):
    tail, loop = re.findall(r"- ulpwatch diagnosis -+\n(.*\n.*)", plain.stdout)
    assert re.match(r"test_k.py:15: numpy.testing.assert_allclose, float64 \[64, 64\]\n.*(last|zero)", tail)
    assert loop.startswith("test_k.py:25")
    assert "interception.py" not in plain.stdout


def test_the_json_has_every_result_also_under_xdist(plain, tmp_path):
    done = run_suite(tmp_path, "--ulpwatch-json", "out/results.json", "-n", "1")
    assert (summary(done), done.stdout.count("ulpwatch diagnosis")) == (summary(plain), 2)
    written = json.loads((tmp_path / "out/results.json").read_text())
    results = {x["name"].removeprefix("test_k.py::"): x for x in written["results"]}
    assert [name for name, x in results.items() if x["status"] != "passed"] == [
        "TestOld::test_loop #33",
        "test_tail #2",
    ]
    assert [name for name, x in results.items() if not x["report"]] == ["test_expects_a_failure"]
    assert (len(results), results["test_tail #2"]["report"]["checks"][0]["failures"]) == (39, 64)
    assert [test["name"] for test in written["audit"]["tests"]] == [
        "test_k.py::test_weak",
        "test_k.py::test_own",
    ]


def test_a_green_summary_imports_neither_numpy_early_nor_the_library(tmp_path):
    source = """
import sys
assert "numpy" not in sys.modules
def test_late():
    from numpy.testing import assert_equal
    assert_equal(1.5, 1.5)
def test_after(): assert not {"pydantic", "ml_dtypes"} & sys.modules.keys()
"""
    done = run_pytest(tmp_path, source, "--ulpwatch")
    assert (done.returncode, "1 comparison: 1 passed." in done.stdout) == (0, True), done.stdout


def test_drift_shows_in_a_green_suite(server, tmp_path):
    source = """
X = np.linspace(1, 2, 100)
def test_once(): np.testing.assert_allclose(X + {0}, X, atol=3)
def test_loop():
    for n in range(50): np.testing.assert_allclose(X + n + ({0} if n == 45 else 1e-6), X + n, atol=1e-3)
"""
    for commit, error in (("a", 1e-6), ("b", 1e-4)):
        labels = "--ulpwatch-project", "green", "--ulpwatch-commit", commit, "--ulpwatch-branch", "main"
        done, run, results = record(server, tmp_path / commit, source.format(error), *labels)
        assert (done.returncode, run["status"]) == (0, "passed")
    drifted = server.get(f"/runs/{run['id']}/changes")["drifted"]
    assert sorted(change["name"] for change in drifted) == [
        "test_k.py::test_loop #33",
        "test_k.py::test_once",
    ]
    assert server.api.get(f"/results/{results['test_k.py::test_once']['id']}/heatmap.png").is_success
    assert len(server.get("/projects/green/history", case="test_k.py::test_once")["items"]) == 2
    page = server.api.get(run["url"]).text
    assert "All zeros would pass 1 of 2 passing tests." in page
    assert "<code>rtol=0.0004, atol=0</code>" in page


def test_the_demo_has_an_audit_and_a_drift(server):
    newest = server.get("/runs", project="demo-pytest")["items"][0]
    drifted = server.get(f"/runs/{newest['id']}/changes")["drifted"]
    assert (newest["status"], [x["name"] for x in drifted]) == ("passed", ["test_layers.py::test_layer_norm"])
    assert "All zeros would pass 2 of 6 passing tests." in server.api.get(newest["url"]).text
