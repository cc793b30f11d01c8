"""Every page and query at a million results, beside its own time at ten thousand, on both databases."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.large_project import fill
from benchmarks.speed.timing import Ratio, Row, median_times
from benchmarks.speed.workload import Workload, open_workload
from tests.services import Postgres
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

FEW_RUNS, MANY_RUNS = 10, 1000
# These only shorten the filling. Memory and the planner are as PostgreSQL ships them.
_UNLOGGED_FILLING = {"wal_level": "minimal", "max_wal_senders": 0, "max_wal_size": "8GB"}


def rows() -> Iterator[Row]:
    yield from _on("SQLite", None, None)
    with Postgres(**_UNLOGGED_FILLING) as postgres:
        yield from _on("PostgreSQL", postgres.create_database("small"), postgres.create_database("large"))


def _on(database: str, small_url: str | None, large_url: str | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        small = Service(Settings(data=Path(folder, "small"), database_url=small_url))
        large = Service(Settings(data=Path(folder, "large"), database_url=large_url))
        fill(small, FEW_RUNS)
        fill(large, MANY_RUNS)
        with open_workload(small) as few, open_workload(large) as many:
            for works in (Workload.reads, Workload.writes):
                for (name, work), peer in zip(works(many).items(), works(few).values(), strict=True):
                    seconds, peer_seconds = median_times(work, peer)
                    yield Ratio(f"{database}: {name}", seconds, "10,000", peer_seconds, 2)
