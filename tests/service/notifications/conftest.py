import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import SecretStr

from tests.conftest import STACKS
from ulpwatch_server.db.lookups import ensure_project
from ulpwatch_server.notifications.addresses import Address, set_addresses

SECRET = "s3cr3t"
# For the tests that, between them, run every statement and take every lock.
on_each_stack = pytest.mark.parametrize("stack", STACKS, scope="module")


class Receiver(ThreadingHTTPServer):
    """Takes `json://` messages. By name, `statuses` has its answers, and those `held` wait for `release`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.statuses, self.held, self.release = [], {}, set(), threading.Event()

    def url(self, name):
        return f"json://user:{SECRET}@127.0.0.1:{self.server_port}/{SECRET}/{name}?+X-Key={SECRET}"

    def messages(self, name):
        return [message for to, message in self.requests if to == name]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        name = self.path.rpartition("/")[2]
        self.server.requests.append((name, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        if name in self.server.held:
            self.server.release.wait()
        self.send_response(next(self.server.statuses.get(name, iter(())), 200))
        self.end_headers()
        # As a service might, in saying what it refuses.
        self.wfile.write(self.path.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Receiver() as running:
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield running
        running.release.set()
        running.shutdown()


def subscribe(service, project, *urls):
    """Sets the addresses without the process that checks them."""
    with service.database.writing() as session:
        addresses = [Address(SecretStr(url), "JSON") for url in urls]
        set_addresses(session, ensure_project(session, project), addresses, "http://lab")
