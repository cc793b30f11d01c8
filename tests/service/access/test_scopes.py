"""What only a request's body can tell: its project, its code and its tensors."""

import numpy as np
import pytest

from tests.kernels import add_case
from tests.server import npy
from tests.service.access.lab import PAIR, needs_scope

PYTHON = {"backend": "python", "entry": "f", "source": "def f(x): return x"}
X = {"x": {"values": [1.0]}}
NODE = {"name": "n", "op": "exp", "inputs": {"x": "x"}, "kernel": PYTHON}
WITH_CODE = {
    "kernel": add_case(),
    "reference": {"name": "k", "inputs": X, "actual": {"values": [1.0]}, "reference": PYTHON},
    "node": {"name": "k", "inputs": X, "nodes": [NODE]},
    "ggml": {"name": "k", "op": "exp", "inputs": X, "kernel": {"backend": "ggml"}},
    "command": {"name": "k", "op": "exp", "inputs": X, "kernel": {"backend": "command", "command": ["true"]}},
}


def post(client, *cases, project="mine"):
    return client.post("/api/v1/runs", json={"project": project, "cases": cases})


def count_runs(lab):
    return len(lab.admin.get("/api/v1/runs?limit=500").json()["items"])


@pytest.mark.parametrize("kind", WITH_CODE)
def test_code_needs_execute_to_be_posted_or_rerun(lab, kind):
    submitter, executor = lab.holder("mine", "submit"), lab.holder("mine", "execute")
    accepted = post(executor, PAIR, WITH_CODE[kind])
    assert accepted.status_code == 202, accepted.text
    rerun, before = f"/runs/{accepted.json()['id']}/rerun", count_runs(lab)
    for refused in (post(submitter, PAIR, WITH_CODE[kind]), *map(submitter.post, [rerun, f"/api/v1{rerun}"])):
        assert (refused.status_code, needs_scope(refused, "execute")) == (403, True)
    assert count_runs(lab) == before
    assert executor.post(f"/api/v1{rerun}").status_code == 202


def test_data_needs_only_submit(lab):
    by_op = {"name": "op", "op": "exp", "inputs": X, "actual": {"values": [2.7]}}
    assert (
        post(lab.holder("mine", "submit"), PAIR, by_op, {"name": "k", "status": "passed"}).status_code == 202
    )


def naming(tensor):
    given, by_op = {"tensor": tensor}, {"name": "k", "op": "exp", "inputs": X, "actual": {"values": [1.0]}}
    return [
        *({**PAIR, role: given} for role in ("actual", "expected", "bound")),
        {**by_op, "inputs": {"x": given}},
        {**by_op, "group": [{"inputs": {"x": given}}]},
        {**by_op, "group": [{"actual": given}]},
        {"name": "k", "inputs": {"x": given}, "nodes": [NODE]},
    ]


def test_a_case_cannot_name_another_projects_tensor(lab):
    client, theirs, missing = lab.holder("mine", "admin"), lab.things["hush"]["tensor_id"], "0" * 64
    for case, control in zip(naming(theirs), naming(missing), strict=True):
        refused = post(client, case)
        assert (refused.status_code, "has been uploaded to this project" in refused.text) == (422, True)
        assert refused.text.replace(theirs, missing) == post(client, control).text


def test_a_tensor_that_a_group_overrides_cannot_be_fetched(lab):
    client, theirs = lab.holder("mine", "submit"), {"tensor": lab.things["hush"]["tensor_id"]}
    group = [{"inputs": X, "actual": {"values": [1.0]}}]
    run = post(client, {"name": "k", "op": "exp", "inputs": {"x": theirs}, "actual": theirs, "group": group})
    (result,) = client.get(f"/api/v1/runs/{run.json()['id']}/results").json()["items"]
    for name in ("actual", "x", "x_0"):
        assert client.get(f"/api/v1/results/{result['id']}/tensors/{name}").status_code == 404


def test_a_clients_evidence_cannot_name_a_tensor(lab):
    evidence = {"": {"heatmap": {"tensor": lab.things["hush"]["tensor_id"]}}}
    refused = post(lab.holder("mine", "submit"), {"name": "k", "status": "failed", "evidence": evidence})
    assert (refused.status_code, "evidence" in refused.json()["field"]) == (422, True)


def test_only_the_services_admin_creates_a_project_by_posting(lab):
    for client in (lab.holder("mine", "admin"), lab.holder(None, "execute")):
        assert post(client, PAIR, project="new").status_code == 404
        assert client.post("/api/v1/tensors?project=new", content=npy(np.ones(1))).status_code == 404
    assert lab.admin.get("/api/v1/projects/new").status_code == 404
    assert post(lab.holder(None, "admin"), PAIR, project="new").status_code == 202


def test_an_acknowledgement_records_the_tokens_name(lab):
    client, result = lab.holder("mine", "submit", name="nightly"), lab.things["mine"]["result_id"]
    client.post(f"/api/v1/results/{result}/acknowledgements", json={"kind": "known_failure", "note": "a"})
    client.post(f"/results/{result}/acknowledge", data={"kind": "known_failure", "note": "b"})
    newest = client.get("/api/v1/projects/mine/acknowledgements?limit=2").json()["items"]
    assert [(each["note"], each["token"]) for each in newest] == [("b", "nightly"), ("a", "nightly")]


def test_a_change_to_a_project_leaves_the_rest_alone(lab):
    client = lab.holder("changed", "admin")
    for body, after in [
        ({"default_branch": "trunk"}, ("trunk", False)),
        ({"public": True}, ("trunk", True)),
        ({"default_branch": "next"}, ("next", True)),
        ({"public": False}, ("next", False)),
    ]:
        project = client.patch("/api/v1/projects/changed", json=body).json()
        assert (project["default_branch"], project["public"]) == after
    for body in ({}, {"public": "no"}, {"public": None}):
        assert client.patch("/api/v1/projects/changed", json=body).status_code == 422


def test_a_projects_token_compares_into_its_project_and_leaves_its_health_alone(lab):
    client, files = lab.holder("dropping", "submit"), dict.fromkeys(["actual", "expected"], npy(np.ones(3)))
    failed = post(client, {"name": "k", "status": "failed"}, project="dropping").json()["id"]
    page = client.post("/compare", files=files).headers["location"]
    run = client.get(f"/api/v1/runs/{client.get(f'/api/v1{page}').json()['run_id']}").json()
    assert (run["project"], run["branch"], run["status"]) == ("dropping", "compare", "passed")
    assert f'class="status failed" href="/runs/{failed}"' in client.get("/").text
    assert lab.holder("mine", "admin").get(page).status_code == 404
    assert lab.holder("dropping", "read").post("/compare", files=files).status_code == 403
