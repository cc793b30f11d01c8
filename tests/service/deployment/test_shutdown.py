"""SIGTERM and Ctrl-C, sent to real processes."""

import signal
import socket

import httpx
import numpy as np
import pytest

from tests.conftest import STACKS, settings_on
from tests.kernels import add_case
from tests.server import Server, is_running, npy, wait_for
from tests.services import as_environment

ONE_SLOT = ("--backend", "c", "--workers", "1", "--no-sandbox")
JOBS = "SELECT name, status, attempts_left FROM results ORDER BY id"


def start_gated_cases(server, gate):
    """Two cases of one kernel, which returns once the gate exists."""
    mark = gate.with_name("launched")
    wait = f'fclose(fopen("{mark}", "w")); while (access("{gate}", F_OK)) usleep(10000);'
    server.submit(*(add_case(name, before=wait, timeout_s=600) for name in ("first", "second")))
    wait_for(mark.exists, "the kernel to start")


def terminate(server):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0

    server.process.terminate()
    wait_for(refuses, "the port to close")


@pytest.mark.parametrize("stack", STACKS)
def test_sigterm_lets_a_case_and_a_request_finish_and_claims_nothing_new(tmp_path, stack, request):
    settings = as_environment({"shutdown_s": 600, **settings_on(stack, request)})
    with Server(tmp_path, *ONE_SLOT, env=settings) as server:
        start_gated_cases(server, tmp_path / "gate")
        content = npy(np.ones(100))

        def slow_body():
            yield content[:50]
            # A later request has been answered, so this one has been taken in.
            server.get("/runs")
            terminate(server)
            wait_for(lambda: server.sql(JOBS)[0][1] == "running", "the case to be held")
            yield content[50:]

        assert server.api.post("/tensors?project=tests", content=slow_body()).status_code == 201
        (tmp_path / "gate").touch()
        assert server.process.wait(120) == 0
    assert server.sql(JOBS) == [("first", "passed", 3), ("second", "queued", 3)]
    assert server.sql("SELECT attempt FROM results ORDER BY id") == [(1,), (0,)]
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("shutdown_s", "then"), [(0.5, None), (600, signal.SIGINT)], ids=["deadline", "ctrl-c"]
)
def test_a_case_that_outlasts_the_shutdown_goes_back_at_no_cost(tmp_path, shutdown_s, then):
    with Server(tmp_path, *ONE_SLOT, env=as_environment({"shutdown_s": shutdown_s})) as server:
        start_gated_cases(server, tmp_path / "gate")
        started = server.descendants()
        terminate(server)
        if then:
            server.process.send_signal(then)
        assert server.process.wait(120) == 0
    assert not any(map(is_running, started))
    assert server.sql(JOBS) == [("first", "queued", 3), ("second", "queued", 3)]
