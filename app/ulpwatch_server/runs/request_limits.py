"""Keeps posted runs from taking the API's memory and threads."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from http import HTTPStatus
from typing import Annotated

import anyio
import numpy as np
from fastapi import Body, Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from ulpwatch.cases.run_size import measure_run
from ulpwatch_server.runs.examples import RUN_EXAMPLES
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.web import service_of

MAX_JSON_VALUES = 2**22
MAX_JSON_CONTAINERS = 2**20
# The limits above go with a body of this size, and grow with a larger one.
_DEFAULT_BODY_BYTES = 2**25
_LARGE_BODY_BYTES = 2**20
_LARGE_SHARE = 0.05


class LargeRuns:
    """They wait for their turn on the event loop, where they hold no thread that a small request needs."""

    def __init__(self) -> None:
        self.parsing = anyio.Lock()
        self.planning = anyio.Lock()


@asynccontextmanager
async def screened_body(request: Request) -> AsyncIterator[None]:
    """Surrounds the whole handler, since the parsed body lives as long."""
    body = await request.body()
    if len(body) <= _LARGE_BODY_BYTES:
        yield
        return
    async with request.app.state.large_runs.parsing:
        scale = max(1.0, service_of(request).settings.max_run_bytes / _DEFAULT_BODY_BYTES)
        await run_in_threadpool(_check_json_size, body, scale)
        yield


async def _in_turn(
    body: Annotated[RunIn, Body(openapi_examples=RUN_EXAMPLES)], request: Request
) -> AsyncIterator[RunIn]:
    size = await run_in_threadpool(measure_run, body.cases)
    async with request.app.state.large_runs.planning if size.share_of_limit > _LARGE_SHARE else nullcontext():
        yield body


PostedRun = Annotated[RunIn, Depends(_in_turn, scope="function")]


def _check_json_size(body: bytes, scale: float) -> None:
    """Parsed, the three bytes of `[],` take seventy."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding, "replace").encode()
    letters = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_text = letters[~np.logical_xor.accumulate(letters == ord('"'))].tobytes()
    for what, count, limit in (
        ("lists and objects", outside_text.count(b"[") + outside_text.count(b"{"), MAX_JSON_CONTAINERS),
        ("values", outside_text.count(b",") + 1, MAX_JSON_VALUES),
    ):
        if count > limit * scale:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The body has {count:,} {what}; the limit is {int(limit * scale):,}. "
                "Upload large tensors, or send fewer cases at once.",
            )
