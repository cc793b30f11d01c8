"""A process that runs a kernel or a probe: in a worker's sandbox, or with none in a local run."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ulpwatch.errors import NoVerdictError
from ulpwatch.processes import TetheredProcess, kernel_environment
from ulpwatch.sandbox.bubblewrap import bubblewrap_command
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch.sandbox.usage import Usage

_MEASURE_EVERY_S = 0.1


class KernelProcess:
    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        sandbox: Sandbox | None,
        output: int | IO[bytes],
        pass_fds: Sequence[int],
    ) -> None:
        """`command` is a Python module and its arguments. `output` gets all that it prints."""
        self._breach: NoVerdictError | None = None
        self._measuring = threading.Lock()
        self._ended = threading.Event()
        self._reports: IO[bytes] | None = None
        wrapper: list[str] = []
        with contextlib.ExitStack() as handed_over:
            if sandbox:
                limits, report_sink = sandbox.limits, -1
                if sandbox.bubblewrap:
                    wrapper = bubblewrap_command(sandbox.bubblewrap, folder, limits.memory_bytes)
                    report_sink = self._open_reports(handed_over)
                    pass_fds = [*pass_fds, report_sink]
                numbers = map(str, (limits.disk_bytes, limits.processes, report_sink))
                command = ["ulpwatch.sandbox.start", *numbers, *command]
            environment = sandbox.environment(folder) if sandbox else kernel_environment(folder)
            self._child = TetheredProcess(
                command[0],
                command[1:],
                folder,
                wrapper=wrapper,
                cwd=folder,
                env={**environment, "PYTHONUNBUFFERED": "1"},
                pass_fds=pass_fds,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._usage = Usage(self._child.process.pid, folder, sandbox) if sandbox else None
        if sandbox:
            # Also between launches, when what a kernel started may still be running.
            threading.Thread(target=self._watch, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._breach is None and self._child.process.poll() is None

    def wait(self, timeout_s: float | None = None) -> int:
        """Its exit status, or minus its signal. Raises NoVerdictError if a limit or the sandbox ended it."""
        status = self._child.process.wait(timeout_s)
        if self._breach:
            raise self._breach
        if self._reports is None:
            return status
        if reported := self._reports.read(16):
            return int(reported)
        # A kernel can reach neither bubblewrap nor the process that reports.
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return -signal.SIGKILL
        raise NoVerdictError("infrastructure", f"bubblewrap ended with status {status}")

    def check_limits(self) -> None:
        with self._measuring:
            if self._usage and not self._breach and not self._ended.is_set():
                try:
                    self._usage.check()
                except NoVerdictError as error:
                    self._breach = error
                except OSError as error:
                    self._breach = NoVerdictError("infrastructure", f"cannot measure the kernel: {error}")
                if self._breach:
                    self._child.signal_kill()
        if self._breach:
            raise self._breach

    def kill(self) -> None:
        with self._measuring:
            self._ended.set()
        self._child.kill()
        if self._reports:
            self._reports.close()

    def _open_reports(self, handed_over: contextlib.ExitStack) -> int:
        source, sink = os.pipe()
        handed_over.callback(os.close, sink)
        os.set_blocking(source, False)
        self._reports = os.fdopen(source, "rb", buffering=0)
        return sink

    def _watch(self) -> None:
        with contextlib.suppress(NoVerdictError):
            while not self._ended.wait(_MEASURE_EVERY_S):
                self.check_limits()
