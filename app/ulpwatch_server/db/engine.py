"""Connections and transactions, on SQLite or PostgreSQL, and the SQL helpers that work on both."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from pydantic import SecretStr
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import DeclarativeBase, Session

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

SQLITE_TIMEOUT_S = 30
# Without these, libpq waits from minutes to hours for a host that has vanished.
_LIBPQ_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
# A value from the URL's `options`, the role or the database was chosen for this service, and stays.
_PLANNER_SETTINGS = """
    SELECT set_config(name, wanted, false)
    FROM (VALUES ('random_page_cost', '1.1'), ('max_parallel_workers_per_gather', '0'), ('jit', 'off'))
        AS own (name, wanted)
    JOIN pg_settings USING (name)
    WHERE source IN ('default', 'configuration file', 'command line')
"""
MAX_ID = 2**63 - 1


def now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(sa.TypeDecorator[datetime]):
    """SQLite forgets time zones, so every time goes in and comes out as UTC."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class SecretText(sa.TypeDecorator[SecretStr]):
    """Text that prints as stars, in a traceback or a logged row."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: SecretStr | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.get_secret_value()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> SecretStr | None:
        return None if value is None else SecretStr(value)


class _IdList(sa.types.UserDefinedType[list[int]]):
    """Written in one step. SQLAlchemy's own lists take 2 ms for a thousand ids."""

    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[list[int]], str]:
        return lambda ids: f"({', '.join(map(int.__repr__, ids)) or 'SELECT 1 WHERE 1 = 0'})"


_CLOCK = sa.select(sa.func.clock_timestamp(type_=UtcDateTime()))


class Database:
    def __init__(self, url: str | sa.URL) -> None:
        try:
            self.engine = sa.create_engine(
                url,
                pool_pre_ping=True,
                max_overflow=-1,
                connect_args=_timeouts(sa.make_url(url)),
                # A failed statement is logged, and its values may be secret.
                hide_parameters=True,
            )
        except (sa.exc.ArgumentError, ImportError, TypeError, ValueError) as error:
            raise InputError(str(error), "ULPWATCH_DATABASE_URL") from None
        self._files = _SqliteFileWatch(self.engine) if self.engine.dialect.name == "sqlite" else None
        if self._files:
            sa.event.listen(self.engine, "connect", _configure_sqlite)
            sa.event.listen(self.engine, "begin", _begin_sqlite)
        elif self.engine.dialect.name == "postgresql":
            sa.event.listen(self.engine, "connect", _configure_postgresql)
        self._writer = self.engine.execution_options(writes=True)
        self._reader = (
            self.engine if self._files else self.engine.execution_options(isolation_level="REPEATABLE READ")
        )

    @contextmanager
    def reading(self) -> Iterator[Session]:
        """Every query sees the same moment. Otherwise a late run could reorder commits between two."""
        with Session(self._reader) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """Opens one transaction, which is committed when the block ends."""
        with Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session
        # A commit to a file that was deleted meanwhile must not be acknowledged.
        self.check_files()

    def check_files(self) -> None:
        """Raises, as for any outage, if SQLite's files were deleted or replaced."""
        if self._files:
            self._files.check()

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config()
        config.set_main_option("script_location", str(files("ulpwatch_server.migrations")).replace("%", "%%"))
        try:
            use_write_ahead_log(self.engine)
            with self._writer.begin() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError as error:
            raise InputError(f"the database was written by a newer ulpwatch: {error}") from None
        except (sa.exc.DBAPIError, self.engine.dialect.loaded_dbapi.Error) as error:
            raise InputError(
                f"cannot open the database {self.engine.url}: {getattr(error, 'orig', error)}"
            ) from None


def database_time(session: Session) -> datetime:
    """Returns the time by the database's clock, on which all hosts agree. SQLite's is this host's."""
    if session.get_bind().dialect.name == "sqlite":
        return now()
    return session.connection().execute(_CLOCK).scalar_one()


def use_write_ahead_log(engine: sa.Engine) -> None:
    """Lets SQLite read during a write. This persists, and fails under contention, so call it at start."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.connection.cursor().execute("PRAGMA journal_mode=WAL")


def insert_missing(session: Session, model: type[DeclarativeBase], rows: Sequence[Json]) -> None:
    """Inserts the rows whose unique keys are new, even while another process does the same."""
    insert = sqlite.insert if session.get_bind().dialect.name == "sqlite" else postgresql.insert
    if rows:
        session.execute(insert(model).on_conflict_do_nothing(), rows)


def in_ids(column: sa.SQLColumnExpression[Any], ids: Iterable[int] | str) -> sa.ColumnElement[bool]:
    """`column IN (ids)`, with the numbers inline, since databases limit a statement's parameters.

    A string names the parameter that gives the ids as a list, when the statement is run.
    """
    key, value = (ids, None) if isinstance(ids, str) else (None, sorted(ids))
    listed = sa.bindparam(key, value, _IdList(), required=value is None, literal_execute=True)
    return column.op("IN", precedence=5, is_comparison=True)(listed)


def inline(constant: object) -> sa.ColumnElement[Any]:
    """A database computes a repeated aggregate once, but only if it holds no parameter."""
    return sa.literal(constant, literal_execute=True)


def int_parameter(name: str) -> sa.BindParameter[int]:
    """A parameter of a statement that is built once. Building one takes longer than running most."""
    return sa.bindparam(name, type_=sa.BigInteger)


def _timeouts(url: sa.URL) -> dict[str, str]:
    """Returns the libpq timeouts that the URL does not set."""
    known = _LIBPQ_TIMEOUTS if "psycopg" in url.get_driver_name() else {}
    return {name: value for name, value in known.items() if name not in url.query}


def _configure_postgresql(connection: Any, _: object) -> None:
    """Every query seeks a few recent rows.

    By default the planner fears seeks, and on a large table it would rather read a series' whole past, start
    processes or compile the query, each of which takes longer than the seeks.
    """
    connection.cursor().execute(_PLANNER_SETTINGS)
    connection.commit()


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None
    # FULL, because a 202 is a promise that must survive a power cut.
    for pragma in (f"busy_timeout={SQLITE_TIMEOUT_S * 1000}", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: sa.Connection) -> None:
    # The driver would begin only at the first write, and so lose updates that depend on an earlier read.
    connection.exec_driver_sql(
        "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN"
    )


class _SqliteFileWatch:
    """Notices when an open database's files are deleted or replaced. SQLite would go on writing to them."""

    def __init__(self, engine: sa.Engine) -> None:
        self._main = Path(str(engine.url.database)).absolute()
        self._paths = [Path(f"{self._main}{ending}") for ending in ("", "-wal", "-shm")]
        # Each file's inode and size when it was last looked at.
        self._seen: dict[Path, tuple[int, int]] = {}
        self._connections: set[int] = set()
        # Checked before connecting too, since that would create an empty database in place of the lost one.
        for event in ("do_connect", "begin"):
            sa.event.listen(engine, event, self.check)
        sa.event.listen(engine, "connect", lambda connection, _: self._connections.add(id(connection)))
        sa.event.listen(engine, "close", self._closing)

    def check(self, *_: object) -> None:
        for path in self._paths if self._connections else ():
            if not self._is_unchanged(path):
                lost = sqlite3.OperationalError(f"{path} was deleted or replaced while it was open")
                raise sa.exc.OperationalError(None, None, lost)

    def _is_unchanged(self, path: Path) -> bool:
        # Read first, since another thread may note a later size meanwhile.
        before = self._seen.get(path)
        try:
            found = path.stat()
        except OSError:
            return before is None
        # `cp` of an earlier copy keeps the inode. But the main file only ever grows.
        if before and (found.st_ino != before[0] or (path == self._main and found.st_size < before[1])):
            return False
        self._seen[path] = found.st_ino, found.st_size
        return True

    def _closing(self, connection: object, _: object) -> None:
        """SQLite itself deletes its log when the last connection closes."""
        self._connections.discard(id(connection))
        if not self._connections:
            self._seen.clear()
