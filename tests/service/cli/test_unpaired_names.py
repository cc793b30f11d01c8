"""A suite that compares two files, whose tensors do not all pair up."""

import json

import numpy as np
import pytest

from tests.server import ulpwatch


@pytest.mark.parametrize("where", ["here", "on a server"])
def test_a_run_reports_the_names_that_have_no_partner(tmp_path, request, where):
    values = np.random.default_rng(2).normal(size=(2, 3))
    np.savez(tmp_path / "a.npz", x=values, y=values + 1, bent=values.T, extra=values)
    np.savez(tmp_path / "e.npz", x=values, y=values, bent=values, lost=values)
    (tmp_path / "suite.toml").write_text(
        '[[cases]]\nname = "c"\nactual.file = "a.npz"\nexpected.file = "e.npz"'
    )
    flags = []
    if where != "here":
        server = request.getfixturevalue("server")
        flags = ["--server", server.url, "--data", server.data, "--project", "names", "--no-detect"]
    done = ulpwatch("run", tmp_path / "suite.toml", "--json", *flags)
    statuses = {result["name"][9:-1]: result["status"] for result in json.loads(done.stdout)["results"]}
    assert statuses == {"x": "passed", "y": "failed", "bent": "error", "lost": "error", "extra": "error"}
    assert done.returncode == 1
