"""Runs on the connection that `Database.migrate` hands over. The `alembic` command opens its own."""

from alembic import context
from sqlalchemy import Connection

from app.results.models import Result
from app.service import Service
from app.settings import Settings
from app.tensors import models  # noqa: F401  The one table that results do not refer to.


def _migrate(connection: Connection) -> None:
    # Batches, because SQLite alters a table by copying it.
    context.configure(connection, target_metadata=Result.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    _migrate(context.config.attributes["connection"])
else:
    with Service(Settings.load()).database.engine.begin() as own_connection:
        _migrate(own_connection)
