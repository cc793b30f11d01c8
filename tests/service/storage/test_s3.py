"""The store in a bucket."""

import gc
from datetime import timedelta

import fsspec
import numpy as np
import pytest

from tests.service.storage.lab import Lab, lab_on, values
from tests.services import S3
from ulpwatch.html.explorer.planes import Plane
from ulpwatch_server.backup import back_up, restore_from
from ulpwatch_server.db.engine import now
from ulpwatch_server.retention import pruning
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_server.storage.store import TensorStore


def test_a_folder_moves_to_a_bucket_and_is_pruned_there(lab, bucket, tmp_path, monkeypatch):
    a, b, c = map(values, range(3))
    lab.verify(lab.pair(a, b))
    lab.upload(c)
    lab.age()
    back_up(lab.service, tmp_path / "first")
    service = Service(Settings(data=tmp_path / "moved", storage_url=bucket))
    restore_from(service, tmp_path / "first")
    moved = Lab(service)
    assert moved.files() == lab.files()
    # Its objects were written just now, and a bucket's times cannot be set.
    assert moved.prune() == set()
    monkeypatch.setattr(pruning, "_cutoff", lambda _: now() + timedelta(seconds=2))
    assert len(moved.prune(sum(lab.files().values()) - 1)) == 1
    assert [moved.head(tensor) for tensor in (a, b, c)] == [200, 200, 404]
    assert set(back_up(service, tmp_path / "second")[0].tensors) == moved.files().keys()
    moved.upload(c)
    assert moved.files() == lab.files()


@pytest.mark.parametrize("size", [100, 2**24 + 100], ids=["one request", "several parts"])
def test_a_write_that_fails_midway_leaves_nothing(bucket, size):
    def pieces():
        yield bytes(size)
        raise OSError("the source is gone")

    store = TensorStore(bucket)
    with pytest.raises(OSError, match="source is gone"):
        store.write("a" * 64, pieces())
    gc.collect()
    assert not store.has("a" * 64)
    assert fsspec.filesystem("s3", use_listings_cache=False).list_multipart_uploads("lasting") == []


@pytest.mark.parametrize("key", S3.LIMITED_KEYS)
def test_a_key_that_lacks_a_right_fails_the_health_check(bucket, key, tmp_path, monkeypatch):
    assert lab_on(tmp_path, bucket).http.get("/healthz").status_code == 200
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "cachable", False)
    health = lab_on(tmp_path, bucket).http.get("/healthz")
    assert (health.status_code, health.json()["storage"]) == (503, "down")


def test_a_view_downloads_little_more_than_it_shows_and_shows_what_a_folder_does(
    bucket, tmp_path, monkeypatch
):
    expected = values(0, (1100, 2100))
    actual = expected + (values(1, expected.shape) > 0.999)
    labs = lab_on(tmp_path / "remote", bucket), lab_on(tmp_path / "local")
    for lab in labs:
        assert lab.verify(lab.pair(actual, expected))["status"] == "failed"
    kind, received = fsspec.get_filesystem_class("s3"), []
    call = kind._call_s3

    async def counting(self, method, *arguments, **options):
        answer = await call(self, method, *arguments, **options)
        received.append(answer["ContentLength"] if method == "get_object" else 0)
        return answer

    monkeypatch.setattr(kind, "_call_s3", counting)
    plane = Plane.matrix(*actual.shape)
    explorer = f"/results/1/explorer/{{}}?plane={plane}&view=absolute&level={{}}&row={{}}&col={{}}".format
    most_bytes = {
        "/api/v1/results/1/elements?row=1092&col=2092&rows=8&cols=8": 2**16,
        explorer("element", 0, 700, 900): 2**13,
        explorer("tile", 0, 1, 1): 2**20 + 2**13,
        explorer("tile", plane.top_level, 0, 0): 2**19,
        "/results/1": 2**20,
    }
    for path, most in most_bytes.items():
        received.clear()
        remote, local = (lab.http.get(path).raise_for_status() for lab in labs)
        assert 0 < sum(received) < most, path
        assert path == "/results/1" or remote.json() == local.json()
    # This plane has no stored overview, so all of it is read.
    other = f"/results/1/explorer/tile?plane={Plane.matrix(1050, 2200)}&view=signed&level=4&row=0&col=0"
    assert labs[0].http.get(other).raise_for_status().json() == labs[1].http.get(other).json()
    corner = labs[0].get("/results/1/elements?row=1092&col=2092").json()["actual"]
    np.testing.assert_array_equal(np.float32(corner), actual[1092:, 2092:])
