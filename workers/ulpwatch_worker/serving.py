"""The lifetimes of `serve`, `worker` and `migrate`."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from ulpwatch.backends import BACKENDS
from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError, look_up, within
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.demo import queue_demo
from ulpwatch_server.logs import start_logging, without_secrets
from ulpwatch_server.main import create_app
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_worker.http_server import HttpServer
from ulpwatch_worker.isolation import choose_isolation, is_shared
from ulpwatch_worker.shutdown import Shutdown
from ulpwatch_worker.supervisor import Offer, supervising

logger = logging.getLogger(__name__)


def make_offer(slots: int, backends: list[str] | None, labels: list[str] | None, no_sandbox: bool) -> Offer:
    with within("--backend"):
        names = [look_up("backend", name, BACKENDS).name for name in backends or []]
    if not all(label.strip() and label.isprintable() for label in labels or []):
        raise InputError("a label is one line of text", "--device")
    return Offer(slots, names or None, labels or [], no_sandbox)


def run_server(host: str, port: int, data: Path | None, offer: Offer, demo: bool) -> None:
    with (
        contextlib.suppress(KeyboardInterrupt),
        _listen(host, port) as listener,
        _running(data, offer, host) as (service, shutdown),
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
        if not app.state.exposure.is_open:
            lines.append("Reading needs a token, unless a project is public: see `ulpwatch token --help`.")
        _announce(settings, *lines)
        HttpServer(app, shutdown).run([listener])


def run_worker(data: Path | None, offer: Offer) -> None:
    with contextlib.suppress(KeyboardInterrupt), _running(data, offer, None) as (service, _):
        _announce(
            service.settings, without_secrets(f"Working for {service.database.engine.url}", service.settings)
        )
        threading.Event().wait()


def run_migration(data: Path | None) -> None:
    service = _prepared(Settings.load(data))
    line = without_secrets(f"The database {service.database.engine.url} is up to date.", service.settings)
    (logger.info if service.settings.log_format == "json" else print)(line)


def _announce(settings: Settings, *lines: str) -> None:
    if settings.log_format == "json":
        for line in lines:
            logger.info(line.strip())
    else:
        print(*lines, "Ctrl-C stops it.", sep="\n", flush=True)


def _prepared(settings: Settings) -> Service:
    start_logging(settings)
    try:
        service = Service(settings)
        service.prepare()
        _check_storage(service)
    except InputError as error:
        raise InputError(without_secrets(error.message, settings), error.field) from None
    return service


def _check_storage(service: Service) -> None:
    """With a wrong bucket or key, a worker would spend the attempts of every case that it took."""
    store = service.store
    try:
        store.check()
    except Exception as error:
        if outage_of(error):
            logger.warning("The storage is down: %s", error)
        else:
            raise InputError(f"cannot use the storage: {error}", "ULPWATCH_STORAGE_URL") from None


@contextlib.contextmanager
def _running(data: Path | None, offer: Offer, host: str | None) -> Iterator[tuple[Service, Shutdown]]:
    """`host` is where `serve` listens."""
    settings = Settings.load(data)
    shutdown = Shutdown(settings.shutdown_s)
    shutdown.catch_signals()
    service = _prepared(settings)
    sandbox = choose_isolation(settings, offer.no_sandbox, is_shared(settings, host)) if offer.slots else None
    service.runs_unsandboxed = sandbox is not None and sandbox.isolation == "none"
    if offer.slots and os.geteuid() == 0:
        logging.warning("Submitted kernels will run as root.")
    # The API sees every worker's uses in the database, and stamps the store for all of them.
    renewing = service.ownership.renewing() if host is not None else contextlib.nullcontext()
    with renewing, supervising(service, offer, sandbox, shutdown):
        yield service, shutdown


def _listen(host: str, port: int) -> socket.socket:
    """Bound before anything starts, so that a busy port costs nothing and says so."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
    # Connections inherit it. Without it, a small answer's body waits 40 ms for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
