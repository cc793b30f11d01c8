"""Chooses the queue of each case, and finds the queues that no worker serves."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.cases.schema import NO_BACKEND, Case, route_of
from ulpwatch_server.auth.callers import ForbiddenError
from ulpwatch_server.db.tables import LABEL_MARK, SANDBOXED, Result, Worker
from ulpwatch_server.service import Service


def all_workers(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).order_by(Worker.host, Worker.started_at)).all()


class Routing:
    """Chooses the queues of one run's cases."""

    def __init__(self, session: Session, service: Service, by_admin: bool) -> None:
        self._by_admin = by_admin
        # This process knows of its own worker before that has probed its devices and written its row.
        self._own_unsandboxed = service.runs_unsandboxed
        workers = all_workers(session)
        self._claimed = {label for worker in workers for label in worker.labels}
        self._online = {queue for worker in workers if worker.online for queue in worker.queues}
        self._known = {queue for worker in workers for queue in worker.queues}

    def queue_for(self, case: Case, device: str) -> str:
        """A device label that no worker claims is only a name, and any worker with the backend will do."""
        queue = route_of(case) + (LABEL_MARK + device if case.kernels and device in self._claimed else "")
        if self._by_admin or not (case.kernels or case.references):
            return queue
        if self._lacks_sandbox(queue):
            raise ForbiddenError(
                f"The case {case.name!r} runs code, and no worker for it has a sandbox. Without one, only "
                "code that the service's admin posted may run. Give a worker bubblewrap, or post the case "
                "with the admin token."
            )
        return SANDBOXED + queue

    def _lacks_sandbox(self, queue: str) -> bool:
        """Refusing only spares the poster a long wait.

        It is the queue that keeps the code from such workers.
        """
        if self._own_unsandboxed:
            return SANDBOXED + queue not in self._online
        return queue in self._online and SANDBOXED + queue not in self._known


def describe_queue(queue: str) -> str:
    """Says in words which worker a queue needs."""
    route, _, label = queue.removeprefix(SANDBOXED).partition(LABEL_MARK)
    return (
        ("a sandboxed worker" if queue.startswith(SANDBOXED) else "a worker")
        + ("" if route == NO_BACKEND else f" with {route}")
        + (f" that claims {label!r}" if label else "")
    )


def unserved_queues(session: Session, run_id: int | None = None) -> dict[str, str]:
    """Returns the queues in which results wait with no worker online, each with the worker that it needs."""
    waiting = select(Result.queue).where(Result.status == "queued").distinct()
    waiting = waiting.where(Result.due_at.is_not(None) if run_id is None else Result.run_id == run_id)
    served = {queue for worker in all_workers(session) if worker.online for queue in worker.queues}
    return {queue: describe_queue(queue) for queue in sorted(session.scalars(waiting)) if queue not in served}
