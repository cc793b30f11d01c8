"""Keeps a Celery worker and the periodic maintenance running until the command is stopped."""

import contextlib
import logging
import math
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from ulpwatch.backends.base import Device
from ulpwatch.execution.kernels.devices import probe_devices
from ulpwatch.processes import TetheredProcess, reaping_orphans
from ulpwatch.sandbox.policy import Isolation, Sandbox
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Result, Worker
from ulpwatch_server.monitoring.totals import fold_totals
from ulpwatch_server.retention.pruning import Retention
from ulpwatch_server.service import Service
from ulpwatch_server.workers.queues import all_workers
from ulpwatch_worker.queue import STOPPING_FILE, release
from ulpwatch_worker.sweeper import Sweeper

logger = logging.getLogger(__name__)

_SWEEP_EVERY_S = 1.0
_DRAIN_POLL_S = 0.1

_FORGET_AFTER = timedelta(days=30)
_MIN_REGISTRATION_S = 10

# Longer than Celery takes to start, and than its longest pause between tries to reconnect.
_STUCK_AFTER_S = 60


class WorkerOptions(NamedTuple):
    """What a worker offers. With no slots, only the maintenance runs. With no backends, all are probed."""

    slots: int
    backends: Sequence[str] | None
    labels: Sequence[str]
    no_sandbox: bool = False


class Shutdown:
    """The deadline for stopping. SIGTERM allows the grace period, and Ctrl-C none."""

    def __init__(self, grace_s: float) -> None:
        self.begun = threading.Event()
        # This file is created when the signal comes, to tell the slots to claim no more cases.
        self.flag: Path | None = None
        self._grace_s = grace_s
        self._deadline = math.inf

    @property
    def remaining_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def begin(self, number: int = signal.SIGINT) -> bool:
        """Returns whether this was the first request. A later one can only bring the deadline nearer."""
        first = self._deadline == math.inf
        grace_s = self._grace_s if number == signal.SIGTERM else 0
        self._deadline = min(self._deadline, time.monotonic() + grace_s)
        if first:
            if self.flag:
                # If the disk is full, the slots go on until the deadline.
                with contextlib.suppress(OSError):
                    self.flag.touch()
            self.begun.set()
        return first

    def catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt_once)

    def _interrupt_once(self, number: int, _: FrameType | None) -> None:
        """A second signal must not cut the clean-up short."""
        if self.begin(number):
            raise KeyboardInterrupt


@contextlib.contextmanager
def supervising(
    service: Service, options: WorkerOptions, sandbox: Sandbox | None, shutdown: Shutdown
) -> Iterator[None]:
    """Runs the worker in the background. On leaving the block, drains and stops it."""
    with tempfile.TemporaryDirectory(prefix="ulpwatch-worker-", ignore_cleanup_errors=True) as scratch:
        pool = _Pool(service, options, sandbox, Path(scratch))
        shutdown.flag = Path(scratch) / STOPPING_FILE
        thread = threading.Thread(target=_maintain, args=(service, pool, shutdown.begun), daemon=True)
        thread.start()
        try:
            yield
        finally:
            if not shutdown.begun.is_set():
                shutdown.begin()
            thread.join()
            pool.drain(shutdown)
            pool.stop()


def _maintain(service: Service, pool: "_Pool", stop: threading.Event) -> None:
    sweeper, retention = Sweeper(service), Retention(service)
    while not stop.is_set():
        try:
            sweeper.round()
            restarted = pool.ensure_running()
            service.broker.prune()
            pool.delete_old_builds()
            retention.start_if_due()
            fold_totals(service.database)
            if service.settings.health_file and not restarted:
                service.settings.health_file.touch()
        except Exception:
            logger.exception("The sweep failed, and will be tried again")
        stop.wait(min(_SWEEP_EVERY_S, service.settings.lease_s / 2))


class _Pool:
    """The Celery worker's process, which is restarted if it dies or stops taking messages."""

    def __init__(
        self, service: Service, options: WorkerOptions, sandbox: Sandbox | None, scratch: Path
    ) -> None:
        self._service = service
        self._options = options
        self._sandbox = sandbox
        self._scratch = scratch
        self._builds = scratch / "builds"
        self._name = f"{secrets.token_hex(4)}@{socket.gethostname()}"
        self._watchdog = ConsumerWatchdog(service, self._name)
        self._registration: Registration | None = None
        self._worker: TetheredProcess | None = None

    def ensure_running(self) -> bool:
        """Renews the registration, and starts the Celery worker if needed. Returns whether it did."""
        slots, backends, labels, _ = self._options
        if not (sandbox := self._sandbox):
            return False
        self._registration = self._registration or Registration(
            self._service, self._name, slots, labels, probe_devices(backends, sandbox), sandbox.isolation
        )
        self._registration.renew()
        if self._worker and self._worker.process.poll() is None:
            if not self._watchdog.is_stuck(self._registration.row.queues):
                return False
            logger.warning("The Celery worker takes no messages, and is killed")
            self._worker.process.kill()
            self._worker.process.wait()
        if self._worker:
            logger.warning(
                "The Celery worker ended with status %d; starting another", self._worker.process.returncode
            )
            self._worker.kill()
        queues = self._registration.row.queues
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
            TypeAdapter(Sandbox).dump_json(sandbox).decode(),
            *queues,
        ]
        # Celery announces its shutdown on stdout, which would bypass the log's format.
        self._worker = TetheredProcess(
            "ulpwatch_worker.pool", arguments, self._scratch, env=environment, stdout=subprocess.DEVNULL
        )
        return True

    def delete_old_builds(self) -> None:
        """Deletes what was compiled for runs that have ended. Each has a folder, named by its id."""
        for folder in self._builds.glob("*"):
            unfinished = Result.run_id == int(folder.name), Result.status.in_(("queued", "running"))
            with self._service.database.reading() as session:
                if session.scalar(select(Result.id).where(*unfinished).limit(1)) is None:
                    shutil.rmtree(folder, ignore_errors=True)

    def drain(self, shutdown: Shutdown) -> None:
        """Lets the cases under way finish, for as long as the shutdown allows."""
        if self._worker is None or self._registration is None or not shutdown.remaining_s:
            return
        logger.info("Stopping: cases under way get %.0f s", shutdown.remaining_s)
        # Celery takes no more messages, which are for other workers now, and waits for its tasks.
        self._worker.process.terminate()
        while shutdown.remaining_s and self._worker.process.poll() is None:
            with contextlib.suppress(SQLAlchemyError):
                self._registration.renew()
                if not _has_running_case(self._service, self._name):
                    return
            time.sleep(_DRAIN_POLL_S)

    def stop(self) -> None:
        if self._worker is None or self._registration is None:
            return
        # Every step of a job survives a kill, and Celery's own shutdown takes seconds.
        with reaping_orphans():
            self._worker.kill()
        try:
            with self._service.database.writing() as session:
                release(session, self._name)
            self._registration.end()
        except SQLAlchemyError as error:
            logger.warning("Unfinished cases go back when their leases end, since: %s", error)


class Registration:
    """A worker's row in the database: what it offers, and until when it counts as online."""

    def __init__(
        self,
        service: Service,
        name: str,
        slots: int,
        labels: Sequence[str],
        devices: Sequence[Device],
        isolation: Isolation,
    ) -> None:
        self._service = service
        self._lifetime = timedelta(seconds=max(service.settings.lease_s, _MIN_REGISTRATION_S))
        self.row = Worker(
            name=name,
            host=socket.gethostname(),
            slots=slots,
            labels=sorted(labels),
            devices=[device._asdict() for device in devices],
            isolation=isolation,
            alive_until=now() + self._lifetime,
        )
        with service.database.writing() as session:
            for other in all_workers(session):
                is_predecessor = (other.host, other.labels) == (self.row.host, self.row.labels)
                if (is_predecessor and not other.online) or other.alive_until < now() - _FORGET_AFTER:
                    session.delete(other)
            session.add(self.row)

    def renew(self) -> None:
        if self.row.alive_until - now() < self._lifetime * 3 / 4:
            self._set_alive_until(now() + self._lifetime)

    def end(self) -> None:
        self._set_alive_until(now())

    def _set_alive_until(self, moment: datetime) -> None:
        self.row.alive_until = moment
        # Merged, since another worker may have deleted the row while this one was paused.
        with self._service.database.writing() as session:
            session.merge(self.row)


class ConsumerWatchdog:
    """Detects a Celery worker that is alive but takes no messages, as happens after a broker restart."""

    def __init__(self, service: Service, worker: str) -> None:
        self._service = service
        self._worker = worker
        self._idle_since: float | None = None
        self._found_empty_at = -math.inf

    def is_stuck(self, queues: Sequence[str]) -> bool:
        """True once messages have long waited with no case running. A restart then interrupts nothing."""
        since, self._idle_since = self._idle_since or time.monotonic(), None
        if _has_running_case(self._service, self._worker) or not self._has_messages(queues):
            return False
        if time.monotonic() - since < _STUCK_AFTER_S:
            self._idle_since = since
        return self._idle_since is None

    def _has_messages(self, queues: Sequence[str]) -> bool:
        """An empty broker is asked seldom, since connecting to it would be most of an idle worker's work."""
        if time.monotonic() - self._found_empty_at < _STUCK_AFTER_S / 6:
            return False
        if not (found := self._service.broker.holds_messages(queues)):
            self._found_empty_at = time.monotonic()
        return found


def _has_running_case(service: Service, worker: str) -> bool:
    running = Result.due_at.is_not(None), Result.status == "running", Result.worker == worker
    with service.database.reading() as session:
        return session.scalar(select(Result.id).where(*running).limit(1)) is not None
