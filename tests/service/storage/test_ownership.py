"""Only a store's own database deletes from it."""

import shutil
from datetime import timedelta

import pytest

from tests.server import ROOT
from tests.server import ulpwatch as command
from tests.service.storage.lab import Lab, lab_on, values
from tests.services import as_environment
from ulpwatch.tensors.identity import tensor_id
from ulpwatch_server.backup import back_up, restore_from
from ulpwatch_server.db.engine import now
from ulpwatch_server.retention import pruning
from ulpwatch_server.retention.pruning import Retention
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings
from ulpwatch_server.storage import ownership
from ulpwatch_server.storage.ownership import ForeignStoreError

A, B, C = map(values, range(3))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Every file counts as old, and every write renews the stamp."""
    monkeypatch.setattr(pruning, "_cutoff", lambda _: now() + timedelta(seconds=2))
    monkeypatch.setattr(ownership, "_REST_PER_WORK", 0)


def copy_of(lab, folder, storage_url):
    """Its database as it is now, beside the given store."""
    back_up(lab.service, folder)
    (folder / "database.sqlite").rename(folder / "ulpwatch.db")
    return lab_on(folder, storage_url)


def assert_deletes_nothing(lab):
    before = lab.files()
    for budget, dry_run in ((None, False), (0, False), (0, True)):
        with pytest.raises(ForeignStoreError, match="belong together"):
            lab.prune(budget, dry_run=dry_run)
    with pytest.raises(ForeignStoreError):
        Retention(lab.service).run_once()
    assert lab.files() == before


def test_neither_a_new_database_nor_an_old_copy_deletes_and_the_live_one_still_does(storage_url, tmp_path):
    live = lab_on(tmp_path / "live", storage_url)
    live.upload(A)
    old = copy_of(live, tmp_path / "old", storage_url)
    live.upload(B)
    assert_deletes_nothing(old)
    assert_deletes_nothing(lab_on(tmp_path / "new", storage_url))
    assert live.prune() == {tensor_id(A), tensor_id(B)}
    assert len(live.service.store.stamps()) == 1


def test_a_copy_made_just_before_the_last_write_deletes_nothing_either(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "_REST_PER_WORK", 10**6)
    live = lab_on(tmp_path / "live", store := str(tmp_path / "store"))
    with live.service.ownership.renewing():
        live.upload(A)
        old = copy_of(live, tmp_path / "old", store)
        live.upload(B)
    assert_deletes_nothing(old)
    assert live.prune(None) == set()


@pytest.mark.parametrize("tensor", [A, B], ids=["a file that was there", "a new file"])
def test_once_two_databases_have_used_a_store_neither_deletes_until_one_adopts(storage_url, tmp_path, tensor):
    first, second = (lab_on(tmp_path / name, storage_url) for name in ("first", "second"))
    first.upload(A), second.upload(tensor), first.upload(C)
    assert_deletes_nothing(first)
    assert_deletes_nothing(second)
    assert tensor_id(C) in second.prune(None, dry_run=True, adopt=True)
    assert_deletes_nothing(second)
    second.prune(None, adopt=True)
    assert second.files().keys() == {tensor_id(tensor)}
    assert second.prune(None) == set()
    assert_deletes_nothing(first)


@pytest.mark.parametrize("stack", ["postgresql"], scope="module")
def test_the_command_refuses_the_database_that_a_move_to_postgresql_left_behind(lab):
    data = lab.service.settings.data
    stale = lab_on(data)
    stale.upload(A), lab.upload(B), lab.age()
    done = command("prune", "--data", data)
    assert (done.returncode, "used by another database" in done.stderr) == (2, True)
    assert lab.head(B) == 200
    settings = as_environment({"database_url": lab.service.settings.database_url})
    command("prune", "--adopt", "--data", data, env=settings).check_returncode()
    assert lab.files().keys() == {tensor_id(B)}


def test_a_stale_database_cannot_claim_the_store_of_a_release_first(tmp_path):
    released = ROOT / "tests" / "data" / "folders"
    store = str(shutil.copytree(released / "0009/data/tensors", tmp_path / "store"))
    # The two have most of their tensors in common.
    stale, live = (
        lab_on(shutil.copytree(released / name / "data", tmp_path / name), store) for name in ("0001", "0009")
    )
    assert_deletes_nothing(stale)
    assert live.prune(None) == set()
    stale.upload(A)
    assert_deletes_nothing(stale)
    assert_deletes_nothing(live)


def test_a_release_that_dropped_a_file_does_not_own_the_store_that_has_it_again(tmp_path):
    live = lab_on(tmp_path / "live", store := str(tmp_path / "store"))
    live.upload(A), live.prune()
    stale = copy_of(live, tmp_path / "stale", store)
    live.upload(A)
    for stamp in live.service.store.stamps():
        live.service.store.remove_stamp(stamp)
    assert_deletes_nothing(stale)
    assert live.prune(None) == set()


def test_a_restore_owns_a_new_store_and_neither_side_deletes_from_the_others(lab, storage_url, tmp_path):
    lab.upload(A)
    orphan = lab.service.store.put(B)
    back_up(lab.service, tmp_path / "backup")
    restore_from(Service(Settings(data=tmp_path / "restored", storage_url=storage_url)), tmp_path / "backup")
    assert_deletes_nothing(lab_on(lab.service.settings.data, storage_url))
    lab.upload(C)
    assert_deletes_nothing(lab_on(tmp_path / "restored", str(lab.service.settings.data / "tensors")))
    assert lab_on(tmp_path / "restored", storage_url).prune(None) == {orphan}


def test_a_restore_beside_the_live_store_does_not_take_it(lab, tmp_path):
    lab.upload(A)
    back_up(lab.service, tmp_path / "backup")
    trial = Service(Settings(data=tmp_path / "trial", storage_url=str(lab.service.settings.data / "tensors")))
    restore_from(trial, tmp_path / "backup")
    lab.upload(B)
    assert_deletes_nothing(Lab(trial))
    assert lab.prune(None) == set()


def test_a_backup_of_a_stale_database_says_so(lab, tmp_path):
    lab.upload(A)
    store = str(lab.service.settings.data / "tensors")
    lab_on(tmp_path / "stale", store)
    for data, status in ((lab.service.settings.data, 0), (tmp_path / "stale", 2)):
        done = command("backup", tmp_path / str(status), "--data", data, env={"ULPWATCH_STORAGE_URL": store})
        assert (done.returncode, "another database" in done.stderr) == (status, bool(status))


def test_leftovers_are_cleared_only_by_the_owner(lab, tmp_path):
    lab.upload(A)
    store = lab.service.settings.data / "tensors"
    (partial := store / tensor_id(A)[:2] / "cut.partial").touch()
    lab.age()
    with pytest.raises(ForeignStoreError):
        pruning.clear_leftovers(lab_on(tmp_path / "other", str(store)).service)
    assert partial.exists()
    assert pruning.clear_leftovers(lab.service) == 1
