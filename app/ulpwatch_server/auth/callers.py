"""Finds who is asking, from a request's token or sign-in cookie.

The database is asked each time, so revoking a token takes effect at once. A cookie is a random secret that
names a row, so deleting the row ends every copy of it.
"""

import hmac
import secrets
from dataclasses import dataclass
from datetime import timedelta
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security.utils import get_authorization_scheme_param
from sqlalchemy import ColumnElement, delete, or_, select, true
from sqlalchemy.orm import Session

from ulpwatch_server.auth.scopes import ADMIN_NAME, Scope
from ulpwatch_server.auth.tokens import digest_of, find_token
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Project, SignIn, Token
from ulpwatch_server.web.dependencies import service_of

_NOT_VALID, _REVOKED = "This token is not valid.", "This token was revoked."
LIFETIME_S = 14 * 86_400


@dataclass(frozen=True)
class Caller:
    """The sender of a request.

    An anonymous one has no name, and reads public projects, or all on an open server.
    """

    name: str | None = None
    scope: Scope = Scope.read
    project: str | None = None
    all_projects: bool = False
    # The token's digest. Names are unique only within a project.
    digest: str = ""

    @property
    def is_service_admin(self) -> bool:
        return self.all_projects and self.scope is Scope.admin

    @property
    def may_submit(self) -> bool:
        return self.scope.includes(Scope.submit)

    @property
    def visible_projects(self) -> ColumnElement[bool]:
        """A condition on projects: the caller may read it."""
        return true() if self.all_projects else or_(Project.public, Project.name == (self.project or ""))

    def covers(self, project: Project) -> bool:
        """Whether the caller's scope applies in this project."""
        return self.all_projects or project.name == self.project

    def require(self, scope: Scope, action: str = "This") -> None:
        if not self.scope.includes(scope):
            raise ForbiddenError(
                f"{action} needs the scope `{scope}`, and the token {self.name!r} has `{self.scope}`."
            )


ADMIN = Caller(ADMIN_NAME, Scope.admin, all_projects=True)


@dataclass(frozen=True)
class Identity:
    """A caller, and what is wrong with the token that it sent, if anything."""

    caller: Caller
    token_error: str | None = None

    @property
    def is_refused(self) -> bool:
        """An open server ignores a token that it does not know, but not one that it has revoked."""
        return bool(self.token_error) and not (self.token_error == _NOT_VALID and self.caller.all_projects)


class ForbiddenError(HTTPException):
    def __init__(self, detail: str) -> None:
        super().__init__(HTTPStatus.FORBIDDEN, detail)


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


CallerDep = Annotated[Caller, Depends(_caller)]


def _token_name(request: Request) -> str:
    name: str = request.state.token_name
    return name


TokenName = Annotated[str, Depends(_token_name)]


async def identify(request: Request) -> Identity:
    """Writing through the API needs a token, and through a form a cookie. Either will do for reading."""
    reads, is_api = request.method in ("GET", "HEAD"), request.scope["path"].startswith("/api/")
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "bearer" and secret and (reads or is_api):
        return await identify_token(request, secret)
    if (reads or not is_api) and _cookie_of(request):
        return Identity(await run_in_threadpool(_signed_in_caller, request))
    return Identity(_anonymous(request))


async def identify_token(request: Request, secret: str) -> Identity:
    digest = digest_of(secret.strip())
    if secrets.compare_digest(digest, digest_of(request.app.state.admin_token)):
        return Identity(ADMIN)
    return await run_in_threadpool(_look_up, request, digest)


def lock_token(session: Session, digest: str) -> int | None:
    """Returns the id of a caller's token, if it has a row, and makes its revocation wait for this commit.

    A long request could otherwise queue its cases after the token's others were cancelled.
    """
    if not digest:
        return None
    query = select(Token.id).where(Token.digest == digest, Token.revoked_at.is_(None))
    if (token_id := session.scalar(query.with_for_update(read=True))) is None:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, _REVOKED, {"WWW-Authenticate": "Bearer"})
    return token_id


def cookie_name(request: Request) -> str:
    """Includes the port: browsers share cookies between a host's ports, and each server has its own token."""
    return f"ulpwatch-{request.url.port or ''}"


def start_sign_in(request: Request, token_digest: str) -> str:
    """Returns the new cookie, and ends the sign-in that it replaces."""
    end_sign_in(request)
    cookie, expires_at = secrets.token_urlsafe(32), now() + timedelta(seconds=LIFETIME_S)
    with service_of(request).database.writing() as session:
        session.add(
            SignIn(digest=_cookie_digest(request, cookie), token_digest=token_digest, expires_at=expires_at)
        )
    return cookie


def end_sign_in(request: Request) -> None:
    """Also deletes the sign-ins that have expired."""
    own = SignIn.digest == _cookie_digest(request, _cookie_of(request))
    with service_of(request).database.writing() as session:
        session.execute(delete(SignIn).where(or_(own, SignIn.expires_at <= now())))


def _signed_in_caller(request: Request) -> Caller:
    """A stale cookie is not an error: its bearer is just no longer signed in."""
    if (digest := _signed_in_with(request)) is None:
        return _anonymous(request)
    return _look_up(request, digest).caller if digest else ADMIN


def _look_up(request: Request, digest: str) -> Identity:
    with service_of(request).database.reading() as session:
        token = find_token(session, digest)
    if token is None or token.revoked_at:
        return Identity(_anonymous(request), _REVOKED if token else _NOT_VALID)
    project = token.project.name if token.project else None
    return Identity(Caller(token.name, Scope(token.scope), project, token.project_id is None, digest))


def _anonymous(request: Request) -> Caller:
    return Caller(all_projects=request.app.state.exposure.is_open_to(request))


def _cookie_of(request: Request) -> str:
    return request.cookies.get(cookie_name(request), "")


def _signed_in_with(request: Request) -> str | None:
    """Returns the digest of the cookie's token: empty for the admin token, and None if not signed in."""
    live = SignIn.digest == _cookie_digest(request, _cookie_of(request)), SignIn.expires_at > now()
    with service_of(request).database.reading() as session:
        return session.scalar(select(SignIn.token_digest).where(*live))


def _cookie_digest(request: Request, cookie: str) -> str:
    """Hashes a cookie with the admin token as the key, so that replacing that token ends every sign-in."""
    return hmac.new(request.app.state.admin_token.encode(), cookie.encode(), "sha256").hexdigest()
