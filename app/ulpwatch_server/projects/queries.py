from collections.abc import Collection, Sequence
from difflib import get_close_matches

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch_server.database import insert_missing
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.projects.models import Project, Series
from ulpwatch_server.web import Paging

_NAMES_PER_QUERY = 5000


def find_project(session: Session, name: str) -> Project | None:
    return session.scalar(select(Project).where(Project.name == name)) if name.isprintable() else None


def get_project(session: Session, name: str) -> Project:
    project = find_project(session, name)
    if project is None:
        raise NotFoundError(f"There is no project {name!r}.")
    return project


def all_projects(session: Session, visible: ColumnElement[bool]) -> Sequence[Project]:
    return session.scalars(select(Project).where(visible).order_by(Project.name)).all()


def list_projects(session: Session, visible: ColumnElement[bool], paging: Paging) -> Sequence[Project]:
    query = select(Project).where(visible, Project.id > (paging.cursor or 0))
    return session.scalars(query.order_by(Project.id).limit(paging.limit + 1)).all()


def ensure_project(session: Session, name: str) -> Project:
    insert_missing(session, Project, [{"name": name}])
    return get_project(session, name)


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


def list_series(
    session: Session, project: Project, search: str | None, device: str | None, paging: Paging
) -> Sequence[Series]:
    query = select(Series).where(Series.project_id == project.id, Series.id > (paging.cursor or 0))
    if search:
        query = query.where(Series.name.icontains(search, autoescape=True))
    if device:
        query = query.where(Series.device == device)
    return session.scalars(query.order_by(Series.id).limit(paging.limit + 1)).all()


def get_series(session: Session, project: Project, name: str, device: str | None) -> Series:
    """`device` may be left out where there is only one."""
    query = select(Series).where(Series.project_id == project.id, Series.name == name)
    by_device = {series.device: series for series in session.scalars(query.order_by(Series.device))}
    if not by_device:
        raise NotFoundError(
            f"Project {project.name} has no case {name!r:.200}.{_hint(session, project, name)}"
        )
    devices = ", ".join(by_device)
    if not device and len(by_device) > 1:
        raise InputError(f"{name} has run on several devices, so name one of: {devices}", "device")
    if device and device not in by_device:
        raise NotFoundError(f"{name} has not run on the device {device!r:.200}, only on: {devices}.")
    return by_device[device or devices]


def _hint(session: Session, project: Project, name: str) -> str:
    """The points of a sweep that was named without its brackets, or else the nearest spellings."""
    names = select(Series.name).where(Series.project_id == project.id).distinct().order_by(Series.name)
    likely = session.scalars(names.where(Series.name.istartswith(name[:200], autoescape=True)).limit(3)).all()
    likely = likely or get_close_matches(name[:200], session.scalars(names.limit(_NAMES_PER_QUERY)).all())
    return f" Did you mean {' or '.join(map(repr, likely))}?" if likely else ""
