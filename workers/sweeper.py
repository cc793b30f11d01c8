"""Makes up for dead workers and lost messages. Any number of sweepers may run at once."""

from datetime import datetime, timedelta

from sqlalchemy import select, update

from app.database import now
from app.hosts.queries import all_workers, unserved_queues
from app.results.models import Result
from app.results.queries import jobs_where
from app.runs.models import Run
from app.service import Service
from workers.leases import ended_by_us, spend_attempt

# A queued job is sent again after 1, 2, 4 and then every 8 leases: a long queue is not a lost message.
_MAX_DOUBLINGS = 3


def sweep(service: Service, resend_all: bool = False) -> None:
    """`resend_all` is for a worker that has just started, since the last may have died holding messages."""
    moment = now()
    due = Result.due_at.is_not(None) if resend_all else Result.due_at <= moment
    with service.database.reading() as session:
        if session.scalar(select(Result.id).where(due).limit(1)) is None:
            return
    with service.database.writing() as session:
        runs = spend_attempt(session, Result.due_at <= moment, "the worker died or stopped answering.")
        # A dead worker took the rest of its batch with it.
        waiting = (Result.status == "queued") & (due | Result.run_id.in_(runs))
        jobs = jobs_where(session, waiting)
        for resends in range(_MAX_DOUBLINGS, -1, -1):
            later = min(resends + 1, _MAX_DOUBLINGS)
            delay = timedelta(seconds=service.settings.lease_s * 2**later)
            chosen = update(Result).where(waiting, Result.resends == resends)
            session.execute(chosen.values(resends=later, due_at=moment + delay))
    service.broker.wake(jobs)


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
        abandoned = {
            queue: wanted for queue, wanted in unserved_queues(session).items() if queue not in recent
        }
    for queue, wanted in abandoned.items():
        overdue = (
            Result.due_at.is_not(None),
            Result.status == "queued",
            Result.run.has(Run.created_at <= cutoff),
        )
        ended = ended_by_us(f"This case waited {wait_s:g} s for {wanted}, and none came.")
        with service.database.writing() as session:
            session.execute(update(Result).where(Result.queue == queue, *overdue).values(**ended))
