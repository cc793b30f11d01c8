"""What really works on this host. Each backend is probed in its own process: drivers crash and hang."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.base import Device
from ulpwatch.errors import InputError, NoVerdictError, unknown
from ulpwatch.processes import TetheredProcess, kernel_environment

PROBE_TIMEOUT_S = 60
_FOUND = "devices.jsonl"
_PRINTED = "printed.txt"
_MAX_DETAIL_LENGTH = 500


def probe_devices(backends: Collection[str] | None = None) -> list[Device]:
    """The routes of these backends, or of all. One that fails is listed with the reason."""
    names = list(BACKENDS if backends is None else dict.fromkeys(backends))
    for name in names:
        if name not in BACKENDS:
            raise InputError(unknown("backend", name, BACKENDS))
    with ThreadPoolExecutor(len(names) or 1) as threads:
        return [device for found in threads.map(_probe_in_child, names) for device in found]


def _probe_in_child(name: str) -> list[Device]:
    with tempfile.TemporaryDirectory(prefix="ulpwatch-probe-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / _FOUND).touch()
        ending = _run_child(name, folder)
        lines = (folder / _FOUND).read_text().split("\n")[:-1]
        last_words = (folder / _PRINTED).read_text(errors="replace")[-_MAX_DETAIL_LENGTH // 2 :]
    # What was proved before a crash stands: a broken PyTorch must not take NumPy kernels with it.
    found = [Device(*json.loads(line)) for line in lines]
    found = found or [Device(name, False, f"the probe {ending}. {last_words}")]
    return [device._replace(detail=_one_line(device.detail)) for device in found]


def _run_child(name: str, folder: Path) -> str:
    """Returns how it ended."""
    # A kernel's process gets the same variables, and so sees the same devices.
    environment = kernel_environment(folder)
    with (folder / _PRINTED).open("wb") as printed:
        child = TetheredProcess(
            __name__, [name], folder, cwd=folder, env=environment, stdout=printed, stderr=printed
        )
    try:
        status = child.process.wait(PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"was still running after {PROBE_TIMEOUT_S:g} s"
    finally:
        child.kill()
    if status < 0:
        return f"died of signal {-status}"
    return f"exited with status {status}" if status else "found no device"


def _one_line(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())[:_MAX_DETAIL_LENGTH]


def _report(name: str) -> None:
    with Path(_FOUND).open("w") as file:
        reported = set()
        try:
            for device in BACKENDS[name].probe():
                print(json.dumps(device), file=file, flush=True)
                reported.add(device.route)
        except Exception as error:
            worded = isinstance(error, NoVerdictError | InputError)
            if name not in reported:
                detail = str(error) if worded else f"{type(error).__name__}: {error}"
                print(json.dumps(Device(name, False, detail)), file=file)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _report(sys.argv[1])
    # Unloading PyTorch or a driver is slow, and a worker's start waits for it.
    os._exit(0)
