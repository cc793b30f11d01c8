"""Runs a claimed case and stores its tensors, in a child process that is killed if it passes a limit."""

import contextlib
import faulthandler
import logging
import math
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Row, bindparam, select
from sqlalchemy.exc import DBAPIError

from ulpwatch.cases.plan import CasePlan, plan_point
from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import Point
from ulpwatch.execution.case_process import CaseKilledError, CaseProcess, Save
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.channel import StoppedError
from ulpwatch.execution.kernels.runner import KernelRunner
from ulpwatch.execution.result import CaseResult
from ulpwatch.progress import progress
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.db.tables import Result, Run, StoredCase
from ulpwatch_server.logs import start_logging
from ulpwatch_server.results.recording import Record, record_outcome
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_server.storage.catalog import tensor_describer
from ulpwatch_worker.retry import retry_during_outage

logger = logging.getLogger(__name__)

# The time allowed beyond a case's own limits, for work that they do not cover, such as writing to the store.
_HANG_AFTER_S = 1800
# A failure is saved early, in case its process is killed. Only a case this slow saves its tensors then too:
# a quicker one is far from its limits, and storing them twice would slow it.
_SAVE_TENSORS_AFTER_S = 0.25
_STDERR = 2
# Points never change, and reading this many costs little more than reading one.
_POINTS_READ = 32
_POINTS = (
    select(
        Result.id,
        Result.case_id,
        Result.name,
        Result.dims,
        Result.params,
        Result.dtype,
        Result.hard_values,
        Run.project_id,
    )
    .join(Run)
    .where(Result.id.between(bindparam("first"), bindparam("last")))
)


class Fault(NamedTuple):
    """An attempt that ended through no fault of the case."""

    cause: str
    is_outage: bool = False


class _ParsedCase(NamedTuple):
    id: int
    case: Case
    time_limit_s: float


class Verifier:
    """Verifies cases in this process, and keeps their kernels loaded. Slots share the folder `builds`."""

    def __init__(
        self,
        service: Service,
        builds: Path | None,
        sandbox: Sandbox | None,
        save: Save,
        alarm: Callable[[int], object] = lambda _: None,
    ) -> None:
        """`alarm` ends this process after so many seconds, unless it is called again with 0."""
        self._alarm = alarm
        self._service = service
        self._builds = builds
        self._sandbox = sandbox
        self._save = save
        self._runner = KernelRunner(None, sandbox)
        self._run_id: int | None = None
        # The points of a sweep come one after another, and their case may list thousands of files.
        self._case: _ParsedCase | None = None
        self._points: dict[int, Row[*tuple[Any, ...]]] = {}
        self.stop = self._runner.stop

    def verify(self, run_id: int, result_id: int) -> Record | Fault:
        # Nothing carries over between runs: a header or module on this host may be what changed.
        if run_id != self._run_id:
            self.release()
            builds = self._builds / str(run_id) if self._builds else None
            self._runner = KernelRunner(builds, self._sandbox, self._service.store.get)
            self._runner.stop, self._run_id = self.stop, run_id
        try:
            return self._verify(result_id)
        except (StoppedError, MemoryError):
            raise
        except Exception as error:
            return _fault_of(result_id, error)

    def release(self) -> None:
        """Ends the kernels' processes, which may hold much of the host's or a device's memory."""
        self._runner.close()
        self._case, self._points = None, {}

    def _verify(self, result_id: int) -> Record | Fault:
        plan, time_limit_s = retry_during_outage(partial(self._plan, result_id))
        started, store = time.monotonic(), self._service.store
        keep_bytes = self._service.settings.keep_tensor_bytes

        def record(outcome: CaseResult, keep: int) -> Record:
            # Reusing a stored file needs the database, whose outage must not cost the verdict.
            return retry_during_outage(partial(record_outcome, outcome, store, keep), DBAPIError)

        def save(failure: CaseResult) -> None:
            is_slow = time.monotonic() - started > _SAVE_TENSORS_AFTER_S
            self._save(record(failure, keep_bytes if is_slow else 0))

        self._alarm(math.ceil(time_limit_s + plan.case.judging_time_s + _HANG_AFTER_S))
        try:
            fetch = progress.untimed("reading a stored tensor")(store.get)
            outcome = run_case(plan, fetch, self._runner, save)
            if (error := outcome.error) and error.kind == "infrastructure":
                if error.__cause__ and outage_of(error.__cause__):
                    raise error.__cause__
                return Fault(error.message)
            return record(outcome, keep_bytes)
        finally:
            self._alarm(0)

    def _plan(self, result_id: int) -> tuple[CasePlan, float]:
        with self._service.database.reading() as session:
            if result_id not in self._points:
                span = {"first": result_id, "last": result_id + _POINTS_READ - 1}
                self._points = {row.id: row for row in session.connection().execute(_POINTS, span)}
            row = self._points[result_id]
            if self._case is None or self._case.id != row.case_id:
                stored = session.get_one(StoredCase, row.case_id)
                self._case = _ParsedCase(stored.id, Case.parse(stored.spec), stored.time_limit_s)
            point = Point(row.name, self._case.case, row.dims, row.params, row.dtype, row.hard_values)
            return plan_point(point, tensor_describer(session, row.project_id)), self._case.time_limit_s


class VerifierProcess:
    """Calls a Verifier in a case process, which enforces the limits on time and memory."""

    def __init__(self, service: Service, builds: Path | None = None, sandbox: Sandbox | None = None) -> None:
        self._service = service
        build = partial(_child_verifier, service.settings, builds, sandbox)
        lock = builds.with_name("memory.lock") if builds else None
        self._process = CaseProcess(build, service.settings.case_memory_bytes, lock)
        self.stop = self._process.stop

    def verify(self, run_id: int, result_id: int) -> Record | Fault:
        try:
            ending: Record | Fault = self._process.call("verify", run_id, result_id)
        except CaseKilledError as killed:
            if isinstance(killed.saved, Record):
                killed.warn(killed.saved.columns["report"])
                return killed.saved
            if killed.retry:
                return Fault(killed.reason.message)
            return record_outcome(CaseResult(error=killed.reason), self._service.store, 0)
        except OSError as error:
            return _fault_of(result_id, error)
        return ending

    def release(self) -> None:
        if self._process.running:
            # After either error the process is gone, and its kernels with it.
            with contextlib.suppress(CaseKilledError, StoppedError):
                self._process.call("release")


def _fault_of(result_id: int, error: Exception) -> Fault:
    if not (outage := outage_of(error)):
        logger.error("Result %d met a fault in ulpwatch", result_id, exc_info=error)
    return Fault(f"{type(error).__name__}: {error}", outage is not None)


def _child_verifier(settings: Settings, builds: Path | None, sandbox: Sandbox | None, save: Save) -> Verifier:
    start_logging(settings)
    # faulthandler works without the GIL, and logs where this process was stuck before the signal ends it.
    # Its own timer would start a thread for each case.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, _STDERR, chain=True)
    return Verifier(Service(settings), builds, sandbox, save, signal.alarm)
