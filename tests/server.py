"""`ulpwatch serve` as a real process."""

import contextlib
import functools
import io
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import sqlalchemy as sa

ROOT = Path(__file__).parent.parent
ULPWATCH = str(Path(sys.executable).with_name("ulpwatch"))


def wait_for(condition, what, timeout=120):
    started = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"gave up waiting for {what}"
        # Asking takes the processor from the work that is waited for, so a long wait asks less often.
        time.sleep(min(0.03 + waited / 10, 0.25))
    return found


def ulpwatch(*arguments, env=None, cwd=None):
    command = [ULPWATCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, cwd=cwd)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@functools.cache
def _engine(url):
    # JSON stays text, as it is from SQLite.
    return sa.create_engine(url, pool_pre_ping=True, json_deserializer=lambda text: bytes(text).decode())


def _sql_at(url, query, values):
    engine = _engine(url)
    if engine.dialect.name == "postgresql":
        query = query.replace("%", "%%").replace("?", "%s")
    with engine.connect() as connection:
        return [tuple(row) for row in connection.exec_driver_sql(query, values)]


class Server:
    def __init__(self, folder, *arguments, env=None, program=(ULPWATCH,)):
        """It runs on PostgreSQL, Redis or S3 if `env` has their settings: see tests/services.py."""
        self.env = env or {}
        self.data, self.log = folder / "data", folder / "serve.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, "serve", "--port", "0", "--data", self.data, *arguments],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        self.url = wait_for(self._address, "the server's address")
        self.token = (env or {}).get("ULPWATCH_ADMIN_TOKEN") or (self.data / "token").read_text().strip()
        headers = {"Authorization": f"Bearer {self.token}"}
        # The server closes an idle connection after 5 s. With httpx's own 5 s, a request could cross that.
        limits = httpx.Limits(keepalive_expiry=2)
        self.api = httpx.Client(
            base_url=f"{self.url}/api/v1", headers=headers, timeout=60, limits=limits, trust_env=False
        )

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        found = re.search(r'ulpwatch is at ([^\s"]+)["\n]', self.log.read_text())
        return found and found[1]

    @property
    def demo_run(self):
        """The run of the example suite, as `--demo` announces it."""
        return int(wait_for(lambda: re.search(r"demo: .*?/runs/(\d+)", self.log.read_text()), "the demo")[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.close()
        self.interrupt()

    def interrupt(self):
        """As a terminal's Ctrl-C does."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def descendants(self, containing=""):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if containing in " ".join(process.cmdline()) else []
        return found

    def get(self, path, **query):
        return self.api.get(path, params=query).raise_for_status().json()

    def upload(self, array, project="tests"):
        response = self.api.post("/tensors", params={"project": project}, content=npy(array))
        return {"tensor": response.raise_for_status().json()["id"]}

    def submit(self, *cases, project="tests", **labels):
        response = self.api.post("/runs", json={"project": project, "cases": cases, **labels})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def results(self, run_id):
        """By name, once the run has finished."""
        wait_for(lambda: self.get(f"/runs/{run_id}")["status"] not in ("queued", "running"), f"run {run_id}")
        return {result["name"]: result for result in self.get(f"/runs/{run_id}/results", limit=500)["items"]}

    def verify(self, case):
        (result,) = self.results(self.submit(case)).values()
        return result

    def sql(self, query, *values):
        """Each `?` stands for a value."""
        if url := self.env.get("ULPWATCH_DATABASE_URL"):
            return _sql_at(url, query, values)
        with contextlib.closing(sqlite3.connect(self.data / "ulpwatch.db", timeout=30)) as connection:
            return connection.execute(query, values).fetchall()
