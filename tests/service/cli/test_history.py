import csv
import io
import json

import pytest

from tests.server import ulpwatch
from ulpwatch.cli.options import choose_project
from ulpwatch.client.http import Client
from ulpwatch.errors import InputError

PROJECT = "cli-history"
CASE = "=SUM(A1) [bold]n[/bold]"
# c4 is never tested.
ERRORS = {"c1": 2**-20, "c2": 2**-12, "c3": 2**-12, "c5": 0.5, "c6": 0.5}


def post(server, commit, error, name=CASE, project=PROJECT, atol=0.01):
    number = int(commit[1:])
    case = {
        "name": name,
        "actual": {"values": [1 - error] * 64},
        "expected": {"values": [1.0] * 64},
        "checks": [{"rule": "allclose", "atol": atol, "rtol": 0}],
    }
    labels = {
        "commit": commit,
        "ancestors": [f"c{earlier}" for earlier in range(number - 1, 0, -1)],
        "committed_at": f"2025-03-{number:02}T12:30:00Z",
    }
    return server.results(server.submit(case, project=project, branch="main", **labels))[name]


@pytest.fixture(scope="module")
def results(server):
    return {commit: post(server, commit, error) for commit, error in ERRORS.items()}


@pytest.fixture
def command(server):
    def run(*arguments, status=0, **env):
        done = ulpwatch(
            *arguments, env={"ULPWATCH_SERVER": server.url, "ULPWATCH_TOKEN": server.token, **env}
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def rows_of(table):
    return {line.split()[0]: " ".join(line.split()[1:]) for line in table.splitlines() if line}


def test_the_table_says_where_it_drifted_and_where_it_broke(command, results):
    shown = command("history", CASE, "--project", PROJECT)
    rows = rows_of(shown)
    assert shown.startswith(f"{CASE} on external, branch main\n")
    assert [name for name in rows if name in ERRORS] == ["c6", "c5", "c3", "c2", "c1"]
    assert rows["c5"].startswith(
        f"2025-03-05 12:30 failed 0.5 0.5 50 {results['c5']['id']} FIRST SEEN FAILING"
    )
    assert [name for name, row in rows.items() if "DRIFT" in row] == ["c2"]
    assert "from 9.54e-07 to 0.000244" in rows["c2"]
    assert shown.endswith(
        "First seen failing: c5\nLast good: c3\nUntested between them, so the break may be in: c4\n"
    )


def test_a_loosened_check_and_a_flaky_rerun_are_marked(server, command):
    for commit, error, atol in (("c1", 0.5, 0.01), ("c2", 0.5, 1), ("c3", 0.5, 1), ("c3", 2, 1)):
        post(server, commit, error, "loose", "cli-marks", atol)
    rows = rows_of(command("history", "loose", "--project", "cli-marks"))
    assert "changed: checks" in rows["c2"]
    assert "FLAKY" in rows["c3"]
    assert "1 passed" in rows["c3"]
    assert "1 failed" in rows["c3"]


def test_json_is_the_servers_answer_over_as_many_pages_as_it_takes(server, command, results, monkeypatch):
    path = f"/projects/{PROJECT}/history"
    whole = server.get(path, case=CASE)
    assert json.loads(command("history", CASE, "--project", PROJECT, "--json")) == whole
    monkeypatch.setattr("ulpwatch.client.http._LARGEST_PAGE", 2)
    client = Client(server.url)
    assert client.joined_pages(path, None, case=CASE) == whole
    assert client.joined_pages(path, 3, case=CASE)["items"] == whole["items"][:3]


def test_the_csv_has_inert_text_and_real_numbers(command, results):
    rows = list(csv.DictReader(io.StringIO(command("history", CASE, "--project", PROJECT, "--csv"))))
    assert {row["commit"]: -float(row["mean_signed"]) for row in rows} == ERRORS
    assert {row["case"] for row in rows} == {f"'{CASE}"}
    assert [float(row["drift_factor"]) for row in rows if row["drift_factor"]] == [256]


def test_without_a_case_the_series_are_listed(command, results):
    assert rows_of(command("history", "--project", PROJECT)) == {"device": "case", "external": CASE}


def test_a_project_must_be_named_and_exist_where_there_are_several(server, results):
    client = Client(server.url)
    with pytest.raises(InputError, match=f"several projects.*{PROJECT}"):
        choose_project(client, None)
    with pytest.raises(InputError, match=f"Did you mean '{PROJECT}'"):
        choose_project(client, "cli-histroy")


def test_a_failure_is_marked_as_known_listed_and_withdrawn(server, command):
    result = post(server, "c1", 0.5, "broken", "cli-known")
    git_user = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "user.name", "GIT_CONFIG_VALUE_0": "tester"}
    command(
        "acknowledge", result["url"], "--note", "[red]driver", "--link", "https://example.com/1", **git_user
    )
    (made,) = server.get("/projects/cli-known/acknowledgements")["items"]
    assert (made["kind"], made["result_id"]) == ("known_failure", result["id"])
    remark = "known failure (tester): [red]driver https://example.com/1"
    assert remark in command("history", "broken", "--project", "cli-known")
    assert remark in command("acknowledge", "--list", "--project", "cli-known", ULPWATCH_TOKEN="")
    command("acknowledge", "--withdraw", made["id"])
    assert server.get("/projects/cli-known/history", case="broken")["items"][0]["acknowledgement"] is None


def test_a_drift_is_accepted_and_a_plain_pass_is_refused(server, command):
    steady, drifted = (post(server, commit, ERRORS[commit], "sum", "cli-drift") for commit in ("c1", "c2"))
    said = command("acknowledge", drifted["id"], "--note", "faster", "--author", "tester")
    assert said.startswith("sum on external: accepted drift (tester): faster\n")
    assert "drift" in command("acknowledge", steady["id"], "--note", "why not", status=2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["history", "--csv"], "name the case"),
        (["history", "nothing", "--project", "demo"], "nothing"),
        (["acknowledge", "1"], "--note"),
        (["acknowledge", "1", "--list"], "only one"),
    ],
)
def test_a_mistake_is_named(command, arguments, complaint):
    said = command(*arguments, status=2)
    assert said.startswith("error: ")
    assert complaint in said
