from typing import Annotated

from fastapi import APIRouter, Query

from ulpwatch.errors import InputError
from ulpwatch_server.auth.callers import TheCaller
from ulpwatch_server.auth.writes import SMALL_BODY_BYTES, write_router
from ulpwatch_server.history.placing import set_default_branch
from ulpwatch_server.projects.queries import get_project, list_projects, list_series
from ulpwatch_server.projects.schemas import ProjectIn, ProjectOut, QueryText, SeriesOut
from ulpwatch_server.web import BaseUrl, Page, Paged, Reading, TheService

reads = APIRouter()
writes = write_router(lambda _: SMALL_BODY_BYTES)


@reads.get("/projects")
def read_projects(session: Reading, caller: TheCaller, paging: Paged, base_url: BaseUrl) -> Page[ProjectOut]:
    """Projects, oldest first."""
    projects, cursor = paging.split(list_projects(session, caller.visible, paging))
    return Page(items=[ProjectOut.of(project, base_url) for project in projects], next=cursor)


@reads.get("/projects/{project}")
def read_project(project: str, session: Reading, base_url: BaseUrl) -> ProjectOut:
    """One project, with its default branch."""
    return ProjectOut.of(get_project(session, project), base_url)


@writes.patch("/projects/{project}")
def change_project(project: str, body: ProjectIn, service: TheService, base_url: BaseUrl) -> ProjectOut:
    """Sets the default branch, or makes the project public or private. What is left out stays."""
    if not body.model_fields_set:
        raise InputError("give `default_branch`, `public` or both", "default_branch")
    with service.database.writing() as session:
        found = get_project(session, project)
        if "default_branch" in body.model_fields_set:
            set_default_branch(session, found, body.default_branch)
        if "public" in body.model_fields_set:
            found.public = body.public
        return ProjectOut.of(found, base_url)


@reads.get("/projects/{project}/series")
def read_series(
    project: str,
    session: Reading,
    paging: Paged,
    search: Annotated[QueryText | None, Query(description="Part of the name, in any letter case.")] = None,
    device: Annotated[QueryText | None, Query(description="Only this device's.")] = None,
) -> Page[SeriesOut]:
    """Each case and device that has a history, oldest first."""
    found, cursor = paging.split(list_series(session, get_project(session, project), search, device, paging))
    return Page(items=[SeriesOut(name=series.name, device=series.device) for series in found], next=cursor)
