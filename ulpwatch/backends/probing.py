"""What backends ask of their host: its processor, an optional package, and whether a trial kernel works."""

import contextlib
import importlib
import mmap
import platform
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ulpwatch.backends.base import Backend, Buffer, Call, Device
from ulpwatch.errors import NoVerdictError
from ulpwatch.jsonable import Json

_TRIAL_TENSOR = struct.Struct("4f")
_DETAIL_KEYS = ("device", "driver", "compiler", "python", "torch")


def host_environment() -> dict[str, str]:
    return {"device": _processor(), "machine": platform.machine()}


def _processor() -> str:
    # On Linux, platform.processor() is empty or repeats the architecture.
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def require(module: str, packages: str) -> Any:
    """Imports an optional module. If that fails, the error tells the user to install `packages`."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        message = f"cannot import {module} ({error}): pip install {packages}"
        raise NoVerdictError("infrastructure", message) from None


def try_route(
    backend: Backend, kernel: Json, op: str | None = None, expected: Sequence[float] = (2, -2, 2, -2)
) -> Device:
    """Loads and launches a trial kernel as a case would, and checks that its output is `expected`.

    The kernel takes `x`, which is [1, -1, 1, -1] in float32, and `out`. Its launch sizes are all 1.
    """
    route = backend.route(kernel) if backend.route else backend.name
    call = _trial_call(op, {key: [1] for key in backend.sizes if key in backend.required})
    try:
        loaded = backend.load(kernel, "float32")
        loaded.launch(call)
    except NoVerdictError as error:
        return Device(route, False, error.message)
    detail = "; ".join(
        _describe(key, loaded.environment[key]) for key in _DETAIL_KEYS if key in loaded.environment
    )
    found = _TRIAL_TENSOR.unpack_from(call.memory, call.buffers["out"].offset)
    if not all(abs(value - wanted) < 1e-3 for value, wanted in zip(found, expected, strict=True)):
        return Device(route, False, f"a trial kernel gave {found}, not {expected}, on {detail}")
    return Device(route, True, detail)


def _describe(key: str, value: str) -> str:
    return f"{key} {value}" if value[:1].isdigit() else value


def _trial_call(op: str | None, sizes: dict[str, list[int]]) -> Call:
    page = mmap.PAGESIZE
    memory = mmap.mmap(-1, 4 * page)
    x, out = (Buffer(start, start + page, start + 2 * page, "float32", [4], [4]) for start in (0, 2 * page))
    _TRIAL_TENSOR.pack_into(memory, x.offset, 1, -1, 1, -1)
    arguments = [("pointer", "x"), ("pointer", "out")]
    return Call(memory, {"x": x, "out": out}, ["out"], arguments, {}, op, sizes, is_reference=False)
