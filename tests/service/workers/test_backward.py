"""A backward pass through the service: in the sandbox, on its page, and again from a repro."""

import io

import numpy as np

from tests.backends.execution.test_backward import case
from tests.server import ulpwatch
from tests.service.cli.test_repro import rerun
from ulpwatch.kernel_calls import upstream_gradient


def test_a_failed_gradient_has_its_page_its_inputs_and_its_repro(torch, server, tmp_path):
    result = server.verify(case("weight = 1"))
    assert {name: part["status"] for name, part in result["report"]["parts"].items()} == {
        "grad_x": "failed",
        "grad_weight": "passed",
    }
    page = server.api.get(result["url"]).raise_for_status().text
    assert "line 4 of the reference, <code>return gate * weight</code>" in page
    assert "grad_weight" in page
    download = server.api.get(f"/results/{result['id']}/tensors/grad_out").raise_for_status()
    assert np.array_equal(
        np.load(io.BytesIO(download.content)), upstream_gradient("out", (30, 40), "float32")
    )
    assert ulpwatch("repro", result["url"], "--out", tmp_path).returncode == 0
    assert rerun(tmp_path)["report"] == result["report"]
