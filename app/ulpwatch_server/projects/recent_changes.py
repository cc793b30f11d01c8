"""What broke, drifted or was fixed at each of a branch's newest revisions.

SQL first picks out the few series whose status or error changed, so that only their results are read.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Self

from sqlalchemy import ColumnElement, Select, Text, and_, case, cast, func, or_, select
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.db.engine import inline
from ulpwatch_server.db.tables import Commit, Part, Result
from ulpwatch_server.history.acknowledgements import acknowledgements_for
from ulpwatch_server.history.drift import WINDOW, Drift
from ulpwatch_server.history.parts import model_drifts
from ulpwatch_server.history.samples import (
    PASSED,
    SETTLED,
    Sample,
    drift_of,
    grouped,
    last_pass,
    read_samples,
    representative,
    what_changed,
)
from ulpwatch_server.history.state import SERIES, RecentRevisions, Revision, last_runs_before, recent_on
from ulpwatch_server.history.timeline import MAX_UNTESTED
from ulpwatch_server.history.transitions import Change, lists_of, passed_by_chance

_KINDS = ("new_failures", "drifted", "missing", "redefined", "fixed")
# Changes are reported for this many of the newest revisions.
RECENT_REVISIONS = 10
# The most series to check for drift, since each needs its history read.
MAX_DRIFT_SUSPECTS = 100
# Where inputs vary, `find_drift` asks for at least this much of one statistic or the other.
_RMSE_RISE, _MAX_ABS_RISE = 1.5, 2.0
# Made once, because an alias is slow to make.
_PASS = aliased(Result)


@dataclass(frozen=True)
class Event:
    """The changes of one kind between the same two revisions."""

    kind: str
    revision: Revision
    # Where these cases last had a result. None for new ones.
    before: Revision | None
    # The commits between the two, newest first.
    untested: list[str]
    changes: list[Change]

    @property
    def was_good(self) -> bool:
        return all(change.before and change.before.status == "passed" for change in self.changes)

    @property
    def was_bad(self) -> bool:
        return all(change.before and change.before.broken for change in self.changes)


@dataclass(frozen=True)
class RecentChanges:
    # Newest first.
    events: list[Event]
    more_may_drift: bool


class _ChangedSeries(NamedTuple):
    series_id: int
    # Each settled result as "run:status", joined by commas.
    results: str
    least_rmse: float | None
    most_rmse: float | None
    error_changed: bool | None
    failure_changed: bool | None
    # A layer may drift while the model's own figures stay as they were.
    is_model: bool

    @property
    def rise(self) -> float:
        return (self.most_rmse or 0) / self.least_rmse if self.least_rmse else float("inf")

    def verdicts_by_age(self, recent: RecentRevisions) -> dict[int, set[str]]:
        """It has each age with a settled result. Of an unsupported or unchecked one it keeps no status."""
        verdicts: dict[int, set[str]] = defaultdict(set)
        for result in self.results.split(","):
            run_id, _, status = result.partition(":")
            verdicts[recent.age_of_run[int(run_id)]].add(status)
        return {age: statuses & {"passed", "failed", "error"} for age, statuses in verdicts.items()}

    def ages_to_read(self, recent: RecentRevisions, may_drift: bool) -> set[int]:
        verdicts = self.verdicts_by_age(recent)
        if may_drift:
            return {*verdicts, *range(min(len(recent.revisions), RECENT_REVISIONS + WINDOW))}
        ages = sorted(verdicts)
        wanted = {ages[-1]} if ages[-1] < RECENT_REVISIONS else set()
        for newer, older in pairwise(ages):
            if self.failure_changed or verdicts[newer] != verdicts[older]:
                wanted.update((newer, older))
        return wanted


class _History(NamedTuple):
    """One series at the revisions that were read, oldest first."""

    reruns: list[list[Sample]]
    samples: list[Sample]
    # The places of the revisions whose changes are reported.
    reported: list[int]

    @classmethod
    def of(cls, recent: RecentRevisions, results: Sequence[Sample]) -> Self:
        by_age = defaultdict(list)
        for result in results:
            by_age[recent.age_of_run[result.run_id]].append(result)
        ages = sorted(by_age, reverse=True)
        reruns = [by_age[age] for age in ages]
        reported = [number for number, age in enumerate(ages) if age < RECENT_REVISIONS]
        return cls(reruns, [*map(representative, reruns)], reported)

    def since_last_pass(self) -> Iterator[tuple[Sample | None, Sample]]:
        return ((last_pass(self.samples[:number]), self.samples[number]) for number in self.reported)

    def changes(
        self, of_layers: Mapping[int, Drift], may_drift: bool
    ) -> Iterator[tuple[str, Sample, Change]]:
        """Yields its changes, by the same rules as a run's."""
        for number in self.reported:
            past, sample = self.samples[:number], self.samples[number]
            before, earlier_reruns = (past[-1], self.reruns[number - 1]) if past else (None, [])
            drift = of_layers.get(sample.id) or drift_of(past, sample) if may_drift else None
            for kind in (name for name in lists_of(past, sample, drift) if name in _KINDS):
                changed, own_drift = what_changed(before, sample), drift if kind == "drifted" else None
                change = Change(sample.name, sample.device, sample, before, changed, None, own_drift)
                if not (kind == "fixed" and passed_by_chance(change, self.reruns[number], earlier_reruns)):
                    yield kind, sample, change


def recent_changes_of(session: Session, recent: RecentRevisions) -> RecentChanges:
    if recent.lineage.merged:
        # Each commit is set against its own first parent, and not against what a later one merged.
        recent = recent_on(session, replace(recent.lineage, merged=None))
    if not recent.revisions:
        return RecentChanges([], False)
    samples, suspects, more_may_drift = _samples_of_changed_series(session, recent)
    histories = {key: _History.of(recent, own) for key, own in grouped(samples, "series_id").items()}
    of_layers = model_drifts(session, (pair for key in suspects for pair in histories[key].since_last_pass()))
    found = [each for key, own in histories.items() for each in own.changes(of_layers, key in suspects)]
    records = acknowledgements_for(
        session, [sample for _, sample, change in found if sample.broken or change.drift]
    )
    groups = defaultdict(list)
    for kind, sample, change in found:
        before = recent.age_of_run[change.before.run_id] if change.before else -1
        change = replace(change, acknowledgement=records[sample.id]) if sample.id in records else change
        groups[recent.age_of_run[sample.run_id], _KINDS.index(kind), before].append(change)
    commits = _commits(session, recent)
    events = []
    for (age, rank, before), changes in sorted(groups.items()):
        newer, older = recent.revisions[age], recent.revisions[before] if before >= 0 else None
        events.append(
            Event(
                _KINDS[rank],
                newer,
                older,
                _between(commits, newer, older),
                sorted(changes, key=_display_order),
            )
        )
    return RecentChanges(events, more_may_drift)


def _display_order(change: Change) -> tuple[bool, float, int]:
    rise = change.drift.factor if change.drift else 0
    return change.acknowledgement is not None, -rise, change.after.id if change.after else 0


def _commits(session: Session, recent: RecentRevisions) -> dict[int, str]:
    """Returns the hashes between the oldest and the newest revision by position, tested or not."""
    newest, oldest = recent.revisions[0].commit, recent.revisions[-1].commit
    if newest is None or oldest is None:
        return {}
    query = recent.lineage.commits(Commit.position.between(oldest.position, newest.position)).limit(
        MAX_UNTESTED
    )
    return dict(session.execute(query.with_only_columns(Commit.position, Commit.sha)).all())


def _between(commits: dict[int, str], newer: Revision, older: Revision | None) -> list[str]:
    if not (older and older.commit and newer.commit):
        return []
    return [
        sha for position, sha in commits.items() if older.commit.position < position < newer.commit.position
    ]


def _samples_of_changed_series(
    session: Session, recent: RecentRevisions
) -> tuple[list[Sample], set[int], bool]:
    """Returns the samples, the series to check for drift, and whether any suspects were left out."""
    # A job that skips commits has its baseline further back, and a drift may span a break.
    older: dict[int, set[int]] = defaultdict(set)
    for wanted_there in (SETTLED, PASSED):
        for age, series in recent.by_age(
            last_runs_before(session, recent, RECENT_REVISIONS, None, wanted_there)
        ).items():
            older[age].update(series)
    window = recent.index_entries_of(older, all_to=RECENT_REVISIONS)
    changed_series = [_ChangedSeries(*row) for row in session.execute(_changed_series_query(window))]
    risen = sorted(
        (each for each in changed_series if each.error_changed or each.is_model),
        key=lambda each: (-each.rise, each.series_id),
    )
    suspects = {each.series_id for each in risen[:MAX_DRIFT_SUSPECTS]}
    wanted = defaultdict(set)
    for each in changed_series:
        for age in each.ages_to_read(recent, each.series_id in suspects):
            wanted[age].add(each.series_id)
    return read_samples(session, recent.results_of(wanted), SETTLED), suspects, len(risen) > len(suspects)


@cache
def _summaries() -> Select[*tuple[Any, ...]]:
    """Sums up each series. One that always broke is not steady, since it may be new."""
    results = func.aggregate_strings(cast(Result.run_id, Text) + inline(":") + Result.status, ",")
    rmse, status = _passing(Result.rmse), func.min(Result.status)
    columns = {
        "results": results,
        "least": func.min(rmse),
        "most": func.max(rmse),
        "error_changed": _error_changed(),
        "failure_changed": _failure_changed(),
        "not_steady": or_(status != func.max(Result.status), status.in_(["failed", "error"])),
    }
    return select(SERIES, *(x.label(name) for name, x in columns.items())).where(SETTLED).group_by("series")


def _changed_series_query(window: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    *columns, not_steady = each = _summaries().where(window).subquery().c
    is_model = _is_model(each.series)
    return select(*columns, is_model).where(
        or_(not_steady, each.error_changed, each.failure_changed, is_model)
    )


def _is_model(series_id: ColumnElement[int]) -> ColumnElement[bool]:
    """Whether the series' latest pass has layers."""
    passes = select(_PASS.id).where(_PASS.series_id == series_id, _PASS.status == "passed")
    latest = passes.order_by(_PASS.run_id.desc()).limit(1).correlate_except(_PASS).scalar_subquery()
    return select(Part.name).where(Part.result_id == latest, Part.own_error.is_not(None)).exists()


def _passing(figure: Any) -> ColumnElement[Any]:
    return case((Result.status == inline("passed"), figure))


def _failure_changed() -> ColumnElement[bool]:
    """A condition on a series: its failures differ, so one may be of a new kind or far worse."""
    kind, rmse = (
        Result.error_kind,
        case((Result.status == inline("failed"), func.coalesce(Result.rmse, inline(-1)))),
    )
    return or_(func.min(kind) != func.max(kind), func.min(rmse) != func.max(rmse))


def _error_changed() -> ColumnElement[bool]:
    """A condition on a series: its error changed. With the same inputs any step counts: they add up."""
    same_inputs = func.min(Result.inputs_digest) == func.max(Result.inputs_digest)
    rises = []
    for figure, factor in ((Result.rmse, _RMSE_RISE), (Result.max_abs, _MAX_ABS_RISE)):
        least, most = func.min(_passing(figure)), func.max(_passing(figure))
        rises.append(and_(most > least, or_(same_inputs, most / factor >= least)))
    return or_(*rises)
