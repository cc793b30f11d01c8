"""What a pool process does with a message."""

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
from ulpwatch_worker.heartbeat import Heartbeat
from ulpwatch_worker.leases import Lease, claim_in, claim_next, finish, give_back, leasing, spend_attempt
from ulpwatch_worker.patience import FREE_TRIES, patiently, pause_s
from ulpwatch_worker.turns import TURN_S, Turns
from ulpwatch_worker.verifier import LimitedVerifier, Verifier

logger = logging.getLogger(__name__)


class Postponed:
    """The end of an attempt that met an outage, which costs the case nothing."""


# A result, a fault of ours, an outage, or None if the lease was lost.
Ending = Record | str | Postponed | None


class Slot:
    """One pool process. Without a `verifier`, it runs cases itself, and limits only their kernels."""

    def __init__(self, service: Service, worker: str, verifier: LimitedVerifier | None = None) -> None:
        self._service = service
        self._worker = worker
        self._verifier = verifier or Verifier(service)
        self.is_stopping: Callable[[], bool] = lambda: False

    def work(self, queues: Sequence[str]) -> None:
        """Gives each waiting run a turn, until none is left. If it stops early, the sweeper wakes it."""
        turns = Turns(self._service, queues)
        try:
            while sum(self.verify_batch(batch.run_id, batch.result_ids) for batch in turns.round()):
                pass
        except Exception as error:
            if not outage_of(error):
                raise
            logger.warning("No case can be claimed for now: %s", error)
        finally:
            self._verifier.release()

    def verify_batch(self, run_id: int, result_ids: Sequence[int]) -> bool:
        """One turn. Returns whether any case could be claimed."""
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
                goes_on = isinstance(ending, Record) and time.monotonic() < deadline
                remaining = [each for each in result_ids if each > lease.result_id] if goes_on else []
                lease = patiently(partial(self._end, lease, ending, remaining))
        return True

    def _end(self, lease: Lease, ending: Ending, remaining: Sequence[int]) -> Lease | None:
        """One wait for the disk ends this case and claims the next. A repeat finds the lease gone."""
        with leasing(self._service) as session:
            if isinstance(ending, str):
                spend_attempt(session, lease.held, without_secrets(ending, self._service.settings))
            elif isinstance(ending, Postponed):
                give_back(session, lease.held)
            elif ending and not finish(session, lease, ending):
                logger.warning(
                    "Result %d was finished after its lease ended, and is discarded", lease.result_id
                )
            goes_on = remaining and not self.is_stopping()
            return claim_in(session, self._service, remaining, self._worker) if goes_on else None

    def _attempt(self, run_id: int, lease: Lease) -> Ending:
        try:
            ending = self._verifier.verify(run_id, lease.result_id)
        except StoppedError:
            logger.info("Result %d lost its lease, so its case was stopped", lease.result_id)
            return None
        if isinstance(ending, Record):
            return ending
        if not ending.is_outage:
            return ending.cause
        logger.warning("Result %d waits %g s after %s", lease.result_id, pause_s(lease.attempt), ending.cause)
        # With the lease held, or other slots would use up its tries meanwhile.
        self._verifier.stop.wait(pause_s(lease.attempt))
        return Postponed() if lease.attempt <= FREE_TRIES else ending.cause
