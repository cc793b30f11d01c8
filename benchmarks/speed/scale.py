"""Storage and times on PostgreSQL at one and ten million results, carried on in a line to 100 million.

Ten million take about 20 GB of disk, so `python -m benchmarks.speed` leaves this out.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import sleep

import psutil
import sqlalchemy as sa

from benchmarks.markdown import table
from benchmarks.speed.large_project import CASE, PROJECT, add_files, fill, trim
from benchmarks.speed.queries import MANY_RUNS, UNLOGGED_FILLING, side_by_side, times
from benchmarks.speed.timing import Work, duration, median_times
from tests.server import Server
from tests.services import Postgres
from ulpwatch_server.commits.commit_index import reindex_commits
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.lookups import get_project
from ulpwatch_server.retention.eviction_priority import choose_files
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

_WIDTH, _GOAL = 1000, 100_000_000
_FILES_PER_RUN = 10
_SIZES = {
    "the table of results": "pg_table_size('results')",
    "its indexes": "pg_indexes_size('results')",
    "the whole database": "pg_database_size(current_database())",
}


def _filled(postgres: Postgres, folder: Path, runs: int) -> Service:
    """Returns a service with so many runs, which an earlier call may have left in the folder."""
    data, name = folder / str(runs), f"runs_{runs}"
    is_new = not data.exists()
    url = postgres.create_database(name) if is_new else postgres.url(name)
    service = Service(Settings(data=data, database_url=url))
    if is_new:
        fill(service, runs)
    service.prepare()
    trim(service, runs)
    add_files(service, _FILES_PER_RUN * runs)
    return service


def _bytes(service: Service, size: str) -> int:
    with service.database.reading() as session:
        return int(session.scalar(sa.text(f"SELECT {size}")))


def _reorder(service: Service) -> None:
    with service.database.writing() as session:
        reindex_commits(session, get_project(session, PROJECT))


def _upkeep(service: Service) -> dict[str, Work]:
    """The work that is seldom done, and may take seconds."""
    stored = sum(size for _, size in service.store.listing())
    return {
        "checking for migrations, at start": service.prepare,
        "ordering all commits again, as after a force push": partial(_reorder, service),
        "listing the store, as a backup does": lambda: list(service.store.listing()),
        "retention, within its budget": partial(choose_files, service, stored, now()),
        "retention, over its budget": partial(choose_files, service, stored - 1, now()),
    }


def _cpu_seconds(*processes: psutil.Process) -> float:
    """Includes their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _cpu_per_result(service: Service, postgres: Postgres) -> dict[str, float]:
    """Takes a run of small C cases through a real server with one slot."""
    settings = service.settings
    env = {
        "ULPWATCH_DATABASE_URL": settings.database_url,
        "ULPWATCH_STORAGE_URL": str(settings.data / "tensors"),
    }
    database = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
    options = "--backend", "c", "--workers", "1"
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), *options, env=env) as server:
        serving = psutil.Process(server.process.pid)

        def cpu_after(count: int) -> dict[str, float]:
            case = CASE | {"dims": {"M": [32], "N": [*range(1, 1 + count)]}}
            run = server.api.post("/runs", json={"project": "costs", "cases": [case]}).json()
            while run["status"] in ("queued", "running"):
                sleep(0.5)
                run = server.api.get(f"/runs/{run['id']}").json()
            assert run["status"] == "passed", run
            return {
                "the worker and its kernels": _cpu_seconds(*serving.children(recursive=True)),
                "the server": sum(serving.cpu_times()[:2]),
                "PostgreSQL": _cpu_seconds(database, *database.children()),
            }

        before, after = cpu_after(10), cpu_after(_WIDTH)
    return {name: (after[name] - before[name]) / _WIDTH for name in after}


def _rows(folder: Path, few_runs: int, many_runs: int) -> Iterator[tuple[str, ...]]:
    def carried_on(small: float, large: float) -> tuple[float, float, float]:
        """A fall is taken for noise."""
        return (
            small,
            large,
            large + max(large - small, 0) * (_GOAL / _WIDTH - many_runs) / (many_runs - few_runs),
        )

    def timed(name: str, small: float, large: float) -> tuple[str, ...]:
        return name, *map(duration, carried_on(small, large)), f"{large / small:.3g}"

    (folder / "postgres").mkdir(parents=True, exist_ok=True)
    with Postgres(folder / "postgres", **UNLOGGED_FILLING) as postgres:
        few, many = services = [_filled(postgres, folder, runs) for runs in (few_runs, many_runs)]
        for name, size in _SIZES.items():
            small, large = _bytes(few, size), _bytes(many, size)
            yield name, *(f"{x / 1e9:,.2f} GB" for x in carried_on(small, large)), f"{large / small:.3g}"
        with side_by_side(services) as workloads:
            for name, slow, quick in times(*workloads):
                yield timed(name, quick, slow)
        for (name, work), peer in zip(_upkeep(few).items(), _upkeep(many).values(), strict=True):
            yield timed(name, *median_times(work, peer, rounds=1, warm=False))
        costs, large_costs = (_cpu_per_result(service, postgres) for service in services)
        for name, seconds in costs.items():
            yield timed(f"CPU for each result, in {name}", seconds, large_costs[name])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.scale", description=__doc__)
    default = MANY_RUNS, 10 * MANY_RUNS
    parser.add_argument(
        "--runs", nargs=2, type=int, default=default, help="two numbers of runs of 1,000 results"
    )
    parser.add_argument("--keep", type=Path, help="a folder to leave the databases in, or to find them in")
    arguments = parser.parse_args()
    few, many = arguments.runs
    if not 10 <= few < many:
        parser.error("--runs needs at least 10, and then a larger number")
    sizes = f"{few * _WIDTH:,}", f"{many * _WIDTH:,}", f"{_GOAL:,}, in a line"
    with tempfile.TemporaryDirectory() as scratch:
        # PostgreSQL may run as another user.
        Path(scratch).chmod(0o711)
        folder = (arguments.keep or Path(scratch)).resolve()
        print(table(["results", *sizes, "ratio"], _rows(folder, few, many)))


if __name__ == "__main__":
    main()
