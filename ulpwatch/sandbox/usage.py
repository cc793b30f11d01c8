"""Measures a kernel against its limits.

RLIMIT_AS would count the address space that CUDA and PyTorch only reserve, and RLIMIT_NPROC spares root.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

from ulpwatch.errors import NoVerdictError
from ulpwatch.sandbox.bubblewrap import SCRATCH
from ulpwatch.sandbox.policy import Limits, Sandbox
from ulpwatch.sandbox.untrusted_files import folder_bytes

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
