"""Files that are damaged, deleted or exposed under the service."""

import io
import shutil
import stat

import fsspec
import numpy as np
import pytest

from tests.server import Server, npy
from tests.server import ulpwatch as command
from tests.service.storage.lab import lab_on, values
from ulpwatch.tensors.identity import tensor_id

A, B = map(values, range(2))
DAMAGES = {
    "a changed byte": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "cut short": lambda content: content[:-4],
    "grown": lambda content: content + b"\0",
    "empty": lambda content: b"",
    "a huge shape": lambda content: content.replace(b"8,8", b"80000,80000", 1),
}
JUDGED = {"name": "x", "status": "passed"}


def test_a_damaged_tensor_counts_as_missing_and_an_upload_repairs_it(storage_url, tmp_path):
    lab, key = lab_on(tmp_path / "data", storage_url), tensor_id(A)
    lab.verify(lab.pair(A, B))
    files, root = fsspec.url_to_fs(storage_url, use_listings_cache=False)
    path, download = f"{root}/{key[:2]}/{key}", f"/tensors/{key}?project=p"
    for name, damage in DAMAGES.items():
        files.pipe_file(path, damage(files.cat_file(path)))
        refusal = lab.get(download)
        assert (lab.head(A), refusal.status_code, "damaged" in refusal.text) == (404, 404, True), name
        assert lab.get("/results/1/elements").status_code == 404
        lab.upload(A)
        assert lab.head(A) == 200
        np.testing.assert_array_equal(np.load(io.BytesIO(lab.get(download).content)), A)
        np.testing.assert_array_equal(np.float32(lab.get("/results/1/elements").json()["actual"]), A)


def test_the_client_sends_a_damaged_tensor_again(server, tmp_path):
    tensor = values(12, (5, 7))
    np.save(tmp_path / "a.npy", tensor)
    suite = '[[cases]]\nname = "a"\nactual = { file = "a.npy" }\nexpected = { file = "a.npy" }\n'
    (tmp_path / "suite.toml").write_text(suite)
    key = server.upload(tensor, "damage")["tensor"]
    path = server.data / "tensors" / key[:2] / key
    path.write_bytes(DAMAGES["a changed byte"](path.read_bytes()))
    options = "--server", server.url, "--data", server.data, "--project", "damage", "--no-detect"
    done = command("run", tmp_path / "suite.toml", *options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "lost", ["ulpwatch.db*", "ulpwatch.db", "ulpwatch.db-wal", "folder", "replaced", "overwritten"]
)
def test_nothing_is_accepted_once_sqlites_files_are_gone(lab, lost):
    data = lab.service.settings.data
    assert lab.post(JUDGED).status_code == 202
    if lost == "folder":
        shutil.rmtree(data)
    elif lost == "replaced":
        shutil.copy(data / "ulpwatch.db", data / "copy").replace(data / "ulpwatch.db")
    elif lost == "overwritten":
        (data / "ulpwatch.db").write_bytes(b"")
    for path in data.glob(lost):
        path.unlink()
    left = set(data.glob("ulpwatch.db*"))
    upload = lab.http.post("/api/v1/tensors?project=p", content=npy(A))
    for answer in (lab.post(JUDGED), upload, lab.get("/runs")):
        assert (answer.status_code, "Retry-After" in answer.headers) == (503, True)
    assert lab.http.get("/healthz").json()["database"] == "down"
    assert set(data.glob("ulpwatch.db*")) == left


def test_a_commit_to_a_file_that_went_meanwhile_is_not_acknowledged(lab, monkeypatch):
    path = lab.service.settings.data / "ulpwatch.db"
    with monkeypatch.context() as patch:
        patch.setattr(
            "ulpwatch_server.runs.submit._add_evidence", lambda *_: path.rename(path.with_name("aside"))
        )
        assert lab.post(JUDGED).status_code == 503
    path.with_name("aside").rename(path)
    assert lab.post(JUDGED).status_code == 202


def test_a_running_server_outlives_its_broker_but_not_its_database(tmp_path):
    with Server(tmp_path, "--workers", "1", "--backend", "c") as server:
        pair = {"name": "pair", "actual": {"values": [1.0]}, "expected": {"values": [1.0]}}
        assert server.verify(pair)["status"] == "passed"
        for path in server.data.glob("broker.db*"):
            path.unlink()
        assert server.verify(pair)["status"] == "passed"
        for path in server.data.glob("ulpwatch.db*"):
            path.unlink()
        assert server.api.post("/runs", json={"project": "tests", "cases": [pair]}).status_code == 503


@pytest.mark.parametrize("in_use", [False, True])
def test_a_data_folder_that_was_open_to_everyone_shows_them_nothing(tmp_path, in_use):
    (data := tmp_path / "data").mkdir(mode=0o755)
    if in_use:
        (data / "notes.txt").touch()
    lab_on(data).service.store.check()
    private = [data / name for name in ("ulpwatch.db", "ulpwatch.db-wal", "tensors")] if in_use else [data]
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in private)
