"""Migrations, drivers, and what the log leaves out."""

import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.server import ulpwatch, wait_for
from tests.services import as_environment, free_port
from ulpwatch import InputError
from ulpwatch_server.db.tables import Result
from ulpwatch_server.logs import _JsonLines, _Text, event_fields
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

WAITING = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")


def test_migrations_that_start_together_all_succeed(shared, tmp_path):
    settings = shared.fresh()
    engine = sa.create_engine(settings["database_url"], poolclass=sa.NullPool)
    with ThreadPoolExecutor(2) as threads, engine.connect() as connection:
        # Until this is rolled back, whoever makes the first table has to wait.
        connection.execute(sa.text("CREATE TABLE alembic_version (held int)"))
        command = "migrate", "--data", tmp_path
        started = [threads.submit(ulpwatch, *command, env=as_environment(settings)) for _ in range(2)]
        wait_for(lambda: connection.scalar(WAITING) == 2, "both to have begun")
        connection.rollback()
        assert [(each.result().returncode, each.result().stderr) for each in started] == [(0, "")] * 2
        assert compare_metadata(MigrationContext.configure(connection), Result.metadata) == []


@pytest.mark.parametrize(
    ("setting", "url", "module", "package"),
    [
        ("database_url", "postgresql+psycopg://127.0.0.1/db", "psycopg", r"'psycopg\[binary\]'"),
        ("broker_url", "redis://127.0.0.1", "redis", "redis"),
        ("storage_url", "s3://bucket", "s3fs", "s3fs"),
    ],
)
def test_a_missing_driver_names_its_package(monkeypatch, tmp_path, setting, url, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"ULPWATCH_{setting.upper()}: .*pip install {package}$"):
        Service(Settings(data=tmp_path, **{setting: url}))


def test_a_database_that_is_down_is_named_without_its_password(tmp_path):
    url = f"postgresql+psycopg://me@127.0.0.1:{free_port()}/db?password=hunter2"
    done = ulpwatch("migrate", "--data", tmp_path, env={"ULPWATCH_DATABASE_URL": url})
    assert (done.returncode, "hunter2" in done.stderr) == (2, False)
    assert done.stderr.startswith("error: cannot open the database")


@pytest.mark.parametrize("formatter", [_Text, _JsonLines])
@pytest.mark.parametrize(
    "text",
    [
        "redis://:hunter2@redis:6379/0",
        "postgresql://me:a@b/hunter2@db/x",
        "postgresql://db/x?password=hunter2&sslmode=require",
        "Authorization: Bearer hunter2",
        "ulpw_a-hunter2",
        "the-admins-hunter2",
    ],
)
def test_no_secret_reaches_the_log(formatter, text):
    fault = ValueError, ValueError(text), None
    record = logging.makeLogRecord({"msg": "at %s", "args": (text,), "exc_info": fault})
    record.__dict__.update(event_fields("request", path=text))
    line = formatter(Settings(admin_token="the-admins-hunter2")).format(record)
    assert "hunter2" not in line
    assert "***" in line


def test_a_name_stays_within_its_line():
    name = 'a"\n{"level": "error"}\ud800'
    record = logging.makeLogRecord({"levelname": "INFO", **event_fields("result", name=name)})
    (line,) = _JsonLines(Settings()).format(record).encode().splitlines()
    assert (json.loads(line)["name"], json.loads(line)["level"]) == (name, "info")
