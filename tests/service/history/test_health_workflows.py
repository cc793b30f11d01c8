"""Health and history in the workflows of a team."""

import json

import pytest

from tests.server import Server
from tests.service.history.workflows import BROKEN, CRASH, GOOD, Repository, kernel, suite
from ulpwatch.client.ci import detect

HEALTHY, FAILING = ("is healthy", "passed"), ("is failing", "failed")


def test_a_failure_stays_while_a_newer_commit_waits_and_after_it_is_cancelled(repository):
    repository.push(BROKEN)
    repository.commit()
    slow = {"backend": "python", "entry": "add", "source": "import time\ndef add(a, b): time.sleep(60)"}
    inputs = {name: {"shape": [1]} for name in "ab"}
    cases = [{"name": name, "op": "add", "inputs": inputs, "kernel": slow} for name in ("k", "other")]
    run = repository.server.submit(*cases, project=repository.project, **detect(repository.folder))
    while_waiting = repository.health(), repository.page()
    repository.server.api.post(f"/runs/{run}/cancel").raise_for_status()
    assert while_waiting[0] == repository.health() == FAILING
    assert "(1 not rerun there), none of them known, and 2 still to finish." in while_waiting[1]
    assert "and 2 did not run to the end." in repository.page()
    assert "k failed python other cancelled python" in repository.page("/history")
    assert "2 of 2 cases did not run to the end" in repository.run_page(run)


def test_cases_that_lose_their_verdict_are_not_healthy(repository):
    repository.push(BROKEN)
    repository.report(k="unchecked", other="passed")
    assert repository.listed("fixed") == []
    assert repository.health() == ("is partly tested", "incomplete")
    assert "No longer verified on python, where it failed" in repository.page("/history", case="k")
    repository.report(k="unsupported", other="unsupported")
    assert repository.health() == ("has no verdict", "error")


def test_a_renamed_or_deleted_case_is_not_awaited(repository):
    repository.push(BROKEN, suite(renamed=1.0))
    assert "1 of 2 cases fails, none of them known." in repository.page()
    repository.push(files=suite(k=False, other=1.0))
    assert repository.health() == HEALTHY


@pytest.mark.parametrize("branch", ["main", "feature"])
def test_a_reset_moves_the_tip_back_and_a_retry_of_an_old_commit_does_not(repository, branch):
    repository.git("switch", "-C", branch)
    repository.push()
    repository.push(BROKEN)
    broken = repository.git("rev-parse", "HEAD")
    repository.git("switch", "--detach", "HEAD~1")
    assert repository.command("run", repository.folder / "suite.toml", "--branch", branch).exit_code == 0
    assert repository.health(branch=branch) == FAILING
    repository.git("switch", "-C", branch)
    repository.run()
    assert repository.health(branch=branch) == HEALTHY
    assert broken not in [item["commit"] for item in repository.history(branch=branch)["items"]]
    repository.git("reset", "--hard", broken)
    assert (repository.run(), repository.health(branch=branch)) == (1, FAILING)


def test_a_forced_push_on_github_moves_the_tip_back(repository):
    repository.push(BROKEN)
    before = repository.git("rev-parse", "HEAD")
    repository.git("reset", "--hard", "HEAD~1")
    folder = repository.clone("main", 1)
    repository.run(
        folder, repository.on_github(folder, "push", "refs/heads/main", before=before, forced=True)
    )
    assert repository.health() == HEALTHY


def test_a_rerun_of_a_run_with_no_commit_is_no_regression(repository):
    repository.project += "-uncommitted"
    runs = []
    for flaw in (BROKEN, GOOD):
        (repository.folder / "k.py").write_text(kernel(flaw)["k.py"])
        done = repository.command("run", repository.folder / "suite.toml", "--no-detect", "--json")
        runs.append(json.loads(done.stdout)["id"])
    repository.server.results(repository.server.api.post(f"/runs/{runs[0]}/rerun").json()["id"])
    assert repository.health() == HEALTHY
    assert "broke" not in repository.page()


def test_the_last_result_is_that_of_the_branch(repository):
    repository.git("switch", "-c", "feature")
    repository.push(BROKEN)
    assert "Last result on main k passed python" in repository.page("/history")
    assert "Last result on feature k failed python" in repository.page("/history", branch="feature")


def test_a_break_is_a_range_that_begins_with_a_crash_and_stays_on_record_with_the_drift_across_it(repository):
    untested = repository.commit()
    repository.push(CRASH)
    crashed = repository.git("rev-parse", "HEAD")
    repository.push(BROKEN)
    found = {"first_bad": crashed, "last_good": repository.first, "untested": [untested]}
    assert found.items() <= repository.history().items()
    for said in (repository.page("/history", case="k"), repository.command("history", "k").stdout):
        assert ("first bad" in said.lower(), "first seen failing" in said.lower()) == (False, True)
    assert f"broke at or before {crashed[:12]}" in repository.page()

    repository.push("out += 1e-3")
    fix, history = repository.git("rev-parse", "HEAD"), repository.history()
    assert repository.listed("fixed") == repository.listed("drifted") == ["k"]
    assert history["items"][0]["drift"] == repository.last["changes"]["drifted"][0]["drift"]
    assert f"1 drifted at {fix[:12]}" in repository.page()
    assert (history["first_bad"], history["last_break"]) == (None, {**found, "fixed_at": fix})
    assert f"from {crashed[:12]} until it passed at {fix[:12]}" in repository.page("/history", case="k")
    assert f"It was broken, and passed again at {fix}." in repository.command("history", "k").stdout


def test_cases_that_no_worker_takes_are_no_failures(tmp_path):
    with Server(tmp_path, "--workers", "0", env={"ULPWATCH_WORKER_WAIT_S": "1"}) as server:
        repository = Repository(server, tmp_path / "repository")
        assert (repository.listed("new_failures"), repository.listed("not_run")) == ([], ["k", "other"])
        assert repository.last["changes"]["gate"]["new"] == "error"
        assert repository.health() == ("has no verdict", "error")
        said = repository.run_page(repository.last["id"])
        assert ("2 of 2 cases did not run to the end" in said, "2 new failures" in said) == (True, False)
