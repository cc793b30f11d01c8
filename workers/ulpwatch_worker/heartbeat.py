"""Keeps a slot's lease alive while it works."""

import itertools
import logging
import math
import threading
from typing import Self

from sqlalchemy.exc import SQLAlchemyError

from ulpwatch_server.service import Service
from ulpwatch_worker.leases import Lease, is_held, renew

logger = logging.getLogger(__name__)

# Between renewals the heartbeat only reads, which waits for no writer.
_LOOK_EVERY_S = 1


class Heartbeat:
    """Renews the lease it follows, and sets `lost` once that is gone: cancelled, or another worker's."""

    def __init__(self, service: Service, lost: threading.Event) -> None:
        self._service = service
        self._lost = lost
        self._lease: Lease | None = None
        self._changing = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def follow(self, lease: Lease) -> None:
        with self._changing:
            self._lease = lease
            self._lost.clear()

    def _beat(self) -> None:
        renewal_s = self._service.settings.lease_s / 4
        looks = math.ceil(renewal_s / _LOOK_EVERY_S)
        for look in itertools.count(1):
            if self._done.wait(renewal_s / looks):
                return
            if lease := self._lease:
                self._look(lease, renewing=look % looks == 0)

    def _look(self, lease: Lease, renewing: bool) -> None:
        try:
            held = renew(self._service, lease) if renewing else is_held(self._service, lease)
        except SQLAlchemyError as error:
            logger.warning("Could not renew the lease on result %d: %s", lease.result_id, error)
            return
        with self._changing:
            # The end of a finished case's lease must not stop the next case.
            if not held and lease == self._lease:
                self._lost.set()
