"""A real server for the sections that measure one."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ulpwatch.client.http import Client
from ulpwatch.jsonable import Json

ULPWATCH = str(Path(sys.executable).with_name("ulpwatch"))


class RunningServer(NamedTuple):
    url: str
    data: Path
    client: Client

    def finished(self, project: str, *cases: Json) -> list[Json]:
        """Submits a run, and waits for its results."""
        run = self.client.submit({"project": project, "cases": cases})
        while self.client.run(run["id"])["status"] in ("queued", "running"):
            time.sleep(0.1)
        return list(self.client.results(run["id"]))


@contextmanager
def start_server(slots: int = 2) -> Iterator[RunningServer]:
    with tempfile.TemporaryDirectory(prefix="ulpwatch-speed-") as data:
        options = ["--port", "0", "--data", data, "--backend", "c", "--workers", str(slots)]
        with subprocess.Popen([ULPWATCH, "serve", *options], stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                (url,) = re.findall(r"http://\S+", server.stdout.readline())
                with closing(Client(url, Path(data))) as client:
                    yield RunningServer(url, Path(data), client)
            finally:
                server.send_signal(signal.SIGINT)
