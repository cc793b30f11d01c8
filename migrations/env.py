"""Runs on the connection that `Database.migrate` hands over. The `alembic` command opens its own."""

import sys

from alembic import context
from sqlalchemy import Connection, func, select

from ulpwatch_server.db.tables import Base
from ulpwatch_server.results import recording
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

# Migration 0003 imports `cause_columns` under this old name, and a released migration is never edited.
sys.modules["app.results.causes"] = recording

_MIGRATION_LOCK = int.from_bytes(b"ulpwatch")


def _migrate(connection: Connection) -> None:
    # Processes that start together take turns, as SQLite's writers always do.
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    # Batches, because SQLite alters a table by copying it.
    context.configure(connection, target_metadata=Base.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    _migrate(context.config.attributes["connection"])
else:
    with Service(Settings.load()).database.engine.begin() as own_connection:
        _migrate(own_connection)
