"""Groups a run's failures into problems, one for each kernel.

Causes are no guide to the grouping, since one bug shows several as shapes vary.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ulpwatch.cases.labels import digest
from ulpwatch_server.results.recording import UNKNOWN_CAUSE
from ulpwatch_server.runs.results_table import Entry
from ulpwatch_server.runs.sweeps import Sweep, sweeps_of

_CASES_SHOWN = 4
_KEY_LENGTH = 12
_SOURCE_POSITION = re.compile(r":\d+:\d+:")


class Share(NamedTuple):
    """One case's part in a problem, over its whole sweep."""

    name: str
    members: int
    points: int
    unjudged: int
    phrases: list[str]
    example: Entry


@dataclass(frozen=True)
class Problem:
    key: str
    # Its results, as far as the filters keep them.
    members: list[Entry]
    # All the run's sweeps, whatever the filters or a rerun left out.
    sweeps: Mapping[str, Sweep]

    @cached_property
    def causes(self) -> Counter[str | None]:
        return Counter(entry.cause for entry in self.members)

    @cached_property
    def example(self) -> Entry:
        return self._best_example(self.members)

    @cached_property
    def change_counts(self) -> Counter[str]:
        return Counter(name for entry in self.members for name in entry.changes)

    @property
    def common_labels(self) -> list[tuple[str, str]]:
        """The labels that all its members have in common."""
        labels = {key: {getattr(entry, key) for entry in self.members} for key in ("op", "dtype", "device")}
        single = [(key, values.pop()) for key, values in labels.items() if len(values) == 1]
        return [(key, value) for key, value in single if value not in (None, "unknown")]

    @cached_property
    def cases(self) -> list[Sweep]:
        return sorted(sweeps_of(self.members).values(), key=lambda own: _problem_order(own.entries))

    @property
    def shares(self) -> list[Share]:
        return [self._share(own) for own in self.cases[:_CASES_SHOWN]]

    def _share(self, own: Sweep) -> Share:
        family = self.sweeps[own.name]
        members = [entry for entry in family.entries if entry.problem == self.key]
        # A client's family may test several kernels, and the others say nothing of this one.
        kernels, ops = {entry.kernel for entry in members}, {None, *(entry.op for entry in members)}
        points = [entry for entry in family.entries if entry.op in ops and entry.kernel in kernels]
        sweep = family if len(points) == len(family.entries) else Sweep(own.name, points)
        unjudged, example = len(points) - len(sweep.judged), self._best_example(own.entries)
        return Share(own.name, len(members), len(points), unjudged, sweep.shared_by(members), example)

    def _best_example(self, members: Iterable[Entry]) -> Entry:
        """Picks an example: a new failure, of the commonest cause, in a large tensor where a pattern shows
        best.
        """
        return max(
            members,
            key=lambda entry: (
                (entry.is_new, entry.cause != UNKNOWN_CAUSE, bool(entry.heatmap_id)),
                (self.causes[entry.cause], entry.element_count or 0),
            ),
        )


def mark_problems(entries: Iterable[Entry]) -> None:
    """Sets `problem` on each broken entry."""
    by_origin = defaultdict(list)
    for entry in entries:
        if entry.broken:
            by_origin[_origin(entry)].append(entry)
    for (kind, origin), members in by_origin.items():
        # One test may check several ops. Where it crashed, it names none.
        ops = {entry.op for entry in members}
        apart = kind == "kernel" and len(ops - {None}) > 1
        keys = {op: digest([kind, origin, op if apart else None])[:_KEY_LENGTH] for op in ops}
        for entry in members:
            entry.problem = keys[entry.op]


def _origin(entry: Entry) -> tuple[str, str]:
    """Returns what to group by.

    A service fault is no kernel's, and one source line can stop many compiling.
    """
    if entry.status == "error" and entry.cause == "infrastructure":
        return "service", re.sub(r"\d+", "", entry.gist)
    if entry.status == "error" and entry.cause == "compile" and _SOURCE_POSITION.search(entry.gist):
        return "source", entry.gist
    return "kernel", entry.kernel


def problems_of(entries: Iterable[Entry], sweeps: Mapping[str, Sweep]) -> list[Problem]:
    """Returns the problems with new failures first, and then the largest."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.problem:
            groups[entry.problem].append(entry)
    problems = [Problem(key, members, sweeps) for key, members in groups.items()]
    return sorted(problems, key=lambda problem: _problem_order(problem.members))


def _problem_order(members: Sequence[Entry]) -> tuple[int, bool, int]:
    all_known = all("known" in entry.changes for entry in members)
    return -sum(entry.is_new for entry in members), all_known, -len(members)
