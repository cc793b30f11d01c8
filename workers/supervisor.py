"""Keeps a Celery worker and the sweeper going for as long as a command runs."""

import contextlib
import logging
import os
import secrets
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from app.service import Service
from ulpwatch.processes import TetheredProcess, reaping_orphans
from workers.leases import release
from workers.sweeper import sweep

logger = logging.getLogger(__name__)

_SWEEP_EVERY_S = 1.0


@contextlib.contextmanager
def supervising(service: Service, slots: int) -> Iterator[None]:
    """With no slots, only the sweeper runs."""
    stop = threading.Event()
    with tempfile.TemporaryDirectory(prefix="ulpwatch-worker-", ignore_cleanup_errors=True) as scratch:
        pool = _Pool(service, slots, Path(scratch))
        thread = threading.Thread(target=_tend, args=(service, pool, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            pool.stop()


def _tend(service: Service, pool: "_Pool", stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            sweep(service, resend_all=pool.ensure_running())
            service.broker.prune()
        except Exception:
            logger.exception("The sweep failed, and will be tried again")
        stop.wait(min(_SWEEP_EVERY_S, service.settings.lease_s / 2))


class _Pool:
    def __init__(self, service: Service, slots: int, scratch: Path) -> None:
        self._service = service
        self._slots = slots
        self._scratch = scratch
        self._name = ""
        self._worker: TetheredProcess | None = None

    def ensure_running(self) -> bool:
        """Returns whether a worker had to be started."""
        if not self._slots or (self._worker and self._worker.process.poll() is None):
            return False
        if self._worker:
            logger.warning(
                "The Celery worker ended with status %d; starting another", self._worker.process.returncode
            )
            self._worker.kill()
        self._name = f"{secrets.token_hex(4)}@{socket.gethostname()}"
        environment = {
            **os.environ,
            "ULPWATCH_DATA": str(self._service.settings.data),
            "TMPDIR": str(self._scratch),
        }
        self._worker = TetheredProcess(
            "workers.pool", [self._name, str(self._slots)], self._scratch, env=environment
        )
        return True

    def stop(self) -> None:
        if self._worker is None:
            return
        # Every step of a job survives a kill, and Celery's own shutdown takes seconds.
        with reaping_orphans():
            self._worker.kill()
        with self._service.database.writing() as session:
            release(session, self._name)
