"""Turns a posted run into rows. All of it is checked first, so a refused run stores nothing."""

from collections.abc import Sequence
from datetime import timedelta
from http import HTTPStatus

from fastapi import HTTPException
from sqlalchemy import insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from app.broker import Job
from app.database import now
from app.hosts.queries import claimed_labels, queue_for
from app.projects.models import Project
from app.projects.queries import ensure_project, ensure_series, find_project, record_commit
from app.results.models import Result
from app.results.queries import jobs_where
from app.runs.models import Run, StoredCase
from app.runs.schemas import RunIn
from app.service import Service
from app.tensors.queries import describer
from ulpwatch.cases.labels import backend_of, checks_digest, device_label, digest, kernel_digest
from ulpwatch.cases.plan import plan_run
from ulpwatch.cases.schema import Case
from ulpwatch.cases.single import Plan
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import COMPILE_TIMEOUT_S, SHRINK_TIME_S


def submit_run(service: Service, request: RunIn, idempotency_key: str | None = None) -> tuple[Run, list[Job]]:
    """Returns the committed run, and the jobs that workers have yet to be woken for."""
    with service.database.reading() as session:
        project = find_project(session, request.project)
        plans = plan_run(request.cases, describer(session, project.id if project else None))
    try:
        return _record(service, request, idempotency_key, plans)
    except IntegrityError:
        # A concurrent request with the same key came first, and this time it is found.
        return _record(service, request, idempotency_key, plans)


def _record(
    service: Service, request: RunIn, key: str | None, plans: Sequence[Plan]
) -> tuple[Run, list[Job]]:
    request_digest = digest(request.model_dump(mode="json", exclude_unset=True))
    with service.database.writing() as session:
        project = ensure_project(session, request.project)
        if key is not None and (earlier := _earlier_run(session, project, key, request_digest)):
            return earlier, []
        run = Run(
            project=project,
            commit=None,
            branch=request.branch,
            device=request.device,
            idempotency_key=key,
            request_digest=request_digest,
        )
        if request.commit:
            run.commit = record_commit(
                session, project, request.commit, request.ancestors or [], request.committed_at
            )
        session.add(run)
        session.flush()
        _add_results(session, run, request, plans, service.settings.lease_s)
        return run, jobs_where(session, Result.run_id == run.id)


def _earlier_run(session: Session, project: Project, key: str, request_digest: str) -> Run | None:
    earlier = session.scalar(select(Run).where(Run.project_id == project.id, Run.idempotency_key == key))
    if earlier and earlier.request_digest != request_digest:
        raise HTTPException(
            HTTPStatus.CONFLICT, f"Run {earlier.id} used this Idempotency-Key with another body."
        )
    return earlier


def _add_results(session: Session, run: Run, request: RunIn, plans: Sequence[Plan], lease_s: float) -> None:
    shared: dict[int, Json] = {}
    claimed = claimed_labels(session)
    for case in request.cases:
        spec = {"format": case.format, **jsonable(case.model_dump(exclude_unset=True))}
        device = device_label(case, request.device)
        shared[id(case)] = {
            "case_id": session.scalar(
                insert(StoredCase)
                .values(run_id=run.id, time_limit_s=_time_limit_s(case), spec=spec)
                .returning(StoredCase.id)
            ),
            "base_name": case.name,
            "op": case.op,
            "device": device,
            "backend": backend_of(case),
            "queue": queue_for(case, device, claimed),
            "kernel_digest": kernel_digest(case),
        }
    rows = [
        {
            **shared[id(plan.point.case)],
            "run_id": run.id,
            "name": plan.point.name,
            "dtype": plan.dtype.name,
            "dims": plan.point.dims,
            "params": plan.point.params,
            "hard_values": plan.point.hard_values,
            "checks_digest": checks_digest(plan),
            "due_at": now() + timedelta(seconds=lease_s),
        }
        for plan in plans
    ]
    series = ensure_series(session, run.project, [(row["name"], row["device"]) for row in rows])
    session.execute(
        insert(Result).execution_options(render_nulls=True),
        [{**row, "series_id": series[row["name"], row["device"]]} for row in rows],
    )


def _time_limit_s(case: Case) -> float:
    """`guard_page_all` launches twice, and shrinking may start one more round just before its deadline."""
    once = len(case.kernels + case.references) * (2 * case.repeat * case.timeout_s + COMPILE_TIMEOUT_S)
    return 2 * once + SHRINK_TIME_S if case.shrink else once
