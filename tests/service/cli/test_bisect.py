"""`ulpwatch bisect`, on real repositories."""

import html
import json
import re
import shlex

import pytest

from tests.server import ulpwatch
from tests.service.client.repositories import commit, git
from ulpwatch.cli.bisection import Outcome, regression_between
from ulpwatch.errors import InputError

SUITE = """project = "bisected"

[[cases]]
name = "square"
op = "sqr"
dims = { N = [64] }
inputs.x = { shape = ["N"] }
checks = [{ rule = "allclose", rtol = 1e-3 }]
kernel = { backend = "python", file = "kernel.py" }
"""
KERNELS = {
    "right": "def kernel(x):\n    return x * x\n",
    "drifted": "def kernel(x):\n    return x * x * 1.0001\n",
    "wrong": "def kernel(x):\n    return x * x * 2\n",
    "broken": "def kernel(x:\n",
}


def history(folder, kinds, file="kernel.py", suite=SUITE):
    files = {"suite.toml": suite} if suite else {}
    return [
        commit(folder, {**files, file: f"{KERNELS[x]}# {number}\n"}) for number, x in enumerate(kinds.split())
    ]


def bisect(folder, good, *options):
    done = ulpwatch("bisect", "suite.toml", "--good", good, "--json", *options, cwd=folder)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_commits_with_no_verdict_are_stepped_over_and_the_checkout_is_left_alone(tmp_path):
    commits = history(tmp_path, "right right broken right wrong")
    (tmp_path / "kernel.py").write_text("unsaved work")
    status, found = bisect(tmp_path, commits[0])
    assert (status, found["first_bad"], found["last_good"], found["skipped"]) == (
        0,
        commits[4],
        commits[3],
        commits[2:3],
    )
    assert (tmp_path / "kernel.py").read_text() == "unsaved work"
    assert (git(tmp_path, "rev-parse", "HEAD"), git(tmp_path, "worktree", "list").count("\n")) == (
        commits[-1],
        0,
    )


def test_a_new_case_finds_a_drift_in_what_is_built_unless_failed_builds_hide_it(tmp_path):
    commits = history(tmp_path, "right broken drifted", file="source.py", suite=None)
    (tmp_path / "suite.toml").write_text(SUITE)
    status, found = bisect(
        tmp_path,
        commits[0],
        "--case",
        "square",
        "--build",
        "! grep -q 'x:' source.py && cp source.py kernel.py",
    )
    assert (status, found["first_bad"], found["last_good"]) == (2, None, commits[0])
    assert (found["suspects"], found["skipped"]) == ([commits[2], commits[1]], [commits[1]])
    assert found["regression"].startswith("made the error")
    assert not (tmp_path / "kernel.py").exists()


def test_with_a_server_history_is_used_and_the_pages_range_narrows(server, tmp_path):
    # With no kernel, which would only take time.
    suite = 'project = "bisected"\n[[cases]]\nname = "a; b"\nexpected.values = [1]\nactual.values = [%d] # %d'
    commits = [commit(tmp_path, {"suite.toml": suite % (1 + (n > 2), n)}) for n in range(5)]
    to_server = "--server", server.url, "--data", server.data
    for number in (0, 1, 4):
        git(tmp_path, "checkout", "--detach", commits[number])
        ulpwatch("run", "suite.toml", "--branch", "main", *to_server, cwd=tmp_path)
    git(tmp_path, "checkout", "main")
    page = server.api.get(f"{server.url}/projects/bisected/history", params={"case": "a; b"}).text
    command = shlex.split(html.unescape(re.search('<code class="command">(.*?)</code>', page)[1]))
    assert command[:5] == ["ulpwatch", "bisect", "suite.toml", f"--good={commits[1]}", f"--bad={commits[4]}"]
    done = ulpwatch(*command[1:], f"--good={commits[0]}", "--data", server.data, cwd=tmp_path)
    assert f"This commit broke a; b:\n  {commits[3][:7]}" in done.stdout, done.stderr
    assert re.search(rf"good {commits[1][:7]}.* \(from the history\)", done.stderr)
    found = server.get("/projects/bisected/history", case="a; b")
    assert (found["first_bad"], found["last_good"], found["untested"]) == (commits[3], commits[2], [])
    assert "failed" in server.api.get("/projects/bisected/badge.svg").text


def outcomes(status, error=0.0):
    return {
        "case": Outcome(status, {"rmse": error, "max_abs": error} if status in ("passed", "failed") else {})
    }


@pytest.mark.parametrize(
    ("bad", "between", "mark"),
    [
        (outcomes("failed"), outcomes("crash"), "skipped"),
        (outcomes("failed"), outcomes("unchecked"), "skipped"),
        (outcomes("failed"), {}, "skipped"),
        (outcomes("crash"), outcomes("crash"), "bad"),
        (outcomes("crash"), outcomes("compile"), "skipped"),
        (outcomes("passed", 100), outcomes("passed", 9), "good"),
        (outcomes("passed", 100), outcomes("passed", 11), "bad"),
    ],
)
def test_what_counts_as_bad(bad, between, mark):
    assert regression_between(outcomes("passed", 1), bad).mark(between) == mark


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (outcomes("failed"), outcomes("failed"), "case fails at --good"),
        (outcomes("passed"), outcomes("compile"), r"no verdict \(compile\) at --bad"),
        (outcomes("passed", 1), outcomes("passed", 1.1), "every case passes at --bad too"),
    ],
)
def test_ends_that_do_not_differ_are_refused(good, bad, message):
    with pytest.raises(InputError, match=message):
        regression_between(good, bad)
