"""`ulpwatch bisect`, on real repositories."""

import html
import json
import re
import shlex
import signal
import subprocess
import tomllib
from types import SimpleNamespace

import pytest

from tests.server import ULPWATCH, ulpwatch
from tests.service.client.repositories import commit, git, graph
from ulpwatch.cli import bisection
from ulpwatch.cli.bisection import regression_between
from ulpwatch.cli.commit_runs import Outcome
from ulpwatch.client.worktree import Worktree, temporary_worktree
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
    # A case that is not committed yet is an experiment.
    (tmp_path / "suite.toml").write_text(suite.replace("a; b", "new") % (2, 0))
    done = ulpwatch("bisect", "suite.toml", "--good", commits[0], "--case", "new", *to_server, cwd=tmp_path)
    assert "new fails at --good" in done.stderr
    assert server.get("/projects/bisected/history", case="new")["items"] == []


def test_with_a_server_a_commit_whose_case_cannot_be_planned_is_stepped_over(server, tmp_path):
    suite = 'project = "unplanned"\n[[cases]]\nname = "a"\nexpected.values = [1]\nactual.values = %s # %d'
    # In the very middle, so that the search must try it.
    values = ["[1]", "[1]", "[1, 1]", "[1]", "[2]"]
    commits = [commit(tmp_path, {"suite.toml": suite % (x, n)}) for n, x in enumerate(values)]
    _, found = bisect(tmp_path, commits[0], "--server", server.url, "--data", server.data)
    assert (found["first_bad"], found["skipped"]) == (commits[4], [commits[2]])


def test_a_header_that_several_cases_share_is_read_again_at_each_commit(tmp_path):
    case = """[[cases]]
name = "%s"
op = "sqr"
inputs.x = { shape = [4] }
kernel = { backend = "c", file = "k.c", entry = "kernel", args = ["x", "out"] }
"""
    source = '#include "k.h"\nvoid kernel(float *x, float *o) { for (int i = 0; i < 4; i++) o[i] = F(x[i]); }'
    files = {"suite.toml": case % "a" + case % "b", "k.c": source}
    headers = [f"#define F(x) x * x{end}" for end in ("", " * 2", " * 3")]
    commits = [commit(tmp_path, {**files, "k.h": header}) for header in headers]
    _, found = bisect(tmp_path, commits[0])
    assert (found["first_bad"], found["last_good"]) == (commits[1], commits[0])


def test_cases_and_points_that_came_later_hinder_nothing_and_each_case_has_its_own_culprit(tmp_path):
    case = '[[cases]]\nname = "%s"\ndtype = %s\nexpected.values = [1]\nactual.%s\n'
    one, two, right, wrong = '["float32"]', '["float32", "float16"]', "values = [1]", "values = [2]"
    new = case % ("new", '"float32"', 'file = "new.csv"')
    good = commit(tmp_path, {"suite.toml": case % ("a", one, right) + case % ("b", one, right)})
    culprit = commit(tmp_path, {"suite.toml": case % ("a", one, wrong) + case % ("b", one, right)})
    suite = case % ("a", two, wrong) + case % ("b", one, wrong) + new
    commit(tmp_path, {"suite.toml": suite, "new.csv": "1\n"})
    _, found = bisect(tmp_path, good)
    assert (found["first_bad"], found["case_changed"]) == (culprit, True)
    assert (found["regression"], found["other_cases"]) == ("broke a[dtype=float32]", ["b[dtype=float32]"])


def test_submodules_follow_the_commit_and_keep_no_build_products(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    commit(inner, {"kernel.c": "old"})
    (tmp_path / ".gitmodules").touch()
    git(tmp_path, "init")
    git(tmp_path, "add", "inner")
    old = commit(tmp_path, {"a": "1"})
    commit(inner, {"kernel.c": "new"})
    git(tmp_path, "add", "inner")
    new = commit(tmp_path, {"a": "2"})
    with temporary_worktree(tmp_path, new) as worktree:
        for at, text in ((new, "new"), (old, "old")):
            worktree.switch(at)
            assert {x.name: x.read_text() for x in worktree.root.glob("inner/kernel.*")} == {"kernel.c": text}
            (worktree.root / "inner/kernel.so").touch()
    assert (inner / "kernel.c").read_text() == "new"


def test_a_cancelled_job_leaves_no_worktree(tmp_path):
    good = history(tmp_path, "right wrong")[0]
    command = [ULPWATCH, "bisect", "suite.toml", "--good", good, "--build", "echo building; exec sleep 60"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert "building\n" in process.stderr
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, git(tmp_path, "worktree", "list").count("\n")) == (130, 0)


def test_the_pages_command_covers_a_drift_and_starts_from_no_commit_that_did_not_compile(server):
    kinds, commands = ["right", "drifted", "broken", "wrong"], []
    for number, kind in enumerate(kinds):
        case = tomllib.loads(SUITE)["cases"][0] | {"dims": {"N": 64}}
        case["kernel"] = {"backend": "python", "source": KERNELS[kind]}
        labels = {"commit": kind, "branch": "main", "ancestors": kinds[:number][::-1], "suite": "s.toml"}
        server.results(server.submit(case, project="blamed", **labels))
        page = server.api.get(f"{server.url}/projects/blamed/history", params={"case": "square"}).text
        commands += re.findall('<code class="command">(.*?)(?: --case|</code>)', page)
    assert commands == [
        "ulpwatch bisect s.toml --good=right --bad=drifted",
        "git bisect start broken drifted",
        "ulpwatch bisect s.toml --good=drifted --bad=wrong",
    ]


# A letter for each commit. A and B are two faults, `~` has drifted, and `?` does not compile.
STATES = {
    ".": ("passed", 1),
    "~": ("passed", 100),
    "A": ("failed", 1e4),
    "B": ("failed", 1e6),
    "?": ("compile",),
}


@pytest.mark.parametrize(
    ("states", "merges", "good", "known", "suspects"),
    [
        # A fault that was fixed is not the one sought, nor a drift.
        ("..AAA..B", {}, 0, "", [7]),
        ("..AAA.~~", {}, 0, "", [6]),
        (".AAABB", {}, 0, "", [1]),
        (".AAAA.AA", {}, 0, " A A . A", [6]),
        # The history is wrong about a commit.
        ("..AAAA", {}, 0, "   .", [2]),
        ("....AA", {}, 0, " A", [4]),
        # A branch from before an older fix fails throughout, and is innocent.
        ("AAAAAA..A", {6: [0], 7: [6, 5]}, 6, "", [8]),
        ("A?AAAA..A", {6: [0], 7: [6, 5]}, 6, "", [8]),
        ("?AAAAA..A", {6: [0], 7: [6, 5]}, 6, "", [8]),
        # One branch had a fault, which the merge left out.
        (".AAA.BB", {4: [0], 6: [3, 5]}, 0, "", [5]),
        # The fault came on a branch, or by the merge itself.
        ("..AA.AA", {4: [0], 5: [4, 3]}, 4, "", [2]),
        (".....AA", {4: [0], 5: [4, 3]}, 0, "", [5]),
        ("..??A", {}, 0, "", [4, 2, 3]),
    ],
)
def test_who_is_blamed(tmp_path, states, merges, good, known, suspects):
    commits = graph(tmp_path, [merges.get(n, [n - 1] if n else []) for n in range(len(states))])

    def run(commit, _):
        return outcomes(*STATES[states[commits.index(commit)]])

    told = {at: outcomes(*STATES[x]) for at, x in zip(commits, known, strict=False) if x != " "}
    tester = SimpleNamespace(
        worktree=Worktree(tmp_path, tmp_path), run=run, run_bad_end=run, history=lambda _: told
    )
    found = bisection.bisect(tester, commits[good], commits[-1], None)
    assert sorted(map(commits.index, found["suspects"])) == sorted(suspects)
    assert states[commits.index(found["last_good"])] == "."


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
        (outcomes("passed", 100), outcomes("failed", 1e4), "skipped"),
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
