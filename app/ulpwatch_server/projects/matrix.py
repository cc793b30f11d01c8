"""The project page's matrix of op by dtype by device. Each cell shows the worst of its latest results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode

from ulpwatch_server.history.samples import Sample
from ulpwatch_server.runs.sweeps import usage_class, usage_figure

ROWS_PER_PAGE = 30
_MAX_COLUMNS = 14
# A pass hides no case that has yet to get its verdict.
_MILDEST_FIRST = ("unsupported", "unchecked", "passed", "cancelled", "queued", "running", "error", "failed")
_SEVERITY = {status: rank for rank, status in enumerate(_MILDEST_FIRST)}

Key = TypeVar("Key")


class Row(NamedTuple):
    label: str
    is_op: bool


@dataclass(frozen=True)
class Cell:
    row: Row
    worst: Sample
    cases: int
    failing: int

    @property
    def css_class(self) -> str:
        return usage_class(self.worst.status, self.worst.tolerance_used)

    @property
    def figure(self) -> str:
        sample = self.worst
        # A stray write fails with little of its tolerance used, and that figure would mislead.
        explains = sample.status == "passed" or (sample.tolerance_used or 0) >= 1
        return (usage_figure(sample.tolerance_used) if explains else "") or sample.status

    @property
    def url(self) -> str:
        sample = self.worst
        query = {
            "op" if self.row.is_op else "q": self.row.label,
            "dtype": self.worst.dtype,
            "device": sample.device,
        }
        return f"/runs/{sample.run_id}?{urlencode(query)}"


@dataclass(frozen=True)
class Matrix:
    # The dtypes of each device that is shown.
    columns: dict[str, list[str]]
    rows: dict[Row, dict[tuple[str, str], Cell]]
    # These two include the rows and devices that are not shown.
    row_count: int
    devices: list[str]
    first_row: int


def matrix_of(series: Sequence[Sample], device: str | None, page: int) -> Matrix:
    """If not all fit, the worst rows and devices come first. A page past the end gives the last."""
    worst_first = sorted(
        series, key=lambda x: (_SEVERITY[x.status], x.tolerance_used or 0, -x.id), reverse=True
    )
    by_device = _grouped(worst_first, attrgetter("device"))
    columns = _columns({device: by_device[device]} if device in by_device and device else by_device)
    by_row = _grouped((x for x in worst_first if x.device in columns), lambda x: _row(x.op, x.base_name))
    first = min(page - 1, max(len(by_row) - 1, 0) // ROWS_PER_PAGE) * ROWS_PER_PAGE
    rows = {row: _cells(row, by_row[row]) for row in [*by_row][first : first + ROWS_PER_PAGE]}
    return Matrix(columns, rows, len(by_row), sorted(by_device), first)


@lru_cache(maxsize=1024)
def _row(op: str | None, base_name: str) -> Row:
    """A parametrised test is one row, as a sweep is."""
    return Row(op, True) if op else Row(base_name.partition("[")[0] or base_name, False)


def _grouped(series: Iterable[Sample], key: Callable[[Sample], Key]) -> dict[Key, list[Sample]]:
    groups = defaultdict(list)
    for each in series:
        groups[key(each)].append(each)
    return dict(groups)


def _columns(by_device: dict[str, list[Sample]]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for device, series in by_device.items():
        dtypes = sorted({each.dtype for each in series})
        if columns and sum(map(len, columns.values())) + len(dtypes) > _MAX_COLUMNS:
            break
        columns[device] = dtypes
    return dict(sorted(columns.items()))


def _cells(row: Row, worst_first: Sequence[Sample]) -> dict[tuple[str, str], Cell]:
    groups = _grouped(worst_first, attrgetter("device", "dtype"))
    return {
        key: Cell(row, cases[0], len(cases), sum(each.broken for each in cases))
        for key, cases in groups.items()
    }
