import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import typer.main

from tests.conftest import need
from tests.server import ROOT
from tests.service.client.repositories import commit
from ulpwatch.cli.main import build

EXAMPLES = ROOT / "examples" / "ci"


def test_the_curl_example_passes_fails_and_gives_no_verdict(server, tmp_path):
    need(shutil.which("curl") and shutil.which("jq"), "the example needs the packages curl and jq")
    shas = [commit(tmp_path, {"kernel.c": text}) for text in "ab"]
    np.save(tmp_path / "right.npy", np.float32([1, 2]))
    np.save(tmp_path / "wrong one.npy", np.float32([1, 3]))

    def script(actual, token=server.token):
        settings = {"ULPWATCH_SERVER": server.url, "ULPWATCH_TOKEN": token, "no_proxy": "127.0.0.1"}
        command = ["sh", EXAMPLES / "curl.sh", "curled", 'a "case"', actual, "right.npy"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    assert script("right.npy")[0] == 0
    assert script("wrong one.npy")[0] == 1
    assert script("absent.npy")[0] == 2
    status, output = script("right.npy", token="wrong")
    assert (status, "This token is not valid" in output) == (2, True)
    runs = server.get("/runs", project="curled")["items"]
    assert [(run["status"], run["commit"], run["branch"]) for run in runs] == [
        ("failed", shas[1], "main"),
        ("passed", shas[1], "main"),
    ]


@pytest.mark.parametrize("name", ["github.yml", "gitlab.yml"])
def test_the_pipelines_give_arguments_that_the_command_takes(name):
    (arguments,) = re.findall(r"ulpwatch run (.*)", (EXAMPLES / name).read_text())
    parsed = typer.main.get_command(build()).commands["run"].make_context("run", arguments.split())
    assert parsed.params["gate"] == "new"
