"""Who is asking, and what they may do."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from sqlalchemy import ColumnElement, or_, true

from ulpwatch_server.auth.scopes import ADMIN_NAME, Scope
from ulpwatch_server.projects.models import Project


@dataclass(frozen=True)
class Caller:
    """With no name it is nobody, who may read public projects or, on an open server, all of them."""

    name: str | None = None
    scope: Scope = Scope.read
    project: str | None = None
    everywhere: bool = False
    # Of the token. Names are unique only within a project.
    digest: str = ""

    @property
    def is_service_admin(self) -> bool:
        return self.everywhere and self.scope is Scope.admin

    @property
    def may_submit(self) -> bool:
        return self.scope.includes(Scope.submit)

    @property
    def visible(self) -> ColumnElement[bool]:
        """Of a project."""
        return true() if self.everywhere else or_(Project.public, Project.name == (self.project or ""))

    def holds(self, project: Project) -> bool:
        return self.everywhere or project.name == self.project

    def require(self, scope: Scope, action: str = "This") -> None:
        if not self.scope.includes(scope):
            raise ForbiddenError(
                f"{action} needs the scope `{scope}`, and the token {self.name!r} has `{self.scope}`."
            )


class ForbiddenError(HTTPException):
    def __init__(self, detail: str) -> None:
        super().__init__(HTTPStatus.FORBIDDEN, detail)


ADMIN = Caller(ADMIN_NAME, Scope.admin, everywhere=True)


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]
