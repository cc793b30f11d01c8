import json
import socket
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.server import ROOT, ulpwatch
from tests.service.client.repositories import commit, git

DEMO_FAILURES = {
    "bug-gemm-tail-tile[N=111]",
    "bug-gemm-half-accumulator",
    "bug-gemm-full-tile-store",
    "bug-softmax-no-maximum",
    "bug-rms-norm-past-the-end",
    "bug-pad-off-by-one",
    "bug-rms-norm-backward",
}
SUITE = """project = "files"

[[cases]]
name = "doubled"
op = "add"
dims = { N = 3 }
inputs.a = { file = "x.npy" }
inputs.b = { file = "x.bin", dtype = "float32", shape = ["N"] }
kernel = { backend = "python", file = "add.py" }

[[cases]]
name = "elsewhere"
actual = { file = "x.npy" }
expected = { values = [1, 2, inf] }
"""


@pytest.fixture
def suite(tmp_path):
    values = np.float32([1, 2, np.inf])
    np.save(tmp_path / "x.npy", values)
    values.tofile(tmp_path / "x.bin")
    (tmp_path / "add.py").write_text("def kernel(a, b):\n    return a + b\n")
    (tmp_path / "suite.toml").write_text(SUITE)
    return tmp_path / "suite.toml"


def run_json(*arguments, **options):
    done = ulpwatch("run", *arguments, "--json", **options)
    assert done.stdout, done.stderr
    return done.returncode, {result["name"]: result for result in json.loads(done.stdout)["results"]}


def test_the_demo_fails_its_bugs_and_nothing_else_here_as_on_the_server(server):
    status, here = run_json(ROOT / "examples" / "demo.toml")
    assert status == 1
    assert {
        name: result["status"] for name, result in here.items() if result["status"] != "passed"
    } == dict.fromkeys(DEMO_FAILURES, "failed")
    assert here["bug-gemm-tail-tile[N=111]"]["report"]["checks"][0]["failures"] == 96 * 15
    there = server.results(server.demo_run)
    assert {name: result["report"] for name, result in there.items()} == {
        name: result["report"] for name, result in here.items()
    }


def test_the_four_ggml_padding_cases_pass_through_the_service(server):
    arguments = "--server", server.url, "--data", server.data, "--commit", "abc123", "--branch", "main"
    status, results = run_json(ROOT / "examples" / "ggml_padding.toml", *arguments)
    assert (status, [result["status"] for result in results.values()]) == (0, ["passed"] * 4)
    run = server.get(f"/runs/{results['ggml-test-4']['run_id']}")
    assert (run["project"], run["commit"], run["branch"]) == ("ggml-padding", "abc123", "main")


def test_files_beside_a_suite_reach_the_server(server, suite):
    status, here = run_json(suite)
    _, there = run_json(suite, env={"ULPWATCH_SERVER": server.url, "ULPWATCH_TOKEN": server.token})
    assert status == 0
    assert [result["report"] for result in there.values()] == [result["report"] for result in here.values()]
    assert [result["device"] for result in there.values()] == ["python", "external"]


def test_a_suite_saved_on_windows_runs(suite):
    suite.write_bytes(SUITE.replace("\n", "\r\n").replace('"add"', '"Add"').encode("utf-8-sig"))
    assert run_json(suite)[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dims", "dimms", "cases[0].dimms: unknown key 'dimms'. Did you mean 'dims'?"),
        ("[[cases]]", "[[case]]", "unknown key 'case'"),
        ('op = "add"', "op = add", "line 5"),
        ("add.py", "absent.py", "cases[0].kernel.file: cannot read"),
        ("N = 3", "N = 4", "truncated"),
        ("[1, 2, inf]", "[1, 2]", "shapes must be equal"),
    ],
)
def test_a_bad_suite_exits_2_and_stores_nothing(server, suite, old, new, message):
    suite.write_text(SUITE.replace(old, new))
    for where in ([], ["--server", server.url, "--data", server.data, "--project", "refused"]):
        done = ulpwatch("run", suite, *where)
        assert (done.returncode, done.stdout) == (2, "")
        assert message in done.stderr
    assert server.sql("SELECT * FROM projects WHERE name = 'refused'") == []


def test_a_bad_label_uploads_nothing(server, suite):
    done = ulpwatch(
        "run", suite, "--server", server.url, "--data", server.data, "--project", "label", "--branch", "a\nb"
    )
    assert (done.returncode, server.sql("SELECT * FROM projects WHERE name = 'label'")) == (2, [])


def test_any_name_prints_in_an_ascii_locale(suite):
    suite.write_text(SUITE.replace("doubled", "\N{GREEK SMALL LETTER ALPHA}"), encoding="utf-8")
    assert ulpwatch("run", suite, env={"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_an_erring_kernel_exits_2_with_its_message(suite):
    suite.with_name("add.py").write_text("def kernel(a, b):\n    raise ValueError('\\x1b[2Jno')\n")
    done = ulpwatch("run", suite)
    assert done.returncode == 2
    assert "ValueError: [2Jno" in done.stdout


def test_a_wrong_token_or_no_server_exits_2(server, suite):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        for url, message in (
            (server.url, "401: This token is not valid"),
            (closed, "cannot reach the server"),
        ):
            done = ulpwatch("run", suite, "--server", url, env={"ULPWATCH_TOKEN": "wrong"})
            assert (done.returncode, "Traceback" in done.stderr) == (2, False)
            assert message in done.stderr


def literal_suite(**actuals):
    case = '[[cases]]\nname = "{}"\nactual = {{ values = [{}] }}\nexpected = {{ values = [1.0] }}\n'
    return {"suite.toml": 'project = "gated"\n' + "".join(case.format(*x) for x in actuals.items())}


def test_a_branch_is_gated_on_what_it_broke_since_it_left_main(server, tmp_path):
    def run(*arguments):
        env = {"ULPWATCH_SERVER": server.url, "ULPWATCH_TOKEN": server.token, "CI": ""}
        env["GITHUB_STEP_SUMMARY"] = str(tmp_path / "summary.md")
        return ulpwatch("run", tmp_path / "suite.toml", *arguments, env=env)

    main = commit(tmp_path, literal_suite(old=2.0, new=1.0))
    assert run("--gate", "new").returncode == 1

    git(tmp_path, "switch", "-c", "feature")
    commit(tmp_path, {"README": ""})
    done = run("--gate", "new")
    assert done.returncode == 0
    for part in (f"Against the baseline, {main[:10]} on main", "Still failing (1)", "The gate passes"):
        assert part in done.stdout
    assert "The gate passes" in (tmp_path / "summary.md").read_text()

    (tmp_path / "suite.toml").write_text(literal_suite(old=2.0, new=3.0)["suite.toml"])
    done = run("--gate", "NEW", "--json", "--junit", tmp_path / "junit.xml")
    finished = json.loads(done.stdout)
    assert (done.returncode, [x["name"] for x in finished["changes"]["new_failures"]]) == (1, ["new"])
    assert (server.get(f"/runs/{finished['id']}")["commit"], "uncommitted" in done.stderr) == (None, True)
    assert finished["results"][0]["url"] in ElementTree.parse(tmp_path / "junit.xml").findtext(".//failure")

    git(tmp_path, "restore", "suite.toml")
    done = run("--no-detect", "--json")
    assert (done.returncode, server.get(f"/runs/{json.loads(done.stdout)['id']}")["commit"]) == (1, None)


def test_a_run_that_dies_leaves_no_earlier_green_report(suite):
    report = suite.with_name("junit.xml")
    unwritable = {"GITHUB_STEP_SUMMARY": str(suite.parent)}
    assert ulpwatch("run", suite, "--junit", report, env=unwritable).returncode == 0
    assert [ElementTree.parse(report).getroot().get(key) for key in ("tests", "errors")] == ["2", "0"]
    done = ulpwatch("run", suite, "--junit", report, "--gate", "new")
    assert (done.returncode, "needs --server" in done.stderr) == (2, True)
    assert ElementTree.parse(report).getroot().get("errors") == "1"


@pytest.mark.parametrize("place", ["here", "server", "gate"])
def test_a_case_that_could_not_have_failed_keeps_the_run_from_passing(place, server, tmp_path):
    (tmp_path / "suite.toml").write_text(f"""project = "vacuous-{place}"
[[cases]]
name = "zeros"
op = "sum"
precision = {{ accumulate = "bfloat16" }}
inputs.x = {{ shape = [4, 8192], offset = 1 }}
kernel = {{ backend = "python", source = "def kernel(x): return 0 * x[:, 0]" }}
[[cases]]
name = "right"
actual = {{ values = [1] }}
expected = {{ values = [1] }}
""")
    options = [] if place == "here" else ["--server", server.url, "--data", server.data]
    options += ["--gate", "new"] if place == "gate" else []
    code, results = run_json(
        tmp_path / "suite.toml", *options, "--junit", tmp_path / "junit.xml", cwd=tmp_path
    )
    assert (code, results["zeros"]["status"], results["zeros"]["error"]) == (2, "unchecked", None)
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"
    if place == "server":
        assert "1 case could not have failed" in server.api.get(f"{server.url}/projects/vacuous-server").text
        assert "passed" not in server.api.get("/projects/vacuous-server/badge.svg").text
