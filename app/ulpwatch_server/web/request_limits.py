"""Limits on every request: how often a caller may ask, and how large a body may be.

Rates are counted within one API process. `runs.api` has further limits for a posted run.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.types import Message

from ulpwatch.errors import InputError
from ulpwatch.validation import printable_key
from ulpwatch_server.settings import Settings
from ulpwatch_server.web.dependencies import service_of

FAILURES_PER_MINUTE = 60
_REMEMBERED_CALLERS = 20_000
_MINUTE_S = 60
SMALL_BODY_BYTES = 64 * 1024

# It only documents the token in OpenAPI. The gate has already checked it.
_bearer = HTTPBearer(auto_error=False, scheme_name="token")
_BodyLimit = Callable[[Settings], int]
# Makes a context manager that surrounds the parsing of a body and its handler.
_Wrapper = Callable[[Request], AbstractAsyncContextManager[object]]


class RateLimit:
    """A token bucket: a caller may spend a minute's allowance at once, and earns it back. Not thread-safe."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_minute = per_minute
        self._clock = clock
        # What each caller had left, and when. The longest unseen comes first.
        self._left: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def spend(self, caller: Hashable) -> float:
        """Returns 0, or else the seconds to wait. A refusal costs nothing, so waiting that long is enough."""
        now, per_second = self._clock(), self.per_minute / _MINUTE_S
        left, then = self._left.pop(caller, (self.per_minute, now))
        left = min(self.per_minute, left + (now - then) * per_second)
        self._left[caller] = left - 1 if left >= 1 else left, now
        if len(self._left) > _REMEMBERED_CALLERS:
            self._left.popitem(last=False)
        return max(0, 1 - left) / per_second


class RateLimits:
    def __init__(self, requests_per_minute: int) -> None:
        self.requests = RateLimit(requests_per_minute)
        self.failures = RateLimit(FAILURES_PER_MINUTE)


def refuse_malformed(request: Request) -> None:
    """Refuses what no route could take: a NUL in the address, or a compressed body."""
    _refuse_nul(request)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity") and request.method not in ("GET", "HEAD"):
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"Send the body as it is, not with the Content-Encoding {encoding!r:.40}.",
            {"Accept-Encoding": "identity"},
        )


def count_token_request(request: Request, token_digest: str) -> None:
    _spend(request.app.state.rates.requests, ("token", token_digest), "requests with this token")


def count_anonymous_request(request: Request) -> None:
    _spend(request.app.state.rates.requests, _address(request), "requests from this address")


def count_wrong_token(request: Request) -> None:
    """Like the other counts, it must be called on the event loop."""
    _spend(request.app.state.rates.failures, _address(request), "wrong tokens from this address")


def write_router(
    body_limit: _BodyLimit = lambda _: SMALL_BODY_BYTES, wrapper: _Wrapper = nullcontext
) -> APIRouter:
    """Returns a router for API routes that write. They take a token, and never a cookie."""
    return _limited_router(body_limit, wrapper, dependencies=[Security(_bearer)])


def form_router(body_limit: _BodyLimit = lambda _: SMALL_BODY_BYTES) -> APIRouter:
    """Returns a router for the forms of our own pages."""
    return _limited_router(body_limit)


def _address(request: Request) -> str:
    return request.client.host[:100] if request.client else ""


def _spend(limit: RateLimit, caller: Hashable, what: str) -> None:
    if wait_s := math.ceil(limit.spend(caller)):
        raise HTTPException(
            HTTPStatus.TOO_MANY_REQUESTS,
            f"Too many {what}: the limit is {limit.per_minute:,} a minute. Try again in {wait_s} s.",
            {"Retry-After": str(wait_s)},
        )


def _refuse_nul(request: Request) -> None:
    """PostgreSQL's text cannot hold one. Decoding has already replaced any half of a surrogate pair."""
    if "\0" in request.scope["path"]:
        raise InputError("an address cannot hold a NUL")
    for name, value in request.query_params.multi_items():
        if "\0" in value:
            raise InputError("text cannot hold a NUL", printable_key(name))


def _limited_router(body_limit: _BodyLimit, wrapper: _Wrapper = nullcontext, **options: Any) -> APIRouter:
    """Checks the size in the route class, because FastAPI reads a body before it runs dependencies."""

    class LimitedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def handle_limited(request: Request) -> Response:
                limited = _limited(request, body_limit(service_of(request).settings))
                async with wrapper(limited):
                    return await handle(limited)

            return handle_limited

    return APIRouter(route_class=LimitedRoute, **options)


def _limited(request: Request, limit: int) -> Request:
    """Returns the request with a body that raises a 413 once it passes the limit."""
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
