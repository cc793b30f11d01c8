"""The branches that a project's pages offer, and the one that they open on."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ulpwatch_server.comparing import COMPARE
from ulpwatch_server.history.lines import branch_line
from ulpwatch_server.history.order import guess_default
from ulpwatch_server.projects.models import Project
from ulpwatch_server.runs.models import Run

_BRANCHES_OFFERED = 50


def recent_branches(session: Session, project: Project) -> list[str | None]:
    """The one with the latest run first."""
    names = select(Run.branch).where(Run.project_id == project.id).group_by(Run.branch)
    return [*session.scalars(names.order_by(func.max(Run.id).desc()).limit(_BRANCHES_OFFERED))]


def home_branch(session: Session, project: Project) -> str | None:
    """History guesses the default branch from runs with commits, which a project may not have."""
    if project.trunk is not None or branch_line(session, project, None).newest(session):
        return project.trunk
    names = recent_branches(session, project)
    # Files that were dropped on the Compare page say nothing of the project's health.
    return guess_default([name for name in names if name != COMPARE] or names)
