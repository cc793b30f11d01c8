"""Both distributions, installed outside the checkout from a built wheel and from a git URL."""

import html
import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zlib
from pathlib import Path

import numpy as np
import pytest

import ulpwatch
from tests.server import ROOT, Server
from tests.service.client.repositories import git

SERVICE_COMMANDS = ["serve", "worker", "migrate", "token", "backup", "restore", "prune"]
SUITE = """
[[cases]]
name = "exp"
op = "exp"
inputs.x.shape = [64]
kernel = { backend = "python", entry = "f", source = "import numpy\\ndef f(x): return numpy.exp(x)" }
"""


def run(*command, cwd=None, status=0):
    # Without bytecode, each step of a build would compile setuptools anew.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def built_wheel(source, folder):
    # `build` makes the wheel from an sdist, so this tests both.
    run(sys.executable, "-m", "build", source / folder)
    return next((source / folder).glob("dist/*.whl"))


def git_url(source, folder):
    git(source, "init")
    git(source, "add", ".")
    git(source, "commit", "-m", "All")
    return f"git+file://{source}" + (f"#subdirectory={folder}" if folder else "")


def install(root, package, folder, *options):
    """Returns a new environment. The source is deleted, so nothing can lean on it."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "site", "*.egg-info", "__pycache__", "tests")
    source, environment = shutil.copytree(ROOT, root / "source", ignore=ignored), root / "venv"
    venv.create(environment, symlinks=True)
    pip_install(environment, *options, package(source, folder))
    shutil.rmtree(source)
    return environment


def pip_install(environment, *arguments):
    pins = "--constraint", ROOT / "requirements.lock"
    run(sys.executable, "-m", "pip", "--python", environment / "bin" / "python", "install", *pins, *arguments)


def site_packages(environment):
    return next(environment.glob("lib/*/site-packages"))


def top_level_names(environment, distribution):
    record = next(site_packages(environment).glob(f"{distribution}-*.dist-info")) / "RECORD"
    names = {line.split("/")[0] for line in record.read_text().splitlines()}
    return {name for name in names if name != ".." and not name.endswith(".dist-info")}


def installed_files(environment):
    """The checksum of each file of our packages, and of the entry points, by path."""
    folder = site_packages(environment)
    packages = [path for path in folder.glob("ulpwatch*") if path.suffix != ".dist-info"]
    files = [path for package in packages for path in package.rglob("*") if path.suffix != ".pyc"]
    files += folder.glob("ulpwatch*.dist-info/entry_points.txt")
    return {path.relative_to(folder): zlib.crc32(path.read_bytes()) for path in files if path.is_file()}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return install(tmp_path_factory.mktemp("full"), built_wheel, "", "--no-deps")


def test_the_full_install_runs_the_demo(full, tmp_path):
    environment, folder = full, tmp_path / "project"
    assert top_level_names(environment, "ulpwatch") == {"ulpwatch", "ulpwatch_server", "ulpwatch_worker"}
    # Dependencies are borrowed. A path listed like this does not activate the editable install.
    (site_packages(environment) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for name in ("app", "workers", "celeryconfig"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise SystemExit('imported from the current folder')")
    scripts = environment / "bin"
    assert ulpwatch.__version__ in run(scripts / "ulpwatch", "--version", cwd=folder)
    program = [scripts / "python", "-m", "ulpwatch"]
    with Server(folder, "--demo", program=program) as server:
        results = server.results(server.demo_run)
        assert {result["status"] for result in results.values()} == {"passed", "failed"}
        failure = next(f"/results/{x['id']}" for x in results.values() if x["status"] == "failed")
        pages = f"/runs/{server.demo_run}", failure, "/static/style.css", f"/api/v1{failure}/heatmap.png"
        for path in pages:
            assert server.api.get(server.url + path).status_code == 200
        assert Path(server.descendants("ulpwatch_worker.pool")[0].cmdline()[0]).is_relative_to(environment)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """An environment that holds ulpwatch-client and only what it depends on."""
    return install(tmp_path_factory.mktemp("client"), built_wheel, "client")


@pytest.mark.parametrize(("fixture", "folder"), [("full", ""), ("client", "client")])
def test_a_git_url_installs_the_same_files_as_the_wheel(fixture, folder, tmp_path, request):
    from_git = installed_files(install(tmp_path, git_url, folder, "--no-deps", "--no-compile"))
    assert len(from_git) > 100
    assert from_git == installed_files(request.getfixturevalue(fixture))


@pytest.mark.parametrize("fixture", ["full", "client"])
def test_each_distribution_carries_the_licence(fixture, request):
    (licence,) = site_packages(request.getfixturevalue(fixture)).glob("ulpwatch*.dist-info/licenses/*")
    assert licence.read_text() == (ROOT / "LICENSE").read_text()


def test_the_client_is_light(client):
    assert top_level_names(client, "ulpwatch_client") == {"ulpwatch"}
    installed = {path.name.split("-")[0].lower() for path in site_packages(client).glob("*.dist-info")}
    assert not installed & {"alembic", "celery", "fastapi", "llvmlite", "sqlalchemy", "starlette", "uvicorn"}
    files = [path for path in site_packages(client).rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 150e6


def test_the_client_compares_as_the_compiled_scan_does_and_writes_the_page(client, tmp_path):
    expected = np.arange(2**20, dtype=np.float32).reshape(1024, 1024)
    actual = expected.copy()
    actual[:, -1] = 0
    np.save(tmp_path / "actual.npy", actual)
    np.save(tmp_path / "expected.npy", expected)
    command = client / "bin" / "ulpwatch", "compare", "actual.npy", "expected.npy"
    report = json.loads(run(*command, "--json", "--html", "page.html", cwd=tmp_path, status=1))
    compiled = ulpwatch.compare(actual, expected).to_dict()
    stats, compiled_stats = report.pop("stats"), compiled.pop("stats")
    assert report == compiled
    assert stats.pop("ulp_histogram") == compiled_stats.pop("ulp_histogram")
    assert stats == pytest.approx(compiled_stats, rel=1e-12)
    assert report["findings"][0]["message"] in html.unescape((tmp_path / "page.html").read_text())


def test_the_client_says_what_the_service_commands_need(client):
    program = client / "bin" / "ulpwatch"
    assert run(program, "--version") == f"ulpwatch {ulpwatch.__version__}\n"
    for name in SERVICE_COMMANDS:
        assert "pip install ." in run(program, name, "--data", "folder", status=2)


def test_the_client_runs_a_suite_and_posts_from_pytest(client, server, tmp_path):
    program, target = client / "bin" / "ulpwatch", ["--server", server.url, "--data", server.data]
    suite = tmp_path / "suite.toml"
    suite.write_text(SUITE)
    assert "PASSED" in run(program, "run", suite, cwd=tmp_path)
    assert server.url in run(program, "run", suite, *target, "--project", "light", cwd=tmp_path)

    pip_install(client, "--no-compile", "pytest")
    test = "import ulpwatch\n\ndef test_exp():\n    ulpwatch.assert_op('exp', {'x': [0.0]}, [1.0])\n"
    (tmp_path / "test_exp.py").write_text(test)
    options = [f"--ulpwatch-server={server.url}", f"--ulpwatch-data={server.data}"]
    assert f"{server.url}/runs/" in run(client / "bin" / "pytest", *options, cwd=tmp_path)


def test_the_two_distributions_agree():
    full, light = (
        tomllib.loads((ROOT / x / "pyproject.toml").read_text())["project"] for x in ("", "client")
    )
    assert full["version"] == light["version"] == ulpwatch.__version__
    extras = light["optional-dependencies"]
    assert {*light["dependencies"], *extras.pop("fast")} <= set(full["dependencies"])
    assert extras.items() <= full["optional-dependencies"].items()
    assert light["entry-points"]["pytest11"] == full["entry-points"]["pytest11"]
    assert list(full["entry-points"]["ulpwatch.commands"]) == SERVICE_COMMANDS
