"""Turns a posted run into rows. All of it is checked first, so a refused run stores nothing."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import cache, partial
from http import HTTPStatus

from fastapi import HTTPException
from sqlalchemy import insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from ulpwatch.cases.labels import backend_of, device_label, digest, kernel_digest
from ulpwatch.cases.reported import ReportedCase
from ulpwatch.cases.run_plan import Planned, plan_run
from ulpwatch.cases.schema import Case
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import COMPILE_TIMEOUT_S, SHRINK_TIME_S
from ulpwatch_server.broker import Job
from ulpwatch_server.database import now
from ulpwatch_server.history.placing import lock_project, place_run, set_default_branch
from ulpwatch_server.hosts.queries import Routing
from ulpwatch_server.projects.commits import record_commits
from ulpwatch_server.projects.models import Project
from ulpwatch_server.projects.queries import ensure_project, ensure_series, find_project
from ulpwatch_server.results.models import Part, Result
from ulpwatch_server.results.queries import jobs_where
from ulpwatch_server.results.recording import Record
from ulpwatch_server.results.reported import record_reported
from ulpwatch_server.runs.models import Run, StoredCase
from ulpwatch_server.runs.pytest_outcomes import add_known_failures, outcome_cases
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.queries import describer, record_tensors, reserve_uploads
from ulpwatch_server.tensors.uses import note_uses

# Those of the cases that were judged elsewhere, by name.
Records = dict[str, Record]
# SQLite's own waiting writers sleep and try again, which leaves it idle and lets one starve.
_sqlite_turn = threading.Lock()


def submit_run(
    service: Service,
    request: RunIn,
    idempotency_key: str | None = None,
    by_admin: bool = False,
    token: str = "admin",
) -> tuple[Run, list[Job]]:
    """Returns the committed run, and the jobs that workers have yet to be woken for."""
    request_digest = digest(request.model_dump(mode="json", exclude_unset=True))
    with service.database.reading() as session:
        project = find_project(session, request.project)
        request = request.model_copy(
            update={"cases": [*request.cases, *outcome_cases(session, project, request)]}
        )
        plans = plan_run(request.cases, describer(session, project.id if project else None))
    records = _store_reported(service, request)
    record = partial(
        _record, service, request, idempotency_key, request_digest, plans, records, by_admin, token
    )
    try:
        return record()
    except IntegrityError:
        # A concurrent request with the same key came first, and this time it is found.
        return record()


def _store_reported(service: Service, request: RunIn) -> Records:
    """Before the write lock is taken, and on threads, because each file waits for the disk."""
    judged = [case for case in request.cases if isinstance(case, ReportedCase)]
    with ThreadPoolExecutor(8) as threads:
        records = threads.map(lambda case: record_reported(case, service.store), judged)
        return {case.name: record for case, record in zip(judged, records, strict=True)}


def _record(
    service: Service,
    request: RunIn,
    key: str | None,
    request_digest: str,
    plans: Sequence[Planned],
    records: Records,
    by_admin: bool,
    token: str,
) -> tuple[Run, list[Job]]:
    turn = _sqlite_turn if service.database.engine.dialect.name == "sqlite" else nullcontext()
    with turn, service.database.writing() as session:
        project = ensure_project(session, request.project)
        lock_project(session, project)
        if key is not None and (earlier := earlier_run(session, project, key, request_digest)):
            return earlier, []
        if request.default_branch and not project.default_branch:
            set_default_branch(session, project, request.default_branch)
        commit, builds_on = record_commits(session, project, request)
        run = Run(
            project=project,
            commit=commit,
            builds_on_id=builds_on.id if builds_on else None,
            suite=request.suite,
            branch=request.branch,
            device=request.device,
            pull_request=request.pull_request,
            build_url=request.build_url,
            by_admin=by_admin,
            idempotency_key=key,
            request_digest=request_digest,
        )
        session.add(run)
        session.flush()
        place_run(session, run, request.replaces or [])
        _add_results(session, run, request, plans, records, service)
        _reserve_tensors(session, run, request, records)
        _add_evidence(session, run, records)
        add_known_failures(session, run, request, token)
        return run, jobs_where(session, Result.run_id == run.id, Result.status == "queued")


def earlier_run(session: Session, project: Project, key: str, request_digest: str) -> Run | None:
    earlier = session.scalar(select(Run).where(Run.project_id == project.id, Run.idempotency_key == key))
    if earlier and earlier.request_digest != request_digest:
        raise HTTPException(
            HTTPStatus.CONFLICT, f"Run {earlier.id} used this Idempotency-Key with another body."
        )
    return earlier


def _add_results(
    session: Session, run: Run, request: RunIn, plans: Sequence[Planned], records: Records, service: Service
) -> None:
    planned: dict[int, list[Planned]] = defaultdict(list)
    for plan in plans:
        planned[id(plan.point.case)].append(plan)
    routing, lease_s, rows = Routing(session, service, run.by_admin), service.settings.lease_s, []
    # A judged case is all in its result, so those without a window share an empty one.
    empty_case = cache(lambda: _store_case(session, run, {"format": 1}))
    for case in request.cases:
        device = device_label(case, request.device)
        if isinstance(case, Case):
            queue = routing.queue_for(case, device)
            own = [{**row, "queue": queue} for row in _queued(session, run, case, planned[id(case)], lease_s)]
        else:
            record = records[case.name]
            spec = {"format": case.format, "windows": record.windows}
            case_id = _store_case(session, run, spec) if record.windows else empty_case()
            own = [{**record.columns, "case_id": case_id, "finished_at": run.created_at}]
        rows += [{**row, "run_id": run.id, "device": device} for row in own]
    series = ensure_series(session, run.project, [(row["name"], row["device"]) for row in rows])
    session.execute(
        insert(Result).execution_options(render_nulls=True),
        [{**row, "series_id": series[row["name"], row["device"]]} for row in rows],
    )


def _queued(session: Session, run: Run, case: Case, plans: Sequence[Planned], lease_s: float) -> list[Json]:
    spec = {"format": case.format, **jsonable(case.model_dump(exclude_unset=True))}
    shared = {
        "case_id": _store_case(session, run, spec, _time_limit_s(case)),
        "base_name": case.name,
        "op": case.op,
        "backend": backend_of(case),
        "kernel_digest": kernel_digest(case),
        "due_at": now() + timedelta(seconds=lease_s),
    }
    return [
        {
            **shared,
            "name": plan.point.name,
            "dtype": plan.dtype.name,
            "dims": plan.point.dims,
            "params": plan.point.params,
            "hard_values": plan.point.hard_values,
            "checks_digest": plan.checks_digest,
        }
        for plan in plans
    ]


def _store_case(session: Session, run: Run, spec: Json, time_limit_s: float = 0) -> int:
    values = {"run_id": run.id, "time_limit_s": time_limit_s, "spec": spec}
    return session.scalars(insert(StoredCase).values(values).returning(StoredCase.id)).one()


def _reserve_tensors(session: Session, run: Run, request: RunIn, records: Records) -> None:
    uploads = {key for case in request.cases if isinstance(case, Case) for key in case.tensor_ids}
    # All in one order, or two runs that share tensors could wait for each other.
    note_uses(session, uploads.union(*(record.tensors for record in records.values())))
    if refusal := reserve_uploads(session, run.project_id, uploads):
        raise InputError(refusal, "cases")


def _add_evidence(session: Session, run: Run, records: Records) -> None:
    tensors = {key: kind for record in records.values() for key, kind in record.tensors.items()}
    record_tensors(session, run.project_id, tensors)
    if any(record.parts for record in records.values()):
        results = session.execute(select(Result.id, Result.name).where(Result.run_id == run.id))
        parts = [
            {**part, "result_id": result_id}
            for result_id, name in results
            if name in records
            for part in records[name].parts
        ]
        session.execute(insert(Part).execution_options(render_nulls=True), parts)


def _time_limit_s(case: Case) -> float:
    """`guard_page_all` launches twice, and shrinking may start one more round just before its deadline."""
    once = len(case.kernels + case.references) * (2 * case.repeat * case.timeout_s + COMPILE_TIMEOUT_S)
    return 2 * once + SHRINK_TIME_S if case.shrink else once
