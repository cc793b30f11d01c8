import pytest
from fastapi.testclient import TestClient

from ulpwatch_server.main import create_app
from ulpwatch_server.web import request_limits
from ulpwatch_server.web.request_limits import RateLimit


def test_an_allowance_is_spent_at_once_and_comes_back_evenly():
    time = [0.0]
    limit = RateLimit(6, lambda: time[0])
    assert [limit.spend("a") for _ in range(8)] == [0] * 6 + [10, 10]
    assert limit.spend("b") == 0
    time[0] = 10
    assert [limit.spend("a"), limit.spend("a")] == [0, 10]
    time[0] = 10**6
    assert [limit.spend("a") for _ in range(7)] == [0] * 6 + [10]


def test_only_the_latest_callers_are_remembered(monkeypatch):
    monkeypatch.setattr(request_limits, "_REMEMBERED_CALLERS", 3)
    limit = RateLimit(1, lambda: 0)
    limit.spend("busy")
    for caller in range(10):
        assert [limit.spend(caller), limit.spend("busy")] == [0, 60]
    assert limit.spend(0) == 0


@pytest.fixture
def app(service, monkeypatch):
    """It allows 5 requests and 2 failures a minute, and its time stands still."""
    monkeypatch.setattr(request_limits, "RateLimit", lambda per_minute: RateLimit(per_minute, lambda: 0))
    monkeypatch.setattr(request_limits, "FAILURES_PER_MINUTE", 2)
    service.settings.requests_per_minute = 5
    return create_app(service)


def client(app, token=None, address="192.0.2.1"):
    """In this process: the address is only what the application is told."""
    headers = {"Sec-Fetch-Site": "same-origin", **({"Authorization": f"Bearer {token}"} if token else {})}
    return TestClient(app, headers=headers, client=(address, 1), follow_redirects=False)


def statuses(asker, count, method="GET", path="/api/v1/runs", **options):
    return [asker.request(method, path, **options).status_code for _ in range(count)]


def test_each_address_and_each_token_has_its_own_count(app):
    assert statuses(client(app), 6) == [200] * 5 + [429]
    refusal = client(app).get("/api/v1/runs")
    assert refusal.headers["Retry-After"] == "12"
    assert "the limit is 5 a minute" in refusal.json()["detail"]
    assert "the limit is 5 a minute" in client(app).get("/").text
    assert statuses(client(app), 1, path="/healthz") == statuses(client(app, address="192.0.2.2"), 1) == [200]
    assert statuses(client(app, app.state.admin_token), 5) == [200] * 5
    assert statuses(client(app, app.state.admin_token, "192.0.2.3"), 1) == [429]


def test_a_made_up_token_earns_no_count_of_its_own(app):
    assert [statuses(client(app, f"t{number}"), 1)[0] for number in range(6)] == [200] * 5 + [429]


def test_wrong_tokens_are_soon_refused_and_lock_nobody_out(app):
    assert statuses(client(app, "wrong"), 3, "POST") == [401, 401, 429]
    assert statuses(client(app), 1, "POST", "/signin", data={"token": "wrong"}) == [429]
    assert statuses(client(app), 6)[-2:] == [200, 429]
    assert statuses(client(app, app.state.admin_token), 1) == [200]
    assert statuses(client(app), 1, "POST", "/signin", data={"token": app.state.admin_token}) == [303]


def test_wrong_sign_ins_count_too(app):
    assert statuses(client(app), 3, "POST", "/signin", data={"token": "wrong"}) == [403, 403, 429]
