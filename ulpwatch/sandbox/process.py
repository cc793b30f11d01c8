"""The process of a kernel or a probe, and the monitor that holds it to a worker's limits.

Usage is polled from /proc, because resource limits do not suffice: RLIMIT_AS counts address space that CUDA
and PyTorch only reserve, and RLIMIT_NPROC does not apply to root.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ulpwatch.errors import NoVerdictError
from ulpwatch.processes import TetheredProcess, kernel_environment
from ulpwatch.sandbox.bubblewrap import SCRATCH, bubblewrap_command
from ulpwatch.sandbox.policy import Limits, Sandbox
from ulpwatch.sandbox.untrusted_files import folder_bytes

_MEASURE_EVERY_S = 0.1
_STATUS_FIELDS = re.compile(rb"^(PPid|Threads|RssAnon|RssShmem|VmSwap):\s*(\d+)", re.MULTILINE)
_LIMIT_UNITS = {
    "memory_bytes": "bytes of memory",
    "processes": "processes and threads",
    "disk_bytes": "bytes of files",
    "output_bytes": "bytes of printed output",
}


class KernelProcess:
    """Runs in a worker's sandbox, or unconfined if `sandbox` is None, as in a local run."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        sandbox: Sandbox | None,
        output: int | IO[bytes],
        pass_fds: Sequence[int],
    ) -> None:
        """`command` is a Python module and its arguments. `output` gets all that it prints."""
        self._violation: NoVerdictError | None = None
        self._measuring = threading.Lock()
        self._ended = threading.Event()
        self._status_pipe: IO[bytes] | None = None
        wrapper: list[str] = []
        with contextlib.ExitStack() as child_fds:
            if sandbox:
                limits, status_sink = sandbox.limits, -1
                if sandbox.bubblewrap:
                    wrapper = bubblewrap_command(sandbox.bubblewrap, folder, limits.memory_bytes)
                    status_sink = self._open_status_pipe(child_fds)
                    pass_fds = [*pass_fds, status_sink]
                numbers = map(str, (limits.disk_bytes, limits.processes, status_sink))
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
        self._monitor = _UsageMonitor(self._child.process.pid, folder, sandbox) if sandbox else None
        if sandbox:
            # Measured between launches too, since a kernel may leave processes running.
            threading.Thread(target=self._watch, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._violation is None and self._child.process.poll() is None

    def wait(self, timeout_s: float | None = None) -> int:
        """Returns the exit status, or minus the signal's number.

        Raises NoVerdictError if the process passed a limit, or if the sandbox itself failed.
        """
        status = self._child.process.wait(timeout_s)
        if self._violation:
            raise self._violation
        if self._status_pipe is None:
            return status
        if reported := self._status_pipe.read(16):
            return int(reported)
        # No status came. A kernel cannot signal bubblewrap or the sandbox's init, so it is not to blame.
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return -signal.SIGKILL
        raise NoVerdictError("infrastructure", f"bubblewrap ended with status {status}")

    def check_limits(self) -> None:
        """Measures now. Past a limit, kills the process and raises NoVerdictError."""
        with self._measuring:
            if self._monitor and not self._violation and not self._ended.is_set():
                try:
                    self._monitor.check()
                except NoVerdictError as error:
                    self._violation = error
                except OSError as error:
                    self._violation = NoVerdictError("infrastructure", f"cannot measure the kernel: {error}")
                if self._violation:
                    self._child.signal_kill()
        if self._violation:
            raise self._violation

    def kill(self) -> None:
        with self._measuring:
            self._ended.set()
        self._child.kill()
        if self._status_pipe:
            self._status_pipe.close()

    def _open_status_pipe(self, child_fds: contextlib.ExitStack) -> int:
        source, sink = os.pipe()
        child_fds.callback(os.close, sink)
        os.set_blocking(source, False)
        self._status_pipe = os.fdopen(source, "rb", buffering=0)
        return sink

    def _watch(self) -> None:
        with contextlib.suppress(NoVerdictError):
            while not self._ended.wait(_MEASURE_EVERY_S):
                self.check_limits()


def limit_error(limits: Limits, name: str) -> NoVerdictError:
    """The error for a kernel that passed the limit in the field `name`."""
    limit = f"{getattr(limits, name):,} {_LIMIT_UNITS[name]} (ULPWATCH_SANDBOX_{name.upper()})"
    return NoVerdictError("crash", f"the kernel passed this worker's limit of {limit}")


class _UsageMonitor:
    """Measures the session leader `leader` and all its descendants."""

    def __init__(self, leader: int, folder: Path, sandbox: Sandbox) -> None:
        self._leader = leader
        self._folder = folder
        self._limits = sandbox.limits
        self._has_scratch = sandbox.bubblewrap is not None
        self._is_ours = {leader: True}

    def check(self) -> None:
        """Raises NoVerdictError past a limit."""
        members = {pid: _status(pid) for pid in self._members()} if sys.platform == "linux" else {}
        if _total(members, b"Threads") > self._limits.processes:
            raise limit_error(self._limits, "processes")
        # A mapped file in /dev/shm counts in both figures, so they are not added.
        shared_bytes = max(1024 * _total(members, b"RssShmem"), self._scratch_bytes(members))
        if 1024 * _total(members, b"RssAnon", b"VmSwap") + shared_bytes > self._limits.memory_bytes:
            raise limit_error(self._limits, "memory_bytes")
        if folder_bytes(self._folder) > self._limits.disk_bytes:
            raise limit_error(self._limits, "disk_bytes")

    def _scratch_bytes(self, members: dict[int, dict[bytes, int]]) -> int:
        inside = members.keys() - {self._leader} if self._has_scratch else set()
        for pid in inside:
            # Only a grandchild surely sees the sandbox's root. Bubblewrap and its child start on the host's.
            if members[pid].get(b"PPid") in inside:
                with contextlib.suppress(OSError):
                    return sum(shutil.disk_usage(f"/proc/{pid}/root{path}").used for path in SCRATCH)
        return 0

    def _members(self) -> list[int]:
        """The ids of the kernel's processes. Each process on the host is classified once, and remembered."""
        running = {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208 (speed)
        known = {0: False} | {pid: ours for pid, ours in self._is_ours.items() if pid in running}
        for pid in sorted(running - known.keys()):
            if (parent := _status(pid).get(b"PPid")) in known:
                known[pid] = known[parent] or _session(pid) == self._leader
        self._is_ours = known
        return [pid for pid, ours in known.items() if ours]


def _total(members: dict[int, dict[bytes, int]], *fields: bytes) -> int:
    return sum(status.get(field, 0) for status in members.values() for field in fields)


def _status(pid: int) -> dict[bytes, int]:
    try:
        text = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return {}
    return {name: int(value) for name, value in _STATUS_FIELDS.findall(text)}


def _session(pid: int) -> int | None:
    """A process's session. It identifies an orphan, which without bubblewrap the host's init adopts."""
    try:
        return os.getsid(pid)
    except OSError:
        return None
