"""Who may start without isolation."""

import os

import pytest

from tests.kernels import add_case
from tests.server import Server, ulpwatch
from ulpwatch.errors import InputError
from ulpwatch_server.settings import Settings
from ulpwatch_worker.isolation import choose_isolation, is_shared


@pytest.fixture
def blocked(tmp_path):
    """A bubblewrap that is installed, and fails as it does under Docker's defaults."""
    (program := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2\nexit 1\n")
    program.chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("host", "settings", "shared"),
    [
        ("127.0.0.1", {}, False),
        (None, {}, True),
        ("0.0.0.0", {}, True),
        ("127.0.0.1", {"database_url": "sqlite:///team.db"}, True),
        ("127.0.0.1", {"require_sign_in": True}, True),
    ],
)
def test_only_a_plain_serve_is_one_persons(host, settings, shared):
    assert is_shared(Settings(**settings), host) == shared


def test_a_worker_refuses_and_says_why_and_what_to_do(tmp_path, blocked):
    done = ulpwatch("worker", "--data", tmp_path / "data", env=blocked)
    assert done.returncode == 2
    assert all(words in done.stderr for words in ("bwrap: No permissions", "admin token", "--no-sandbox"))


def test_without_bubblewrap_a_shared_worker_starts_only_when_told_to(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="bubblewrap is not installed"):
        choose_isolation(Settings(), no_sandbox=False, shared=True)
    assert choose_isolation(Settings(), no_sandbox=True, shared=True).isolation == "none"


def test_a_plain_serve_warns_and_still_keeps_its_variables(tmp_path, blocked):
    with Server(tmp_path, "--backend", "c", "--workers", "1", env=blocked | {"PGPASSWORD": "x"}) as server:
        assert server.verify(add_case(after='if (getenv("PGPASSWORD")) abort();'))["status"] == "passed"
        assert "Kernels are not isolated" in server.log.read_text()
        assert [worker["isolation"] for worker in server.get("/workers")["items"]] == ["none"]
        assert "runs only code that the service" in server.api.get(f"{server.url}/workers").text


@pytest.mark.parametrize(("name", "words"), [("typo", "cannot read"), ("", "must not see")])
def test_a_folder_that_cannot_be_shown_is_named(bubblewrap, tmp_path, name, words):
    settings = Settings(data=tmp_path, sandbox_folders=str(tmp_path / name))
    with pytest.raises(InputError, match=f"ULPWATCH_SANDBOX_FOLDERS: .*{words}"):
        choose_isolation(settings, no_sandbox=False, shared=True)
