"""A sandbox's first program: `python -m ulpwatch.sandbox.start DISK PROCESSES STATUS_FD MODULE ARGUMENT...`.

It runs the module within the limits that the system enforces. Without bubblewrap, STATUS_FD is -1.
"""

import contextlib
import ctypes
import os
import re
import resource
import runpy
import signal
import sys
from pathlib import Path

_PR_SET_DUMPABLE = 4
# From here on, Linux counts RLIMIT_NPROC within a user namespace, and not over all that the user runs.
_COUNTS_BY_NAMESPACE = [5, 14]


def main(disk_bytes: int, processes: int, status_fd: int, module: str) -> None:
    if status_fd >= 0:
        _fork_under_init(status_fd)
        if [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= _COUNTS_BY_NAMESPACE:
            # Above the stated limit, so that the worker sees that one passed, and can say so.
            _lower(resource.RLIMIT_NPROC, 2 * processes)
    _lower(resource.RLIMIT_FSIZE, disk_bytes)
    # Python ignores it, which would let a C kernel's writes fail in silence.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # If the host runs out of memory, a kernel goes before the service does.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _fork_under_init(status_fd: int) -> None:
    """Returns in a child. This process reports its end, as bubblewrap gives SIGKILL and exit(137) alike."""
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


def _lower(kind: int, limit: int) -> None:
    _, most = resource.getrlimit(kind)
    limit = limit if most == resource.RLIM_INFINITY else min(limit, most)
    resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    _, disk, count, descriptor, *sys.argv = sys.argv
    main(int(disk), int(count), int(descriptor), sys.argv[0])
