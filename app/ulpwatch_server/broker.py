"""The Celery broker. A message only wakes a worker: the job itself is its result's row in the database.

Without ULPWATCH_BROKER_URL, the broker is embedded: kombu's SQLAlchemy transport on an SQLite file.
"""

import logging
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from queue import Empty
from typing import Any, NamedTuple

import sqlalchemy as sa
from celery import Celery
from kombu import Connection
from kombu.transport import sqlalchemy

from ulpwatch.cases.schema import NO_BACKEND
from ulpwatch.errors import InputError
from ulpwatch_server.db.engine import SQLITE_TIMEOUT_S, use_write_ahead_log

logger = logging.getLogger(__name__)

TASK_NAME = "ulpwatch.verify_batch"
QUEUE_PREFIX = "ulpwatch."
# A new run wakes this many slots at once, and the sweeper's next round wakes the rest.
_FIRST_WAKE = 4
_SEND_TIMEOUT_S = 2
_BACKOFF_S = 5
_REDIS_SENDING = {"socket_timeout": _SEND_TIMEOUT_S, "socket_connect_timeout": _SEND_TIMEOUT_S}
# With these, a worker notices a connection that died silently.
_REDIS_LISTENING = {"socket_timeout": 10, "socket_connect_timeout": 10, "socket_keepalive": True}
_POLL_S = 0.05
_ANY_WAITING = """
    SELECT 1 FROM kombu_message JOIN kombu_queue ON kombu_queue.id = queue_id
    WHERE name = ? AND visible = 1 LIMIT 1
"""


class Job(NamedTuple):
    result_id: int
    run_id: int
    queue: str


class Broker:
    def __init__(self, url: str) -> None:
        # Celery prefers these to its configuration, and they would belong to some other application.
        for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND", "CONFIG_MODULE"):
            os.environ.pop(f"CELERY_{name}", None)
        try:
            Connection(url).get_transport_cls()
        except (ImportError, KeyError, ValueError) as error:
            raise InputError(str(error), "ULPWATCH_BROKER_URL") from None
        embedded = url.startswith("sqla+sqlite")
        self._file = sa.create_engine(url.removeprefix("sqla+"), **_ENGINE_OPTIONS) if embedded else None
        if embedded:
            _tune_transport()
        on_redis = url.startswith(("redis", "sentinel"))
        self._sending = _REDIS_SENDING if on_redis else {}
        self._backoff_until = 0.0
        self.celery = Celery("ulpwatch", broker=url, set_as_current=False)
        self.celery.conf.update(
            broker_transport_options=dict(
                _ENGINE_OPTIONS if embedded else _REDIS_LISTENING if on_redis else {}
            ),
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            task_default_queue=QUEUE_PREFIX + NO_BACKEND,
            task_ignore_result=True,
            task_publish_retry=False,
            worker_enable_prefetch_count_reduction=False,
            worker_enable_remote_control=False,
            worker_prefetch_multiplier=1,
        )

    def prepare(self) -> None:
        """Creates the embedded broker's tables, which processes that start together would race to do."""
        if self._file:
            use_write_ahead_log(self._file)
        self.declare([NO_BACKEND])

    def declare(self, queues: Iterable[str]) -> None:
        """Creates these queues in the embedded broker."""
        if self._file:
            with self.celery.connection_for_write() as connection:
                for queue in queues:
                    connection.default_channel.queue_declare(QUEUE_PREFIX + queue)

    def wake(self, jobs: Iterable[Job]) -> None:
        """Wakes workers for new jobs.

        Just after a failure this is left to the sweeper, or a silent broker would tie up the API's threads.
        """
        if time.monotonic() < self._backoff_until:
            return
        counts = Counter(job.queue for job in jobs)
        self.top_up({queue: min(count, _FIRST_WAKE) for queue, count in counts.items()})

    def top_up(self, wanted: Mapping[str, int]) -> None:
        """Sends messages until each queue holds the wanted number.

        After a failure the sweeper tries again.
        """
        if not wanted:
            return
        try:
            with self._connected() as connection:
                for queue, count in wanted.items():
                    for _ in range(count - _queue_length(connection, queue)):
                        self.celery.send_task(TASK_NAME, queue=QUEUE_PREFIX + queue, connection=connection)
        except Exception as error:
            self._backoff_until = time.monotonic() + _BACKOFF_S
            logger.warning("The broker took no message, so the sweeper will try again: %s", error)

    def holds_messages(self, queues: Iterable[str]) -> bool:
        """Whether any of the queues has a message. False if the broker cannot be reached."""
        try:
            with self._connected() as connection:
                return any(_queue_length(connection, queue) for queue in queues)
        except Exception:
            return False

    def check(self) -> None:
        """Raises if the broker cannot be reached."""
        with self._connected() as connection:
            _queue_length(connection, NO_BACKEND)

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        """Tries to connect once. By default kombu would wait for a dead broker."""
        options = {"connect_timeout": _SEND_TIMEOUT_S, "transport_options": self._sending}
        with self.celery.connection_for_write(**options) as connection:
            yield connection.ensure_connection(max_retries=0)

    def prune(self) -> None:
        """Deletes the embedded broker's delivered messages, which would make its polling ever slower."""
        if self._file:
            with self._file.begin() as connection:
                connection.execute(sa.text("DELETE FROM kombu_message WHERE NOT visible"))


def _queue_length(connection: Connection, queue: str) -> int:
    declared = connection.default_channel.queue_declare(QUEUE_PREFIX + queue, durable=True, auto_delete=False)
    return int(declared.message_count)


class _UnsyncedConnection(sqlite3.Connection):
    """Does not wait for the disk. A power cut may lose the last messages, which the sweeper sends again."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.execute("PRAGMA synchronous=NORMAL")


_ENGINE_OPTIONS = {
    "connect_args": {"timeout": SQLITE_TIMEOUT_S, "factory": _UnsyncedConnection},
    "max_overflow": -1,
}


class _PeekingChannel(sqlalchemy.Channel):  # type: ignore[misc]
    """Checks for a message before it locks. An ORM transaction for each poll keeps an idle worker busy."""

    def _get(self, queue: str) -> Any:
        connection = self._open()[0].raw_connection()
        try:
            waiting = connection.cursor().execute(_ANY_WAITING, (queue,)).fetchall()
        finally:
            connection.close()
        if not waiting:
            raise Empty
        return super()._get(queue)


def _tune_transport() -> None:
    # As a transport option this raises, and the default of a second would be every case's latency.
    sqlalchemy.Transport.polling_interval = _POLL_S
    sqlalchemy.Transport.Channel = _PeekingChannel
