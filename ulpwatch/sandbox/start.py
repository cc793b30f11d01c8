"""A sandbox's first program: `python -m ulpwatch.sandbox.start DISK PROCESSES STATUS_FD MODULE ARGUMENT...`.

It runs the module within the limits that the system enforces. Without bubblewrap, STATUS_FD is -1.
"""

import contextlib
import ctypes
import os
import re
import resource
import runpy
import sys
from pathlib import Path

_PR_SET_DUMPABLE = 4
# From this version, Linux counts RLIMIT_NPROC within a user namespace, and not over all that the user runs.
_NPROC_PER_NAMESPACE_SINCE = [5, 14]


def main(disk_bytes: int, processes: int, status_fd: int, module: str) -> None:
    if status_fd >= 0:
        _fork_under_init(status_fd)
        if [
            int(number) for number in re.findall(r"\d+", os.uname().release)[:2]
        ] >= _NPROC_PER_NAMESPACE_SINCE:
            # Above the stated limit, so that the worker's monitor sees that one passed and can report it.
            _lower_rlimit(resource.RLIMIT_NPROC, 2 * processes)
    _lower_rlimit(resource.RLIMIT_FSIZE, disk_bytes)
    # If the host runs out of memory, Linux kills a kernel before the service.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _fork_under_init(status_fd: int) -> None:
    """Forks, and returns only in the child.

    The parent stays as the sandbox's init, and writes the child's exit status to `status_fd`. Bubblewrap's
    own status is the same for SIGKILL and exit(137).
    """
    prctl = ctypes.CDLL(None).prctl
    # The child can then neither trace this process nor open its descriptors.
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        os.write(status_fd, b"%d" % os.waitstatus_to_exitcode(ended[1]))
        os._exit(0)
    os.close(status_fd)
    os.setsid()
    prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)


def _lower_rlimit(kind: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(kind)
    limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
    resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    _, disk, count, descriptor, *sys.argv = sys.argv
    main(int(disk), int(count), int(descriptor), sys.argv[0])
