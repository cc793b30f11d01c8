"""When a running service prunes."""

import logging
import threading
import time
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import func, select

from ulpwatch_server.database import now, shared_time
from ulpwatch_server.retention.pruning import clear_leftovers, prune
from ulpwatch_server.retention.turns import BusyError
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.models import StoredTensor, TensorUse
from ulpwatch_server.tensors.ownership import ForeignStoreError

logger = logging.getLogger(__name__)

_EVERY_S = 60
_REST_PER_WORK = 10
# However little was stored: there may be orphans.
_AT_LEAST_EVERY = timedelta(days=1)
_HEADER_BYTES = 128


class Retention:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._due = 0.0
        self._measured_at = now()
        # What was left of the budget then.
        self._room = -1

    def tend(self) -> None:
        """Returns at once. The thread may die with the process, since a prune survives a kill."""
        if time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._work_and_rest, name="retention", daemon=True).start()

    def _work_and_rest(self) -> None:
        started = time.monotonic()
        try:
            self.work()
        except ForeignStoreError as error:
            logger.error("Retention is off: %s", error)
        except Exception:
            logger.exception("Retention failed, and will be tried again")
        ended = time.monotonic()
        self._due = ended + max(_EVERY_S, _REST_PER_WORK * (ended - started))

    def work(self) -> None:
        clear_leftovers(self._service)
        if (budget := self._service.settings.retention_bytes) is None:
            return
        with self._service.database.reading() as session:
            started = shared_time(session)
        if self._room >= 0 and started - self._measured_at < _AT_LEAST_EVERY and self._growth() <= self._room:
            return
        with suppress(BusyError):
            pruned = prune(self._service, wait=False)
            freed = sum(file.size for file in pruned.files)
            self._measured_at, self._room = started, budget - pruned.stored_bytes + freed
            if pruned.files:
                logger.info("Retention dropped %d files of %d bytes", len(pruned.files), freed)

    def _growth(self) -> int:
        """The most that can have been added since the store was measured, without listing it."""
        used = select(TensorUse.id).where(TensorUse.used_at >= self._measured_at)
        size = select(func.sum(StoredTensor.size_bytes + _HEADER_BYTES)).where(StoredTensor.id.in_(used))
        with self._service.database.reading() as session:
            return int(session.scalar(size) or 0)
