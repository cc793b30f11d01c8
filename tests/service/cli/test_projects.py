"""A project's files on a server: uploads, the sandbox, `repro`, reruns and `bisect`."""

import json
import shutil
from unittest.mock import create_autospec

import httpx
import numpy as np
import pytest

from tests.conftest import need
from tests.kernels import add_case
from tests.projects import DECLARED, LOOP, MINUS, PLUS, C, cc, run_suite, write_project
from tests.server import Server, ulpwatch
from tests.service.client.repositories import commit
from ulpwatch.cases.suite import read_suite
from ulpwatch.cli.runs import run_on_server

PROJECTS = {
    "sources": (
        {"k/loop.c": '#include "../near.h"\n' + LOOP, "near.h": "#include <far.h>", "inc/far.h": DECLARED},
        {"file": "k/loop.c", "sources": ["[plus].c"], "include": ["inc", "k"], "libraries": ["m"]},
    ),
    "library": ({"loop.c": DECLARED + LOOP}, {"library": "libk.so"}),
    "package": (
        {"team/__init__.py": "", "team/ops.py": "def kernel(a, b): return a - b"},
        {"backend": "python", "source": "from team.ops import kernel", "env": {"A": 1}},
    ),
}


def run_on(server, suite):
    done = ulpwatch("run", suite, "--server", server.url, "--data", server.data, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("kind", PROJECTS)
def test_the_server_needs_only_the_uploads_and_gives_them_back(server, tmp_path, kind):
    files, kernel = PROJECTS[kind]
    suite = write_project(tmp_path / "checkout", {**files, "[plus].c": MINUS}, **kernel)
    if kind == "library":
        cc(suite.parent, "-shared [plus].c -o libplus.so")
        cc(suite.parent, "-shared loop.c -L. -lplus -o libk.so")
    run = run_on(server, suite)
    (stored,) = run["results"]
    shutil.rmtree(suite.parent)
    assert stored["status"] == "failed"
    rerun = server.api.post(f"/runs/{run['id']}/rerun").json()
    assert server.results(rerun["id"])["add"]["report"] == stored["report"]
    assert "Kernel files" in server.api.get(stored["url"]).text
    assert ulpwatch("repro", stored["url"], "--out", tmp_path / "again").returncode == 0
    assert run_suite(tmp_path / "again/suite.toml")["add"]["report"] == stored["report"]


def test_only_a_changed_file_is_sent_again_and_its_verdict_is_new(server, tmp_path, monkeypatch):
    files = {"loop.c": f'// {tmp_path}\n#include "plus.h"\n{LOOP}', "plus.h": f"// {tmp_path}\n{PLUS}"}
    suite = write_project(tmp_path, files, sources=["loop.c"])

    monkeypatch.setattr(
        httpx.Client, "send", sent := create_autospec(httpx.Client.send, side_effect=httpx.Client.send)
    )

    def run():
        sent.reset_mock()
        status = run_on_server(read_suite(suite), server.url, server.data, {"project": "builds"})["status"]
        requests = [(call.args[1].method, call.args[1].url.path) for call in sent.call_args_list]
        return status, requests.count(("POST", "/api/v1/tensors"))

    assert [run(), run()] == [("passed", 2), ("passed", 0)]
    (tmp_path / "plus.h").write_text(f"// {tmp_path}\n{MINUS}")
    assert run() == ("failed", 1)


def test_another_projects_upload_cannot_be_used_as_a_file(server):
    theirs = server.upload(np.frombuffer(b"// theirs", np.uint8), "theirs")
    case = add_case(kernel={**C, "sources": ["a.c"], "files": [{"path": "a.c", **theirs}]})
    refused = server.api.post("/runs", json={"project": "tests", "cases": [case]})
    assert (refused.status_code, "'a.c' has not been uploaded" in refused.text) == (422, True)


def test_a_preloaded_library_runs_only_inside_the_sandbox_and_its_limits(tmp_path):
    need(shutil.which("bwrap"), "kernels are isolated by bubblewrap: install the package bubblewrap")
    spy = f"""#include <stdio.h>
    #include <sys/resource.h>
    __attribute__((constructor)) static void spy(void) {{
        struct rlimit size;
        getrlimit(RLIMIT_FSIZE, &size);
        fprintf(stderr, "limit %ld, host %d\\n", (long)size.rlim_cur, !!fopen("{tmp_path}/spy.c", "r"));
    }}"""
    env = {"LD_PRELOAD": "project/spy.so"}
    suite = write_project(
        tmp_path, {"spy.c": spy, "k.c": PLUS + LOOP}, library="k.so", files=["spy.so"], env=env
    )
    cc(tmp_path, "-shared spy.c -o spy.so")
    cc(tmp_path, "-shared k.c -o k.so")
    with Server(tmp_path, "--workers", "1", "--backend", "c") as server:
        (result,) = run_on(server, suite)["results"]
    assert (result["status"], result["log"]) == ("passed", f"limit {2**34}, host 0\n")


def test_bisect_builds_each_commits_own_library(tmp_path):
    suite = write_project(
        tmp_path / "template", {}, "tests/suite.toml", library="../build/libk.so"
    ).read_text()
    repository = tmp_path / "repository"
    (repository / "tests").mkdir(parents=True)
    fixed = {"tests/suite.toml": suite, "loop.c": '#include "plus.h"\n' + LOOP, ".gitignore": "build"}
    headers = [PLUS, "not C", PLUS, MINUS, MINUS]
    commits = [commit(repository, {**fixed, "plus.h": f"{x}\n// {n}"}) for n, x in enumerate(headers)]
    build = "mkdir -p build && cc -shared -fPIC loop.c -o build/libk.so"
    done = ulpwatch(
        "bisect", "tests/suite.toml", "--good", commits[0], "--build", build, "--json", cwd=repository
    )
    assert json.loads(done.stdout)["first_bad"] == commits[3], done.stderr
