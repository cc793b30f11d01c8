import math

import pytest
from sqlalchemy import event, select

from tests.service.history.projects import erred, failed, only, passed
from ulpwatch_server.db.lookups import get_run
from ulpwatch_server.db.tables import Part, Result
from ulpwatch_server.history.changes import changes_of
from ulpwatch_server.history.drift import WINDOW

PULL = {"pull_request": 7}


@pytest.mark.parametrize(
    ("before", "after", "listed", "gate"),
    [
        (passed(), passed(), None, "passed"),
        (passed(), failed(), "new_failures", "failed"),
        (passed(), erred("crash"), "new_failures", "error"),
        (passed(), erred("infrastructure"), "not_run", "error"),
        (only("unsupported"), failed(), "new_failures", "failed"),
        (failed(), failed(), "still_failing", "passed"),
        (failed(), erred("compile"), "new_failures", "error"),
        (erred("timeout"), failed(), "new_failures", "failed"),
        (erred("compile"), erred("crash"), "new_failures", "error"),
        (erred("crash"), erred("crash"), "still_failing", "passed"),
        (failed(), erred("infrastructure"), "not_run", "error"),
        (failed(), passed(), "fixed", "passed"),
        (failed(), passed(inputs=None), "fixed", "passed"),
        (erred("compile"), passed(), "fixed", "passed"),
        (failed(), passed(checks="loose"), "redefined", "passed"),
        (failed(), passed(inputs="tame"), "redefined", "passed"),
        (failed(), {**only("unchecked"), "checks_digest": "none"}, "redefined", "error"),
        (failed(), only("unsupported"), "missing", "error"),
        (passed(), only("unchecked"), "missing", "error"),
        (failed(), only("running"), None, "running"),
        (failed(), only("cancelled"), "not_run", "cancelled"),
        (passed(), passed(4e-6), "drifted", "passed"),
        (passed(), passed(4e-6, inputs="larger"), None, "passed"),
        (passed(output="same"), passed(4e-6, output="same", checks="another reference"), None, "passed"),
    ],
)
def test_each_transition_has_its_list_and_its_gate(watched, before, after, listed, gate):
    *_, run = watched.chain(before, before, after)
    assert (watched.lists(run), watched.gate(run)) == ({listed: "k"} if listed else {}, gate)
    assert watched.changes(run)["gate"]["any"] == watched.get(f"/runs/{run}")["status"]


def test_a_change_says_what_differs(watched):
    _, loosened = watched.chain({**failed(), "tolerance_used": math.inf}, passed(checks="loose"))
    (item,) = watched.changes(loosened)["redefined"]
    assert item["message"] == "It passed under other checks, which does not show that the failure is fixed."
    assert (item["changed"], item["baseline_tolerance_used"]) == (["checks", "output"], "Infinity")


def test_a_drift_from_an_exact_output_is_reported_once(watched):
    _, rise, after = watched.chain(passed(0.0), passed(), passed())
    (item,) = watched.changes(rise)["drifted"]
    assert item["drift"] == {"statistic": "max_abs", "before": 0, "after": 1e-6, "factor": "Infinity"}
    assert watched.lists(after) == {}
    assert [step["drift"] for step in watched.history()["items"]] == [None, item["drift"], None]


def test_with_no_baseline_every_failure_is_new(watched):
    run = watched.run("a", x=failed(), y=passed())
    assert (watched.baseline(run), watched.lists(run)) == (None, {"new_failures": "x", "added": "x y"})


def test_a_branch_is_compared_with_the_nearest_tested_commit_of_main(watched):
    watched.chain(passed(), only("running"), erred("infrastructure"), None, failed())
    assert watched.baseline(watched.run("x c4", branch="side")) == "c1"
    assert watched.baseline(watched.run("y x", branch="side")) == "c1"


def test_what_main_broke_after_the_fork_excuses_nothing(watched):
    watched.chain(None, passed(), failed())
    early = watched.run("x c1", failed(), branch="side")
    assert (watched.baseline(early), watched.gate(early)) == (None, "failed")
    watched.run("c1", other=passed())
    assert (watched.baseline(early), watched.gate(early)) == ("c1", "failed")


@pytest.mark.parametrize(("first", "listed"), [(failed(), "still_failing"), (passed(), "new_failures")])
def test_a_failure_is_as_old_after_a_broken_build_as_before_it(watched, first, listed):
    *_, run = watched.chain(failed(), first, erred("compile"), failed())
    assert watched.lists(run) == {listed: "k"}


def test_a_flaky_kernel_is_not_fixed_until_it_changes(watched):
    watched.chain(failed(kernel="racy"))
    watched.run("c1", passed(kernel="racy"))
    assert watched.lists(watched.run("x c1", passed(kernel="racy"), branch="idle")) == {}
    assert watched.lists(watched.run("y c1", passed(kernel="locked"), branch="mend")) == {"fixed": "k"}


def test_a_second_push_does_not_excuse_a_pull_requests_failure(watched):
    watched.chain(passed(), failed())
    watched.run("x c1", failed(), branch="side")
    second = watched.run("y x", failed(), branch="side", labels=PULL)
    assert (watched.baseline(second), watched.gate(second)) == ("c1", "failed")


def test_with_first_parents_only_a_failure_that_differs_from_a_fixed_one_is_new(watched):
    watched.chain(failed(), passed())
    assert watched.gate(watched.run("x c1", failed(), branch="stale")) == "passed"
    assert watched.gate(watched.run("y c1", failed(0.6), branch="merged")) == "failed"
    whole = {"parents": {"z": ["c1"]}}
    assert watched.gate(watched.run("z", failed(0.6), branch="edited", labels=whole)) == "passed"


def test_the_merge_base_may_be_on_a_branch_that_main_has_merged(watched):
    watched.chain(failed())
    watched.run("x c1", branch="mend")
    watched.run("m", labels={"parents": {"m": ["c1", "x"]}})
    run = watched.run("y x", failed(), branch="sequel")
    assert (watched.baseline(run), watched.gate(run)) == ("x", "failed")


@pytest.mark.parametrize(
    ("before", "after", "how"),
    [
        ({"failures": 4}, {"failures": 39}, None),
        ({"failures": 4}, {"failures": 40}, "40 of 4,096 elements are wrong, against 4"),
        ({"failures": 2048}, {"failures": 4096}, "4,096 of 4,096 elements are wrong, against 2,048"),
        ({"failures": 4096}, {"failures": 4096}, None),
        ({"nonfinite_mismatches": 0}, {"nonfinite_mismatches": 1}, "1 of 4,096 elements are NaN"),
        ({"nonfinite_mismatches": 4096, "max_abs": 0}, {"nonfinite_mismatches": 0}, None),
        ({}, {"max_abs": 5.0}, "max_abs rose from 0.5 to 5"),
        ({"guard_errors": 0}, {"guard_errors": 1, "output_digest": "old"}, "it now writes outside"),
        ({"failures": 4}, {"failures": 400, "output_digest": "old"}, None),
    ],
)
def test_a_failure_that_is_far_worse_is_new(watched, before, after, how):
    _, run = watched.chain(failed(output="old") | before, failed(output="new") | after)
    changes = watched.changes(run)
    assert changes["gate"]["new"] == ("failed" if how else "passed")
    assert [how in change["message"] for change in changes["new_failures"]] == ([True] if how else [])


def test_an_old_failure_of_one_part_excuses_no_other_part(watched):
    failing = [["left"], ["left"], ["left", "right"]]
    runs = watched.chain(*(failed(output=str(number)) for number in range(3)))
    with watched.service.database.writing() as session:
        for run, names in zip(runs, failing, strict=True):
            (result_id,) = session.scalars(select(Result.id).filter_by(run_id=run))
            for name in ("left", "right"):
                session.add(
                    Part(result_id=result_id, name=name, status="failed" if name in names else "passed")
                )
    watched.acknowledge(runs[0])
    assert [watched.gate(run) for run in runs[1:]] == ["passed", "failed"]


def test_a_drift_is_found_across_a_break_of_any_length(watched):
    *_, run = watched.chain(passed(), *[failed()] * (WINDOW + 1), passed(4e-6))
    assert watched.lists(run) == {"fixed": "k", "drifted": "k"}
    assert watched.history(limit=1)["items"][0]["drift"]["factor"] == 4
    assert "1 drifted at" in watched.words(f"/projects/{watched.name}")


@pytest.mark.parametrize(
    ("labels", "field"),
    [
        ({"parents": {"a": ["b"]}}, "commit"),
        ({"replaces": ["a"]}, "commit"),
        ({"commit": "a", "parents": {"a": ["b"] * 101}}, "parents"),
        ({"commit": "a", "parents": {str(number): ["b"] * 100 for number in range(101)}}, "parents"),
    ],
)
def test_a_senseless_ancestry_is_refused(watched, labels, field):
    body = {"project": watched.name, "cases": [{"name": "k", "status": "passed"}], **labels}
    response = watched.api.post("/runs", json=body)
    assert (response.status_code, response.json()["field"].startswith(field)) == (422, True)


def test_without_ancestry_the_baseline_is_the_latest_on_main(watched):
    watched.run("c", at=3)
    first = watched.run("a", at=1)
    uncommitted = watched.run()
    assert watched.baseline(watched.run("b", at=2)) == "a"
    assert watched.baseline(watched.run("c", at=3)) == "b"
    assert watched.baseline(watched.run("x", branch="side", at=0)) == "c"
    assert (watched.baseline(first), watched.baseline(uncommitted)) == (None, "c")


def test_a_run_with_no_commit_is_no_baseline(watched):
    watched.run()
    assert (watched.baseline(watched.run()), watched.baseline(watched.run("a"))) == (None, None)


def test_a_rerun_of_a_run_with_no_commit_keeps_its_baseline(watched):
    watched.chain(failed())
    uncommitted = watched.run(result=failed(), branch=None)
    watched.run("c2 c1")
    assert watched.lists(watched.rerun(uncommitted, k=failed())) == {"still_failing": "k"}


def test_each_job_is_compared_with_its_own_kind(watched):
    cpu = watched.run("a", device="cpu", k=passed(), dropped=passed(), moved=passed())
    watched.run("a", device="gpu")
    watched.run("b a", device="gpu")
    watched.run("c b", device="cpu", moved=passed())
    run = watched.run("c b", device="cpu", k=passed(), fresh=passed())
    assert watched.changes(run)["baseline"]["id"] == cpu
    assert watched.lists(run) == {"added": "fresh", "missing": "dropped"}
    assert watched.lists(watched.run("d c", device="npu")) == {"added": "k"}


def test_a_case_that_the_baseline_did_not_finish_is_compared_further_back(watched):
    watched.run("a", x=passed(), y=failed())
    watched.run("b a", x=passed(), y=erred("infrastructure"))
    assert watched.lists(watched.run("c b", x=passed(), y=failed())) == {"still_failing": "y"}


def test_a_pass_on_a_rerun_is_flaky_and_no_fix(watched):
    watched.chain(failed(), failed(kernel="old"))
    rerun = watched.run("c2", passed(kernel="new"))
    assert watched.lists(rerun) == {"flaky": "k"}
    assert watched.changes(rerun)["flaky"][0]["changed"] == ["kernel", "output"]


def test_any_two_runs_can_be_compared(watched):
    first, second = watched.run(x=failed(), y=passed()), watched.run(x=passed())
    with watched.service.database.reading() as session:
        lists = changes_of(session, get_run(session, second), against=get_run(session, first)).lists
    assert {key: item.name for key, items in lists.items() for item in items} == {
        "fixed": "x",
        "missing": "y",
    }


def test_the_number_of_queries_grows_with_neither_commits_nor_cases(watched):
    def queries(commits, cases):
        for number in commits:
            results = {f"k{case}": passed(3.0**number) for case in range(cases)}
            run = watched.run(f"c{number} c{number - 1}", **results)
        seen = []
        listener = watched.service.database.engine, "before_cursor_execute", lambda *_: seen.append(1)
        event.listen(*listener)
        assert len(watched.changes(run)["drifted"]) == cases
        watched.history("k0")
        event.remove(*listener)
        return len(seen)

    assert queries(range(1, 4), 1) == queries(range(4, 12), 6)
