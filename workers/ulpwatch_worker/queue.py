"""The job queue, which is the table of results: claiming, renewing and finishing a case's lease.

Every write is conditional on the attempt's number, so only the latest claim can finish a case.
"""

import itertools
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self

from sqlalchemy import BindParameter, ColumnElement, and_, bindparam, event, func, insert, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from ulpwatch.jsonable import Json
from ulpwatch_server.db.engine import database_time, now
from ulpwatch_server.db.tables import MAX_ATTEMPTS, Part, Result, Run
from ulpwatch_server.logs import event_fields
from ulpwatch_server.results.recording import Record
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import record_tensors

logger = logging.getLogger(__name__)

# The supervisor creates this file in the worker's scratch folder, to tell the slots to claim no more cases.
STOPPING_FILE = "stopping"

# How often a heartbeat checks its lease. Between renewals it only reads, which never waits for a writer.
_CHECK_EVERY_S = 1

LOGGED_COLUMNS = (
    Result.id.label("result_id"),
    Result.run_id,
    Result.name,
    Result.status,
    Result.error_kind,
    Result.queue,
    Result.worker,
    Result.attempt,
    Result.kernel_seconds,
)

# Built once: building these for each case took longer than running them.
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
_SET_IDLE_TIMEOUT = select(func.set_config("idle_in_transaction_session_timeout", bindparam("limit"), True))


def _held(result_id: int | BindParameter[int], attempt: int | BindParameter[int]) -> ColumnElement[bool]:
    return and_(Result.id == result_id, Result.attempt == attempt, Result.status == "running")


_FINISH = (
    update(Result).where(_held(bindparam("held_id"), bindparam("held_attempt"))).returning(*LOGGED_COLUMNS)
)


class Lease(NamedTuple):
    result_id: int
    attempt: int

    @property
    def held(self) -> ColumnElement[bool]:
        """The SQL condition that this lease is still the current one."""
        return _held(self.result_id, self.attempt)


@contextmanager
def lease_transaction(service: Service) -> Iterator[Session]:
    """A write transaction. If this process is suspended in it, PostgreSQL frees its locks after one lease."""
    with service.database.writing() as session:
        if session.get_bind().dialect.name == "postgresql":
            limit = f"{math.ceil(service.settings.lease_s)}s"
            session.connection().execute(_SET_IDLE_TIMEOUT, {"limit": limit})
        yield session


def claim_next(service: Service, result_ids: Sequence[int], worker: str) -> Lease | None:
    with lease_transaction(service) as session:
        return claim_in_session(session, service, result_ids, worker)


def claim_in_session(
    session: Session, service: Service, result_ids: Sequence[int], worker: str
) -> Lease | None:
    """Claims the first of these cases that is still queued. Other slots work through the same batch."""
    values = {"among": result_ids, "worker": worker, "started_at": now(), "due_at": _expiry(session, service)}
    row = session.connection().execute(_CLAIM, values).first()
    return Lease(*row) if row else None


def is_held(service: Service, lease: Lease) -> bool:
    with service.database.reading() as session:
        return session.scalar(select(Result.id).where(lease.held)) is not None


def renew(service: Service, lease: Lease) -> bool:
    """Extends a lease. Returns False if it was already lost."""
    with lease_transaction(service) as session:
        renewal = update(Result).where(lease.held).values(due_at=_expiry(session, service))
        return session.scalar(renewal.returning(Result.id)) is not None


def finish(session: Session, lease: Lease, record: Record) -> bool:
    """Stores a case's result. Returns False, having written nothing, if the lease was lost."""
    held = {"held_id": lease.result_id, "held_attempt": lease.attempt}
    ended = (
        session.connection()
        .execute(_FINISH, {**record.columns, **held, "due_at": None, "finished_at": now()})
        .all()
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
    """After an infrastructure fault, queues running jobs again, or ends those that are out of attempts."""
    failed = infrastructure_error(f"No verdict after {MAX_ATTEMPTS} attempts. The last time, {cause}")
    for last, values in ((True, failed), (False, {"status": "queued"})):
        chosen = update(Result).where(jobs, Result.status == "running", (Result.attempts_left <= 1) == last)
        spent = chosen.values(**values, attempts_left=Result.attempts_left - 1).returning(*LOGGED_COLUMNS)
        log_when_committed(session, [row for row in session.execute(spent) if last])


def requeue(session: Session, jobs: ColumnElement[bool]) -> None:
    """Queues running jobs again, at no cost to their attempts."""
    session.execute(update(Result).where(jobs, Result.status == "running").values(status="queued"))


def infrastructure_error(message: str) -> Json:
    """The columns of a result that ends without a verdict, through no fault of its case."""
    error = {"status": "error", "error_kind": "infrastructure", "error_message": message}
    return {**error, "finished_at": now(), "due_at": None}


def release(session: Session, worker: str) -> None:
    """Queues again the jobs of a worker that was stopped on purpose."""
    requeue(session, and_(Result.due_at.is_not(None), Result.worker == worker))


def _expiry(session: Session, service: Service) -> datetime:
    return database_time(session) + timedelta(seconds=service.settings.lease_s)


class Heartbeat:
    """A thread that renews a lease, and sets `lost` if the case is cancelled or goes to another worker."""

    def __init__(self, service: Service, lost: threading.Event) -> None:
        self._service = service
        self._lost = lost
        self._lease: Lease | None = None
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def follow(self, lease: Lease) -> None:
        with self._lock:
            self._lease = lease
            self._lost.clear()

    def _beat(self) -> None:
        renewal_s = self._service.settings.lease_s / 4
        checks_per_renewal = math.ceil(renewal_s / _CHECK_EVERY_S)
        for count in itertools.count(1):
            if self._done.wait(renewal_s / checks_per_renewal):
                return
            if lease := self._lease:
                self._check(lease, renewing=count % checks_per_renewal == 0)

    def _check(self, lease: Lease, renewing: bool) -> None:
        try:
            held = renew(self._service, lease) if renewing else is_held(self._service, lease)
        except SQLAlchemyError as error:
            logger.warning("Could not renew the lease on result %d: %s", lease.result_id, error)
            return
        with self._lock:
            # The end of a finished case's lease must not stop the next case.
            if not held and lease == self._lease:
                self._lost.set()


def log_when_committed(session: Session, ended: Sequence[Any]) -> None:
    """Logs a line for each final result, once the transaction commits. The rows hold LOGGED_COLUMNS."""

    def log(_: Session) -> None:
        for row in ended:
            fields = event_fields("result", **row._asdict())
            logger.info("Result %d: %s", row.result_id, row.status, extra=fields)

    if ended and logger.isEnabledFor(logging.INFO):
        event.listen(session, "after_commit", log, once=True)
