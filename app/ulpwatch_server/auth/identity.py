"""From a request's token or cookie to its caller. The database is asked each time, so revoking is instant."""

import secrets
from dataclasses import dataclass

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security.utils import get_authorization_scheme_param

from ulpwatch_server.auth.callers import ADMIN, Caller
from ulpwatch_server.auth.cookies import cookie_of, signed_in_with
from ulpwatch_server.auth.issued import digest_of, find_token
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.web import service_of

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
        return await holder_of(request, secret)
    if (reads or not is_api) and cookie_of(request):
        return Identity(await run_in_threadpool(_signed_in_caller, request))
    return Identity(_nobody(request))


async def holder_of(request: Request, secret: str) -> Identity:
    digest = digest_of(secret.strip())
    if secrets.compare_digest(digest, digest_of(request.app.state.admin_token)):
        return Identity(ADMIN)
    return await run_in_threadpool(_look_up, request, digest)


def _signed_in_caller(request: Request) -> Caller:
    """A stale cookie is no fault of its bearer, who is just no longer signed in."""
    if (digest := signed_in_with(request)) is None:
        return _nobody(request)
    return _look_up(request, digest).caller if digest else ADMIN


def _look_up(request: Request, digest: str) -> Identity:
    with service_of(request).database.reading() as session:
        token = find_token(session, digest)
    if token is None or token.revoked_at:
        return Identity(_nobody(request), REVOKED if token else NOT_VALID)
    project = token.project.name if token.project else None
    return Identity(Caller(token.name, Scope(token.scope), project, token.project_id is None, digest))


def _nobody(request: Request) -> Caller:
    return Caller(everywhere=request.app.state.exposure.is_open_to(request))
