"""The permission that each route needs, and the ownership checks.

A route that is not listed answers only the service's admin, and fails a test. Forbidden and missing objects
get the same response.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from ulpwatch.cases.schema import Case
from ulpwatch_server.auth.callers import Caller, ForbiddenError
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.db.lookups import NotFoundError, find_project
from ulpwatch_server.db.tables import Acknowledgement, Project, Result, Run
from ulpwatch_server.service import Service

_PROJECT, _RUN, _RESULT = "/projects/{project}", "/runs/{run_id}", "/results/{result_id}"
# The kind of object that each path parameter names.
OBJECT_PARAMETERS = {
    "project": "project",
    "run_id": "run",
    "result_id": "result",
    "other_id": "result",
    "acknowledgement_id": "acknowledgement",
}


class ProjectCheck(Enum):
    """How a route is kept from showing a project that the caller may not see."""

    # The route shows nothing of any project.
    NONE = auto()
    # The gate checks the projects, runs, results and acknowledgements that the address names.
    FROM_URL = auto()
    # The route finds its projects itself, and must use `Caller.visible_projects` or `require_project`.
    IN_ROUTE = auto()
    # The route shows all projects at once, so the caller's token must cover them all.
    ALL = auto()


@dataclass(frozen=True)
class RouteRule:
    projects: ProjectCheck
    scope: Scope = Scope.read


UNLISTED = RouteRule(ProjectCheck.ALL, Scope.admin)


def _each(start: str, *ends: str) -> list[str]:
    return [start + end for end in ends]


_ROUTES = {
    RouteRule(ProjectCheck.NONE): [
        *_each("GET /", "healthz", "docs", "openapi.json", "signin", "static/{path}"),
        *_each("POST /", "signin", "signout"),
    ],
    RouteRule(ProjectCheck.IN_ROUTE): _each(
        "GET /", "", "compare", "runs/compare", "api/v1/projects", "api/v1/runs"
    ),
    RouteRule(ProjectCheck.ALL): _each("GET /", "workers", "api/v1/workers", "metrics"),
    RouteRule(ProjectCheck.FROM_URL): [
        *_each(f"GET {_PROJECT}", "", "/history", "/history.{kind}"),
        *_each(f"GET {_RUN}", "", "/progress", "/compare"),
        *_each(f"GET {_RESULT}", "", "/beside/{other_id}.png", "/explorer/tile", "/explorer/element"),
        *_each(f"GET /api/v1{_PROJECT}", "", "/series", "/history", "/acknowledgements", "/badge.svg"),
        *_each(f"GET /api/v1{_RUN}", "", "/results", "/changes", "/compare"),
        *_each(f"GET /api/v1{_RESULT}", "", "/case", "/heatmap.png", "/elements", "/tensors/{name}"),
        "GET /api/v1/tensors/{tensor_id}",
    ],
    # Posting or rerunning code needs `execute` as well, which only the cases can tell.
    RouteRule(ProjectCheck.IN_ROUTE, Scope.submit): ["POST /api/v1/runs", "POST /compare"],
    RouteRule(ProjectCheck.FROM_URL, Scope.submit): [
        *_each(f"POST {_RUN}", "/cancel", "/rerun"),
        *_each(f"POST {_RESULT}", "/acknowledge", "/withdraw/{acknowledgement_id}"),
        *_each(f"POST /api/v1{_RUN}", "/cancel", "/rerun"),
        *_each("POST /api/v1/tensors", "", "/missing"),
        f"POST /api/v1{_RESULT}/acknowledgements",
        "DELETE /api/v1/acknowledgements/{acknowledgement_id}",
    ],
    RouteRule(ProjectCheck.FROM_URL, Scope.admin): [f"PATCH /api/v1{_PROJECT}"],
    RouteRule(ProjectCheck.ALL, Scope.admin): [f"GET /api/v1{_PROJECT}/notifications"],
}
ROUTE_RULES = {route: rule for rule, routes in _ROUTES.items() for route in routes}


def route_name(method: str, path_format: str | None) -> str:
    """Returns a route's key in ROUTE_RULES."""
    return f"{'GET' if method == 'HEAD' else method} {path_format}"


def require_access(session: Session, caller: Caller, scope: Scope, noun: str, key: Any) -> None:
    """Raises a 404 if the caller may not see the object, and a 403 if it may only read it and needs more."""
    project = _owner(session, noun, key)
    if project is None or not (project.public or caller.covers(project)):
        hint = f" This token is for {caller.project!r}." if caller.project and noun == "project" else ""
        raise NotFoundError(f"There is no {noun} {key!r}.{hint}")
    if scope is not Scope.read and not caller.covers(project):
        raise ForbiddenError(
            f"This needs the scope `{scope}` in {project.name}, and the token is for another."
        )


def require_project(service: Service, caller: Caller, name: str) -> None:
    """Checks that the caller may post to a project. Only the service's admin may name a new one."""
    if not caller.is_service_admin:
        with service.database.reading() as session:
            require_access(session, caller, Scope.submit, "project", name)


def require_scope_for(caller: Caller, cases: Iterable[object]) -> None:
    """Requires `execute` for cases with code. All code lies in a kernel or a reference, a node's included."""
    for case in cases:
        if isinstance(case, Case) and (case.kernels or case.references):
            caller.require(Scope.execute, f"The case {case.name!r} runs code, which")


def _owner(session: Session, noun: str, key: Any) -> Project | None:
    if noun == "project":
        return find_project(session, key)
    owners: dict[str, Select[Any]] = {
        "run": select(Run.project_id).where(Run.id == key),
        "result": select(Run.project_id).join_from(Result, Run).where(Result.id == key),
        "acknowledgement": select(Acknowledgement.project_id).where(Acknowledgement.id == key),
    }
    return session.scalar(select(Project).where(Project.id == owners[noun].scalar_subquery()))
