import pytest

from tests.service.access.lab import Lab
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings


@pytest.fixture(scope="package")
def lab(tmp_path_factory, clean_environment):
    service = Service(Settings(data=tmp_path_factory.mktemp("lab")))
    service.prepare()
    return Lab(service)
