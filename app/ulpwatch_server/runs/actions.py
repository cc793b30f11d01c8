"""Cancel and rerun, from a run's page and from the API."""

from http import HTTPStatus
from typing import Annotated

from fastapi import BackgroundTasks, Header, Query, Response
from pydantic import ConfigDict, Field
from sqlalchemy import update

from ulpwatch.validation import Model
from ulpwatch_server.auth.callers import TheCaller
from ulpwatch_server.auth.writes import SMALL_BODY_BYTES, action_router, write_router
from ulpwatch_server.database import MAX_ID, now
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run
from ulpwatch_server.runs.queries import count_results, get_run
from ulpwatch_server.runs.rerun import Which, rerun
from ulpwatch_server.runs.schemas import RunOut
from ulpwatch_server.service import Service
from ulpwatch_server.web import BaseUrl, TheService, see_other

forms = action_router()
writes = write_router(lambda _: SMALL_BODY_BYTES)


class RerunIn(Model):
    model_config = ConfigDict(defer_build=False)

    cases: Which = Field("all", description="Those that a client judged are left out either way.")


def cancel(service: Service, run_id: int) -> Run:
    """A worker holds a lease only on a running result, so one that finishes later can write nothing."""
    with service.database.writing() as session:
        run = get_run(session, run_id)
        waiting = update(Result).where(Result.run_id == run.id, Result.status.in_(["queued", "running"]))
        session.execute(waiting.values(status="cancelled", due_at=None, finished_at=now()))
        return run


@writes.post("/runs/{run_id:id}/cancel")
def cancel_run(run_id: int, service: TheService, base_url: BaseUrl) -> RunOut:
    """Ends the queued and running results as `cancelled`, and stops their kernels. Finished ones stay."""
    return _described(service, cancel(service, run_id), base_url)


@writes.post("/runs/{run_id:id}/rerun", status_code=HTTPStatus.ACCEPTED)
def create_rerun(
    run_id: int,
    service: TheService,
    caller: TheCaller,
    base_url: BaseUrl,
    response: Response,
    afterwards: BackgroundTasks,
    body: RerunIn | None = None,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description="A repeat returns the first rerun.")
    ] = None,
) -> RunOut:
    """Queues the same cases as a new run of the same commit. With none to queue, the answer is 409."""
    run, jobs = rerun(service, caller, run_id, body.cases if body else "all", idempotency_key)
    afterwards.add_task(service.broker.wake, jobs)
    response.headers["Location"] = f"/api/v1/runs/{run.id}"
    return _described(service, run, base_url)


def _described(service: Service, run: Run, base_url: str) -> RunOut:
    with service.database.reading() as session:
        return RunOut.of(run, count_results(session, [run])[run.id], base_url, session)


@forms.post("/runs/{run_id:id}/cancel")
def cancel_from_page(run_id: int, service: TheService) -> Response:
    return see_other(f"/runs/{cancel(service, run_id).id}")


@forms.post("/runs/{run_id:id}/rerun")
def rerun_from_page(
    run_id: int,
    service: TheService,
    caller: TheCaller,
    afterwards: BackgroundTasks,
    cases: Which = "all",
    after: Annotated[int, Query(ge=0, le=MAX_ID)] = 0,
) -> Response:
    """`after` counts the reruns that the page knew of, so two clicks on one page ask for the same run."""
    run, jobs = rerun(service, caller, run_id, cases, f"rerun {after + 1} of run {run_id}: {cases}")
    afterwards.add_task(service.broker.wake, jobs)
    return see_other(f"/runs/{run.id}")
