"""What a run's page shows under its filters."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from ulpwatch_server.history.transitions import Change
from ulpwatch_server.runs.entries import Entry
from ulpwatch_server.runs.grids import CELLS_SHOWN, Grid, grid_of
from ulpwatch_server.runs.grouping import Problem, problems_of
from ulpwatch_server.runs.selection import CHANGE_LABELS, Selection
from ulpwatch_server.runs.snapshots import Snapshot
from ulpwatch_server.runs.sweeps import Sweep, sweeps_of

PAGE_SIZE = 100
_GRIDS_SHOWN = 6
_OPTIONS_SHOWN = 200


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
        return max(1, -(-len(self.listed) // PAGE_SIZE))

    @property
    def page(self) -> int:
        """A filtered list can shrink while its last page is open."""
        return min(self.selection.page, self.pages)

    @cached_property
    def rows(self) -> list[Entry]:
        return self.listed[(self.page - 1) * PAGE_SIZE : self.page * PAGE_SIZE]

    @cached_property
    def _sweeps(self) -> dict[str, Sweep]:
        """What the grids draw."""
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
            name: [each for each in self.snapshot.lists[name] if _id(each) in ids] for name in CHANGE_LABELS
        }
        return {name: members for name, members in lists.items() if members}

    @cached_property
    def sweep_names(self) -> list[str]:
        """The chosen one, and then those that fail most."""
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
        """The commonest values, and the chosen one whatever it is."""
        counts = Counter(map(attrgetter(field), self.snapshot.entries))
        values = {getattr(self.selection, field), *dict(counts.most_common(_OPTIONS_SHOWN))}
        return [Option(value, value, counts[value]) for value in sorted(filter(None, values))]


def _id(change: Change) -> int | None:
    sample = change.after or change.before
    return sample.id if sample else None
