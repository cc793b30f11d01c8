"""A whole run set against its baseline. A large one is kept, so that filtering and paging are quick."""

import threading
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sqlalchemy import and_, func, select
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.database import among
from ulpwatch_server.history.changes import Changes, changes_of
from ulpwatch_server.history.models import Acknowledgement
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.entries import Entry, mark_changes, read_entries, sorted_changes
from ulpwatch_server.runs.grouping import mark_problems
from ulpwatch_server.runs.models import Run
from ulpwatch_server.runs.queries import Tally, get_run
from ulpwatch_server.runs.sweeps import Sweep, sweeps_of

KEPT_FROM_RESULTS = 2000
_RUNS_KEPT = 4


@dataclass(frozen=True)
class Snapshot:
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
        lists = sorted_changes(changes)
        mark_changes(entries, lists)
        mark_problems(entries)
        ids = [change.before.id for change in lists["missing"] if change.before and not change.after]
        gone = read_entries(session, among(Result.id, ids)) if ids else []
        for entry in gone:
            entry.changes = ("missing",)
        return cls(changes, lists, entries, gone, _not_repeated(session, run))

    @cached_property
    def sweeps(self) -> dict[str, Sweep]:
        return sweeps_of(self.entries + self.not_repeated)

    @cached_property
    def repeatable(self) -> Counter[str]:
        """The statuses of the results that workers judge."""
        return Counter(entry.status for entry in self.entries if entry.judged_by == "worker")


def _not_repeated(session: Session, run: Run) -> list[Entry]:
    """A rerun may itself be rerun, and each has some of the points of the one before."""
    own, found = aliased(Result), []
    cases = select(own.base_name).where(own.run_id == run.id)
    while run.rerun_of:
        repeated = select(own.series_id).where(own.run_id == run.id)
        left_out = and_(Result.run_id == run.rerun_of, Result.series_id.not_in(repeated))
        found += read_entries(session, and_(left_out, Result.base_name.in_(cases), Result.status == "passed"))
        run = get_run(session, run.rerun_of)
    return found


# The least recently used comes first.
_kept: dict[tuple[object, int], tuple[object, Snapshot]] = {}
_lock = threading.Lock()


def snapshot_of(session: Session, run: Run, tally: Tally) -> Snapshot:
    if tally.total < KEPT_FROM_RESULTS:
        return Snapshot.read(session, run)
    key, state = (session.get_bind(), run.id), (tally, _project_state(session, run))
    with _lock:
        kept = _kept.get(key)
    if kept is None or kept[0] != state:
        kept = state, Snapshot.read(session, run)
    with _lock:
        _kept.pop(key, None)
        _kept[key] = kept
        if len(_kept) > _RUNS_KEPT:
            del _kept[next(iter(_kept))]
    return kept[1]


def _project_state(session: Session, run: Run) -> object:
    """Changes with all that can change a verdict on the run. A finished result never changes."""
    in_project, marks = Run.project_id == run.project_id, Acknowledgement.project_id == run.project_id
    counts = (
        select(func.count(), func.max(Run.id)).where(in_project),
        select(func.count()).where(Result.due_at.is_not(None), Result.run.has(in_project)),
        select(func.count(), func.count(Acknowledgement.withdrawn_at)).where(marks),
    )
    return run.project.trunk, [tuple(session.execute(query).one()) for query in counts]
