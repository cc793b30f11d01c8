"""A process that runs a kernel or a probe: in a worker's sandbox, or with none in a local run."""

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


# MERGED: Measures a kernel against its limits.
# MERGED: RLIMIT_AS would count the address space that CUDA and PyTorch only reserve, and RLIMIT_NPROC spares root.


_FIELDS = re.compile(rb"^(PPid|Threads|RssAnon|RssShmem|VmSwap):\s*(\d+)", re.MULTILINE)
_NAMES = {
    "memory_bytes": "bytes of memory",
    "processes": "processes and threads",
    "disk_bytes": "bytes of files",
    "output_bytes": "bytes of printed output",
}


def past_limit(limits: Limits, name: str) -> NoVerdictError:
    limit = f"{getattr(limits, name):,} {_NAMES[name]} (ULPWATCH_SANDBOX_{name.upper()})"
    return NoVerdictError("crash", f"the kernel passed this worker's limit of {limit}")


class Usage:
    """Of the process `leader`, which leads a session, and all that descends from it."""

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
            raise past_limit(self._limits, "processes")
        # A mapped file of /dev/shm is in both.
        shared_bytes = max(1024 * _total(members, b"RssShmem"), self._scratch_bytes(members))
        if 1024 * _total(members, b"RssAnon", b"VmSwap") + shared_bytes > self._limits.memory_bytes:
            raise past_limit(self._limits, "memory_bytes")
        if folder_bytes(self._folder) > self._limits.disk_bytes:
            raise past_limit(self._limits, "disk_bytes")

    def _scratch_bytes(self, members: dict[int, dict[bytes, int]]) -> int:
        inside = members.keys() - {self._leader} if self._has_scratch else set()
        for pid in inside:
            # Bubblewrap has the host's root, as has its child until the sandbox is built.
            if members[pid].get(b"PPid") in inside:
                with contextlib.suppress(OSError):
                    return sum(shutil.disk_usage(f"/proc/{pid}/root{path}").used for path in SCRATCH)
        return 0

    def _members(self) -> list[int]:
        """Each of the host's processes is read only until it is known whose it is."""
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
    return {name: int(value) for name, value in _FIELDS.findall(text)}


def _session(pid: int) -> int | None:
    """It still marks an orphan, which without bubblewrap becomes a child of the host's init."""
    try:
        return os.getsid(pid)
    except OSError:
        return None
