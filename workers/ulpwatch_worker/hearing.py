"""Notices a Celery worker that lives but takes no messages, as some do after the broker has restarted."""

import time
from collections.abc import Sequence

from sqlalchemy import select

from ulpwatch_server.db.tables import Result
from ulpwatch_server.service import Service

# Longer than Celery takes to start, and than its longest pause between tries to reconnect.
DEAF_AFTER_S = 60


class Hearing:
    def __init__(self, service: Service, worker: str) -> None:
        self._service = service
        self._worker = worker
        self._ignoring_since: float | None = None

    def is_lost(self, queues: Sequence[str]) -> bool:
        """True once it has long had messages waiting and no case running, so a restart interrupts nothing."""
        since, self._ignoring_since = self._ignoring_since or time.monotonic(), None
        mine = Result.due_at.is_not(None), Result.status == "running", Result.worker == self._worker
        with self._service.database.reading() as session:
            busy = session.scalar(select(Result.id).where(*mine).limit(1)) is not None
        if busy or not self._service.broker.holds_messages(queues):
            return False
        if time.monotonic() - since < DEAF_AFTER_S:
            self._ignoring_since = since
        return self._ignoring_since is None
