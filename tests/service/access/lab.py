"""A service with three projects that hold the same kinds of things, and the ways to ask it."""

import numpy as np
from fastapi.testclient import TestClient

from tests.server import npy
from tests.slots import local_slot
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.auth.tokens import create_token, revoke_token
from ulpwatch_server.db.lookups import ensure_project
from ulpwatch_server.main import create_app

ORIGIN = "http://127.0.0.1"
PAIR = {"name": "pair", "actual": {"values": [2.0]}, "expected": {"values": [1.0]}}


def visitor(app, token=None, **options):
    """It shows the token to the API, and has signed in with it."""
    client = TestClient(app, ORIGIN, headers={"Origin": ORIGIN}, follow_redirects=False, **options)
    if token:
        assert client.post("/signin", data={"token": token}).status_code == 303
        client.headers["Authorization"] = f"Bearer {token}"
    return client


def needs_scope(refusal, scope):
    """Whether the refusal names it, as the API or as a page does."""
    is_page = refusal.headers["content-type"].startswith("text/html")
    return f"needs the scope {f'<code>{scope}</code>' if is_page else f'`{scope}`'}" in refusal.text


class Lab:
    def __init__(self, service):
        self.service = service
        self.apps = {"open": create_app(service), "guarded": create_app(service, "0.0.0.0")}
        self.admin = visitor(self.apps["guarded"], self.apps["guarded"].state.admin_token)
        self.things = {name: self._fill(name, n) for n, name in enumerate(("mine", "hush", "shown"), start=2)}
        self.admin.patch("/api/v1/projects/shown", json={"public": True}).raise_for_status()

    def token(self, project, scope, name=None):
        with self.service.database.writing() as session:
            return create_token(session, project and ensure_project(session, project), Scope(scope), name)[1]

    def revoke(self, secret):
        with self.service.database.writing() as session:
            revoke_token(session, None, secret)

    def holder(self, project, scope, server="guarded", name=None):
        return visitor(self.apps[server], self.token(project, scope, name))

    def post(self, path, **options):
        return self.admin.post(f"/api/v1{path}", **options).raise_for_status().json()

    def _fill(self, project, value):
        """Each parameter of an address, for a failure whose tensors were kept."""
        tensor = self.post(f"/tensors?project={project}", content=npy(np.full(1, value, np.float32)))["id"]
        case = {**PAIR, "actual": {"tensor": tensor}}
        run = self.post("/runs", json={"project": project, "commit": f"{project}-sha", "cases": [case]})["id"]
        result = self.admin.get(f"/api/v1/runs/{run}/results").json()["items"][0]["id"]
        slot = local_slot(self.service)
        slot.verify_batch(run, [result])
        slot.verify_batch(0, [])
        known = self.post(
            f"/results/{result}/acknowledgements", json={"kind": "known_failure", "note": project}
        )
        ids = {"run_id": run, "result_id": result, "other_id": result, "acknowledgement_id": known["id"]}
        return {"project": project, "tensor_id": tensor, **ids}
