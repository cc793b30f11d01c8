"""How slots share themselves between runs, judged by the order in which cases finish."""

import itertools

import pytest
import sqlalchemy as sa

from tests.kernels import add_case, python_case
from tests.slots import local_slot
from ulpwatch_server.auth.callers import ADMIN
from ulpwatch_server.db.tables import Result
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_worker import scheduler, tasks
from ulpwatch_worker.queue import claim_next
from ulpwatch_worker.scheduler import Scheduler

TURN = 4


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_CASES", TURN)
    monkeypatch.setattr(tasks, "TURN_S", 3600)


def submit(service, *cases):
    return submit_run(service, RunIn.parse({"project": "p", "cases": cases}), caller=ADMIN)[0].id


def pairs(count):
    return [{"name": f"n{n}", "actual": {"values": [n]}, "expected": {"values": [n]}} for n in range(count)]


def finishing_order(service):
    """Each stretch of cases of one run, as the run and their number."""
    passed = sa.select(Result.run_id).where(Result.status == "passed").order_by(Result.finished_at)
    with service.database.reading() as session:
        return [(run, len(list(cases))) for run, cases in itertools.groupby(session.scalars(passed))]


def test_a_small_run_finishes_after_one_turn_of_each_large_one(service):
    first, second, small = (submit(service, *pairs(count)) for count in (12, 6, 2))
    local_slot(service).work(["external"])
    assert finishing_order(service) == [
        (first, 4),
        (second, 4),
        (small, 2),
        (first, 4),
        (second, 2),
        (first, 4),
    ]


def test_a_large_run_does_not_hold_up_another_queue(service):
    large, small = submit(service, *pairs(10)), submit(service, add_case())
    submit(service, python_case("def kernel(a, b): return a + b"))
    local_slot(service).work(["external", "c"])
    assert finishing_order(service) == [(large, 4), (small, 1), (large, 6)]


def test_a_turn_of_slow_cases_ends_early(service, monkeypatch):
    monkeypatch.setattr(tasks, "TURN_S", 0)
    large, small = submit(service, *pairs(3)), submit(service, *pairs(1))
    local_slot(service).work(["external"])
    assert finishing_order(service) == [(large, 1), (small, 1), (large, 2)]


def test_runs_that_keep_coming_do_not_starve_an_old_one(service):
    old, slot, order = submit(service, *pairs(12)), local_slot(service), Scheduler(service, ["external"])
    for _ in range(3):
        for batch in itertools.islice(order.round(), 10):
            slot.verify_batch(batch.run_id, batch.result_ids)
            submit(service, *pairs(1))
    assert finishing_order(service) == [(old, 8), (old + 1, 1), (old, 4), (old + 2, 1), (old + 3, 1)]


def test_a_batch_shares_a_kernel_and_a_second_slot_takes_another(service):
    submit(service, *(add_case(f"k{n}", flags=[f"-DKERNEL={n % 2}"]) for n in range(4)))
    (mine,) = Scheduler(service, ["c"]).round()
    claim_next(service, mine.result_ids, "w")
    (theirs,) = Scheduler(service, ["c"]).round()
    assert (mine.result_ids, theirs.result_ids) == ([1, 3], [2, 4])


def test_a_second_slot_looks_past_a_sweep_that_is_longer_than_a_turn(service):
    sweep = {"M": list(range(1, 11)), "N": 1}
    submit(service, *(add_case(f"k{n}", flags=[f"-DKERNEL={n}"], dims=sweep) for n in range(2)))
    (mine,) = Scheduler(service, ["c"]).round()
    claim_next(service, mine.result_ids, "w")
    (theirs,) = Scheduler(service, ["c"]).round()
    assert (mine.result_ids, theirs.result_ids) == ([1, 2, 3, 4], [11, 12, 13, 14])


def test_each_result_is_that_of_its_own_point_when_turns_alternate(service):
    for columns in (1, 2):
        submit(service, add_case(dims={"M": list(range(1, 41)), "N": columns}))
    slot = local_slot(service)
    for run_id, result_ids in ((1, [2, 33, 34, 40]), (2, [41, 80]), (1, [1, 32, 39])):
        slot.verify_batch(run_id, result_ids)
    slot.work([])
    with service.database.reading() as session:
        ended = session.scalars(sa.select(Result).where(Result.status == "passed")).all()
        assert len(ended) == 9
        assert [x.report["shape"] for x in ended] == [[x.dims["M"], x.dims["N"]] for x in ended]


def test_choosing_takes_no_more_steps_behind_a_longer_queue(service):
    steps = []

    @sa.event.listens_for(service.database.engine, "checkout")
    def count_steps(connection, *_):
        connection.set_progress_handler(lambda: steps.append(1), 1)

    def cost(size):
        run = submit(service, add_case(dims={"M": list(range(1, size)), "N": 1}), *pairs(size))
        steps.clear()
        assert len(list(Scheduler(service, ["c", "external"]).round())) == 2
        taken = len(steps)
        with service.database.writing() as session:
            session.execute(
                sa.update(Result).where(Result.run_id == run).values(status="cancelled", due_at=None)
            )
        return taken

    assert 0 < cost(40) * 1.2 >= cost(400)
