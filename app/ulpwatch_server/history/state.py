"""The state of each series at a commit. The gate, a branch's health, the badge and the case list use it.

The state is the worst result at the nearest commit where the case ran to its end. A queued or cancelled
result, or an infrastructure error, changes nothing. A case that has left its suite has no state.

States are read from the newest revisions: tested commits with their runs. The newest has the age 0.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, Text, and_, cast, func, or_, select, true, union_all
from sqlalchemy.orm import Session

from ulpwatch_server.commits.lineage import Lineage, branch_lineage, has_result
from ulpwatch_server.commits.order import guess_default
from ulpwatch_server.db.engine import in_ids, int_parameter
from ulpwatch_server.db.tables import COMPARE, Commit, Project, Result, Run, Series
from ulpwatch_server.history.drift import WINDOW
from ulpwatch_server.history.samples import (
    JUDGED,
    SETTLED,
    Sample,
    grouped,
    last_pass,
    read_samples,
    representative,
)

# A case that has not run for this many tested commits is retired.
REVISIONS_READ = 50
# The `+ 0` keeps a query planner off the index by series, which would walk the results of every commit.
SERIES = (Result.series_id + 0).label("series")
_BRANCHES_OFFERED = 50
_ANY_RESULT = true()


class RunInfo(NamedTuple):
    id: int
    commit_id: int | None
    rerun_of: int | None
    suite: str | None
    device: str | None
    created_at: datetime
    builds_on_id: int | None


_RUNS = select(*(getattr(Run, name) for name in RunInfo._fields))


@dataclass(frozen=True)
class Revision:
    """A tested commit with all its runs or, on a branch without commits, one run with its reruns."""

    commit: Commit | None
    # Oldest first.
    runs: list[RunInfo]

    @property
    def run_ids(self) -> list[int]:
        return [run.id for run in self.runs]

    @property
    def tested_at(self) -> datetime:
        return self.runs[-1].created_at


@dataclass(frozen=True)
class RecentRevisions:
    """The newest revisions of a lineage."""

    lineage: Lineage
    # Newest first. A revision's index is its age.
    revisions: list[Revision]

    @cached_property
    def age_of_run(self) -> dict[int, int]:
        """By run id, with the newest revision's runs first."""
        return {run.id: age for age, revision in enumerate(self.revisions) for run in revision.runs}

    @cached_property
    def runs(self) -> dict[int, RunInfo]:
        """By run id, with the newest revision's runs first."""
        return {run.id: run for revision in self.revisions for run in revision.runs}

    def by_age(self, runs: Mapping[int, int]) -> dict[int, list[int]]:
        """Takes a run for each series, and groups the series by their run's age."""
        ages = defaultdict(list)
        for series_id, run_id in runs.items():
            ages[self.age_of_run[run_id]].append(series_id)
        return ages

    def revision_of(self, run_id: int) -> Revision:
        return self.revisions[self.age_of_run[run_id]]

    def runs_between(self, newest: int, oldest: int) -> ColumnElement[bool]:
        """A condition on results: its run's age is in this range, both ends included."""
        return in_ids(Result.run_id, (run for run, age in self.age_of_run.items() if newest <= age <= oldest))

    def results_of(self, series_by_age: Mapping[int, Collection[int]]) -> ColumnElement[bool]:
        """A condition on results: of these series at these ages. It takes one seek for each."""
        parts = [
            select(Result.id)
            .where(in_ids(Result.run_id, runs), in_ids(Result.series_id, ids))
            .correlate(None)
            for ids, runs in self._runs(series_by_age) or [((), ())]
        ]
        # A union, since SQLite may answer alternatives by reading the whole table.
        return Result.id.in_(union_all(*parts))

    def index_entries_of(
        self, series_by_age: Mapping[int, Collection[int]], all_to: int
    ) -> ColumnElement[bool]:
        """Like `results_of`, plus every result up to the age `all_to`. It needs only the index by run."""
        whole = [run for run, age in self.age_of_run.items() if age <= all_to]
        older = [run for age in series_by_age for run in self.revisions[age].run_ids]
        # The `+ 0` keeps a query planner from seeking each alternative, which takes it to the rows.
        run = Result.run_id + 0
        some = (in_ids(run, runs) & in_ids(SERIES.element, ids) for ids, runs in self._runs(series_by_age))
        return and_(in_ids(Result.run_id, whole + older), or_(in_ids(run, whole), *some))

    def _runs(
        self, series_by_age: Mapping[int, Collection[int]]
    ) -> list[tuple[Iterable[int], Iterable[int]]]:
        runs_by_series: dict[frozenset[int], list[int]] = defaultdict(list)
        for age, series in series_by_age.items():
            runs_by_series[frozenset(series)] += self.revisions[age].run_ids
        return list(runs_by_series.items())


class State(NamedTuple):
    # The result that gives the state, and all those of its commit. None if the case has yet to finish.
    sample: Sample | None
    reruns: list[Sample]
    # The results at the newest commit that has any, finished or not.
    latest: list[Sample]
    # The result that pages show. A failure stays in view, while a pass gives way to an unfinished result.
    shown: Sample
    broken: bool
    # Whether it once had a verdict, and is now unsupported or unchecked.
    lapsed: bool = False

    @classmethod
    def of(cls, reruns: list[Sample], latest: list[Sample]) -> "State":
        worst = representative(reruns)
        if worst.broken:
            return cls(worst, reruns, latest, worst, True)
        shown = worst if latest is reruns else representative(latest)
        return (
            cls(worst, reruns, latest, shown, False) if worst.settled else cls(None, [], latest, shown, False)
        )


def recent_branches(session: Session, project: Project) -> list[str | None]:
    """Returns the project's branches, the one with the latest run first."""
    names = select(Run.branch).where(Run.project_id == project.id).group_by(Run.branch)
    return [*session.scalars(names.order_by(func.max(Run.id).desc()).limit(_BRANCHES_OFFERED))]


def home_branch(session: Session, project: Project) -> str | None:
    """Returns the branch that a project's pages open on.

    Without commits, it has no guessed default branch.
    """
    if project.trunk is not None or branch_lineage(session, project, None).newest(session):
        return project.trunk
    names = recent_branches(session, project)
    # Files that were dropped on the Compare page say nothing of the project's health.
    return guess_default([name for name in names if name != COMPARE] or names)


def recent_on_branch(session: Session, project: Project, name: str | None) -> RecentRevisions:
    """A `name` of None stands for the runs that name no branch."""
    recent = recent_on(session, branch_lineage(session, project, name))
    return (
        recent
        if recent.revisions
        else RecentRevisions(recent.lineage, _without_commits(session, project, name))
    )


def recent_on(session: Session, lineage: Lineage) -> RecentRevisions:
    """Reads the newest revisions. If a branch has merged the trunk, the trunk's follow the branch's own."""
    parts = [lineage]
    if lineage.merged:
        parts = [replace(lineage, fork=None), Lineage(lineage.project_id, fork=lineage.merged)]
    tested = (part.commits(has_result(of_run=lineage.runs)).limit(REVISIONS_READ) for part in parts)
    commits = [commit for query in tested for commit in session.scalars(query)][:REVISIONS_READ]
    query = _RUNS.join(Run.commit).where(
        in_ids(Run.commit_id, (commit.id for commit in commits)), lineage.runs
    )
    runs = defaultdict(list)
    for run in map(RunInfo._make, session.execute(query.order_by(Run.id))):
        runs[run.commit_id].append(run)
    return RecentRevisions(
        lineage, [Revision(commit, _without_old_merges(runs[commit.id])) for commit in commits]
    )


def _without_old_merges(runs: list[RunInfo]) -> list[RunInfo]:
    """Drops a trial merge if a later run of its suite builds on something else: it tested other code."""
    targets: dict[tuple[str | None, str | None], int | None] = {
        (run.suite, run.device): run.builds_on_id for run in runs if run.suite and not run.rerun_of
    }
    return [x for x in runs if x.builds_on_id in (None, targets.get((x.suite, x.device), x.builds_on_id))]


def _without_commits(session: Session, project: Project, name: str | None) -> list[Revision]:
    query = _RUNS.where(Run.project_id == project.id, Run.branch == name, Run.commit_id.is_(None))
    if name == project.trunk and name is not None:
        # A fork's pull request may come from a branch of the same name.
        query = query.where(Run.pull_request.is_(None))
    originals = query.where(Run.rerun_of.is_(None)).order_by(Run.id.desc()).limit(REVISIONS_READ)
    families = {run.id: [run] for run in map(RunInfo._make, session.execute(originals))}
    revisions = [Revision(None, runs) for runs in families.values()]
    reruns = query.where(Run.rerun_of >= min(families, default=0)).order_by(Run.id)
    # A rerun repeats old code, however late it is.
    for run in map(RunInfo._make, session.execute(reruns)):
        if run.rerun_of in families:
            families[run.id] = families[run.rerun_of]
            families[run.id].append(run)
    return revisions


def states_of(
    session: Session, recent: RecentRevisions, series: Collection[int] | None = None
) -> dict[int, State]:
    """Returns the state of each series at the newest revision. Without `series`, that of all."""
    if not recent.revisions:
        return {}
    only = [] if series is None else [in_ids(Result.series_id + 0, series)]
    latest = grouped(read_samples(session, recent.runs_between(0, 0), *only), "series_id")
    latest |= _not_yet_reported(session, recent, None if series is None else set(series) - latest.keys())
    states = {key: State.of(samples, samples) for key, samples in latest.items()}
    unfinished = [key for key, state in states.items() if not state.sample]
    earlier = _samples_at_revisions(
        session, recent, last_runs_before(session, recent, 0, unfinished, SETTLED)
    )
    states |= {key: State.of(samples, latest[key]) for key, samples in earlier.items()}
    unjudged = [key for key, state in states.items() if state.sample and not state.sample.judged]
    judged_before = last_runs_before(session, recent, 0, unjudged, JUDGED)
    lapsed = (key for key in unjudged if key in judged_before or any(x.judged for x in states[key].reruns))
    return states | {key: states[key]._replace(lapsed=True) for key in lapsed}


def last_runs_before(
    session: Session,
    recent: RecentRevisions,
    age: int,
    series: Collection[int] | None,
    of_result: ColumnElement[bool] = _ANY_RESULT,
) -> dict[int, int]:
    """For each series with no such result at this age, finds a run of the nearest older revision with one."""
    older = [run_id for run_id, own_age in recent.age_of_run.items() if own_age > age]
    if not older or not (series is None or series):
        return {}
    given = {
        "project": recent.lineage.project_id,
        "series": sorted(series or ()),
        "present": recent.revisions[age].run_ids,
        "older": older,
        "least": min(older),
    }
    rows = session.connection().execute(_older_runs_query(series is None, of_result), given).all()
    ranks = {str(run_id): rank for rank, run_id in enumerate(older)}
    # Most series ran in the same runs as many others.
    nearest = {
        runs: older[min(map(ranks.__getitem__, runs.split(",")))] for runs in {x for _, x in rows if x}
    }
    return {series_id: nearest[runs] for series_id, runs in rows if runs}


@lru_cache
def _older_runs_query(all_series: bool, of_result: ColumnElement[bool]) -> Select[int, str]:
    """Selects each series that the runs `present` lack, with those of the runs `older` that have it."""
    present = select(Result.series_id).where(in_ids(Result.run_id, "present"), of_result).correlate(None)
    # It takes one seek per series. The `+ 0` keeps a query planner from seeking once for each run.
    among_them = Result.run_id >= int_parameter("least"), in_ids(Result.run_id + 0, "older")
    runs = select(func.aggregate_strings(cast(Result.run_id, Text), ","))
    runs = runs.where(Result.series_id == Series.id, *among_them, of_result)
    wanted = Series.project_id == int_parameter("project") if all_series else in_ids(Series.id, "series")
    return select(Series.id, runs.scalar_subquery()).where(wanted, Series.id.not_in(present))


def _samples_at_revisions(
    session: Session, recent: RecentRevisions, runs: Mapping[int, int]
) -> dict[int, list[Sample]]:
    """Takes a run for each series, and returns the series' results at that run's revision."""
    return grouped(read_samples(session, recent.results_of(recent.by_age(runs))), "series_id") if runs else {}


def _not_yet_reported(
    session: Session, recent: RecentRevisions, series: Collection[int] | None
) -> dict[int, list[Sample]]:
    """Returns the last results of each series that the newest revision lacks, unless it left its suite."""
    if not (last_runs := last_runs_before(session, recent, 0, series)):
        return {}
    absent = _samples_at_revisions(session, recent, last_runs)
    # A run that took another's place is still the last run of some case.
    later = last_runs if series is None else last_runs_before(session, recent, 0, None)
    old = {sample.run_id for samples in absent.values() for sample in samples}
    repeated, replaced = _superseded(session, recent, old, {*recent.revisions[0].run_ids, *later.values()})
    unreported = {}
    for key, samples in absent.items():
        runs = {each.run_id for each in samples}
        # An unfinished result may stand before an earlier failure.
        if not runs <= repeated or (not runs <= replaced and any(x.broken or not x.settled for x in samples)):
            unreported[key] = samples
    return unreported


def _superseded(
    session: Session, recent: RecentRevisions, old: Collection[int], candidates: Collection[int]
) -> tuple[set[int], set[int]]:
    """Returns the `old` runs whose suite has run again since, and those whose suite has surely run whole.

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
    """The ids are fetched as one text for each run, which is several times quicker than a row for each."""
    ids = func.aggregate_strings(cast(Result.series_id, Text), ",")
    query = select(Result.run_id, ids).where(in_ids(Result.run_id, run_ids)).group_by(Result.run_id)
    rows = session.execute(query).all() if run_ids else ()
    return defaultdict(set, {run_id: set(listed.split(",")) for run_id, listed in rows})


def earlier_states(
    session: Session, lineage: Lineage, tested: ColumnElement[bool], series: Collection[int]
) -> dict[int, list[Sample]]:
    """Returns each series' state at the lineage's last commits that are `tested`, oldest first.

    A series that passed at none of them starts with its last pass, since a drift can span a long break.
    """
    if not series:
        return {}
    newest = lineage.commits(tested).with_only_columns(Commit.id, Commit.position).limit(WINDOW)
    positions = dict(session.execute(newest).all())
    runs = (
        select(Run.id).join(Run.commit).where(in_ids(Run.commit_id, positions), lineage.runs).correlate(None)
    )
    samples = read_samples(session, Result.run_id.in_(runs), in_ids(Result.series_id, series), SETTLED)
    samples.sort(key=lambda sample: positions[sample.commit_id or 0])
    states = {
        key: [representative(reruns) for reruns in grouped(own, "commit_id").values()]
        for key, own in grouped(samples, "series_id").items()
    }
    unpassed = [key for key in series if not last_pass(states.get(key, ()))]
    for sample in _last_passes(session, lineage.before(min(positions.values(), default=0)), unpassed):
        states[sample.series_id] = [sample, *states.get(sample.series_id, ())]
    return states


def _last_passes(session: Session, lineage: Lineage, series: Collection[int]) -> list[Sample]:
    if not series:
        return []
    newest = lineage.results(Result.series_id == Series.id, Result.status == "passed").correlate(Series)
    ids = select(newest.with_only_columns(Result.id).limit(1).scalar_subquery()).where(
        in_ids(Series.id, series)
    )
    return read_samples(session, in_ids(Result.id, filter(None, session.scalars(ids))))
