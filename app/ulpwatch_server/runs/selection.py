"""The search, filters, order and page that a run's address holds."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from ulpwatch.html.rendering import STATUS_ORDER
from ulpwatch.limits import MAX_RESULTS_PER_RUN
from ulpwatch_server.results.models import Status
from ulpwatch_server.runs.entries import Entry
from ulpwatch_server.search import word_pattern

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
_FIGURES = {"tolerance": "tolerance_used", "error": "max_abs", "ulp": "max_ulp"}
_RANKS = {status: rank for rank, status in enumerate(STATUS_ORDER)}

Words = Annotated[str, Field(max_length=2000)]
ChangeName = Literal[
    "new_failures", "still_failing", "known", "flaky", "drifted", "fixed", "redefined", "missing", "added"
]


class Selection(BaseModel):
    """A form sends its empty fields too, so the empty string stands for no choice."""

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
    def narrows(self) -> bool:
        outcomes = self.status, self.change, self.cause, self.problem
        return any((self.q, *outcomes, self.case, self.op, self.dtype, self.device))

    def fields(self, **changed: object) -> dict[str, object]:
        """Any change leads back to the first page."""
        given = {**self.model_dump(exclude_defaults=True, exclude={"page"}), **changed}
        return {key: value for key, value in given.items() if value}

    def link(self, **changed: object) -> str:
        return f"?{urlencode(self.fields(**changed))}"

    def scoped(self, entries: Sequence[Entry]) -> list[Entry]:
        """By what they are. Those that passed stay, since a failure's shapes mean little without them."""
        found = list(entries)
        equal = {"family": self.case, "op": self.op, "dtype": self.dtype, "device": self.device}
        for name, wanted in equal.items():
            found = [entry for entry in found if getattr(entry, name) == wanted] if wanted else found
        names = "\n".join(entry.name for entry in found).casefold() if self.q else ""
        return _containing([word for word in self.q.casefold().split() if word in names], found)

    def matching(self, scoped: Sequence[Entry]) -> list[Entry]:
        """By what became of them, and by the words of their diagnoses."""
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
            return sorted(entries, key=_urgency)
        if key == "name":
            return sorted(entries, key=_natural, reverse=descending)
        figure = _FIGURES[key]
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


def _urgency(entry: Entry) -> tuple[bool, int, bool, bool]:
    suspect = "drifted" in entry.changes or "flaky" in entry.changes
    return not entry.is_new, _RANKS[entry.status], "known" in entry.changes, not suspect


def _natural(entry: Entry) -> str:
    """N=9 comes before N=10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name.casefold())
