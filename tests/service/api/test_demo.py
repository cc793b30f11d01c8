import pytest
from sqlalchemy import func, select

from ulpwatch_server.db.tables import Run
from ulpwatch_server.demo import queue_demo

CASE = "rms-norm[columns=4096]"


@pytest.fixture(scope="module")
def runs(server):
    """The demo's own, finished. Other tests post to its project too."""
    listed = server.get("/runs", project="demo", limit=500)["items"]
    own = [run for run in listed if (run["commit"] or "").startswith("demo-")]
    for run in own:
        server.results(run["id"])
    return own


def test_the_history_has_one_drift_one_break_and_one_fix(server, runs):
    found = {}
    for run in runs:
        changes = server.get(f"/runs/{run['id']}/changes")
        for kind in ("drifted", "new_failures", "fixed", "flaky", "missing", "redefined"):
            if any(not change["name"].startswith("bug-") for change in changes[kind]):
                found.setdefault(kind, set()).add(run["commit"])
    assert found == {"drifted": {"demo-3"}, "new_failures": {"demo-6"}, "fixed": {"demo-8"}}


def test_the_suite_is_the_newest_run_and_the_newest_commit(server, runs):
    newest = server.get("/projects/demo/history", case=CASE, device="c")["items"][0]
    assert (newest["run_id"], newest["commit"], newest["changed"]) == (server.demo_run, "demo-9", [])
    assert max(run["id"] for run in runs) == server.demo_run


def test_the_build_that_lags_shows_where_to_look(server, runs):
    history = server.get("/projects/demo/history", case=CASE, device="c-debug")
    assert [history[key] for key in ("first_bad", "untested", "last_good")] == [
        "demo-6",
        ["demo-5"],
        "demo-4",
    ]


def test_a_restart_queues_nothing_again(service):
    def count_runs():
        with service.database.reading() as session:
            return session.scalar(select(func.count(Run.id)))

    first = queue_demo(service), count_runs()
    assert first == (queue_demo(service), count_runs()) == (12, 14)
