"""On generated histories, the gate, the health line, the badge and the list of cases agree with the model."""

import html
import os
import re

import pytest

from tests.service.history.model import BROKEN, Model, Team
from tests.service.history.projects import erred, failed, only, passed
from ulpwatch_server.commits.commit_index import set_default_branch
from ulpwatch_server.db.lookups import get_project
from ulpwatch_server.history.state import recent_on_branch, states_of

SEEDS = int(os.environ.get("TEST_HISTORIES", "4"))
COLUMNS = {
    "passed": passed(),
    "failed": failed(),
    "crash": erred("crash"),
    "infrastructure": erred("infrastructure"),
}


def post(watched, run, ids):
    results = {name: COLUMNS.get(status) or only(status) for name, status in run.statuses.items()}
    if run.rerun_of:
        return watched.rerun(ids[run.rerun_of], **results)
    labels = {
        "parents": {repr(each): list(map(repr, each.parents)) for each in run.commit.contains()},
        "replaces": list(map(repr, run.replaces)),
        "default_branch": "main",
        "suite": "kernels.toml",
    }
    where = {"branch": run.branch, "device": run.device, "at": run.commit.number}
    return watched.run(repr(run.commit), labels=labels, **where, **results)


def states(watched, branch):
    with watched.service.database.reading() as session:
        found = states_of(session, recent_on_branch(session, get_project(session, watched.name), branch))
    samples = (state.sample for state in found.values() if state.sample)
    return {(each.name, each.device): each.error_kind or each.status for each in samples}


def assert_pages_agree(watched, branch, expected):
    broken = {case for case, state in expected.items() if state in BROKEN}
    health = watched.words(f"/projects/{watched.name}", branch=branch)
    counted = re.search(r"is failing at \w+: (\d+) of", health)
    assert int(counted[1] if counted else 0) == len(broken)
    assert (watched.badge(branch=branch) == "failed") == ("failed" in expected.values())
    assert not (broken and watched.badge(branch=branch) == "passed")
    listing = watched.api.get(f"http://testserver/projects/{watched.name}/history", params={"branch": branch})
    listed = re.findall(
        r'case=(\w+)&device=(\w+)[^>]*><span class="status failed', html.unescape(listing.text)
    )
    assert set(listed) == {case for case in broken if expected[case] == "failed"}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_generated_histories(watched, stack, seed):
    ids = {}
    for run in Team(f"{stack} {seed}").runs(pushes=25):
        ids[run] = post(watched, run, ids)
        model = Model(list(ids))
        assert states(watched, run.branch) == model.states(run.branch)
        if set(BROKEN).intersection(run.statuses.values()):
            must, may = model.gate(run)
            changes = watched.changes(ids[run])
            new = {change["name"] for change in changes["new_failures"]}
            assert must <= new <= may
            assert not (new and changes["gate"]["new"] == "passed")
    with watched.service.database.writing() as session:
        set_default_branch(session, get_project(session, watched.name), "main")
    for branch in {run.branch for run in ids}:
        assert states(watched, branch) == model.states(branch)
        assert_pages_agree(watched, branch, model.states(branch))
