"""Storage and times on PostgreSQL at one and ten million results, carried on in a line to 100 million.

Ten million take about 20 GB of the temporary folder, so `python -m benchmarks.speed` leaves this out.
"""

import argparse
from collections.abc import Iterator

import sqlalchemy as sa

from benchmarks.markdown import table
from benchmarks.speed.queries import MANY_RUNS, UNLOGGED_FILLING, side_by_side, times
from benchmarks.speed.timing import duration
from benchmarks.speed.workload import Workload
from tests.services import Postgres

_WIDTH, _GOAL = 1000, 100_000_000
_SIZES = {
    "the table of results": "pg_table_size('results')",
    "its indexes": "pg_indexes_size('results')",
    "the whole database": "pg_database_size(current_database())",
}


def _bytes(workload: Workload, size: str) -> int:
    with workload.service.database.reading() as session:
        return int(session.scalar(sa.text(f"SELECT {size}")))


def _rows(few_runs: int, many_runs: int) -> Iterator[tuple[str, ...]]:
    def carried_on(small: float, large: float) -> tuple[float, float, float]:
        """A fall is taken for noise."""
        return (
            small,
            large,
            large + max(large - small, 0) * (_GOAL / _WIDTH - many_runs) / (many_runs - few_runs),
        )

    with Postgres(**UNLOGGED_FILLING) as postgres:
        urls = postgres.create_database("small"), postgres.create_database("large")
        with side_by_side(urls, (few_runs, many_runs)) as (few, many):
            for name, size in _SIZES.items():
                small, large = _bytes(few, size), _bytes(many, size)
                yield name, *(f"{x / 1e9:,.2f} GB" for x in carried_on(small, large)), f"{large / small:.3g}"
            for name, slow, quick in times(few, many):
                yield name, *map(duration, carried_on(quick, slow)), f"{slow / quick:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.scale", description=__doc__)
    default = MANY_RUNS, 10 * MANY_RUNS
    parser.add_argument(
        "--runs", nargs=2, type=int, default=default, help="two numbers of runs of 1,000 results"
    )
    few, many = parser.parse_args().runs
    if not 10 <= few < many:
        parser.error("--runs needs at least 10, and then a larger number")
    sizes = f"{few * _WIDTH:,}", f"{many * _WIDTH:,}", f"{_GOAL:,}, in a line"
    print(table(["results", *sizes, "ratio"], _rows(few, many)))


if __name__ == "__main__":
    main()
