"""Without a sandbox, only code that the service's admin posted runs."""

from datetime import timedelta
from importlib.resources import files

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.conftest import STACKS, settings_on
from tests.kernels import add_case
from tests.server import Server, ulpwatch
from tests.service.access.lab import PAIR, Lab, visitor
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Worker
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings


def start_worker(service, isolation, labels=(), online=True):
    row = Worker(name=isolation, host=isolation, slots=1, labels=list(labels), isolation=isolation)
    row.devices = [{"route": "c", "works": True, "detail": ""}]
    row.alive_until = now() + timedelta(hours=1 if online else -1)
    with service.database.writing() as session:
        session.add(row)


def post(client, case, **labels):
    return client.post("/api/v1/runs", json={"project": "mine", "cases": [case], **labels})


def test_a_real_worker_leaves_a_tokens_code_alone_whenever_it_was_queued(tmp_path):
    marker = tmp_path / "ran"
    case = add_case(after=f'system("touch {marker}");')
    made = ulpwatch("token", "create", "--project", "tests", "--scope", "admin", "--data", tmp_path / "data")
    holder = {"Authorization": f"Bearer {made.stdout.strip()}"}
    body = {"project": "tests", "cases": [case]}
    with Server(tmp_path, "--workers", "0") as server:
        early = server.api.post("/runs", json=body, headers=holder).raise_for_status().json()
    assert early["waiting_for"] == ["a sandboxed worker with c"]
    arguments = "--no-sandbox", "--workers", "1", "--backend", "c"
    with Server(tmp_path, *arguments, env={"ULPWATCH_WORKER_WAIT_S": "4"}) as server:
        refused = server.api.post("/runs", json=body, headers=holder)
        assert (refused.status_code, "no worker for it has a sandbox" in refused.text) == (403, True)
        assert "a sandboxed worker" in server.results(early["id"])["add"]["error"]["message"]
        assert server.api.post(f"/runs/{early['id']}/rerun").status_code == 403
        data = server.api.post("/runs", json={**body, "cases": [PAIR]}, headers=holder).json()
        assert server.results(data["id"])["pair"]["status"] == "failed"
        assert not marker.exists()
        own = server.submit(case)
        assert (server.results(own)["add"]["status"], marker.exists()) == ("passed", True)
        assert server.api.post(f"/runs/{own}/rerun", headers=holder).status_code == 403
        assert server.api.post(f"/runs/{own}/rerun").status_code == 202


def test_a_mixed_fleet_takes_a_tokens_code_only_where_it_is_sandboxed(service):
    lab = Lab(service)
    holders = lab.holder("mine", "execute"), visitor(lab.apps["guarded"], lab.token(None, "execute"))
    start_worker(service, "none", ["board"])
    assert [post(holder, add_case()).status_code for holder in holders] == [403, 403]
    start_worker(service, "bubblewrap", online=False)
    assert post(holders[0], add_case()).json()["waiting_for"] == ["a sandboxed worker with c"]
    assert post(holders[0], add_case(), device="board").status_code == 403
    for admin in (lab.admin, visitor(lab.apps["guarded"], lab.token(None, "admin"))):
        assert post(admin, add_case(), device="board").json()["waiting_for"] == []


@pytest.mark.parametrize("kind", STACKS)
def test_code_queued_before_an_upgrade_needs_a_sandbox_if_a_token_could_have_posted_it(
    kind, request, tmp_path
):
    database = Service(Settings(data=tmp_path, **settings_on(kind, request))).database
    config = Config()
    config.set_main_option("script_location", str(files("ulpwatch_server.migrations")))
    blanks = {str: "", int: 1, bool: False, float: 0.0, type(now()): now()}
    with database.engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0009")

        def insert(name, /, **values):
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            needed = (column for column in table.c if not column.nullable)
            row = {c.name: {} if isinstance(c.type, sa.JSON) else blanks[c.type.python_type] for c in needed}
            connection.execute(table.insert().values(row | values))

        for n, (scope, queue) in enumerate([("submit", "c"), ("execute", "c@x"), ("admin", "external")], 1):
            insert("projects", id=n, name=scope)
            insert("tokens", id=n, project_id=n, scope=scope, digest=scope)
            insert("runs", id=n, project_id=n)
            insert("cases", id=n, run_id=n)
            insert("series", id=n, project_id=n)
            insert("results", id=n, run_id=n, status="queued", queue=queue, due_at=now())
    database.migrate()
    with database.reading() as session:
        query = "SELECT queue, by_admin FROM results JOIN runs ON runs.id = run_id ORDER BY run_id"
        found = session.execute(sa.text(query)).all()
    database.engine.dispose()
    assert found == [("c", True), ("sandboxed/c@x", False), ("external", False)]
