"""Whose a thing is. What a caller may not see is refused by the very code that refuses what is missing."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from ulpwatch.cases.schema import Case
from ulpwatch_server.auth.callers import Caller, ForbiddenError
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.history.models import Acknowledgement
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.projects.models import Project
from ulpwatch_server.projects.queries import find_project
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run
from ulpwatch_server.service import Service

# What each parameter of a path names.
NOUNS = {
    "project": "project",
    "run_id": "run",
    "result_id": "result",
    "other_id": "result",
    "acknowledgement_id": "acknowledgement",
}


def require_access(session: Session, caller: Caller, scope: Scope, noun: str, key: Any) -> None:
    project = _owner(session, noun, key)
    if project is None or not (project.public or caller.holds(project)):
        hint = f" This token is for {caller.project!r}." if caller.project and noun == "project" else ""
        raise NotFoundError(f"There is no {noun} {key!r}.{hint}")
    if scope is not Scope.read and not caller.holds(project):
        raise ForbiddenError(
            f"This needs the scope `{scope}` in {project.name}, and the token is for another."
        )


def require_project(service: Service, caller: Caller, name: str) -> None:
    """Before a post to a project. Only the service's admin may name a new one."""
    if not caller.is_service_admin:
        with service.database.reading() as session:
            require_access(session, caller, Scope.submit, "project", name)


def require_scope_for(caller: Caller, cases: Iterable[object]) -> None:
    """Sources, commands and flags all lie in a kernel or a reference, a node's included."""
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
