"""Cancel and rerun, through the API."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from tests.kernels import add_case
from tests.server import wait_for
from tests.slots import local_slot
from ulpwatch_server.main import create_app
from ulpwatch_server.results.recording import Record
from ulpwatch_worker.queue import claim_next, finish
from ulpwatch_worker.sweeper import sweep


def pair(name, actual=1.0):
    return {"name": name, "actual": {"values": [actual]}, "expected": {"values": [1.0]}}


@pytest.fixture
def api(service):
    app = create_app(service)
    return TestClient(app, "http://test/api/v1", headers={"Authorization": f"Bearer {app.state.admin_token}"})


def post(api, *cases, **labels):
    return api.post("/runs", json={"project": "p", "cases": cases, **labels}).raise_for_status().json()["id"]


def results(api, run):
    return api.get(f"/runs/{run}/results").json()["items"]


def statuses(api, run):
    return {result["name"]: result["status"] for result in results(api, run)}


def work(api, service, run):
    slot = local_slot(service)
    slot.verify_batch(run, [result["id"] for result in results(api, run)])
    slot.verify_batch(0, [])


def test_cancel_keeps_what_finished_and_fences_a_late_worker(api, service):
    run, other = post(api, pair("done", 2.0), pair("running"), pair("queued")), post(api, pair("other"))
    done, *rest = (result["id"] for result in results(api, run))
    local_slot(service).verify_batch(run, [done])
    late = claim_next(service, rest, "late")
    for _ in range(2):
        assert api.post(f"/runs/{run}/cancel").json()["status"] == "cancelled"
    with service.database.writing() as session:
        assert not finish(session, late, Record({"status": "passed"}))
    sweep(service)
    assert claim_next(service, rest, "next") is None
    assert statuses(api, run) == {"done": "failed", "running": "cancelled", "queued": "cancelled"}
    assert statuses(api, other) == {"other": "queued"}


def test_the_run_page_filters_by_the_cases_that_did_not_run(api, service):
    run = post(api, pair("done"), pair("queued"))
    local_slot(service).verify_batch(run, [results(api, run)[0]["id"]])
    api.post(f"/runs/{run}/cancel")
    assert '<option value="not_run"' in api.get(f"http://test/runs/{run}").text
    assert "Showing 1 of 2 results" in api.get(f"http://test/runs/{run}?change=not_run").text


def test_cancelling_a_finished_run_changes_nothing(api):
    run = post(api, {"name": "k", "status": "failed"})
    assert api.post(f"/runs/{run}/cancel").json()["status"] == "failed"


def test_cancel_stops_an_endless_kernel_and_frees_its_slot(api, service, tmp_path):
    started = tmp_path / "started"
    endless = add_case(before=f'fopen("{started}", "w"); for (;;) usleep(1000);', timeout_s=600)
    run, following = post(api, endless), post(api, add_case())
    slot = local_slot(service)
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(slot.verify_batch, run, [results(api, run)[0]["id"]])
        wait_for(started.exists, "the kernel to start")
        api.post(f"/runs/{run}/cancel")
        batch.result(timeout=120)
    slot.verify_batch(following, [results(api, following)[0]["id"]])
    slot.verify_batch(0, [])
    assert (statuses(api, run), statuses(api, following)) == ({"add": "cancelled"}, {"add": "passed"})


def test_a_rerun_of_what_did_not_pass_keeps_names_inputs_and_labels(api, service):
    labels = {"commit": "abc", "branch": "topic", "device": "gpu", "pull_request": "7"}
    run = post(api, add_case(dims={"M": 5, "N": [4, 7, 8]}, after="if (N == 7) out[0] = 99;"), **labels)
    work(api, service, run)
    again = api.post(f"/runs/{run}/rerun", json={"cases": "not_passed"})
    assert again.status_code == 202
    assert {key: again.json()[key] for key in labels} == labels
    (queued,) = results(api, again.json()["id"])
    assert (queued["name"], queued["status"], queued["report"]) == ("add[N=7]", "queued", None)
    work(api, service, again.json()["id"])
    (repeated,), original = results(api, again.json()["id"]), results(api, run)[1]
    for key in ("status", "digests", "report", "device", "dims"):
        assert repeated[key] == original[key]
    assert len(results(api, api.post(f"/runs/{run}/rerun").json()["id"])) == 3


def test_a_clients_verdict_is_never_copied(api, service):
    run = post(api, pair("ours"), {"name": "theirs", "status": "failed"})
    work(api, service, run)
    assert statuses(api, api.post(f"/runs/{run}/rerun").json()["id"]) == {"ours": "queued"}
    refused = api.post(f"/runs/{run}/rerun", json={"cases": "not_passed"})
    assert (refused.status_code, "judged by a client" in refused.json()["detail"]) == (409, True)
    assert len(api.get("/runs").json()["items"]) == 2


def test_requests_with_one_key_make_one_rerun(api):
    run, key = post(api, pair("k")), {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(4) as threads:
        made = threads.map(lambda _: api.post(f"/runs/{run}/rerun", headers=key).json()["id"], range(4))
        assert set(made) == {run + 1}
    assert api.post(f"/runs/{run + 1}/rerun", headers=key).status_code == 409


def test_a_refusal_names_its_cause(api, service):
    run = post(api, pair("k"))
    work(api, service, run)
    assert "passed" in api.post(f"/runs/{run}/rerun", json={"cases": "not_passed"}).json()["detail"]
    assert api.post(f"/runs/{run}/rerun", json={"cases": "some"}).json()["field"] == "cases"
    for action in ("cancel", "rerun"):
        assert api.post(f"/runs/99/{action}").json()["detail"] == "There is no run 99."
        assert api.post(f"/runs/{run}/{action}", headers={"Authorization": ""}).status_code == 401
