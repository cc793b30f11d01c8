"""A worker's row: what it offers, and until when it counts as online."""

import socket
from collections.abc import Sequence
from datetime import datetime, timedelta

from ulpwatch.backends.base import Device
from ulpwatch.sandbox.policy import Isolation
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Worker
from ulpwatch_server.service import Service
from ulpwatch_server.workers.queues import all_workers

_FORGET_AFTER = timedelta(days=30)
_LEAST_SILENCE_S = 10


class Presence:
    def __init__(
        self,
        service: Service,
        name: str,
        slots: int,
        labels: Sequence[str],
        devices: Sequence[Device],
        isolation: Isolation,
    ) -> None:
        self._service = service
        self._silence = timedelta(seconds=max(service.settings.lease_s, _LEAST_SILENCE_S))
        self.row = Worker(
            name=name,
            host=socket.gethostname(),
            slots=slots,
            labels=sorted(labels),
            devices=[device._asdict() for device in devices],
            isolation=isolation,
            alive_until=now() + self._silence,
        )
        with service.database.writing() as session:
            for other in all_workers(session):
                succeeded = (other.host, other.labels) == (
                    self.row.host,
                    self.row.labels,
                ) and not other.online
                if succeeded or other.alive_until < now() - _FORGET_AFTER:
                    session.delete(other)
            session.add(self.row)

    def renew(self) -> None:
        if self.row.alive_until - now() < self._silence * 3 / 4:
            self._last_until(now() + self._silence)

    def end(self) -> None:
        self._last_until(now())

    def _last_until(self, moment: datetime) -> None:
        self.row.alive_until = moment
        # Merged, since another worker may have deleted the row while this one was paused.
        with self._service.database.writing() as session:
            session.merge(self.row)
