"""No page offers a link or a button that its visitor would be refused."""

import sqlite3
from contextlib import closing
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

import numpy as np
import pytest
from sqlalchemy import update

from tests.kernels import add_case, python_case
from tests.server import npy
from tests.service.access.lab import PAIR, Lab, visitor
from tests.service.access.test_unsandboxed import start_worker
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.db.tables import Result
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

FILES = {role: (f"{role}.npy", npy(np.ones(2))) for role in ("actual", "expected")}
NOTE = {"kind": "known_failure", "note": "Why."}


class Offers(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self.found.append((given.get("method", "get"), given.get("action", "")))
        elif address := given.get("href") or given.get("src"):
            self.found.append(("get", address))


def crawl(client):
    """The status of each path that is offered. Forms are sent last, as they make more pages."""
    statuses, forms, waiting = {}, set(), ["/"]
    while waiting:
        address = waiting.pop()
        if (path := urlsplit(address).path) in statuses or address.startswith(("data:", "/static/")):
            continue
        response = client.get(address)
        statuses[path] = response.status_code
        is_page = response.headers.get("content-type", "").startswith("text/html")
        for method, target in Offers(response.text).found if is_page else ():
            (waiting.append if method == "get" else forms.add)(urljoin(address, target))
    for address in sorted(forms - {"/signin", "/signout"}):
        sent = {"files": FILES} if address == "/compare" else {"data": NOTE}
        statuses[f"POST {address}"] = client.post(address, **sent).status_code
    return statuses


@pytest.fixture(scope="module", params=["bubblewrap", "none"])
def busy_lab(request, tmp_path_factory, clean_environment):
    """Its projects also have code that the admin posted, code that a token posted, and an unserved run."""
    service = Service(Settings(data=tmp_path_factory.mktemp("offers")))
    service.prepare()
    lab = Lab(service)
    for project in ("mine", "shown"):
        body = {"project": project, "cases": [add_case(), PAIR]}
        lab.post("/runs", json=body)
        lab.holder(project, "execute").post("/api/v1/runs", json=body).raise_for_status()
    with service.database.writing() as session:
        for name, status in (("add", "passed"), ("pair", "failed")):
            ended = update(Result).where(Result.status == "queued", Result.name == name)
            session.execute(ended.values(status=status, due_at=None))
    for project in ("mine", "shown"):
        lab.post("/runs", json={"project": project, "cases": [python_case("kernel = np.add")]})
    start_worker(service, request.param)
    return lab, request.param


@pytest.mark.parametrize(
    ("project", "scope"),
    [("open", None), ("guarded", None), *((project, x) for project in ("mine", None) for x in Scope)],
)
def test_nothing_that_is_offered_is_refused(busy_lab, project, scope):
    lab, isolation = busy_lab
    client = lab.holder(project, scope) if scope else visitor(lab.apps[project])
    database = lab.service.settings.data / "ulpwatch.db"
    # The forms change what the next visitor would find.
    with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(":memory:")) as before:
        live.backup(before)
        statuses = crawl(client)
        before.backup(live)
    assert {path: status for path, status in statuses.items() if status in (401, 403, 404, 500)} == {}
    assert any(path.startswith("/results/") for path in statuses)
    # What is allowed is still offered. Run 4 has the admin's code, which is the case that passed.
    submits = bool(scope and scope.includes(Scope.submit))
    sandboxed = bool(scope and scope.includes(Scope.execute)) and isolation == "bubblewrap"
    assert ("POST /runs/4/rerun?after=0&cases=not_passed" in statuses) == submits
    assert ("POST /runs/4/rerun?after=0" in statuses) == (
        sandboxed or (project, scope) == (None, Scope.admin)
    )
