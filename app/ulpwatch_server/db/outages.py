"""Tells temporary faults, such as a database's restart or a full disk, from bugs and bad input."""

import sqlite3
from typing import Literal

from sqlalchemy.exc import DBAPIError, OperationalError

from ulpwatch.errors import says_disk_is_full

Outage = Literal["full", "unavailable"]

_SQLITE_UNAVAILABLE = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOTADB,
)
_POSTGRES_FULL = "53100"
# By how the SQLSTATE starts: connections, deadlocks, resources, shutdowns, I/O, a standby and two timeouts.
_POSTGRES_UNAVAILABLE = ("08", "40", "53", "57", "58", "25006", "25P03", "55P03")
# Matched by name: Python's and botocore's classes have no base in common, and botocore is optional.
_UNREACHABLE = {"ConnectionError", "TimeoutError", "HTTPClientError"}


def outage_of(error: BaseException) -> Outage | None:
    """Returns the kind of outage that caused the error, or None if it is no outage."""
    if isinstance(error, DBAPIError):
        return _of_database(error)
    if isinstance(error, OSError) and says_disk_is_full(str(error)):
        return "full"
    return "unavailable" if _UNREACHABLE & {kind.__name__ for kind in type(error).__mro__} else None


def _of_database(error: DBAPIError) -> Outage | None:
    if code := getattr(error.orig, "sqlite_errorcode", 0) & 0xFF:
        full, unavailable = code == sqlite3.SQLITE_FULL, code in _SQLITE_UNAVAILABLE
    elif state := getattr(error.orig, "sqlstate", None):
        full, unavailable = state == _POSTGRES_FULL, state.startswith(_POSTGRES_UNAVAILABLE)
    else:
        # No server answered.
        full, unavailable = False, isinstance(error, OperationalError)
    return "full" if full else "unavailable" if unavailable or error.connection_invalidated else None
