"""Has NVIDIA's driver make its device nodes, so that a sandbox can show them.

The driver makes /dev/nvidia-uvm, and on a host without a display the others too, at the first use of CUDA.
It does so through the setuid nvidia-modprobe, which has no privilege inside a sandbox.
"""

import contextlib
import subprocess
import sys

_START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
_TIMEOUT_S = 60


def make_device_nodes() -> None:
    """Starts CUDA once, in a process of its own. A failure is for the backends' probes to report."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-I", "-S", "-c", _START_CUDA]
        subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, check=False)
