"""Child processes that cannot outlive this one."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The pipe to this shell closes when its parent dies, however that happens.
_WATCHDOG = 'read -r _; kill -s KILL -- "-$1"; rm -rf -- "$2"'


class TetheredProcess:
    """Runs a Python module as a process group.

    If this process dies first, even by SIGKILL, the group is killed and the folder `scratch` is deleted.
    """

    def __init__(self, module: str, arguments: Sequence[str], scratch: Path, **options: Any) -> None:
        # -P: a folder's own `app` or `workers` must not shadow ours.
        command = [sys.executable, "-P", "-m", module, *arguments]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "ulpwatch-watchdog", str(self.process.pid), scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill(self) -> None:
        """Ends the process and all that it started."""
        # macOS answers EPERM for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._watchdog.kill()
        self._watchdog.communicate()
