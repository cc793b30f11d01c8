"""Every request passes here before its route sees it, and before any of its body is read."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import iter_route_contexts
from sqlalchemy import select
from starlette import types as asgi
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.routing import Match

from ulpwatch.html.rendering import Viewer, current_viewer
from ulpwatch_server.auth.callers import Caller, ForbiddenError
from ulpwatch_server.auth.identity import NOT_VALID, Identity, identify
from ulpwatch_server.auth.owners import NOUNS, require_access
from ulpwatch_server.auth.rules import RULES, UNLISTED, Reach, Rule, route_name
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.projects.models import Project
from ulpwatch_server.web import see_other, service_of

_READS = ("GET", "HEAD")


class Checking:
    """Middleware that runs a check, and answers its refusal as the application would a route's."""

    def __init__(self, app: asgi.ASGIApp, check: Callable[[Request], Awaitable[None]], of: FastAPI) -> None:
        self._app, self._check = app, check
        handlers = {kind: answer for kind, answer in of.exception_handlers.items() if kind is not Exception}
        self._answering = ExceptionMiddleware(
            self._checked, {**handlers, _SignInFirstError: _lead_to_sign_in}
        )

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        await (self._answering if scope["type"] == "http" else self._app)(scope, receive, send)

    async def _checked(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        await self._check(Request(scope))
        await self._app(scope, receive, send)


class _SignInFirstError(Exception):
    pass


def _lead_to_sign_in(request: Request, error: Exception) -> Response:
    return see_other(f"/signin?{urlencode({'back': current_viewer.get().address})}")


async def recognise(request: Request) -> None:
    """Sets `caller` and `token_name`. It is apart from `admit`, so that a rate limit can stand between."""
    request.state.token_name = None
    request.app.state.exposure.check_host(request)
    needless = request.scope["path"].startswith(("/static/", "/healthz"))
    identity = request.state.identity = Identity(Caller()) if needless else await identify(request)
    caller = request.state.caller = identity.caller
    request.state.token_name = caller.name
    current_viewer.set(
        Viewer(
            caller.name, current_viewer.get().address, caller.may_submit, caller.everywhere, caller.project
        )
    )


async def admit(request: Request) -> None:
    if (found := _route_of(request)) is None:
        # The router answers 404 or 405, or adds a slash.
        return
    rule, named = found
    caller, fault = request.state.identity.caller, request.state.identity.fault
    if request.method not in _READS:
        # An upload is spooled to the data folder before any query would notice that the folder is gone.
        service_of(request).database.check_files()
        if not _is_api(request):
            _refuse_other_sites(request)
    if rule.reach is Reach.NOTHING:
        return
    # An open server never minded what token a reader sent, unless it knows it for a revoked one.
    if fault and not (fault == NOT_VALID and caller.everywhere):
        raise _unauthorized(request)
    if caller.name is None and rule.scope is not Scope.read:
        raise _unauthorized(request)
    caller.require(rule.scope)
    if caller.is_service_admin or (caller.everywhere and rule.scope is Scope.read):
        return
    if rule.reach is Reach.ALL:
        refusal = ForbiddenError(f"This needs the scope `{rule.scope}` in all projects.")
        raise refusal if caller.name else _unauthorized(request)
    await run_in_threadpool(_check_projects, request, caller, rule, named)


def _route_of(request: Request) -> tuple[Rule, dict[str, Any]] | None:
    """The rule of the route that the router will choose, and the path's parameters."""
    for route in iter_route_contexts(request.app.routes):
        match, found = route.matches(request.scope)
        if match is Match.FULL:
            return RULES.get(route_name(request.method, route.path_format), UNLISTED), found["path_params"]
    return None


def _check_projects(request: Request, caller: Caller, rule: Rule, named: dict[str, Any]) -> None:
    things = [(NOUNS[name], key) for name, key in named.items() if name in NOUNS]
    things += [("project", name) for name in request.query_params.getlist("project")]
    with service_of(request).database.reading() as session:
        try:
            for noun, key in things:
                require_access(session, caller, rule.scope, noun, key)
        except NotFoundError:
            if caller.name:
                raise
            raise _unauthorized(request) from None
        # An empty list would not say that a sign-in is what is missing.
        if not (caller.name or things or session.scalar(select(Project.id).where(Project.public).limit(1))):
            raise _unauthorized(request)


def _unauthorized(request: Request) -> Exception:
    fault, reads = request.state.identity.fault, request.method in _READS
    if fault or _is_api(request) or request.scope["path"] == "/metrics":
        need = f"{'Reads here' if reads else 'Writes'} need the header `Authorization: Bearer TOKEN`."
        return HTTPException(HTTPStatus.UNAUTHORIZED, fault or need, {"WWW-Authenticate": "Bearer"})
    return (
        _SignInFirstError()
        if reads
        else HTTPException(HTTPStatus.UNAUTHORIZED, "This action needs a sign-in.")
    )


def _refuse_other_sites(request: Request) -> None:
    """Browsers send Sec-Fetch-Site over HTTPS and on loopback, and Origin everywhere."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    if not (site == "same-origin" if site else origin.partition("://")[2] == request.url.netloc):
        raise ForbiddenError("This form was not sent from one of this server's pages.")


def _is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/"))
