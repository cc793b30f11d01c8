"""What broke, drifted or was fixed at each of a branch's newest revisions.

SQL first picks out the few series whose status or error changed, so that only their results are read.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, and_, case, cast, func, or_, select
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.db.tables import Commit, Part, Result
from ulpwatch_server.history.acknowledgements import acknowledgements_for
from ulpwatch_server.history.drift import WINDOW
from ulpwatch_server.history.parts import model_drifts
from ulpwatch_server.history.samples import (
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
    # These four are sets of ages, as bit masks.
    failed: int | None
    erred: int | None
    passed: int | None
    settled: int
    least_rmse: float | None
    most_rmse: float | None
    error_changed: bool | None
    failure_changed: bool | None
    # A layer may drift while the model's own figures stay as they were.
    is_model: bool

    @property
    def rise(self) -> float:
        return (self.most_rmse or 0) / self.least_rmse if self.least_rmse else float("inf")

    def ages_around_changes(self) -> Iterator[int]:
        masks = self.failed or 0, self.erred or 0, self.passed or 0
        ages = [age for age in range(self.settled.bit_length()) if self.settled >> age & 1]
        for newer, older in pairwise(ages):
            if self.failure_changed or any((mask >> newer ^ mask >> older) & 1 for mask in masks):
                yield from (newer, older)
        if ages[-1] < RECENT_REVISIONS:
            yield ages[-1]


def recent_changes_of(session: Session, recent: RecentRevisions) -> RecentChanges:
    if recent.lineage.merged:
        # Each commit is set against its own first parent, and not against what a later one merged.
        recent = recent_on(session, replace(recent.lineage, merged=None))
    if not recent.revisions:
        return RecentChanges([], False)
    samples, suspects, more_may_drift = _samples_of_changed_series(session, recent)
    found = [
        each
        for series_id, results in grouped(samples, "series_id").items()
        for each in _changes(session, recent, results, series_id in suspects)
    ]
    records = acknowledgements_for(
        session, [sample for _, sample, change in found if sample.broken or change.drift]
    )
    groups = defaultdict(list)
    for kind, sample, change in found:
        before = recent.age_of_run[change.before.run_id] if change.before else -1
        change = replace(change, acknowledgement=records.get(sample.id))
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


def _changes(
    session: Session, recent: RecentRevisions, results: Sequence[Sample], may_drift: bool
) -> Iterator[tuple[str, Sample, Change]]:
    """Yields one series' changes, by the same rules as a run's."""
    by_age = defaultdict(list)
    for result in results:
        by_age[recent.age_of_run[result.run_id]].append(result)
    ages = sorted(by_age, reverse=True)
    samples = [representative(by_age[age]) for age in ages]
    reported = [number for number, age in enumerate(ages) if age < RECENT_REVISIONS]
    pairs = ((last_pass(samples[:number]), samples[number]) for number in reported)
    of_layers = model_drifts(session, pairs) if may_drift else {}
    for number in reported:
        past, sample, reruns = samples[:number], samples[number], by_age[ages[number]]
        before, earlier_reruns = (past[-1], by_age[ages[number - 1]]) if past else (None, [])
        drift = of_layers.get(sample.id) or drift_of(past, sample) if may_drift else None
        change = Change(sample.name, sample.device, sample, before, what_changed(before, sample), None)
        for kind in lists_of(past, sample, drift):
            if kind == "drifted":
                yield kind, sample, replace(change, drift=drift)
            elif kind in _KINDS and not (
                kind == "fixed" and passed_by_chance(change, reruns, earlier_reruns)
            ):
                yield kind, sample, change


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
    for wanted_there in (SETTLED, Result.status == "passed"):
        for age, series in recent.by_age(
            last_runs_before(session, recent, RECENT_REVISIONS, None, wanted_there)
        ).items():
            older[age].update(series)
    window = recent.index_entries_of(older, all_to=RECENT_REVISIONS)
    changed_series = [_ChangedSeries(*row) for row in session.execute(_changed_series_query(recent, window))]
    risen = sorted(
        (each for each in changed_series if each.error_changed or each.is_model), key=lambda each: -each.rise
    )
    suspects = {each.series_id for each in risen[:MAX_DRIFT_SUSPECTS]}
    wanted = defaultdict(set)
    for each in changed_series:
        for age in range(len(recent.revisions)) if each.series_id in suspects else each.ages_around_changes():
            if age < RECENT_REVISIONS + WINDOW or each.settled >> age & 1:
                wanted[age].add(each.series_id)
    return read_samples(session, recent.results_of(wanted), SETTLED), suspects, len(risen) > len(suspects)


def _changed_series_query(recent: RecentRevisions, window: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    bit = case({run_id: 1 << age for run_id, age in recent.age_of_run.items()}, value=Result.run_id)
    masks = [
        _age_mask(case((Result.status == status, bit))).label(status)
        for status in ("failed", "error", "passed")
    ]
    rmse = _passing(Result.rmse)
    errors = (
        func.min(rmse).label("least"),
        func.max(rmse).label("most"),
        _error_changed().label("error_changed"),
    )
    query = select(
        SERIES, *masks, _age_mask(bit).label("settled"), *errors, _failure_changed().label("failure_changed")
    )
    each = query.where(window, SETTLED).group_by("series").subquery().c
    states = each.failed, each.error, each.passed
    mixed = or_(*(mask != each.settled for mask in states))
    new_and_broken = and_(
        func.coalesce(each.failed, each.error).is_not(None), each.settled < 1 << RECENT_REVISIONS
    )
    is_model = _is_model(each.series)
    changed = or_(mixed, new_and_broken, each.error_changed, each.failure_changed, is_model)
    return select(*each, is_model).where(changed)


def _is_model(series_id: ColumnElement[int]) -> ColumnElement[bool]:
    """Whether the series' latest pass has layers."""
    result = aliased(Result)
    passes = select(result.id).where(result.series_id == series_id, result.status == "passed")
    latest = passes.order_by(result.run_id.desc()).limit(1).correlate_except(result).scalar_subquery()
    return select(Part.name).where(Part.result_id == latest, Part.own_error.is_not(None)).exists()


def _age_mask(bit: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.sum(bit.distinct()), BigInteger)


def _passing(figure: Any) -> ColumnElement[Any]:
    return case((Result.status == "passed", figure))


def _failure_changed() -> ColumnElement[bool]:
    """A condition on a series: its failures differ, so one may be of a new kind or far worse."""
    kind, rmse = Result.error_kind, case((Result.status == "failed", func.coalesce(Result.rmse, -1)))
    return or_(func.min(kind) != func.max(kind), func.min(rmse) != func.max(rmse))


def _error_changed() -> ColumnElement[bool]:
    """A condition on a series: its error changed. With the same inputs any step counts: they add up."""
    same_inputs = func.min(Result.inputs_digest) == func.max(Result.inputs_digest)
    rises = []
    for figure, factor in ((Result.rmse, _RMSE_RISE), (Result.max_abs, _MAX_ABS_RISE)):
        least, most = func.min(_passing(figure)), func.max(_passing(figure))
        rises.append(and_(most > least, or_(same_inputs, most / factor >= least)))
    return or_(*rises)
