"""What retention drops, in which order, and what is left of a result."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import ulpwatch
from tests.conftest import STACKS
from tests.server import ulpwatch as command
from tests.service.storage.lab import values
from ulpwatch.cases.reported import pack
from ulpwatch.tensors.identity import tensor_id
from ulpwatch_server.db.tables import Part, Result
from ulpwatch_server.retention import eviction_priority, pruning
from ulpwatch_server.retention.pruning import clear_leftovers
from ulpwatch_server.service import upload_folder

A, B, C, D = map(values, range(4))


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


def ids(*tensors):
    return set(map(tensor_id, tensors))


def drop_one(lab):
    (key,) = lab.prune(sum(lab.files().values()) - 1)
    return key


def wrong_sum(lab):
    """Under `auto`, so that the explorer keeps a file too, and large enough for a heatmap's file."""
    a, b = values(5, (96, 96)), values(6, (96, 96))
    inputs = {"a": lab.upload(a), "b": lab.upload(b)}
    return {"name": "sum", "op": "add", "inputs": inputs, "actual": lab.upload(a + b + values(7, a.shape))}


def reported():
    window = {"actual": pack(C[1:, 2:]), "expected": pack(D[1:, 2:]), "row": 1, "col": 2}
    return {"name": "reported", "report": ulpwatch.compare(C, D).to_dict(), "evidence": {"": window}}


def test_passes_go_first_then_failures_then_heatmaps_each_oldest_first(lab):
    assert lab.verify(wrong_sum(lab))["status"] == lab.verify(reported())["status"] == "failed"
    heatmaps = {key for key in lab.files() if key.endswith(".packed")}
    failures = lab.files().keys() - heatmaps
    assert (len(heatmaps), len(failures)) == (1, 7)
    for tensor in (B, A):
        lab.age()
        assert lab.verify(lab.pair(tensor, tensor))["status"] == "passed"
    lab.age()
    assert lab.prune(None) == lab.prune(sum(lab.files().values())) == set()
    order = [drop_one(lab) for _ in lab.files()]
    assert order[:2] == [tensor_id(B), tensor_id(A)]
    assert (set(order[2:-1]), {order[-1]}) == (failures, heatmaps)


def test_plain_heatmaps_and_the_files_of_parts_have_their_rank(lab, monkeypatch):
    monkeypatch.setattr(eviction_priority, "_PAGE", 1)
    first, second, third = (lab.verify(lab.pair(A, A))["id"] for _ in range(3))
    for tensor in (B, C, D):
        lab.age()
        lab.upload(tensor)
    with lab.service.database.writing() as session:
        session.get_one(Result, first).heatmap_id = tensor_id(B)
        session.add(Part(result_id=second, name="out", status="passed", heatmap_id=tensor_id(C)))
        session.get_one(Result, third).status = "error"
        session.add(Part(result_id=third, name="out", status="passed", actual_id=tensor_id(D)))
    lab.age()
    lab.upload(unused := values(8))
    lab.age()
    assert [drop_one(lab) for _ in range(5)] == [*map(tensor_id, (unused, A, D, B, C))]


def test_a_file_that_another_projects_failure_uses_is_a_failures(lab):
    lab.verify(lab.pair(A, A))
    lab.verify(lab.pair(A, B, "other"), "other")
    lab.age()
    lab.verify(lab.pair(C, C))
    lab.age()
    assert drop_one(lab) == tensor_id(C)


def test_what_is_queued_fresh_or_just_confirmed_stays(lab):
    lab.post(lab.pair(A, A)).raise_for_status()
    lab.upload(B), lab.upload(C)
    lab.age()
    lab.upload(D)
    assert lab.head(B) == 200
    assert lab.prune(dry_run=True) == ids(C)
    assert lab.files().keys() == ids(A, B, C, D)
    assert lab.prune() == ids(C)
    lab.work()
    assert lab.get("/runs/1").json()["status"] == "passed"


def test_only_what_the_project_lacks_is_missing_and_the_rest_stays(lab):
    dropped = lab.upload(A)["tensor"]
    lab.age()
    assert lab.prune() == {dropped}
    kept, damaged, theirs = (lab.upload(x, name)["tensor"] for x, name in ((B, "p"), (C, "p"), (D, "other")))
    next(lab.service.settings.data.glob(f"tensors/*/{damaged}")).write_bytes(b"")
    lab.age()
    asked = {"ids": [dropped, kept, damaged, theirs]}
    assert lab.http.post("/api/v1/tensors/missing?project=p", json=asked).json()["ids"] == [
        dropped,
        damaged,
        theirs,
    ]
    assert lab.http.post("/api/v1/tensors/missing?project=new", json=asked).json() == asked
    assert lab.prune() == {theirs}


def test_a_queued_kernel_keeps_its_files_and_a_rerun_without_them_is_refused(lab):
    case, file = lab.project_case()
    lab.post(case).raise_for_status()
    lab.age()
    assert lab.prune() == set()
    lab.work()
    assert lab.get("/runs/1").json()["status"] == "passed"
    assert file in lab.prune()
    refused = lab.http.post("/api/v1/runs/1/rerun")
    assert (refused.status_code, f"dropped the upload {file}" in refused.text) == (409, True)


def test_no_failure_goes_in_the_place_of_a_fresh_upload(lab):
    lab.verify(lab.pair(A, B))
    lab.age()
    budget = sum(lab.files().values())
    lab.upload(C)
    assert lab.prune(budget) == set()
    lab.age()
    assert lab.prune(budget) == ids(C)


def test_every_route_answers_at_every_stage_and_an_upload_brings_a_tensor_back(lab):
    case = wrong_sum(lab)
    before = [lab.verify(case), lab.verify(reported())]
    lab.age()
    tile = "plane=96,96,96&view=absolute&level=0&row=0&col=0"
    files = ["/api/v1/results/1/" + end for end in ("elements", "heatmap.png", "tensors/actual", "tensors/a")]
    files += [f"/results/1/explorer/{end}?{tile}" for end in ("tile", "element")]
    files += ["/results/1/beside/1.png", "/api/v1/results/2/elements"]
    files += [f"/api/v1/tensors/{case['actual']['tensor']}?project=p"]
    assert [lab.http.get(path).status_code for path in files] == [200] * len(files)
    while lab.files():
        drop_one(lab)
        for answer in map(lab.http.get, files):
            assert answer.status_code == 200 or (answer.status_code == 404 and "dropped" in answer.text)
        for path in ("/results/1?rule=auto", "/results/2?rule=exact"):
            assert "could not be read" not in lab.http.get(path).raise_for_status().text
    assert {lab.http.get(path).status_code for path in files} == {404}
    assert [lab.get(f"/results/{number}").json() for number in (1, 2)] == before
    for path in ("/results/1", "/results/2", "/runs/1", "/projects/p"):
        page = lab.http.get(path).raise_for_status().text
        assert not re.search(r"heatmap\.png|/tensors/", page)
        assert ("were dropped" in page) == path.startswith("/results")
    refusals = lab.post(case), lab.http.post("/api/v1/runs/1/rerun")
    assert [(x.status_code, "dropped" in x.text) for x in refusals] == [(422, True), (409, True)]
    assert lab.head(values(5, (96, 96))) == 404
    assert lab.verify(wrong_sum(lab))["report"] == before[0]["report"]
    assert {lab.http.get(path).status_code for path in files if "/2/" not in path} == {200}


def test_a_lost_file_is_asked_for_again(lab):
    lab.verify(lab.pair(A, B))
    lab.service.store.delete(tensor_id(A))
    assert lab.head(A) == lab.get("/results/1/tensors/actual").status_code == 404


def test_old_leftovers_go_and_nothing_that_is_not_ours(lab):
    lab.upload(A)
    data, orphan = lab.service.settings.data, lab.service.store.put(B)
    folder = data / "tensors" / orphan[:2]
    cut, in_use = upload_folder(lab.service), upload_folder(lab.service)
    (data / "upload-settings").mkdir()
    old = [folder / "old.partial", Path(cut.name)]
    foreign = [folder / "notes.txt", data / "upload-notes.txt", data / "upload-settings"]
    for path in (Path(cut.name, "actual"), *old, *foreign):
        path.touch()
        os.utime(path, (0, 0))
    lab.age()
    young = [folder / "young.partial", Path(in_use.name)]
    for path in young:
        path.touch()
    unclaimed = lab.service.store.put(C)
    assert clear_leftovers(lab.service, dry_run=True) == clear_leftovers(lab.service) == 2
    assert lab.prune(None) == {orphan}
    assert [path.exists() for path in (*old, *young, *foreign)] == [False] * 2 + [True] * 5
    assert lab.files().keys() == {tensor_id(A), unclaimed}


def test_the_service_lists_the_store_only_when_it_may_be_over_budget(lab, monkeypatch):
    lab.upload(np.zeros(1000, np.uint8))
    lab.age()
    listings, listing = [], lab.service.store.listing
    monkeypatch.setattr(lab.service.store, "listing", lambda: listings.append(1) or listing())
    retention = pruning.Retention(lab.service)
    retention.run_once()
    assert listings == []
    lab.service.settings.retention_bytes = 2000
    retention.run_once()
    lab.upload(A)
    retention.run_once()
    assert listings == [1]
    lab.upload(np.ones(1000, np.uint8))
    retention.run_once()
    assert lab.files().keys() == ids(A, np.ones(1000, np.uint8))


def test_the_command_says_what_it_drops(lab, stack):
    lab.verify(lab.pair(A, B))
    lab.upload(C)
    lab.age()
    settings = lab.service.settings
    env = {"ULPWATCH_RETENTION_BYTES": "0.6kB", "ULPWATCH_DATABASE_URL": settings.database_url or ""}
    lines = " 268 B of 804 B, leaving 536 B.\n  tensors of passes, and unused uploads: 1 (268 B)\n"
    assert command("prune", "--data", settings.data, "--dry-run", env=env).stdout == "Would drop" + lines
    if stack == "sqlite":
        assert command("prune", "--data", settings.data, env=env).stdout == "Dropped" + lines
        assert lab.files().keys() == ids(A, B)
