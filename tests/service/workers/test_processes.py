"""Starting, stopping and killing the real processes."""

import signal
import socket
import subprocess

import pytest

from tests.conftest import sandbox_shows_tmp
from tests.kernels import add_case
from tests.server import ULPWATCH, Server, is_running, ulpwatch, wait_for
from ulpwatch_worker.serve import _listen

ONLY_C = ("--backend", "c")
SHORT_LEASE = {"ULPWATCH_LEASE_S": "2"}


@pytest.fixture(autouse=True)
def gate_is_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("ULPWATCH_SANDBOX_FOLDERS", str(tmp_path))


def stuck_kernels(server):
    return [process for process in server.descendants("kernels.child") if process.name() == "stuck"]


def start_stuck_case(server, folder):
    """Its first launch never returns. Any later one is correct."""
    gate = folder / "gate"
    stick = 'prctl(PR_SET_NAME, "stuck"); for (;;) usleep(1000);'
    case = add_case(before=f'if (access("{gate}", F_OK)) {{ {stick} }}', flags=["-include", "sys/prctl.h"])
    run = server.submit(case)
    wait_for(lambda: stuck_kernels(server), "the kernel to start")
    gate.touch()
    return run


def test_ctrl_c_leaves_no_process_and_a_restart_finishes_the_run(tmp_path):
    with Server(tmp_path, *ONLY_C) as server:
        run = start_stuck_case(server, tmp_path)
        started = server.descendants()
        assert server.interrupt() == 0
        assert len(started) >= 5
        assert not any(map(is_running, started))
        assert "Traceback" not in server.log.read_text()
    assert (server.data / "token").stat().st_mode & 0o777 == 0o600
    with Server(tmp_path, *ONLY_C) as restarted:
        assert restarted.token == server.token
        assert restarted.results(run)["add"]["status"] == "passed"


def test_killing_the_server_leaves_no_process_and_loses_no_case(tmp_path):
    with Server(tmp_path, *ONLY_C, env=SHORT_LEASE) as server:
        run = start_stuck_case(server, tmp_path)
        started = server.descendants()
        server.process.kill()
        wait_for(lambda: not any(map(is_running, started)), "the orphans to end")
    with Server(tmp_path, *ONLY_C, env=SHORT_LEASE) as restarted:
        assert restarted.results(run)["add"]["status"] == "passed"


@pytest.fixture(scope="module")
def short_lease(tmp_path_factory, clean_environment):
    """It recovers from each test's kill."""
    settings = SHORT_LEASE | sandbox_shows_tmp(tmp_path_factory)
    with Server(tmp_path_factory.mktemp("killed"), *ONLY_C, env=settings) as running:
        yield running


def test_the_heartbeat_keeps_a_case_that_outlasts_its_lease(short_lease):
    result = short_lease.verify(add_case(before="sleep(5);"))
    assert result["status"] == "passed"
    assert short_lease.sql("SELECT attempt FROM results WHERE id = ?", result["id"]) == [(1,)]


@pytest.mark.parametrize(
    "victim", ["kernel", "the kernel's parent", "case process", "pool process", "celery"]
)
def test_a_case_survives_the_kill_of_a_process(short_lease, tmp_path, victim):
    run = start_stuck_case(short_lease, tmp_path)
    (kernel,) = stuck_kernels(short_lease)
    case_process, pool, celery = [
        process
        for process in kernel.parents()
        if {"ulpwatch.execution.case_process", "ulpwatch_worker.pool"} & set(process.cmdline())
    ]
    victims = {"kernel": kernel, "the kernel's parent": kernel.parent(), "case process": case_process}
    (victims | {"pool process": pool, "celery": celery})[victim].kill()
    assert short_lease.results(run)["add"]["status"] == "passed"
    assert not is_running(kernel)


def test_a_separate_worker_serves_a_server_that_has_none(tmp_path):
    with Server(tmp_path, "--workers", "0") as server:
        run = server.submit(add_case())
        assert (server.descendants(), server.get(f"/runs/{run}")["status"]) == ([], "queued")
        with subprocess.Popen(
            [ULPWATCH, "worker", "--data", server.data, "--no-sandbox", *ONLY_C], stdout=subprocess.DEVNULL
        ) as worker:
            try:
                assert server.results(run)["add"]["status"] == "passed"
            finally:
                worker.send_signal(signal.SIGTERM)
        assert worker.returncode == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LEASE_S", "soon"),
        ("DATABASE_URL", "nonsense"),
        ("STORAGE_URL", "nowhere://x"),
        ("BROKER_URL", "nowhere://x"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, name, value):
    done = ulpwatch("serve", "--port", "0", "--data", tmp_path, env={f"ULPWATCH_{name}": value})
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: ULPWATCH_{name}: ")


def test_a_connection_sends_small_answers_at_once():
    with _listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = ulpwatch("serve", "--port", busy.getsockname()[1], "--data", tmp_path)
    assert done.returncode == 2
    assert "Choose another --port" in done.stderr
