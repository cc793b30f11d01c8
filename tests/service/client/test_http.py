import json
import socket
import threading
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from tests.server import ulpwatch
from ulpwatch.client import http
from ulpwatch.errors import ServerError

SUITE = '[[cases]]\nname = "same"\nactual = { file = "x.npy" }\nexpected = { file = "x.npy" }\n'


@contextmanager
def proxy(server, interfere):
    """A proxy on loopback in front of a real server. Yields its address.

    `interfere(request, forward)` gives the response, or None to hang up.
    """

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            headers = {key: x for key, x in self.headers.items() if key != "Transfer-Encoding"}
            request = httpx.Request(
                self.command, server.url + self.path, headers=headers, content=self.body()
            )
            response = interfere(request, lambda: server.api.send(request))
            if response is not None:
                self.send_response_only(response.status_code)
                for key, value in response.headers.items():
                    self.send_header(key, value)
                self.end_headers()
                self.wfile.write(response.content)

        def body(self):
            if "Transfer-Encoding" not in self.headers:
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            content = b""
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                content += chunk
            return content

        do_GET = do_HEAD = do_POST = relay  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}"
        finally:
            listening.shutdown()


@pytest.fixture
def clock(monkeypatch):
    """The client's waits take no time, and are added up."""
    fake = SimpleNamespace(slept=[], time=lambda: 1e9, monotonic=lambda: 1 + sum(fake.slept))
    fake.sleep = fake.slept.append
    monkeypatch.setattr(http, "time", fake)
    return fake


@pytest.fixture
def run(server, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    (tmp_path / "suite.toml").write_text(SUITE)
    environment = {"ULPWATCH_TOKEN": server.token}
    return lambda url, *more, env={}: ulpwatch(
        "run", "suite.toml", "--server", url, *more, cwd=tmp_path, env=environment | env
    )


def answering(*responses):
    """Gives these in turn, where "real" is the server's own answer, and then only real ones."""
    remaining = iter(responses)
    return lambda _, forward: forward() if (given := next(remaining, "real")) == "real" else given


def test_lost_answers_make_one_run_and_a_tensor_travels_once(server, run):
    posts = []

    def lose_each_first_answer(request, forward):
        response = forward()
        if request.method != "POST" or request.url.path.endswith("/missing"):
            return response
        posts.append((request.url.path, request.headers.get("Idempotency-Key")))
        return response if posts.count(posts[-1]) > 1 else None

    with proxy(server, lose_each_first_answer) as url:
        for runs in (1, 2):
            done = run(url, "--project", "retried")
            assert done.returncode == 0, done.stderr
            assert len(server.get("/runs", project="retried")["items"]) == runs
    assert [path for path, _ in posts] == ["/api/v1/tensors"] * 2 + ["/api/v1/runs"] * 4
    assert posts[2] == posts[3] != posts[4] == posts[5]


def test_a_restart_is_waited_out_but_not_for_ever(server, clock):
    outage = [None] * 20 + [httpx.Response(502)] * 20
    restarts = answering("real", *outage, "real", *outage * 2)
    with proxy(server, restarts) as url, closing(http.Client(url)) as client:
        assert client.run(1)["id"] == client.run(1)["id"] == 1
        assert sum(clock.slept) > 60
        clock.slept.clear()
        with pytest.raises(ServerError, match="cannot reach"):
            client.run(1)
    assert 115 < sum(clock.slept) <= 120


def test_a_server_that_never_answered_fails_within_seconds(server, clock):
    with socket.socket() as unanswered, proxy(server, lambda *_: httpx.Response(502)) as gateway:
        unanswered.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{unanswered.getsockname()[1]}", gateway):
            clock.slept.clear()
            with closing(http.Client(url)) as client, pytest.raises(ServerError, match="cannot reach"):
                client.run(1)
            assert 0 < sum(clock.slept) < 5


@pytest.mark.parametrize(
    ("header", "wait"), [("30", 30), (formatdate(1e9 + 45, usegmt=True), 45), ("soon", 0.2), ("-1", 0.2)]
)
def test_retry_after_is_honoured(server, clock, header, wait):
    busy = httpx.Response(429, headers={"Retry-After": header})
    with proxy(server, answering(busy)) as url, closing(http.Client(url)) as client:
        assert client.run(1)["id"] == 1
    assert clock.slept == [wait]


def test_too_long_a_wait_is_declined_at_once(server, clock):
    busy = httpx.Response(429, headers={"Retry-After": "3600"})
    declined = pytest.raises(ServerError, match="429, and asks for a wait of 3,600 s")
    with proxy(server, answering(busy)) as url, closing(http.Client(url)) as client, declined:
        client.run(1)
    assert clock.slept == []


def test_a_server_without_history_serves_the_default_gate(server, run):
    def older(request, forward):
        if request.url.path.endswith("/changes"):
            return httpx.Response(404, json={"detail": "Not Found"})
        return forward()

    with proxy(server, older) as url:
        done = run(url, "--project", "older", "--json")
        assert (done.returncode, json.loads(done.stdout)["changes"]) == (0, None)
        done = run(url, "--project", "older", "--gate", "new")
        assert (done.returncode, "--gate new needs" in done.stderr) == (2, True)
