"""Revoking a token cancels what it has queued, and nothing else."""

import pytest

from tests.conftest import STACKS
from tests.service.access.lab import PAIR
from tests.slots import local_slot
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.auth.tokens import create_token, revoke_token
from ulpwatch_server.db.lookups import ensure_project
from ulpwatch_server.runs import submit
from ulpwatch_worker.queue import claim_next

pytestmark = pytest.mark.parametrize("stack", STACKS, scope="module")

RUN = {"project": "revoking", "cases": [{**PAIR, "name": name} for name in "abc"]}


def new_token(api):
    with api.app.state.service.database.writing() as session:
        return create_token(session, ensure_project(session, RUN["project"]), Scope.execute, None)[1]


def revoke(api, secret):
    with api.app.state.service.database.writing() as session:
        return revoke_token(session, None, secret)[1]


def post(api, secret, path="/runs", body=RUN):
    return api.post(path, json=body, headers={"Authorization": f"Bearer {secret}"})


def results(api, run_id, key):
    return [result[key] for result in api.get(f"/runs/{run_id}/results").json()["items"]]


def test_its_unfinished_cases_are_cancelled(idle_api):
    service, stolen, other = idle_api.app.state.service, new_token(idle_api), new_token(idle_api)
    own, others = (post(idle_api, secret).json()["id"] for secret in (stolen, other))
    own_rerun = post(idle_api, stolen, f"/runs/{others}/rerun", None).json()["id"]
    admins = idle_api.post("/runs", json=RUN).json()["id"]
    finished, running, queued = results(idle_api, own, "id")
    assert local_slot(service).verify_batch(own, [finished])
    assert claim_next(service, [running], "w")
    assert (revoke(idle_api, stolen), revoke(idle_api, stolen)) == (5, 0)
    assert not claim_next(service, [queued], "w")
    assert results(idle_api, own, "status") == ["failed", "cancelled", "cancelled"]
    statuses = [set(results(idle_api, run_id, "status")) for run_id in (own_rerun, others, admins)]
    assert statuses == [{"cancelled"}, {"queued"}, {"queued"}]


def test_a_run_that_is_on_its_way_in_is_refused(idle_api, monkeypatch):
    secret, plan_run = new_token(idle_api), submit.plan_run

    def revoke_meanwhile(*arguments):
        revoke(idle_api, secret)
        return plan_run(*arguments)

    monkeypatch.setattr(submit, "plan_run", revoke_meanwhile)
    before = idle_api.get("/runs").json()
    assert post(idle_api, secret).status_code == 401
    assert idle_api.get("/runs").json() == before
