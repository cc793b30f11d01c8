"""A case's state at a commit. The gate, a branch's health, the badge and the lists of cases all read it here.

The state is the worst result at the nearest commit where the case ran to its end. A queued or cancelled
result, or an infrastructure error, changes nothing. A case that has left its suite has no state.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

from sqlalchemy import ColumnElement, Text, case, cast, func, select
from sqlalchemy.orm import Session

from ulpwatch_server.database import among
from ulpwatch_server.history.drift import WINDOW
from ulpwatch_server.history.lines import Line, ran_in
from ulpwatch_server.history.revisions import Recent
from ulpwatch_server.history.samples import (
    JUDGED,
    SETTLED,
    Sample,
    grouped,
    last_pass,
    read_samples,
    spokesman,
)
from ulpwatch_server.projects.models import Commit, Series
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run


class State(NamedTuple):
    # The result that gives the state, and all those of its commit. None if the case has yet to finish.
    sample: Sample | None
    reruns: list[Sample]
    # The results at the newest commit that has any, finished or not.
    latest: list[Sample]
    # It had a verdict, and is now unsupported or unchecked.
    lapsed: bool = False

    @classmethod
    def of(cls, reruns: list[Sample], latest: list[Sample]) -> "State":
        worst = spokesman(reruns)
        return cls(worst, reruns, latest) if worst.settled else cls(None, [], latest)

    @property
    def broken(self) -> bool:
        return self.sample is not None and self.sample.broken

    @property
    def shown(self) -> Sample:
        """A failure stays in view, while a pass gives way to a newer result that has not finished."""
        return self.sample if self.sample and self.sample.broken else spokesman(self.latest)


def states_of(session: Session, recent: Recent, series: Collection[int] | None = None) -> dict[int, State]:
    """By series, at the end of the line. Without `series`, those of all."""
    if not recent.revisions:
        return {}
    only = [] if series is None else [among(Result.series_id + 0, series)]
    latest = grouped(read_samples(session, recent.runs_between(0, 0), *only), "series_id")
    latest |= _awaited(session, recent, None if series is None else set(series) - latest.keys())
    unfinished = [key for key, samples in latest.items() if not spokesman(samples).settled]
    earlier = _samples_beside(session, recent, last_runs_before(session, recent, 0, unfinished, SETTLED))
    states = {key: State.of(earlier.get(key, samples), samples) for key, samples in latest.items()}
    unjudged = [key for key, state in states.items() if state.sample and not state.sample.judged]
    judged_before = last_runs_before(session, recent, 0, unjudged, JUDGED)
    lapsed = (key for key in unjudged if key in judged_before or any(x.judged for x in states[key].reruns))
    return states | {key: states[key]._replace(lapsed=True) for key in lapsed}


def last_runs_before(
    session: Session,
    recent: Recent,
    age: int,
    series: Collection[int] | None,
    *of_result: ColumnElement[bool],
) -> dict[int, int]:
    """For each series that has no such result at a revision, a run of the nearest older one that has."""
    older = [run_id for run_id, own_age in recent.age_of_run.items() if own_age > age]
    if not older or not (series is None or series):
        return {}
    present = select(Result.series_id).where(recent.runs_between(age, age), *of_result).correlate(None)
    rank = case({run_id: number for number, run_id in enumerate(older)}, value=Result.run_id)
    nearest = select(func.min(rank)).where(ran_in(older), *of_result).scalar_subquery()
    wanted = Series.project_id == recent.line.project_id if series is None else among(Series.id, series)
    rows = session.execute(select(Series.id, nearest).where(wanted, Series.id.not_in(present)))
    return {series_id: older[number] for series_id, number in rows if number is not None}


def _samples_beside(session: Session, recent: Recent, runs: Mapping[int, int]) -> dict[int, list[Sample]]:
    """Each series' results at the revision of the run that it is mapped to."""
    return grouped(read_samples(session, recent.results_of(recent.by_age(runs))), "series_id") if runs else {}


def _awaited(session: Session, recent: Recent, series: Collection[int] | None) -> dict[int, list[Sample]]:
    """The last results of the series that the newest revision lacks, unless they have left their suites."""
    if not (last_runs := last_runs_before(session, recent, 0, series)):
        return {}
    absent = _samples_beside(session, recent, last_runs)
    # A run that took another's place is still the last run of some case.
    later = last_runs if series is None else last_runs_before(session, recent, 0, None)
    old = {sample.run_id for samples in absent.values() for sample in samples}
    repeated, replaced = _superseded(session, recent, old, {*recent.revisions[0].run_ids, *later.values()})
    awaited = {}
    for key, samples in absent.items():
        # An unfinished result may stand before an earlier failure.
        may_fail = any(each.broken or not each.settled for each in samples)
        if not all(each.run_id in (replaced if may_fail else repeated) for each in samples):
            awaited[key] = samples
    return awaited


def _superseded(
    session: Session, recent: Recent, old: Collection[int], candidates: Collection[int]
) -> tuple[set[int], set[int]]:
    """Those of the `old` runs whose suite has run again since, and those whose suite has surely run whole.

    Where runs name no suite, that is told from their cases. A smaller run may be only a selection.
    """
    ages, runs = recent.age_of_run, recent.runs
    newest = {(run.suite, run.device): ages[run.id] for run in reversed(runs.values()) if run.suite}
    # A rerun has only cases of the run that it repeats, which decides for both.
    replaced = {
        run.id
        for run in map(runs.__getitem__, old)
        if run.rerun_of in runs or (run.suite and newest[run.suite, run.device] < ages[run.id])
    }
    pairs = [
        (earlier, later)
        for earlier, later in product(set(old) - replaced, candidates)
        if ages[later] < ages[earlier] and runs[later].rerun_of is None
        if not (runs[earlier].suite and runs[later].suite)
    ]
    beside = {earlier: recent.revision_of(earlier).run_ids for earlier, _ in pairs}
    cases = _series_by_run(session, {x for earlier, later in pairs for x in (later, *beside[earlier])})
    repeated = set(replaced)
    for earlier, later in pairs:
        if earlier in replaced:
            continue
        shared = len(cases[earlier] & cases[later])
        # It repeats another job of that revision.
        if any(len(cases[other] & cases[later]) > shared for other in beside[earlier]):
            continue
        has_half, is_as_large = 2 * shared >= len(cases[earlier]), len(cases[later]) >= len(cases[earlier])
        if has_half or (shared and is_as_large):
            repeated.add(earlier)
        if has_half and is_as_large:
            replaced.add(earlier)
    return repeated, replaced


def _series_by_run(session: Session, run_ids: Collection[int]) -> dict[int, set[str]]:
    """Their ids come as one text for each run, which is several times quicker than a row for each."""
    ids = func.aggregate_strings(cast(Result.series_id, Text), ",")
    query = select(Result.run_id, ids).where(among(Result.run_id, run_ids)).group_by(Result.run_id)
    rows = session.execute(query).all() if run_ids else ()
    return defaultdict(set, {run_id: set(listed.split(",")) for run_id, listed in rows})


def earlier_states(
    session: Session, line: Line, tested: ColumnElement[bool], series: Collection[int]
) -> dict[int, list[Sample]]:
    """Each series' state at the line's last commits that are `tested`, oldest first.

    One that passed at none of these starts with its last pass, since a drift can span a long break.
    """
    if not series:
        return {}
    newest = line.commits(tested).with_only_columns(Commit.id, Commit.position).limit(WINDOW)
    positions = dict(session.execute(newest).all())
    runs = select(Run.id).join(Run.commit).where(among(Run.commit_id, positions), line.runs).correlate(None)
    samples = read_samples(session, Result.run_id.in_(runs), among(Result.series_id, series), SETTLED)
    samples.sort(key=lambda sample: positions[sample.commit_id or 0])
    states = {
        key: [spokesman(reruns) for reruns in grouped(own, "commit_id").values()]
        for key, own in grouped(samples, "series_id").items()
    }
    unpassed = [key for key in series if not last_pass(states.get(key, ()))]
    for sample in _last_passes(session, line.before(min(positions.values(), default=0)), unpassed):
        states[sample.series_id] = [sample, *states.get(sample.series_id, ())]
    return states


def _last_passes(session: Session, line: Line, series: Collection[int]) -> list[Sample]:
    if not series:
        return []
    newest = line.results(Result.series_id == Series.id, Result.status == "passed").correlate(Series)
    ids = select(newest.with_only_columns(Result.id).limit(1).scalar_subquery()).where(
        among(Series.id, series)
    )
    return read_samples(session, among(Result.id, filter(None, session.scalars(ids))))
