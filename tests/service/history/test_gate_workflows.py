"""`--gate new` in the workflows of a team."""

from tests.service.history.workflows import BROKEN, CRASH, GOOD, suite

PASSES, FAILS, NO_VERDICT = 0, 1, 2


def test_a_break_is_new_on_every_push_on_a_branch_that_carries_it_and_after_a_fast_forward(repository):
    repository.git("switch", "-c", "broken")
    assert [repository.push(BROKEN), repository.push()] == [FAILS, FAILS]
    repository.git("switch", "-c", "stacked")
    assert repository.push() == FAILS
    on_branch = repository.last["id"]
    repository.git("switch", "main")
    repository.git("merge", "--ff-only", "stacked")
    assert repository.run() == FAILS
    assert repository.last["changes"]["baseline"]["commit"] == repository.first
    assert repository.server.get(f"/runs/{on_branch}/changes")["gate"]["new"] == "failed"
    assert (repository.push(), repository.listed("still_failing")) == (PASSES, ["k"])


def test_a_branch_inherits_a_failure_until_it_merges_the_fix(repository):
    repository.push(BROKEN)
    repository.mark_as_known()
    repository.git("branch", "feature")
    repository.push(GOOD)
    fix = repository.git("rev-parse", "HEAD")
    repository.git("switch", "feature")
    assert repository.push() == PASSES
    repository.git("merge", "main")
    assert repository.push(BROKEN) == FAILS
    assert repository.last["changes"]["baseline"]["commit"] == fix
    # Main's first parents now pass by its own fix.
    repository.git("switch", "main")
    repository.git("merge", "--ff-only", "feature")
    assert repository.run() == FAILS
    assert repository.history()["last_good"] == fix


def test_a_branch_that_picked_the_fix_and_broke_it_again_fails(repository):
    repository.push(BROKEN)
    repository.mark_as_known()
    repository.git("branch", "feature")
    repository.push(GOOD)
    repository.git("switch", "feature")
    assert [repository.push(GOOD), repository.push(BROKEN)] == [PASSES, FAILS]


def test_a_fast_forward_that_fixed_a_case_and_broke_it_again_fails(repository):
    repository.push(BROKEN)
    repository.git("switch", "-c", "feature")
    repository.push(GOOD)
    repository.commit(BROKEN)
    repository.git("switch", "main")
    repository.git("merge", "--ff-only", "feature")
    assert repository.run() == FAILS


def test_an_untested_merge_base_excuses_nothing_if_it_may_hold_the_fix(repository):
    repository.push(BROKEN)
    repository.commit()
    repository.git("branch", "before_the_fix")
    repository.push()
    repository.commit(GOOD)
    repository.git("branch", "with_the_fix")
    repository.push()
    repository.git("switch", "before_the_fix")
    assert repository.push() == PASSES
    repository.git("switch", "with_the_fix")
    assert repository.push(BROKEN) == FAILS


def test_a_feature_branch_is_not_taken_for_a_main_that_never_ran(repository):
    repository.project += "-unseen"
    repository.git("switch", "-c", "feature")
    assert [repository.push(BROKEN), repository.push()] == [FAILS, FAILS]


def test_an_old_nan_excuses_no_other_error(repository):
    repository.push("out[5] = float('nan')")
    assert repository.push("out[5] = float('nan'); out[6] += 1e6") == FAILS


def test_a_new_trial_merge_takes_the_place_of_the_old_one(repository):
    repository.git("switch", "-c", "feature")
    repository.commit()
    for flaw, badge in ((BROKEN, "failed"), (GOOD, "passed")):
        repository.git("switch", "main")
        repository.push(flaw)
        assert repository.run_trial_merge("feature") == PASSES
        assert badge in repository.health(branch="feature")[1]


def test_a_job_that_shares_cases_with_another_does_not_retire_its_failure(repository):
    repository.project += "-jobs"
    for commits, own, status in (
        ("a", "slow", "failed"),
        ("a", "quick", "passed"),
        ("ba", "quick", "passed"),
    ):
        cases = {"name": "smoke", "status": "passed"}, {"name": own, "status": status}
        labels = {"commit": commits[0], "ancestors": list(commits[1:]), "branch": "main"}
        repository.server.submit(*cases, project=repository.project, **labels)
    assert repository.health()[0] == "is failing"


def test_an_old_failure_that_becomes_far_worse_is_new_even_if_known(repository):
    repository.push(BROKEN)
    repository.mark_as_known()
    repository.git("switch", "-c", "feature")
    assert repository.push("out[7:9] += 1.5") == PASSES
    assert repository.push("out[:] = float('nan')") == FAILS
    (change,) = repository.last["changes"]["new_failures"]
    assert change["message"].endswith("1,000 of 1,000 elements are NaN or infinite, against 0.")
    assert repository.push(CRASH) == NO_VERDICT


def test_a_branch_that_merges_mains_failure_passes(repository):
    repository.git("switch", "-c", "readme")
    assert repository.push() == PASSES
    repository.git("switch", "main")
    repository.push(BROKEN)
    repository.commit()
    repository.git("switch", "readme")
    repository.git("merge", "main")
    assert (repository.run(), repository.listed("still_failing")) == (PASSES, ["k"])
    (repository.folder / "suite.toml").write_text(suite(other=2.0)["suite.toml"])
    assert (repository.run(), repository.listed("new_failures")) == (FAILS, ["other"])


def test_a_known_failure_follows_its_branch_through_a_rebase_and_a_squash_until_it_is_fixed(repository):
    repository.git("switch", "-c", "feature")
    repository.push(BROKEN)
    repository.mark_as_known()
    repository.git("switch", "main")
    repository.push()
    repository.git("switch", "-c", "unrelated")
    assert repository.push(BROKEN) == FAILS
    repository.git("switch", "feature")
    repository.git("rebase", "main")
    assert repository.run() == PASSES
    repository.git("switch", "main")
    repository.git("merge", "--squash", "feature")
    assert repository.push() == PASSES
    assert "1 of 2 cases fails, 1 of them known" in repository.page()
    assert [repository.push(GOOD), repository.push(BROKEN)] == [PASSES, FAILS]


def test_a_trial_merge_is_held_to_what_it_was_merged_into(repository):
    repository.git("switch", "-c", "feature")
    repository.commit()
    repository.git("switch", "main")
    repository.push(BROKEN)
    assert repository.run_trial_merge("feature") == PASSES
    inherited = repository.last["id"]
    repository.git("switch", "main")
    repository.push(GOOD)
    assert (repository.run_trial_merge("feature"), repository.listed("flaky")) == (PASSES, [])
    assert repository.server.get(f"/runs/{inherited}/changes")["gate"]["new"] == "passed"
    repository.commit(BROKEN)
    repository.git("merge", "--strategy=ours", "main")
    assert repository.run_trial_merge("feature") == FAILS


def test_a_clone_too_shallow_to_reach_main_is_excused_only_the_very_same_failure(repository):
    repository.git("branch", "feature")
    repository.push(BROKEN)
    repository.git("switch", "feature")
    repository.commit()
    repository.commit("out[8] += 1")
    assert repository.run(repository.clone("feature", 1)) == FAILS
    assert "Fetch more of the history" in repository.last["changes"]["new_failures"][0]["message"]
    repository.git("reset", "--hard", "main")
    repository.commit()
    repository.commit()
    assert repository.run(repository.clone("feature", 1)) == PASSES
