"""Cancels and reruns a run. A rerun is a new run with the same cases, and no verdict is carried over."""

from collections.abc import Sequence
from datetime import timedelta
from http import HTTPStatus
from typing import Literal, get_args

from fastapi import HTTPException
from sqlalchemy import ColumnElement, RowMapping, and_, func, insert, select
from sqlalchemy.orm import Session

from ulpwatch.cases.labels import digest
from ulpwatch.cases.schema import Case
from ulpwatch.errors import InputError
from ulpwatch_server.auth.callers import Caller, ForbiddenError, lock_token
from ulpwatch_server.auth.permissions import require_scope_for
from ulpwatch_server.broker import Job
from ulpwatch_server.commits.commit_index import lock_project
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.lookups import cancel_results, get_run
from ulpwatch_server.db.tables import Result, Run, StoredCase
from ulpwatch_server.runs.submit import earlier_run, jobs_where
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import reserve_uploads
from ulpwatch_server.workers.queues import Routing

# The columns that say which point of which case a result is.
_COPIED = (
    *(Result.case_id, Result.series_id, Result.name, Result.base_name, Result.op, Result.dtype, Result.dims),
    *(Result.params, Result.hard_values, Result.device, Result.backend),
    *(Result.kernel_digest, Result.checks_digest),
)

RerunCases = Literal["all", "not_passed"]


def cancel(service: Service, run_id: int) -> Run:
    with service.database.writing() as session:
        run = get_run(session, run_id)
        cancel_results(session, Result.run_id == run.id)
        return run


def rerun(
    service: Service, caller: Caller, run_id: int, which: RerunCases, key: str | None
) -> tuple[Run, list[Job]]:
    """Returns the committed run, and the jobs that workers have yet to be woken for."""
    request_digest = digest(["rerun", run_id, which])
    with service.database.writing() as session:
        source = get_run(session, run_id)
        lock_project(session, source.project)
        if key is not None and (earlier := earlier_run(session, source.project, key, request_digest)):
            return earlier, []
        points = _points(session, source, which)
        # It has no `build_url`, since no CI job posted it.
        copied = ("commit", "builds_on_id", "branch", "device", "pull_request")
        labels = {name: getattr(source, name) for name in copied}
        run = Run(project=source.project, **labels, rerun_of=source.id)
        run.idempotency_key, run.request_digest = key, request_digest
        run.by_admin, run.token_id = _by_admin(source, caller), lock_token(session, caller.digest)
        session.add(run)
        session.flush()
        _queue_points(session, caller, run, points, service)
        return run, jobs_where(session, Result.run_id == run.id)


def count_reruns(session: Session, run: Run) -> int:
    later = select(func.count()).where(Run.project_id == run.project_id, Run.id > run.id)
    return session.scalars(later.where(Run.rerun_of == run.id)).one()


def rerun_refusals(session: Session, service: Service, caller: Caller, run: Run) -> dict[str, str | None]:
    """Returns, for each kind of rerun, the 403 that a caller who may submit would get."""
    refusals: dict[str, str | None] = dict.fromkeys(get_args(RerunCases))
    if not (caller.may_submit and caller.covers(run.project)) or _by_admin(run, caller):
        return refusals
    routing = Routing(session, service, by_admin=False)
    for which in get_args(RerunCases):
        # Cases that shared a queue and a device are refused alike, so one stands for them all.
        firsts = select(func.min(Result.id)).where(_wanted(run, which), Result.judged_by == "worker")
        firsts = firsts.group_by(Result.queue, Result.device).correlate(None)
        query = select(StoredCase.spec, Result.device).join(Result.case).where(Result.id.in_(firsts))
        try:
            for spec, device in session.execute(query).all():
                require_scope_for(caller, [case := Case.parse(spec)])
                routing.queue_for(case, device)
        except (ForbiddenError, InputError) as refusal:
            refusals[which] = refusal.detail if isinstance(refusal, ForbiddenError) else str(refusal)
    return refusals


def _by_admin(source: Run, caller: Caller) -> bool:
    """The admin's click on Rerun does not vouch for someone else's code."""
    return source.by_admin and caller.is_service_admin


def _wanted(source: Run, which: RerunCases) -> ColumnElement[bool]:
    of_run = Result.run_id == source.id
    return and_(of_run, Result.status != "passed") if which == "not_passed" else of_run


def _points(session: Session, source: Run, which: RerunCases) -> Sequence[RowMapping]:
    wanted = _wanted(source, which)
    query = select(*_COPIED).where(wanted, Result.judged_by == "worker").order_by(Result.id)
    if points := session.execute(query).mappings().all():
        return points
    if session.scalar(select(Result.id).where(wanted).limit(1)) is None:
        raise HTTPException(HTTPStatus.CONFLICT, f"Every case of run {source.id} passed.")
    cases = "cases" if which == "all" else "cases that did not pass"
    raise HTTPException(
        HTTPStatus.CONFLICT,
        f"In run {source.id}, the {cases} were judged by a client, so only that client can run them again.",
    )


def _queue_points(
    session: Session, caller: Caller, run: Run, points: Sequence[RowMapping], service: Service
) -> None:
    used = {point["case_id"] for point in points}
    stored = session.scalars(select(StoredCase).where(StoredCase.run_id == run.rerun_of))
    originals = [each for each in stored if each.id in used]
    copies = {
        each.id: StoredCase(run_id=run.id, time_limit_s=each.time_limit_s, spec=each.spec)
        for each in originals
    }
    session.add_all(copies.values())
    session.flush()
    cases, routing = (
        {each.id: Case.parse(each.spec) for each in originals},
        Routing(session, service, run.by_admin),
    )
    require_scope_for(caller, cases.values())
    uploads = {key for case in cases.values() for key in case.upload_ids}
    if refusal := reserve_uploads(session, run.project_id, uploads):
        raise HTTPException(HTTPStatus.CONFLICT, refusal)
    shared = {"run_id": run.id, "due_at": now() + timedelta(seconds=service.settings.lease_s)}
    rows = [
        {
            **point,
            **shared,
            "case_id": copies[point["case_id"]].id,
            # Workers may have claimed or given up the label since.
            "queue": routing.queue_for(cases[point["case_id"]], point["device"]),
        }
        for point in points
    ]
    session.execute(insert(Result).execution_options(render_nulls=True), rows)
