import pytest

from tests.conftest import STACKS
from tests.service.history.projects import Watched
from tests.service.history.workflows import Repository


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


@pytest.fixture
def watched(idle_api):
    return Watched(idle_api)


@pytest.fixture
def repository(sqlite_server, tmp_path):
    return Repository(sqlite_server, tmp_path / "repository")
