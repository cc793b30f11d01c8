"""More rows cost no more queries, and on SQLite no query reads the table of results from end to end."""

import re
from contextlib import ExitStack, contextmanager

import pytest
import sqlalchemy as sa
from fastapi.routing import iter_route_contexts

from benchmarks.speed.large_project import fill
from benchmarks.speed.workload import ADDRESSES, open_workload
from tests.conftest import need
from tests.services import Postgres, postgres_programs
from ulpwatch_server.db.lookups import get_run
from ulpwatch_server.history.changes import changes_of, changes_of_result
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

# The smaller has every kind of row too, such as a retired case, since some queries are only made for those.
RUNS = {"small": 30, "large": 300}
WIDTH = 40
# A partial index holds few rows.
_ALL_RESULTS = r"SCAN results(?!.*_unfinished)"
_ALL_MARKS = r"SCAN acknowledgements(?!.*_edited)|.*ix_acknowledgements_(series|project)"


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def workloads(request, tmp_path_factory):
    with ExitStack() as stack:
        urls = dict.fromkeys(RUNS)
        if request.param == "postgresql":
            need(
                postgres_programs(),
                "the queries are also tested on PostgreSQL: install the package postgresql",
            )
            postgres = stack.enter_context(Postgres(fsync="off"))
            urls = {size: postgres.create_database(size) for size in RUNS}
        found = []
        for size, runs in RUNS.items():
            service = Service(Settings(data=tmp_path_factory.mktemp(size), database_url=urls[size]))
            fill(service, runs, WIDTH)
            found.append(stack.enter_context(open_workload(service)))
        yield found


def test_filling_does_not_wait_for_itself_where_the_store_has_its_files(tmp_path):
    for name in ("first", "second"):
        service = Service(Settings(data=tmp_path / name, storage_url=str(tmp_path / "store")))
        fill(service, 3, WIDTH)
        with service.database.reading() as session:
            assert session.scalar(sa.text("SELECT count(*) FROM results")) == 3 * WIDTH
        service.database.engine.dispose()


@contextmanager
def recording(engine):
    statements = []

    def record(connection, cursor, statement, parameters, context, many):
        statements.append((statement, parameters[0] if many and isinstance(parameters, list) else parameters))

    sa.event.listen(engine, "before_cursor_execute", record)
    yield statements
    sa.event.remove(engine, "before_cursor_execute", record)


def statements_of(workload):
    found = {}
    for name, work in (workload.reads() | workload.writes()).items():
        with recording(workload.service.database.engine) as found[name]:
            work()
    return found


@pytest.fixture(scope="module")
def statements(workloads):
    return [statements_of(workload) for workload in workloads]


def test_every_route_is_asked(idle_api):
    paths = [re.sub(r"\{\w+\}", "1", address.partition("?")[0]) for address in ADDRESSES]
    patterns = [
        route.path_regex
        for route in iter_route_contexts(idle_api.app.routes)
        if "GET" in (route.methods or ())
    ]
    assert len(patterns) > 30
    assert [pattern.pattern for pattern in patterns if not any(map(pattern.match, paths))] == []


def test_ten_times_the_rows_take_as_many_queries(statements):
    small, large = ({name: len(made) for name, made in each.items()} for each in statements)
    assert large == small
    assert small["`/runs/{run}`"] > 0


@pytest.mark.parametrize("workloads", ["sqlite"], indirect=True)
def test_no_query_scans_the_results(workloads, statements):
    """Nor the marks of expected failures, which grow with them, unless it is one of the manual's."""
    with workloads[1].service.database.engine.connect() as connection:
        scans = [
            (name, step.detail)
            for name, made in statements[1].items()
            for statement, parameters in made
            # An insert's plan has a search for orphans, which runs only while a foreign key is violated.
            if not statement.startswith("INSERT")
            for step in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
            if re.match(
                _ALL_RESULTS if name.startswith("SQL") else f"{_ALL_RESULTS}|{_ALL_MARKS}", step.detail
            )
        ]
    assert scans == []


def test_one_results_changes_are_those_of_its_whole_run(workloads):
    seen = set()
    with workloads[0].service.database.reading() as session:
        for run in (get_run(session, run_id) for run_id in (25, 29)):
            lists = changes_of(session, run).lists
            for series_id in range(1, 21):
                whole = {
                    name: change
                    for name, listed in lists.items()
                    for change in listed
                    if change.after and change.after.series_id == series_id
                }
                assert changes_of_result(session, run, series_id)[0] == whole
                seen.update(whole)
    assert seen >= {"new_failures", "still_failing", "fixed", "drifted", "flaky"}
