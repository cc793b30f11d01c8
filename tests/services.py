"""Real PostgreSQL, Redis, S3 and nginx servers, each in a temporary folder and on free loopback ports."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar

import httpx
import redis
import sqlalchemy as sa

from tests.server import wait_for

# Below the range from which the system picks for port 0 and for outgoing connections. It could give one of
# those to another process before the server binds it, or while the server is stopped.
_PORTS = range(12_000, 16_000)
_claims = []


def free_port():
    """A TCP port that no other caller gets, in any process, for as long as this process lives."""
    for port in _PORTS:
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
            # The UDP port of the same number serves as a lock, which the system frees when we exit.
            claim = undo.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(undo.pop_all())
            return port
    raise OSError(f"no port is free in {_PORTS}")


def postgres_programs():
    """The folder of `initdb` and `pg_ctl`, or None. Debian keeps it off the PATH."""
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].resolve().parent if found else None


class Postgres:
    """Runs within a `with` block. `settings` are the server's, such as `fsync="off"`.

    With `kept`, it uses the data in that folder, and leaves it there.
    """

    def __init__(self, kept=None, **settings):
        self._kept = kept
        self.port = free_port()
        own = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        self._settings = {**settings, **own}
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        # Not under pytest's folders, which another user cannot enter.
        self.folder = self._kept or Path(tempfile.mkdtemp(prefix="ulpwatch-postgres-"))
        try:
            if self._user:
                shutil.chown(self.folder, self._user)
            if not (self.folder / "data").exists():
                options = "--username=ulpwatch", "--auth=trust", "-EUTF8", "--no-locale", "--no-sync"
                self._run("initdb", *options)
            with (self.folder / "data" / "postgresql.conf").open("a") as conf:
                conf.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop("fast" if self._kept else "immediate")
        if not self._kept:
            shutil.rmtree(self.folder)

    def start(self):
        """Returns once it takes connections. After `stop`, it has the same port and data."""
        self._run("pg_ctl", "start", "--wait", "--log=server.log")

    def stop(self, mode="fast"):
        """`fast` is an orderly shutdown, and `immediate` is as good as a crash."""
        if (self.folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def url(self, database="postgres"):
        return f"postgresql+psycopg://ulpwatch@127.0.0.1:{self.port}/{database}"

    def create_database(self, name):
        """Returns its URL."""
        engine = sa.create_engine(self.url(), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            connection.exec_driver_sql(f'CREATE DATABASE "{name}"')
        return self.url(name)

    def _run(self, program, *arguments):
        programs = postgres_programs()
        assert programs, "PostgreSQL is missing: install the package postgresql"
        command = [programs / program, "--pgdata=data", *arguments]
        done = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True, text=True)
        log = self.folder / "server.log"
        assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")


class _Daemon:
    """Runs within a `with` block. After `stop` or `kill`, `start` has the same ports and folder."""

    process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ulpwatch-service-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        """Returns once it answers."""
        log = self.folder / "server.log"
        with log.open("a") as file:
            self.process = subprocess.Popen(self._command(), cwd=self.folder, stdout=file, stderr=file)

        def ready():
            assert self.process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError, redis.ConnectionError):
                return self._answers()

        wait_for(ready, type(self).__name__)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Redis(_Daemon):
    """It saves nothing, so a restart loses every message."""

    def __init__(self):
        self.port = free_port()

    def url(self, database=0):
        return f"redis://127.0.0.1:{self.port}/{database}"

    def flush(self):
        with redis.Redis.from_url(self.url()) as client:
            client.flushall()

    def _command(self):
        own = {"port": self.port, "bind": "127.0.0.1", "save": "", "databases": 1024}
        return ["redis-server", *(word for name, value in own.items() for word in (f"--{name}", str(value)))]

    def _answers(self):
        with redis.Redis.from_url(self.url()) as client:
            return client.ping()


class S3(_Daemon):
    """SeaweedFS. A process that has `environment` reaches it, and looks nowhere else for credentials."""

    LIMITED_KEYS: ClassVar = {"read-only": ["Read", "List"], "no-listing": ["Read", "Write"]}

    def __init__(self):
        parts = "master", "volume", "filer", "s3"
        self._ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def create_bucket(self, name):
        """Returns its URL."""
        httpx.post(f"{self._filer}/buckets/{name}/", trust_env=False).raise_for_status()
        return f"s3://{name}"

    @property
    def _filer(self):
        return f"http://127.0.0.1:{self._ports['filer.port']}"

    def _command(self):
        key, secret = (self.environment[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
        user = {
            "name": "tests",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin"],
        }
        limited = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": actions}
            for name, actions in self.LIMITED_KEYS.items()
        ]
        (self.folder / "users.json").write_text(json.dumps({"identities": [user, *limited]}))
        options = {
            **self._ports,
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.preStopSeconds": 0,
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": self.folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        return ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]

    def _answers(self):
        return httpx.get(f"{self.endpoint}/status", trust_env=False).is_success


class Nginx(_Daemon):
    """A reverse proxy with a port for each entry of `locations`, whose values are its directives."""

    def __init__(self, locations):
        self._locations = locations
        self.urls = {name: f"http://127.0.0.1:{free_port()}" for name in locations}

    def kill(self):
        # SIGKILL would leave its worker running.
        if self.process:
            self.stop()

    def _command(self):
        servers = "".join(
            f"server {{ listen {self.urls[name].removeprefix('http://')}; location / {{ {directives} }} }}"
            for name, directives in self._locations.items()
        )
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        http = f"access_log off; proxy_buffering off; {paths} {servers}"
        (self.folder / "nginx.conf").write_text(f"daemon off; pid pid; events {{}} http {{ {http} }}")
        return [nginx_program(), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]

    def _answers(self):
        return all(httpx.get(f"{url}/healthz", trust_env=False).is_success for url in self.urls.values())


def nginx_program():
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


class Shared:
    """One PostgreSQL and one Redis, for users that stop neither."""

    def __init__(self, postgres, broker):
        self.postgres, self.redis = postgres, broker
        self._numbers = itertools.count(1)

    def fresh(self):
        """The settings of an empty database and an empty broker."""
        number = next(self._numbers)
        database = self.postgres.create_database(f"tests{number}")
        return {"database_url": database, "broker_url": self.redis.url(number)}


def as_environment(settings):
    return {f"ULPWATCH_{name.upper()}": str(value) for name, value in settings.items()}
