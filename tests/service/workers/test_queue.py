"""The life of a job, step by step, on a real database and broker."""

from datetime import timedelta

import numpy as np
import pytest
import sqlalchemy as sa

from tests.conftest import STACKS
from tests.slots import local_slot
from ulpwatch_server.broker import QUEUE_PREFIX
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.lookups import ensure_project
from ulpwatch_server.db.tables import Result
from ulpwatch_server.results.recording import Record
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.storage.catalog import record_tensors
from ulpwatch_worker import supervisor
from ulpwatch_worker.queue import claim_next, finish, release
from ulpwatch_worker.sweeper import sweep

CASE = {"name": "pair", "actual": {"values": [1]}, "expected": {"values": [1]}}


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


@pytest.fixture
def job(service):
    return submit_run(service, RunIn.parse({"project": "p", "cases": [CASE]}))[1][0]


def row(service):
    with service.database.reading() as session:
        return session.scalars(sa.select(Result)).one()


def sweep_when_due(service):
    with service.database.writing() as session:
        session.execute(
            sa.update(Result).where(Result.due_at.is_not(None)).values(due_at=now() - timedelta(seconds=1))
        )
    sweep(service)


def take_messages(service):
    with service.broker.celery.connection_for_read() as connection:
        channel = connection.default_channel
        return list(iter(lambda: channel.basic_get(QUEUE_PREFIX + "external", no_ack=True), None))


def test_a_message_that_comes_twice_runs_its_case_once(service, job):
    for _ in range(2):
        local_slot(service).verify_batch(job.run_id, [job.result_id])
    assert (row(service).status, row(service).attempt, row(service).due_at) == ("passed", 1, None)


def test_a_worker_that_wakes_after_its_lease_writes_nothing(service, job):
    late = claim_next(service, [job.result_id], "late")
    assert claim_next(service, [job.result_id], "other") is None
    sweep_when_due(service)
    current = claim_next(service, [job.result_id], "current")
    with service.database.writing() as session:
        assert not finish(session, late, Record({"status": "passed"}))
        assert finish(session, current, Record({"status": "failed"}))
    assert row(service).status == "failed"


def test_three_lost_leases_end_in_an_error(service, job):
    for _ in range(3):
        assert claim_next(service, [job.result_id], "doomed")
        sweep_when_due(service)
    assert (row(service).status, row(service).error_kind) == ("error", "infrastructure")


def test_stopping_a_worker_costs_its_job_no_attempt(service, job):
    claim_next(service, [job.result_id], "stopped")
    with service.database.writing() as session:
        release(session, "stopped")
    assert (row(service).status, row(service).attempts_left) == ("queued", 3)


def test_a_lost_message_is_sent_again_and_a_waiting_one_is_not(service, job):
    for _ in range(2):
        for _ in range(3):
            sweep(service)
        assert len(take_messages(service)) == 1
    local_slot(service).work([job.queue])
    sweep(service)
    assert (row(service).status, take_messages(service)) == ("passed", [])


def test_a_worker_that_idles_beside_messages_is_found_stuck(service, job, monkeypatch):
    monkeypatch.setattr(supervisor, "_STUCK_AFTER_S", 0)
    watchdog = supervisor.ConsumerWatchdog(service, "w")
    assert not watchdog.is_stuck([job.queue])
    service.broker.wake([job])
    assert watchdog.is_stuck([job.queue])
    claim_next(service, [job.result_id], "w")
    assert not watchdog.is_stuck([job.queue])


@pytest.mark.parametrize("stack", ["sqlite"], indirect=True)
def test_only_delivered_messages_are_pruned(service, job):
    service.broker.wake([job])
    take_messages(service)
    service.broker.wake([job])
    service.broker.prune()
    with sa.create_engine(
        sa.URL.create("sqlite", database=str(service.settings.data / "broker.db"))
    ).connect() as broker:
        assert broker.scalar(sa.text("SELECT count(*) FROM kombu_message")) == 1
    assert len(take_messages(service)) == 1


def test_a_damaged_stored_tensor_is_our_error_and_not_a_failure(service):
    record = Record()
    tensor = {"tensor": record.keep(service.store, np.ones(4))}
    with service.database.writing() as session:
        record_tensors(session, ensure_project(session, "p").id, record.tensors)
    (job,) = submit_run(
        service, RunIn.parse({"project": "p", "cases": [{**CASE, "actual": tensor, "expected": tensor}]})
    )[1]
    (path,) = service.settings.data.glob("tensors/*/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    for _ in range(3):
        local_slot(service).verify_batch(job.run_id, [job.result_id])
    assert (row(service).status, row(service).error_kind, row(service).attempt) == (
        "error",
        "infrastructure",
        3,
    )
    assert "damaged" in row(service).error_message
