"""Child processes that cannot outlive this one."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# For a shell. A kernel may have locked its own folders, and neither program follows a link inside.
DELETE_FOLDER = 'chmod -R u+rwX "$1"; rm -rf -- "$1"'
# The pipe to this shell closes when its parent dies, however that happens.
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
        # macOS answers EPERM for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def kill(self) -> None:
        """Ends the process and all that it started."""
        self.signal_kill()
        self.process.wait()
        self._watchdog.kill()
        self._watchdog.communicate()


@contextlib.contextmanager
def reaping_orphans() -> Iterator[None]:
    """For a process about to exit: on Linux, waits until all that descended from it has ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    yield
    deadline = time.monotonic() + _REAP_WITHIN_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)


def kernel_environment(folder: Path) -> dict[str, str]:
    """For a local run: this process's variables, less the service's settings, which hold its secrets."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ULPWATCH_")}
    return {**kept, "TMPDIR": str(folder)}
