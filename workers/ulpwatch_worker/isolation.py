"""Builds a worker's sandbox from the settings, and decides whether it may run without bubblewrap."""

import contextlib
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fsspec.core import split_protocol, strip_protocol
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from ulpwatch.errors import InputError
from ulpwatch.execution.kernels.devices import run_module
from ulpwatch.host_memory import total_bytes
from ulpwatch.sandbox.bubblewrap import NEWER_OPTIONS, needed_folders
from ulpwatch.sandbox.nvidia import make_device_nodes
from ulpwatch.sandbox.policy import Bubblewrap, Limits, Sandbox
from ulpwatch_server.auth.exposure import Exposure
from ulpwatch_server.settings import Settings

logger = logging.getLogger(__name__)

_RISK = "a submitted kernel can do whatever this user can, such as read the database and the admin token"
_NO_PROC = (
    "Kernels are isolated, but have no /proc/self, which NVIDIA's driver needs. Linux refuses them a /proc "
    "of their own, since this one has mounts inside it. docs/guides/gpu.md says how to allow it."
)
_CREDENTIALS = ("~/.aws", "~/.ssh", "~/.pgpass", "~/.netrc")


def is_shared(settings: Settings, host: str | None) -> bool:
    """Whether others may submit code. `host` is where `serve` listens, or None for a separate worker.

    Only a `serve` that needs no sign-in, on its own database and broker, counts as one person's.
    """
    if host is None or settings.database_url or settings.broker_url:
        return True
    return not Exposure.of(settings, host).is_open


def choose_isolation(settings: Settings, no_sandbox: bool, shared: bool) -> Sandbox:
    """Tries bubblewrap. A `shared` worker refuses to start without it, unless `no_sandbox` is set."""
    variables = tuple(settings.sandbox_variables.replace(",", " ").split())
    unconfined = Sandbox(_limits(settings), variables, None)
    obstacle = "--no-sandbox was given"
    if not no_sandbox:
        if program := shutil.which("bwrap"):
            make_device_nodes()
            bubblewrap = _bubblewrap(program, settings)
            failure = _trial(sandbox := replace(unconfined, bubblewrap=bubblewrap))
            if not failure:
                return sandbox
            sandbox = replace(unconfined, bubblewrap=replace(bubblewrap, mounts_proc=False))
            if "mount proc" in failure and not _trial(sandbox):
                logger.warning(_NO_PROC)
                return sandbox
            obstacle = f"bubblewrap does not work here ({failure})"
        else:
            obstacle = "bubblewrap is not installed"
        if shared:
            raise InputError(
                f"{obstacle}, and without it {_RISK}. Install the package bubblewrap and allow user "
                "namespaces (see docs/explanation/security.md). Or pass --no-sandbox, to run only the "
                "code that the admin posts."
            )
    logger.warning("Kernels are not isolated, because %s. Only the admin's code runs here.", obstacle)
    return unconfined


def _trial(sandbox: Sandbox) -> str | None:
    """Why the sandbox does not work, or None if it does."""
    # Any module proves that Python starts there and finds ulpwatch.
    failure, output_tail = run_module(["ulpwatch.errors"], sandbox)
    return failure and (" ".join(output_tail.split()) or failure)


def _limits(settings: Settings) -> Limits:
    half_the_memory = total_bytes() // 2
    return Limits(
        memory_bytes=int(settings.sandbox_memory_bytes or half_the_memory),
        processes=settings.sandbox_processes,
        disk_bytes=int(settings.sandbox_disk_bytes),
        output_bytes=int(settings.sandbox_output_bytes),
    )


def _bubblewrap(program: str, settings: Settings) -> Bubblewrap:
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout.split()
    hidden = tuple(path.resolve() for path in _private_paths(settings))
    asked = [
        _shown_folder(name.strip(), hidden) for name in settings.sandbox_folders.split(":") if name.strip()
    ]
    options = tuple(option for option in NEWER_OPTIONS if option in usage)
    return Bubblewrap(str(Path(program).absolute()), options, (*needed_folders(), *asked), hidden)


def _shown_folder(name: str, hidden: tuple[Path, ...]) -> Path:
    path = Path(name).absolute()
    if not os.access(path, os.R_OK):
        raise InputError(f"cannot read {path}; separate folders with ':'", "ULPWATCH_SANDBOX_FOLDERS")
    if path.resolve() in hidden:
        message = f"{path} holds what kernels must not see; name a folder inside it, or another"
        raise InputError(message, "ULPWATCH_SANDBOX_FOLDERS")
    return path


def _private_paths(settings: Settings) -> Iterator[Path]:
    """The paths that kernels must not see, even inside a folder that is shown."""
    # The temporary folder holds the other kernels' folders, and /run the host's sockets and secrets.
    yield from (
        settings.data,
        settings.data / "tensors",
        Path(tempfile.gettempdir()),
        Path("/tmp"),
        Path("/run"),
    )
    yield from (Path(path) for path in map(os.path.expanduser, _CREDENTIALS) if os.access(path, os.F_OK))
    if settings.storage_url and split_protocol(settings.storage_url)[0] in (None, "file", "local"):
        yield Path(strip_protocol(settings.storage_url))
    for url in filter(None, (settings.database_url, settings.broker_url)):
        if file := _sqlite_file(url):
            real = Path(file).resolve()
            yield from (Path(f"{real}{ending}") for ending in ("", "-wal", "-shm", "-journal"))


def _sqlite_file(url: str) -> str | None:
    # A URL that does not parse is reported when the service starts.
    with contextlib.suppress(ArgumentError, ValueError):
        parsed = make_url(url.removeprefix("sqla+").removeprefix("sqlalchemy+"))
        if parsed.get_backend_name() == "sqlite" and (name := parsed.database):
            return unquote(urlsplit(name).path) if name.startswith("file:") else name
    return None
