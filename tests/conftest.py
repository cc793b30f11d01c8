import contextlib
import ctypes
import gc
import importlib.util
import os
import shutil
import warnings
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from hypothesis import settings

from tests.pages import sign_in
from tests.server import Server
from tests.services import S3, Postgres, Redis, Shared, as_environment, postgres_programs
from ulpwatch_server.main import create_app
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

# Triton reads this as it loads, which PyTorch may make it do at any time.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# SQLite comes with the embedded broker, and PostgreSQL with Redis.
STACKS = ("sqlite", "postgresql")


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pytest_configure():
    """Tunes this process only. Those that the tests start run as a user's would."""
    # Each full collection walks PyTorch and thousands of tests, so there should be few.
    gc.set_threshold(20_000)
    # glibc would give each large temporary array back to the system, and fault its pages in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_TRIM_THRESHOLD, 2**28)
        mallopt(M_MMAP_THRESHOLD, 2**25)


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The slow folders go first, so that the run does not end with one process busy and the others idle."""
    order = {"slow": 0, "service": 1, "browser": 2, "backends": 3}
    tests = Path(__file__).parent
    items.sort(key=lambda item: order.get(item.path.relative_to(tests).parts[0], len(order)))


def need(present, reason):
    """A newcomer's machine may lack this. CI's may not."""
    if not present:
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def oracle(module):
    """Imports an implementation that we did not write."""
    package = module.partition(".")[0]
    need(importlib.util.find_spec(package), f"{package} is the oracle in this test: make oracles")
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(module)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The commit and the step summary of the job that runs these tests are not theirs.
        prefixes = "ULPWATCH_", "GITHUB_", "GITLAB_CI", "CI_", "BUILDKITE", "JENKINS_URL"
        for name in [name for name in os.environ if name.startswith(prefixes)]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def torch():
    need(importlib.util.find_spec("torch"), "PyTorch is the peer in this test: .venv/bin/pip install torch")
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def shared():
    """This process's PostgreSQL and Redis. A test that stops one starts its own."""
    need(postgres_programs(), "the service is also tested on PostgreSQL: install the package postgresql")
    need(
        shutil.which("redis-server"), "the service is also tested on Redis: install the package redis-server"
    )
    with Postgres(fsync="off", max_connections=300) as postgres, Redis() as broker:
        yield Shared(postgres, broker)


@pytest.fixture(scope="session")
def s3():
    need(shutil.which("weed"), "S3 storage is tested on SeaweedFS: put its `weed` on the PATH")
    with S3() as running:
        yield running


@pytest.fixture(scope="module")
def stack():
    """A module overrides this with `params=STACKS` to get `server`, `service` and `idle_api` on each."""


def settings_on(stack, request):
    """A fresh database and broker of one of the STACKS."""
    return request.getfixturevalue("shared").fresh() if stack == "postgresql" else {}


def sandbox_shows_tmp(tmp_path_factory):
    """Lets a kernel wait for a file in a test's `tmp_path`."""
    return {"ULPWATCH_SANDBOX_FOLDERS": str(tmp_path_factory.getbasetemp())}


@pytest.fixture(scope="session")
def sqlite_server(tmp_path_factory, clean_environment):
    with Server(
        tmp_path_factory.mktemp("server"), "--demo", env=sandbox_shows_tmp(tmp_path_factory)
    ) as running:
        yield running


@pytest.fixture(scope="session")
def postgresql_server(tmp_path_factory, clean_environment, shared):
    settings = as_environment(shared.fresh()) | sandbox_shows_tmp(tmp_path_factory)
    with Server(tmp_path_factory.mktemp("server"), "--demo", env=settings) as running:
        yield running


@pytest.fixture(scope="module")
def server(request, stack):
    """One `ulpwatch serve --demo` for the tests that do it no harm."""
    return request.getfixturevalue(f"{stack or os.environ.get('TEST_STACK') or 'sqlite'}_server")


@pytest.fixture(scope="session")
def chromium():
    """The headless shell is the same engine without a window, which takes most of a second to open."""
    names = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    need(program, "the pages are tested in Chromium: install the package chromium-headless-shell")
    return program


@pytest.fixture(scope="session")
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """Fails its test if the page logs an error."""
    errors = []
    with browser.new_context() as context:
        opened = context.new_page()
        opened.on("pageerror", lambda error: errors.append(str(error)))
        opened.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield opened
    assert errors == []


@pytest.fixture
def signed_in(page, server):
    sign_in(page, server)
    return page


@pytest.fixture
def service(tmp_path, request, stack):
    """A migrated database, a store and a broker, with no process serving them."""
    prepared = Service(Settings(data=tmp_path / "a 100% odd? folder", **settings_on(stack, request)))
    prepared.prepare()
    yield prepared
    prepared.database.engine.dispose()


@pytest.fixture(scope="module")
def idle_api(tmp_path_factory, clean_environment, request, stack):
    """The application with no worker, so that a test decides what each result is."""
    with api_without_worker(tmp_path_factory.mktemp("idle"), settings_on(stack, request)) as client:
        yield client


@contextlib.contextmanager
def api_without_worker(data, settings):
    service = Service(Settings(data=data, **settings))
    service.prepare()
    app = create_app(service)
    headers = {"Authorization": f"Bearer {app.state.admin_token}"}
    with TestClient(app, base_url="http://testserver/api/v1", headers=headers) as client:
        yield client
    service.database.engine.dispose()
