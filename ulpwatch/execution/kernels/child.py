"""The main module of a kernel's process. The first request loads the kernel, and later ones launch it."""

import ctypes
import json
import mmap
import os
import resource
import shlex
import signal
import socket
import sys
import time
from collections.abc import Iterator

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.base import Buffer, Call, Loaded
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.kernels.replies import truncated
from ulpwatch.jsonable import Json

_LIBC = ctypes.CDLL(None, use_errno=True)
_PROT_NONE = 0
# The host's own entries stay behind a kernel's, since they lead to ulpwatch and to drivers.
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "PYTHONPATH")


def main(request_fd: int, reply_fd: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Python ignores SIGXFSZ, which would let a C kernel's writes fail silently.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    loaded: Loaded | None = None
    with os.fdopen(reply_fd, "w") as replies:
        for request, files in _requests(request_fd):
            try:
                if loaded is None:
                    loaded = BACKENDS[request["kernel"]["backend"]].load(request["kernel"], request["dtype"])
                    reply: Json = {"environment": _environment(loaded, request["kernel"])}
                else:
                    reply = _launch(loaded, request, files[0])
            except NoVerdictError as error:
                reply = {"error": error.kind, "message": truncated(error.message)}
            except OSError as error:
                reply = {"error": "infrastructure", "message": f"{type(error).__name__}: {error}"}
            except UnsupportedError as error:
                reply = {"unsupported": str(error)}
            _LIBC.fflush(None)
            print(json.dumps(reply), file=replies, flush=True)


def _environment(loaded: Loaded, kernel: Json) -> dict[str, str]:
    variables = shlex.join(f"{name}={value}" for name, value in kernel.get("env", {}).items())
    found = loaded.environment | ({"env": variables} if variables else {})
    return {key: truncated(str(value)) for key, value in found.items()}


def _restart_with(assignments: list[str], arguments: list[str]) -> None:
    """Replaces this process, since the loader and Python read their variables only as it starts."""
    variables = dict(assignment.split("=", 1) for assignment in assignments)
    for name in variables.keys() & _SEARCH_PATHS:
        variables[name] = os.pathsep.join(filter(None, [variables[name], os.environ.get(name)]))
    command = [sys.executable, "-P", "-m", "ulpwatch.execution.kernels.child", *arguments]
    os.execve(sys.executable, command, os.environ | variables)


def _requests(descriptor: int) -> Iterator[tuple[Json, list[int]]]:
    """Yields each request with its file descriptors.

    One byte precedes each JSON line. For a launch, it carries the descriptor of the file of tensors.
    """
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as lines:
        while (received := socket.recv_fds(connection, 1, 1))[0]:
            yield json.loads(lines.readline()), received[1]


def _launch(loaded: Loaded, request: Json, tensors_fd: int) -> Json:
    buffers = {name: Buffer(*fields) for name, fields in request["buffers"].items()}
    with os.fdopen(tensors_fd, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    _protect_gaps(memory, buffers)
    call = Call(memory, buffers, **request["call"])
    writes_output = loaded.writes_output(call) if callable(loaded.writes_output) else loaded.writes_output
    started = time.perf_counter()
    loaded.launch(call)
    return {"seconds": time.perf_counter() - started, "writes_output": writes_output}


def _protect_gaps(memory: mmap.mmap, buffers: dict[str, Buffer]) -> None:
    """Makes the memory between buffers inaccessible, so that an access beyond a guard zone faults."""
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    edges = sorted(
        {0, len(memory), *(edge for buffer in buffers.values() for edge in (buffer.start, buffer.stop))}
    )
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if _LIBC.mprotect(ctypes.c_void_p(base + start), ctypes.c_size_t(stop - start), _PROT_NONE):
            raise NoVerdictError("infrastructure", f"mprotect failed: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    if assignments := sys.argv[3:]:
        _restart_with(assignments, sys.argv[1:3])
    main(int(sys.argv[1]), int(sys.argv[2]))
