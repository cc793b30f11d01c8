"""The body of the Celery task: a slot claims cases, verifies them and stores how each one ended."""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ulpwatch.errors import has_room
from ulpwatch.execution.kernels.channel import StoppedError
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.logs import without_secrets
from ulpwatch_server.results.recording import Record
from ulpwatch_server.service import Service
from ulpwatch_worker.queue import (
    Heartbeat,
    Lease,
    claim_in_session,
    claim_next,
    finish,
    lease_transaction,
    requeue,
    spend_attempt,
)
from ulpwatch_worker.retry import MAX_OUTAGE_RETRIES, backoff_s, retry_during_outage
from ulpwatch_worker.scheduler import TURN_S, Scheduler
from ulpwatch_worker.verifier import VerifierProcess

logger = logging.getLogger(__name__)

# A longer list slows every claim. If other slots took all of these, the scheduler is asked again.
_CLAIM_AMONG = 16


class _Postponed:
    """An attempt met an outage. The case is queued again, and keeps all its attempts."""


# How an attempt ended: a result, the cause of an infrastructure fault, an outage, or None for a lost lease.
_Ending = Record | str | _Postponed | None


class Slot:
    """Runs one case at a time. Each process of the Celery pool has one."""

    def __init__(self, service: Service, worker: str, verifier: VerifierProcess) -> None:
        self._service = service
        self._worker = worker
        self._verifier = verifier
        self.is_stopping: Callable[[], bool] = lambda: False

    def work(self, queues: Sequence[str]) -> None:
        """Gives each waiting run a turn, until none is left. If this ends early, the sweeper restarts it."""
        scheduler = Scheduler(self._service, queues)
        try:
            while sum(self.verify_batch(batch.run_id, batch.result_ids) for batch in scheduler.round()):
                pass
        except Exception as error:
            if not outage_of(error):
                raise
            logger.warning("No case can be claimed for now: %s", error)
        finally:
            self._verifier.release()

    def verify_batch(self, run_id: int, result_ids: Sequence[int]) -> bool:
        """Runs a batch's cases for one turn. Returns whether any could be claimed."""
        if self.is_stopping():
            return False
        if not has_room(Path(tempfile.gettempdir())):
            logger.warning("%s is full, so cases are left to other workers", tempfile.gettempdir())
            return False
        if not (lease := claim_next(self._service, result_ids, self._worker)):
            return False
        deadline = time.monotonic() + TURN_S
        with Heartbeat(self._service, self._verifier.stop) as heartbeat:
            while lease:
                heartbeat.follow(lease)
                ending = self._attempt(run_id, lease)
                continues = isinstance(ending, Record) and time.monotonic() < deadline
                remaining = [each for each in result_ids if each > lease.result_id] if continues else []
                lease = retry_during_outage(partial(self._end, lease, ending, remaining[:_CLAIM_AMONG]))
        return True

    def _end(self, lease: Lease, ending: _Ending, remaining: Sequence[int]) -> Lease | None:
        """Ends this case and claims the next in one commit. A repeat is safe, as the lease is then gone."""
        with lease_transaction(self._service) as session:
            if isinstance(ending, str):
                spend_attempt(session, lease.held, without_secrets(ending, self._service.settings))
            elif isinstance(ending, _Postponed):
                requeue(session, lease.held)
            elif ending and not finish(session, lease, ending):
                logger.warning(
                    "Result %d was finished after its lease ended, and is discarded", lease.result_id
                )
            continues = remaining and not self.is_stopping()
            return claim_in_session(session, self._service, remaining, self._worker) if continues else None

    def _attempt(self, run_id: int, lease: Lease) -> _Ending:
        try:
            ending = self._verifier.verify(run_id, lease.result_id)
        except StoppedError:
            logger.info("Result %d lost its lease, so its case was stopped", lease.result_id)
            return None
        if isinstance(ending, Record):
            return ending
        if not ending.is_outage:
            return ending.cause
        logger.warning(
            "Result %d waits %g s after %s", lease.result_id, backoff_s(lease.attempt), ending.cause
        )
        # Wait while holding the lease, or other slots would use up the case's retries meanwhile.
        self._verifier.stop.wait(backoff_s(lease.attempt))
        return _Postponed() if lease.attempt <= MAX_OUTAGE_RETRIES else ending.cause
