import json
from types import SimpleNamespace

import pytest

from tests.service.client.repositories import COMMITTED_AT, commit, git
from ulpwatch.client.ci import detect
from ulpwatch_server.runs.schemas import RunIn

JENKINS = {"JENKINS_URL": "https://ci.example/", "BUILD_NUMBER": "4", "BUILD_URL": "https://ci.example/4/"}
BUILDKITE = {"BUILDKITE": "true", "BUILDKITE_PULL_REQUEST": "false", "BUILDKITE_TAG": ""}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """main is a, b, c; feature leaves it at b with d, e; trial merges e into c."""
    folder = tmp_path_factory.mktemp("origin")
    shas = {name: commit(folder, {name: name}) for name in "abc"}
    git(folder, "switch", "-c", "feature", shas["b"])
    shas |= {name: commit(folder, {name: name}) for name in "de"}
    git(folder, "switch", "-c", "trial", "main")
    git(folder, "merge", "feature")
    shas["merge"] = git(folder, "rev-parse", "HEAD")
    git(folder, "switch", "main")
    return SimpleNamespace(folder=folder, **shas)


@pytest.fixture
def clone(origin, tmp_path):
    def make(branch="main", depth=100, detached=True):
        git(tmp_path, "clone", "--branch", branch, "--depth", depth, origin.folder.as_uri(), "clone")
        if detached:
            git(tmp_path / "clone", "switch", "--detach")
        return tmp_path / "clone"

    return make


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    return lambda **values: [monkeypatch.setenv(name, str(value)) for name, value in values.items()]


@pytest.fixture
def github(variables, tmp_path):
    def announce(name, sha, reference, **event):
        (tmp_path / "event.json").write_text(json.dumps({"repository": {"default_branch": "main"}, **event}))
        variables(GITHUB_ACTIONS="true", GITHUB_EVENT_NAME=name, GITHUB_SHA=sha, GITHUB_REF=reference)
        variables(GITHUB_EVENT_PATH=tmp_path / "event.json", GITHUB_WORKSPACE=tmp_path / "clone")
        variables(GITHUB_SERVER_URL="https://hub.example", GITHUB_REPOSITORY="o/r", GITHUB_RUN_ID="9")

    return announce


def pull_request(origin, branch="feature", **more):
    head, base = {"sha": origin.e, "ref": branch}, {"sha": origin.c, "ref": "main"}
    return {"number": 7, "head": head, "base": base, **more}


def place(folder, *arguments):
    """Whatever is detected must be something that the server takes."""
    found = detect(folder, *arguments)
    RunIn.model_validate({"project": "p", "cases": [], **found})
    return tuple(map(found.get, ("commit", "branch", "pull_request", "ancestors")))


def test_a_clean_clone_gives_everything(origin, clone):
    folder = clone(detached=False)
    (folder / "untracked").mkdir()
    (folder / "untracked" / "output").write_text("")
    assert detect(folder / "untracked") == {
        "commit": origin.c,
        "branch": "main",
        "ancestors": [origin.b, origin.a],
        "parents": {origin.c: [origin.b], origin.b: [origin.a], origin.a: []},
        "committed_at": COMMITTED_AT,
        "default_branch": "main",
    }


def test_ancestors_are_first_parents_up_to_a_limit(origin, clone, monkeypatch):
    folder = clone("trial")
    assert place(folder) == (origin.merge, None, None, [origin.c, origin.b, origin.a])
    monkeypatch.setattr("ulpwatch.client.git.ANCESTORS_SENT", 2)
    assert detect(folder)["ancestors"] == [origin.c, origin.b]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_edge_of_a_shallow_clone_still_names_its_parent(origin, clone, depth):
    assert detect(clone("feature", depth))["ancestors"] == [origin.d, origin.b][:depth]


def test_all_parents_are_sent_even_at_the_edge_of_a_shallow_clone(origin, clone):
    assert detect(clone("trial", 1))["parents"] == {origin.merge: [origin.c, origin.e]}


def test_only_a_tracked_file_names_a_suite(clone):
    folder = clone()
    (folder / "generated").write_text("")
    assert [detect(folder, suite=name).get("suite") for name in ("a", "generated", "*")] == ["a", None, None]


def test_a_commit_is_replaced_only_once_origin_lacks_it_too(origin, clone):
    folder = clone(detached=False)
    git(folder, "reset", "--hard", origin.b)
    assert "replaces" not in detect(folder)
    git(folder, "update-ref", "refs/remotes/origin/main", origin.b)
    assert detect(folder)["replaces"] == [origin.c]


def test_gitlab_replaces_the_former_tip_unless_it_is_an_ancestor(origin, clone, variables):
    folder = clone()
    variables(GITLAB_CI="true", CI_COMMIT_SHA=origin.c, CI_COMMIT_BRANCH="main")
    for before, replaced in ((origin.a, None), ("0" * 40, None), (origin.e, [origin.e])):
        variables(CI_COMMIT_BEFORE_SHA=before)
        assert detect(folder).get("replaces") == replaced


def test_a_replaced_parent_is_not_reported(origin, clone):
    folder = clone()
    git(folder, "replace", "--graft", origin.c, origin.a)
    assert detect(folder)["ancestors"] == [origin.b, origin.a]
    assert detect(folder)["parents"][origin.c] == [origin.b]


def test_uncommitted_changes_are_not_filed_under_the_commit_outside_ci(origin, clone, variables, capsys):
    folder = clone(detached=False)
    (folder / "a").write_text("edited")
    assert place(folder) == (None, None, None, None)
    assert "uncommitted changes" in capsys.readouterr().err
    assert place(folder, "HEAD")[:2] == (origin.c, "main")
    variables(CI="true")
    assert place(folder)[:2] == (origin.c, "main")


def test_an_explicit_commit_wins_and_borrows_nothing(origin, clone, github):
    folder = clone(detached=False)
    for _ in ("outside CI", "in CI"):
        assert place(folder, origin.b[:8]) == (origin.b, None, None, [origin.a])
        assert place(folder, "HEAD~1", "release") == (origin.b, "release", None, [origin.a])
        assert place(folder, origin.c)[1] == "main"
        for unknown in ("abc123", "f" * 40, "--all", "^HEAD", "HEAD~1..HEAD"):
            assert place(folder, unknown) == (unknown, None, None, None)
        github("push", origin.c, "refs/heads/main")


def test_nothing_is_known_without_a_repository_a_commit_or_git(clone, tmp_path, variables):
    assert detect(tmp_path) == detect(tmp_path / "absent") == {}
    folder = clone()
    git(tmp_path, "init", "empty")
    assert detect(tmp_path / "empty") == {}
    variables(PATH=tmp_path)
    assert detect(folder, "abc", "main") == {"commit": "abc", "branch": "main"}


def test_another_users_repository_leaves_the_variables_and_says_why(origin, clone, github, variables, capsys):
    folder = clone()
    github("push", origin.c, "refs/heads/main")
    variables(GIT_TEST_ASSUME_DIFFERENT_OWNER=1, GIT_CONFIG_GLOBAL="/dev/null", GIT_CONFIG_NOSYSTEM=1)
    assert place(folder) == (origin.c, "main", None, None)
    assert "safe.directory" in capsys.readouterr().err


def test_github_pushes_tags_and_merge_queues(origin, clone, github):
    folder, queue = clone(depth=1), f"gh-readonly-queue/main/pr-12-{origin.b}"
    github("push", origin.c, "refs/heads/main", before=origin.a)
    assert place(folder) == (origin.c, "main", None, [origin.b])
    assert detect(folder)["build_url"] == "https://hub.example/o/r/actions/runs/9"
    assert detect(folder)["default_branch"] == "main"
    github("push", origin.c, "refs/tags/v1")
    assert place(folder)[:3] == (origin.c, None, None)
    github("merge_group", origin.c, f"refs/heads/{queue}")
    assert place(folder)[:3] == (origin.c, queue, "12")
    github("pull_request", origin.c, "refs/heads/main", pull_request=pull_request(origin, merged=True))
    assert place(folder)[:3] == (origin.c, "main", None)


@pytest.mark.parametrize(
    ("branch", "depth", "known"), [("trial", 1, 0), ("trial", 2, 1), ("trial", 100, 3), ("feature", 1, 1)]
)
def test_a_github_pull_request_is_its_head(origin, clone, github, branch, depth, known):
    github("pull_request", origin.merge, "refs/pull/7/merge", pull_request=pull_request(origin))
    ancestors = [origin.d, origin.b, origin.a][:known] or None
    folder = clone(branch, depth)
    assert place(folder) == (origin.e, "feature", "7", ancestors)
    assert detect(folder).get("builds_on") == (origin.c if branch == "trial" else None)


@pytest.mark.parametrize("event", ["", "{", "[]", '{"pull_request": {"head": null}}'])
def test_without_the_event_the_merge_names_the_head(origin, clone, github, variables, tmp_path, event):
    github("pull_request", origin.merge, "refs/pull/7/merge")
    variables(GITHUB_HEAD_REF="feature")
    (tmp_path / "event.json").write_text(event)
    assert place(tmp_path) == (None, "feature", "7", None)
    assert place(clone("trial", 1)) == (origin.e, "feature", "7", None)


@pytest.mark.parametrize("branch", ["main", "feature", "trial"])
def test_pull_request_target_is_whatever_was_checked_out(origin, clone, github, branch):
    github("pull_request_target", origin.c, "refs/heads/main", pull_request=pull_request(origin))
    expected = (origin.c, "main", None) if branch == "main" else (origin.e, "feature", "7")
    assert place(clone(branch, 1, detached=branch != "main"))[:3] == expected


def test_a_job_that_checks_out_another_commit_is_not_filed_under_main(origin, clone, github):
    github("workflow_run", origin.c, "refs/heads/main")
    assert place(clone("feature", 1)) == (origin.e, None, None, [origin.d])


def test_another_repository_in_the_job_does_not_lend_its_commit(origin, github, tmp_path):
    commit(tmp_path, {"suite": ""})
    github("push", origin.c, "refs/heads/main")
    assert place(tmp_path) == (origin.c, "main", None, None)


def test_a_forks_main_is_not_main(origin, clone, github):
    github("pull_request", origin.merge, "refs/pull/7/merge", pull_request=pull_request(origin, "main"))
    assert place(clone("trial"))[:3] == (origin.e, "pull/7", "7")


def test_gitlab(origin, clone, variables):
    folder = clone("trial")
    variables(GITLAB_CI="true", CI_COMMIT_SHA=origin.merge, CI_COMMIT_REF_NAME="v1", CI_COMMIT_TAG="v1")
    variables(CI_DEFAULT_BRANCH="trunk", CI_JOB_URL="https://lab.example/1")
    assert place(folder)[:3] == (origin.merge, None, None)
    assert (detect(folder)["default_branch"], detect(folder)["build_url"]) == (
        "trunk",
        "https://lab.example/1",
    )
    variables(CI_COMMIT_TAG="", CI_COMMIT_BRANCH="trunk")
    assert place(folder)[:3] == (origin.merge, "trunk", None)
    variables(CI_COMMIT_BRANCH="", CI_MERGE_REQUEST_IID=3, CI_MERGE_REQUEST_SOURCE_BRANCH_NAME="feature")
    variables(CI_MERGE_REQUEST_SOURCE_BRANCH_SHA="")
    assert place(folder)[:3] == (origin.merge, "feature", "3")
    variables(CI_MERGE_REQUEST_SOURCE_BRANCH_SHA=origin.e)
    assert place(folder) == (origin.e, "feature", "3", [origin.d, origin.b, origin.a])


@pytest.mark.parametrize("prefix", ["", "origin/", "refs/remotes/origin/", "refs/heads/"])
def test_jenkins_branches_lose_their_remote(origin, tmp_path, variables, prefix):
    variables(**JENKINS, GIT_COMMIT=origin.c, GIT_BRANCH=f"{prefix}fix/tail")
    assert detect(tmp_path) == {"commit": origin.c, "branch": "fix/tail", "build_url": JENKINS["BUILD_URL"]}


@pytest.mark.parametrize("by_jenkins", [True, False])
def test_only_jenkins_own_merge_is_looked_through(origin, clone, variables, by_jenkins):
    folder = clone("feature")
    git(folder, "fetch", "origin", "main")
    git(folder, "merge", origin.c, email="nobody@nowhere" if by_jenkins else "test@example.com")
    merge = git(folder, "rev-parse", "HEAD")
    variables(**JENKINS, GIT_COMMIT=merge, BRANCH_NAME="PR-5", CHANGE_ID=5, CHANGE_BRANCH="feature")
    assert place(folder)[:3] == (origin.e if by_jenkins else merge, "feature", "5")


def test_buildkite(origin, clone, variables, tmp_path):
    folder = clone("feature", 1)
    variables(**BUILDKITE, BUILDKITE_COMMIT="HEAD", BUILDKITE_BRANCH="feature")
    assert place(folder) == (origin.e, "feature", None, [origin.d])
    assert place(tmp_path) == (None, "feature", None, None)
    variables(BUILDKITE_COMMIT=origin.e[:9], BUILDKITE_PULL_REQUEST=8)
    assert place(folder)[:3] == (origin.e, "feature", "8")
    variables(BUILDKITE_TAG="feature")
    assert place(folder)[1] is None


@pytest.mark.parametrize("named", ["the merge", "HEAD", "the head"])
def test_buildkites_test_merge_is_filed_under_the_head(origin, clone, variables, named):
    folder = clone("feature")
    git(folder, "fetch", "origin", "main")
    git(folder, "checkout", "--detach", origin.c)
    git(folder, "merge", "--no-ff", origin.e)
    commit = {"the merge": git(folder, "rev-parse", "HEAD"), "HEAD": "HEAD", "the head": origin.e}[named]
    variables(**BUILDKITE, BUILDKITE_COMMIT=commit, BUILDKITE_BRANCH="feature")
    variables(BUILDKITE_PULL_REQUEST=8, BUILDKITE_PULL_REQUEST_USING_MERGE_REFSPEC="true")
    assert (*place(folder)[:3], detect(folder)["builds_on"]) == (origin.e, "feature", "8", origin.c)
    # Also if the head has moved on since GitHub made the merge.
    for head in (origin.e, "1" * 40):
        variables(BUILDKITE_PULL_REQUEST_HEAD_COMMIT=head)
        assert place(folder)[:3] == (origin.e, "feature", "8")


def test_details_that_the_server_would_refuse_are_left_out(origin, variables, tmp_path):
    variables(
        **BUILDKITE, BUILDKITE_COMMIT=origin.e, BUILDKITE_BRANCH="x" * 5000, BUILDKITE_BUILD_URL="job 4"
    )
    assert detect(tmp_path) == {"commit": origin.e}
