"""What runs say of commits."""

import re
from itertools import pairwise

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from ulpwatch.jsonable import Json
from ulpwatch_server.database import insert_missing
from ulpwatch_server.projects.models import OUTDATED, UNPLACED, Commit, CommitParent, Project
from ulpwatch_server.runs.schemas import RunIn

_ABBREVIATED = re.compile(r"[0-9a-f]{7,39}")
_FULL = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def record_commits(session: Session, project: Project, run: RunIn) -> tuple[Commit | None, Commit | None]:
    """Adds to what is known of the graph, and overwrites none of it. Returns `commit` and `builds_on`."""
    chain, graph = [run.commit, *(run.ancestors or [])] if run.commit else [], run.parents or {}
    named = [*chain, *graph, *(sha for shas in graph.values() for sha in shas)]
    commits = _ensure_commits(session, project, [*named, run.builds_on] if run.builds_on else named)
    edges: list[Json] = []
    for sha, shas in graph.items():
        commit, parents = commits[sha], [commits[parent] for parent in shas]
        first = parents[0].sha if parents else None
        # At the edge of a shallow clone git lists no parents, so having none is never final.
        if commit.parent_sha is None or (commit.parent_sha == first and not commit.parents_known):
            commit.parents_known = True
            edges += _link(commit, parents)
    for commit, parent in pairwise(dict.fromkeys(commits[sha] for sha in chain)):
        if commit.parent_sha is None:
            edges += _link(commit, [parent])
    tested = commits[run.commit] if run.commit else None
    if tested and run.committed_at and not tested.committed_at:
        tested.committed_at = run.committed_at
        _outdate(tested)
    insert_missing(session, CommitParent, edges)
    return tested, commits[run.builds_on] if run.builds_on else None


def _ensure_commits(session: Session, project: Project, stated: list[str]) -> dict[str, Commit]:
    """By the name that was stated."""
    if not stated:
        return {}
    full = dict(zip(stated, _spelt_out(session, project, stated), strict=True))
    names = sorted(set(full.values()))
    insert_missing(session, Commit, [{"project_id": project.id, "sha": name} for name in names])
    rows = session.scalars(select(Commit).where(Commit.project_id == project.id, Commit.sha.in_(names)))
    by_sha = {commit.sha: commit for commit in rows}
    return {sha: by_sha[name] for sha, name in full.items()}


def _link(commit: Commit, parents: list[Commit]) -> list[Json]:
    """Returns the rows of those parents that are news."""
    rows = [
        {"commit_id": commit.id, "number": number, "parent_id": parent.id}
        for number, parent in enumerate(parents, start=1)
        if number > 1 or commit.parent_sha is None
    ]
    if rows:
        commit.parent_sha = parents[0].sha
        _outdate(commit)
    return rows


def _outdate(commit: Commit) -> None:
    if commit.position != UNPLACED:
        commit.position = OUTDATED


def _spelt_out(session: Session, project: Project, stated: list[str]) -> list[str]:
    """An abbreviation and the only full hash that starts with it are one commit, whichever came first."""
    shas = select(Commit.sha).where(Commit.project_id == project.id)
    stored = set(filter(_ABBREVIATED.fullmatch, session.scalars(shas.where(func.length(Commit.sha) < 40))))
    short = stored.union(filter(_ABBREVIATED.fullmatch, stated))
    if not short:
        return stated
    known = set(session.scalars(shas))
    full_of = _completions(short, {sha for sha in known.union(stated) if _FULL.fullmatch(sha)})
    for abbreviation in sorted(stored.intersection(full_of)):
        if (full := full_of[abbreviation]) not in known:
            known.add(full)
            for column in (Commit.sha, Commit.parent_sha):
                named = Commit.project_id == project.id, column == abbreviation
                session.execute(update(Commit).where(*named).values({column: full}))
    return [full_of.get(sha, sha) for sha in stated]


def _completions(abbreviations: set[str], full: set[str]) -> dict[str, str]:
    matches: dict[str, list[str]] = {}
    for length in {len(abbreviation) for abbreviation in abbreviations}:
        for sha in full:
            if sha[:length] in abbreviations:
                matches.setdefault(sha[:length], []).append(sha)
    return {abbreviation: shas[0] for abbreviation, shas in matches.items() if len(shas) == 1}
