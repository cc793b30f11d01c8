"""Connections, transactions and the column types that every table shares."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import DeclarativeBase, Session

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch_server.sqlite_files import SqliteFiles

SQLITE_TIMEOUT_S = 30
# Without these, libpq waits from minutes to hours for a host that has vanished.
_LIBPQ_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
MAX_ID = 2**63 - 1
# SQLite numbers rows by itself only for a key declared as INTEGER, which there has 64 bits.
BigInt = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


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


_CLOCK = sa.select(sa.func.clock_timestamp(type_=UtcDateTime()))


class Base(DeclarativeBase):
    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: BigInt,
        float: sa.Double(),
        str: sa.Text(),
        datetime: UtcDateTime(),
        Json: sa.JSON(none_as_null=True),
    }


class Database:
    def __init__(self, url: str | sa.URL) -> None:
        try:
            self.engine = sa.create_engine(
                url, pool_pre_ping=True, max_overflow=-1, connect_args=_timeouts(sa.make_url(url))
            )
        except (sa.exc.ArgumentError, ImportError, TypeError, ValueError) as error:
            raise InputError(str(error), "ULPWATCH_DATABASE_URL") from None
        self._files = SqliteFiles(self.engine) if self.engine.dialect.name == "sqlite" else None
        if self._files:
            sa.event.listen(self.engine, "connect", _configure_sqlite)
            sa.event.listen(self.engine, "begin", _begin_sqlite)
        self._writer = self.engine.execution_options(writes=True)

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """One transaction, committed when the block ends."""
        with Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session
        # A commit to a file that was deleted meanwhile must not be acknowledged.
        self.check_files()

    def check_files(self) -> None:
        """Raises, as for any outage, if SQLite's files are gone."""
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


def shared_time(session: Session) -> datetime:
    """The database's clock, on which all hosts agree. SQLite's is this host's."""
    if session.get_bind().dialect.name == "sqlite":
        return now()
    return session.connection().execute(_CLOCK).scalar_one()


def use_write_ahead_log(engine: sa.Engine) -> None:
    """Lets SQLite read during a write. It lasts, and fails under contention, so it is done once at start."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.connection.cursor().execute("PRAGMA journal_mode=WAL")


def insert_missing(session: Session, model: type[Base], rows: Sequence[Json]) -> None:
    """Adds those rows whose unique keys are new, even while another process does the same."""
    insert = sqlite.insert if session.get_bind().dialect.name == "sqlite" else postgresql.insert
    if rows:
        session.execute(insert(model).on_conflict_do_nothing(), rows)


def among(column: sa.SQLColumnExpression[Any], ids: Iterable[int]) -> sa.ColumnElement[bool]:
    """Writes the numbers into the statement, since databases limit its parameters."""
    return column.in_(sa.bindparam(None, sorted(ids), expanding=True, literal_execute=True))


def _timeouts(url: sa.URL) -> dict[str, str]:
    """Those that the URL does not set."""
    known = _LIBPQ_TIMEOUTS if "psycopg" in url.get_driver_name() else {}
    return {name: value for name, value in known.items() if name not in url.query}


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
