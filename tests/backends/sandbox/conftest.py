import shutil

import pytest

from tests.conftest import need
from ulpwatch_server.settings import Settings
from ulpwatch_worker.isolation import choose_isolation


@pytest.fixture(scope="session")
def bubblewrap():
    need(shutil.which("bwrap"), "kernels are isolated by bubblewrap: install the package bubblewrap")


@pytest.fixture(scope="session")
def sandbox(bubblewrap, tmp_path_factory, clean_environment):
    return choose_isolation(Settings(data=tmp_path_factory.mktemp("data")), no_sandbox=False, shared=True)
