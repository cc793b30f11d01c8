from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.hosts.models import LABEL_MARK, Worker
from app.results.models import Result
from ulpwatch.cases.labels import NO_BACKEND, route_of
from ulpwatch.cases.schema import Case


def all_workers(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).order_by(Worker.host, Worker.started_at)).all()


def claimed_labels(session: Session) -> set[str]:
    return {label for worker in all_workers(session) for label in worker.labels}


def queue_for(case: Case, device: str, claimed: Collection[str]) -> str:
    """A label that no worker claims is only a name, and any worker with the backend will do."""
    return route_of(case) + (LABEL_MARK + device if case.kernels and device in claimed else "")


def describe_queue(queue: str) -> str:
    route, _, label = queue.partition(LABEL_MARK)
    return (
        "a worker"
        + ("" if route == NO_BACKEND else f" with {route}")
        + (f" that claims {label!r}" if label else "")
    )


def unserved_queues(session: Session, run_id: int | None = None) -> dict[str, str]:
    """The queues in which results wait with no worker online, each with what it waits for."""
    waiting = select(Result.queue).where(Result.status == "queued").distinct()
    waiting = waiting.where(Result.due_at.is_not(None) if run_id is None else Result.run_id == run_id)
    served = {queue for worker in all_workers(session) if worker.online for queue in worker.queues}
    return {queue: describe_queue(queue) for queue in sorted(session.scalars(waiting)) if queue not in served}
