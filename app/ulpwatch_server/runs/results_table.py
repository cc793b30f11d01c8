"""The run page's table of results: its rows, and the search, filters and order that the address holds.

To add a column, add a field to `Entry` and to `_COLUMNS`, and a cell to `templates/run/results_table.html`.
To sort by it, add it to `_SORT_FIELDS` and `Selection.sort`.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, SQLColumnExpression, Text, cast, func, select
from sqlalchemy.orm import Session

from ulpwatch.cases.sweep import spelling
from ulpwatch.html.rendering import STATUS_ORDER
from ulpwatch.limits import MAX_RESULTS_PER_RUN
from ulpwatch_server.db.lookups import word_pattern
from ulpwatch_server.db.tables import Result, Status
from ulpwatch_server.history.changes import Changes
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.results.recording import UNKNOWN_CAUSE, one_line
from ulpwatch_server.storage.catalog import unless_dropped

# A compiler's first error may follow some warnings.
_MESSAGE_READ = 2000
_GIST_LENGTH = 300
_ERROR_LINE = re.compile(r"^.*(?:error|exception)\b[^:\n]{0,12}:.*", re.IGNORECASE | re.MULTILINE)
_SIZE = re.compile(r"\b\d+\b")
# The words of a test's id that choose its data and not its kernel: 17x33, M17, 1e-05, bf16, True.
_DATA_WORD = re.compile(
    r"(?!v\d)[a-z]?\d[\dxekmn]*|(b?float|b?fp?|tf|u?int|complex)\d+|e\dm\d\w*"
    r"|torch|half|float|double|true|false|none",
    re.IGNORECASE,
)
# In the order of `Entry`'s fields.
_COLUMNS: tuple[SQLColumnExpression[Any], ...] = (
    *(Result.id, Result.name, Result.base_name, Result.op, Result.dtype, Result.device, Result.status),
    *(Result.tolerance_used, Result.max_abs, Result.max_ulp, Result.element_count),
    *(Result.hard_values, Result.judged_by, Result.kernel_digest),
    # As text, since most pages parse few of them.
    *(cast(Result.dims, Text), cast(Result.params, Text)),
)
# In the order in which the page shows them.
CHANGE_LABELS = {
    "new_failures": "new failure",
    "still_failing": "still failing",
    "known": "known",
    "flaky": "flaky",
    "drifted": "drifted",
    "fixed": "fixed",
    "redefined": "redefined",
    "missing": "missing",
    "not_run": "not run",
    "added": "added",
}
_SORT_FIELDS = {"tolerance": "tolerance_used", "error": "max_abs", "ulp": "max_ulp"}
_RANKS = {status: rank for rank, status in enumerate(STATUS_ORDER)}

# A dim, or the spelling of a dtype or a param.
Value = int | float | str
Words = Annotated[str, Field(max_length=2000)]
ChangeName = Literal[
    "new_failures",
    "still_failing",
    "known",
    "flaky",
    "drifted",
    "fixed",
    "redefined",
    "missing",
    "not_run",
    "added",
]


@dataclass(eq=False)
class Entry:
    """One row. It has only a result's narrow columns, since the page reads every result of the run."""

    id: int
    name: str
    base_name: str
    op: str | None
    dtype: str
    device: str
    status: str
    tolerance_used: float | None
    max_abs: float | None
    max_ulp: float | None
    element_count: int | None
    hard_values: str | None
    judged_by: str
    kernel_digest: str | None
    dims_json: str
    params_json: str
    # A failure's cause or an error's kind, and one line that explains it.
    cause: str | None = None
    gist: str = ""
    heatmap_id: str | None = None
    # The lists of `Changes` that it is in.
    changes: tuple[str, ...] = ()
    # The key of the problem that it is part of.
    problem: str = ""

    @property
    def broken(self) -> bool:
        return self.status in ("failed", "error")

    @property
    def is_new(self) -> bool:
        return "new_failures" in self.changes

    @cached_property
    def family(self) -> str:
        """The case that it is a point of. A client's sweep shows only in its names, or in its op."""
        if self.judged_by == "worker":
            return self.base_name
        if stem := re.match(r"([^\[(]+)[\[(]", self.name):
            return stem[1]
        return self.op if self.op and self.dims_json != "{}" else self.name.partition(" #")[0]

    @cached_property
    def kernel(self) -> str:
        """Identifies the tested kernel.

        A client's digest may be of a whole library, so only its names can tell.
        """
        if self.judged_by == "worker":
            # The ggml backend has one digest for every op.
            return f"{self.kernel_digest or self.family} {self.op or self.family}"
        name = self.name.partition(" #")[0]
        if name.startswith(f"{self.family}["):
            return f"{self.family}[{self._without_data(name.removeprefix(self.family))}]"
        return self._without_data(name) if self.family == self.op and "(" not in name else self.family

    def _without_data(self, text: str) -> str:
        values = [x for x in self.point.values() if isinstance(x, str)] if self.params_json != "{}" else []
        # Without the sizes, a sweep's points share one entry of the cache.
        return _kernel_words(_SIZE.sub("", text), *values)

    @cached_property
    def point(self) -> dict[str, Value]:
        """The value of everything that a sweep can vary."""
        params = {} if self.params_json == "{}" else json.loads(self.params_json)
        return {
            **{key: each if type(each) in (int, float) else spelling(each) for key, each in params.items()},
            "dtype": self.dtype,
            "device": self.device,
            "hard_values": self.hard_values or "none",
            **_dims(self.dims_json),
        }


@lru_cache(maxsize=4096)
def _dims(text: str) -> Mapping[str, Value]:
    """Many points have the same dims, on other devices or in other dtypes."""
    return dict(json.loads(text))


@lru_cache(maxsize=4096)
def _kernel_words(text: str, *values: str) -> str:
    """Keeps the words that name a kernel.

    It drops pytest's numbering, as in shape0, but not a version, as in v2.
    """
    words = (x for x in re.findall(r"[^\W_]+", text) if x not in values and not _DATA_WORD.fullmatch(x))
    return " ".join(re.sub(r"(?<=\D\D)\d+$", "#", word) for word in words)


def read_entries(session: Session, which: ColumnElement[bool]) -> list[Entry]:
    """Returns the rows in the order of submission."""
    rows: Iterable[Sequence[Any]] = (
        session.connection().execute(select(*_COLUMNS).where(which).order_by(Result.id)).all()
    )
    entries = {row[0]: Entry(*row) for row in rows}
    message_start = func.substr(func.coalesce(Result.error_message, Result.note), 1, _MESSAGE_READ)
    heatmap = unless_dropped(Result.heatmap_id)
    reasons = select(Result.id, Result.error_kind, Result.cause, Result.headline, message_start, heatmap)
    broken = session.execute(reasons.where(which, Result.status.in_(["failed", "error"])))
    for result_id, kind, cause, headline, message, heatmap_id in broken:
        entry = entries[result_id]
        entry.cause, entry.heatmap_id = kind or cause or UNKNOWN_CAUSE, heatmap_id
        entry.gist = headline or _gist(message or "")
    return list(entries.values())


def _gist(message: str) -> str:
    """Returns the line of a compiler's log or a traceback that says what is wrong."""
    error_line = _ERROR_LINE.search(message)
    return one_line(error_line[0] if error_line else message.strip().partition("\n")[0], _GIST_LENGTH)


def split_off_known(changes: Changes) -> dict[str, list[Change]]:
    """Returns the lists of changes, with the acknowledged ones moved to a list `known`."""
    lists: dict[str, list[Change]] = {name: [] for name in (*changes.lists, "known")}
    for name, members in changes.lists.items():
        for change in members:
            excused = change.acknowledgement and name in ("new_failures", "still_failing", "drifted")
            lists["known" if excused else name].append(change)
    # Without a baseline every case would be one.
    return lists if changes.baseline else {**lists, "added": []}


def mark_changes(entries: Iterable[Entry], lists: dict[str, list[Change]]) -> None:
    by_id = {entry.id: entry for entry in entries}
    for name, members in lists.items():
        for change in members:
            if change.after and change.after.id in by_id:
                by_id[change.after.id].changes += (name,)


class Selection(BaseModel):
    """The query string of a run's page.

    A form sends its empty fields too, so the empty string means no choice.
    """

    q: Words = ""
    status: Literal["", Status] = ""
    change: Literal["", ChangeName] = ""
    cause: Words = ""
    problem: Words = ""
    case: Words = ""
    op: Words = ""
    dtype: Words = ""
    device: Words = ""
    sort: Literal["", "name", "-name", "tolerance", "-tolerance", "error", "-error", "ulp", "-ulp"] = ""
    sweep: Words = ""
    x: Words = ""
    y: Words = ""
    part: Annotated[int, Field(ge=0, le=MAX_RESULTS_PER_RUN)] = 0
    page: Annotated[int, Field(ge=1, le=MAX_RESULTS_PER_RUN)] = 1

    @property
    def has_filters(self) -> bool:
        outcomes = self.status, self.change, self.cause, self.problem
        return any((self.q, *outcomes, self.case, self.op, self.dtype, self.device))

    def fields(self, **changed: object) -> dict[str, object]:
        """Returns the query with these changes. Any change leads back to the first page."""
        given = {**self.model_dump(exclude_defaults=True, exclude={"page"}), **changed}
        return {key: value for key, value in given.items() if value}

    def link(self, **changed: object) -> str:
        return f"?{urlencode(self.fields(**changed))}"

    def scoped(self, entries: Sequence[Entry]) -> list[Entry]:
        """Filters by case, op, dtype, device and name. Passes stay, since a sweep's grid needs them."""
        found = list(entries)
        equal = {"family": self.case, "op": self.op, "dtype": self.dtype, "device": self.device}
        for name, wanted in equal.items():
            found = [entry for entry in found if getattr(entry, name) == wanted] if wanted else found
        names = "\n".join(entry.name for entry in found).casefold() if self.q else ""
        return _containing([word for word in self.q.casefold().split() if word in names], found)

    def matching(self, scoped: Sequence[Entry]) -> list[Entry]:
        """Filters further by outcome, and by the words of the diagnosis."""
        return [
            entry
            for entry in _containing(self.q.casefold().split(), scoped)
            if (not self.status or entry.status == self.status)
            and (not self.change or self.change in entry.changes)
            and (not self.cause or self.cause == entry.cause)
            and (not self.problem or self.problem == entry.problem)
        ]

    def ordered(self, entries: Sequence[Entry]) -> list[Entry]:
        """Results that lack the figure come last in either direction."""
        key, descending = self.sort.lstrip("-"), self.sort.startswith("-")
        if not key:
            return sorted(entries, key=_default_order)
        if key == "name":
            return sorted(entries, key=_natural_order, reverse=descending)
        figure = _SORT_FIELDS[key]
        having = [entry for entry in entries if getattr(entry, figure) is not None]
        lacking = [entry for entry in entries if getattr(entry, figure) is None]
        return sorted(having, key=lambda entry: getattr(entry, figure), reverse=descending) + lacking


def _containing(words: Iterable[str], entries: Sequence[Entry]) -> list[Entry]:
    found = list(entries)
    for word in set(words):
        found = [entry for entry in found if word in f"{entry.name} {entry.gist}".casefold()]
        if "=" in word:
            pattern = re.compile(word_pattern(word))
            found = [entry for entry in found if pattern.search(f"{entry.name} {entry.gist}".casefold())]
    return found


def _default_order(entry: Entry) -> tuple[bool, int, bool, bool]:
    suspect = "drifted" in entry.changes or "flaky" in entry.changes
    return not entry.is_new, _RANKS[entry.status], "known" in entry.changes, not suspect


def _natural_order(entry: Entry) -> str:
    """Sorts N=9 before N=10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name.casefold())
