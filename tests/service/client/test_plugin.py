"""The plugin, in real pytest processes."""

import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.server import ulpwatch as command
from tests.service.client.repositories import git

HEAD = """
import os, threading
import numpy as np, pytest, ulpwatch
A = np.arange(12, dtype=np.float32).reshape(3, 4)
def same(x=A): ulpwatch.assert_close(x, x)
"""
SUITE = """
same()

@pytest.fixture(scope="session")
def wide():
    same()
    yield
    same(A + 1)

@pytest.fixture
def narrow():
    same()

def test_several(wide, narrow):
    same()
    ulpwatch.assert_op("softmax", {"x": 0 * A}, 0 * A + 0.25, {"axis": 1})
    ulpwatch.compare(A, A)

@pytest.mark.xdist_group("g")
def test_small(wide):
    ulpwatch.assert_close(A + (A == 6), A)

def test_large(wide):
    expected = np.ones((4, 150, 300), np.float32)
    actual = expected.copy()
    actual[2, 10, 299] = 3
    ulpwatch.assert_close(actual, expected)

def test_crashes_after():
    same()
    raise RuntimeError("device lost \\0")

def test_crashes_before():
    raise RuntimeError("no launch")

@pytest.mark.xfail
def test_known():
    ulpwatch.assert_close(A + 1, A)

@pytest.mark.no_ulpwatch
def test_left_out(narrow):
    ulpwatch.assert_close(A + 1, A)

def test_subtests(subtests):
    for _ in range(2):
        with subtests.test():
            same()

@pytest.mark.parametrize("text", "ab", ids=["x" * 300 + end + "x" * 200 for end in "ab"])
def test_long(text):
    same()

def test_threads():
    for n in (1, 2, 3)[:: -1 if "PYTEST_XDIST_WORKER" in os.environ else 1]:
        thread = threading.Thread(target=same, args=[A + n])
        thread.start()
        thread.join()

def test_hook():
    with ulpwatch.CpuCompare(enabled=True).around("add", {"a": A, "b": A}, A + A):
        pass
"""


def run_pytest(folder, source, *arguments, token=""):
    folder.mkdir(exist_ok=True)
    (folder / "pytest.ini").write_text("[pytest]")
    (folder / "test_k.py").write_text(source)
    plugins = ["-p", "ulpwatch.pytest_plugin", "-p", "xdist.plugin"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment |= {"ULPWATCH_TOKEN": token, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    program = [sys.executable, "-m", "pytest", "-q", *plugins, *arguments]
    return subprocess.run(program, cwd=folder, env=environment, capture_output=True, text=True)


def record(server, folder, source, *arguments):
    done = run_pytest(folder, HEAD + source, "--ulpwatch-server", server.url, *arguments, token=server.token)
    runs = re.findall(rf"{server.url}/runs/(\d+)", done.stdout)
    assert len(runs) == 1, done.stdout + done.stderr
    return done, server.get(f"/runs/{runs[0]}"), server.results(runs[0])


def statuses(results):
    return {name.removeprefix("test_k.py::"): result["status"] for name, result in results.items()}


@pytest.fixture(scope="module")
def recorded(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite") / "my kernels"
    return record(server, folder, SUITE, "--ulpwatch-commit", "abc", "--ulpwatch-device", "sim")


def test_every_comparison_lands_once_in_one_run(recorded):
    done, run, results = recorded
    assert done.returncode == 1
    assert (run["project"], run["commit"], run["device"]) == ("my-kernels", "abc", "sim")
    found = statuses(results)
    assert [len(name) for name in results if "test_long" in name] == [300, 300]
    passed = ["test_k.py", "wide", "wide #2", "test_several::narrow", "test_hook"]
    passed += [f"test_{name}{n}" for name in ("several", "threads") for n in ("", " #2", " #3")]
    assert {name: status for name, status in found.items() if "test_long" not in name} == {
        **dict.fromkeys([*passed, "test_subtests", "test_subtests #2"], "passed"),
        **dict.fromkeys(["test_small", "test_large", "test_known"], "failed"),
        **dict.fromkeys(["test_crashes_after", "test_crashes_before"], "error"),
    }
    assert results["test_k.py::test_crashes_before"]["error"]["message"].startswith("RuntimeError: no launch")
    softmax = results["test_k.py::test_several #2"]
    assert (softmax["op"], softmax["params"]) == ("softmax", {"axis": 1})


def test_the_evidence_travels(server, recorded):
    small, large = (f"/results/{recorded[2][f'test_k.py::test_{size}']['id']}" for size in ("small", "large"))
    assert np.load(io.BytesIO(server.api.get(f"{small}/tensors/actual").content))[1].tolist() == [4, 5, 7, 7]
    window = server.get(f"{large}/elements")
    assert window["actual"][310 - window["row"]][299 - window["col"]] == 3
    assert window["note"] == "Only rows 302 to 317 and columns 284 to 299 were kept."
    for result in recorded[2].values():
        pictured = server.api.get(f"/results/{result['id']}/heatmap.png?size=16").is_success
        assert pictured == (result["status"] != "error")


def test_xdist_gives_the_same_results(server, recorded, tmp_path):
    _, _, results = record(server, tmp_path, SUITE, "-n", "2", "--dist", "loadgroup")
    assert [(name, x["status"], x["digests"]) for name, x in results.items()] == [
        (name, x["status"], x["digests"]) for name, x in recorded[2].items()
    ]


@pytest.mark.parametrize(
    ("ending", "arguments", "code", "expected"),
    [
        ("raise KeyboardInterrupt", [], 2, {"test_b": "passed", "pytest session": "error"}),
        ("pytest.exit('enough', 0)", [], 0, {"test_b": "passed", "pytest session": "error"}),
        ("os._exit(1)", ["-n", "1"], 1, {"test_b": "error"}),
    ],
)
def test_a_session_that_is_cut_short_does_not_pass(server, tmp_path, ending, arguments, code, expected):
    source = f"def test_a(): same()\ndef test_b(): same(); {ending}"
    done, run, results = record(server, tmp_path, source, *arguments)
    assert (done.returncode, run["status"]) == (code, "error")
    assert statuses(results) == {"test_a": "passed", **expected}


def test_only_a_raises_block_makes_a_failed_comparison_no_failure(server, tmp_path):
    source = """
import unittest
def wrong(): ulpwatch.assert_close(A + 1, A)
def test_raises():
    with pytest.raises(AssertionError, match="FAILED"): wrong()
    pytest.raises(Exception, wrong)
    with unittest.TestCase().assertRaises(AssertionError): assert ulpwatch.compare(A + 1, A)
def test_caught():
    try: wrong()
    except AssertionError: pass
def test_another_error():
    with pytest.raises(KeyError): ulpwatch.compare(A + 1, A); {}[0]
def test_another_message():
    with pytest.raises(AssertionError, match="shape"): wrong()
def test_did_not_raise():
    with pytest.raises(AssertionError): same()
"""
    _, _, results = record(server, tmp_path, source)
    assert statuses(results) == {
        **dict.fromkeys(["test_raises", "test_raises #2", "test_raises #3"], "passed"),
        **dict.fromkeys(["test_caught", "test_another_error", "test_another_message"], "failed"),
        "test_did_not_raise": "error",
    }
    tolerated = [name for name, result in results.items() if '"tolerated"' in json.dumps(result["report"])]
    assert tolerated == ["test_k.py::test_another_error", "test_k.py::test_caught"]


class Repository:
    """Each push commits the tests to main, and runs them."""

    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        git(self.folder, "init", "--initial-branch=main")
        (folder / ".gitignore").write_text("__pycache__\n.pytest_cache\npytest.ini")

    def push(self, source, *arguments):
        (self.folder / "test_k.py").write_text(HEAD + source)
        git(self.folder, "add", ".")
        git(self.folder, "commit", "--allow-empty", "--message=change")
        _, run, results = record(self.server, self.folder, source, *arguments)
        self.project = run["project"]
        return statuses(results), self.server.get(f"/runs/{run['id']}/changes")

    @property
    def badge(self):
        return re.search(
            "<title>.*: (.*)</title>", self.server.api.get(f"/projects/{self.project}/badge.svg").text
        )[1]


def names(changes, kind):
    return sorted(change["name"].removeprefix("test_k.py::") for change in changes[kind])


def test_a_test_has_one_history_whatever_made_it_fail(server, tmp_path):
    repository = Repository(server, tmp_path)
    tests = "def test_a(): same(); assert {0}\ndef test_plain(): assert {0}\ndef test_other(): pass\n"
    assert repository.push(tests.format(1))[0] == {"test_a": "passed"}
    found, changes = repository.push(tests.format(0))
    assert found == {"test_a": "error", "test_plain": "error"}
    assert (names(changes, "new_failures"), changes["redefined"]) == (["test_a", "test_plain"], [])
    assert repository.push("import no_such_module")[0] == {"test_k.py": "error", "pytest session": "error"}
    assert repository.badge != "passed"
    found, changes = repository.push(tests.format(1), "-n", "1")
    assert found == dict.fromkeys(["test_a", "test_plain", "test_k.py", "pytest session"], "passed")
    assert names(changes, "fixed") == ["pytest session", "test_a", "test_k.py", "test_plain"]
    assert repository.badge == "passed"


def test_a_fix_shows_though_the_session_compares_nothing(server, tmp_path):
    repository = Repository(server, tmp_path)
    repository.push("def test_a(): assert 0")
    assert repository.push("def test_a(): assert 1")[0] == {"test_a": "passed"}
    done = run_pytest(
        tmp_path,
        "def test_b(): pass",
        "--ulpwatch-server",
        server.url,
        "--ulpwatch-project",
        "none",
        token=server.token,
    )
    assert "no run was posted" in done.stdout
    assert server.api.get("/projects/none").status_code == 404


def test_xfail_makes_a_failure_known_for_as_long_as_the_mark_is_there(server, tmp_path):
    repository = Repository(server, tmp_path)
    tests = (
        "{0}\ndef test_a(): ulpwatch.assert_close(A + {1}, A)\n{0}\ndef test_b(): same(); assert not {1}\n"
    )
    repository.push(tests.format("", 0))
    found, changes = repository.push(tests.format("@pytest.mark.xfail(reason='bug 7')", 1))
    assert (found, changes["gate"]["new"]) == ({"test_a": "failed", "test_b": "error"}, "passed")
    assert [x["acknowledgement"]["note"] for x in changes["new_failures"]] == ["xfail: bug 7"] * 2
    changes = repository.push(tests.format("", 1))[1]
    assert [change["acknowledgement"] for change in changes["still_failing"]] == [None, None]


def test_a_deleted_test_leaves_the_branch_but_a_deselected_one_does_not(server, tmp_path):
    repository, kept = Repository(server, tmp_path), "def test_b(): same()\n"
    both = kept + "def test_a(): ulpwatch.assert_close(A + 1, A)"
    repository.push(both)
    repository.push(both, "-k", "test_b", "-n", "1")
    assert repository.badge == "failed"
    repository.push(kept)
    assert repository.badge == "passed"


def test_deleting_a_failing_comparison_is_no_fix(server, tmp_path):
    repository = Repository(server, tmp_path)
    repository.push("def test_a(): ulpwatch.assert_close(A + 1, A)\ndef test_b(): same()")
    found, changes = repository.push("def test_a(): pass\ndef test_b(): same()")
    assert (found, changes["fixed"]) == ({"test_b": "passed"}, [])


def test_a_suite_that_clears_the_environment_is_still_posted(server, tmp_path):
    _, run, _ = record(server, tmp_path, 'def test_a(): same(); del os.environ["ULPWATCH_TOKEN"]')
    assert run["status"] == "passed"


@pytest.mark.parametrize("trouble", ["down", "refusing"])
def test_a_run_that_cannot_be_posted_is_saved(server, tmp_path, trouble):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}" if trouble == "down" else server.url
        options = "--ulpwatch-server", url, "--ulpwatch-branch", "topic"
        done = run_pytest(tmp_path, HEAD + "def test_a(): same()", *options, token="wrong")
    assert done.returncode == 0
    (line,) = re.findall(r"^ulpwatch import .*", done.stdout, re.MULTILINE)
    arguments = [*shlex.split(line.replace(url, server.url))[1:], "--data", server.data, "--json"]
    imported = json.loads(command(*arguments).stdout)
    assert [(x["name"], x["status"]) for x in imported["results"]] == [("test_k.py::test_a", "passed")]
    assert server.get(f"/runs/{imported['id']}")["branch"] == "topic"


def test_unused_it_imports_nothing_heavy(tmp_path):
    source = """
import sys
def test_modules():
    assert "ulpwatch.pytest_plugin" in sys.modules
    assert not {"numpy", "pydantic", "httpx"} & sys.modules.keys()
"""
    done = run_pytest(tmp_path, source)
    assert (done.returncode, "ulpwatch" in done.stdout) == (0, False), done.stdout
