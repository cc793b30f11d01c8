"""C kernels, compiled to a shared library and called with the case's `args`."""

import ctypes
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path
from typing import Any

from ulpwatch.backends.base import BUILD_FOLDER, Backend, Call, Device, Loaded, c_values, check_entry
from ulpwatch.backends.probing import host_environment, try_route
from ulpwatch.errors import NoVerdictError
from ulpwatch.jsonable import Json

# Without the last flag, a kernel's call to its own `step` or `round` would reach the C library's.
_DEFAULT_FLAGS = ["-O2", "-shared", "-fPIC", "-fno-semantic-interposition"]
# How GCC, collect2 and Clang report that one of their subprocesses got SIGKILL.
_KILLED = re.compile(r"Killed signal terminated program|terminated with signal 9\b|execute command: Killed")
_PROBE = "void twice(float *x, float *out) { for (int i = 0; i < 4; i++) out[i] = 2 * x[i]; }"


def load(kernel: Json, dtype: str) -> Loaded:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = [*_DEFAULT_FLAGS, f"-DULPWATCH_{dtype.upper()}", *kernel.get("flags", [])]
    library, version_file = (Path(BUILD_FOLDER, name).absolute() for name in ("kernel.so", "compiler"))
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        version_file.write_text(_run_compiler([*compiler, "--version"]).partition("\n")[0], encoding="utf-8")
        Path("kernel.c").write_text(kernel["source"], encoding="utf-8")
        print(_run_compiler([*compiler, "kernel.c", *flags, "-lm", "-o", "built.so"]), end="")
        Path("built.so").rename(library)
    version, function = version_file.read_text(encoding="utf-8"), _entry_point(library, kernel["entry"])

    def launch(call: Call) -> None:
        base = ctypes.addressof(ctypes.c_char.from_buffer(call.memory))
        function(*c_values(call, lambda name: base + call.buffers[name].offset))

    return Loaded(launch, {**host_environment(), "compiler": version, "flags": shlex.join(flags)})


def probe() -> list[Device]:
    return [try_route(BACKEND, {"source": _PROBE, "entry": "twice"})]


def _run_compiler(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    except OSError as error:
        message = f"cannot run the C compiler {command[0]!r}: {error.strerror}. Install one, or set CC."
        raise NoVerdictError("infrastructure", message) from None
    output = done.stdout.decode(errors="replace")
    if done.returncode == -signal.SIGKILL or (done.returncode and _KILLED.search(output)):
        raise NoVerdictError("infrastructure", "SIGKILL ended the compiler; was memory short?")
    if done.returncode:
        raise NoVerdictError("compile", output or f"{command[0]} exited with status {done.returncode}")
    return output


def _entry_point(library: Path, entry: str) -> Any:
    try:
        function = ctypes.CDLL(str(library))[entry]
    except OSError as error:
        raise NoVerdictError(
            "compile", str(error).replace(str(library), "the kernel does not load")
        ) from None
    except AttributeError:
        raise NoVerdictError("compile", f"the kernel has no function {entry!r}, or it is static") from None
    function.restype = None
    return function


BACKEND = Backend(
    "c",
    required=("source", "entry", "args"),
    optional=("flags",),
    load=load,
    probe=probe,
    check=check_entry,
    in_host_memory=True,
    compiles=True,
)
