import threading

import pytest
from fastapi.testclient import TestClient

from tests.services import free_port
from ulpwatch_server.main import create_app
from ulpwatch_server.monitoring import routes
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

ALL_WELL = {"status": "ok", "database": "ok", "storage": "ok", "broker": "ok"}


def ask(service):
    response = TestClient(create_app(service), base_url="http://127.0.0.1").get("/healthz")
    return response.status_code, response.json()


@pytest.fixture
def settings(shared, tmp_path):
    return {"data": tmp_path, **shared.fresh()}


def test_all_is_well(service, settings):
    assert ask(service) == ask(Service(Settings(**settings))) == (200, ALL_WELL)


@pytest.mark.parametrize(
    ("part", "url", "code", "status"),
    [
        ("database", "postgresql+psycopg://me:secret@127.0.0.1:{port}/db", 503, "down"),
        ("broker", "redis://:secret@127.0.0.1:{port}/0", 200, "degraded"),
        ("storage", "{file}/tensors", 503, "down"),
    ],
    ids=["database", "broker", "storage"],
)
def test_the_part_at_fault_is_named_and_no_more(settings, part, url, code, status):
    broken = Settings(**{**settings, f"{part}_url": url.format(port=free_port(), file=__file__)})
    assert ask(Service(broken)) == (code, {**ALL_WELL, "status": status, part: "down"})


def test_a_part_that_hangs_is_down_and_is_asked_once(service, monkeypatch):
    looks, released = [], threading.Event()
    monkeypatch.setattr(service.store, "check", lambda: (looks.append(1), released.wait()))
    monkeypatch.setattr(routes, "_ANSWER_WITHIN_S", 0.2)
    report = routes.HealthCheck(service).report
    assert [report().status_code for _ in range(3)] == [503] * 3
    released.set()
    assert looks == [1]
