"""Setting addresses and sending to them, through the real Apprise."""

import importlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import sqlalchemy as sa
from pydantic import SecretStr

import ulpwatch
from tests.conftest import settings_on
from tests.server import Server, wait_for
from tests.service.access.lab import visitor
from tests.service.history.projects import Watched, failed, passed
from tests.service.notifications.conftest import SECRET, on_each_stack, subscribe
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.auth.tokens import create_token
from ulpwatch_server.backup import back_up, restore_from
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.lookups import ensure_project
from ulpwatch_server.db.tables import Delivery, NotifyAddress
from ulpwatch_server.main import create_app
from ulpwatch_server.notifications import apprise_process
from ulpwatch_server.notifications.delivery import RETRY_PAUSES_S, announce, deliver_next
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings


@pytest.fixture
def in_process(monkeypatch):
    """Still the real Apprise, without the cost of a process for each call."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("apprise").Apprise("json://127.0.0.1")
    actions = {"send": apprise_process._send, "identify": apprise_process._identify}
    monkeypatch.setattr(apprise_process, "_call", lambda action, **arguments: actions[action](**arguments))


def reported(value):
    return {"name": "judged", "report": ulpwatch.compare([value], [1.0]).to_dict()}


def labels(number):
    return {"commit": f"c{number}", "ancestors": [f"c{number - 1}"], "branch": "main"}


def address_ids(service):
    with service.database.reading() as session:
        return session.scalars(sa.select(NotifyAddress.id).order_by(NotifyAddress.id)).all()


def change_deliveries(service, **values):
    with service.database.writing() as session:
        session.execute(sa.update(Delivery).values(values))


def test_a_server_and_its_worker_notify_past_a_stalled_and_a_failing_receiver(tmp_path, receiver):
    receiver.held, receiver.statuses = {"stalled"}, {"failing": iter([503])}
    environment = {"ULPWATCH_LOG_FORMAT": "json"}
    wrong = {"name": "pair", "actual": {"values": [2.0]}, "expected": {"values": [1.0]}}
    with Server(tmp_path, "--workers", "1", "--backend", "c", env=environment) as server:
        server.submit(reported(1.0), **labels(1))
        urls = [receiver.url(name) for name in ("stalled", "failing", "sound")]
        reply = server.api.patch("/projects/tests", json={"notify": urls}).raise_for_status()
        run_id = server.submit(wrong, reported(2.0), **labels(2))
        server.results(run_id)
        wait_for(lambda: receiver.messages("failing")[1:] and receiver.messages("sound"), "the retry")

        def waiting():
            return [x["waiting"] for x in server.get("/projects/tests/notifications")["addresses"]]

        wait_for(lambda: waiting() == [1, 0, 0], "the deliveries' records")
        receiver.release.set()
    (message,) = receiver.messages("sound")
    assert (message["title"], message["type"]) == ("tests: main broke", "failure")
    for part in (f"{server.url}/runs/{run_id}", "New failures: 2", "pair on", "judged on", "rejects 1 of 1"):
        assert part in message["message"]
    assert (receiver.messages("stalled"), receiver.messages("failing")) == ([message], [message] * 2)
    # The delivery that was under way at Ctrl-C is recorded, so a restart will not repeat it.
    assert server.sql("SELECT count(*) FROM deliveries") == [(0,)]
    log = server.log.read_text()
    assert "notify[1] (JSON) of tests will be tried again: the receiver answered with HTTP status 503" in log
    assert SECRET not in log + reply.text


@on_each_stack
def test_a_backup_keeps_the_addresses_the_queue_and_what_was_told(
    service, tmp_path, stack, request, receiver, in_process
):
    def post(to, number, value):
        submit_run(to, RunIn.parse({"project": "p", "cases": [reported(value)], **labels(number)}))
        announce(to.database)

    subscribe(service, "p", receiver.url("a"))
    post(service, 1, 2.0)
    back_up(service, tmp_path / "backup")
    restored = Service(Settings(data=tmp_path / "restored", **settings_on(stack, request)))
    restore_from(restored, tmp_path / "backup")
    post(restored, 2, 2.0)
    post(restored, 3, 1.0)

    def deliver_all(address_id):
        while deliver_next(restored.database, address_id):
            pass

    with ThreadPoolExecutor(3) as servers:
        list(servers.map(deliver_all, address_ids(restored) * 3))
    restored.database.engine.dispose()
    assert [message["title"] for message in receiver.messages("a")] == ["p: main broke", "p: main recovered"]


def test_failures_are_retried_within_limits_and_shown_to_the_admin_alone(service, receiver, caplog):
    for name in ("", "apprise", "urllib3", "sqlalchemy.engine", "ulpwatch_server"):
        caplog.set_level(1, name)
    app = create_app(service)
    admin = visitor(app, app.state.admin_token)
    subscribe(service, "p")
    admin.patch("/api/v1/projects/p", json={"notify": [receiver.url("a")] * 2}).raise_for_status()
    for number, value in enumerate([2.0, 1.0], start=1):
        submit_run(service, RunIn.parse({"project": "p", "cases": [reported(value)], **labels(number)}))
    announce(service.database)
    receiver.statuses = {"a": iter([404] * 2)}
    (address,) = address_ids(service)

    def status():
        (found,) = admin.get("/api/v1/projects/p/notifications").json()["addresses"]
        return found["waiting"], found["dropped"], found["error"]

    assert deliver_next(service.database, address)
    assert not deliver_next(service.database, address), "the second message must wait for the first"
    subscribe(service, "p", receiver.url("a"))
    assert status() == (2, 0, "the receiver answered with HTTP status 404")
    page = admin.get("/projects/p").text
    assert "HTTP status 404" in page
    assert "HTTP status 404" not in visitor(app).get("/projects/p").raise_for_status().text
    change_deliveries(service, due_at=now(), attempts=len(RETRY_PAUSES_S))
    assert deliver_next(service.database, address)
    assert status()[:2] == (1, 1)
    change_deliveries(service, created_at=now() - timedelta(hours=25))
    assert deliver_next(service.database, address)
    assert status() == (0, 2, "the message waited for over a day")
    assert [message["title"] for message in receiver.messages("a")] == ["p: main broke"] * 2
    assert "notify_addresses" in caplog.text
    assert SECRET not in caplog.text + page + admin.get("/api/v1/projects/p").text


def test_a_removed_address_loses_its_waiting_messages(idle_api, receiver):
    watched = Watched(idle_api)
    subscribe(watched.service, watched.name, receiver.url("a"), receiver.url("b"))
    watched.chain(passed(), failed())
    announce(watched.service.database)
    subscribe(watched.service, watched.name, receiver.url("c"), receiver.url("b"))
    path = f"/projects/{watched.name}"
    assert [x["waiting"] for x in watched.get(f"{path}/notifications")["addresses"]] == [0, 1]
    idle_api.patch(path, json={"notify": []}).raise_for_status()
    assert watched.get(f"{path}/notifications") == {"addresses": []}


def test_only_the_services_admin_sets_addresses_or_sees_how_they_fare(service, receiver):
    with service.database.writing() as session:
        project = ensure_project(session, "p")
        project.public = True
        holders = (project, Scope.admin), (None, Scope.execute)
        tokens = [create_token(session, *holder, None)[1] for holder in holders]
    # On loopback, where anyone may read.
    app = create_app(service)
    for token, refusal in zip([None, *tokens], [401, 403, 403], strict=True):
        client = visitor(app, token)
        for urls in ([receiver.url("a")], []):
            assert client.patch("/api/v1/projects/p", json={"notify": urls}).status_code == refusal
        assert client.get("/api/v1/projects/p/notifications").status_code == refusal
    assert address_ids(service) == []


def test_a_bad_address_is_named_by_its_position_and_changes_nothing(idle_api, receiver, in_process):
    watched, good = Watched(idle_api), receiver.url("a")
    watched.run("c1")
    for field, urls in (
        ("notify[1]", [good, f"nosuch://{SECRET}"]),
        ("notify[0]", [f"tgram://{SECRET}"]),
        ("notify[1]", [good, SECRET]),
        ("notify[0]", [f"{good}, {good}"]),
        ("notify[0]", [f"{good}\0"]),
        ("notify[0]", [{"url": good}]),
        ("notify", good),
        ("notify", [good] * 21),
    ):
        reply = idle_api.patch(f"/projects/{watched.name}", json={"notify": urls, "public": True})
        assert (reply.status_code, reply.json()["field"]) == (422, field)
        assert SECRET not in reply.text
    assert not watched.get(f"/projects/{watched.name}")["public"]


@on_each_stack
def test_a_failed_statement_does_not_show_the_address(service, receiver):
    row = NotifyAddress(project_id=404, position=0, url=SecretStr(receiver.url("a")), service="JSON")
    with pytest.raises(sa.exc.IntegrityError) as raised, service.database.writing() as session:
        session.add(row)
    assert SECRET not in str(raised.value)
