from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch_server.auth.writes import SMALL_BODY_BYTES, TokenName, write_router
from ulpwatch_server.history.acknowledgements import acknowledge, list_acknowledgements, withdraw
from ulpwatch_server.history.changes import changes_of, changes_of_result
from ulpwatch_server.history.schemas import AcknowledgementIn, AcknowledgementOut, ChangesOut, HistoryOut
from ulpwatch_server.history.timeline import drifted_at, timeline_of
from ulpwatch_server.projects.models import Series
from ulpwatch_server.projects.queries import get_project, get_series
from ulpwatch_server.projects.schemas import QueryText
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.queries import get_run
from ulpwatch_server.web import BaseUrl, Page, Paged, Reading, TheService

reads = APIRouter()
writes = write_router(lambda _: SMALL_BODY_BYTES)


@reads.get("/runs/{run_id:id}/changes")
def read_changes(run_id: int, session: Reading, base_url: BaseUrl) -> ChangesOut:
    """What broke, was fixed or drifted since the baseline, and the verdict of each gate."""
    return ChangesOut.of(changes_of(session, get_run(session, run_id)), base_url)


@reads.get("/projects/{project}/history")
def read_history(
    project: str,
    case: Annotated[QueryText, Query(description="A result's name.")],
    session: Reading,
    paging: Paged,
    base_url: BaseUrl,
    device: Annotated[QueryText | None, Query(description="Needed if the case runs on several.")] = None,
    branch: Annotated[QueryText | None, Query(description="The default branch, if left out.")] = None,
) -> HistoryOut:
    """One case over commits, newest first, and the commit at which its present failure began."""
    found = get_project(session, project)
    series = get_series(session, found, case, device)
    return HistoryOut.of(timeline_of(session, found, series, branch, paging), base_url)


@writes.post("/results/{result_id:id}/acknowledgements", status_code=HTTPStatus.CREATED)
def create_acknowledgement(
    result_id: int, body: AcknowledgementIn, service: TheService, token: TokenName
) -> AcknowledgementOut:
    """Marks a failure as known, or accepts a drift."""
    with service.database.writing() as session:
        made = acknowledge(session, result_id, **body.model_dump(), token=token)
        if body.kind == "accepted_drift":
            _require_drift(session, session.get_one(Result, result_id), made.series)
        return AcknowledgementOut.of(made)


def _require_drift(session: Session, result: Result, series: Series) -> None:
    """Or else it would accept in advance a rise that nobody has seen."""
    run = get_run(session, result.run_id)
    listed, _ = changes_of_result(session, run, series.id)
    if not ("drifted" in listed or drifted_at(session, run, series)):
        raise InputError(f"result {result.id}, {result.name}, passed and shows no drift to accept", "kind")


@reads.get("/projects/{project}/acknowledgements")
def read_acknowledgements(project: str, session: Reading, paging: Paged) -> Page[AcknowledgementOut]:
    """Newest first, with those that were withdrawn."""
    records, cursor = paging.split(list_acknowledgements(session, get_project(session, project), paging))
    return Page(items=[AcknowledgementOut.of(record) for record in records], next=cursor)


@writes.delete("/acknowledgements/{acknowledgement_id:id}")
def withdraw_acknowledgement(acknowledgement_id: int, service: TheService) -> AcknowledgementOut:
    """Ends its effect. The record stays."""
    with service.database.writing() as session:
        return AcknowledgementOut.of(withdraw(session, acknowledgement_id))
