"""Others act between any two steps of a prune, and lose nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import STACKS
from tests.service.storage.lab import values
from ulpwatch.tensors.identity import tensor_id
from ulpwatch_server.retention import pruning
from ulpwatch_server.retention.lock import BusyError, maintenance_lock

A = values(0)
KEY = tensor_id(A)
STEPS = ("_mark_dropped", "_delete")


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


@pytest.fixture
def case(lab):
    """Its one tensor is old enough to go."""
    pair = lab.pair(A, A)
    lab.age()
    return pair


def before(monkeypatch, owner, name, action):
    step = getattr(owner, name)

    def preceded(*arguments):
        action()
        return step(*arguments)

    monkeypatch.setattr(owner, name, preceded)


@pytest.mark.parametrize("step", STEPS)
def test_a_writer_that_finds_the_file_there_keeps_it(lab, case, monkeypatch, step):
    before(monkeypatch, pruning, step, lambda: lab.service.store.put(A))
    assert lab.prune() == set()
    assert lab.service.store.has(KEY)


@pytest.mark.parametrize(("step", "head", "post"), [("_mark_dropped", 200, 202), ("_delete", 404, 422)])
@pytest.mark.parametrize("asks", [True, False])
def test_a_client_is_refused_or_else_its_tensor_stays(lab, case, monkeypatch, step, head, post, asks):
    answers = []
    before(
        monkeypatch,
        pruning,
        step,
        lambda: answers.append(lab.head(A) if asks else lab.post(case).status_code),
    )
    lab.prune()
    assert answers == [head if asks else post]
    assert lab.service.store.has(KEY) == (step == "_mark_dropped")


def test_an_upload_during_the_deletion_waits_and_writes_the_file_again(lab, case, monkeypatch):
    store, found, uploads = lab.service.store, threading.Event(), []

    def upload_meanwhile():
        uploads.append(threads.submit(lab.upload, A))
        assert found.wait(60)
        with pytest.raises(TimeoutError):
            uploads[0].result(0.3)

    before(monkeypatch, store, "_before_reuse", found.set)
    before(monkeypatch, store, "delete", upload_meanwhile)
    with ThreadPoolExecutor(1) as threads:
        assert lab.prune() == {KEY}
        uploads[0].result()
    assert lab.verify(case)["status"] == "passed"


def test_the_next_prune_finishes_one_that_crashed(lab, case, monkeypatch):
    with monkeypatch.context() as patch:
        before(patch, lab.service.store, "delete", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            lab.prune()
    assert (lab.head(A), lab.service.store.has(KEY)) == (404, True)
    assert lab.prune(10**9) == {KEY}


def test_pruners_take_turns(lab, case):
    with maintenance_lock(lab.service.database), pytest.raises(BusyError):
        lab.prune(wait=False)
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(lambda _: len(lab.prune()), range(2))) == [0, 1]
