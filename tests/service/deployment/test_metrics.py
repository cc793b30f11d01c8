from datetime import timedelta

import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import STACKS
from tests.slots import local_slot
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.monitoring import totals
from ulpwatch_server.monitoring.routes import metrics
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_worker.queue import claim_next
from ulpwatch_worker.supervisor import Registration

PASSED = "ulpwatch_results_total", "", "passed"


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


def submit(service, *actuals):
    cases = [
        {"name": f"n{number}", "actual": {"values": [actual]}, "expected": {"values": [1]}}
        for number, actual in enumerate(actuals)
    ]
    run, jobs = submit_run(service, RunIn.parse({"project": "p", "cases": cases}))
    return run.id, [job.result_id for job in jobs]


def change(service, model, **values):
    with service.database.writing() as session:
        session.execute(sa.update(model).values(values))


def scrape(service):
    """By name and labels, which are in alphabetical order."""
    with service.database.reading() as session:
        families = text_string_to_metric_families(metrics(session).body.decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_queues_workers_and_verdicts(service):
    Registration(service, "here", 3, [], [], "none")
    Registration(service, "gone", 5, ["board"], [], "none").end()
    local_slot(service, "here").verify_batch(*submit(service, 1, 1, 7))
    claim_next(service, submit(service, 1, 1, 1)[1], "here")
    change(service, Run, created_at=now() - timedelta(hours=10))
    found = scrape(service)
    assert (found["ulpwatch_workers_online",], found["ulpwatch_slots_online",]) == (1, 3)
    assert [found[f"ulpwatch_queue_{name}", "external"] for name in ("depth", "running", "workers")] == [
        2,
        1,
        1,
    ]
    assert found["ulpwatch_queue_age_seconds", "external"] // 3600 == 10
    counted = {key[1:]: value for key, value in found.items() if key[0] == PASSED[0] and value}
    assert counted == {("", "passed"): 2, ("", "failed"): 1}
    assert found[PASSED[0], "infrastructure", "error"] == 0


def test_durations_fall_in_their_buckets(service):
    submit(service, 1, 1)
    end = now()
    change(service, Run, created_at=end - timedelta(seconds=52.5))
    times = {"started_at": end - timedelta(seconds=2.5), "finished_at": end, "due_at": None}
    change(service, Result, status="passed", kernel_seconds=0.02, **times)
    found = scrape(service)
    for name, seconds, below, above in [
        ("wait", 50, 30.0, 100.0),
        ("case", 2.5, 1.0, 3.0),
        ("kernel", 0.02, 0.01, 0.1),
    ]:
        buckets = [found[f"ulpwatch_{name}_seconds_bucket", str(bound)] for bound in (below, above, "+Inf")]
        assert buckets == [0, 2, 2]
        assert found[f"ulpwatch_{name}_seconds_sum",] == pytest.approx(2 * seconds, abs=0.005)


def test_folding_counts_each_result_once_and_spares_reading_it_again(service, monkeypatch):
    totals.fold_totals(service.database)
    for hours in (1, 2):
        local_slot(service).verify_batch(*submit(service, 1, 1, 7))
        with service.database.writing() as session:
            latest = sa.update(Result).where(Result.run_id == hours)
            session.execute(latest.values(finished_at=now() + timedelta(hours=hours, minutes=-30)))
        before = scrape(service)
        assert before[PASSED] == 2 * hours
        monkeypatch.setattr(totals, "now", lambda hours=hours: now() + timedelta(hours=hours))
        for _ in range(2):
            totals.fold_totals(service.database)
            assert scrape(service) == pytest.approx(before)
    change(service, Result, status="cancelled")
    assert scrape(service)[PASSED] == 4
