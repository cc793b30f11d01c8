"""The machine that a kernel's process runs on: its processor and its optional packages."""

import contextlib
import importlib
import platform
import re
from pathlib import Path
from typing import Any

from ulpwatch.errors import NoVerdictError


def host_environment() -> dict[str, str]:
    return {"device": _processor(), "machine": platform.machine()}


def _processor() -> str:
    # On Linux, platform.processor() is empty or repeats the architecture.
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def require(module: str, requirement: str) -> Any:
    """Imports a package that only some hosts have, or says what to install."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        message = f"cannot import {module} ({error}): pip install '{requirement}'"
        raise NoVerdictError("infrastructure", message) from None
