"""Finds what a run is compared with: the commit of the default branch that it builds on.

A failure that the baseline has too is normally inherited, and passes the gate on new failures. A doubt is a
reason to count it as new all the same: the series may have been fixed in between, and then broken again.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import ColumnElement, Select, and_, case, func, select
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.commits.lineage import (
    Ancestry,
    GraphCommit,
    Lineage,
    commit_lineage,
    has_result,
    is_on_default_branch,
    on_default_branch,
    trunk_lineage,
)
from ulpwatch_server.db.engine import MAX_ID, in_ids, int_parameter
from ulpwatch_server.db.lookups import get_run
from ulpwatch_server.db.tables import Commit, Result, Run, Series
from ulpwatch_server.history.samples import (
    JUDGED,
    SETTLED,
    Sample,
    at_commits,
    grouped,
    read_samples,
    representative,
    what_changed,
)
from ulpwatch_server.history.state import RecentRevisions, recent_on

# A result of the run that is being compared. Made once, because an alias is slow to make.
_OWN = aliased(Result)
_LEAST, _MOST = (
    select(end(_OWN.series_id)).where(_OWN.run_id == int_parameter("run")).scalar_subquery()
    for end in (func.min, func.max)
)
# A series is made with its first result, so that with the least id began first.
_BOUNDS = select(
    select(func.min(Result.run_id)).where(Result.series_id == _LEAST).scalar_subquery(), _LEAST, _MOST
)

# Why a failure that the baseline has too does not count as inherited from it.
Doubt = Literal["broke_again", "unknown_base"]


@dataclass(frozen=True)
class RunBase:
    """The part of the default branch that a run builds on."""

    # The default branch up to the merge base.
    lineage: Lineage
    # `partial`: a merge may be missing from the graph. `guessed`: the graph leads to no merge base.
    certainty: Literal["exact", "partial", "criss-cross", "guessed"] = "exact"
    # The branch's commits that contain the merge base, without the run's own.
    since: frozenset[int] = frozenset()
    # None on the default branch itself, and where it is guessed.
    merge_base: GraphCommit | None = None


@dataclass(frozen=True)
class Baseline:
    """The nearest commit of a base that has results, preferably of the run's own series."""

    base: RunBase
    commit: Commit
    run: Run
    # A condition on commits: it has some of the series of the run that is being compared.
    shares_series: ColumnElement[bool]

    def revisions(self, session: Session) -> RecentRevisions:
        recent = recent_on(session, self.base.lineage)
        if self.commit not in (revision.commit for revision in recent.revisions):
            # A job that seldom runs is still compared with its last run.
            recent = recent_on(session, self.base.lineage.before(self.commit.position + 1))
        return recent

    def cases_missing_from(self, session: Session, run: Run) -> list[Sample]:
        """Returns the cases that this CI job had at the baseline, and that the run's commit lacks.

        The job's earlier runs are those that share a series with the run, or else a device.
        """
        runs = _counted_runs(self.commit, self.base.lineage)
        shared = select(Result.run_id).where(Result.run_id == Run.id, Result.series_id.in_(_series_of(run)))
        siblings = select(Run.id).where(Run.commit_id == run.commit_id).correlate(None)
        beside = _OWN.run_id.in_(siblings) if run.commit else _OWN.run_id == run.id
        absent = (Result.series_id + 0).not_in(select(_OWN.series_id).where(beside))
        if jobs := session.scalars(runs.where(shared.exists())).all():
            gone = read_samples(session, in_ids(Result.run_id, jobs), absent)
        else:
            same_device = Result.device.in_(select(_OWN.device).where(_OWN.run_id == run.id))
            gone = read_samples(session, Result.run_id.in_(runs.correlate(None)), absent, same_device)
        return [representative(reruns) for reruns in grouped(gone, "series_id").values()]


def find_baseline(session: Session, run: Run) -> Baseline | None:
    base = _base_of(session, run)
    shares_series = sharing_series(session, run, base.lineage)
    for wanted in (shares_series, has_result(SETTLED, of_run=base.lineage.runs)):
        if commit := base.lineage.newest(session, wanted):
            return Baseline(base, commit, _closest_run(session, run, commit, base.lineage), shares_series)
    return None


def baseline_run(session: Session, run: Run) -> Run | None:
    baseline = find_baseline(session, run)
    return baseline.run if baseline else None


def _series_of(run: Run) -> Select[int]:
    return select(_OWN.series_id).where(_OWN.run_id == run.id)


def sharing_series(session: Session, run: Run, lineage: Lineage) -> ColumnElement[bool]:
    """A condition on commits: it has a settled result for one of the run's series.

    Runs from before any of these series began are skipped, or a new job would read them all.
    """
    began, least, most = session.execute(_BOUNDS, {"run": run.id}).one()
    # A job's series are mostly numbered together, so the bounds rule out another job's run in one seek.
    near = Result.series_id.between(least or 0, most or 0)
    shared = select(_OWN.series_id).where(_OWN.run_id == run.id, _OWN.series_id == Result.series_id)
    counted = and_(Run.id >= (began or 0), lineage.runs)
    return has_result(near, SETTLED, shared.correlate_except(_OWN).exists(), of_run=counted)


def _base_of(session: Session, run: Run) -> RunBase:
    on_default = on_default_branch(run.project)
    if run.commit and is_on_default_branch(run):
        # Only its own runs count, or a fast-forward would bring a broken branch's results as an excuse.
        return RunBase(
            replace(commit_lineage(session, run.commit).before(run.commit.position), runs=on_default)
        )
    tips = [commit_id for commit_id in (run.builds_on_id, run.commit_id) if commit_id]
    ancestry = Ancestry(session, tips)
    bases = ancestry.merge_bases(run.id)
    if not (bases and ancestry.links[tips[0]].fork):
        return RunBase(_as_first_posted(session, run), "guessed")
    # Other runs count where the default branch had the commit by then, so that being merged excuses nothing.
    had_landed, is_other = Commit.landed_run_id < run.id, Commit.id != (run.commit_id or 0)
    runs = (on_default & (had_landed | is_other)) | (had_landed & is_other)
    lineage = replace(commit_lineage(session, session.get_one(Commit, bases[0].id)), runs=runs)
    since = frozenset(ancestry.containing(bases[0].id) - {run.commit_id})
    if bases[1:]:
        return RunBase(lineage, "criss-cross", since, bases[0])
    # A trial merge has all of the default branch that its head has.
    deciding = ancestry.contained_in(tips[:1])
    is_whole = all(link.parents_known for link in ancestry.side if link.id in deciding)
    return RunBase(lineage, "exact" if is_whole else "partial", since, bases[0])


def _as_first_posted(session: Session, run: Run) -> Lineage:
    """Returns the trunk as it was when the run was first posted: a rerun is not held to later fixes."""
    while run.rerun_of:
        run = get_run(session, run.rerun_of)
    lineage = replace(trunk_lineage(run.project_id), runs=on_default_branch(run.project))
    tip = lineage.newest(session, Commit.landed_run_id < run.id)
    return lineage.before(tip.position + 1) if tip else lineage


def _counted_runs(commit: Commit, lineage: Lineage) -> Select[int]:
    return select(Run.id).join(Run.commit).where(Run.commit_id == commit.id, lineage.runs)


def _closest_run(session: Session, run: Run, commit: Commit, lineage: Lineage) -> Run:
    """Returns the latest of the commit's runs that share the most series with this one."""
    shared = func.count(case((Result.series_id.in_(_series_of(run)), 1)))
    counted = Result.run_id.in_(_counted_runs(commit, lineage))
    runs = select(Result.run_id).where(counted, SETTLED).group_by(Result.run_id)
    return get_run(
        session, session.scalars(runs.order_by(shared.desc(), Result.run_id.desc()).limit(1)).one()
    )


def find_doubts(
    session: Session, run: Run, baseline: Baseline, pairs: Collection[tuple[Sample, Sample]]
) -> dict[int, Doubt]:
    """Returns the doubts by series. `pairs` has each failure at the baseline with the same one in the run.

    A pass may lie in three places, and each has its own search: on the trunk before the run's own commit, on
    the trunk just after an untested merge base, or where the run's ancestry does not rule it out.
    """
    broke_again = _passed_before_own_commit(session, run, pairs) | _passed_after_merge_base(
        session, run, baseline.base, pairs
    )
    return _doubts_from_ancestry(session, run, baseline, pairs) | dict.fromkeys(broke_again, "broke_again")


def _passed_before_own_commit(
    session: Session, run: Run, pairs: Collection[tuple[Sample, Sample]]
) -> set[int]:
    """For a run on the default branch: the series that passed at a commit which a fast-forward brought."""
    if not (pairs and run.commit and is_on_default_branch(run)):
        return set()
    old_commits = in_ids(Commit.id, {before.commit_id or 0 for before, _ in pairs})
    positions = dict(session.execute(select(Commit.id, Commit.position).where(old_commits)).all())
    failed_at = {before.series_id: positions[before.commit_id or 0] for before, _ in pairs}
    between = trunk_lineage(run.project_id).within(min(failed_at.values()) + 1, run.commit.position - 1)
    commits = between.commits().with_only_columns(Commit.id).order_by(None).correlate(None)
    runs = select(Run.id).where(Run.commit_id.in_(commits), Run.builds_on_id.is_(None)).correlate(None)
    last_passes = (
        select(Result.series_id, func.max(Commit.position))
        .join(Result.run)
        .join(Run.commit)
        .where(Result.run_id.in_(runs), in_ids(Result.series_id, failed_at), Result.status == "passed")
        .group_by(Result.series_id)
    )
    return {key for key, position in session.execute(last_passes) if position > failed_at[key]}


def _passed_after_merge_base(
    session: Session, run: Run, base: RunBase, pairs: Collection[tuple[Sample, Sample]]
) -> set[int]:
    """Returns the series with no result at the merge base, whose next result on the trunk is a pass."""
    merge_base = base.merge_base
    untested = [before.series_id for before, _ in pairs if merge_base and before.commit_id != merge_base.id]
    # A run at the merge base itself shows that it holds no fix.
    if not (merge_base and untested) or merge_base.id == run.commit_id:
        return set()
    # A merge base off the trunk is only in those commits of the trunk that came with it, or later.
    contains_base = [] if merge_base.on_trunk else [Commit.landed_run_id >= (merge_base.landed_run_id or 0)]
    after_it = trunk_lineage(run.project_id).within(merge_base.position + 1, MAX_ID)
    later = after_it.results(Result.series_id == Series.id, JUDGED, *contains_base)
    statuses = (
        later.with_only_columns(Result.status).order_by(None).order_by(Commit.position + 0, Result.status)
    )
    is_pass = statuses.correlate(Series).limit(1).scalar_subquery() == "passed"
    return set(session.scalars(select(Series.id).where(in_ids(Series.id, untested), is_pass)))


def _doubts_from_ancestry(
    session: Session, run: Run, baseline: Baseline, pairs: Collection[tuple[Sample, Sample]]
) -> dict[int, Doubt]:
    """Returns the doubts from a pass on the run's own branch, or on the trunk after an uncertain base."""
    base = baseline.base
    series = [after.series_id for _, after in pairs]
    on_branch = _passing(session, series, at_commits(base.since)) if base.since else set()
    if not (on_branch if base.certainty == "exact" else pairs):
        return {}
    # A guessed base may be anywhere on the default branch, and any other can only be too old.
    bottom = 0 if base.certainty == "guessed" else baseline.commit.position
    trunk_runs = select(Run.id).join(Run.commit).where(Commit.on_trunk, Commit.position > bottom)
    trunk_runs = trunk_runs.where(Commit.project_id == run.project_id)
    on_default = _passing(session, series, Result.run_id.in_(trunk_runs))
    # A client that states no ancestry at all has asked for the newest commit as its baseline.
    is_cut_short = bool(run.builds_on_id or (run.commit and run.commit.parent_sha))
    found: dict[int, Doubt] = {}
    for before, after in pairs:
        key, is_same = after.series_id, _is_same_failure(before, after)
        differs = is_same is False
        if key in on_branch and (key in on_default or differs):
            found[key] = "broke_again"
        elif key not in on_default:
            continue
        elif base.certainty == "criss-cross" or (base.certainty == "partial" and differs):
            found[key] = "broke_again"
        elif base.certainty == "guessed" and (differs or (is_cut_short and not is_same)):
            found[key] = "unknown_base"
    return found


def _passing(session: Session, series: Collection[int], runs: ColumnElement[bool]) -> set[int]:
    passed = select(Result.run_id).where(Result.series_id == Series.id, Result.status == "passed", runs)
    return set(session.scalars(select(Series.id).where(in_ids(Series.id, series), passed.exists())))


def _is_same_failure(before: Sample, after: Sample) -> bool | None:
    """Returns None if the digests cannot tell."""
    if before.output_digest and after.output_digest and "inputs" not in what_changed(before, after):
        return before.output_digest == after.output_digest
    if before.kernel_digest and after.kernel_digest:
        return before.kernel_digest == after.kernel_digest
    return None
