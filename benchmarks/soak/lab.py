"""An API, two workers, PostgreSQL and Redis, on loopback and on small disks of their own."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import sqlalchemy as sa

from tests.server import ULPWATCH
from tests.services import Postgres, Redis, as_environment, free_port

T = TypeVar("T")

LEASE_S = 3
_DISK_MIB = 64


class CannotMountError(Exception):
    pass


def poll(seconds: float, probe: Callable[[], T]) -> T:
    """Calls `probe` until it returns a true value or the time is up, and returns its last value."""
    deadline = time.monotonic() + seconds
    while not (found := probe()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


class Command:
    """An `ulpwatch` command that can be killed and started again."""

    def __init__(self, folder: Path, arguments: list[str], environment: dict[str, str]) -> None:
        self.log = folder / "log"
        self._arguments = [ULPWATCH, *arguments, "--data", str(folder / "data")]
        self._environment = environment
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = psutil.Popen(
                self._arguments, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )

    def descendants(self, containing: str = "") -> list[psutil.Process]:
        """Parents come before their children."""
        found = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if containing in " ".join(process.cmdline()) else []
        return found

    def kill(self) -> None:
        """Kills only the command's own process. Its children must end by themselves."""
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()

    def close(self) -> None:
        started = self.descendants() if self.process.poll() is None else []
        self.kill()
        psutil.wait_procs(started, timeout=2)


class Lab:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self.store = stack.enter_context(small_disk(folder / "store"))
        self.scratch = [stack.enter_context(small_disk(folder / f"scratch{number}")) for number in range(2)]
        # The machine never crashes here, so what PostgreSQL wrote survives without a wait for the disk.
        self.postgres = stack.enter_context(Postgres(fsync="off"))
        self.redis = stack.enter_context(Redis())
        self.port, self.token = free_port(), secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.port}"
        self._engine = sa.create_engine(self.postgres.url(), pool_pre_ping=True)
        stack.callback(self._engine.dispose)
        self.api = self._start("api", ["serve", "--port", str(self.port), "--workers", "0"])
        self._await_line(self.api, "ulpwatch is at")
        offer = ["worker", "--backend", "c", *([] if shutil.which("bwrap") else ["--no-sandbox"])]
        self.workers = [self._start(f"worker-{disk.name}", offer, TMPDIR=str(disk)) for disk in self.scratch]
        for worker in self.workers:
            self._await_line(worker, "Working for")

    def sql(self, statement: str) -> list[Any]:
        with self._engine.begin() as connection:
            result = connection.execute(sa.text(statement))
            return list(result) if result.returns_rows else []

    def _start(self, name: str, arguments: list[str], **variables: str) -> Command:
        settings = {
            "database_url": self.postgres.url(),
            "broker_url": self.redis.url(),
            "storage_url": self.store,
            "admin_token": self.token,
            "lease_s": LEASE_S,
        }
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("ULPWATCH_")}
        (self._folder / name).mkdir()
        command = Command(self._folder / name, arguments, inherited | as_environment(settings) | variables)
        self._stack.callback(command.close)
        return command

    def _await_line(self, command: Command, line: str) -> None:
        poll(120, lambda: line in command.log.read_text() or command.process.poll() is not None)
        assert line in command.log.read_text(), command.log.read_text()


@contextlib.contextmanager
def running_lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="ulpwatch-soak-") as folder, contextlib.ExitStack() as stack:
        yield Lab(Path(folder), stack)


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={_DISK_MIB}m", "ulpwatch-soak", folder]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise CannotMountError(f"a disk to fill is a tmpfs, which only root can mount: {done.stderr.strip()}")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(disk: Path) -> Iterator[None]:
    assert disk.is_mount(), "only a disk of our own is ever filled"
    ballast = disk / "ballast"
    with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        for _ in range(_DISK_MIB + 1):
            file.write(bytes(2**20))
    try:
        yield
    finally:
        ballast.unlink()
