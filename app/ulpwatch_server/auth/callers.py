"""Who is asking, and what they may do."""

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

from ulpwatch_server.auth.scopes import ADMIN_NAME, Scope
from ulpwatch_server.auth.tokens import digest_of, find_token
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Project, SignIn
from ulpwatch_server.web.dependencies import service_of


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


CallerDep = Annotated[Caller, Depends(_caller)]


def _token_name(request: Request) -> str:
    name: str = request.state.token_name
    return name


TokenName = Annotated[str, Depends(_token_name)]


# MERGED: From a request's token or cookie to its caller. The database is asked each time, so revoking is instant.


NOT_VALID, REVOKED = "This token is not valid.", "This token was revoked."


@dataclass(frozen=True)
class Identity:
    """`fault` says what is wrong with a token that was shown."""

    caller: Caller
    fault: str | None = None


async def identify(request: Request) -> Identity:
    """The API writes only for a token, and a form only for a cookie. Either will do for reading."""
    reads, is_api = request.method in ("GET", "HEAD"), request.scope["path"].startswith("/api/")
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "bearer" and secret and (reads or is_api):
        return await identify_token(request, secret)
    if (reads or not is_api) and cookie_of(request):
        return Identity(await run_in_threadpool(_signed_in_caller, request))
    return Identity(_anonymous(request))


async def identify_token(request: Request, secret: str) -> Identity:
    digest = digest_of(secret.strip())
    if secrets.compare_digest(digest, digest_of(request.app.state.admin_token)):
        return Identity(ADMIN)
    return await run_in_threadpool(_look_up, request, digest)


def _signed_in_caller(request: Request) -> Caller:
    """A stale cookie is no fault of its bearer, who is just no longer signed in."""
    if (digest := signed_in_with(request)) is None:
        return _anonymous(request)
    return _look_up(request, digest).caller if digest else ADMIN


def _look_up(request: Request, digest: str) -> Identity:
    with service_of(request).database.reading() as session:
        token = find_token(session, digest)
    if token is None or token.revoked_at:
        return Identity(_anonymous(request), REVOKED if token else NOT_VALID)
    project = token.project.name if token.project else None
    return Identity(Caller(token.name, Scope(token.scope), project, token.project_id is None, digest))


def _anonymous(request: Request) -> Caller:
    return Caller(everywhere=request.app.state.exposure.is_open_to(request))


# MERGED: Sign-ins. The cookie is a random secret that names a row, so deleting the row ends every copy of it.


LIFETIME_S = 14 * 86_400


def cookie_name(request: Request) -> str:
    """Browsers share cookies between the ports of a host, and each server there has its own token."""
    return f"ulpwatch-{request.url.port or ''}"


def cookie_of(request: Request) -> str:
    return request.cookies.get(cookie_name(request), "")


def start_sign_in(request: Request, token_digest: str) -> str:
    """Returns the new cookie. The sign-in that it replaces ends."""
    end_sign_in(request)
    cookie, expires_at = secrets.token_urlsafe(32), now() + timedelta(seconds=LIFETIME_S)
    with service_of(request).database.writing() as session:
        session.add(SignIn(digest=_digest(request, cookie), token_digest=token_digest, expires_at=expires_at))
    return cookie


def end_sign_in(request: Request) -> None:
    """Also clears the rows that have expired."""
    own = SignIn.digest == _digest(request, cookie_of(request))
    with service_of(request).database.writing() as session:
        session.execute(delete(SignIn).where(or_(own, SignIn.expires_at <= now())))


def signed_in_with(request: Request) -> str | None:
    """The token's digest, which is empty for the admin token."""
    live = SignIn.digest == _digest(request, cookie_of(request)), SignIn.expires_at > now()
    with service_of(request).database.reading() as session:
        return session.scalar(select(SignIn.token_digest).where(*live))


def _digest(request: Request, cookie: str) -> str:
    """Keyed by the admin token, so replacing that ends every sign-in."""
    return hmac.new(request.app.state.admin_token.encode(), cookie.encode(), "sha256").hexdigest()
