"""No request gets a 5xx. Nothing here has a worker, so no generated kernel runs."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from benchmarks.speed.large_project import fill
from benchmarks.speed.workload import ADDRESSES, open_workload
from tests.conftest import STACKS, settings_on
from tests.server import Server
from tests.services import as_environment
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

# %ED%A0%80 is half a surrogate pair.
ODD = [
    "",
    "%00",
    "%ED%A0%80",
    "%25_%5C'%22%0A",
    "-1",
    str(2**63 - 1),
    str(2**63),
    "9" * 5000,
]
FORMS = {
    "/signin": "",
    "/results/{failed}/acknowledge": "kind=known_failure&note=x",
    "/runs/{first}/rerun": "",
}
# docs/reference/limits.md has the command for a longer run.
EXAMPLES = os.environ.get("FUZZ_EXAMPLES")


@pytest.fixture(scope="module", params=STACKS)
def filled(request, tmp_path_factory, clean_environment):
    stack, folder = settings_on(request.param, request), tmp_path_factory.mktemp("fuzzed")
    service = Service(Settings(data=folder / "data", **stack))
    fill(service, 12, 20)
    with open_workload(service) as workload:
        yield workload, folder, as_environment(stack)


def parameters(dependant, kind):
    for field in getattr(dependant, kind):
        yield from getattr(field.field_info.annotation, "model_fields", [field.alias])
    for inner in dependant.dependencies:
        yield from parameters(inner, kind)


def spoilt(query, names):
    for name in names:
        others = [pair for pair in query.split("&") if pair and not pair.startswith(f"{name}=")]
        yield from ("&".join([*others, f"{name}={odd}"]) for odd in ODD)


def route_of(app, method, path):
    routes = iter_route_contexts(app.routes)
    return next(route for route in routes if method in (route.methods or ()) and route.path_regex.match(path))


def test_every_parameter_of_every_route_and_page_takes_odd_values(filled):
    workload = filled[0]
    by_route = {}
    for address in ADDRESSES:
        path, _, query = address.format(**workload.fields).partition("?")
        route = route_of(workload.client.app, "GET", path)
        by_route[route.path] = route, path, query
    statuses = []
    for route, path, query in by_route.values():
        names = parameters(route.dependant, "query_params") if getattr(route, "dependant", None) else ()
        addresses = [f"{path}?{each}" for each in spoilt(query, dict.fromkeys(names))]
        found = route.path_regex.match(path)
        for start, end in map(found.span, found.groupdict()):
            addresses += [f"{path[:start]}{odd}{path[end:]}?{query}" for odd in ("%00", "9" * 18, str(2**63))]
        statuses += [
            workload.client.get(address, follow_redirects=False).status_code for address in addresses
        ]
    assert set(statuses) <= {200, 303, 404, 422}
    assert statuses.count(200) > 100


def test_every_field_of_the_forms_takes_odd_values(filled):
    workload = filled[0]
    client, statuses = workload.client, set()
    headers = {"Sec-Fetch-Site": "same-origin", "Content-Type": "application/x-www-form-urlencoded"}
    token = client.headers["Authorization"].removeprefix("Bearer ")
    client.post("/signin", data={"token": token}, headers=headers)
    for address, body in FORMS.items():
        path = address.format(**workload.fields)
        dependant = route_of(client.app, "POST", path).dependant
        requests = [(path, each) for each in spoilt(body, parameters(dependant, "body_params"))]
        requests += [(f"{path}?{each}", body) for each in spoilt("", parameters(dependant, "query_params"))]
        for url, content in requests:
            statuses.add(
                client.post(url, content=content, headers=headers, follow_redirects=False).status_code
            )
    assert {303, 422} <= statuses <= {303, 403, 409, 422}


def test_the_compare_page_takes_odd_values(filled):
    client, own = filled[0].client, {"Sec-Fetch-Site": "same-origin"}
    client.post("/signin", data={"token": client.app.state.admin_token}, headers=own)
    statuses = set()
    for name in ("rule", "settings", "dtype", "shape", "name", "filename"):
        for odd in map(unquote, ODD):
            files = dict.fromkeys(("actual", "expected"), (odd if name == "filename" else "x.txt", b"1 2"))
            response = client.post("/compare", data={name: odd}, files=files, headers=own)
            statuses.add(response.status_code)
    assert {200, 422} <= statuses <= {200, 400, 422}


def test_schemathesis_finds_no_server_error(filled):
    workload, folder, env = filled
    fields = workload.fields
    series = httpx.QueryParams(fields["series"])
    real = {
        **{"project": fields["project"], "run_id": fields["run"], "result_id": fields["failed"], **series},
        **{"tensor_id": fields["tensor"], "path.name": "actual", "acknowledgement_id": 1},
    }
    config = "".join(f'"{name}" = "{value}"\n' for name, value in real.items())
    (folder / "schemathesis.toml").write_text(f"[parameters]\n{config}")
    with Server(folder, "--workers", "0", env=env) as server:
        done = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
                *("--header", f"Authorization: Bearer {server.token}", "--checks", "not_a_server_error"),
                *("--phases", "examples,fuzzing"),
                *("--max-examples", EXAMPLES or "8", "--seed", "8", "--generation-database", "none"),
                *("--suppress-health-check", "all", "--max-redirects", "0", "--no-color"),
            ],
            cwd=folder,
            env={**os.environ, "NO_PROXY": "*", "no_proxy": "*"},
            capture_output=True,
            text=True,
        )
    print(done.stdout)
    assert done.returncode == 0, done.stderr + server.log.read_text()
    operations = sum(map(len, workload.client.app.openapi()["paths"].values()))
    assert re.search(rf"Tested: {operations}\b", done.stdout)
