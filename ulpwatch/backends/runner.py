"""Launches kernels in a child process, with their tensors in a file that both sides map or read."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from ulpwatch.backends.base import Buffer
from ulpwatch.backends.channel import Channel, Log
from ulpwatch.backends.guards import GuardedBuffer
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.jsonable import Json
from ulpwatch.limits import COMPILE_TIMEOUT_S

# A hole in the file on each side of a buffer, which the child makes inaccessible.
_GAP_BYTES = 2**26


@dataclass(frozen=True)
class Launch:
    """Two names for one buffer make the kernel work in place."""

    kernel: Json
    dtype: str
    buffers: Mapping[str, GuardedBuffer]
    # The fields of `Call` that follow its buffers.
    call: Json
    timeout_s: float


@dataclass
class Trace:
    """What a launch leaves behind, whether or not it finishes."""

    log: Log = field(default_factory=Log)
    environment: dict[str, str] = field(default_factory=dict)
    kernel_seconds: float | None = None


class KernelRunner:
    """Serves the cases of one run.

    A process serves one kernel, for as many launches as come in a row. Sharing it between kernels would let
    one's damage to the heap, or the flush-to-zero mode that -ffast-math sets, be blamed on the next.
    """

    def __init__(self) -> None:
        self._identity: tuple[Json, str] | None = None
        self._folder: Path | None = None
        self._channel: Channel | None = None
        self._loaded: Json = {}
        self._load_error: NoVerdictError | None = None

    def launch(self, launch: Launch, trace: Trace) -> bool:
        """Updates the buffers in place. Returns whether the kernel itself wrote to the output's buffer."""
        try:
            channel, folder = self._load(launch, trace)
            trace.environment = self._loaded["environment"]
            with tempfile.NamedTemporaryFile(dir=folder, prefix="tensors-") as shared:
                places = _write_buffers(shared.file, launch.buffers)
                request = {"buffers": places, "call": launch.call}
                reply = channel.ask({"file": shared.name, **request}, "running", launch.timeout_s, trace.log)
                # Read, not mapped: nothing that the kernel left running can change what is judged.
                for name, buffer in launch.buffers.items():
                    shared.seek(places[name].start)
                    shared.readinto(buffer.flat.view(np.uint8).data)
        except UnsupportedError:
            raise
        except BaseException:
            self.replace_process()
            raise
        trace.kernel_seconds = reply["seconds"]
        return bool(self._loaded["writes_output"])

    def replace_process(self) -> None:
        """Makes the next launch start a new process, which reuses the compiled kernel."""
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def close(self) -> None:
        self.replace_process()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._identity = self._folder = self._load_error = None

    def _load(self, launch: Launch, trace: Trace) -> tuple[Channel, Path]:
        if self._folder is None or self._identity != (launch.kernel, launch.dtype):
            self.close()
            self._identity = launch.kernel, launch.dtype
            self._folder = Path(tempfile.mkdtemp(prefix="ulpwatch-kernel-"))
        if self._load_error:
            raise NoVerdictError(self._load_error.kind, self._load_error.message)
        if self._channel is None or not self._channel.alive:
            self.replace_process()
            self._channel = Channel(self._folder)
            request = {"kernel": launch.kernel, "dtype": launch.dtype}
            try:
                self._loaded = self._channel.ask(request, "compiling", COMPILE_TIMEOUT_S, trace.log)
            except UnsupportedError:
                self.replace_process()
                raise
            except NoVerdictError as error:
                self._load_error = None if error.kind == "infrastructure" else error
                raise
        return self._channel, self._folder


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
