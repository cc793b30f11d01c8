"""What one run has compiled, kept so that none of its processes compiles it again."""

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
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.kernels.channel import Channel, StoppedError
from ulpwatch.execution.kernels.replies import Log
from ulpwatch.guards import GuardedBuffer
from ulpwatch.jsonable import Json
from ulpwatch.limits import COMPILE_TIMEOUT_S
from ulpwatch.progress import progress
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch.sandbox.untrusted_files import copy_folder, delete_folder

_POLL_S = 0.02


@contextmanager
def built_once(builds: Path, kernel: Json, dtype: str, folder: Path, stop: threading.Event) -> Iterator[None]:
    """Surrounds the loading of a kernel in a new `folder`. A run's first load builds, and the others wait.

    They get a copy, so that no kernel's process needs a way into `builds`.
    """
    if not BACKENDS[kernel["backend"]].compiles:
        yield
        return
    place, own = builds / _key(kernel, dtype), folder / BUILD_FOLDER
    product, refusal = place / "product", place / "refusal.json"
    with _locked(place, stop):
        if refusal.exists():
            raise NoVerdictError(*json.loads(refusal.read_text()))
        if not product.exists():
            own.mkdir(exist_ok=True)
            try:
                yield
            except NoVerdictError as error:
                if error.kind == "compile":
                    (place / "partial.json").write_text(json.dumps([error.kind, error.message]))
                    (place / "partial.json").rename(refusal)
                raise
            if not os.path.lexists(own):
                raise NoVerdictError("crash", f"the kernel deleted its folder {BUILD_FOLDER!r}")
            copy_folder(own, place / "partial")
            (place / "partial").rename(product)
            return
    copy_folder(product, own)
    yield


def _key(kernel: Json, dtype: str) -> str:
    at_launch = ("args", *BACKENDS[kernel["backend"]].sizes)
    compiled = {key: value for key, value in kernel.items() if key not in at_launch}
    return hashlib.sha256(json.dumps([compiled, dtype], sort_keys=True).encode()).hexdigest()


@contextmanager
def _locked(place: Path, stop: threading.Event) -> Iterator[None]:
    """The lock ends with its process, so a killed worker holds nobody up."""
    place.mkdir(parents=True, exist_ok=True)
    with (place / "lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if stop.wait(_POLL_S):
                    raise StoppedError from None
        yield


# MERGED: Launches kernels in a child process, with their tensors in a file that both sides map or read.


# A hole in the file on each side of a buffer, which the child makes inaccessible.
_GAP_BYTES = 2**26


@dataclass
class Trace:
    """What a launch leaves behind, whether or not it finishes."""

    log: Log = field(default_factory=Log)
    environment: dict[str, str] = field(default_factory=dict)
    kernel_seconds: float | None = None


class KernelRunner:
    """Serves the cases of one run, keeping the processes of the latest case for the next."""

    def __init__(self, builds: Path | None = None, sandbox: Sandbox | None = None) -> None:
        """Runners that serve the same run compile each kernel once if they share the folder `builds`."""
        self._builds = self._shared_builds = builds
        self._sandbox = sandbox
        self._own_builds = ExitStack()
        self._hosts: dict[str, KernelHost] = {}
        # While another thread has this set, a launch kills its process and raises StoppedError.
        self.stop = threading.Event()

    def host(self, kernel: Json, dtype: str, is_reference: bool) -> "KernelHost":
        key = json.dumps([kernel, dtype, is_reference])
        if key not in self._hosts:
            self._builds = self._builds or self._temporary_builds()
            self._hosts[key] = KernelHost(kernel, dtype, self._builds, self.stop, self._sandbox)
        return self._hosts[key]

    def keep_only(self, kernels: Collection[Json], dtype: str) -> None:
        for key, host in list(self._hosts.items()):
            if host.kernel not in kernels or host.dtype != dtype:
                self._hosts.pop(key).replace_process()

    def close(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1].replace_process()
        self._own_builds.close()
        self._builds = self._shared_builds

    def _temporary_builds(self) -> Path:
        return Path(self._own_builds.enter_context(tempfile.TemporaryDirectory(prefix="ulpwatch-builds-")))


class KernelHost:
    """One kernel's build folder and process.

    Sharing a process between kernels would let one's damage to the heap, or the flush-to-zero mode that
    -ffast-math sets, be blamed on the next.
    """

    def __init__(
        self, kernel: Json, dtype: str, builds: Path, stop: threading.Event, sandbox: Sandbox | None
    ) -> None:
        self.kernel = kernel
        self.dtype = dtype
        self._builds = builds
        self._stop = stop
        self._sandbox = sandbox
        self._process = ExitStack()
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
            # With no name, the kernel cannot put a link or a FIFO in its place.
            with tempfile.TemporaryFile() as shared:
                places = _write_buffers(shared, buffers)
                reply = channel.ask({"buffers": places, "call": call}, timeout_s, trace.log, shared.fileno())
                # Read, not mapped: nothing that the kernel left running can change what is judged.
                for name, buffer in buffers.items():
                    shared.seek(places[name].start)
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
        self._process.close()

    def _load(self, trace: Trace) -> Channel:
        if self._load_error:
            raise self._load_error.with_traceback(None)
        if self._channel is None or not self._channel.alive:
            self.replace_process()
            # A new one each time, since the last process may have left anything in its own.
            folder = Path(tempfile.mkdtemp(prefix="ulpwatch-kernel-")).resolve()
            self._process.callback(delete_folder, folder)
            self._channel = Channel(folder, self._stop, self._sandbox)
            self._process.callback(self._channel.close)
            try:
                request = {"kernel": self.kernel, "dtype": self.dtype}
                with (
                    progress.untimed("compiling"),
                    built_once(self._builds, self.kernel, self.dtype, folder, self._stop),
                ):
                    self._loaded = self._channel.ask(request, COMPILE_TIMEOUT_S, trace.log)
            except BaseException as error:
                self.replace_process()
                if isinstance(error, NoVerdictError) and error.kind != "infrastructure":
                    self._load_error = error
                raise
        return self._channel


def _write_buffers(file: IO[bytes], buffers: Mapping[str, GuardedBuffer]) -> dict[str, Buffer]:
    places: dict[int, Buffer] = {}
    start = _GAP_BYTES
    for identity, buffer in {id(buffer): buffer for buffer in buffers.values()}.items():
        flat, tensor = buffer.flat, buffer.tensor
        file.seek(start)
        file.write(flat.view(np.uint8).data)
        offset, stop = start + buffer.offset * flat.itemsize, start + flat.nbytes
        places[identity] = Buffer(
            start, offset, stop, flat.dtype.name, list(tensor.shape), list(tensor.strides)
        )
        start = stop + _GAP_BYTES
    file.truncate(start)
    return {name: places[id(buffer)] for name, buffer in buffers.items()}
