"""The data folders of past versions open whole."""

import io
import json
import shutil

import numpy as np
import pytest

from tests.contract import assert_holds
from tests.server import ROOT, Server, wait_for
from tests.server import ulpwatch as command
from tests.service.storage.lab import Lab
from ulpwatch import InputError
from ulpwatch.tensors.identity import tensor_id
from ulpwatch_server.backup import back_up, restore_from
from ulpwatch_server.db.revisions import require_current, revision_of
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

FOLDERS = ROOT / "tests" / "data" / "folders"


@pytest.fixture(params=["0001", "0009"])
def folder(request, tmp_path):
    return shutil.copytree(FOLDERS / request.param, tmp_path / request.param)


def test_it_answers_as_it_did_and_its_queued_case_finishes(folder):
    recorded = json.loads((folder / "recorded.json").read_text())
    assert len(recorded["answers"]) > 15
    assert len(recorded["tensors"]) > 8
    with Server(folder, "--workers", "1", "--backend", "c") as server:
        for path, answer in recorded["answers"].items():
            text = server.api.get(path).raise_for_status().text
            assert_holds(json.loads(text.replace(server.url, "")), answer, path)
        for path, identifier in recorded["tensors"].items():
            assert tensor_id(np.load(io.BytesIO(server.api.get(path).content))) == identifier
        pages = ["/", "/projects/tests", "/projects/tests/history?case=add"]
        pages += [f"/runs/{number}" for (number,) in server.sql("SELECT id FROM runs")]
        for number, heatmap in server.sql("SELECT id, heatmap_id FROM results"):
            pages += [f"/results/{number}", *([f"/api/v1/results/{number}/heatmap.png"] if heatmap else [])]
        for page in pages:
            assert server.api.get(server.url + page).status_code == 200, page
        if token := recorded.get("revoked_token"):
            assert server.sql("SELECT count(revoked_at) FROM tokens") == [(1,)]
            run = {"project": "tests", "cases": [{"name": "x", "status": "passed"}]}
            assert (
                server.api.post("/runs", json=run, headers={"Authorization": f"Bearer {token}"}).status_code
                == 401
            )
        assert server.results(recorded["queued_run"])["add"]["status"] == "passed"
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("folder", ["0001"], indirect=True)
def test_the_first_releases_data_is_backed_up_as_it_is_and_pruned_heatmaps_last(folder, tmp_path):
    old, new = Service(Settings(data=folder / "data")), Service(Settings(data=tmp_path / "new"))
    back_up(old, tmp_path / "backup")
    restore_from(new, tmp_path / "backup")
    assert revision_of(old.database) == revision_of(new.database) == "0001"
    with pytest.raises(InputError, match="ulpwatch migrate"):
        require_current(new.database)
    new.prepare()
    lab = Lab(new)
    lab.age()
    with new.database.engine.connect() as connection:
        named = "SELECT heatmap_id FROM results UNION SELECT heatmap_id FROM parts"
        heatmaps = set(connection.exec_driver_sql(named).scalars()) - {None}
    needed = 2 * len(b"float32 3,4\n" + bytes(48))
    lab.prune(sum(lab.files()[key] for key in heatmaps))
    assert heatmaps < lab.files().keys()
    lab.prune()
    assert sum(lab.files().values()) == needed
    assert "were dropped" in lab.http.get("/results/2").raise_for_status().text


@pytest.mark.parametrize("folder", ["0001"], indirect=True)
def test_a_server_with_a_budget_prunes_by_itself(folder):
    service = Service(Settings(data=folder / "data"))
    service.prepare()
    lab = Lab(service)
    lab.age()
    with Server(folder, "--workers", "0", env={"ULPWATCH_RETENTION_BYTES": "0"}) as server:
        wait_for(lambda: len(lab.files()) == 2, "all to go but the queued case's inputs")
        done = command("repro", f"{server.url}/results/3", cwd=folder, env={"ULPWATCH_TOKEN": server.token})
    assert (done.returncode, "dropped" in done.stderr) == (2, True), done.stderr
