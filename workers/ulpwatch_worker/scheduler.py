"""Chooses a slot's next cases, taking turns between runs so that a large run cannot starve a small one.

Each query reads a bounded piece of the index of unfinished results, however long the queue is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from sqlalchemy import Select, func, literal, select, tuple_
from sqlalchemy.orm import Session

from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.service import Service

# Changing runs restarts the kernel's process, so a turn must be long enough to pay for that.
TURN_CASES = 128
TURN_S = 5
# How far a slot looks for a kernel of its own. Slots that share one must each start a process for it.
_TURNS_AHEAD = 8


class Batch(NamedTuple):
    """The queued cases of one run that share a kernel, for one turn."""

    run_id: int
    kernel_digest: str | None
    result_ids: list[int]


class Scheduler:
    def __init__(self, service: Service, queues: Sequence[str]) -> None:
        self._database = service.database
        self._queues = queues
        self._loaded_kernel: str | None = None

    def round(self) -> Iterator[Batch]:
        """Yields a batch of each waiting run. Later runs wait for the next round, so that this one ends."""
        with self._database.reading() as session:
            newest = session.scalar(select(func.max(Run.id))) or 0
            waiting = set(waiting_queues(session))
        for queue in filter(waiting.__contains__, self._queues):
            first = 0
            while (batch := self._next_batch(queue, first)) and batch.run_id <= newest:
                self._loaded_kernel, first = batch.kernel_digest, batch.run_id + 1
                yield batch

    def _next_batch(self, queue: str, first_run: int) -> Batch | None:
        with self._database.reading() as session:
            query = _queued_from(queue, first_run).limit(_TURNS_AHEAD * TURN_CASES)
            with session.connection().execute(query) as found:
                first = found.fetchone()
                if first is None or first.queue != queue:
                    return None
                run_id = first.run_id
                rows = [first, *takewhile(lambda row: row[:2] == (queue, run_id), found)]
            running = select(Result.kernel_digest).where(Result.run_id == run_id, Result.status == "running")
            busy_kernels = set(session.scalars(running))
        by_kernel: dict[str | None, list[int]] = defaultdict(list)
        for row in rows:
            by_kernel[row.kernel_digest].append(row.id)
        # Prefer the kernel that this slot has loaded, and then one that no other slot is compiling.
        kernel = min(by_kernel, key=lambda digest: (digest != self._loaded_kernel, digest in busy_kernels))
        return Batch(run_id, kernel, by_kernel[kernel][:TURN_CASES])


def waiting_queues(session: Session) -> Iterator[str]:
    """The queues that have waiting cases. It skips through the index, where DISTINCT would read every row."""
    row = session.execute(_queued().limit(1)).first()
    while row:
        yield row.queue
        row = session.execute(_queued().where(Result.queue > row.queue).limit(1)).first()


def _queued_from(queue: str, run_id: int) -> Select[str, int, int, str | None]:
    """Queued cases from this queue and run onwards, including those of later queues.

    With `queue = ?` instead, the query planner may choose to scan finished results.
    """
    return _queued().where(tuple_(Result.queue, Result.run_id) >= tuple_(literal(queue), literal(run_id)))


def _queued() -> Select[str, int, int, str | None]:
    return (
        select(Result.queue, Result.run_id, Result.id, Result.kernel_digest)
        .where(Result.due_at.is_not(None), Result.status == "queued")
        .order_by(Result.queue, Result.run_id, Result.id)
    )
