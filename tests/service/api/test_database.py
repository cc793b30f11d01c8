from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from fastapi.testclient import TestClient

from tests.conftest import STACKS, settings_on
from ulpwatch import InputError
from ulpwatch_server.db.engine import Database, now
from ulpwatch_server.db.tables import Project, Result
from ulpwatch_server.main import create_app
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings


def test_the_migrations_build_the_schema_of_the_models(service):
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Result.metadata) == []


def test_a_newer_database_is_refused(service):
    with service.database.writing() as session:
        session.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer ulpwatch"):
        service.prepare()


def test_concurrent_writers_lose_no_update(service):
    def increment(_):
        with service.database.writing() as session:
            project = session.scalars(sa.select(Project)).one()
            project.name = str(int(project.name) + 1)

    with service.database.writing() as session:
        session.add(Project(name="0"))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, range(60)))
    with service.database.reading() as session:
        assert session.scalar(sa.select(Project.name)) == "60"


def test_planner_settings_give_way_to_those_of_the_url_and_the_database(shared):
    url = shared.fresh()["database_url"]
    plain, tuned = Database(url), Database(f"{url}?options=-c%20random_page_cost%3D3")
    names = "random_page_cost", "jit", "max_parallel_workers_per_gather"
    settings = sa.select(*map(sa.func.current_setting, names))
    with plain.writing() as session:
        assert session.execute(settings).one() == ("1.1", "off", "0")
        session.execute(sa.text(f"ALTER DATABASE {plain.engine.url.database} SET jit = on"))
    with tuned.reading() as session:
        assert session.execute(settings).one() == ("3", "on", "0")
    for database in (plain, tuned):
        database.engine.dispose()


def write_release(connection, revision):
    """Three commits that arrived newest first, of which the middle one broke the case."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("ulpwatch_server.migrations")))
    command.upgrade(config, revision)
    schema = sa.MetaData()
    schema.reflect(connection)

    def add(table, **values):
        columns = schema.tables[table].columns
        fillers = {str: "x", int: 1, float: 1.0, type(now()): now()}
        needed = (each for each in columns if not (each.nullable or each.type.python_type is bool))
        required = {each.name: fillers.get(each.type.python_type, {}) for each in needed}
        connection.execute(schema.tables[table].insert().values({**required, **values}))

    add("projects", name="old")
    add("series", name="k")
    for number, (sha, parent, status) in enumerate(
        [("c", "b", "failed"), ("b", "a", "failed"), ("a", None, "passed")], start=1
    ):
        add("commits", id=number, sha=sha, parent_sha=parent)
        add("runs", id=number, commit_id=number, branch="master")
        add("cases", id=number, run_id=number)
        add("results", id=number, run_id=number, case_id=number, name="k", status=status, max_abs=0.5)


@pytest.mark.parametrize("kind", STACKS)
@pytest.mark.parametrize("revision", ["0001", "0009"])
def test_a_releases_database_upgrades_whole(tmp_path, request, kind, revision):
    service = Service(Settings(data=tmp_path, **settings_on(kind, request)))
    everything = sa.text("SELECT * FROM result_stats ORDER BY result_id")
    with service.database.engine.begin() as connection:
        write_release(connection, revision)
        before = connection.execute(everything).mappings().all()
    service.prepare()
    with service.database.engine.connect() as connection:
        assert connection.execute(everything).mappings().all() == before
    client = TestClient(create_app(service))
    history = client.get("/api/v1/projects/old/history", params={"case": "k"}).json()
    assert [item["commit"] for item in history["items"]] == ["c", "b", "a"]
    assert (history["branch"], history["first_bad"], history["last_good"]) == ("master", "b", "a")
    assert client.get("/api/v1/runs/2/changes").json()["new_failures"][0]["baseline_result_id"] == 3
    edges = sa.text("SELECT commit_id, number, parent_id FROM commit_parents ORDER BY commit_id")
    with service.database.reading() as session:
        assert session.execute(edges).all() == [(1, 1, 2), (2, 1, 3)]
    service.database.engine.dispose()
