"""docker-compose.yml, as Compose reads it. No test here reaches a Docker engine."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import httpx
import pytest

from tests.conftest import need
from tests.kernels import add_case
from tests.server import ROOT, ULPWATCH, wait_for
from tests.services import free_port
from ulpwatch_server.settings import Settings

SECRETS = {
    "POSTGRES_PASSWORD": "9f3a61" * 3,
    "REDIS_PASSWORD": "c07be2" * 3,
    "ULPWATCH_ADMIN_TOKEN": "5d84e9" * 8,
}


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    def is_compose(command):
        if not shutil.which(command[0]):
            return False
        version = subprocess.run([*command, "version"], capture_output=True, text=True)
        # Version 1 calls itself docker-compose.
        return version.stdout.startswith("Docker Compose")

    compose = next(filter(is_compose, [["docker-compose"], ["docker", "compose"]]), None)
    need(compose, "the compose file is read by Docker Compose 2: put `docker-compose` on the PATH")
    # A copy, so that a developer's own .env has no say.
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(ROOT / "docker-compose.yml", folder)

    def configure(variables):
        command = [*compose, "--profile", "gpu", "config", "--format", "json"]
        environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return configure


@pytest.fixture(scope="module")
def services(configure):
    done = configure(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(configure, name):
    done = configure({**SECRETS, name: ""})
    assert done.returncode != 0
    assert name in done.stderr


def test_no_service_has_more_than_it_needs(services):
    for name, service in services.items():
        assert service["user"] in ("10001:10001", "postgres", "redis")
        assert (service["cap_drop"], service.get("privileged")) == (["ALL"], None)
        assert ("seccomp=unconfined" in service["security_opt"]) == name.endswith("worker")
        assert (SECRETS["ULPWATCH_ADMIN_TOKEN"] in json.dumps(service)) == (name == "api")
        assert [port["host_ip"] for port in service.get("ports", [])] == ["127.0.0.1"] * (name == "api")
        assert ("healthcheck" in service) == (name != "migrate")


@pytest.mark.parametrize("name", ["api", "worker", "gpu-worker"])
def test_a_service_starts_after_the_migration_and_has_time_to_stop(services, name):
    service = services[name]
    assert service["depends_on"]["migrate"]["condition"] == "service_completed_successfully"
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service["stop_grace_period"]).groups("0")
    assert float(service["environment"]["ULPWATCH_SHUTDOWN_S"]) + 10 <= int(minutes) * 60 + int(seconds)


@pytest.mark.parametrize("name", ["worker", "gpu-worker"])
def test_no_kernel_can_use_up_the_processes_of_its_container(services, name):
    command = services[name]["command"]
    slots = int(command[command.index("--workers") + 1])
    # A sandbox's hard limit is twice its setting.
    assert services[name]["pids_limit"] > slots * 2 * Settings.model_fields["sandbox_processes"].default


def test_only_the_gpu_worker_has_the_hosts_proc_and_its_user_cannot_reach_it(services):
    binds = [
        (name, each["source"], each["target"])
        for name, service in services.items()
        for each in service.get("volumes", [])
        if each["type"] == "bind"
    ]
    assert binds == [("gpu-worker", "/proc", "/root/proc")]
    assert "chmod 700 /root" in (ROOT / "Dockerfile").read_text()


def test_the_image_gets_all_that_the_package_is_built_from_and_names_real_extras(services):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    dockerfile = (ROOT / "Dockerfile").read_text()
    wanted = {
        *re.findall(r'^    "[\w.]+": "(\w+)', (ROOT / "setup.py").read_text(), re.MULTILINE),
        *project["project"]["license-files"],
        project["project"]["readme"],
        "pyproject.toml",
        "setup.py",
        *re.findall(r"--constraint (\S+)", dockerfile),
    }
    assert set(re.findall("^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == wanted
    for extras in (
        re.search("ARG EXTRAS=(.+)", dockerfile)[1],
        services["gpu-worker"]["build"]["args"]["EXTRAS"],
    ):
        assert set(extras.split(",")) <= set(project["project"]["optional-dependencies"])


class Container:
    """A service's command, health check and settings, with this host's addresses and folders."""

    def __init__(self, service, folder, ports):
        folder.mkdir()
        mounts = {each["target"]: folder.parent / each["source"] for each in service.get("volumes", [])}
        hosts = dict.fromkeys(["0.0.0.0", "(?<=@)postgres", "(?<=@)redis"], "127.0.0.1")
        numbers = {rf"\b{inside}\b": here for inside, here in ports.items()}
        self._places = {**hosts, **numbers, **mounts, "/var/lib/ulpwatch": folder}
        self._service, self.log = service, folder.with_suffix(".log")
        settings = {name: self._here(value) for name, value in service["environment"].items()}
        path = f"{Path(ULPWATCH).parent}{os.pathsep}{os.environ['PATH']}"
        self._options = {"cwd": folder, "env": {"PATH": path, "HOME": str(folder), **settings}}

    def _here(self, text):
        pattern, places = "|".join(f"({each})" for each in self._places), list(self._places.values())
        return re.sub(pattern, lambda found: str(places[found.lastindex - 1]), text)

    @contextlib.contextmanager
    def running(self):
        with self.log.open("w") as log:
            command = list(map(self._here, self._service["command"]))
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        try:
            yield self
        finally:
            self.process.terminate()
            self.process.wait(90)

    def is_healthy(self):
        kind, *words = map(self._here, self._service["healthcheck"]["test"])
        done = subprocess.run(words, shell=kind == "CMD-SHELL", capture_output=True, **self._options)
        return done.returncode == 0

    def wait_until_healthy(self):
        wait_for(lambda: self.process.poll() is not None or self.is_healthy(), self.log.stem)
        assert self.process.poll() is None, self.log.read_text()

    def lines(self, event):
        parsed = map(json.loads, self.log.read_text().splitlines())
        return [line for line in parsed if line.get("event") == event]


def test_the_files_own_commands_pass_a_run(services, shared, tmp_path):
    need(shutil.which("bwrap"), "the compose file's workers need the package bubblewrap")
    shared.postgres.create_database(services["postgres"]["environment"]["POSTGRES_USER"])
    ports = {5432: shared.postgres.port, 6379: free_port(), 8000: free_port()}
    names = "postgres", "redis", "migrate", "api", "worker", "gpu-worker"
    postgres, redis, migrate, *ours = (Container(services[name], tmp_path / name, ports) for name in names)
    api, worker, _ = ours
    assert postgres.is_healthy()
    assert not any(container.is_healthy() for container in (redis, *ours))
    with contextlib.ExitStack() as stack:
        stack.enter_context(redis.running()).wait_until_healthy()
        with migrate.running():
            assert migrate.process.wait() == 0, migrate.log.read_text()
        for container in [stack.enter_context(each.running()) for each in ours]:
            container.wait_until_healthy()
        headers = {"Authorization": f"Bearer {SECRETS['ULPWATCH_ADMIN_TOKEN']}"}
        address = f"http://127.0.0.1:{ports[8000]}/api/v1"
        client = stack.enter_context(httpx.Client(base_url=address, headers=headers, trust_env=False))
        cases = [add_case("right"), add_case("wrong", after="out[0] = 9;")]
        posted = client.post("/runs", json={"project": "team", "cases": cases}).raise_for_status()
        run = f"/runs/{posted.json()['id']}"
        wait_for(lambda: client.get(run).json()["status"] not in ("queued", "running"), "the run")
        right, wrong = client.get(f"{run}/results").json()["items"]
        assert (right["status"], wrong["status"]) == ("passed", "failed")
        # The worker stored it, and the API finds it in the volume that they share.
        assert client.get(f"/results/{wrong['id']}/elements").json()["actual"][0][0] == 9
    assert [container.process.returncode for container in ours] == [0, 0, 0]
    (request,) = [line for line in api.lines("request") if line["method"] == "POST"]
    assert (request["request_id"], request["status"]) == (posted.headers["x-request-id"], 202)
    assert sorted((line["result_id"], line["status"]) for line in worker.lines("result")) == [
        (right["id"], "passed"),
        (wrong["id"], "failed"),
    ]
    logs = "".join(container.log.read_text() for container in (migrate, *ours))
    assert [secret for secret in SECRETS.values() if secret in logs] == []
