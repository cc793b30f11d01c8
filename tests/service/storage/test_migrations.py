import hashlib

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.conftest import STACKS
from tests.server import ROOT
from tests.server import ulpwatch as command
from ulpwatch_server.db.tables import Base

RELEASED = {"0001_first_schema.py": "6510bab92d22d8a03a3980e506eb88387bb6d4733d12c73aac1a64fcd69a735d"}
COMMANDS = [
    ["serve", "--port", "0", "--no-sandbox"],
    ["worker", "--no-sandbox"],
    ["migrate"],
    ["prune"],
    ["backup", "copy"],
    ["token", "create", "--all-projects", "--scope", "read"],
]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_migration_never_changes(name):
    text = (ROOT / "migrations" / "versions" / name).read_text()
    assert hashlib.sha256(text.encode()).hexdigest() == RELEASED[name]


@pytest.mark.parametrize("stack", STACKS, scope="module")
def test_the_migrations_build_the_schema_of_the_models(service):
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_every_command_refuses_a_newer_database_and_changes_nothing(service, tmp_path):
    with service.database.writing() as session:
        session.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    service.database.engine.dispose()

    def everything():
        files = (path for path in tmp_path.rglob("*") if not path.name.endswith(("-wal", "-shm")))
        return {path: path.is_file() and path.read_bytes() for path in files}

    before = everything()
    for arguments in COMMANDS:
        done = command(*arguments, env={"ULPWATCH_DATA": str(service.settings.data)}, cwd=tmp_path)
        assert (done.returncode, "newer ulpwatch" in done.stderr) == (2, True), done.stderr
        assert "Traceback" not in done.stderr
        assert everything() == before, arguments
