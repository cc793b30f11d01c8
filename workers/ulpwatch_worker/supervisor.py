"""Keeps a Celery worker and the sweeper going for as long as a command runs."""

import contextlib
import logging
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from ulpwatch.execution.kernels.devices import probe_devices
from ulpwatch.processes import TetheredProcess, reaping_orphans
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch_server.db.tables import Result
from ulpwatch_server.monitoring.totals import fold_totals
from ulpwatch_server.retention.pruning import Retention
from ulpwatch_server.service import Service
from ulpwatch_worker.hearing import Hearing
from ulpwatch_worker.isolation import SANDBOX_JSON
from ulpwatch_worker.leases import release
from ulpwatch_worker.presence import Presence
from ulpwatch_worker.shutdown import STOPPING_FILE, Shutdown
from ulpwatch_worker.sweeper import Sweeper

logger = logging.getLogger(__name__)

_SWEEP_EVERY_S = 1.0
_DRAIN_LOOK_EVERY_S = 0.1


class Offer(NamedTuple):
    """With no slots, only the sweeper runs. With no backends named, all are probed."""

    slots: int
    backends: Sequence[str] | None
    labels: Sequence[str]
    no_sandbox: bool = False


@contextlib.contextmanager
def supervising(
    service: Service, offer: Offer, sandbox: Sandbox | None, shutdown: Shutdown
) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="ulpwatch-worker-", ignore_cleanup_errors=True) as scratch:
        pool = _Pool(service, offer, sandbox, Path(scratch))
        shutdown.flag = Path(scratch) / STOPPING_FILE
        thread = threading.Thread(target=_tend, args=(service, pool, shutdown.begun), daemon=True)
        thread.start()
        try:
            yield
        finally:
            if not shutdown.begun.is_set():
                shutdown.begin()
            thread.join()
            pool.drain(shutdown)
            pool.stop()


def _tend(service: Service, pool: "_Pool", stop: threading.Event) -> None:
    sweeper, retention = Sweeper(service), Retention(service)
    while not stop.is_set():
        try:
            sweeper.round()
            restarted = pool.ensure_running()
            service.broker.prune()
            pool.forget_builds()
            retention.tend()
            fold_totals(service.database)
            if service.settings.health_file and not restarted:
                service.settings.health_file.touch()
        except Exception:
            logger.exception("The sweep failed, and will be tried again")
        stop.wait(min(_SWEEP_EVERY_S, service.settings.lease_s / 2))


class _Pool:
    def __init__(self, service: Service, offer: Offer, sandbox: Sandbox | None, scratch: Path) -> None:
        self._service = service
        self._offer = offer
        self._sandbox = sandbox
        self._scratch = scratch
        self._builds = scratch / "builds"
        self._name = f"{secrets.token_hex(4)}@{socket.gethostname()}"
        self._hearing = Hearing(service, self._name)
        self._presence: Presence | None = None
        self._worker: TetheredProcess | None = None

    def ensure_running(self) -> bool:
        """Returns whether a worker had to be started."""
        slots, backends, labels, _ = self._offer
        if not (sandbox := self._sandbox):
            return False
        self._presence = self._presence or Presence(
            self._service, self._name, slots, labels, probe_devices(backends, sandbox), sandbox.isolation
        )
        self._presence.renew()
        if self._worker and self._worker.process.poll() is None:
            if not self._hearing.is_lost(self._presence.row.queues):
                return False
            logger.warning("The Celery worker takes no messages, and is killed")
            self._worker.process.kill()
            self._worker.process.wait()
        if self._worker:
            logger.warning(
                "The Celery worker ended with status %d; starting another", self._worker.process.returncode
            )
            self._worker.kill()
        queues = self._presence.row.queues
        self._service.broker.declare(queues)
        environment = {
            **os.environ,
            "ULPWATCH_DATA": str(self._service.settings.data),
            "TMPDIR": str(self._scratch),
        }
        arguments = [
            self._name,
            str(slots),
            str(self._builds),
            SANDBOX_JSON.dump_json(sandbox).decode(),
            *queues,
        ]
        # Celery prints its shutdown there, past the log and its format.
        self._worker = TetheredProcess(
            "ulpwatch_worker.pool", arguments, self._scratch, env=environment, stdout=subprocess.DEVNULL
        )
        return True

    def forget_builds(self) -> None:
        """Deletes what was compiled for runs that have ended. Each has a folder, named by its id."""
        for folder in self._builds.glob("*"):
            unfinished = Result.run_id == int(folder.name), Result.status.in_(("queued", "running"))
            with self._service.database.reading() as session:
                if session.scalar(select(Result.id).where(*unfinished).limit(1)) is None:
                    shutil.rmtree(folder, ignore_errors=True)

    def drain(self, shutdown: Shutdown) -> None:
        """Lets the cases under way finish, for as long as the shutdown allows."""
        if self._worker is None or self._presence is None or not shutdown.remaining_s:
            return
        logger.info("Stopping: cases under way get %.0f s", shutdown.remaining_s)
        # Celery takes no more messages, which are for other workers now, and waits for its tasks.
        self._worker.process.terminate()
        mine = Result.due_at.is_not(None), Result.status == "running", Result.worker == self._name
        while shutdown.remaining_s and self._worker.process.poll() is None:
            with contextlib.suppress(SQLAlchemyError):
                self._presence.renew()
                with self._service.database.reading() as session:
                    if session.scalar(select(Result.id).where(*mine).limit(1)) is None:
                        return
            time.sleep(_DRAIN_LOOK_EVERY_S)

    def stop(self) -> None:
        if self._worker is None or self._presence is None:
            return
        # Every step of a job survives a kill, and Celery's own shutdown takes seconds.
        with reaping_orphans():
            self._worker.kill()
        try:
            with self._service.database.writing() as session:
                release(session, self._name)
            self._presence.end()
        except SQLAlchemyError as error:
            logger.warning("Unfinished cases go back when their leases end, since: %s", error)
