"""The API's routes for projects, their JSON, and the status badge."""

from collections.abc import Sequence
from html import escape
from typing import Annotated, Self

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch.validation import Label, Model
from ulpwatch_server.auth.callers import CallerDep, ForbiddenError
from ulpwatch_server.commits.commit_index import set_default_branch
from ulpwatch_server.db.lookups import get_project
from ulpwatch_server.db.tables import Project, Series
from ulpwatch_server.history.state import home_branch, recent_on_branch, states_of
from ulpwatch_server.notifications.addresses import Urls, identify, set_addresses
from ulpwatch_server.projects.health import Health
from ulpwatch_server.web.dependencies import (
    BaseUrl,
    Page,
    Paging,
    PagingDep,
    QueryText,
    ServiceDep,
    SessionDep,
    non_json_response,
)
from ulpwatch_server.web.request_limits import write_router

_SVG = "image/svg+xml"
_GREY = "#5a6574"
# Only a pass is green. White text has a contrast of at least 4.5 on each.
_BADGE_STYLES = {
    "passed": ("passed", "#1a7f37"),
    "failed": ("failed", "#c62d20"),
    "error": ("error", "#9a5b00"),
    "queued": ("queued", "#1559b7"),
    "running": ("running", "#1559b7"),
    "cancelled": ("cancelled", _GREY),
    "incomplete": ("incomplete", "#9a5b00"),
    None: ("no runs", _GREY),
}
_LONGEST_LABEL = 40
_CHARACTER_WIDTH = 7
_MARGIN = 6

reads = APIRouter()
writes = write_router()


class ProjectIn(Model):
    model_config = ConfigDict(defer_build=False)

    default_branch: Label | None = Field(None, description="Null has it guessed again.")
    public: StrictBool = Field(False, description="Whether anyone may read it, with no token.")
    notify: Urls = Field(
        default_factory=list,
        description="Apprise URLs that hear of the default branch's changes. Only for the service's admin.",
    )


class ProjectOut(BaseModel):
    name: str
    default_branch: str | None = Field(description="As stated, or else as guessed from the runs.")
    public: bool
    url: str

    @classmethod
    def of(cls, project: Project, base_url: str) -> Self:
        url = f"{base_url}/projects/{project.name}"
        return cls(name=project.name, default_branch=project.trunk, public=project.public, url=url)


class SeriesOut(BaseModel):
    name: str
    device: str


@reads.get("/projects")
def read_projects(
    session: SessionDep, caller: CallerDep, paging: PagingDep, base_url: BaseUrl
) -> Page[ProjectOut]:
    """Projects, oldest first."""
    projects, cursor = paging.split(_list_projects(session, caller.visible_projects, paging))
    return Page(items=[ProjectOut.of(project, base_url) for project in projects], next=cursor)


@reads.get("/projects/{project}")
def read_project(project: str, session: SessionDep, base_url: BaseUrl) -> ProjectOut:
    """One project, with its default branch."""
    return ProjectOut.of(get_project(session, project), base_url)


@writes.patch("/projects/{project}")
def change_project(
    project: str, body: ProjectIn, service: ServiceDep, caller: CallerDep, base_url: BaseUrl
) -> ProjectOut:
    """Sets the default branch, who may read the project, or who is notified. What is left out stays."""
    if not body.model_fields_set:
        raise InputError("give `default_branch`, `public` or `notify`", "default_branch")
    # An address makes the server connect to any host, and some make it read a file.
    if "notify" in body.model_fields_set and not caller.is_service_admin:
        raise ForbiddenError("Setting `notify` needs the scope `admin` in all projects.")
    addresses = identify(body.notify)
    with service.database.writing() as session:
        found = get_project(session, project)
        if "default_branch" in body.model_fields_set:
            set_default_branch(session, found, body.default_branch)
        if "public" in body.model_fields_set:
            found.public = body.public
        if "notify" in body.model_fields_set:
            set_addresses(session, found, addresses, base_url)
        return ProjectOut.of(found, base_url)


@reads.get("/projects/{project}/series")
def read_series(
    project: str,
    session: SessionDep,
    paging: PagingDep,
    search: Annotated[QueryText | None, Query(description="Part of the name, in any letter case.")] = None,
    device: Annotated[QueryText | None, Query(description="Only this device's.")] = None,
) -> Page[SeriesOut]:
    """Each case and device that has a history, oldest first."""
    found, cursor = paging.split(_list_series(session, get_project(session, project), search, device, paging))
    return Page(items=[SeriesOut(name=series.name, device=series.device) for series in found], next=cursor)


def _list_projects(session: Session, visible: ColumnElement[bool], paging: Paging) -> Sequence[Project]:
    query = select(Project).where(visible, Project.id > (paging.cursor or 0))
    return session.scalars(query.order_by(Project.id).limit(paging.limit + 1)).all()


def _list_series(
    session: Session, project: Project, search: str | None, device: str | None, paging: Paging
) -> Sequence[Series]:
    query = select(Series).where(Series.project_id == project.id, Series.id > (paging.cursor or 0))
    if search:
        query = query.where(Series.name.icontains(search, autoescape=True))
    if device:
        query = query.where(Series.device == device)
    return session.scalars(query.order_by(Series.id).limit(paging.limit + 1)).all()


@reads.get("/projects/{project}/badge.svg", **non_json_response(_SVG))
def read_badge(
    project: str,
    session: SessionDep,
    branch: Annotated[QueryText | None, Query(description="The default branch, if left out.")] = None,
    device: Annotated[QueryText | None, Query(description="Only this device's results.")] = None,
) -> Response:
    """A branch's latest status on all its devices, as a picture for a README."""
    found = get_project(session, project)
    recent = recent_on_branch(session, found, branch or home_branch(session, found))
    states = [
        each for each in states_of(session, recent).values() if each.shown.device == device or not device
    ]
    status = Health(recent, states).finished_status if states else None
    # Without this, GitHub's image proxy would go on showing an old status.
    headers = {"Cache-Control": "no-cache, no-store, max-age=0"}
    return Response(draw_badge(device or "ulpwatch", status), media_type=_SVG, headers=headers)


def draw_badge(label: str, status: str | None) -> str:
    word, colour = _BADGE_STYLES[status]
    shown = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
    left, right = _text_width(shown), _text_width(word)
    title = escape(f"{label}: {word}")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + right}" height="20" role="img" '
        f'aria-label="{title}"><title>{title}</title>'
        f'<clipPath id="corners"><rect width="{left + right}" height="20" rx="3"/></clipPath>'
        '<g clip-path="url(#corners)" font-family="Menlo,Consolas,DejaVu Sans Mono,monospace" font-size="11">'
        f"{_badge_half(shown, 0, '#2e3540')}{_badge_half(word, left, colour)}</g></svg>"
    )


def _text_width(text: str) -> int:
    return len(text) * _CHARACTER_WIDTH + 2 * _MARGIN


def _badge_half(text: str, x: int, colour: str) -> str:
    """`textLength` makes the text fit, whichever font the reader has."""
    return (
        f'<rect x="{x}" width="{_text_width(text)}" height="20" fill="{colour}"/>'
        f'<text x="{x + _MARGIN}" y="14" fill="#fff" textLength="{_text_width(text) - 2 * _MARGIN}" '
        f'lengthAdjust="spacingAndGlyphs">{escape(text)}</text>'
    )
