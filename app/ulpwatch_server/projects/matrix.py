"""The project page's matrix of op by dtype by device. Each cell shows the worst of its latest results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode

from ulpwatch_server.history.samples import Sample
from ulpwatch_server.runs.sweeps import usage_class, usage_figure

ROWS_PER_PAGE = 30
_MAX_COLUMNS = 14
# A pass hides no case that has yet to get its verdict.
_MILDEST_FIRST = ("unsupported", "unchecked", "passed", "cancelled", "queued", "running", "error", "failed")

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
    by_device = _worst_first(series, lambda each: each.device)
    columns = _columns({device: by_device[device]} if device in by_device and device else by_device)
    by_row = _worst_first((each for name in columns for each in by_device[name]), _row)
    first = min(page - 1, max(len(by_row) - 1, 0) // ROWS_PER_PAGE) * ROWS_PER_PAGE
    rows = {row: _cells(row, by_row[row]) for row in [*by_row][first : first + ROWS_PER_PAGE]}
    return Matrix(columns, rows, len(by_row), sorted(by_device), first)


def _severity(each: Sample) -> tuple[int, float]:
    return _MILDEST_FIRST.index(each.status), each.tolerance_used or 0


def _row(each: Sample) -> Row:
    """A parametrised test is one row, as a sweep is."""
    return Row(each.op, True) if each.op else Row(each.base_name.partition("[")[0] or each.base_name, False)


def _worst_first(series: Iterable[Sample], key: Callable[[Sample], Key]) -> dict[Key, list[Sample]]:
    groups = defaultdict(list)
    for each in sorted(series, key=lambda each: (*_severity(each), -each.id), reverse=True):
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
    def column(each: Sample) -> tuple[str, str]:
        return each.device, each.dtype

    groups = {key: [*cases] for key, cases in groupby(sorted(worst_first, key=column), column)}
    return {
        key: Cell(row, cases[0], len(cases), sum(each.broken for each in cases))
        for key, cases in groups.items()
    }
