"""One series, or one part of its results, over the commits of a branch, and the commit at which it broke."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from sqlalchemy import ColumnElement, Select, SQLColumnExpression, and_, case, exists, func, select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.report.summary import headline_report
from ulpwatch_server.commits.lineage import Lineage, branch_lineage, has_result, span_of, trunk_lineage
from ulpwatch_server.db.engine import in_ids, int_parameter
from ulpwatch_server.db.reports import report_key
from ulpwatch_server.db.tables import Acknowledgement, Commit, Part, Project, Result, Run, Series
from ulpwatch_server.history.acknowledgements import acknowledgements_for
from ulpwatch_server.history.drift import WINDOW, Drift
from ulpwatch_server.history.parts import Conditions, Followed, model_drifts, stats_of
from ulpwatch_server.history.samples import (
    SETTLED,
    Sample,
    contradiction,
    drift_of,
    grouped,
    last_pass,
    representative,
    what_changed,
)
from ulpwatch_server.web.dependencies import Paging

MAX_UNTESTED = 1000

# Gives the conditions on the commits that are wanted.
_Kind = Callable[[Conditions], tuple[ColumnElement[bool], ...]]


@dataclass(frozen=True)
class Step:
    """A series at one commit. `sample` is the representative of `reruns`."""

    commit: Commit
    sample: Sample
    reruns: list[Sample]
    changed: list[str]
    drift: Drift | None
    acknowledgement: Acknowledgement | None = None

    @property
    def flaky(self) -> bool:
        return len(self.reruns) > 1 and any(contradiction(sample, self.reruns) for sample in self.reruns)


@dataclass(frozen=True)
class Blame:
    """Where a failure began: at `first_bad`, or at one of the `untested` commits. Empty if there was none."""

    first_bad: str | None = None
    last_good: str | None = None
    untested: Sequence[str] = field(default_factory=list)
    # The first commit since then at which it passed.
    fixed_at: str | None = None


@dataclass(frozen=True)
class Timeline:
    series: Series
    part: str | None
    branch: str | None
    steps: list[Step]
    next: str | None
    blame: Blame

    @property
    def has_lapsed(self) -> bool:
        """Whether the newest of these steps that ran to its end has no verdict."""
        return not next((step.sample.judged for step in self.steps if step.sample.settled), True)


def timeline_of(
    session: Session,
    project: Project,
    series: Series,
    branch: str | None,
    paging: Paging,
    part: str | None = None,
) -> Timeline:
    """Returns a page of commits, newest first."""
    span, followed = span_of(session, series.id), Followed(series.id, part)
    branch = branch or _home_branch(session, project, series, span)
    lineage = rest = branch_lineage(session, project, branch).within(*span)
    if paging.cursor is not None:
        last_seen = session.get(Commit, paging.cursor)
        if last_seen is None or last_seen.project_id != project.id:
            raise InputError("expected the `next` of the page before", "cursor")
        rest = lineage.before(last_seen.position)
    commits, cursor = paging.split(_newest(session, _tested, rest, followed, paging.limit + 1))
    steps = _steps(session, followed, lineage, commits) if commits else []
    return Timeline(series, part, branch, steps, cursor, blame(session, lineage, followed))


def _tested(followed: Conditions) -> tuple[ColumnElement[bool], ...]:
    return (has_result(followed.results),)


def _settled(followed: Conditions) -> tuple[ColumnElement[bool], ...]:
    return (has_result(followed.results, SETTLED),)


def _passed(followed: Conditions) -> tuple[ColumnElement[bool], ...]:
    return followed.passes


@lru_cache
def _newest_query(kind: _Kind, lineage: Lineage, followed: Conditions) -> Select[Commit]:
    return lineage.commits(*kind(followed)).limit(int_parameter("limit"))


def _newest(
    session: Session, kind: _Kind, lineage: Lineage, followed: Followed, limit: int
) -> Sequence[Commit]:
    query = _newest_query(kind, lineage.pattern, followed.conditions)
    return session.scalars(query, {**lineage.parameters, **followed.parameters, "limit": limit}).all()


def _home_branch(session: Session, project: Project, series: Series, span: tuple[int, int]) -> str | None:
    """Returns the default branch, unless the series has never run there."""
    if _newest(session, _tested, trunk_lineage(project.id).within(*span), Followed(series.id), 1):
        return project.trunk
    of_series = Result.series_id == series.id
    runs = select(Run).join(Result, Result.run_id == Run.id).where(of_series, Run.commit_id.is_not(None))
    latest = session.scalar(runs.order_by(Result.id.desc()).limit(1))
    return latest.branch if latest else project.trunk


def _steps(session: Session, followed: Followed, lineage: Lineage, page: Sequence[Commit]) -> list[Step]:
    past = lineage.before(page[-1].position)
    older = _newest(session, _settled, past, followed, WINDOW)
    # A drift can span a break of any length.
    last_good = _newest(session, _passed, past, followed, 1)
    commits = {commit.id: commit for commit in (*page, *older, *last_good)}
    reruns = grouped(followed.samples(session, commits), "commit_id")
    oldest_first = [representative(reruns[commit_id]) for commit_id in reversed(commits)]
    earlier, shown = oldest_first[: -len(page)], oldest_first[-len(page) :]
    changed, drifts, since_last_pass = {}, {}, []
    for sample in shown:
        changed[sample.id] = what_changed(earlier[-1] if earlier else None, sample)
        drifts[sample.id] = drift_of(earlier, sample)
        since_last_pass.append((last_pass(earlier), sample))
        if sample.settled:
            earlier.append(sample)
    records = {}
    # An acknowledgement is of a whole result, and need not be about this part.
    if not followed.part:
        drifts.update(model_drifts(session, since_last_pass))
        records = acknowledgements_for(session, [x for x in shown if x.broken or drifts[x.id]])
    return [
        Step(commit, x, reruns[commit.id], changed[x.id], drifts[x.id], records.get(x.id))
        for commit, x in zip(page, reversed(shown), strict=True)
    ]


def details_of(session: Session, timeline: Timeline) -> dict[int, tuple[str | None, Json | None]]:
    """Returns the branch and the statistics of each step's result, by its id."""
    shown = in_ids(Result.id, (step.sample.id for step in timeline.steps))
    if part := timeline.part:
        parts = select(Run.branch, Part).select_from(Result).join(Result.run).join(Part)
        found = session.execute(parts.where(shown, Part.name == part))
        return {row.result_id: (branch, stats_of(row)) for branch, row in found}
    # Reports are large, so one is read whole only if a part may stand for it.
    part_failed = exists().where(Part.result_id == Result.id, Part.status == "failed")
    whole = case((and_(part_failed, Result.report["shows"].as_string().is_(None)), Result.report))
    details = select(Result.id, Run.branch, report_key(Result.report, "stats"), whole).join(Result.run)
    return {
        result_id: (branch, headline_report(report)["stats"] if report else stats)
        for result_id, branch, stats, report in session.execute(details.where(shown))
    }


@lru_cache
def _break_query(lineage: Lineage, followed: Conditions) -> Select[int, int, int]:
    """Selects the positions of the last pass before the newest break, of its start, and of its fix."""
    position = Commit.position

    def first(order: SQLColumnExpression[int], *conditions: ColumnElement[bool]) -> ColumnElement[int]:
        found = lineage.commits(*conditions).with_only_columns(position).correlate_except(Commit)
        return found.order_by(None).order_by(order).limit(1).scalar_subquery()

    # The limits keep a planner from repeating one search inside the next.
    last_bad = lineage.results(followed.broken).with_only_columns(position).limit(1).subquery().c.position
    passed = followed.passes
    before = first(position.desc(), position < last_bad, *passed)
    after = first(position, position > last_bad, *passed)
    ends = select(func.coalesce(before, 0).label("good"), after.label("fixed")).select_from(last_bad.table)
    good, fixed = ends.limit(1).subquery().c
    first_bad = first(position, position > good, has_result(followed.broken))
    return select(good, first_bad, fixed)


@lru_cache
def _hashes_query(lineage: Lineage) -> Select[int, str]:
    """Selects the hashes of the lineage's commits, and of those at the positions `ends`."""
    ids = lineage.commits().limit(MAX_UNTESTED).with_only_columns(Commit.id).subquery().select()
    ends = select(Commit.id).where(
        Commit.project_id == int_parameter("project"), in_ids(Commit.position, "ends")
    )
    return select(Commit.position, Commit.sha).where(Commit.id.in_(ids.union(ends)))


def blame(session: Session, lineage: Lineage, followed: Followed) -> Blame:
    """Finds the series' newest break on the lineage, whether or not it was fixed. A crash is a break too."""
    query = _break_query(lineage.pattern, followed.conditions)
    found = session.execute(query, lineage.parameters | followed.parameters).first()
    good_at, bad_at, fixed_at = found or (0, 0, None)
    between = lineage.within(good_at + 1 if good_at else bad_at, bad_at - 1)
    given = {**between.parameters, "ends": [each for each in (good_at, bad_at, fixed_at) if each is not None]}
    shas = dict(session.execute(_hashes_query(between.pattern), given).all())
    untested = [shas[each] for each in sorted(shas, reverse=True) if good_at < each < bad_at]
    return Blame(shas.get(bad_at), shas.get(good_at), untested, shas.get(fixed_at or 0))


def drifted_at(session: Session, run: Run, series: Series) -> bool:
    """Whether the series' history shows a drift at the run's commit."""
    if run.commit is None:
        return False
    lineage = branch_lineage(session, run.project, run.project.trunk if run.commit.on_trunk else run.branch)
    return _steps(session, Followed(series.id), lineage, [run.commit])[0].drift is not None
