"""Sends the queued messages in the background, and retries those that fail. Any number of servers may do so.

Each address gets its messages in order, on a thread of its own, so a slow one holds up no other.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from ulpwatch_server.db.engine import Database, database_time
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.db.tables import Delivery, NotifyAddress, Project
from ulpwatch_server.notifications.announcements import announce_next, watched_projects
from ulpwatch_server.notifications.apprise_process import TIME_LIMIT_S, send

logger = logging.getLogger(__name__)

# The pause after each failed attempt but the last.
RETRY_PAUSES_S = (2, 5, 15, 60, 300, 900, 1800, 3600, 3600)
_MAX_AGE = timedelta(days=1)
# A claimed message is due again after this long, in case its server has died.
_LEASE = timedelta(seconds=TIME_LIMIT_S + 30)
_ROUND_EVERY_S = 1.0
_MOST_SENDERS = 16
# For one project in one round, so that a long import delays no other project's messages.
_MOST_STEPS = 50


@contextlib.contextmanager
def notifying(database: Database, grace_s: Callable[[], float]) -> Iterator[None]:
    """Announces and delivers until the block ends. Deliveries under way then get `grace_s()` to finish."""
    stop = threading.Event()
    senders: dict[int, threading.Thread] = {}

    def keep_notifying() -> None:
        while not stop.wait(_ROUND_EVERY_S):
            with _logging_failure():
                announce(database)
                _start_senders(database, senders, stop)

    thread = threading.Thread(target=keep_notifying, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + grace_s()
        for each in (thread, *senders.values()):
            each.join(max(deadline - time.monotonic(), 0))


def announce(database: Database) -> None:
    """Queues the messages for the runs that have finished."""
    with database.reading() as session:
        projects = watched_projects(session)
    for project_id in projects:
        with _logging_failure():
            for _ in range(_MOST_STEPS):
                if not announce_next(database, project_id):
                    break


def deliver_next(database: Database, address_id: int) -> bool:
    """Tries an address's oldest message. Returns False if none is due, or another server has claimed it."""
    with database.writing() as session:
        if (claimed := _claim(session, address_id)) is None:
            return False
        url = session.get_one(NotifyAddress, address_id).url
    if is_stale := claimed.due_at - _LEASE - claimed.created_at > _MAX_AGE:
        error: str | None = "the message waited for over a day"
    else:
        error = send(url.get_secret_value(), claimed.title, claimed.body, claimed.kind)
    with database.writing() as session:
        _record(session, claimed, error, is_last=is_stale or claimed.attempts > len(RETRY_PAUSES_S))
    return True


def _start_senders(database: Database, senders: dict[int, threading.Thread], stop: threading.Event) -> None:
    def deliver_all(address_id: int) -> None:
        with _logging_failure():
            while not stop.is_set() and deliver_next(database, address_id):
                pass

    for address_id in [key for key, thread in senders.items() if not thread.is_alive()]:
        del senders[address_id]
    with database.reading() as session:
        oldest = select(func.min(Delivery.id)).group_by(Delivery.address_id).correlate(None)
        is_due = Delivery.id.in_(oldest), Delivery.due_at <= database_time(session)
        due = session.scalars(select(Delivery.address_id).where(*is_due).order_by(Delivery.due_at)).all()
    for address_id in due:
        if address_id not in senders and len(senders) < _MOST_SENDERS:
            thread = threading.Thread(target=deliver_all, args=(address_id,), daemon=True)
            thread.start()
            senders[address_id] = thread


def _claim(session: Session, address_id: int) -> Delivery | None:
    moment = database_time(session)
    oldest = select(func.min(Delivery.id)).filter_by(address_id=address_id).correlate(None).scalar_subquery()
    claim = update(Delivery).where(Delivery.id == oldest, Delivery.due_at <= moment)
    claim = claim.values(due_at=moment + _LEASE, attempts=Delivery.attempts + 1)
    return session.scalar(claim.returning(Delivery))


def _record(session: Session, claimed: Delivery, error: str | None, is_last: bool) -> None:
    moment = database_time(session)
    # The lease's end tells this claim from a later one.
    still_ours = Delivery.id == claimed.id, Delivery.due_at == claimed.due_at
    if error is None or is_last:
        session.execute(delete(Delivery).where(*still_ours))
    else:
        pause = timedelta(seconds=RETRY_PAUSES_S[claimed.attempts - 1])
        session.execute(update(Delivery).where(*still_ours).values(due_at=moment + pause))
    if (address := session.get(NotifyAddress, claimed.address_id, with_for_update=True)) is None:
        return
    address.error = error
    if error is None:
        address.delivered_at = moment
        return
    address.failed_at = moment
    address.dropped += is_last
    logger.warning(
        "A message to notify[%d] (%s) of %s %s: %s",
        address.position,
        address.service,
        session.get_one(Project, address.project_id).name,
        "is dropped" if is_last else "will be tried again",
        error,
    )


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The sweeper already reports an outage every second.
        if not outage_of(error):
            logger.exception("Notifying failed, and will be tried again")
