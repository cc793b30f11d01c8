"""How often the compiler is called."""

import os
import tempfile
from collections import Counter

import pytest

from tests.kernels import add_case, run_all
from tests.server import Server, wait_for

SWEEP = {"M": list(range(1, 21)), "N": 3}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Counts compilations by their -DKERNEL flag. Each is slow enough for another slot to want it too."""
    compiler, log = tmp_path / "counting-cc", tmp_path / "calls"
    note = f'for word; do case $word in -DKERNEL=*) echo "${{word#*=}}" >> {log}; sleep 0.3; esac; done'
    compiler.write_text(f'#!/bin/sh\n{note}\nexec {os.environ.get("CC", "cc")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    return lambda: Counter(log.read_text().split())


def alternating(**changes):
    endings = {"right": "", "wrong": "out[0] += 1;", "broken": "no C at all"}
    return [
        add_case(f"{kind}-{turn}", after, flags=[f"-DKERNEL={kind}"], **changes)
        for turn in range(2)
        for kind, after in endings.items()
    ]


def test_a_kernel_that_comes_again_is_not_compiled_again(calls, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    results = run_all(*alternating())
    assert [result["status"] for result in results] == ["passed", "failed", "error"] * 2
    assert results[2]["error"] == results[5]["error"]
    assert results[0]["environment"] == results[3]["environment"]
    assert calls() == {"right": 1, "wrong": 1, "broken": 1}
    assert list(scratch.iterdir()) == []


def test_slots_compile_once_for_a_run_and_again_for_the_next(calls, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    header = tmp_path / "bias.h"
    header.write_text("#define BIAS 0")
    biased = add_case("biased", "out[0] += BIAS;", flags=["-include", str(header), "-DKERNEL=biased"])
    # The compiler could not write its count from a sandbox.
    arguments = "--backend", "c", "--workers", "3", "--no-sandbox"
    with Server(tmp_path, *arguments, env={"TMPDIR": str(scratch)}) as server:
        results = server.results(server.submit(*alternating(dims=SWEEP), biased))
        assert Counter(x["status"] for x in results.values()) == {"passed": 41, "failed": 40, "error": 40}
        assert calls() == {"right": 1, "wrong": 1, "broken": 1, "biased": 1}
        header.write_text("#define BIAS 1")
        assert server.verify(biased)["status"] == "failed"
        (builds,) = scratch.glob("*/builds")
        wait_for(lambda: not list(builds.iterdir()), "the builds of finished runs to go")
