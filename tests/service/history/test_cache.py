"""A cached page follows every kind of write. None of the writes here tells the cache of itself."""

import pytest
from sqlalchemy import update

from tests.service.history.projects import failed, passed
from ulpwatch_server.db.tables import Result
from ulpwatch_server.history import cache
from ulpwatch_server.projects import pages
from ulpwatch_server.runs import pages as run_pages


@pytest.fixture(autouse=True)
def small_runs_are_cached(monkeypatch):
    monkeypatch.setattr(cache, "MIN_RESULTS_CACHED", 1)
    yield
    cache.clear_cache()


def test_a_page_is_worked_out_once(watched, monkeypatch):
    watched.run("a")
    before = watched.words(f"/projects/{watched.name}")
    monkeypatch.delattr(pages, "health_of")
    assert watched.words(f"/projects/{watched.name}") == before


def test_pages_follow_each_write(watched):
    first = watched.run("a", passed() | {"due_at": None})
    second = watched.run("c b a", {"status": "queued"})
    paths = f"/projects/{watched.name}", f"/runs/{second}", f"/runs/{second}/compare"

    def view():
        return [watched.words(path, **{"with": first} if "compare" in path else {}) for path in paths]

    def write(columns):
        with watched.service.database.writing() as session:
            session.execute(update(Result).filter_by(run_id=second).values(columns))

    marks = []
    writes = {
        "claimed": lambda: write({"status": "running"}),
        "requeued": lambda: write({"status": "queued"}),
        "finished": lambda: write(failed() | {"due_at": None}),
        "acknowledged": lambda: marks.append(watched.acknowledge(second).json()["id"]),
        "withdrawn": lambda: watched.api.delete(f"/acknowledgements/{marks[0]}").raise_for_status(),
        "a late baseline": lambda: watched.run("b a", failed() | {"due_at": None}),
        "another default branch": lambda: watched.api.patch(
            f"/projects/{watched.name}", json={"default_branch": "stable"}
        ).raise_for_status(),
    }
    before = view()
    for name, change in writes.items():
        change()
        after = view()
        cache.clear_cache()
        assert after == view() != before, name
        before = after


def test_a_page_is_worked_out_again_after_a_while(watched, monkeypatch):
    monkeypatch.setattr(cache, "_KEPT_S", 0)
    watched.run("a")
    with watched.service.database.reading() as session:
        project, values = pages.get_project(session, watched.name), iter("ab")
        assert [cache.cached(session, project, "", values.__next__, len) for _ in range(2)] == ["a", "b"]


def test_a_run_that_arrives_during_a_request_does_not_spoil_the_kept_page(watched, monkeypatch):
    watched.run("a", passed() | {"due_at": None}, at=1)
    run_id = watched.run("c", failed() | {"due_at": None}, at=3)
    count_results = run_pages.count_results

    def after_a_late_run(*arguments):
        monkeypatch.setattr(run_pages, "count_results", count_results)
        watched.run("b", failed() | {"due_at": None}, at=2)
        return count_results(*arguments)

    monkeypatch.setattr(run_pages, "count_results", after_a_late_run)
    assert "1 new failure" in watched.words(f"/runs/{run_id}")
    assert "No new failure" in watched.words(f"/runs/{run_id}")


def test_the_least_recently_used_values_make_room(watched):
    watched.run("a")
    reads = []
    with watched.service.database.reading() as session:
        project = pages.get_project(session, watched.name)
        for key in "abacab":
            cache.cached(session, project, key, lambda key=key: reads.append(key), lambda _: 40_000)
    assert "".join(reads) == "abcb"
