"""Launches kernels in child processes, passing their tensors in a shared file. A run compiles each once."""

import fcntl
import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.base import BUILD_FOLDER, Buffer
from ulpwatch.backends.project import copy_project, process_variables
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.inputs import FetchTensor
from ulpwatch.execution.kernels.channel import Channel, StoppedError
from ulpwatch.execution.kernels.replies import Log
from ulpwatch.guards import GuardedBuffer
from ulpwatch.jsonable import Json
from ulpwatch.limits import COMPILE_TIMEOUT_S
from ulpwatch.progress import progress
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch.sandbox.untrusted_files import copy_folder, delete_folder
from ulpwatch.tensors.dtypes import Array

_LOCK_POLL_S = 0.02
# A hole in the file on each side of a buffer, which the child makes inaccessible.
_GAP_BYTES = 2**26
_NO_FILES: dict[str, Array] = {}


@dataclass
class Trace:
    """The log, environment and timing of a case's launches, filled in even if one of them fails."""

    log: Log = field(default_factory=Log)
    environment: dict[str, str] = field(default_factory=dict)
    kernel_seconds: float | None = None


class KernelRunner:
    """Launches the kernels of one run. It keeps the latest case's processes for the next case to reuse."""

    def __init__(
        self,
        builds: Path | None = None,
        sandbox: Sandbox | None = None,
        fetch_file: FetchTensor = _NO_FILES.__getitem__,
    ) -> None:
        """Runners that serve the same run compile each kernel once if they share the folder `builds`."""
        self._builds = self._shared_builds = builds
        self._sandbox = sandbox
        self._fetch_file = fetch_file
        self._builds_cleanup = ExitStack()
        self._hosts: dict[str, KernelHost] = {}
        # While another thread has this set, a launch kills its process and raises StoppedError.
        self.stop = threading.Event()

    def host(self, kernel: Json, dtype: str, is_reference: bool) -> "KernelHost":
        """The host of a kernel, created on first use. A reference never shares a process with a kernel."""
        key = json.dumps([kernel, dtype, is_reference])
        if key not in self._hosts:
            self._builds = self._builds or self._temporary_builds()
            self._hosts[key] = KernelHost(
                kernel, dtype, self._builds, self.stop, self._sandbox, self._fetch_file
            )
        return self._hosts[key]

    def keep_only(self, kernels: Collection[Json], dtype: str) -> None:
        """Ends the processes of all other kernels."""
        for key, host in list(self._hosts.items()):
            if host.kernel not in kernels or host.dtype != dtype:
                self._hosts.pop(key).replace_process()

    def close(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1].replace_process()
        self._builds_cleanup.close()
        self._builds = self._shared_builds

    def _temporary_builds(self) -> Path:
        return Path(
            self._builds_cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ulpwatch-builds-"))
        )


class KernelHost:
    """One kernel's build folder and process.

    Sharing a process between kernels would let one's damage to the heap, or the flush-to-zero mode that
    -ffast-math sets, be blamed on the next.
    """

    def __init__(
        self,
        kernel: Json,
        dtype: str,
        builds: Path,
        stop: threading.Event,
        sandbox: Sandbox | None,
        fetch_file: FetchTensor,
    ) -> None:
        self.kernel = kernel
        self.dtype = dtype
        self._builds = builds
        self._stop = stop
        self._sandbox = sandbox
        self._fetch_file = fetch_file
        self._cleanup = ExitStack()
        self._channel: Channel | None = None
        self._loaded: Json = {}
        self._load_error: Exception | None = None

    def launch(
        self, buffers: Mapping[str, GuardedBuffer], call: Json, timeout_s: float, trace: Trace
    ) -> bool:
        """Updates the buffers in place. Returns whether the kernel itself wrote to the outputs' buffers.

        Two names for one buffer make it work in place. `call` has the fields of `Call` after its buffers.
        """
        channel = self._load(trace)
        trace.environment |= self._loaded["environment"]
        try:
            # The file has no name, so the kernel cannot replace it with a link or a FIFO.
            with tempfile.TemporaryFile() as shared:
                locations = _write_buffers(shared, buffers)
                reply = channel.ask(
                    {"buffers": locations, "call": call}, timeout_s, trace.log, shared.fileno()
                )
                # Read, not mapped: nothing that the kernel left running can change what is judged.
                for name, buffer in buffers.items():
                    shared.seek(locations[name].start)
                    if shared.readinto(buffer.flat.view(np.uint8).data) != buffer.flat.nbytes:
                        raise NoVerdictError("crash", "the kernel cut short the file that holds its tensors")
        except UnsupportedError:
            raise
        except BaseException:
            self.replace_process()
            raise
        trace.kernel_seconds = (trace.kernel_seconds or 0.0) + reply["seconds"]
        return bool(reply["writes_output"])

    def replace_process(self) -> None:
        """Makes the next launch start a new process, which reuses the compiled kernel."""
        self._channel = None
        self._cleanup.close()

    def _load(self, trace: Trace) -> Channel:
        if self._load_error:
            raise self._load_error.with_traceback(None)
        if self._channel is None or not self._channel.alive:
            self.replace_process()
            # Each process gets a new folder, since the last one may have left anything behind.
            folder = Path(tempfile.mkdtemp(prefix="ulpwatch-kernel-")).resolve()
            self._cleanup.callback(delete_folder, folder)
            if (backend := BACKENDS[self.kernel["backend"]]).language:
                with progress.untimed("copying its files"):
                    copy_project(self.kernel, folder, self._fetch_file)
            self._channel = Channel(
                folder, self._stop, self._sandbox, process_variables(self.kernel, backend)
            )
            self._cleanup.callback(self._channel.close)
            try:
                request = {"kernel": self.kernel, "dtype": self.dtype}
                with (
                    progress.untimed("compiling"),
                    _shared_build(self._builds, self.kernel, self.dtype, folder, self._stop),
                ):
                    self._loaded = self._channel.ask(request, COMPILE_TIMEOUT_S, trace.log)
            except BaseException as error:
                self.replace_process()
                if isinstance(error, NoVerdictError) and error.kind != "infrastructure":
                    self._load_error = error
                raise
        return self._channel


def _write_buffers(file: IO[bytes], buffers: Mapping[str, GuardedBuffer]) -> dict[str, Buffer]:
    """Writes each distinct buffer to the file, with a gap on both sides. Returns where each name lies."""
    locations: dict[int, Buffer] = {}
    start = _GAP_BYTES
    for identity, buffer in {id(buffer): buffer for buffer in buffers.values()}.items():
        flat, tensor = buffer.flat, buffer.tensor
        file.seek(start)
        file.write(flat.view(np.uint8).data)
        offset, stop = start + buffer.offset * flat.itemsize, start + flat.nbytes
        locations[identity] = Buffer(
            start, offset, stop, flat.dtype.name, list(tensor.shape), list(tensor.strides)
        )
        start = stop + _GAP_BYTES
    file.truncate(start)
    return {name: locations[id(buffer)] for name, buffer in buffers.items()}


@contextmanager
def _shared_build(
    builds: Path, kernel: Json, dtype: str, folder: Path, stop: threading.Event
) -> Iterator[None]:
    """Wraps the loading of a kernel in a new `folder`, so that a run compiles each kernel once.

    The first load builds while the others wait. They get a copy of its build folder, or its compile error, so
    no kernel's process needs access to `builds`.
    """
    if not BACKENDS[kernel["backend"]].compiles:
        yield
        return
    entry, own_build = builds / _build_key(kernel, dtype), folder / BUILD_FOLDER
    product, compile_error = entry / "product", entry / "refusal.json"
    with _locked(entry, stop):
        if compile_error.exists():
            raise NoVerdictError(*json.loads(compile_error.read_text()))
        if not product.exists():
            own_build.mkdir(exist_ok=True)
            try:
                yield
            except NoVerdictError as error:
                if error.kind == "compile":
                    (entry / "partial.json").write_text(json.dumps([error.kind, error.message]))
                    (entry / "partial.json").rename(compile_error)
                raise
            if not os.path.lexists(own_build):
                raise NoVerdictError("crash", f"the kernel deleted its folder {BUILD_FOLDER!r}")
            copy_folder(own_build, entry / "partial")
            (entry / "partial").rename(product)
            return
    copy_folder(product, own_build)
    yield


def _build_key(kernel: Json, dtype: str) -> str:
    launch_keys = ("args", *BACKENDS[kernel["backend"]].sizes)
    compiled = {key: value for key, value in kernel.items() if key not in launch_keys}
    return hashlib.sha256(json.dumps([compiled, dtype], sort_keys=True).encode()).hexdigest()


@contextmanager
def _locked(entry: Path, stop: threading.Event) -> Iterator[None]:
    """Holds a file lock. It is released when its process dies, so a killed worker blocks no other."""
    entry.mkdir(parents=True, exist_ok=True)
    with (entry / "lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if stop.wait(_LOCK_POLL_S):
                    raise StoppedError from None
        yield
