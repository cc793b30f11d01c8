"""The API's routes for runs, and the limits that keep a posted run from taking all memory or threads."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from http import HTTPStatus
from typing import Annotated

import anyio
import numpy as np
from fastapi import APIRouter, BackgroundTasks, Body, Depends, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ConfigDict, Field
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from ulpwatch.cases.run_plan import measure_run
from ulpwatch.validation import Model
from ulpwatch_server.auth.callers import CallerDep
from ulpwatch_server.auth.permissions import require_project, require_scope_for
from ulpwatch_server.db.lookups import count_results, get_project, get_run
from ulpwatch_server.db.tables import Project, Run
from ulpwatch_server.runs.actions import RerunCases, cancel, rerun
from ulpwatch_server.runs.schemas import RUN_EXAMPLES, RunIn, RunOut
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.service import Service
from ulpwatch_server.web.dependencies import (
    BaseUrl,
    Page,
    Paging,
    PagingDep,
    ServiceDep,
    SessionDep,
    service_of,
)
from ulpwatch_server.web.request_limits import write_router

MAX_JSON_VALUES = 2**22
MAX_JSON_CONTAINERS = 2**20
# The limits above go with a body of this size, and grow with a larger one.
_DEFAULT_BODY_BYTES = 2**25
_LARGE_BODY_BYTES = 2**20
_LARGE_SHARE = 0.05

reads = APIRouter()
# Cancel and rerun, whose bodies are small.
actions = write_router()


class LargeRuns:
    """Locks that let one large run in at a time. The others wait on the event loop, holding no thread."""

    def __init__(self) -> None:
        self.parsing = anyio.Lock()
        self.planning = anyio.Lock()


@asynccontextmanager
async def _limit_large_body(request: Request) -> AsyncIterator[None]:
    """Lets one large body be parsed at a time.

    It surrounds the handler, since the parsed body lives as long.
    """
    body = await request.body()
    if len(body) <= _LARGE_BODY_BYTES:
        yield
        return
    async with request.app.state.large_runs.parsing:
        scale = max(1.0, service_of(request).settings.max_run_bytes / _DEFAULT_BODY_BYTES)
        await run_in_threadpool(_check_json_size, body, scale)
        yield


async def _queued_if_large(
    body: Annotated[RunIn, Body(openapi_examples=RUN_EXAMPLES)], request: Request
) -> AsyncIterator[RunIn]:
    """Lets one run with many results be planned at a time."""
    size = await run_in_threadpool(measure_run, body.cases)
    async with request.app.state.large_runs.planning if size.share_of_limit > _LARGE_SHARE else nullcontext():
        yield body


PostedRun = Annotated[RunIn, Depends(_queued_if_large, scope="function")]


def _check_json_size(body: bytes, scale: float) -> None:
    """Counts a body's values without parsing it. Parsed, the three bytes of `[],` take seventy."""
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


class RerunIn(Model):
    model_config = ConfigDict(defer_build=False)

    cases: RerunCases = Field("all", description="Those that a client judged are left out either way.")


writes = write_router(lambda settings: settings.max_run_bytes, _limit_large_body)


@writes.post("/runs", status_code=HTTPStatus.ACCEPTED)
def create_run(
    body: PostedRun,
    service: ServiceDep,
    caller: CallerDep,
    base_url: BaseUrl,
    response: Response,
    background: BackgroundTasks,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description="A repeat returns the first run.")
    ] = None,
) -> RunOut:
    """Answers once the cases are stored; those judged elsewhere are final. Code needs `execute`."""
    require_project(service, caller, body.project)
    require_scope_for(caller, body.cases)
    run, jobs = submit_run(service, body, idempotency_key, caller)
    accepted = _run_out(service, run, base_url)
    background.add_task(service.broker.wake, jobs)
    response.headers["Location"] = f"/api/v1/runs/{run.id}"
    return accepted


@reads.get("/runs")
def read_runs(
    session: SessionDep,
    caller: CallerDep,
    paging: PagingDep,
    base_url: BaseUrl,
    project: Annotated[str | None, Query(description="Only this project's.", examples=["hello"])] = None,
) -> Page[RunOut]:
    """Runs, newest first."""
    runs, cursor = paging.split(
        _list_runs(
            session,
            caller.visible_projects,
            None if project is None else get_project(session, project),
            paging,
        )
    )
    tallies = count_results(session, runs)
    return Page(items=[RunOut.of(run, tallies[run.id], base_url, session) for run in runs], next=cursor)


@reads.get("/runs/{run_id:id}")
def read_run(run_id: int, session: SessionDep, base_url: BaseUrl) -> RunOut:
    """A run's status and the counts of its results. It is finished once it is neither queued nor running."""
    run = get_run(session, run_id)
    return RunOut.of(run, count_results(session, [run])[run.id], base_url, session)


@actions.post("/runs/{run_id:id}/cancel")
def cancel_run(run_id: int, service: ServiceDep, base_url: BaseUrl) -> RunOut:
    """Ends the queued and running results as `cancelled`, and stops their kernels. Finished ones stay."""
    return _run_out(service, cancel(service, run_id), base_url)


@actions.post("/runs/{run_id:id}/rerun", status_code=HTTPStatus.ACCEPTED)
def create_rerun(
    run_id: int,
    service: ServiceDep,
    caller: CallerDep,
    base_url: BaseUrl,
    response: Response,
    background: BackgroundTasks,
    body: RerunIn | None = None,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description="A repeat returns the first rerun.")
    ] = None,
) -> RunOut:
    """Queues the same cases as a new run of the same commit. With none to queue, the answer is 409."""
    run, jobs = rerun(service, caller, run_id, body.cases if body else "all", idempotency_key)
    background.add_task(service.broker.wake, jobs)
    response.headers["Location"] = f"/api/v1/runs/{run.id}"
    return _run_out(service, run, base_url)


def _list_runs(
    session: Session, visible: ColumnElement[bool], project: Project | None, paging: Paging
) -> Sequence[Run]:
    """Newest first."""
    query = select(Run).order_by(Run.id.desc()).limit(paging.limit + 1)
    query = query.where(Run.project_id == project.id if project else Run.project.has(visible))
    if paging.cursor is not None:
        query = query.where(Run.id < paging.cursor)
    return session.scalars(query).all()


def _run_out(service: Service, run: Run, base_url: str) -> RunOut:
    with service.database.reading() as session:
        return RunOut.of(run, count_results(session, [run])[run.id], base_url, session)
