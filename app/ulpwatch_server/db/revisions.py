"""Which migration a database is at, for the commands that must not migrate it."""

from importlib.resources import files
from pathlib import Path

import sqlalchemy as sa

from ulpwatch.errors import InputError
from ulpwatch_server.db.engine import Database


def known_revisions() -> list[str]:
    """Returns this program's migrations, newest first."""
    scripts = Path(str(files("ulpwatch_server.migrations"))).glob("versions/[0-9]*.py")
    return sorted((script.name.partition("_")[0] for script in scripts), reverse=True)


def table_names(database: Database) -> list[str]:
    """Lists the tables. Unlike connecting, this creates no SQLite file."""
    if database.engine.dialect.name == "sqlite" and not Path(database.engine.url.database or "").is_file():
        return []
    return sa.inspect(database.engine).get_table_names()


def revision_of(database: Database) -> str:
    """Returns the database's migration. Raises InputError if it is empty, or newer than this program."""
    if "alembic_version" not in table_names(database):
        raise InputError(f"there is no data in {database.engine.url}. Give --data or ULPWATCH_DATABASE_URL.")
    with database.reading() as session:
        revision = str(session.scalar(sa.text("SELECT version_num FROM alembic_version")))
    if revision not in known_revisions():
        raise InputError(f"the database was written by a newer ulpwatch: it is at migration {revision}")
    return revision


def require_current(database: Database) -> None:
    if revision_of(database) != known_revisions()[0]:
        raise InputError("the database is of an older ulpwatch. Stop that, and run `ulpwatch migrate` first.")
