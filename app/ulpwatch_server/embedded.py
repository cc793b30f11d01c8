"""Tunes kombu's SQLAlchemy transport, which on an SQLite file is the embedded broker."""

import sqlite3
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy

from ulpwatch_server.database import SQLITE_TIMEOUT_S

_POLL_S = 0.05
_ANY_WAITING = """
    SELECT 1 FROM kombu_message JOIN kombu_queue ON kombu_queue.id = queue_id
    WHERE name = ? AND visible = 1 LIMIT 1
"""


class _UnsyncedConnection(sqlite3.Connection):
    """Waits for no disk. A power cut may lose the last messages, which the sweeper sends again."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.execute("PRAGMA synchronous=NORMAL")


ENGINE_OPTIONS = {
    "connect_args": {"timeout": SQLITE_TIMEOUT_S, "factory": _UnsyncedConnection},
    "max_overflow": -1,
}


class _PeekingChannel(sqlalchemy.Channel):  # type: ignore[misc]
    """Looks before it locks. An ORM transaction on each empty queue keeps an idle worker busy."""

    def _get(self, queue: str) -> Any:
        connection = self._open()[0].raw_connection()
        try:
            waiting = connection.cursor().execute(_ANY_WAITING, (queue,)).fetchall()
        finally:
            connection.close()
        if not waiting:
            raise Empty
        return super()._get(queue)


def tune_transport() -> None:
    # As a transport option this raises, and the default of a second would be every case's latency.
    sqlalchemy.Transport.polling_interval = _POLL_S
    sqlalchemy.Transport.Channel = _PeekingChannel
