import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.service.history.projects import Watched, erred, failed, only, passed
from ulpwatch_server.commits import commit_index
from ulpwatch_server.commits.commit_index import set_default_branch
from ulpwatch_server.commits.order import Node, ancestors, arrange
from ulpwatch_server.db.lookups import get_project

FULL = "abc1234" + "0" * 33
PULL = {"pull_request": 7}


def test_without_ancestry_the_time_decides_and_then_arrival(watched):
    for commit, at in [("b", 2), ("c", 3), ("a", 1), ("e", None), ("d", None), ("e", None)]:
        watched.run(commit, at=at)
    assert watched.commits() == "d e c b a"


def test_ancestry_beats_time_even_if_it_comes_later(watched):
    watched.run("a", at=9)
    watched.run("b", at=1)
    assert watched.commits() == "a b"
    watched.run("c b a", at=5)
    assert watched.commits() == "c b a"


def test_shallow_chains_are_ordered_by_time_until_they_join(watched):
    newest = watched.run("f e", failed(), at=6)
    watched.run("b a", at=2)
    assert (watched.baseline(newest), watched.blame()) == ("b", ("f", "b", ["e"]))
    watched.run("e d c b", only("cancelled"), at=5)
    assert watched.blame() == ("f", "b", ["e", "d", "c"])


def test_nothing_comes_between_a_commit_and_its_parent(watched):
    watched.run("a", at=1)
    watched.run("stray", at=2)
    assert watched.baseline(watched.run("b a", at=3)) == "a"


@pytest.mark.parametrize("branch", ["main", "side"])
def test_a_cycle_is_cut_at_its_oldest_commit(watched, branch):
    watched.run("root", at=0)
    first, second = watched.run("a b", branch=branch, at=1), watched.run("b a b", branch=branch, at=2)
    assert watched.commits(branch=branch).startswith("b a")
    assert (watched.baseline(first), watched.baseline(second)) == (
        "root",
        "a" if branch == "main" else "root",
    )


def test_a_branch_has_its_ancestors_and_main_gains_it_by_a_fast_forward(watched):
    watched.chain(passed(), passed())
    watched.run("x c2", branch="side")
    watched.run("fork c2", labels=PULL)
    assert (watched.commits(), watched.commits(branch="side")) == ("c2 c1", "x c2 c1")
    watched.run("c3 x")
    assert (watched.commits(), watched.commits(branch="side")) == ("c3 x c2 c1", "x c2 c1")


@pytest.mark.parametrize("branch", ["main", "side"])
def test_a_force_push_drops_the_abandoned_commits(watched, branch):
    watched.run("a", at=1)
    watched.run("new a", branch=branch, at=4)
    watched.run("old a", failed(), branch=branch, at=2)
    watched.run("older old", failed(), branch=branch, at=3)
    assert (watched.commits(branch=branch), watched.blame(branch=branch)) == ("new a", (None, None, []))


@pytest.mark.parametrize("spellings", [(FULL, FULL[:7]), (FULL[:7], FULL)])
def test_an_abbreviated_hash_is_the_same_commit(watched, spellings):
    watched.run(f"child {spellings[0]}", at=1)
    for sha in spellings:
        watched.run(sha, at=2)
    assert watched.commits() == f"child {FULL}"
    assert len(watched.history()["items"][1]["results"]) == 2


def test_an_ambiguous_abbreviation_stays_apart(watched):
    for sha in (FULL, FULL[:-1] + "1", FULL[:7]):
        watched.run(sha)
    assert len(watched.history()["items"]) == 3


def test_the_default_branch_is_guessed_until_it_is_stated(watched):
    path = f"/projects/{watched.name}"
    for commit, branch, guess in [("a", None, None), ("b", "master", "master"), ("c", "main", "main")]:
        watched.run(commit, branch=branch)
        assert (watched.get(path)["default_branch"], watched.commits()) == (guess, commit)
    assert watched.api.patch(path, json={"default_branch": "master"}).json()["default_branch"] == "master"
    watched.run("d", labels={"default_branch": "main"})
    assert watched.commits() == "b"
    assert watched.api.patch(path, json={"default_branch": None}).json()["default_branch"] == "main"
    assert watched.commits() == "d c"


@pytest.mark.parametrize("branch", ["side", None])
def test_a_case_that_never_ran_on_main_shows_where_it_did(watched, branch):
    watched.run("a")
    watched.run("b a", branch=branch, fresh=passed())
    assert (watched.commits(case="fresh"), watched.history("fresh")["branch"]) == ("b", branch)
    assert watched.commits(case="fresh", branch="main") == ""


def test_a_branchs_status_is_that_of_all_jobs_at_its_newest_finished_commit(watched):
    watched.run("a")
    watched.run("b a", erred("infrastructure"), device="cpu")
    watched.run("b a", device="cpu")
    watched.run("b a", failed(), device="gpu")
    watched.run("c b", only("running"), device="cpu")
    watched.run("x a", only("queued"), branch="side", device="npu")
    asked = [(None, None), ("main", "cpu"), ("main", "npu"), ("side", "npu"), ("typo", None)]
    found = [watched.badge(branch=branch, device=device) for branch, device in asked]
    assert found == ["failed", "passed", "no runs", "queued", "no runs"]


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_arrival_gives_the_same_history(idle_api, seed):
    draw = random.Random(seed)
    outcomes = [passed(), passed(), passed(1e-5), failed(), erred("crash"), erred("infrastructure")]
    main = [f"m{number}" for number in range(8, 0, -1)]
    side = ["s2", "s1", *main[draw.randrange(8) :]]
    runs = [
        (" ".join(line[start : start + draw.randint(2, 4)]), draw.choice(outcomes), branch, draw.random())
        for branch, line, count in (("main", main, 8), ("side", side, 2))
        for start in range(count)
    ]
    runs += [(commits, draw.choice(outcomes), branch, at) for commits, _, branch, at in draw.sample(runs, 2)]

    def story(order):
        watched = Watched(idle_api)
        ids = {n: watched.run(runs[n][0], runs[n][1], branch=runs[n][2], at=runs[n][3]) for n in order}
        assert (watched.commits().split(), watched.commits(branch="side").split()) == (main, side)
        keys = ("status", "stats", "changed", "drift", "flaky")
        steps = [[item[key] for key in keys] for item in watched.history(branch="side")["items"]]
        changes = {n: (watched.baseline(run), watched.lists(run)) for n, run in ids.items()}
        return steps, changes, watched.blame(), watched.blame(branch="side")

    assert story(draw.sample(range(len(runs)), len(runs))) == story(range(len(runs)))


@pytest.mark.parametrize("seed", range(4))
def test_placing_runs_one_by_one_agrees_with_placing_all_at_once(watched, seed):
    draw, branches, lines = random.Random(seed), ["side", "main", "master", None], [[]]
    for number in range(14):
        base = draw.choice([lines[-1], lines[-1], draw.choice(lines)])
        lines.append([f"c{number}", *base] if draw.random() < 0.8 or not base else base)
        stated = " ".join(lines[-1][: draw.choice([1, 3, 3])])
        labels = PULL if draw.random() < 0.2 else None
        watched.run(stated, branch=draw.choice(branches[:2] * 3 + branches), at=number, labels=labels)
    before = [watched.commits(branch=branch) for branch in branches]
    with watched.service.database.writing() as session:
        set_default_branch(session, get_project(session, watched.name), None)
    assert [watched.commits(branch=branch) for branch in branches] == before


def test_a_late_run_and_a_merge_queue_order_no_older_commit_again(watched, monkeypatch):
    watched.run("a", at=1)
    watched.run("c b a", at=3)
    monkeypatch.delattr(commit_index, "reindex_commits")
    late = watched.run("b a", at=2)
    watched.run("e d c", branch="queue", at=5)
    assert watched.commits() == "c b a"
    merged = watched.run("e d c", at=5)
    watched.run("e d c", branch="release", at=5)
    assert watched.commits() == watched.commits(branch="release") == "e c b a"
    assert (watched.baseline(late), watched.baseline(merged)) == ("a", "c")


def test_merging_a_branch_of_an_older_shallow_chain_leaves_that_chain_in_its_place(watched):
    watched.run("b a", failed(), at=1)
    watched.run("d c", at=2)
    watched.run("side d", branch="side", at=3)
    broke = watched.run("f e", failed(), at=4)
    watched.run("merge", failed(), at=5, labels={"parents": {"merge": ["f", "side"]}})
    with watched.service.database.writing() as session:
        set_default_branch(session, get_project(session, watched.name), "main")
    assert watched.commits() == "merge f d b"
    assert (watched.baseline(broke), watched.changes(broke)["gate"]["new"]) == ("d", "failed")


SHAS = st.sampled_from("abcdefg")
TIMES = st.none() | st.integers(0, 5)


@given(st.dictionaries(SHAS, st.builds(Node, st.lists(SHAS, max_size=3), TIMES, TIMES)), st.lists(SHAS))
def test_whatever_runs_state_each_commit_follows_its_parents_unless_in_a_cycle(nodes, pushes):
    pushed = {sha: run_id for run_id, sha in enumerate(pushes, start=1) if sha in nodes}
    order, trunk, landed = arrange(nodes, pushed)
    assert sorted(order) == sorted(nodes)
    assert bool(trunk) == bool(pushed)
    assert trunk <= landed.keys()
    assert arrange(dict(reversed(nodes.items())), pushed) == (order, trunk, landed)
    parents = {sha: node.parents for sha, node in nodes.items()}
    for sha, node in nodes.items():
        for parent in nodes.keys() & node.parents:
            if sha not in ancestors(parents, [parent]):
                assert order.index(parent) < order.index(sha)
                assert sha not in landed or landed[parent] <= landed[sha]
