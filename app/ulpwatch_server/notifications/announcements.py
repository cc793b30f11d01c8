"""Decides what each finished run of the default branch has to tell, and queues one message for it.

Runs are taken one at a time. Each case's state on the branch, with that run added, is compared with the
result that people last heard of. A run that leaves the state as it was, such as a rerun or a step of a
bisection, therefore says nothing.
"""

from collections.abc import Collection, Container, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, and_, delete, func, insert, select, update
from sqlalchemy.orm import Session

from ulpwatch_server.commits.lineage import Lineage, on_default_branch, trunk_lineage
from ulpwatch_server.db.engine import Database, database_time, in_ids, now
from ulpwatch_server.db.tables import Announced, Commit, Delivery, NotifyAddress, Project, Result, Run, Watch
from ulpwatch_server.history.acknowledgements import acknowledgements_for
from ulpwatch_server.history.baseline import sharing_series
from ulpwatch_server.history.changes import needs_past
from ulpwatch_server.history.parts import model_drifts
from ulpwatch_server.history.samples import BROKEN, Sample, drift_of, last_pass, read_samples, what_changed
from ulpwatch_server.history.state import RecentRevisions, State, earlier_states, recent_on, states_of
from ulpwatch_server.history.transitions import Change, same_failure_in, worsened
from ulpwatch_server.notifications.messages import Message, News, write_message

# A commit that was superseded this long before its run is history, and no news.
_HISTORY_AGE = timedelta(days=1)
# A run of a commit that old may be part of an import, so it waits for such a pause in the branch's runs.
IMPORT_PAUSE = timedelta(seconds=5)


class _Progress(NamedTuple):
    """The columns of `Watch` that say which runs have been considered."""

    branch: str | None
    last_run_id: int
    pending: list[int]

    @classmethod
    def of(cls, watch: Watch) -> "_Progress":
        return cls(watch.branch, watch.last_run_id, watch.pending)

    def lineage(self, project: Project) -> Lineage:
        """The default branch as the considered runs show it."""
        considered = Run.id <= self.last_run_id, ~in_ids(Run.id, self.pending)
        return replace(trunk_lineage(project.id), runs=and_(_counts(project), *considered))


class _Step(NamedTuple):
    progress: _Progress
    # The results that people know of from now on.
    announced: Collection[Sample] = ()
    message: Message | None = None
    # The series of the failures that the message says were removed.
    removed: Collection[int] = ()


def watched_projects(session: Session) -> list[int]:
    """Returns the ids of the projects that may have a run to consider."""
    has_new = select(Run.id).where(Run.project_id == Watch.project_id, Run.id > Watch.last_run_id).exists()
    rows = session.execute(select(Watch.project_id, Watch.pending, has_new))
    return [project_id for project_id, pending, is_behind in rows if pending or is_behind]


def announce_next(database: Database, project_id: int) -> bool:
    """Takes one step through a project's runs, and returns whether there was one to take.

    The reading holds no lock. Of several processes that take the same step, only the first records it.
    """
    with database.reading() as session:
        if (watch := session.get(Watch, project_id)) is None:
            return False
        start, step = _Progress.of(watch), _next_step(session, watch)
    if step.progress == start:
        return False
    with database.writing() as session:
        watch = session.get(Watch, project_id, with_for_update=True)
        if watch and _Progress.of(watch) == start:
            _record(session, watch, step)
    return True


def _record(session: Session, watch: Watch, step: _Step) -> None:
    outdated = Announced.project_id == watch.project_id
    if step.progress.branch == watch.branch:
        outdated &= in_ids(Announced.series_id, (sample.series_id for sample in step.announced))
    session.execute(delete(Announced).where(outdated))
    if step.announced:
        rows = [{"series_id": sample.series_id, "result_id": sample.id} for sample in step.announced]
        session.execute(insert(Announced), [{**row, "project_id": watch.project_id} for row in rows])
    if step.removed:
        session.execute(
            update(Announced).where(in_ids(Announced.series_id, step.removed)).values(removed=True)
        )
    watch.branch, watch.last_run_id, watch.pending = step.progress
    if step.message:
        moment = database_time(session)
        session.add_all(
            Delivery(address_id=address_id, created_at=moment, due_at=moment, **step.message._asdict())
            for address_id in session.scalars(select(NotifyAddress.id).filter_by(project_id=watch.project_id))
        )


def _counts(project: Project) -> ColumnElement[bool]:
    """A condition on runs: it tested a commit of the default branch, and not an experiment on top of one."""
    is_commit = Run.commit_id.is_not(None), Run.builds_on_id.is_(None)
    return and_(Run.project_id == project.id, on_default_branch(project), *is_commit)


def _next_step(session: Session, watch: Watch) -> _Step:
    # A project's runs are committed in the order of their ids, since each is added under `lock_project`.
    newest = session.scalar(select(func.max(Run.id)).where(Run.project_id == watch.project_id)) or 0
    project = session.get_one(Project, watch.project_id)
    if watch.branch != (branch := project.trunk or ""):
        # What a branch was like before it was watched is no news.
        progress = _Progress.of(watch)._replace(branch=branch)
        return _Step(
            progress, _judged(states_of(session, recent_on(session, progress.lineage(project)))).values()
        )
    is_new = in_ids(Run.id, watch.pending) | Run.id.between(watch.last_run_id + 1, newest)
    pending = list(session.scalars(select(Run.id).where(_counts(project), is_new).order_by(Run.id)))
    run = _first_ready(session, pending)
    progress = _Progress(branch, newest, [run_id for run_id in pending if not run or run_id != run.id])
    if run is None or _is_history(session, run):
        return _Step(progress)
    announced, news = _news_of(session, run, progress.lineage(project))
    if news is None:
        return _Step(progress, announced)
    removed = [change.before.series_id for change in news.removed if change.before]
    return _Step(progress, announced, write_message(session, run, news, watch.base_url), removed)


def _first_ready(session: Session, pending: Collection[int]) -> Run | None:
    if not pending:
        return None
    is_pending = in_ids(Run.id, pending)
    unfinished = select(Result.id).where(Result.run_id == Run.id, Result.status.in_(("queued", "running")))
    finished = select(Run.id, Run.created_at, Commit.committed_at).join(Run.commit)
    last_arrival = session.scalar(select(func.max(Run.created_at)).where(is_pending))
    has_paused = last_arrival is None or now() - last_arrival >= IMPORT_PAUSE
    rows = session.execute(finished.where(is_pending, ~unfinished.exists()).order_by(Run.id)).all()
    for run_id, created_at, committed_at in rows:
        if has_paused or committed_at is None or created_at - committed_at < _HISTORY_AGE:
            return session.get_one(Run, run_id)
    return None


def _runs_of_newer_commits(run: Run) -> Select[int]:
    assert run.commit is not None
    newer = Commit.project_id == run.project_id, Commit.on_trunk, Commit.position > run.commit.position
    return select(Run.id).join(Run.commit).where(_counts(run.project), *newer).limit(1)


def _is_history(session: Session, run: Run) -> bool:
    long_ago = func.coalesce(Commit.committed_at, Run.created_at) < run.created_at - _HISTORY_AGE
    return session.scalar(_runs_of_newer_commits(run).where(long_ago)) is not None


def _judged(states: Mapping[int, State]) -> dict[int, Sample]:
    return {key: state.sample for key, state in states.items() if state.sample and state.sample.judged}


def _news_of(session: Session, run: Run, lineage: Lineage) -> tuple[list[Sample], News | None]:
    """Returns the states that the run's commit gives to its cases, and what is new in them."""
    recent = recent_on(session, lineage)
    current = states_of(session, recent)
    states = _judged(current)
    in_run = select(Result.series_id).where(Result.run_id == run.id).correlate(None)
    own = {
        key: x for key in session.scalars(in_run) if (x := states.get(key)) and x.commit_id == run.commit_id
    }
    of_run = Announced.series_id.in_(in_run)
    known = select(Announced.result_id).where(of_run, ~Announced.removed)
    returned = set(session.scalars(select(Announced.series_id).where(of_run, Announced.removed)))
    heard = {sample.series_id: sample for sample in read_samples(session, Result.id.in_(known))}
    # A job that first shows up behind the branch's tip is filling in the past.
    if not (heard or returned) and session.scalar(_runs_of_newer_commits(run).where(lineage.runs)):
        return list(own.values()), None
    # People last heard that such a case was gone, so its old failure does not excuse a new one.
    pasts = _pasts(session, run, lineage, own, heard)
    pasts.update((key, []) for key in returned)
    news = _compare(session, own, pasts, heard)._replace(removed=_removed(session, recent, current))
    still_failing = sum(sample.broken for sample in states.values()) - len(news.broke)
    is_news = news.broke or news.drifted or news.fixed or news.removed
    return list(own.values()), news._replace(still_failing=still_failing) if is_news else None


def _removed(session: Session, recent: RecentRevisions, current: Container[int]) -> list[Change]:
    """Returns the failures that people know of, and whose cases have since left their suites."""
    known = select(Announced.result_id).filter_by(project_id=recent.lineage.project_id, removed=False)
    gone = (x for x in read_samples(session, Result.id.in_(known), BROKEN) if x.series_id not in current)
    return [Change(x.name, x.device, None, x, [], None) for x in gone if _is_replaced(recent, x.run_id)]


def _is_replaced(recent: RecentRevisions, run_id: int) -> bool:
    """Whether its suite has had as many runs since as at its commit. Cases may change shards."""
    if (run := recent.runs.get(run_id)) is None:
        # A force push dropped it, unless it is only old: a rare job's failure is not mended by waiting.
        return run_id > min(recent.runs, default=run_id)
    age = recent.age_of_run[run_id]
    ages = [
        recent.age_of_run[x.id]
        for x in recent.runs.values()
        if not x.rerun_of and (not (x.suite and run.suite) or (x.suite, x.device) == (run.suite, run.device))
    ]
    return sum(other < age for other in ages) >= ages.count(age)


def _pasts(
    session: Session, run: Run, lineage: Lineage, own: Mapping[int, Sample], heard: Mapping[int, Sample]
) -> dict[int, list[Sample]]:
    """Returns each series' earlier states, oldest first. The last is the one that people heard of.

    That one may be of the run's own commit, or of one that a force push has removed.
    """
    assert run.commit is not None
    before = lineage.before(run.commit.position)
    wanted = [key for key, sample in own.items() if key not in heard or needs_past(heard[key], sample)]
    earlier = earlier_states(session, before, sharing_series(session, run, before), wanted) if wanted else {}
    pasts = {key: [old for old in earlier.get(key, ()) if old.judged] for key in own}
    for key in own.keys() & heard.keys():
        pasts[key] = [*(old for old in pasts[key] if old.id != heard[key].id), heard[key]]
    return pasts


def _compare(
    session: Session, own: Mapping[int, Sample], pasts: Mapping[int, list[Sample]], heard: Container[int]
) -> News:
    of_layers = model_drifts(session, ((last_pass(pasts[key]), sample) for key, sample in own.items()))
    same = {key: old for key, x in own.items() if x.broken and (old := same_failure_in(pasts[key], x))}
    worse = worsened(session, [(old, own[key]) for key, old in same.items()])
    broke, drifted, fixed = [], [], []
    for key, sample in own.items():
        before = pasts[key][-1] if pasts[key] else None
        drift = of_layers.get(sample.id) or drift_of(pasts[key], sample)
        how_worse = worse.get((same[key].id, sample.id)) if key in same else None
        change = Change(
            sample.name, sample.device, sample, before, what_changed(before, sample), how_worse, drift
        )
        was_broken = before is not None and before.broken
        if sample.broken:
            # A commit breaks a case once, however its reruns fail.
            is_rerun = before is not None and before.commit_id == sample.commit_id
            if not was_broken or (not is_rerun and (key not in same or how_worse)):
                broke.append(change)
        elif was_broken and key in heard:
            fixed.append(change)
        if drift:
            drifted.append(change)
    known = acknowledgements_for(session, [change.after for change in (*broke, *drifted) if change.after])
    broke, drifted = (
        [x for x in changes if x.after and x.after.id not in known] for changes in (broke, drifted)
    )
    return News(broke, drifted, fixed)
