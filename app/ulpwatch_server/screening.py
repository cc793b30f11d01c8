"""What is refused whatever the route: too many requests, and what no route could take."""

import math
from collections.abc import Hashable
from http import HTTPStatus

from fastapi import HTTPException, Request

from ulpwatch.errors import InputError
from ulpwatch.validation import printable_key
from ulpwatch_server.auth.identity import NOT_VALID, Identity
from ulpwatch_server.rates import FAILURES_PER_MINUTE, RateLimit

# Others at the same address must not keep a health check, or someone with a token, from these.
_UNCOUNTED = ("/healthz", "/static/", "/signin")


class Rates:
    def __init__(self, requests_per_minute: int) -> None:
        self.requests = RateLimit(requests_per_minute)
        self.failures = RateLimit(FAILURES_PER_MINUTE)


async def screen(request: Request) -> None:
    """Runs once the caller is known, so that a valid token is never charged for its neighbours."""
    _count(request, request.state.identity)
    _refuse_nul(request)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity") and request.method not in ("GET", "HEAD"):
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"Send the body as it is, not with the Content-Encoding {encoding!r:.40}.",
            {"Accept-Encoding": "identity"},
        )


def count_failure(request: Request) -> None:
    """Call it on the event loop, once a token has proved wrong."""
    _spend(request.app.state.rates.failures, _address(request), "wrong tokens from this address")


def _count(request: Request, identity: Identity) -> None:
    caller = identity.caller
    # An open server lets anyone read, whatever they send for a token.
    harmless = identity.fault == NOT_VALID and caller.everywhere and request.method in ("GET", "HEAD")
    if identity.fault and not harmless:
        count_failure(request)
    elif caller.name:
        _spend(request.app.state.rates.requests, ("token", caller.digest), "requests with this token")
    elif not request.scope["path"].startswith(_UNCOUNTED):
        _spend(request.app.state.rates.requests, _address(request), "requests from this address")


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
