"""Routes that write, each with a limit on its body. The gate has admitted their caller."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.types import Message

from ulpwatch_server.settings import Settings
from ulpwatch_server.web import service_of

SMALL_BODY_BYTES = 64 * 1024
_bearer = HTTPBearer(auto_error=False, scheme_name="token")
BodyLimit = Callable[[Settings], int]
# Surrounds the parsing of a body and its handler.
Around = Callable[[Request], AbstractAsyncContextManager[object]]


def write_router(body_limit: BodyLimit, around: Around = nullcontext) -> APIRouter:
    """For the API, which takes a token and never a cookie."""
    return _limited_router(body_limit, around, dependencies=[Security(_bearer)])


def action_router(body_limit: BodyLimit = lambda _: SMALL_BODY_BYTES) -> APIRouter:
    """For the forms of our own pages."""
    return _limited_router(body_limit)


def _limited_router(body_limit: BodyLimit, around: Around = nullcontext, **options: Any) -> APIRouter:
    """Checks the size in the route class, because FastAPI reads a body before it runs dependencies."""

    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                limited = _limited(request, body_limit(service_of(request).settings))
                async with around(limited):
                    return await handle(limited)

            return guarded

    return APIRouter(route_class=GuardedRoute, **options)


def _token_name(request: Request) -> str:
    name: str = request.state.token_name
    return name


TokenName = Annotated[str, Depends(_token_name)]


def _limited(request: Request, limit: int) -> Request:
    too_large = HTTPException(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body is over the limit of {limit:,} bytes."
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)
