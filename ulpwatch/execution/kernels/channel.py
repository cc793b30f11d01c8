"""The parent's connection to a kernel's process: requests, timeouts, crashes and printed output."""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ulpwatch.errors import NoVerdictError, require_room
from ulpwatch.execution.kernels.replies import MAX_LOG_BYTES, MAX_REPLY_BYTES, Log, garbled_reply, read_reply
from ulpwatch.jsonable import Json
from ulpwatch.sandbox.policy import Sandbox
from ulpwatch.sandbox.process import KernelProcess, limit_error

_POLL_S = 0.2
# A longer gap between two polls means that this process was suspended, and the kernel with it. The excess
# does not count towards a timeout.
MAX_POLL_GAP_S = 0.5


class StoppedError(Exception):
    """The case was cancelled, or its lease was lost, so its verdict is no longer wanted."""


class Channel:
    """Starts a kernel's process in `folder`, and exchanges one JSON line each way for every request."""

    def __init__(
        self, folder: Path, stop: threading.Event, sandbox: Sandbox | None, variables: Mapping[str, str]
    ) -> None:
        self._folder = folder
        self._stop = stop
        self._sandbox = sandbox
        self._printed_bytes = 0
        self._requests, request_source = socket.socketpair()
        self._requests.setblocking(False)
        self._replies, reply_sink = os.pipe()
        self._output, output_sink = os.pipe()
        child_fds = (request_source.detach(), reply_sink)
        try:
            command = ["ulpwatch.execution.kernels.child", *map(str, child_fds)]
            # Not in the environment, where LD_PRELOAD would reach bubblewrap and what sets the limits.
            command += [f"{name}={value}" for name, value in variables.items()]
            self._child = KernelProcess(command, folder, sandbox, output_sink, child_fds)
        except BaseException:
            self._close_parent_fds()
            raise
        finally:
            for descriptor in (*child_fds, output_sink):
                os.close(descriptor)

    @property
    def alive(self) -> bool:
        return self._child.alive

    def ask(self, request: Json, timeout_s: float, log: Log, tensors_fd: int | None = None) -> Json:
        """Loads a kernel, or launches it if `tensors_fd` is given. Close after a NoVerdictError."""
        launching = tensors_fd is not None
        self._printed_bytes = 0
        unsent = b" " + json.dumps(request).encode() + b"\n"
        # In one piece if it fits, so that the process wakes only once. _exchange reports why it is not sent.
        with contextlib.suppress(ConnectionError, BlockingIOError):
            sent = socket.send_fds(self._requests, [unsent], [] if tensors_fd is None else [tensors_fd])
            unsent = unsent[sent:]
        try:
            line = self._exchange(unsent, "running" if launching else "compiling", timeout_s, log)
            self._child.check_limits()
            return read_reply(line, launching)
        except NoVerdictError as error:
            # What a running kernel prints is no evidence about the disk.
            require_room(self._folder, error.message if launching else f"{error.message}\n{log}")
            if self._sandbox is None:
                raise
            raise NoVerdictError(error.kind, self._sandbox.explained(error.message, str(log))) from None

    def close(self) -> None:
        self._child.kill()
        self._close_parent_fds()

    def _close_parent_fds(self) -> None:
        self._requests.close()
        os.close(self._replies)
        os.close(self._output)

    def _exchange(self, unsent: bytes, activity: str, timeout_s: float, log: Log) -> bytes:
        """Sends a request and reads the reply without blocking, so that a stuck process still times out."""
        waited_s, polled_at = 0.0, time.monotonic()
        line = b""
        pipes = select.poll()
        for descriptor in (self._output, self._replies):
            pipes.register(descriptor, select.POLLIN)
        open_pipes = 2
        while not line.endswith(b"\n"):
            if self._stop.is_set():
                raise StoppedError
            died = not self.alive
            unsent = unsent and self._send(unsent)
            ready = pipes.poll(1000 * _POLL_S if open_pipes and not died and not unsent else 1)
            for descriptor, _ in ready:
                if not (data := os.read(descriptor, MAX_LOG_BYTES)):
                    pipes.unregister(descriptor)
                    open_pipes -= 1
                elif descriptor == self._output:
                    self._record_output(data, log)
                elif len(line := line + data) > MAX_REPLY_BYTES:
                    raise garbled_reply()
            if died and not ready:
                raise self._exit_error(self._child.wait(), activity)
            before, polled_at = polled_at, time.monotonic()
            waited_s += min(polled_at - before, MAX_POLL_GAP_S)
            if waited_s > timeout_s and not line.endswith(b"\n"):
                raise NoVerdictError("timeout", f"the kernel was still {activity} after {timeout_s:g} s")
        return line

    def _send(self, data: bytes) -> bytes:
        """Sends what fits without blocking, and returns the rest."""
        try:
            return data[self._requests.send(data) :]
        except BlockingIOError:
            return data
        except ConnectionError:
            return b""

    def _record_output(self, data: bytes, log: Log) -> None:
        log.add(data)
        self._printed_bytes += len(data)
        if self._sandbox and self._printed_bytes > self._sandbox.limits.output_bytes:
            raise limit_error(self._sandbox.limits, "output_bytes")

    def _exit_error(self, status: int, activity: str) -> NoVerdictError:
        if status >= 0:
            message = f"the kernel's process exited with status {status} while {activity}"
            return NoVerdictError("crash", message)
        if -status == signal.SIGKILL:
            message = f"SIGKILL ended the kernel while {activity}; was memory short?"
            return NoVerdictError("infrastructure", message)
        if -status == signal.SIGXFSZ and self._sandbox:
            return limit_error(self._sandbox.limits, "disk_bytes")
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        message = f"the kernel died of {name} ({signal.strsignal(-status)}) while {activity}"
        return NoVerdictError("crash", message)
