"""Runs cases in a child process, and kills it when a case is cancelled or passes its time or memory limit.

Only a kill can stop a long NumPy call. The child is trusted code, and starts the kernels' sandboxes itself.
"""

import contextlib
import fcntl
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Literal, NoReturn

from ulpwatch import host_memory
from ulpwatch.errors import NoVerdictError
from ulpwatch.execution.kernels.channel import MAX_POLL_GAP_S, StoppedError
from ulpwatch.jsonable import Json
from ulpwatch.processes import TetheredProcess, loading_for_good
from ulpwatch.progress import Step, progress
from ulpwatch.sandbox.untrusted_files import delete_folder

Mode = Literal["shared", "alone"]
# Called with the result that should stand if the case is killed from then on.
Save = Callable[[Any], None]
Arguments = tuple[object, ...]
_POLL_S = 0.02
_LOCK_POLL_S = 0.05
_GIVE_WAY_S = 3
_MIB = 2**20
# A process below this size is never blamed for a shortage of memory.
_SMALL_BYTES = 256 * _MIB
_LEAST_RESERVE_BYTES = 128 * _MIB


class MemoryLock:
    """Lets a case that ran short of memory run again without the worker's other large cases.

    Every large case holds the lock in shared mode, and a retry holds it alone. With no `path` there are no
    other cases, so it is always held alone.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self.mode: Mode | None = None if path else "alone"

    def take(self, mode: Mode) -> bool:
        """Tries once, without waiting. A refusal keeps the mode already held, which `flock` would not."""
        if self._path is None or self.mode in (mode, "alone"):
            return True
        self._file = self._file or self._path.open("a+b")
        try:
            fcntl.lockf(self._file, fcntl.LOCK_NB | (fcntl.LOCK_EX if mode == "alone" else fcntl.LOCK_SH))
        except (BlockingIOError, PermissionError):
            return False
        self.mode = mode
        return True

    def wait_for(self, mode: Mode, stop: threading.Event) -> None:
        # Release first, or two cases that both want to be alone would wait for each other.
        self.release()
        while not self.take(mode):
            if stop.wait(_LOCK_POLL_S):
                raise StoppedError

    def release(self) -> None:
        if self._file:
            self._file.close()
            self._file = self.mode = None


class CaseKilledError(Exception):
    """A case was killed. `saved` is the last result that it saved, and `retry` is whether to try again."""

    def __init__(self, reason: NoVerdictError, saved: Any, retry: bool) -> None:
        super().__init__(reason.message)
        self.reason, self.saved, self.retry = reason, saved, retry

    def warn(self, report: Json) -> None:
        """Notes in a saved failure's report that its case was cut short."""
        message = f"This failure stands, but its report may be incomplete: {self.reason.message}."
        report["warnings"].append({"code": "stopped", "message": message})


class _RestartError(Exception):
    """Other cases are in the way. This one restarts once it holds the memory lock in `mode`."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode


class CaseProcess:
    """Holds one object in a child process and calls its methods. The child starts when it is first needed."""

    def __init__(
        self, build: Callable[[Save], object], memory_bytes: int | None = None, lock: Path | None = None
    ) -> None:
        """`build` makes the object in the child. It, the arguments and the results are pickled.

        Processes that run cases side by side name the same `lock` file.
        """
        self._lock = MemoryLock(lock)
        self._build = build
        self._memory_bytes = memory_bytes
        self._cleanup = contextlib.ExitStack()
        self._child: _Child | None = None
        # While another thread has this set, a call kills the process and raises StoppedError.
        self.stop = threading.Event()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def start(self) -> "_Child":
        """Starts the child if none is running, and does not wait for its imports."""
        if self._child is None or not self.running:
            self.close()
            self._child = _Child(self._cleanup)
            self._child.send(self._build)
        return self._child

    def call(self, method: str, *arguments: object) -> Any:
        """Raises CaseKilledError if the process passes a limit or dies."""
        (ending,) = self.call_each(method, [arguments])
        if isinstance(ending, CaseKilledError):
            raise ending
        return ending

    def call_each(self, method: str, calls: Iterable[Arguments]) -> Iterator[Any]:
        """Yields each call's result, or its CaseKilledError. The child goes on without waiting for us."""
        unfinished = deque(calls)
        try:
            while unfinished:
                try:
                    yield from self._results_of_one_child(method, unfinished)
                except _RestartError as restart:
                    self._lock.wait_for(restart.mode, self.stop)
                except CaseKilledError as killed:
                    unfinished.popleft()
                    yield killed
        finally:
            self._lock.release()

    def _results_of_one_child(self, method: str, unfinished: deque[Arguments]) -> Iterator[Any]:
        try:
            child = self.start()
            monitor = _Monitor(child, self._memory_bytes, self._lock, self.stop)
            child.send((method, unfinished))
            while unfinished and self._child:
                result, is_last = monitor.next_result()
                unfinished.popleft()
                if is_last:
                    self.close()
                yield result
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._child = None
        self._cleanup.close()


class _Child:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        # The child's temporary folder. The parent deletes it, so a kill leaves no file behind.
        scratch = Path(tempfile.mkdtemp(prefix="ulpwatch-"))
        cleanup.callback(delete_folder, scratch)
        self.messages, sink = Pipe(duplex=False)
        source, self._requests = Pipe(duplex=False)
        # Steps have a pipe that nothing waits on. Waking for each of them costs much of a small case's time.
        self._steps, step_sink = Pipe(duplex=False)
        os.set_blocking(self._steps.fileno(), False)
        for connection in (self.messages, self._requests, self._steps):
            cleanup.callback(connection.close)
        with source, sink, step_sink:
            child_ends = source.fileno(), sink.fileno(), step_sink.fileno()
            tethered = TetheredProcess(
                "ulpwatch.execution.case_process",
                [str(descriptor) for descriptor in child_ends],
                scratch,
                env={**os.environ, "TMPDIR": str(scratch)},
                pass_fds=child_ends,
            )
        cleanup.callback(tethered.kill)
        self.process: subprocess.Popen[bytes] = tethered.process

    def send(self, request: object) -> None:
        """Streams the pickle, since `Connection.send` would copy tensors. `_Monitor` sees a dead child."""
        with contextlib.suppress(BrokenPipeError), open(self._requests.fileno(), "wb", closefd=False) as pipe:
            pickle.dump(request, pipe, protocol=5)

    def new_steps(self) -> list[Step]:
        """Each is one short write, so none arrives in part."""
        lines = b""
        with contextlib.suppress(BlockingIOError):
            while piece := os.read(self._steps.fileno(), 2**16):
                lines += piece
        return [Step(*json.loads(line)) for line in lines.splitlines()]


class _Monitor:
    """Waits for the results of one request's calls, and enforces their time and memory limits meanwhile."""

    def __init__(
        self, child: _Child, memory_bytes: int | None, lock: MemoryLock, stop: threading.Event
    ) -> None:
        self._lock = lock
        self._child = child
        self._memory_bytes = memory_bytes
        self._stop = stop
        self._step = Step()
        self._saved: Any = None
        self._oom_kills = host_memory.oom_kills()
        self._limit_s = self._spent_s = 0.0

    def next_result(self) -> Any:
        """The result, and whether it is the child's last."""
        self._saved, looked = None, time.monotonic()
        while not self._stop.is_set():
            ready = self._child.messages.poll(_POLL_S)
            before, looked = looked, time.monotonic()
            self._spent_s += min(looked - before, MAX_POLL_GAP_S) * self._step.timed
            self._follow_steps()
            if not ready:
                self._enforce_limits()
                continue
            match self._receive():
                case "result", result:
                    return result
                case "saved", saved:
                    self._saved = saved
                case "kernel killed", detail:
                    # Kernels take no lock, so another case's kernel may be to blame even if none holds it.
                    if self._lock.mode != "alone" and self._saved is None:
                        raise _RestartError("alone")
                    self._out_of_memory(detail)
                case "memory", detail:
                    self._out_of_memory(detail)
        raise StoppedError

    def _enforce_limits(self) -> None:
        used = host_memory.used_bytes(self._child.process.pid)
        # If a message has come since, the step and the memory may be the next case's.
        if self._child.messages.poll():
            return
        if self._spent_s > self._limit_s:
            message = f"the case was still {self._step.activity} after {self._limit_s:g} s (timeout_s)"
            raise CaseKilledError(NoVerdictError("timeout", message), self._saved, retry=False)
        self._check_memory(used)

    def _follow_steps(self) -> None:
        for step in self._child.new_steps():
            self._step = step
            if step.limit_s is not None:
                self._limit_s, self._spent_s = step.limit_s, 0.0

    def _receive(self) -> tuple[str, Any]:
        try:
            message: tuple[str, Any] = self._child.messages.recv()
        except (EOFError, OSError):
            status = self._child.process.wait()
            if status == -signal.SIGKILL and host_memory.oom_kills() > self._oom_kills:
                self._require_lock("alone")
                self._out_of_memory("Linux killed it")
            text = f"the case's process ended with status {status} while {self._step.activity}"
            raise CaseKilledError(NoVerdictError("infrastructure", text), self._saved, retry=True) from None
        return message

    def _check_memory(self, used: int) -> None:
        if used <= _SMALL_BYTES:
            return
        if self._memory_bytes and used > self._memory_bytes:
            self._out_of_memory(
                f"the limit is {self._memory_bytes // _MIB:,} MiB (ULPWATCH_CASE_MEMORY_BYTES)"
            )
        self._require_lock("shared")
        # The reserve grows with the case, so that of several cases the largest is killed first.
        reserve = max(used // 8, _LEAST_RESERVE_BYTES)
        if host_memory.available_bytes() >= reserve:
            return
        self._require_lock("alone")
        if (left := self._free_after_others_yield(reserve)) < reserve:
            total = host_memory.total_bytes()
            self._out_of_memory(
                f"it had taken {used // _MIB:,} MiB, and {left // _MIB:,} of {total // _MIB:,} MiB were left"
            )

    def _free_after_others_yield(self, wanted: int) -> int:
        """Pauses the case and returns the free memory, once other cases have had time to give way."""
        deadline = time.monotonic() + _GIVE_WAY_S
        self._child.process.send_signal(signal.SIGSTOP)
        try:
            while (left := host_memory.available_bytes()) < wanted and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        finally:
            self._child.process.send_signal(signal.SIGCONT)
        return left

    def _require_lock(self, mode: Mode) -> None:
        """Restarts the case if it cannot get the lock. One that has failed never restarts: it might pass."""
        if not self._lock.take(mode) and self._saved is None:
            raise _RestartError(mode)

    def _out_of_memory(self, detail: str) -> NoReturn:
        message = f"the case ran out of memory while {self._step.activity}: {detail}"
        raise CaseKilledError(NoVerdictError("infrastructure", message), self._saved, retry=False)


def _stays_large() -> bool:
    """Whether this process is large even after freeing what it can."""
    if host_memory.used_bytes(os.getpid()) <= _SMALL_BYTES:
        return False
    host_memory.return_freed_memory()
    return host_memory.used_bytes(os.getpid()) > _SMALL_BYTES


def _serve(request_fd: int, message_fd: int, step_fd: int) -> None:
    """The child's main loop."""
    host_memory.be_first_oom_victim()
    messages = Connection(message_fd, readable=False)
    progress.listener = lambda step: os.write(step_fd, json.dumps(step).encode() + b"\n")
    with open(request_fd, "rb") as requests:
        try:
            with loading_for_good():
                make_target = pickle.load(requests)
            target = make_target(lambda saved: messages.send(("saved", saved)))
            while requests.peek(1):
                method, calls = pickle.load(requests)
                while calls:
                    # The clock starts again, or this call would be blamed if the last one ended just late.
                    progress.begin("starting", limit_s=0, timed=False)
                    result = getattr(target, method)(*calls.popleft())
                    # Only a new process gets that memory back.
                    if is_last := _stays_large():
                        calls.clear()
                    messages.send(("result", (result, is_last)))
        except host_memory.OomKillError as error:
            messages.send(("kernel killed", str(error)))
        except MemoryError as error:
            messages.send(("memory", str(error) or "an allocation failed"))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
