import functools

import pytest

from tests.service.storage.lab import Lab


@pytest.fixture
def lab(service):
    return Lab(service)


@pytest.fixture(params=["folder", "bucket"])
def storage_url(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("bucket")


@pytest.fixture
def bucket(s3, monkeypatch, tmp_path):
    """This process reaches it. One bucket serves all tests, since SeaweedFS gives each its own volumes."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return f"{_lasting_bucket(s3)}/{tmp_path.name}"


@functools.cache
def _lasting_bucket(s3):
    return s3.create_bucket("lasting")
