"""Turns a posted run into rows: its commits, cases and results. A refused run stores nothing."""

import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import cache, partial
from http import HTTPStatus
from itertools import pairwise

from fastapi import HTTPException
from sqlalchemy import ColumnElement, exists, insert, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from ulpwatch.cases.labels import backend_of, device_label, digest, kernel_digest
from ulpwatch.cases.reported import ReportedCase
from ulpwatch.cases.run_plan import PlannedPoint, plan_run
from ulpwatch.cases.schema import NO_BACKEND, Case
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import COMPILE_TIMEOUT_S, SHRINK_TIME_S
from ulpwatch_server.auth.callers import Caller, lock_token
from ulpwatch_server.auth.scopes import ADMIN_NAME
from ulpwatch_server.broker import Job
from ulpwatch_server.commits.commit_index import index_run, lock_project, set_default_branch
from ulpwatch_server.db.engine import in_ids, insert_missing, now
from ulpwatch_server.db.lookups import ensure_project, ensure_series, find_project
from ulpwatch_server.db.tables import (
    HAS_SHORT_NAME,
    OUTDATED,
    UNPLACED,
    Acknowledgement,
    Commit,
    CommitParent,
    Part,
    Project,
    Result,
    Run,
    Series,
    StoredCase,
)
from ulpwatch_server.results.recording import Record, record_reported
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import record_tensors, record_uses, reserve_uploads, tensor_describer
from ulpwatch_server.workers.queues import Routing

# Ends the name of a further attempt at a test, or of its crash in older data. These come only when the test
# fails.
_FAILURE_SUFFIX = re.compile(r"( #\d+)?( #repeat \d+)+$| #error$")
_SHORT_HASH = re.compile(r"[0-9a-f]{7,39}")
_FULL_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# The records of the cases that a client judged, by name.
Records = dict[str, Record]
# Who posts what the service records itself. It may not run code without a sandbox.
_SERVICE = Caller(ADMIN_NAME)
# SQLite's own waiting writers sleep and try again, which leaves it idle and lets one starve.
_sqlite_write_lock = threading.Lock()


def submit_run(
    service: Service,
    request: RunIn,
    idempotency_key: str | None = None,
    caller: Caller = _SERVICE,
) -> tuple[Run, list[Job]]:
    """Returns the committed run, and the jobs that workers have yet to be woken for."""
    request_digest = digest(request.model_dump(mode="json", exclude_unset=True))
    with service.database.reading() as session:
        project = find_project(session, request.project)
        request = request.model_copy(
            update={"cases": [*request.cases, *_outcome_cases(session, project, request)]}
        )
        plans = plan_run(request.cases, tensor_describer(session, project.id if project else None))
    records = _store_reported(service, request)
    record = partial(_insert_run, service, request, idempotency_key, request_digest, plans, records, caller)
    try:
        return record()
    except IntegrityError:
        # A concurrent request with the same key came first, and this time it is found.
        return record()


def earlier_run(session: Session, project: Project, key: str, request_digest: str) -> Run | None:
    """Returns the run that used this idempotency key. Raises a 409 if that had another body."""
    earlier = session.scalar(select(Run).where(Run.project_id == project.id, Run.idempotency_key == key))
    if earlier and earlier.request_digest != request_digest:
        raise HTTPException(
            HTTPStatus.CONFLICT, f"Run {earlier.id} used this Idempotency-Key with another body."
        )
    return earlier


def jobs_where(session: Session, *conditions: ColumnElement[bool]) -> list[Job]:
    jobs = select(Result.id, Result.run_id, Result.queue).where(*conditions).order_by(Result.id)
    return [Job(*row) for row in session.execute(jobs)]


def _store_reported(service: Service, request: RunIn) -> Records:
    """Stores clients' tensors before the write lock is taken, on threads, since each waits for the disk."""
    judged = [case for case in request.cases if isinstance(case, ReportedCase)]
    with ThreadPoolExecutor(8) as threads:
        records = threads.map(lambda case: record_reported(case, service.store), judged)
        return {case.name: record for case, record in zip(judged, records, strict=True)}


def _insert_run(
    service: Service,
    request: RunIn,
    key: str | None,
    request_digest: str,
    plans: Sequence[PlannedPoint],
    records: Records,
    caller: Caller,
) -> tuple[Run, list[Job]]:
    write_lock = _sqlite_write_lock if service.database.engine.dialect.name == "sqlite" else nullcontext()
    with write_lock, service.database.writing() as session:
        project = ensure_project(session, request.project)
        lock_project(session, project)
        if key is not None and (earlier := earlier_run(session, project, key, request_digest)):
            return earlier, []
        if request.default_branch and not project.default_branch:
            set_default_branch(session, project, request.default_branch)
        commit, builds_on = _record_commits(session, project, request)
        run = Run(
            project=project,
            commit=commit,
            builds_on_id=builds_on.id if builds_on else None,
            suite=request.suite,
            audit=request.audit.model_dump() if request.audit else None,
            branch=request.branch,
            device=request.device,
            pull_request=request.pull_request,
            build_url=request.build_url,
            by_admin=caller.is_service_admin,
            token_id=lock_token(session, caller.digest),
            idempotency_key=key,
            request_digest=request_digest,
        )
        session.add(run)
        session.flush()
        index_run(session, run, request.replaces or [])
        _add_results(session, run, request, plans, records, service)
        _reserve_tensors(session, run, request, records)
        _add_evidence(session, run, records)
        _add_known_failures(session, run, request, caller.name or "")
        return run, jobs_where(session, Result.run_id == run.id, Result.status == "queued")


def _add_results(
    session: Session,
    run: Run,
    request: RunIn,
    plans: Sequence[PlannedPoint],
    records: Records,
    service: Service,
) -> None:
    planned: dict[int, list[PlannedPoint]] = defaultdict(list)
    for plan in plans:
        planned[id(plan.point.case)].append(plan)
    routing, lease_s, rows = Routing(session, service, run.by_admin), service.settings.lease_s, []
    # A judged case is all in its result, so those without a window share an empty one.
    empty_case = cache(lambda: _store_case(session, run, {"format": 1}))
    for case in request.cases:
        device = device_label(case, request.device)
        if isinstance(case, Case):
            queue = routing.queue_for(case, device)
            own = [
                {**row, "queue": queue}
                for row in _queued_rows(session, run, case, planned[id(case)], lease_s)
            ]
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


def _queued_rows(
    session: Session, run: Run, case: Case, plans: Sequence[PlannedPoint], lease_s: float
) -> list[Json]:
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
    uploads = {key for case in request.cases if isinstance(case, Case) for key in case.upload_ids}
    # All in one order, or two runs that share tensors could wait for each other.
    record_uses(session, uploads.union(*(record.tensors for record in records.values())))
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


def _outcome_cases(session: Session, project: Project | None, request: RunIn) -> list[ReportedCase]:
    """Returns results for the pytest tests that compared nothing in this run.

    Only tests with a history get one. That ends their failures, and keeps all other tests out of runs.
    """
    if project is None or not request.tests:
        return []
    present = {case.name for case in request.cases}
    of_device = Series.project_id == project.id, Series.device == (request.device or NO_BACKEND)
    absent = {
        series_id: (name, outcome)
        for series_id, name in session.execute(select(Series.id, Series.name).where(*of_device))
        if name not in present and (outcome := request.tests.get(_FAILURE_SUFFIX.sub("", name)))
    }
    newest = select(Result.element_count).where(Result.series_id == Series.id).order_by(Result.id.desc())
    compares = newest.limit(1).scalar_subquery().is_not(None)
    compared = set(session.scalars(select(Series.id).where(in_ids(Series.id, absent), compares)))
    cases = []
    for series_id, (name, outcome) in absent.items():
        is_the_test = name in request.tests
        if outcome == "xfailed" and is_the_test:
            cases.append(
                ReportedCase(name=name, status="error", message="It failed, as expected.", known="xfail")
            )
        # A comparison that was deleted has not passed.
        elif not (is_the_test and series_id in compared):
            cases.append(ReportedCase(name=name, status="passed", message="The test did not fail."))
    return cases


def _add_known_failures(session: Session, run: Run, request: RunIn, token: str) -> None:
    """Acknowledges the cases that were posted as known failures, such as pytest's xfail."""
    notes = {case.name: case.known for case in request.cases if isinstance(case, ReportedCase) and case.known}
    if not notes:
        return
    shared = {
        "project_id": run.project_id,
        "kind": "known_failure",
        "token": token,
        "posted_with_result": True,
    }
    results = session.execute(select(Result.id, Result.series_id, Result.name).where(Result.run_id == run.id))
    rows = [
        {**shared, "result_id": result_id, "series_id": series_id, "note": notes[name]}
        for result_id, series_id, name in results
        if name in notes
    ]
    session.execute(insert(Acknowledgement), rows)


def _record_commits(session: Session, project: Project, run: RunIn) -> tuple[Commit | None, Commit | None]:
    """Adds to what is known of the graph, and overwrites none of it. Returns `commit` and `builds_on`."""
    chain, graph = [run.commit, *(run.ancestors or [])] if run.commit else [], run.parents or {}
    named = [*chain, *graph, *(sha for shas in graph.values() for sha in shas)]
    commits = _ensure_commits(session, project, [*named, run.builds_on] if run.builds_on else named)
    edges: list[Json] = []
    for sha, shas in graph.items():
        commit, parents = commits[sha], [commits[parent] for parent in shas]
        first = parents[0].sha if parents else None
        # At the edge of a shallow clone git lists no parents, so having none is never final.
        if commit.parent_sha is None or (commit.parent_sha == first and not commit.parents_known):
            commit.parents_known = True
            edges += _link(commit, parents)
    for commit, parent in pairwise(dict.fromkeys(commits[sha] for sha in chain)):
        if commit.parent_sha is None:
            edges += _link(commit, [parent])
    tested = commits[run.commit] if run.commit else None
    if tested and run.committed_at and not tested.committed_at:
        tested.committed_at = run.committed_at
        # `index_run` looks again at the place of a trunk's commit that has its first run.
        if not tested.on_trunk or session.scalar(select(exists().where(Run.commit_id == tested.id))):
            _outdate(tested)
    insert_missing(session, CommitParent, edges)
    return tested, commits[run.builds_on] if run.builds_on else None


def _ensure_commits(session: Session, project: Project, stated: list[str]) -> dict[str, Commit]:
    """Returns the commits by the names that were stated, and creates the new ones."""
    if not stated:
        return {}
    full = dict(zip(stated, _expand_hashes(session, project, stated), strict=True))
    names = sorted(set(full.values()))
    insert_missing(session, Commit, [{"project_id": project.id, "sha": name} for name in names])
    rows = session.scalars(select(Commit).where(Commit.project_id == project.id, Commit.sha.in_(names)))
    by_sha = {commit.sha: commit for commit in rows}
    return {sha: by_sha[name] for sha, name in full.items()}


def _link(commit: Commit, parents: list[Commit]) -> list[Json]:
    """Returns the rows for those parents that were not known."""
    rows = [
        {"commit_id": commit.id, "number": number, "parent_id": parent.id}
        for number, parent in enumerate(parents, start=1)
        if number > 1 or commit.parent_sha is None
    ]
    if rows:
        commit.parent_sha = parents[0].sha
        _outdate(commit)
    return rows


def _outdate(commit: Commit) -> None:
    if commit.position != UNPLACED:
        commit.position = OUTDATED


def _expand_hashes(session: Session, project: Project, stated: list[str]) -> list[str]:
    """Expands abbreviated hashes, stated or stored, wherever exactly one full hash starts with them."""
    shas = select(Commit.sha).where(Commit.project_id == project.id)
    stored = set(filter(_SHORT_HASH.fullmatch, session.scalars(shas.where(HAS_SHORT_NAME))))
    short = stored.union(filter(_SHORT_HASH.fullmatch, stated))
    if not short:
        return stated
    known = set(session.scalars(shas))
    full_of = _completions(short, {sha for sha in known.union(stated) if _FULL_HASH.fullmatch(sha)})
    for abbreviation in sorted(stored.intersection(full_of)):
        if (full := full_of[abbreviation]) not in known:
            known.add(full)
            for column in (Commit.sha, Commit.parent_sha):
                named = Commit.project_id == project.id, column == abbreviation
                session.execute(update(Commit).where(*named).values({column: full}))
    return [full_of.get(sha, sha) for sha in stated]


def _completions(abbreviations: set[str], full: set[str]) -> dict[str, str]:
    matches: dict[str, list[str]] = {}
    for length in {len(abbreviation) for abbreviation in abbreviations}:
        for sha in full:
            if sha[:length] in abbreviations:
                matches.setdefault(sha[:length], []).append(sha)
    return {abbreviation: shas[0] for abbreviation, shas in matches.items() if len(shas) == 1}
