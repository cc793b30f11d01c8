from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Header, Query, Response

from ulpwatch_server.auth.callers import TheCaller
from ulpwatch_server.auth.owners import require_project, require_scope_for
from ulpwatch_server.auth.writes import TokenName, write_router
from ulpwatch_server.projects.queries import get_project
from ulpwatch_server.runs.queries import count_results, get_run, list_runs
from ulpwatch_server.runs.request_limits import PostedRun, screened_body
from ulpwatch_server.runs.schemas import RunOut
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.web import BaseUrl, Page, Paged, Reading, TheService

reads = APIRouter()
writes = write_router(lambda settings: settings.max_run_bytes, screened_body)


@writes.post("/runs", status_code=HTTPStatus.ACCEPTED)
def create_run(
    body: PostedRun,
    token: TokenName,
    service: TheService,
    caller: TheCaller,
    base_url: BaseUrl,
    response: Response,
    afterwards: BackgroundTasks,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description="A repeat returns the first run.")
    ] = None,
) -> RunOut:
    """Answers once the cases are stored; those judged elsewhere are final. Code needs `execute`."""
    require_project(service, caller, body.project)
    require_scope_for(caller, body.cases)
    run, jobs = submit_run(service, body, idempotency_key, caller.is_service_admin, token)
    with service.database.reading() as session:
        accepted = RunOut.of(run, count_results(session, [run])[run.id], base_url, session)
    afterwards.add_task(service.broker.wake, jobs)
    response.headers["Location"] = f"/api/v1/runs/{run.id}"
    return accepted


@reads.get("/runs")
def read_runs(
    session: Reading,
    caller: TheCaller,
    paging: Paged,
    base_url: BaseUrl,
    project: Annotated[str | None, Query(description="Only this project's.", examples=["hello"])] = None,
) -> Page[RunOut]:
    """Runs, newest first."""
    runs, cursor = paging.split(
        list_runs(session, caller.visible, None if project is None else get_project(session, project), paging)
    )
    tallies = count_results(session, runs)
    return Page(items=[RunOut.of(run, tallies[run.id], base_url, session) for run in runs], next=cursor)


@reads.get("/runs/{run_id:id}")
def read_run(run_id: int, session: Reading, base_url: BaseUrl) -> RunOut:
    """A run's status and the counts of its results. It is finished once it is neither queued nor running."""
    run = get_run(session, run_id)
    return RunOut.of(run, count_results(session, [run])[run.id], base_url, session)
