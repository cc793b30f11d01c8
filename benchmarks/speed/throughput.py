"""Cases and runs through the embedded service, and the room that their results take."""

import itertools
import json
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.speed.server import ULPWATCH, RunningServer, start_server
from benchmarks.speed.timing import Amount, Ratio, Row, median_times
from ulpwatch.client.http import Client
from ulpwatch.jsonable import Json

_CLIENTS = 20
_RUNS_EACH = 15
_KERNELS = [("add", "a[i] + b[i]"), ("add", "b[i] + a[i]"), ("mul", "a[i] * b[i]"), ("mul", "b[i] * a[i]")]
_SOURCE = """
void kernel(float *a, float *b, float *out, int m, int n) {
    for (int i = 0; i < m * n; i++) out[i] = %s;
    %s
}
"""
# No two cases have the same inputs, or the store would hold their files only once.
_seeds = itertools.count()


def _case(kernel: int, rows: list[int], columns: list[int], bug: str = "") -> Json:
    op, expression = _KERNELS[kernel]
    source, seed = _SOURCE % (expression, bug), next(_seeds)
    return {
        "name": f"{op}-{seed}",
        "op": op,
        "seed": seed,
        "dims": {"M": rows, "N": columns},
        "inputs": {"a": {"shape": ["M", "N"]}, "b": {"shape": ["M", "N"]}},
        "kernel": {"backend": "c", "source": source, "entry": "kernel", "args": ["a", "b", "out", "M", "N"]},
    }


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def _run(count: int, *options: str) -> None:
    """Four kernels, each swept over outputs of 8 to 32 rows and from 16 columns."""
    cases = [_case(kernel, list(range(8, 33)), list(range(16, 16 + count // 100))) for kernel in range(4)]
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as suite:
        suite.write(f'project = "speed"\ncases = [{", ".join(map(_toml, cases))}]\n')
        suite.flush()
        command = [ULPWATCH, "run", suite.name, *options]
        done = subprocess.run(command, cwd=Path(suite.name).parent, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


def _through(server: RunningServer, count: int) -> None:
    _run(count, "--server", server.url, "--data", str(server.data))


def _cases() -> Iterator[Row]:
    with start_server() as server, start_server(slots=1) as single:
        _run(100)
        for each in (server, single):
            _through(each, 100)
        works = partial(_run, 1000), partial(_through, server, 1000), partial(_through, single, 1000)
        local, served, one_slot = median_times(*works, rounds=3, warm=False)
        yield Ratio("1,000 small C cases through the service", served, "local run", local, 1.2)
        yield Ratio("the same with one slot, not two", one_slot, "local run", local)
        (large,) = median_times(partial(_through, server, 10_000), rounds=1, warm=False)
        yield Ratio("10,000 through the service", large, "1,000", served)


def _ingestion() -> Iterator[Row]:
    """With no worker, so that only accepting is measured."""
    with start_server(slots=0) as server, ThreadPoolExecutor(_CLIENTS) as threads:
        clients = [Client(server.url, server.data) for _ in range(_CLIENTS)]
        cases = [_case(0, list(range(8, 18)), [16])]

        def post(client: Client) -> None:
            with closing(client):
                for _ in range(_RUNS_EACH):
                    client.submit({"project": "speed", "cases": cases})

        server.client.submit({"project": "speed", "cases": cases})
        started = time.perf_counter()
        list(threads.map(post, clients))
        rate = _CLIENTS * _RUNS_EACH / (time.perf_counter() - started)
        yield Amount(f"runs of 10 cases accepted from {_CLIENTS} clients", rate, "a second")


def _stored_bytes(data: Path) -> int:
    """The database's pages and the blocks of the store's files. Its 256 folders are a fixed cost."""
    with closing(sqlite3.connect(data / "ulpwatch.db")) as database:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        (pages,) = database.execute(query).fetchone()
    return int(pages) + sum(512 * file.stat().st_blocks for file in data.glob("tensors/*/*"))


def _storage() -> Iterator[Row]:
    with start_server() as server:
        for side, count in ((16, 100), (512, 50)):
            for status, bug in (("passed", ""), ("failed", "out[n + 1] += 100;")):
                before = _stored_bytes(server.data)
                results = server.finished("speed", *(_case(2, [side], [side], bug) for _ in range(count)))
                assert {result["status"] for result in results} == {status}
                size = (_stored_bytes(server.data) - before) / count
                work = f"stored for a result that {status}, {side} by {side} float32"
                yield Amount(work, size, "bytes", 4000 if (status, side) == ("passed", 512) else None)


def rows() -> Iterator[Row]:
    yield from _cases()
    yield from _ingestion()
    yield from _storage()
