"""A run's results as its page needs them: all of them, but only their narrow columns."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, Text, cast, func, select
from sqlalchemy.orm import Session

from ulpwatch.cases.sweep import spelling
from ulpwatch_server.history.changes import Changes
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.results.causes import UNKNOWN, one_line
from ulpwatch_server.results.models import Result
from ulpwatch_server.tensors.queries import unless_dropped

# A compiler's first error may follow some warnings.
_MESSAGE_READ = 2000
_GIST_LENGTH = 300
_COMPLAINT = re.compile(r"^.*(?:error|exception)\b[^:\n]{0,12}:.*", re.IGNORECASE | re.MULTILINE)
_SIZE = re.compile(r"\b\d+\b")
# The words of a test's id that choose its data and not its kernel: 17x33, M17, 1e-05, bf16, True.
_DATA_WORD = re.compile(
    r"(?!v\d)[a-z]?\d[\dxekmn]*|(b?float|b?fp?|tf|u?int|complex)\d+|e\dm\d\w*"
    r"|torch|half|float|double|true|false|none",
    re.IGNORECASE,
)

# A dim, or the spelling of a dtype or a param.
Value = int | float | str


@dataclass(eq=False)
class Entry:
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
    # A failure's cause or an error's kind, and a sentence on it.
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
        """What was tested. A client's digest may be that of a whole library, so only its names can tell."""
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
        """Everything that a sweep can vary."""
        params = {} if self.params_json == "{}" else json.loads(self.params_json)
        return {
            **{key: each if type(each) in (int, float) else spelling(each) for key, each in params.items()},
            "dtype": self.dtype,
            "device": self.device,
            "hard_values": self.hard_values or "none",
            **json.loads(self.dims_json),
        }


@lru_cache(maxsize=4096)
def _kernel_words(text: str, *values: str) -> str:
    """pytest numbers the values that it cannot print, as in shape0. A version, as in v2, stays."""
    words = (x for x in re.findall(r"[^\W_]+", text) if x not in values and not _DATA_WORD.fullmatch(x))
    return " ".join(re.sub(r"(?<=\D\D)\d+$", "#", word) for word in words)


_COLUMNS: tuple[SQLColumnExpression[Any], ...] = (
    *(Result.id, Result.name, Result.base_name, Result.op, Result.dtype, Result.device, Result.status),
    *(Result.tolerance_used, Result.max_abs, Result.max_ulp, Result.element_count),
    *(Result.hard_values, Result.judged_by, Result.kernel_digest),
    # As text, since most pages parse few of them.
    *(cast(Result.dims, Text), cast(Result.params, Text)),
)


def read_entries(session: Session, which: ColumnElement[bool]) -> list[Entry]:
    """In the order of submission."""
    rows: Iterable[Sequence[Any]] = (
        session.connection().execute(select(*_COLUMNS).where(which).order_by(Result.id)).all()
    )
    entries = {row[0]: Entry(*row) for row in rows}
    said = func.substr(func.coalesce(Result.error_message, Result.note), 1, _MESSAGE_READ)
    heatmap = unless_dropped(Result.heatmap_id)
    reasons = select(Result.id, Result.error_kind, Result.cause, Result.headline, said, heatmap)
    broken = session.execute(reasons.where(which, Result.status.in_(["failed", "error"])))
    for result_id, kind, cause, headline, message, heatmap_id in broken:
        # On PostgreSQL, one may have ended since the first query.
        if (entry := entries[result_id]).broken:
            entry.cause, entry.heatmap_id = kind or cause or UNKNOWN, heatmap_id
            entry.gist = headline or _gist(message or "")
    return list(entries.values())


def _gist(message: str) -> str:
    """The line of a compiler's log or a traceback that says what is wrong."""
    complaint = _COMPLAINT.search(message)
    return one_line(complaint[0] if complaint else message.strip().partition("\n")[0], _GIST_LENGTH)


def sorted_changes(changes: Changes) -> dict[str, list[Change]]:
    """With what someone has acknowledged set apart from what still wants attention."""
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
