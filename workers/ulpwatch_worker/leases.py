"""Who holds a job. Every write is conditional on the attempt, so only the latest claim can finish it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, bindparam, func, insert, select, update
from sqlalchemy.orm import Session

from ulpwatch.jsonable import Json
from ulpwatch_server.db.engine import database_time, now
from ulpwatch_server.db.tables import MAX_ATTEMPTS, Part, Result, Run
from ulpwatch_server.results.recording import Record
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import record_tensors
from ulpwatch_worker.result_log import LOGGED, log_when_committed

# Built once: building this for each case took longer than running it.
_FIRST_QUEUED = (
    select(Result.id)
    .where(Result.id.in_(bindparam("among", expanding=True)), Result.status == "queued")
    .order_by(Result.id)
    .limit(1)
    .with_for_update(skip_locked=True)
)
_CLAIM = (
    update(Result)
    .where(Result.id == _FIRST_QUEUED.scalar_subquery(), Result.status == "queued")
    .values(status="running", attempt=Result.attempt + 1)
    .returning(Result.id, Result.attempt)
)
_LIMIT_IDLING = select(func.set_config("idle_in_transaction_session_timeout", bindparam("limit"), True))


class Lease(NamedTuple):
    result_id: int
    attempt: int

    @property
    def held(self) -> ColumnElement[bool]:
        return and_(Result.id == self.result_id, Result.attempt == self.attempt, Result.status == "running")


@contextmanager
def leasing(service: Service) -> Iterator[Session]:
    """A transaction whose locks end with a lease, should this process be paused while it holds them."""
    with service.database.writing() as session:
        if session.get_bind().dialect.name == "postgresql":
            limit = f"{math.ceil(service.settings.lease_s)}s"
            session.connection().execute(_LIMIT_IDLING, {"limit": limit})
        yield session


def claim_next(service: Service, result_ids: Sequence[int], worker: str) -> Lease | None:
    with leasing(service) as session:
        return claim_in(session, service, result_ids, worker)


def claim_in(session: Session, service: Service, result_ids: Sequence[int], worker: str) -> Lease | None:
    """Claims the first that is still queued. Other slots work through the same batch."""
    values = {"among": result_ids, "worker": worker, "started_at": now(), "due_at": _expiry(session, service)}
    row = session.connection().execute(_CLAIM, values).first()
    return Lease(*row) if row else None


def is_held(service: Service, lease: Lease) -> bool:
    with service.database.reading() as session:
        return session.scalar(select(Result.id).where(lease.held)) is not None


def renew(service: Service, lease: Lease) -> bool:
    with leasing(service) as session:
        renewal = update(Result).where(lease.held).values(due_at=_expiry(session, service))
        return session.scalar(renewal.returning(Result.id)) is not None


def finish(session: Session, lease: Lease, record: Record) -> bool:
    """Returns False, having written nothing, if the lease was lost."""
    final = update(Result).where(lease.held).returning(*LOGGED)
    ended = (
        session.connection().execute(final, {**record.columns, "due_at": None, "finished_at": now()}).all()
    )
    if not ended:
        return False
    log_when_committed(session, ended)
    if record.tensors:
        project_id = session.scalars(select(Run.project_id).where(Run.id == ended[0].run_id)).one()
        record_tensors(session, project_id, record.tensors)
    if record.parts:
        session.execute(insert(Part), [{**part, "result_id": lease.result_id} for part in record.parts])
    return True


def spend_attempt(session: Session, jobs: ColumnElement[bool], cause: str) -> None:
    """After a fault of ours, queues running jobs again or ends those out of attempts."""
    failed = ended_by_us(f"No verdict after {MAX_ATTEMPTS} attempts. The last time, {cause}")
    for last, values in ((True, failed), (False, {"status": "queued"})):
        chosen = update(Result).where(jobs, Result.status == "running", (Result.attempts_left <= 1) == last)
        spent = chosen.values(**values, attempts_left=Result.attempts_left - 1).returning(*LOGGED)
        log_when_committed(session, [row for row in session.execute(spent) if last])


def give_back(session: Session, jobs: ColumnElement[bool]) -> None:
    """Queues running jobs again, at no cost to their attempts."""
    session.execute(update(Result).where(jobs, Result.status == "running").values(status="queued"))


def ended_by_us(message: str) -> Json:
    error = {"status": "error", "error_kind": "infrastructure", "error_message": message}
    return {**error, "finished_at": now(), "due_at": None}


def release(session: Session, worker: str) -> None:
    """Gives back the jobs of a worker that was stopped on purpose."""
    give_back(session, and_(Result.due_at.is_not(None), Result.worker == worker))


def _expiry(session: Session, service: Service) -> datetime:
    return database_time(session) + timedelta(seconds=service.settings.lease_s)
