"""Walks the application's own list of routes. What each should answer is stated here a second time."""

import re

import numpy as np
import pytest
from fastapi.routing import iter_route_contexts

from tests.server import npy
from tests.service.access.lab import PAIR, needs_scope, visitor
from ulpwatch_server.auth.permissions import OBJECT_PARAMETERS, ROUTE_RULES, route_name
from ulpwatch_server.main import create_app

SCOPES = ["read", "submit", "execute", "admin"]
FOR_ANYONE = {"/healthz", "/docs", "/openapi.json", "/signin", "/signout", "/static/{path}"}
OF_ALL_PROJECTS = {"/workers", "/api/v1/workers", "/metrics"}
FOR_THE_ADMIN = {"/api/v1/projects/{project}/notifications"}
LISTS = {"/", "/api/v1/projects", "/compare", "/runs/compare"}
# The parameters of paths that name nothing with an owner of its own.
PLAIN = {"kind": "csv", "name": "actual", "path": "style.css"}
MISSING = {**dict.fromkeys(OBJECT_PARAMETERS, 987654), "project": "absent", "tensor_id": "0" * 64}
CELL = {"plane": "1,1,1", "view": "absolute", "level": 0, "row": 0, "col": 0}


def routes(app):
    found = iter_route_contexts(app.routes)
    return [(method, route.path_format) for route in found for method in sorted(route.methods or ["GET"])]


def owned_routes(lab):
    others = FOR_ANYONE | OF_ALL_PROJECTS | FOR_THE_ADMIN | LISTS
    return [(method, path) for method, path in routes(lab.apps["guarded"]) if path not in others]


def ask(client, method, path, things):
    """A request that would succeed for someone who is allowed to make it."""
    project, note = things["project"], {"kind": "known_failure", "note": "n"}
    query = {"project": project} if "{" not in path.replace("{tensor_id}", "") else {}
    query |= CELL if "/explorer/" in path else {"case": "pair"} if "/history" in path else {}
    query |= {"after": 1, "before": 1} if path == "/runs/compare" else {}
    query |= {"with": things["run_id"]} if path == "/api/v1/runs/{run_id}/compare" else {}
    bodies = {
        "POST /api/v1/runs": {"json": {"project": project, "cases": [PAIR]}, "params": {}},
        "POST /api/v1/tensors/missing": {"json": {"ids": ["0" * 64]}},
        "POST /api/v1/tensors": {"content": npy(np.ones(2))},
        "POST /api/v1/results/{result_id}/acknowledgements": {"json": note},
        "POST /results/{result_id}/acknowledge": {"data": note},
        "PATCH /api/v1/projects/{project}": {"json": {"default_branch": None}},
    }
    options = {"params": query, **bodies.get(f"{method} {path}", {})}
    return client.request(method, path.format(**things, **PLAIN), **options)


def needed(method):
    return {"GET": "read", "HEAD": "read", "PATCH": "admin"}.get(method, "submit")


def demands_a_token(response):
    return response.status_code == 401 or response.headers.get("location", "").startswith("/signin?back=")


def succeeded(response):
    return response.status_code < 400 and not demands_a_token(response)


def test_every_route_and_every_parameter_is_classified(lab):
    found = routes(lab.apps["guarded"])
    assert {route_name(*route) for route in found} == set(ROUTE_RULES)
    parameters = {name for _, path in found for name in re.findall(r"\{(\w+)\}", path)}
    assert parameters == {*OBJECT_PARAMETERS, *PLAIN, "tensor_id"}


def test_a_route_that_is_not_classified_answers_only_the_admin(lab):
    app = create_app(lab.service)
    app.add_api_route("/api/v1/new", lambda: "secret")
    tokens = None, lab.token("mine", "admin"), lab.token(None, "execute"), app.state.admin_token
    assert [visitor(app, token).get("/api/v1/new").status_code for token in tokens] == [401, 403, 403, 200]


@pytest.mark.parametrize("project", ["mine", None])
@pytest.mark.parametrize("scope", SCOPES)
def test_each_scope_opens_its_routes_and_a_refusal_names_the_one_needed(lab, project, scope):
    client = lab.holder(project, scope)
    for method, path in owned_routes(lab):
        response = ask(client, method, path, lab.things["mine"])
        if SCOPES.index(scope) >= SCOPES.index(needed(method)):
            assert succeeded(response), (method, path, response.text)
        else:
            assert response.status_code == 403, (method, path)
            assert needs_scope(response, needed(method))
    for path in OF_ALL_PROJECTS:
        assert client.get(path).status_code == (403 if project else 200), path


@pytest.mark.parametrize("server", ["guarded", "open"])
def test_another_projects_things_answer_as_missing_ones_do(lab, server):
    client, theirs = lab.holder("mine", "admin", server), lab.things["hush"]
    for method, path in owned_routes(lab):
        responses = [ask(client, method, path, things) for things in (theirs, MISSING)]
        assert [response.status_code for response in responses] == [404, 404], (method, path)
        hidden, missing = (re.sub(r"hush|absent|[0-9a-f]{64}|\d+", "", each.text) for each in responses)
        assert hidden == missing, (method, path)


@pytest.mark.parametrize("server", ["guarded", "open"])
def test_ones_own_thing_does_not_carry_anothers_with_it(lab, server):
    client, mine, theirs = lab.holder("mine", "admin", server), lab.things["mine"], lab.things["hush"]
    mixed = {**mine, **{key: theirs[key] for key in ("other_id", "acknowledgement_id", "tensor_id")}}
    for method, path in owned_routes(lab):
        if re.search("other_id|acknowledgement_id|tensor_id", path):
            assert ask(client, method, path, mixed).status_code == 404, (method, path)
    for path in (
        f"/runs/{mine['run_id']}/compare?with={theirs['run_id']}",
        f"/api/v1/runs/{mine['run_id']}/compare?with={theirs['run_id']}",
        f"/runs/{mine['run_id']}/compare?with=0&with=%2B{theirs['run_id']}.0",
        f"/api/v1/tensors/{theirs['tensor_id']}?project=mine&project=hush",
        "/api/v1/runs?project=hush&project=mine",
    ):
        assert client.get(path).status_code == 404, path
    assert "hush" not in client.get(f"/runs/{mine['run_id']}/compare?with={theirs['run_id']}").text


def test_with_no_token_only_a_public_project_is_read(lab):
    client = visitor(lab.apps["guarded"])
    for method, path in owned_routes(lab):
        for things in (lab.things["hush"], MISSING):
            assert demands_a_token(ask(client, method, path, things)), (method, path)
        public = ask(client, method, path, lab.things["shown"])
        assert succeeded(public) if needed(method) == "read" else demands_a_token(public), (method, path)
    assert all(demands_a_token(client.get(path)) for path in OF_ALL_PROJECTS)
    assert all(client.get(path.format(**PLAIN)).is_success for path in FOR_ANYONE - {"/signout"})


def test_on_loopback_anyone_reads_and_nobody_writes(lab):
    client = visitor(lab.apps["open"])
    for method, path in routes(lab.apps["open"]):
        if path not in FOR_ANYONE | FOR_THE_ADMIN:
            response = ask(client, method, path, lab.things["hush"])
            assert succeeded(response) if needed(method) == "read" else response.status_code == 401, path


def test_a_public_project_is_read_but_not_written_by_anothers_token(lab):
    client = lab.holder("mine", "admin")
    for method, path in owned_routes(lab):
        response = ask(client, method, path, lab.things["shown"])
        assert succeeded(response) if needed(method) == "read" else response.status_code == 403, (
            method,
            path,
        )


@pytest.mark.parametrize("path", ["/", "/api/v1/projects", "/api/v1/runs"])
def test_lists_hold_only_what_may_be_seen(lab, path):
    def seen(client):
        text = client.get(path).raise_for_status().text
        return {name for name in lab.things if re.search(f'/projects/{name}"|"project":"{name}"', text)}

    assert seen(visitor(lab.apps["guarded"])) == {"shown"}
    assert seen(lab.holder("mine", "admin")) == seen(lab.holder("mine", "read", "open")) == {"mine", "shown"}
    assert seen(lab.holder(None, "read")) == {"mine", "hush", "shown"}


def test_a_revoked_token_and_its_sign_in_open_nothing(lab):
    secret = lab.token("mine", "admin")
    client, browser = (visitor(lab.apps["guarded"], secret) for _ in range(2))
    del browser.headers["Authorization"]
    assert browser.get("/projects/mine").status_code == 200
    lab.revoke(secret)
    for method, path in owned_routes(lab):
        assert ask(client, method, path, lab.things["mine"]).status_code == 401, (method, path)
        assert demands_a_token(ask(browser, method, path, lab.things["mine"])), (method, path)
    assert "revoked" in browser.post("/signin", data={"token": secret}).text


@pytest.mark.parametrize("sender", [{"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "cross-site"}])
def test_no_write_takes_a_cookie_from_another_site(lab, sender):
    browser = lab.holder("mine", "admin")
    del browser.headers["Authorization"]
    browser.headers.update(sender)
    for method, path in routes(lab.apps["guarded"]):
        if needed(method) != "read":
            status = ask(browser, method, path, lab.things["mine"]).status_code
            assert status == (401 if path.startswith("/api/") else 403), (method, path)


def test_no_answer_may_be_cached_publicly_or_lacks_the_policy(lab):
    for method, path in routes(lab.apps["guarded"]):
        if needed(method) == "read" and path != "/static/{path}":
            headers = ask(lab.admin, method, path, lab.things["mine"]).headers
            assert re.search("private|no-store", headers["cache-control"]), path
            assert "Cookie" in headers["vary"], path
            assert "default-src 'self'" in headers["content-security-policy"], path
