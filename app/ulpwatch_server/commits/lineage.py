"""Walks the commit graph, and turns the way to a commit into SQL.

- The trunk is the path that the default branch took. Commits of other branches are side commits.
- A commit's position is its place in the order of its project's commits, oldest first.
- A commit has landed once the default branch contains it.
- A lineage is the commits that lead up to one commit, or to a branch's tip, along first parents.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

from sqlalchemy import ColumnElement, Select, and_, false, func, select, true
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.commits.order import ancestors
from ulpwatch_server.db.engine import MAX_ID, in_ids, int_parameter
from ulpwatch_server.db.tables import OUTDATED, Commit, CommitParent, Project, Result, Run

# A series with this many results fills a page of history long before the commits run out.
_SHORT_SERIES = 200
_ANY_RUN = true()
_NAMED_BOUNDS: dict[str, Any] = {
    "side": "side",
    **{name: int_parameter(name) for name in ("project", "bottom", "top", "trunk_top")},
}
# A condition on runs. A rerun says nothing of where its branch is now.
MOVES_ITS_BRANCH = and_(Run.rerun_of.is_(None), ~Run.abandoned)


@dataclass
class GraphCommit:
    """A commit's place in the graph."""

    id: int
    position: int
    on_trunk: bool
    landed_run_id: int | None
    parents_known: bool
    # In git's order. They are left out on the trunk, where the walk ends.
    parents: list[int] = field(default_factory=list)
    # The position of the newest commit of the trunk that it contains, or 0 if none is known.
    fork: int = 0


class Ancestry:
    """The graph from some commits back to the trunk, through all parents."""

    def __init__(self, session: Session, commit_ids: Collection[int]) -> None:
        # By id, parents first.
        self.links = _read_links(session, commit_ids) if commit_ids else {}
        self._parents = {link.id: link.parents for link in self.links.values()}

    @property
    def side(self) -> list[GraphCommit]:
        """The commits that are off the trunk."""
        return [link for link in self.links.values() if not link.on_trunk]

    def contained_in(self, commit_ids: Iterable[int]) -> set[int]:
        """Returns these commits and their ancestors."""
        return ancestors(self._parents, commit_ids)

    def containing(self, commit_id: int) -> set[int]:
        """Returns the commit's descendants."""
        found = {commit_id}
        for link in self.side:
            if found.intersection(link.parents):
                found.add(link.id)
        return found - {commit_id}

    def merge_bases(self, run_id: int) -> list[GraphCommit]:
        """Returns the merge bases with the default branch, ignoring branches that it merged after that run.

        After a criss-cross merge there are several, and the first has the most of the trunk.
        """
        if not (on_trunk := [link for link in self.links.values() if link.on_trunk]):
            return []
        fork = on_trunk[-1]
        merged = [link for link in self.side if (link.landed_run_id or run_id) < run_id]
        superseded = self.contained_in(parent for link in merged for parent in link.parents)
        outside_fork = (
            link
            for link in merged
            if link.fork == fork.position or (link.landed_run_id or 0) > (fork.landed_run_id or 0)
        )
        bases = (link for link in (fork, *outside_fork) if link.id not in superseded)
        return sorted(bases, key=lambda link: (link.fork, link.position), reverse=True)


@dataclass(frozen=True)
class Lineage:
    """The `side` commits, and then the trunk from the position `fork` down."""

    project_id: int
    side: frozenset[int] = frozenset()
    fork: int | None = None
    # The bounds of its commits' positions.
    top: int = MAX_ID
    bottom: int = OUTDATED
    # A condition on a run and its commit: whether the run's results count.
    runs: ColumnElement[bool] = _ANY_RUN
    # The position of a commit of the trunk, newer than `fork`, that its tip has merged.
    merged: int | None = None
    is_pattern: bool = False

    @property
    def pattern(self) -> "Lineage":
        """Stands for every lineage with the same SQL. Run its statements with this one's `parameters`."""
        side, fork = frozenset([0] if self.side else []), None if self.fork is None else 0
        return Lineage(0, side, fork, runs=self.runs, is_pattern=True)

    @property
    def parameters(self) -> dict[str, Any]:
        trunk_top = min(self.top, self.fork or 0)
        bounds = {"bottom": self.bottom, "top": self.top, "trunk_top": trunk_top}
        return {"project": self.project_id, "side": sorted(self.side), **bounds}

    def before(self, position: int) -> Self:
        return replace(self, top=min(self.top, position - 1), merged=None)

    def within(self, bottom: int, top: int) -> Self:
        return replace(self, bottom=max(self.bottom, bottom), top=min(self.top, top))

    def commits(self, *conditions: ColumnElement[bool]) -> Select[Commit]:
        """Selects its commits, newest first."""
        return select(Commit).where(*self._members(), *conditions).order_by(Commit.position.desc())

    def results(self, *conditions: ColumnElement[bool]) -> Select[Commit]:
        """Selects the commit of each such result, newest first.

        For rare results it is quicker than `commits`.
        """
        # Each `+ 0` hides an index, so that a query planner starts from the results.
        joined = select(Commit).select_from(Result).join(Run, Run.id == Result.run_id + 0)
        joined = joined.join(Commit, Commit.id == Run.commit_id + 0)
        return joined.where(*self._members(), self.runs, *conditions).order_by((Commit.position + 0).desc())

    def _members(self) -> tuple[ColumnElement[bool], ...]:
        trunk = false() if self.fork is None else and_(Commit.on_trunk)
        given = _NAMED_BOUNDS if self.is_pattern else self.parameters
        # Where one upper bound will do there is no other, since SQLite seeks by only one of two.
        member, top = trunk, given["trunk_top"]
        if self.side:
            member, top = in_ids(Commit.id, given["side"]) | (trunk & (Commit.position <= top)), given["top"]
        return Commit.project_id == given["project"], Commit.position.between(given["bottom"], top), member

    def newest(self, session: Session, *conditions: ColumnElement[bool]) -> Commit | None:
        return session.scalar(self.commits(*conditions).limit(1))


def trunk_lineage(project_id: int) -> Lineage:
    return Lineage(project_id, fork=MAX_ID)


def branch_lineage(session: Session, project: Project, branch: str | None) -> Lineage:
    """A `branch` of None stands for the runs that name no branch."""
    if branch == project.trunk:
        return trunk_lineage(project.id)
    tested = select(Run.commit_id).where(Run.project_id == project.id, Run.branch == branch, MOVES_ITS_BRANCH)
    return _lineage_to(session, project.id, {commit_id for commit_id in session.scalars(tested) if commit_id})


def commit_lineage(session: Session, commit: Commit) -> Lineage:
    """The lineage includes the commit itself."""
    if commit.on_trunk:
        return Lineage(commit.project_id, fork=commit.position, top=commit.position)
    return _lineage_to(session, commit.project_id, {commit.id})


def is_on_default_branch(run: Run) -> bool:
    """The name is not enough, since a fork's pull request may come from a branch of the same name."""
    return run.pull_request is None and run.branch == run.project.trunk


def on_default_branch(project: Project) -> ColumnElement[bool]:
    """`is_on_default_branch` as a condition on runs."""
    return and_(Run.pull_request.is_(None), Run.branch == project.trunk)


def has_result(
    *conditions: ColumnElement[bool], of_run: ColumnElement[bool] = _ANY_RUN
) -> ColumnElement[bool]:
    """A condition on commits: one of its runs has such a result.

    It is nested, not joined, so that no query planner starts from all the results of a series.
    """
    result = (
        select(Result.run_id).where(Result.run_id == Run.id, *conditions).correlate_except(Result).exists()
    )
    runs = select(Run.id).where(Run.commit_id == Commit.id, of_run, result)
    # PostgreSQL turns EXISTS into a join, and then tries every run before it looks at the newest commit.
    return runs.correlate_except(Run).limit(1).scalar_subquery().is_not(None)


@cache
def _span_query() -> Select[int, int, int]:
    own = select(Result.run_id).where(Result.series_id == int_parameter("series"))
    runs = own.limit(_SHORT_SERIES).subquery()
    commits = runs.join(Run, Run.id == runs.c.run_id).outerjoin(Commit, Commit.id == Run.commit_id)
    return select(func.count(), func.min(Commit.position), func.max(Commit.position)).select_from(commits)


def span_of(session: Session, series_id: int) -> tuple[int, int]:
    """Returns the positions between which a series ran, so that a short history need not try every commit."""
    count, bottom, top = session.execute(_span_query(), {"series": series_id}).one()
    return (bottom or 0, top or 0) if count < _SHORT_SERIES else (OUTDATED, MAX_ID)


def _lineage_to(session: Session, project_id: int, tips: Collection[int]) -> Lineage:
    """Leaves out a rebased tip: one that shares an ancestor with a newer tip, and is not its ancestor."""
    links = Ancestry(session, tips).links
    if not (ordered := [link for link in reversed(links.values()) if link.id in tips]):
        return Lineage(project_id, top=0)
    side: set[int] = set()
    seen: set[int] = set()
    fork = None
    for tip in ordered:
        chain = []
        link: GraphCommit | None = tip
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
    return Lineage(project_id, frozenset(side), fork, ordered[0].position, merged=merged)


@cache
def _links_query() -> Select[*tuple[Any, ...]]:
    walk = select(Commit.id, Commit.on_trunk).where(in_ids(Commit.id, "tips")).cte(recursive=True)
    parent, edge = aliased(Commit), aliased(CommitParent)
    step = select(parent.id, parent.on_trunk).where(
        edge.commit_id == walk.c.id, parent.id == edge.parent_id, ~walk.c.on_trunk
    )
    columns = Commit.id, Commit.position, Commit.on_trunk, Commit.landed_run_id, Commit.parents_known
    return (
        select(CommitParent.parent_id, *columns)
        .select_from(Commit)
        .outerjoin(CommitParent, (CommitParent.commit_id == Commit.id) & ~Commit.on_trunk)
        # UNION drops a row that it has met, which ends a cycle.
        .where(Commit.id.in_(select(walk.union(step).c.id)))
        .order_by(Commit.position, CommitParent.number)
    )


def _read_links(session: Session, commit_ids: Collection[int]) -> dict[int, GraphCommit]:
    rows = session.execute(_links_query(), {"tips": sorted(commit_ids)})
    links: dict[int, GraphCommit] = {}
    for parent_id, commit_id, position, on_trunk, landed_run_id, parents_known in rows:
        new = GraphCommit(
            commit_id, position, on_trunk, landed_run_id, parents_known, fork=position * on_trunk
        )
        link = links.setdefault(commit_id, new)
        # A parent that comes later is where a cycle was cut.
        if parent_id in links and parent_id != commit_id:
            link.parents.append(parent_id)
            link.fork = max(link.fork, links[parent_id].fork)
    return links
