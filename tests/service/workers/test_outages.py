"""One fault at a time, at the moment where it does most harm. The soak strikes at random."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import sqlalchemy as sa

from benchmarks.soak.lab import CannotMountError, filled, small_disk
from tests.conftest import need
from tests.kernels import add_case, run_all, run_one
from tests.server import ROOT, wait_for
from tests.services import Postgres, postgres_programs
from tests.slots import local_slot
from ulpwatch_server.auth.callers import ADMIN
from ulpwatch_server.broker import Broker
from ulpwatch_server.db import engine
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.db.tables import Result
from ulpwatch_server.results.recording import Record
from ulpwatch_server.runs.actions import cancel
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_worker import queue, retry, verifier
from ulpwatch_worker.queue import claim_next, finish, lease_transaction
from ulpwatch_worker.sweeper import Sweeper, sweep

FAILING = {"name": "pair", "actual": {"values": [1]}, "expected": {"values": [2]}}


@pytest.fixture
def disk(tmp_path):
    try:
        with small_disk(tmp_path / "disk") as mounted:
            yield mounted
    except CannotMountError as error:
        need(False, str(error))


@pytest.fixture(scope="module")
def own_postgres():
    need(postgres_programs(), "install the package postgresql")
    with Postgres(fsync="off", deadlock_timeout="50ms") as running:
        yield running


@pytest.fixture
def on_postgres(own_postgres, tmp_path):
    service = Service(
        Settings(data=tmp_path, database_url=own_postgres.create_database(tmp_path.name), lease_s=1)
    )
    service.prepare()
    yield service
    service.database.engine.dispose()


def submit(service, *cases):
    run, jobs = submit_run(service, RunIn.parse({"project": "p", "cases": cases}), caller=ADMIN)
    return run.id, [job.result_id for job in jobs]


def states(service):
    with service.database.reading() as session:
        return session.execute(sa.select(Result.status, Result.attempts_left).order_by(Result.id)).all()


def compiler_that(tmp_path, monkeypatch, script):
    """It does this once, and from then on compiles."""
    compiler, mark = tmp_path / "cc", tmp_path / "once"
    once = f'case "$*" in *kernel.c*) [ -e {mark} ] || {{ touch {mark}; {script}; }};; esac'
    compiler.write_text(f'#!/bin/sh\n{once}\nexec {shutil.which("cc")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))


def test_a_full_store_costs_no_attempt_until_the_free_tries_are_over(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(retry, "_LONGEST_PAUSE_S", 0)
    service = Service(Settings(data=tmp_path, storage_url=str(disk)))
    service.prepare()
    slot, waiting, hopeless = local_slot(service), submit(service, FAILING), submit(service, FAILING)
    with filled(disk):
        for _ in range(retry.MAX_OUTAGE_RETRIES):
            slot.verify_batch(*waiting)
        while slot.verify_batch(*hopeless):
            pass
        assert states(service) == [("queued", 3), ("error", 0)]
    slot.verify_batch(*waiting)
    assert states(service)[0] == ("failed", 3)


def test_the_free_tries_last_about_ten_minutes():
    assert 9 * 60 < sum(map(retry.backoff_s, range(1, retry.MAX_OUTAGE_RETRIES + 1))) < 11 * 60


def test_a_slot_with_a_full_scratch_folder_claims_nothing(service, disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    submit(service, add_case())
    with filled(disk):
        local_slot(service).work(["c"])
    assert states(service) == [("queued", 3)]


def test_a_disk_that_fills_under_the_compiler_is_no_compile_error(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    ballast = disk / "ballast"
    script = f'head -c 99M /dev/zero > {ballast} 2>&-; cc "$@"; status=$?; rm {ballast}; exit $status'
    compiler_that(tmp_path, monkeypatch, script)
    first, second = run_all(add_case("first"), add_case("second"))
    assert (first["error"]["kind"], second["status"]) == ("infrastructure", "passed")
    assert "No space left" in first["error"]["message"]


def test_a_kernel_that_only_prints_of_a_full_disk_has_crashed():
    result = run_one(add_case(before='fputs("No space left on device", stderr); abort();'))
    assert (result["error"]["kind"], "No space left" in result["log"]) == ("crash", True)


def test_tensors_that_do_not_fit_the_scratch_folder_are_no_crash(disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    error = run_one(add_case(dims={"M": 2500, "N": 2500}))["error"]
    assert (error["kind"], "No space left" in error["message"]) == ("infrastructure", True)


@pytest.mark.parametrize("victim", ["driver", "its program"])
def test_a_killed_compiler_is_our_fault_and_is_not_remembered(tmp_path, monkeypatch, victim):
    (wrapper := tmp_path / "dies").write_text("#!/bin/sh\nkill -9 $$\n")
    wrapper.chmod(0o755)
    (tmp_path / "as").symlink_to(wrapper)
    script = "kill -9 $$" if victim == "driver" else f'exec cc -B{tmp_path}/ "$@"'
    compiler_that(tmp_path, monkeypatch, script)
    first, second = run_all(add_case("first"), add_case("second"))
    assert (first["error"]["kind"], second["status"]) == ("infrastructure", "passed")


def test_a_killed_command_is_our_fault():
    killed = add_case(kernel={"backend": "command", "command": ["sh", "-c", "kill -9 $$"]})
    assert run_one(killed)["error"]["kind"] == "infrastructure"


def test_a_pause_is_no_timeout(tmp_path):
    started, go = tmp_path / "started", tmp_path / "go"
    waits = f'fclose(fopen("{started}", "w")); while (access("{go}", F_OK)) usleep(1000); usleep(300000);'
    code = f"from tests.kernels import *; print(run_one(add_case(before={waits!r}, timeout_s=2))['status'])"
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True) as runner:
        wait_for(started.exists, "the kernel to start")
        paused = [runner, *runner.children(recursive=True)]
        for process in paused:
            os.kill(process.pid, signal.SIGSTOP)
        time.sleep(2.5)
        go.touch()
        for process in paused:
            os.kill(process.pid, signal.SIGCONT)
        assert runner.stdout.read() == "passed\n"


def test_a_broker_that_accepts_and_never_answers_holds_nobody(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        broker = Broker(f"redis://127.0.0.1:{silent.getsockname()[1]}")
        sending = threading.Thread(target=broker.top_up, args=({"c": 1},), daemon=True)
        sending.start()
        wait_for(lambda: not sending.is_alive(), "the broker to give up", timeout=30)
    assert "The broker took no message" in caplog.text


def test_a_result_waits_for_the_database_to_come_back(on_postgres, own_postgres, monkeypatch, caplog):
    judge = verifier.run_case
    # As in a slow case, its tensors are stored twice.
    monkeypatch.setattr(verifier, "_SAVE_TENSORS_AFTER_S", 0)

    def judge_and_stop(*arguments):
        own_postgres.stop("immediate")
        return judge(*arguments)

    monkeypatch.setattr(verifier, "run_case", judge_and_stop)
    on_postgres.ownership.adopt()
    with ThreadPoolExecutor(1) as thread:
        turn = thread.submit(local_slot(on_postgres).verify_batch, *submit(on_postgres, FAILING))
        wait_for(lambda: caplog.text.count("Waiting for the database") > 3, "some tries")
        own_postgres.start()
        assert turn.result(timeout=120)
    assert states(on_postgres) == [("failed", 3)]


def test_a_lease_that_ran_out_during_an_outage_can_be_renewed(on_postgres, own_postgres):
    sweeper, lease = Sweeper(on_postgres), claim_next(on_postgres, submit(on_postgres, FAILING)[1], "w")
    sweeper.round()
    own_postgres.stop()
    with pytest.raises(sa.exc.OperationalError):
        sweeper.round()
    time.sleep(1)
    own_postgres.start()
    sweeper.round()
    assert queue.renew(on_postgres, lease)
    wait_for(lambda: sweeper.round() or states(on_postgres) == [("queued", 2)], "the lease to end")


def test_a_hosts_clock_does_not_shorten_a_lease(on_postgres, monkeypatch):
    on_postgres.settings.lease_s = 600
    with monkeypatch.context() as patch:
        behind = engine.now() - timedelta(days=1)
        for module in (engine, queue):
            patch.setattr(module, "now", lambda: behind)
        claim_next(on_postgres, submit(on_postgres, FAILING)[1], "w")
    sweep(on_postgres)
    assert states(on_postgres) == [("running", 3)]


def test_a_worker_paused_in_a_transaction_blocks_neither_sweeper_nor_cancel(on_postgres):
    run, ids = submit(on_postgres, FAILING)
    lease = claim_next(on_postgres, ids, "w")

    def pause_before_the_commit():
        with lease_transaction(on_postgres) as session:
            assert finish(session, lease, Record({"status": "passed"}))
            sweep(on_postgres)
            cancel(on_postgres, run)

    with pytest.raises(sa.exc.DBAPIError) as dropped:
        pause_before_the_commit()
    assert outage_of(dropped.value) == "unavailable"
    assert states(on_postgres) == [("cancelled", 3)]


def test_the_loser_of_a_deadlock_tries_again(on_postgres, caplog):
    ids = submit(on_postgres, FAILING, {**FAILING, "name": "other"})[1]
    held, both = [claim_next(on_postgres, ids, "w") for _ in ids], threading.Barrier(2)

    def finish_all(order):
        with on_postgres.database.writing() as session:
            written = finish(session, order[0], Record({"status": "failed"}))
            if "deadlock" not in caplog.text:
                both.wait(60)
            return written + finish(session, order[1], Record({"status": "failed"}))

    with ThreadPoolExecutor(2) as threads:
        written = threads.map(
            lambda order: retry.retry_during_outage(lambda: finish_all(order)), [held, held[::-1]]
        )
        assert sorted(written) == [0, 2]
    assert "deadlock" in caplog.text


def test_a_full_sqlite_is_an_outage_and_a_bad_query_is_not(service):
    with service.database.engine.connect() as connection:
        with pytest.raises(sa.exc.DBAPIError) as bad:
            connection.exec_driver_sql("SELECT * FROM nothing_here")
        connection.exec_driver_sql("PRAGMA max_page_count=1")
        with pytest.raises(sa.exc.DBAPIError) as full:
            connection.exec_driver_sql("CREATE TABLE large AS SELECT zeroblob(10000000)")
    assert isinstance(bad.value.orig, sqlite3.OperationalError)
    assert (outage_of(bad.value), outage_of(full.value)) == (None, "full")
