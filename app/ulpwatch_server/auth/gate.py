"""The middleware that every request passes before its route sees it, and before any of its body is read."""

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
from ulpwatch_server.auth.callers import Caller, ForbiddenError, Identity, identify
from ulpwatch_server.auth.permissions import (
    OBJECT_PARAMETERS,
    ROUTE_RULES,
    UNLISTED,
    ProjectCheck,
    RouteRule,
    require_access,
    route_name,
)
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.db.lookups import NotFoundError
from ulpwatch_server.db.tables import Project
from ulpwatch_server.web.dependencies import see_other, service_of
from ulpwatch_server.web.request_limits import (
    count_anonymous_request,
    count_token_request,
    count_wrong_token,
    refuse_malformed,
)

_READS = ("GET", "HEAD")
# Not rate-limited, so that others at the same address cannot block a health check or a sign-in.
_UNCOUNTED = ("/healthz", "/static/", "/signin")


class Gate:
    """The middleware that runs the checks. A refusal gets the same response as one that a route raises."""

    def __init__(self, app: asgi.ASGIApp, handlers_of: FastAPI) -> None:
        self._app = app
        handlers = {kind: x for kind, x in handlers_of.exception_handlers.items() if kind is not Exception}
        self._handling = ExceptionMiddleware(
            self._checked, {**handlers, _SignInNeededError: _redirect_to_sign_in}
        )

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        await (self._handling if scope["type"] == "http" else self._app)(scope, receive, send)

    async def _checked(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        request = Request(scope)
        await _authenticate(request)
        # Counted once the caller is known, so that a valid token is never charged for others at its address.
        _count_request(request, request.state.identity)
        refuse_malformed(request)
        await _authorize(request)
        await self._app(scope, receive, send)


class _SignInNeededError(Exception):
    pass


def _redirect_to_sign_in(request: Request, error: Exception) -> Response:
    return see_other(f"/signin?{urlencode({'back': current_viewer.get().address})}")


async def _authenticate(request: Request) -> None:
    """Checks the Host header, and records who is asking for the routes, the log and the templates."""
    request.state.token_name = None
    request.app.state.exposure.check_host(request)
    is_open_path = request.scope["path"].startswith(("/static/", "/healthz"))
    identity = request.state.identity = Identity(Caller()) if is_open_path else await identify(request)
    caller = request.state.caller = identity.caller
    request.state.token_name = caller.name
    current_viewer.set(
        Viewer(
            caller.name, current_viewer.get().address, caller.may_submit, caller.all_projects, caller.project
        )
    )


async def _authorize(request: Request) -> None:
    """Raises unless the caller meets the route's rule."""
    if (found := _route_of(request)) is None:
        # The router answers 404 or 405, or adds a slash.
        return
    rule, parameters = found
    identity: Identity = request.state.identity
    caller = identity.caller
    if request.method not in _READS:
        # An upload is spooled to the data folder before any query would notice that the folder is gone.
        service_of(request).database.check_files()
        if not _is_api(request):
            _refuse_other_sites(request)
    if rule.projects is ProjectCheck.NONE:
        return
    if identity.is_refused:
        raise _unauthorized(request)
    if caller.name is None and rule.scope is not Scope.read:
        raise _unauthorized(request)
    caller.require(rule.scope)
    if caller.is_service_admin or (caller.all_projects and rule.scope is Scope.read):
        return
    if rule.projects is ProjectCheck.ALL:
        refusal = ForbiddenError(f"This needs the scope `{rule.scope}` in all projects.")
        raise refusal if caller.name else _unauthorized(request)
    await run_in_threadpool(_check_projects, request, caller, rule, parameters)


def _route_of(request: Request) -> tuple[RouteRule, dict[str, Any]] | None:
    """Returns the rule of the route that the router will choose, and the path's parameters."""
    for route in iter_route_contexts(request.app.routes):
        match, found = route.matches(request.scope)
        if match is Match.FULL:
            return ROUTE_RULES.get(route_name(request.method, route.path_format), UNLISTED), found[
                "path_params"
            ]
    return None


def _check_projects(request: Request, caller: Caller, rule: RouteRule, parameters: dict[str, Any]) -> None:
    """Checks access to each project, run, result or acknowledgement that the address names."""
    objects = [
        (OBJECT_PARAMETERS[name], key) for name, key in parameters.items() if name in OBJECT_PARAMETERS
    ]
    objects += [("project", name) for name in request.query_params.getlist("project")]
    with service_of(request).database.reading() as session:
        try:
            for noun, key in objects:
                require_access(session, caller, rule.scope, noun, key)
        except NotFoundError:
            if caller.name:
                raise
            raise _unauthorized(request) from None
        # An empty list would not say that a sign-in is what is missing.
        if not (caller.name or objects or session.scalar(select(Project.id).where(Project.public).limit(1))):
            raise _unauthorized(request)


def _unauthorized(request: Request) -> Exception:
    """Returns a 401, or for a page the redirect to the sign-in."""
    token_error, reads = request.state.identity.token_error, request.method in _READS
    if token_error or _is_api(request) or request.scope["path"] == "/metrics":
        need = f"{'Reads here' if reads else 'Writes'} need the header `Authorization: Bearer TOKEN`."
        return HTTPException(HTTPStatus.UNAUTHORIZED, token_error or need, {"WWW-Authenticate": "Bearer"})
    return (
        _SignInNeededError()
        if reads
        else HTTPException(HTTPStatus.UNAUTHORIZED, "This action needs a sign-in.")
    )


def _refuse_other_sites(request: Request) -> None:
    """The CSRF check. Browsers send Sec-Fetch-Site over HTTPS and on loopback, and Origin everywhere."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    if not (site == "same-origin" if site else origin.partition("://")[2] == request.url.netloc):
        raise ForbiddenError("This form was not sent from one of this server's pages.")


def _is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/"))


def _count_request(request: Request, identity: Identity) -> None:
    caller = identity.caller
    if identity.is_refused or (identity.token_error and request.method not in _READS):
        count_wrong_token(request)
    elif caller.name:
        count_token_request(request, caller.digest)
    elif not request.scope["path"].startswith(_UNCOUNTED):
        count_anonymous_request(request)
