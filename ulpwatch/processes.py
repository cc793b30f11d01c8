"""Child processes that cannot outlive their parent, and that start quickly."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# A shell command. A kernel may have made its folders unreadable. Neither program follows symbolic links.
DELETE_FOLDER = 'chmod -R u+rwX "$1"; rm -rf -- "$1"'
# A shell command. `read` returns when the parent's end of the pipe closes, however the parent dies.
_WATCHDOG = f'read -r _; kill -s KILL -- "-$2"; {DELETE_FOLDER}'
_PR_SET_CHILD_SUBREAPER = 36
_REAP_WITHIN_S = 3


class TetheredProcess:
    """Runs a Python module as a process group.

    If this process dies first, even by SIGKILL, the group is killed and the folder `scratch` is deleted.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        scratch: Path,
        wrapper: Sequence[str] = (),
        **options: Any,
    ) -> None:
        # -P: modules in the current folder must not shadow those that we import.
        command = [*wrapper, sys.executable, "-P", "-m", module, *arguments]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "ulpwatch-watchdog", scratch, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def signal_kill(self) -> None:
        """Sends SIGKILL to the process group, without waiting."""
        # macOS answers EPERM for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def kill(self) -> None:
        """Kills the process and everything that it started, and waits for it."""
        self.signal_kill()
        self.process.wait()
        self._watchdog.kill()
        self._watchdog.communicate()


@contextlib.contextmanager
def reaping_orphans() -> Iterator[None]:
    """On Linux, waits briefly after the block for all descendants to end. Use it only just before exit."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    yield
    deadline = time.monotonic() + _REAP_WITHIN_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)


@contextlib.contextmanager
def loading_for_good() -> Iterator[None]:
    """For a process's large imports, a third of whose time would go to searching them for garbage.

    No cycle that exists at the block's end is ever collected, so use it only as a process of ours starts.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def environment_without_settings() -> dict[str, str]:
    """Ours, without the ULPWATCH_* settings, which hold secrets."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ULPWATCH_")}


def kernel_environment(folder: Path) -> dict[str, str]:
    """The environment of a kernel in a local run."""
    return {**environment_without_settings(), "TMPDIR": str(folder)}
