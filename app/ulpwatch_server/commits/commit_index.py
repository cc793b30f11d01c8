"""Stores each commit's position as runs arrive, so that a reader walks an index and never the whole graph."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, func, select, update
from sqlalchemy.orm import Session, aliased

from ulpwatch.client.git import COMMON_DEFAULT_BRANCHES
from ulpwatch_server.commits.lineage import (
    MOVES_ITS_BRANCH,
    Ancestry,
    GraphCommit,
    is_on_default_branch,
    trunk_lineage,
)
from ulpwatch_server.commits.order import Arrangement, Node, ancestors, arrange, guess_default, parents_first
from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.tables import UNPLACED, Commit, CommitParent, Project, Run

_PARENT = aliased(Commit)

_Rows = Sequence[Row[*tuple[Any, ...]]]


def lock_project(session: Session, project: Project) -> None:
    """Lets one writer order a project's commits at a time. SQLite has only one writer anyway."""
    session.flush()
    session.refresh(project, with_for_update={"key_share": True})


def index_run(session: Session, run: Run, replaces: Sequence[str]) -> None:
    """Gives positions to the commits that a run brought. The caller holds `lock_project`.

    Most runs repeat a commit, extend a branch or come a little late, and need not read the whole graph.
    """
    unplaced = Commit.project_id == run.project_id, Commit.position <= UNPLACED
    new = session.scalars(select(Commit).where(*unplaced)).all()
    if _abandon(session, run, replaces):
        placed = False
    elif new:
        placed = _append(session, run, new)
    else:
        placed = _moves_nothing(session, run) or _fast_forward(session, run)
    if not placed:
        reindex_commits(session, run.project)


def reindex_commits(session: Session, project: Project) -> None:
    """Orders all of a project's commits again. The caller holds `lock_project`."""
    everything = Commit.project_id == project.id
    tested = _tested(session, everything)
    project.guessed_branch = guess_default([branch for _, branch, pushed, *_ in tested if pushed])
    commits, (order, members, landed) = _arranged(session, project, everything, tested)
    positions = {sha: position for position, sha in enumerate(order, start=1)}
    moved = [
        {
            "id": commit_id,
            "position": positions[sha],
            "on_trunk": sha in members,
            "landed_run_id": landed.get(sha),
        }
        for commit_id, sha, _, *place in commits
        if place != [positions[sha], sha in members, landed.get(sha)]
    ]
    if moved:
        session.execute(update(Commit), moved)


def _tested(session: Session, which: ColumnElement[bool]) -> _Rows:
    """Returns the first run of these commits on each branch, oldest first."""
    was_pushed = Run.pull_request.is_(None) & MOVES_ITS_BRANCH
    return session.execute(
        select(Run.commit_id, Run.branch, was_pushed, func.min(Run.id), func.min(Run.created_at))
        .where(Run.commit_id.in_(select(Commit.id).where(which)))
        .group_by(Run.commit_id, Run.branch, was_pushed)
        .order_by(func.min(Run.created_at))
    ).all()


def _arranged(
    session: Session, project: Project, which: ColumnElement[bool], tested: _Rows
) -> tuple[_Rows, Arrangement]:
    """Returns these commits as they are stored, and their order as if there were no others."""
    trunk = project.trunk
    first_runs = {
        commit_id: run for commit_id, branch, pushed, run, _ in tested if pushed and branch == trunk
    }
    arrivals = {commit_id: moment.timestamp() for commit_id, *_, moment in reversed(tested)}
    columns = Commit.committed_at, Commit.position, Commit.on_trunk, Commit.landed_run_id
    commits = session.execute(select(Commit.id, Commit.sha, *columns).where(which)).all()
    parents = _parents_of(session, which)
    nodes = {
        sha: Node(parents.get(sha, ()), moment.timestamp() if moment else None, arrivals.get(commit_id))
        for commit_id, sha, moment, *_ in commits
    }
    pushes = {sha: first_runs[commit_id] for commit_id, sha, *_ in commits if commit_id in first_runs}
    return commits, arrange(nodes, pushes)


def index_migrated_commits(session: Session) -> None:
    """Orders the commits that a migration left without a position."""
    unplaced = select(Commit.id).where(Commit.project_id == Project.id, Commit.position == UNPLACED).exists()
    for project in session.scalars(select(Project).where(unplaced).order_by(Project.id)).all():
        lock_project(session, project)
        reindex_commits(session, project)


def set_default_branch(session: Session, project: Project, branch: str | None) -> None:
    lock_project(session, project)
    project.default_branch = branch
    reindex_commits(session, project)


def _parents_of(session: Session, which: ColumnElement[bool]) -> dict[str, list[str]]:
    """Returns the parents of those selected commits that have any, by hash."""
    first = session.execute(select(Commit.sha, Commit.parent_sha).where(which)).all()
    parents = {sha: [parent_sha] for sha, parent_sha in first if parent_sha}
    # Few commits are merges, so only those are joined.
    merged = select(Commit.sha, _PARENT.sha).join(CommitParent, CommitParent.commit_id == Commit.id)
    merged = merged.join(_PARENT, _PARENT.id == CommitParent.parent_id).where(which, CommitParent.number > 1)
    for sha, parent_sha in session.execute(merged.order_by(CommitParent.number)):
        parents[sha].append(parent_sha)
    return parents


def _abandon(session: Session, run: Run, replaces: Sequence[str]) -> bool:
    """Marks the branch's runs at the commits that a reset or force push removed. Returns whether any were."""
    if not (run.commit and replaces):
        return False
    on_branch = Run.branch == run.branch, Run.pull_request == run.pull_request, ~Run.abandoned
    tested = select(Commit.sha, Commit.id).join(Run, Run.commit_id == Commit.id)
    tested = tested.where(Run.project_id == run.project_id, *on_branch)
    if not (old_tips := session.scalars(tested.where(Commit.sha.in_(replaces))).all()):
        return False
    parents = _parents_of(session, Commit.project_id == run.project_id)
    kept = ancestors(parents, [run.commit.sha])
    lost: set[str] = set()
    for tip in set(old_tips):
        own = ancestors(parents, [tip], known=kept)
        # If the two never meet, the old tip may be an ancestor that a shallow clone could not link.
        if any(parent in kept for sha in own for parent in parents.get(sha, ())):
            lost |= own
    at_lost = in_ids(Run.commit_id, {commit_id for sha, commit_id in session.execute(tested) if sha in lost})
    marking = update(Run).where(*on_branch, at_lost).values(abandoned=True)
    session.execute(marking.execution_options(synchronize_session=False))
    return bool(lost)


def _moves_nothing(session: Session, run: Run) -> bool:
    """Whether a run that brings no new commit or link leaves the order as it is."""
    if run.commit is None:
        return True
    others = select(Run.branch, Run.pull_request).where(Run.commit_id == run.commit_id, Run.id != run.id)
    earlier = [*map(tuple, session.execute(others.where(MOVES_ITS_BRANCH)))]
    if (run.branch, run.pull_request) in earlier:
        return True
    if not _keeps_the_default(run):
        return False
    if earlier and not is_on_default_branch(run):
        return True
    return run.commit.on_trunk and _trunk_holds_from(session, run.project, run.commit)


def _trunk_holds_from(session: Session, project: Project, commit: Commit) -> bool:
    """Whether the trunk's path from one of its commits is as stored.

    A late run can change only the choice of a parent at a later merge, and the order of later chains.
    """
    later = (Commit.project_id == project.id) & (Commit.position >= commit.position)
    commits, (order, members, _) = _arranged(session, project, later, _tested(session, later))
    stored = sorted((each.position, each.sha) for each in commits if each.on_trunk)
    return [sha for sha in order if sha in members] == [sha for _, sha in stored]


def _append(session: Session, run: Run, new: Sequence[Commit]) -> bool:
    """Puts the new commits after all others and returns True, unless that would not be their place."""
    if any(commit.position != UNPLACED for commit in new):
        return False
    by_sha = {commit.sha: commit for commit in new}
    stated = _parents_of(session, in_ids(Commit.id, (commit.id for commit in new)))
    parents = {sha: [each for each in stated.get(sha, ()) if each in by_sha] for sha in by_sha}
    without_cycles = dict(parents)
    order = parents_first(without_cycles, lambda sha: sha)
    if without_cycles != parents:
        return False
    chain = _first_parents(run, new)
    has_merges = any(shas[1:] for shas in stated.values())
    if run.commit and not (chain and _extends_its_branch(session, run, chain, has_merges)):
        return False
    last = session.scalar(select(func.max(Commit.position)).where(Commit.project_id == run.project_id)) or 0
    for position, sha in enumerate(order, start=last + 1):
        by_sha[sha].position = position
    if chain and is_on_default_branch(run):
        _land(session, run, chain, Ancestry(session, [chain[0].id]).side if has_merges else chain)
    return True


def _fast_forward(session: Session, run: Run) -> bool:
    """Extends the trunk to a commit that has its place, as a merge queue does. Returns whether it could."""
    if not (is_on_default_branch(run) and run.commit and run.commit.committed_at):
        return False
    side = Ancestry(session, [run.commit.id]).side
    chain = _first_parents(
        run, session.scalars(select(Commit).where(in_ids(Commit.id, (x.id for x in side))))
    )
    if not (chain and chain[-1].parent_sha and _extends_its_branch(session, run, chain, has_merges=False)):
        return False
    _land(session, run, chain, side)
    return True


def _first_parents(run: Run, among: Iterable[Commit]) -> list[Commit]:
    """Returns the run's commit and its first parents, as far as they are among these."""
    left, chain = {commit.sha: commit for commit in among}, []
    sha = run.commit.sha if run.commit else None
    while sha in left:
        chain.append(left.pop(sha))
        sha = chain[-1].parent_sha
    return chain


def _land(session: Session, run: Run, chain: Sequence[Commit], side: Iterable[Commit | GraphCommit]) -> None:
    """Adds `chain` to the trunk. `side` has all that it brings to the default branch."""
    landing = in_ids(Commit.id, (each.id for each in side if each.landed_run_id is None))
    session.execute(update(Commit).where(landing).values(landed_run_id=run.id))
    for commit in chain:
        commit.on_trunk = True


def _extends_its_branch(session: Session, run: Run, chain: Sequence[Commit], has_merges: bool) -> bool:
    """`chain` is the run's commit and those of its first parents that the branch lacks."""
    joins_at = chain[-1].parent_sha
    on_branch = [Run.project_id == run.project_id, Run.branch == run.branch, Run.id != run.id]
    if is_on_default_branch(run) and (joins_at or has_merges):
        tip = trunk_lineage(run.project_id).newest(session)
        if tip is None or tip.sha != joins_at:
            return False
        on_branch = [Run.commit_id == tip.id]
    times = select(func.max(func.coalesce(Commit.committed_at, Run.created_at))).select_from(Run)
    latest = session.scalar(times.join(Run.commit).where(*on_branch))
    return _keeps_the_default(run) and (latest is None or latest < (chain[0].committed_at or run.created_at))


def _keeps_the_default(run: Run) -> bool:
    """Whether the run cannot change which branch is guessed to be the default."""
    project = run.project
    if project.default_branch or run.pull_request or run.branch == project.guessed_branch:
        return True
    return project.guessed_branch in COMMON_DEFAULT_BRANCHES and run.branch not in COMMON_DEFAULT_BRANCHES
