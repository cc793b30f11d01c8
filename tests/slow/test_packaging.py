"""The demo, installed outside the checkout and started in a folder that has its own `app` and `workers`."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.conftest import need
from tests.server import ROOT, Server


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "tests")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def built_wheel(source):
    run(sys.executable, "-m", "build", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    need(shutil.which("git"), "installing from a URL needs git")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=source)
    return f"git+file://{source}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_the_installed_demo_runs(tmp_path, source, package):
    environment, folder = tmp_path / "venv", tmp_path / "project"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package(source))
    shutil.rmtree(source)
    # Dependencies are borrowed. A path listed like this does not activate the editable install.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        "\n".join(site.getsitepackages())
    )
    for name in ("app", "workers", "celeryconfig"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise SystemExit('imported from the current folder')")
    program = [environment / "bin" / "ulpwatch"] if package is built_wheel else [python, "-m", "ulpwatch"]
    with Server(folder, "--demo", program=program) as server:
        results = server.results(server.demo_run)
        assert {result["status"] for result in results.values()} == {"passed", "failed"}
        failure = next(f"/results/{x['id']}" for x in results.values() if x["status"] == "failed")
        for path in (
            f"/runs/{server.demo_run}",
            failure,
            "/static/style.css",
            f"/api/v1{failure}/heatmap.png",
        ):
            assert server.api.get(server.url + path).status_code == 200
        assert Path(server.descendants("ulpwatch_worker.pool")[0].cmdline()[0]).is_relative_to(environment)
