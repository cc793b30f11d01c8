import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.backends.execution.test_graphs_and_groups import chain, grouped
from tests.kernels import add_case, python_case
from tests.server import ulpwatch


def rerun(folder):
    done = ulpwatch("run", "--local", folder / "suite.toml", "--json", env={"ULPWATCH_SERVER": "unused"})
    (result,) = json.loads(done.stdout)["results"]
    return result


@pytest.mark.parametrize(
    "case",
    [
        add_case(
            '"odd" \\ name', after="out[3] = 0;", dims={"M": [5]}, edge_shapes={"N": 4}, hard_values=["large"]
        ),
        chain("a + b", "a - b"),
        grouped("0"),
    ],
    ids=["swept", "graph", "group"],
)
def test_the_folder_gives_the_very_report_with_no_server(server, tmp_path, case):
    stored = list(server.results(server.submit(case)).values())[-1]
    assert ulpwatch("repro", stored["url"], cwd=tmp_path).returncode == 0
    again = rerun(tmp_path / f"repro-{stored['id']}")
    assert (again["name"], again["status"], again["report"]) == (stored["name"], "failed", stored["report"])


def test_uploaded_tensors_travel_with_it_and_its_kernel_can_be_mended(server, tmp_path):
    values = np.arange(6).astype(bfloat16)
    response = server.api.post("/tensors?project=tests&dtype=bfloat16&shape=6", content=values.tobytes())
    tensor = {"tensor": response.json()["id"]}
    stored = server.verify(python_case("def kernel(a, b): return a - b", inputs={"a": tensor, "b": tensor}))
    assert ulpwatch("repro", stored["id"], "--server", server.url, "--out", tmp_path).returncode == 0
    assert rerun(tmp_path)["report"] == stored["report"]
    (tmp_path / "kernel.py").write_text("def kernel(a, b): return a + b")
    assert rerun(tmp_path)["status"] == "passed"
    refused = ulpwatch("repro", stored["url"], "--out", tmp_path)
    assert (refused.returncode, "is not empty" in refused.stderr) == (2, True)


def test_the_shrunk_case_can_be_written(server, tmp_path):
    stored = server.verify(add_case(after="if (N > 2) out[0] = 9;", shrink=True))
    ulpwatch("repro", stored["url"], "--shrunk", "--out", tmp_path)
    again = rerun(tmp_path)
    assert (again["status"], again["report"]["shape"]) == ("failed", [1, 3])


@pytest.mark.parametrize(
    ("result", "message"), [("999999", "There is no result 999999"), ("latest", "neither")]
)
def test_a_bad_result_is_named(server, tmp_path, result, message):
    done = ulpwatch("repro", result, "--server", server.url, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
