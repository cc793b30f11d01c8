"""How often each caller may ask. The counts are those of one API process."""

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


class RateLimit:
    """A caller may spend a minute's allowance at once, and earns it back evenly. Not for threads."""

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


# MERGED: What is refused whatever the route: too many requests, and what no route could take.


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
    """Call it on the event loop, once a token has proved wrong."""
    _spend(request.app.state.rates.failures, _address(request), "wrong tokens from this address")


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


# MERGED: Routes that write, each with a limit on its body. The gate has admitted their caller.


SMALL_BODY_BYTES = 64 * 1024
_bearer = HTTPBearer(auto_error=False, scheme_name="token")
BodyLimit = Callable[[Settings], int]
# Surrounds the parsing of a body and its handler.
Around = Callable[[Request], AbstractAsyncContextManager[object]]


def write_router(body_limit: BodyLimit, around: Around = nullcontext) -> APIRouter:
    """For the API, which takes a token and never a cookie."""
    return _limited_router(body_limit, around, dependencies=[Security(_bearer)])


def form_router(body_limit: BodyLimit = lambda _: SMALL_BODY_BYTES) -> APIRouter:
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
