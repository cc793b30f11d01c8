"""Every page and query at a million results, beside its own time at ten thousand, on both databases."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.speed.large_project import fill
from benchmarks.speed.timing import Ratio, Row, median_times
from benchmarks.speed.workload import Workload, open_workload
from tests.services import Postgres
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

FEW_RUNS, MANY_RUNS = 10, 1000
# These only shorten the filling. Memory and the planner are as PostgreSQL ships them.
UNLOGGED_FILLING = {"wal_level": "minimal", "max_wal_senders": 0, "max_wal_size": "8GB"}


def rows() -> Iterator[Row]:
    yield from _on("SQLite", None, None)
    with Postgres(**UNLOGGED_FILLING) as postgres:
        yield from _on("PostgreSQL", postgres.create_database("small"), postgres.create_database("large"))


def _on(database: str, small_url: str | None, large_url: str | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        services = []
        for url, runs in ((small_url, FEW_RUNS), (large_url, MANY_RUNS)):
            services.append(Service(Settings(data=Path(folder, str(runs)), database_url=url)))
            fill(services[-1], runs)
        with side_by_side(services) as (few, many):
            for name, seconds, peer_seconds in times(few, many):
                yield Ratio(f"{database}: {name}", seconds, "10,000", peer_seconds, 2)


@contextmanager
def side_by_side(services: Sequence[Service]) -> Iterator[list[Workload]]:
    with ExitStack() as stack:
        workloads = [stack.enter_context(open_workload(service)) for service in services]
        # As `ulpwatch serve` does. Or each full collection would search all that was imported.
        gc.freeze()
        yield workloads


def times(few: Workload, many: Workload) -> Iterator[tuple[str, float, float]]:
    """Yields each work's name, its seconds on the larger database, and those on the smaller."""
    for works in (Workload.reads, Workload.writes):
        for (name, work), peer in zip(works(many).items(), works(few).values(), strict=True):
            seconds, peer_seconds = median_times(work, peer)
            yield name, seconds, peer_seconds
