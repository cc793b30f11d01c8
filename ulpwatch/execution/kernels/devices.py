"""Finds which backends work on this host. Each is probed in its own process, as drivers crash and hang."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.base import Device
from ulpwatch.errors import InputError, NoVerdictError, unknown
from ulpwatch.execution.kernels.replies import MAX_REPLY_BYTES, storable
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch.sandbox.process import KernelProcess
from ulpwatch.sandbox.untrusted_files import delete_folder

PROBE_TIMEOUT_S = 60
_MAX_DETAIL_LENGTH = 500


def probe_devices(backends: Collection[str] | None = None, sandbox: Sandbox | None = None) -> list[Device]:
    """Probes the named backends, or all of them. A route that fails is listed with the reason."""
    names = list(BACKENDS if backends is None else dict.fromkeys(backends))
    for name in names:
        if name not in BACKENDS:
            raise InputError(unknown("backend", name, BACKENDS))
    with ThreadPoolExecutor(len(names) or 1) as threads:
        return [device for found in threads.map(partial(_probe, sandbox), names) for device in found]


def run_module(command: list[str], sandbox: Sandbox | None, *files: IO[bytes]) -> tuple[str | None, str]:
    """Runs a Python module as a kernel is run, so that it sees the same files and devices.

    Returns how it failed, or None if it did not, and the end of its output.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="ulpwatch-probe-")).resolve()
        stack.callback(delete_folder, folder)
        printed = stack.enter_context(tempfile.TemporaryFile())
        child = KernelProcess(command, folder, sandbox, printed, [file.fileno() for file in files])
        stack.callback(child.kill)
        failure = _failure(child)
        printed.seek(max(0, printed.seek(0, os.SEEK_END) - _MAX_DETAIL_LENGTH // 2))
        return failure, printed.read(_MAX_DETAIL_LENGTH).decode(errors="replace")


def _failure(child: KernelProcess) -> str | None:
    try:
        status = child.wait(PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"was still running after {PROBE_TIMEOUT_S:g} s"
    except NoVerdictError as error:
        return f"failed: {error.message}"
    if status < 0:
        return f"died of signal {-status}"
    return f"exited with status {status}" if status else None


def _probe(sandbox: Sandbox | None, name: str) -> list[Device]:
    with tempfile.TemporaryFile() as report:
        failure, output_tail = run_module([__name__, name, str(report.fileno())], sandbox, report)
        report.seek(0)
        # Devices reported before a crash still count: a broken PyTorch must not disable NumPy kernels.
        found = list(_parse_report(report.read(MAX_REPLY_BYTES)))
    found = found or [Device(name, False, f"the probe {failure or 'found no device'}. {output_tail}")]
    explained = sandbox.explained if sandbox else str
    return [device._replace(detail=explained(_one_line(device.detail))) for device in found]


def _parse_report(report: bytes) -> Iterator[Device]:
    for line in report.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line):
                case [str(route), works, str(detail)]:
                    yield Device(storable(route), bool(works), storable(detail))


def _one_line(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())[:_MAX_DETAIL_LENGTH]


def _write_report(name: str, descriptor: int) -> None:
    """Runs in the probe's process. Writes a JSON line for each device as soon as it is found."""
    with os.fdopen(descriptor, "w") as file:
        reported = set()
        try:
            for device in BACKENDS[name].probe():
                print(json.dumps(device), file=file, flush=True)
                reported.add(device.route)
        except Exception as error:
            has_message = isinstance(error, NoVerdictError | InputError)
            if name not in reported:
                detail = str(error) if has_message else f"{type(error).__name__}: {error}"
                print(json.dumps(Device(name, False, detail)), file=file)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _write_report(sys.argv[1], int(sys.argv[2]))
    # Unloading PyTorch or a driver is slow, and a worker's start waits for it.
    os._exit(0)
