import json
import shutil
import stat
import subprocess

import pytest
import sqlalchemy as sa

from tests.conftest import STACKS, settings_on
from tests.server import Server
from tests.server import ulpwatch as command
from tests.service.storage.lab import Lab, values
from tests.services import as_environment
from ulpwatch import InputError
from ulpwatch.tensors.identity import tensor_id
from ulpwatch_server import backup
from ulpwatch_server.backup import back_up, restore_from, tensor_path
from ulpwatch_server.db.revisions import table_names
from ulpwatch_server.retention.lock import BusyError
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_worker.queue import claim_next

A, B, C = map(values, range(3))


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


@pytest.fixture
def empty(tmp_path, stack, request):
    service = Service(Settings(data=tmp_path / "restored", **settings_on(stack, request)))
    yield service
    service.database.engine.dispose()


@pytest.fixture
def saved(lab, tmp_path):
    lab.verify(lab.pair(A, B))
    back_up(lab.service, tmp_path / "backup")
    return tmp_path / "backup"


def environment(service):
    return as_environment(
        service.settings.model_dump(include={"database_url", "broker_url"}, exclude_none=True)
    )


def test_a_restored_service_has_all_and_resumes(lab, empty, tmp_path):
    failure = lab.verify(lab.pair(A, B))
    lab.post(lab.pair(C, C)), lab.post(lab.pair(C, C))
    assert claim_next(lab.service, [3], "gone")
    token = lab.service.settings.data / "token"
    token.chmod(0o640)
    (tmp_path / "new").mkdir()
    empty.settings.data = tmp_path / "new" / "data"
    for name, service in (("backup", lab.service), ("restore", empty)):
        done = command(name, "copy", "--data", service.settings.data, env=environment(service), cwd=tmp_path)
        assert (done.returncode, "3 stored files" in done.stdout) == (0, True), done.stderr
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o700
    assert stat.S_IMODE((empty.settings.data / "token").stat().st_mode) == 0o640
    arguments = "--workers", "1", "--backend", "c", "--no-sandbox"
    with Server(tmp_path / "new", *arguments, env=environment(empty)) as server:
        assert server.token == token.read_text().strip()
        assert server.get("/results/1")["report"] == failure["report"]
        assert (
            server.api.get("/results/1/tensors/actual").content
            == lab.get("/results/1/tensors/actual").content
        )
        assert [server.results(run)["pair"]["status"] for run in (2, 3)] == ["passed"] * 2
        assert server.sql("SELECT DISTINCT attempts_left FROM results") == [(3,)]
        assert server.submit({"name": "next", "status": "passed"}) == 4


def test_a_restored_service_has_a_kernels_files(lab, empty, tmp_path):
    lab.post(lab.project_case()[0]).raise_for_status()
    back_up(lab.service, tmp_path / "backup")
    restore_from(empty, tmp_path / "backup")
    (restored := Lab(empty)).work()
    assert restored.get("/runs/1").json()["status"] == "passed"


def test_writes_go_on_during_a_backup_and_retention_waits(lab, empty, tmp_path, monkeypatch):
    lab.verify(lab.pair(A, B))
    lab.age()
    dump = backup._dump_database

    def busy_dump(*arguments):
        lab.verify(lab.pair(C, C))
        dump(*arguments)
        lab.verify(lab.pair(A + 1, A + 1))
        with pytest.raises(BusyError):
            lab.prune(wait=False)

    monkeypatch.setattr(backup, "_dump_database", busy_dump)
    back_up(lab.service, tmp_path / "backup")
    restore_from(empty, tmp_path / "backup")
    restored = Lab(empty)
    assert [restored.head(tensor) for tensor in (A, B, C, A + 1)] == [200, 200, 200, 404]
    assert [run["status"] for run in restored.get("/runs").json()["items"]] == ["passed", "failed"]


def test_a_backup_that_is_not_whole_is_refused_before_anything_is_written(saved, empty, tmp_path):
    contents = json.loads((saved / "backup.json").read_text())
    other = "sqlite" if contents["database"] == "postgresql" else "postgresql"
    changes = [
        ("backup.json", None, "not a finished backup"),
        ("backup.json", "{", "damaged"),
        ("backup.json", json.dumps(contents | {"revision": "9999"}), "newer ulpwatch"),
        ("backup.json", json.dumps(contents | {"tensors": ["../token"]}), "damaged"),
        ("backup.json", json.dumps(contents | {"database": other}), "cannot be loaded"),
    ]
    for path in (tensor_path(saved, tensor_id(A)), saved / "token", *saved.glob("database.*")):
        changes += [(path.relative_to(saved), *change) for change in ((None, "incomplete"), ("", "damaged"))]
    for number, (name, text, complaint) in enumerate(changes):
        copy = shutil.copytree(saved, tmp_path / str(number))
        (copy / name).unlink() if text is None else (copy / name).write_text(text)
        with pytest.raises(InputError, match=complaint):
            restore_from(empty, copy)
    assert not empty.settings.data.exists()
    assert table_names(empty.database) == []


def test_nothing_is_overwritten(lab, saved, empty):
    with pytest.raises(InputError, match="new or empty folder"):
        back_up(lab.service, saved)
    with pytest.raises(InputError, match="there is no data"):
        back_up(empty, saved / "more")
    with pytest.raises(InputError, match="not empty"):
        restore_from(lab.service, saved)
    empty.store.without_database().put(C)
    with pytest.raises(InputError, match="not in the backup"):
        restore_from(empty, saved)
    empty.store.delete(tensor_id(C))
    (empty.settings.data / "token").write_text("another")
    with pytest.raises(InputError, match="another token"):
        restore_from(empty, saved)
    (empty.settings.data / "token").unlink()
    # As a restore that was cut short leaves it.
    empty.store.without_database().put(A)
    restore_from(empty, saved)
    assert Lab(empty).files() == lab.files()


def test_a_damaged_tensor_is_named_and_the_rest_is_saved(lab, empty, tmp_path):
    lab.verify(lab.pair(A, B))
    tensor_path(lab.service.settings.data, tensor_id(A)).write_text("rot")
    assert back_up(lab.service, tmp_path / "backup")[1] == [tensor_id(A)]
    assert restore_from(empty, tmp_path / "backup").tensors == [tensor_id(B)]


def test_a_backup_beside_the_wrong_store_names_what_it_lacks_but_nothing_dropped(lab, tmp_path):
    lab.upload(C)
    lab.age()
    assert lab.prune(0) == {tensor_id(C)}
    lab.verify(lab.pair(A, B))
    assert back_up(lab.service, tmp_path / "whole")[1] == []
    astray = Service(lab.service.settings.model_copy(update={"storage_url": str(tmp_path / "elsewhere")}))
    assert set(back_up(astray, tmp_path / "hollow")[1]) == {tensor_id(A), tensor_id(B)}
    astray.database.engine.dispose()


@pytest.mark.parametrize("stack", ["postgresql"], indirect=True)
@pytest.mark.parametrize("place", [{"password": "it's secret"}, {"query": {"password": "it's secret"}}])
def test_no_password_is_on_a_command_line(service, tmp_path, monkeypatch, place):
    url = sa.make_url(service.settings.database_url).set(**place).render_as_string(hide_password=False)
    calls, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda line, **more: calls.append((line, more)) or run(line, **more)
    )
    back_up(Service(service.settings.model_copy(update={"database_url": url})), tmp_path / "backup")
    ((line, more),) = calls
    assert "secret" not in " ".join(line)
    assert more["env"]["PGPASSWORD"] == "it's secret"
