from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import zip_longest

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.database import insert_missing
from app.problems import NotFoundError
from app.projects.models import Commit, Project, Series

_NAMES_PER_QUERY = 5000


def find_project(session: Session, name: str) -> Project | None:
    return session.scalar(select(Project).where(Project.name == name)) if name.isprintable() else None


def get_project(session: Session, name: str) -> Project:
    project = find_project(session, name)
    if project is None:
        raise NotFoundError(f"There is no project {name!r}.")
    return project


def all_projects(session: Session) -> Sequence[Project]:
    return session.scalars(select(Project).order_by(Project.name)).all()


def ensure_project(session: Session, name: str) -> Project:
    insert_missing(session, Project, [{"name": name}])
    return get_project(session, name)


def record_commit(
    session: Session, project: Project, sha: str, ancestors: Sequence[str], committed_at: datetime | None
) -> Commit:
    """Adds to what is known of a commit and its first parents, and overwrites none of it."""
    chain = list(dict.fromkeys([sha, *ancestors]))
    parents = dict(zip_longest(chain, chain[1:]))
    insert_missing(session, Commit, [{"project_id": project.id, "sha": name} for name in sorted(chain)])
    rows = session.scalars(select(Commit).where(Commit.project_id == project.id, Commit.sha.in_(chain)))
    commits = {commit.sha: commit for commit in rows}
    for commit in commits.values():
        commit.parent_sha = commit.parent_sha or parents[commit.sha]
    commits[sha].committed_at = commits[sha].committed_at or committed_at
    return commits[sha]


def ensure_series(
    session: Session, project: Project, keys: Collection[tuple[str, str]]
) -> dict[tuple[str, str], int]:
    """The id of each (name, device)."""
    rows = [{"project_id": project.id, "name": name, "device": device} for name, device in sorted(keys)]
    insert_missing(session, Series, rows)
    ids: dict[tuple[str, str], int] = {}
    for first in range(0, len(rows), _NAMES_PER_QUERY):
        names = [row["name"] for row in rows[first : first + _NAMES_PER_QUERY]]
        found = session.scalars(select(Series).where(Series.project_id == project.id, Series.name.in_(names)))
        ids |= {(series.name, series.device): series.id for series in found}
    return ids
