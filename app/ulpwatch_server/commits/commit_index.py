"""Stores each commit's position as runs arrive, so that a reader walks an index and never the whole graph."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session, aliased

from ulpwatch.client.git import COMMON_DEFAULT_BRANCHES
from ulpwatch_server.commits.lineage import MOVES_ITS_BRANCH, Ancestry, is_on_default_branch, trunk_lineage
from ulpwatch_server.commits.order import Node, ancestors, arrange, guess_default, parents_first
from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.tables import UNPLACED, Commit, CommitParent, Project, Run

_PARENT = aliased(Commit)


def lock_project(session: Session, project: Project) -> None:
    """Lets one writer order a project's commits at a time. SQLite has only one writer anyway."""
    session.flush()
    session.refresh(project, with_for_update={"key_share": True})


def index_run(session: Session, run: Run, replaces: Sequence[str]) -> None:
    """Gives positions to the commits that a run brought. The caller holds `lock_project`.

    Most runs repeat a commit or extend a branch, and need no reading of the project's graph.
    """
    unplaced = Commit.project_id == run.project_id, Commit.position <= UNPLACED
    new = session.scalars(select(Commit).where(*unplaced)).all()
    abandoned_any = _abandon(session, run, replaces)
    if abandoned_any or not (_append(session, run, new) if new else _is_repeat(session, run)):
        reindex_commits(session, run.project)


def reindex_commits(session: Session, project: Project) -> None:
    """Orders all of a project's commits again. The caller holds `lock_project`."""
    was_pushed = Run.pull_request.is_(None) & MOVES_ITS_BRANCH
    tested = session.execute(
        select(Run.commit_id, Run.branch, was_pushed, func.min(Run.id), func.min(Run.created_at))
        .where(Run.project_id == project.id, Run.commit_id.is_not(None))
        .group_by(Run.commit_id, Run.branch, was_pushed)
        .order_by(func.min(Run.created_at))
    ).all()
    project.guessed_branch = guess_default([branch for _, branch, pushed, *_ in tested if pushed])
    trunk = project.trunk
    first_runs = {
        commit_id: run for commit_id, branch, pushed, run, _ in tested if pushed and branch == trunk
    }
    arrivals = {commit_id: moment.timestamp() for commit_id, *_, moment in reversed(tested)}
    columns = (
        Commit.id,
        Commit.sha,
        Commit.committed_at,
        Commit.position,
        Commit.on_trunk,
        Commit.landed_run_id,
    )
    commits = session.execute(select(*columns).where(Commit.project_id == project.id)).all()
    parents = _parents_of(session, Commit.project_id == project.id)
    nodes = {
        sha: Node(parents.get(sha, ()), moment.timestamp() if moment else None, arrivals.get(commit_id))
        for commit_id, sha, moment, *_ in commits
    }
    pushes = {sha: first_runs[commit_id] for commit_id, sha, *_ in commits if commit_id in first_runs}
    order, members, landed = arrange(nodes, pushes)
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


def _is_repeat(session: Session, run: Run) -> bool:
    if run.commit is None:
        return True
    others = select(Run.branch, Run.pull_request).where(Run.commit_id == run.commit_id, Run.id != run.id)
    return (run.branch, run.pull_request) in map(tuple, session.execute(others.where(MOVES_ITS_BRANCH)))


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
    chain = []
    sha = run.commit.sha if run.commit else None
    while sha in by_sha:
        chain.append(by_sha[sha])
        sha = chain[-1].parent_sha
    has_merges = any(shas[1:] for shas in stated.values())
    if run.commit and not (chain and _extends_its_branch(session, run, chain, has_merges)):
        return False
    last = session.scalar(select(func.max(Commit.position)).where(Commit.project_id == run.project_id)) or 0
    for position, sha in enumerate(order, start=last + 1):
        by_sha[sha].position = position
    if chain and is_on_default_branch(run):
        side = Ancestry(session, [chain[0].id]).side if has_merges else chain
        landing = in_ids(Commit.id, (each.id for each in side if each.landed_run_id is None))
        session.execute(update(Commit).where(landing).values(landed_run_id=run.id))
        for commit in chain:
            commit.on_trunk = True
    return True


def _extends_its_branch(session: Session, run: Run, chain: Sequence[Commit], has_merges: bool) -> bool:
    """`chain` is the run's commit and its new first parents."""
    joins_at = chain[-1].parent_sha
    if is_on_default_branch(run) and (joins_at or has_merges):
        tip = trunk_lineage(run.project_id).newest(session)
        if tip is None or tip.sha != joins_at:
            return False
    on_branch = Run.project_id == run.project_id, Run.branch == run.branch, Run.id != run.id
    times = select(func.max(func.coalesce(Commit.committed_at, Run.created_at))).select_from(Run)
    latest = session.scalar(times.join(Run.commit).where(*on_branch))
    return _keeps_the_default(run) and (latest is None or latest < (chain[0].committed_at or run.created_at))


def _keeps_the_default(run: Run) -> bool:
    """Whether the run cannot change which branch is guessed to be the default."""
    project = run.project
    if project.default_branch or run.pull_request or run.branch == project.guessed_branch:
        return True
    return project.guessed_branch in COMMON_DEFAULT_BRANCHES and run.branch not in COMMON_DEFAULT_BRANCHES
