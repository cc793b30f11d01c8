"""The API's routes for changes, history and acknowledgements, and their JSON."""

from datetime import datetime
from http import HTTPStatus
from typing import Annotated, Literal, Self
from urllib.parse import urlencode

from fastapi import APIRouter, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.validation import Label, Model
from ulpwatch_server.auth.callers import TokenName
from ulpwatch_server.db.lookups import get_project, get_run, get_series
from ulpwatch_server.db.tables import Acknowledgement, AcknowledgementKind, Result, Series
from ulpwatch_server.history.acknowledgements import acknowledge, list_acknowledgements, withdraw
from ulpwatch_server.history.changes import Changes, changes_of, changes_of_result
from ulpwatch_server.history.drift import Drift
from ulpwatch_server.history.parts import latest_part
from ulpwatch_server.history.timeline import Blame, Step, Timeline, details_of, drifted_at, timeline_of
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.web.dependencies import (
    BaseUrl,
    Page,
    PagingDep,
    QueryText,
    ServiceDep,
    SessionDep,
    WebLink,
)
from ulpwatch_server.web.request_limits import write_router

_MAX_NOTE_LENGTH = 2000

Figure = Annotated[float, PlainSerializer(jsonable, return_type=float | Literal["Infinity"])]

reads = APIRouter()
writes = write_router()


def _readable(note: str) -> str:
    if not note.strip() or not "".join(note.split()).isprintable():
        raise InputError("expected a few words that say why, with no control characters")
    return note.strip()


class AcknowledgementIn(Model):
    model_config = ConfigDict(defer_build=False)

    kind: AcknowledgementKind
    note: Annotated[str, Field(max_length=_MAX_NOTE_LENGTH), AfterValidator(_readable)]
    link: WebLink | None = None
    author: Label | None = None


class AcknowledgementOut(BaseModel):
    id: int
    kind: AcknowledgementKind
    result_id: int
    name: str
    device: str
    note: str
    link: str | None
    author: str | None = Field(description="As stated.")
    token: str = Field(description="The name of the token that was used.")
    created_at: datetime
    withdrawn_at: datetime | None

    @classmethod
    def of(cls, record: Acknowledgement) -> Self:
        series = {"name": record.series.name, "device": record.series.device}
        return cls(
            **series, **{name: getattr(record, name) for name in cls.model_fields if name not in series}
        )


class DriftOut(BaseModel):
    statistic: str
    before: Figure
    after: Figure
    factor: Figure

    @classmethod
    def of(cls, drift: Drift) -> Self:
        return cls(statistic=drift.statistic, before=drift.before, after=drift.after, factor=drift.factor)


class ChangeOut(BaseModel):
    name: str
    device: str
    status: str | None
    result_id: int | None
    url: str | None
    baseline_status: str | None
    baseline_result_id: int | None
    tolerance_used: Figure | None
    baseline_tolerance_used: Figure | None
    changed: list[str] = Field(description="Which of `inputs`, `checks`, `kernel` and `output` differ.")
    message: str | None
    drift: DriftOut | None
    acknowledgement: AcknowledgementOut | None

    @classmethod
    def of(cls, change: Change, base_url: str) -> Self:
        after, before, record = change.after, change.before, change.acknowledgement
        return cls(
            name=change.name,
            device=change.device,
            status=after.status if after else None,
            result_id=after.id if after else None,
            url=f"{base_url}/results/{after.id}" if after else None,
            baseline_status=before.status if before else None,
            baseline_result_id=before.id if before else None,
            tolerance_used=after.tolerance_used if after else None,
            baseline_tolerance_used=before.tolerance_used if before else None,
            changed=change.changed,
            message=change.message,
            drift=DriftOut.of(change.drift) if change.drift else None,
            acknowledgement=AcknowledgementOut.of(record) if record else None,
        )


class BaselineOut(BaseModel):
    id: int
    url: str
    commit: str | None
    branch: str | None


class Gate(BaseModel):
    any: str = Field(description="The run's status.")
    new: str = Field(description="Its status if old and known failures had passed.")


class ChangesOut(BaseModel):
    baseline: BaselineOut | None
    new_failures: list[ChangeOut]
    fixed: list[ChangeOut]
    still_failing: list[ChangeOut]
    drifted: list[ChangeOut]
    flaky: list[ChangeOut]
    added: list[ChangeOut]
    missing: list[ChangeOut] = Field(description="Gone, or no longer verified.")
    redefined: list[ChangeOut] = Field(description="No longer failing, but with other checks or inputs.")
    not_run: list[ChangeOut] = Field(description="Cancelled, or ended by an infrastructure error.")
    gate: Gate

    @classmethod
    def of(cls, changes: Changes, base_url: str) -> Self:
        baseline = None
        if run := changes.baseline:
            commit = run.commit.sha if run.commit else None
            baseline = BaselineOut(
                id=run.id, url=f"{base_url}/runs/{run.id}", commit=commit, branch=run.branch
            )
        lists = {
            name: [ChangeOut.of(item, base_url) for item in items] for name, items in changes.lists.items()
        }
        return cls(baseline=baseline, gate=Gate(**changes.gate), **lists)


class RerunOut(BaseModel):
    id: int
    run_id: int
    status: str


class StepOut(BaseModel):
    commit: str
    committed_at: datetime | None
    branch: str | None
    status: str
    stats: Json | None
    tolerance_used: Figure | None
    result_id: int
    run_id: int
    url: str
    results: list[RerunOut] = Field(description="Every result at this commit. The worst is the one shown.")
    changed: list[str] = Field(description="Which of `inputs`, `checks`, `kernel` and `output` differ.")
    drift: DriftOut | None
    flaky: bool
    acknowledgement: AcknowledgementOut | None

    @classmethod
    def of(cls, step: Step, branch: str | None, stats: Json | None, part: str | None, base_url: str) -> Self:
        sample, record = step.sample, step.acknowledgement
        return cls(
            commit=step.commit.sha,
            committed_at=step.commit.committed_at,
            branch=branch,
            status=sample.status,
            stats=stats,
            tolerance_used=sample.tolerance_used,
            result_id=sample.id,
            run_id=sample.run_id,
            url=f"{base_url}/results/{sample.id}" + (f"?{urlencode({'part': part})}" if part else ""),
            results=[RerunOut(id=each.id, run_id=each.run_id, status=each.status) for each in step.reruns],
            changed=step.changed,
            drift=DriftOut.of(step.drift) if step.drift else None,
            flaky=step.flaky,
            acknowledgement=AcknowledgementOut.of(record) if record else None,
        )


class BreakOut(BaseModel):
    first_bad: str
    last_good: str | None
    untested: list[str]
    fixed_at: str


class HistoryOut(Page[StepOut]):
    case: str
    part: str | None
    device: str
    branch: str | None
    first_bad: str | None
    last_good: str | None
    untested: list[str] = Field(description="The commits between those two, newest first.")
    last_break: BreakOut | None = Field(description="For a case that has passed since, where it last failed.")

    @classmethod
    def of(cls, session: Session, timeline: Timeline, base_url: str) -> Self:
        details = details_of(session, timeline)
        is_fixed = timeline.blame.fixed_at is not None
        present = Blame() if is_fixed else timeline.blame
        return cls(
            items=[StepOut.of(x, *details[x.sample.id], timeline.part, base_url) for x in timeline.steps],
            next=timeline.next,
            case=timeline.series.name,
            part=timeline.part,
            device=timeline.series.device,
            branch=timeline.branch,
            first_bad=present.first_bad,
            last_good=present.last_good,
            untested=list(present.untested),
            last_break=BreakOut.model_validate(timeline.blame, from_attributes=True) if is_fixed else None,
        )


@reads.get("/runs/{run_id:id}/changes")
def read_changes(run_id: int, session: SessionDep, base_url: BaseUrl) -> ChangesOut:
    """What broke, was fixed or drifted since the baseline, and the verdict of each gate."""
    return ChangesOut.of(changes_of(session, get_run(session, run_id)), base_url)


@reads.get("/projects/{project}/history")
def read_history(
    project: str,
    case: Annotated[QueryText, Query(description="A result's name.")],
    session: SessionDep,
    paging: PagingDep,
    base_url: BaseUrl,
    device: Annotated[QueryText | None, Query(description="Needed if the case runs on several.")] = None,
    branch: Annotated[QueryText | None, Query(description="The default branch, if left out.")] = None,
    part: Annotated[
        QueryText | None, Query(description="Follow only this part, such as a model's layer.")
    ] = None,
) -> HistoryOut:
    """One case over commits, newest first, and the commit at which its present failure began."""
    found = get_project(session, project)
    series = get_series(session, found, case, device)
    if part:
        latest_part(session, [series], part)
    return HistoryOut.of(session, timeline_of(session, found, series, branch, paging, part or None), base_url)


@writes.post("/results/{result_id:id}/acknowledgements", status_code=HTTPStatus.CREATED)
def create_acknowledgement(
    result_id: int, body: AcknowledgementIn, service: ServiceDep, token: TokenName
) -> AcknowledgementOut:
    """Marks a failure as known, or accepts a drift."""
    with service.database.writing() as session:
        created = acknowledge(session, result_id, **body.model_dump(), token=token)
        if body.kind == "accepted_drift":
            _require_drift(session, session.get_one(Result, result_id), created.series)
        return AcknowledgementOut.of(created)


def _require_drift(session: Session, result: Result, series: Series) -> None:
    """Without this check, a drift could be accepted before anyone has seen it."""
    run = get_run(session, result.run_id)
    listed, _ = changes_of_result(session, run, series.id)
    if not ("drifted" in listed or drifted_at(session, run, series)):
        raise InputError(f"result {result.id}, {result.name}, passed and shows no drift to accept", "kind")


@reads.get("/projects/{project}/acknowledgements")
def read_acknowledgements(project: str, session: SessionDep, paging: PagingDep) -> Page[AcknowledgementOut]:
    """Newest first, with those that were withdrawn."""
    records, cursor = paging.split(list_acknowledgements(session, get_project(session, project), paging))
    return Page(items=[AcknowledgementOut.of(record) for record in records], next=cursor)


@writes.delete("/acknowledgements/{acknowledgement_id:id}")
def withdraw_acknowledgement(acknowledgement_id: int, service: ServiceDep) -> AcknowledgementOut:
    """Ends its effect. The record stays."""
    with service.database.writing() as session:
        return AcknowledgementOut.of(withdraw(session, acknowledgement_id))
