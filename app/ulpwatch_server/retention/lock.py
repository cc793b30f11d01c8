"""Lets one prune or backup run at a time. The lock ends with its process, so a crash leaves none behind."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import func, select, text

from ulpwatch_server.db.engine import Database

_ADVISORY_LOCK = int.from_bytes(b"ulp:turn", "big")


class BusyError(Exception):
    """Another process is pruning or backing up."""


@contextmanager
def maintenance_lock(database: Database, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BusyError if another process holds it."""
    if database.engine.dialect.name == "sqlite":
        # Not the database's own file: closing that would cancel SQLite's locks on it.
        with Path(f"{database.engine.url.database}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise BusyError from None
            yield
        return
    with database.engine.begin() as connection:
        for timeout in ("idle_in_transaction_session", "statement", "lock"):
            connection.execute(text(f"SET LOCAL {timeout}_timeout = 0"))
        if wait:
            connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        elif not connection.scalar(select(func.pg_try_advisory_xact_lock(_ADVISORY_LOCK))):
            raise BusyError
        # Had the connection been lost meanwhile, and the lock with it, the commit would raise.
        yield
