"""What `serve`, `worker` and `migrate` do, from start to shutdown."""

import contextlib
import logging
import math
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from ulpwatch.backends import BACKENDS
from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError, look_up, within
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.demo import queue_demo, start_model_demo
from ulpwatch_server.logs import RequestLog, start_logging, without_secrets
from ulpwatch_server.main import create_app
from ulpwatch_server.notifications.delivery import notifying
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_worker.isolation import choose_isolation, is_shared
from ulpwatch_worker.supervisor import Shutdown, WorkerOptions, supervising

logger = logging.getLogger(__name__)

_REQUESTS_AFTER_CTRL_C_S = 3


def worker_options(
    slots: int, backends: list[str] | None, labels: list[str] | None, no_sandbox: bool
) -> WorkerOptions:
    with within("--backend"):
        names = [look_up("backend", name, BACKENDS).name for name in backends or []]
    if not all(label.strip() and label.isprintable() for label in labels or []):
        raise InputError("a label is one line of text", "--device")
    return WorkerOptions(slots, names or None, labels or [], no_sandbox)


def run_server(
    host: str, port: int, data: Path | None, options: WorkerOptions, demo: bool, demo_model: bool
) -> None:
    with (
        contextlib.suppress(KeyboardInterrupt),
        _listen(host, port) as listener,
        _running(data, options, host) as (service, shutdown),
    ):
        app = create_app(service, host)
        settings = service.settings
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        lines = [
            f"ulpwatch is at {address}",
            f"  data:  {settings.data}",
            f"  token: {'ULPWATCH_ADMIN_TOKEN' if settings.admin_token else settings.data / TOKEN_FILE}",
        ]
        if demo:
            lines.append(f"  demo:  {address}/runs/{queue_demo(service)}")
        if demo_model:
            lines.append(f"  model: {start_model_demo(service, address)}")
        if not app.state.exposure.is_open:
            lines.append("Reading needs a token, unless a project is public: see `ulpwatch token --help`.")
        _announce(settings, *lines)
        with notifying(service.database, lambda: _grace_s(shutdown)):
            _HttpServer(app, shutdown).run([listener])


def run_worker(data: Path | None, options: WorkerOptions) -> None:
    with contextlib.suppress(KeyboardInterrupt), _running(data, options, None) as (service, _):
        _announce(
            service.settings, without_secrets(f"Working for {service.database.engine.url}", service.settings)
        )
        threading.Event().wait()


def run_migration(data: Path | None) -> None:
    service = _prepare_service(Settings.load(data))
    line = without_secrets(f"The database {service.database.engine.url} is up to date.", service.settings)
    (logger.info if service.settings.log_format == "json" else print)(line)


def _announce(settings: Settings, *lines: str) -> None:
    if settings.log_format == "json":
        for line in lines:
            logger.info(line.strip())
    else:
        print(*lines, "Ctrl-C stops it.", sep="\n", flush=True)


def _prepare_service(settings: Settings) -> Service:
    start_logging(settings)
    try:
        service = Service(settings)
        service.prepare()
        _check_storage(service)
    except InputError as error:
        raise InputError(without_secrets(error.message, settings), error.field) from None
    return service


def _check_storage(service: Service) -> None:
    """Fails early on a wrong bucket or key, which would otherwise use up the attempts of every case."""
    store = service.store
    try:
        store.check()
    except Exception as error:
        if outage_of(error):
            logger.warning("The storage is down: %s", error)
        else:
            raise InputError(f"cannot use the storage: {error}", "ULPWATCH_STORAGE_URL") from None


@contextlib.contextmanager
def _running(
    data: Path | None, options: WorkerOptions, host: str | None
) -> Iterator[tuple[Service, Shutdown]]:
    """Starts the service and its supervisor. `host` is where `serve` listens, or None for `worker`."""
    settings = Settings.load(data)
    shutdown = Shutdown(settings.shutdown_s)
    shutdown.catch_signals()
    service = _prepare_service(settings)
    sandbox = (
        choose_isolation(settings, options.no_sandbox, is_shared(settings, host)) if options.slots else None
    )
    service.runs_unsandboxed = sandbox is not None and sandbox.isolation == "none"
    if options.slots and os.geteuid() == 0:
        logging.warning("Submitted kernels will run as root.")
    # The API sees every worker's uses in the database, and stamps the store for all of them.
    renewing = service.ownership.renewing() if host is not None else contextlib.nullcontext()
    with renewing, supervising(service, options, sandbox, shutdown):
        yield service, shutdown


def _listen(host: str, port: int) -> socket.socket:
    """Binds the port before anything else starts, so that a busy port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a small response's body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _grace_s(shutdown: Shutdown) -> int:
    """How long the requests and notifications that are under way may still take."""
    remaining_s = shutdown.remaining_s if shutdown.begun.is_set() else 0
    return max(math.ceil(remaining_s), _REQUESTS_AFTER_CTRL_C_S)


class _HttpServer(uvicorn.Server):
    """uvicorn, passing on the signals that it takes over, so that requests and cases drain together."""

    def __init__(self, app: ASGIApp, shutdown: Shutdown) -> None:
        super().__init__(uvicorn.Config(RequestLog(app), log_config=None, log_level="warning"))
        self._shutdown = shutdown

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._shutdown.begin(sig)
        self.config.timeout_graceful_shutdown = _grace_s(self._shutdown)
        super().handle_exit(sig, frame)
