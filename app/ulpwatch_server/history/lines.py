"""A line is the commits that lead up to one, or to a branch's tip."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from sqlalchemy import ColumnElement, Select, and_, false, func, select, true
from sqlalchemy.orm import Session

from ulpwatch_server.database import MAX_ID, among
from ulpwatch_server.history.ancestry import Ancestry, Link
from ulpwatch_server.projects.models import OUTDATED, Commit, Project, Series
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run

# In results. More than these fill a page of history long before the commits run out.
_SHORT_SERIES = 200
ANY_RUN = true()
# Of a run. A rerun says nothing of where its branch is now.
MOVES_ITS_BRANCH = and_(Run.rerun_of.is_(None), ~Run.abandoned)


def is_on_default_branch(run: Run) -> bool:
    """A fork's pull request may come from a branch of the same name."""
    return run.pull_request is None and run.branch == run.project.trunk


def on_default_branch(project: Project) -> ColumnElement[bool]:
    """The same in SQL."""
    return and_(Run.pull_request.is_(None), Run.branch == project.trunk)


def has_result(
    *conditions: ColumnElement[bool], of_run: ColumnElement[bool] = ANY_RUN
) -> ColumnElement[bool]:
    """Of a commit. Nested, not joined, so that no planner starts from all the results of a series."""
    result = (
        select(Result.run_id).where(Result.run_id == Run.id, *conditions).correlate_except(Result).exists()
    )
    runs = select(Run.id).where(Run.commit_id == Commit.id, of_run, result)
    # PostgreSQL turns EXISTS into a join, and then tries every run before it looks at the newest commit.
    return runs.correlate_except(Run).limit(1).scalar_subquery().is_not(None)


def ran_in(run_ids: Collection[int]) -> ColumnElement[bool]:
    """Of a result, for each series in turn: one seek, whether it is in all of these runs or long retired."""
    # The sum keeps a planner from seeking once for each run.
    among_them = Result.run_id >= min(run_ids, default=MAX_ID), among(Result.run_id + 0, run_ids)
    return and_(Result.series_id == Series.id, *among_them)


@dataclass(frozen=True)
class Line:
    """Some first parents off the trunk, then the trunk from the position `fork` down."""

    project_id: int
    side: frozenset[int] = frozenset()
    fork: int | None = None
    # No commit of the line has a higher position.
    top: int = MAX_ID
    bottom: int = OUTDATED
    # Of a run and its commit: whether its results count.
    runs: ColumnElement[bool] = ANY_RUN
    # The position of a commit of the trunk, newer than `fork`, that its tip has merged.
    merged: int | None = None

    def before(self, position: int) -> Self:
        return replace(self, top=min(self.top, position - 1), merged=None)

    def within(self, bottom: int, top: int) -> Self:
        return replace(self, bottom=max(self.bottom, bottom), top=min(self.top, top))

    def commits(self, *conditions: ColumnElement[bool]) -> Select[Commit]:
        """Newest first."""
        return select(Commit).where(*self._members(), *conditions).order_by(Commit.position.desc())

    def results(self, *conditions: ColumnElement[bool]) -> Select[Commit]:
        """The commit of each such result, newest first. For rare results, it is quicker than `commits`."""
        # The sums make a planner start from the results.
        joined = select(Commit).select_from(Result).join(Run, Run.id == Result.run_id + 0)
        joined = joined.join(Commit, Commit.id == Run.commit_id + 0)
        return joined.where(*self._members(), self.runs, *conditions).order_by((Commit.position + 0).desc())

    def _members(self) -> tuple[ColumnElement[bool], ...]:
        trunk = false() if self.fork is None else and_(Commit.on_trunk)
        # Where one upper bound will do there is no other, since SQLite seeks by only one of two.
        member, top = trunk, min(self.top, self.fork or 0)
        if self.side:
            member, top = among(Commit.id, self.side) | (trunk & (Commit.position <= top)), self.top
        return Commit.project_id == self.project_id, Commit.position.between(self.bottom, top), member

    def newest(self, session: Session, *conditions: ColumnElement[bool]) -> Commit | None:
        return session.scalar(self.commits(*conditions).limit(1))


def span_of(session: Session, series_id: int) -> tuple[int, int]:
    """The positions between which a series ran. Without them, a short history would try every commit."""
    runs = select(Result.run_id).where(Result.series_id == series_id).limit(_SHORT_SERIES).subquery()
    commits = runs.join(Run, Run.id == runs.c.run_id).outerjoin(Commit, Commit.id == Run.commit_id)
    ends = select(func.count(), func.min(Commit.position), func.max(Commit.position)).select_from(commits)
    count, bottom, top = session.execute(ends).one()
    return (bottom or 0, top or 0) if count < _SHORT_SERIES else (OUTDATED, MAX_ID)


def trunk_line(project_id: int) -> Line:
    return Line(project_id, fork=MAX_ID)


def branch_line(session: Session, project: Project, branch: str | None) -> Line:
    """None stands for the runs that name no branch."""
    if branch == project.trunk:
        return trunk_line(project.id)
    tested = select(Run.commit_id).where(Run.project_id == project.id, Run.branch == branch, MOVES_ITS_BRANCH)
    return _line_to(session, project.id, {commit_id for commit_id in session.scalars(tested) if commit_id})


def commit_line(session: Session, commit: Commit) -> Line:
    """With the commit itself."""
    if commit.on_trunk:
        return Line(commit.project_id, fork=commit.position, top=commit.position)
    return _line_to(session, commit.project_id, {commit.id})


def _line_to(session: Session, project_id: int, tips: Collection[int]) -> Line:
    """An older tip that shares an ancestor with a newer one, and is not one itself, was rebased away."""
    links = Ancestry(session, tips).links
    if not (ordered := [link for link in reversed(links.values()) if link.id in tips]):
        return Line(project_id, top=0)
    side: set[int] = set()
    seen: set[int] = set()
    fork = None
    for tip in ordered:
        chain = []
        link: Link | None = tip
        while link and not link.on_trunk and link.id not in seen:
            seen.add(link.id)
            chain.append(link.id)
            link = links[link.parents[0]] if link.parents else None
        if link is None:
            side.update(chain)
        elif link.on_trunk and fork is None:
            side.update(chain)
            fork = link.position
    merged = ordered[0].fork if ordered[0].fork > (fork or 0) else None
    return Line(project_id, frozenset(side), fork, ordered[0].position, merged=merged)
