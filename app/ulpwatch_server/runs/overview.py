"""What a run's page shows: a snapshot of the whole run, and an overview of it under the page's filters."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, Self

from sqlalchemy import and_, select
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.lookups import get_run
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.history.cache import cached
from ulpwatch_server.history.changes import Changes, changes_of
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.runs.problems import Problem, mark_problems, problems_of
from ulpwatch_server.runs.results_table import (
    CHANGE_LABELS,
    Entry,
    Selection,
    mark_changes,
    read_entries,
    split_off_known,
)
from ulpwatch_server.runs.sweeps import CELLS_SHOWN, Grid, Sweep, grid_of, sweeps_of

_PAGE_SIZE = 100
_GRIDS_SHOWN = 6
_OPTIONS_SHOWN = 200


@dataclass(frozen=True)
class Snapshot:
    """A whole run, compared with its baseline."""

    changes: Changes
    lists: dict[str, list[Change]]
    entries: list[Entry]
    # The baseline's results for the cases that this run lacks.
    gone: list[Entry]
    # The points of its sweeps that a rerun left out, since they had passed.
    not_repeated: list[Entry]

    @classmethod
    def read(cls, session: Session, run: Run) -> Self:
        entries, changes = read_entries(session, Result.run_id == run.id), changes_of(session, run)
        lists = split_off_known(changes)
        mark_changes(entries, lists)
        mark_problems(entries)
        ids = [change.before.id for change in lists["missing"] if change.before and not change.after]
        gone = read_entries(session, in_ids(Result.id, ids)) if ids else []
        for entry in gone:
            entry.changes = ("missing",)
        return cls(changes, lists, entries, gone, _not_repeated(session, run))

    @cached_property
    def sweeps(self) -> dict[str, Sweep]:
        return sweeps_of(self.entries + self.not_repeated)

    @cached_property
    def repeatable(self) -> Counter[str]:
        """Counts by status the results that workers judge, and so can rerun."""
        return Counter(entry.status for entry in self.entries if entry.judged_by == "worker")


def _not_repeated(session: Session, run: Run) -> list[Entry]:
    """A rerun may itself be rerun, and each has some of the points of the one before."""
    if not run.rerun_of:
        return []
    own, found = aliased(Result), []
    cases = select(own.base_name).where(own.run_id == run.id)
    while run.rerun_of:
        repeated = select(own.series_id).where(own.run_id == run.id)
        left_out = and_(Result.run_id == run.rerun_of, Result.series_id.not_in(repeated))
        found += read_entries(session, and_(left_out, Result.base_name.in_(cases), Result.status == "passed"))
        run = get_run(session, run.rerun_of)
    return found


def snapshot_of(session: Session, run: Run) -> Snapshot:
    read = partial(Snapshot.read, session, run)
    return cached(session, run.project, ("run", run.id), read, lambda snapshot: len(snapshot.entries))


class Option(NamedTuple):
    value: str
    text: str
    results: int


@dataclass(frozen=True)
class Overview:
    selection: Selection
    snapshot: Snapshot

    @cached_property
    def _scoped(self) -> list[Entry]:
        return self.selection.scoped(self.snapshot.entries)

    @cached_property
    def matching(self) -> list[Entry]:
        return self.selection.matching(self._scoped)

    @cached_property
    def _gone_matching(self) -> list[Entry]:
        return self.selection.matching(self.selection.scoped(self.snapshot.gone))

    @cached_property
    def listed(self) -> list[Entry]:
        gone = self._gone_matching if self.selection.change == "missing" else []
        return self.selection.ordered(self.matching + gone)

    def is_gone(self, entry: Entry) -> bool:
        return self.selection.change == "missing" and entry in self.snapshot.gone

    @property
    def pages(self) -> int:
        return max(1, -(-len(self.listed) // _PAGE_SIZE))

    @property
    def page(self) -> int:
        """A filtered list can shrink while its last page is open."""
        return min(self.selection.page, self.pages)

    @cached_property
    def rows(self) -> list[Entry]:
        return self.listed[(self.page - 1) * _PAGE_SIZE : self.page * _PAGE_SIZE]

    @cached_property
    def _sweeps(self) -> dict[str, Sweep]:
        """The sweeps that the grids draw."""
        everything = self.snapshot.entries + self.snapshot.not_repeated
        kept = self.selection.scoped(everything) if self.snapshot.not_repeated else self._scoped
        return self.snapshot.sweeps if len(kept) == len(everything) else sweeps_of(kept)

    @cached_property
    def problems(self) -> list[Problem]:
        return problems_of(self.matching, self.snapshot.sweeps)

    @cached_property
    def shown_changes(self) -> dict[str, list[Change]]:
        ids = {entry.id for entry in self.matching + self._gone_matching}
        lists = {
            name: [each for each in self.snapshot.lists[name] if _result_id(each) in ids]
            for name in CHANGE_LABELS
        }
        return {name: members for name, members in lists.items() if members}

    @cached_property
    def sweep_names(self) -> list[str]:
        """The chosen sweep, and then those that fail most."""
        broken = Counter(entry.family for entry in self.matching if entry.broken)
        names = dict.fromkeys(entry.family for entry in self.matching)
        swept = [name for name in names if name in self._sweeps and len(self._sweeps[name].entries) > 1]
        ranked = sorted(swept, key=lambda name: (name != self.selection.sweep, -broken[name]))
        return list(islice((name for name in ranked if self._sweeps[name].keys), _OPTIONS_SHOWN))

    @cached_property
    def grids(self) -> list[Grid]:
        grids: list[Grid] = []
        for name in self.sweep_names[:_GRIDS_SHOWN]:
            asked = self.selection if name == self.selection.sweep else Selection()
            grid = grid_of(self._sweeps[name], asked.x, asked.y, asked.part)
            if sum(block.size for each in (*grids, grid) for block in each.shown) > CELLS_SHOWN:
                break
            grids.append(grid)
        return grids

    def not_repeated_in(self, grid: Grid) -> int:
        return len(set(self.snapshot.not_repeated).intersection(grid.sweep.entries))

    @property
    def filters(self) -> dict[str, list[Option]]:
        """Counted over the whole run, so that a choice never hides the others."""
        changes = [
            Option(name, label, len(self.snapshot.lists[name]))
            for name, label in CHANGE_LABELS.items()
            if self.snapshot.lists[name] or name == self.selection.change
        ]
        others = {field: self._options(field) for field in ("cause", "op", "dtype", "device")}
        return {"status": self._options("status"), "change": changes, **others}

    def _options(self, field: str) -> list[Option]:
        """Returns the commonest values, and the chosen one whatever it is."""
        counts = Counter(map(attrgetter(field), self.snapshot.entries))
        values = {getattr(self.selection, field), *dict(counts.most_common(_OPTIONS_SHOWN))}
        return [Option(value, value, counts[value]) for value in sorted(filter(None, values))]


def _result_id(change: Change) -> int | None:
    sample = change.after or change.before
    return sample.id if sample else None
