"""Tensors in a real S3 server, written by the API and by Celery's forked processes."""

import io

import numpy as np
from PIL import Image

from tests.browser.test_explorer_data import tile
from tests.server import Server, ulpwatch, wait_for
from ulpwatch.html.explorer.planes import Plane


def test_a_failure_goes_through_s3_and_an_outage_shows_in_the_health(s3, tmp_path):
    settings = {**s3.environment, "ULPWATCH_STORAGE_URL": s3.create_bucket("tensors") + "/of/ulpwatch"}
    expected = np.ones((256, 256), np.float32)
    # Noise that is accepted, and makes the heatmap too large for its row.
    actual = expected + np.random.default_rng(0).random(expected.shape, np.float32) / 1000
    actual[200, 100] = 5
    with Server(tmp_path, "--backend", "c", env=settings) as server:
        inputs = {"a": server.upload(expected / 2), "b": server.upload(expected / 2)}
        checks = [{"rule": "allclose", "atol": 0.01, "rtol": 0}]
        case = {
            "name": "speck",
            "op": "add",
            "inputs": inputs,
            "actual": server.upload(actual),
            "checks": checks,
        }
        result = server.verify(case)
        assert (result["status"], result["report"]["mismatches"][0]["index"]) == ("failed", [200, 100])
        address = f"/results/{result['id']}"

        def fetch(path, **query):
            return server.api.get(path, params=query).raise_for_status()

        for name, tensor in {"actual": actual, "expected": expected}.items():
            np.testing.assert_array_equal(
                np.load(io.BytesIO(fetch(f"{address}/tensors/{name}").content)), tensor
            )
        assert server.get(f"{address}/elements", row=200, col=100, rows=1, cols=1)["actual"] == [[5]]
        assert Image.open(io.BytesIO(fetch(f"{address}/heatmap.png").content)).format == "PNG"
        marks = tile(server, result, "tile", Plane.matrix(256, 256), "absolute")["marks"]
        assert np.argwhere(marks).tolist() == [[200, 100]]
        assert list(server.data.glob("tensors/*")) == []

        s3.kill()
        try:
            health = server.api.get(f"{server.url}/healthz")
        finally:
            s3.start()
        assert (health.status_code, health.json()["storage"], health.json()["database"]) == (
            503,
            "down",
            "ok",
        )
        wait_for(lambda: server.api.get(f"{server.url}/healthz").is_success, "the storage to be back")


def test_a_wrong_key_is_named_at_the_start(s3, tmp_path):
    settings = {"ULPWATCH_STORAGE_URL": s3.create_bucket("locked"), "AWS_SECRET_ACCESS_KEY": "dummy-other"}
    done = ulpwatch("migrate", "--data", tmp_path, env={**s3.environment, **settings})
    assert done.returncode == 2
    assert done.stderr.startswith("error: ULPWATCH_STORAGE_URL: cannot use the storage: ")
