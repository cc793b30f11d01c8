"""`make gpu`, on its stand-ins."""

import subprocess
import sys
from importlib.util import find_spec

from tests.conftest import need
from tests.server import ROOT
from tests.slow.gpu_rows import dies, hangs, passes


def test_every_row_gets_its_expected_verdict_and_says_where_it_ran(torch):
    need(all(map(find_spec, ["triton", "mmasim", "cuda"])), "the stand-ins need: make oracles backends")
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--cpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    ran = [row for row in rows if row[3] != "not run"]
    assert len(ran) == len(rows) - 1 > 90
    for what, place, _, verdict, _, expected in ran:
        judged = "failed" if what.startswith("FAULT") else "passed"
        assert (verdict, expected) == ("compiled" if "CUDA example" in what else judged, "yes")
        assert place.startswith("stand-in: ")


def test_a_row_that_dies_or_hangs_stops_no_other_and_a_fault_that_passes_is_a_surprise(torch, monkeypatch):
    from benchmarks.gpu import judge
    from benchmarks.gpu.row import Machine, Row, since

    rows = [
        Row("dies", dies),
        Row("new", dies, architectures=since(90)),
        Row("missed", passes, is_fault=True),
    ]
    outcomes = list(judge.outcomes(Machine(80, "A100", small=True), rows))
    assert [outcome.verdict for outcome in outcomes] == ["error", "not run", "passed"]
    assert list(map(judge.Outcome.is_expected, outcomes, rows)) == [False, True, False]
    late = judge.outcomes(Machine(80, "A100", small=True), rows[2:], deadline=0)
    assert [outcome.verdict for outcome in late] == ["error"]
    monkeypatch.setattr(judge, "ROW_TIMEOUT_S", 0.1)
    (outcome,) = judge.outcomes(Machine(80, "A100", small=True), [Row("hangs", hangs)])
    assert "still running" in outcome.detail
