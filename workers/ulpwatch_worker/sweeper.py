"""Recovers from dead workers and lost messages. Any number of sweepers may run at once."""

import time
from datetime import datetime, timedelta

from sqlalchemy import select, update

from ulpwatch_server.db.engine import database_time, now
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.service import Service
from ulpwatch_server.workers.queues import all_workers, describe_queue
from ulpwatch_worker.queue import (
    LOGGED_COLUMNS,
    infrastructure_error,
    lease_transaction,
    log_when_committed,
    spend_attempt,
)
from ulpwatch_worker.scheduler import waiting_queues

# A query for expired leases that takes this long counts as an outage, even if it succeeds.
_STALL_S = 5


class Sweeper:
    """Sweeps repeatedly. After a database outage, it gives workers time to renew their leases."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._connected_since: datetime | None = None

    def round(self) -> None:
        # Left unset if the database fails.
        since, self._connected_since = self._connected_since, None
        started = time.monotonic()
        expired = _expired_leases(self._service)
        if since is None or time.monotonic() - started > _STALL_S:
            since = now()
        # A living worker renews twice in this time.
        if now() - since >= timedelta(seconds=self._service.settings.lease_s / 2):
            _reclaim(self._service, expired)
        end_unserved(self._service, since)
        _wake_workers(self._service)
        self._connected_since = since


def sweep(service: Service) -> None:
    """Reclaims expired leases and wakes workers at once, with no grace after an outage."""
    _reclaim(service, _expired_leases(service))
    _wake_workers(service)


def _expired_leases(service: Service) -> list[int]:
    with service.database.reading() as session:
        expired = Result.status == "running", Result.due_at <= database_time(session)
        return list(session.scalars(select(Result.id).where(*expired)))


def _reclaim(service: Service, result_ids: list[int]) -> None:
    if not result_ids:
        return
    with lease_transaction(service) as session:
        # Locked rows are skipped, so this can neither deadlock nor hang on a suspended worker's transaction.
        still_expired = select(Result.id).where(
            Result.id.in_(result_ids), Result.due_at <= database_time(session)
        )
        locked = session.scalars(still_expired.with_for_update(skip_locked=True)).all()
        spend_attempt(session, Result.id.in_(locked), "the worker died or stopped answering.")


def _wake_workers(service: Service) -> None:
    """Tops up the broker, so that each queue with waiting cases has a message for each of its slots."""
    with service.database.reading() as session:
        queues = list(waiting_queues(session))
        online = [worker for worker in all_workers(session) if worker.online] if queues else []
        slots = {queue: sum(worker.slots for worker in online if queue in worker.queues) for queue in queues}
    service.broker.top_up({queue: max(count, 1) for queue, count in slots.items()})


def end_unserved(service: Service, watching_since: datetime) -> None:
    """Ends the cases that no worker could take for the stated time, so that CI neither hangs nor passes.

    Time in which the service itself was down does not count.
    """
    wait_s = service.settings.worker_wait_s
    cutoff = now() - timedelta(seconds=wait_s)
    if cutoff < watching_since:
        return
    with service.database.reading() as session:
        recent = {
            queue for worker in all_workers(session) if worker.alive_until > cutoff for queue in worker.queues
        }
        abandoned = [queue for queue in waiting_queues(session) if queue not in recent]
    for queue in abandoned:
        overdue = (
            Result.due_at.is_not(None),
            Result.status == "queued",
            Result.run.has(Run.created_at <= cutoff),
        )
        ended = infrastructure_error(
            f"This case waited {wait_s:g} s for {describe_queue(queue)}, and none came."
        )
        with service.database.writing() as session:
            ending = update(Result).where(Result.queue == queue, *overdue).values(**ended)
            log_when_committed(session, session.execute(ending.returning(*LOGGED_COLUMNS)).all())
