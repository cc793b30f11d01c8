"""Detects a run's commit, branch and other labels from git and the CI service.

To support another service, write a function that returns its `Job`, and call it from `_current_job`.
"""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ulpwatch.client.git import Checkout, Commit
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH

_JENKINS_COMMITTER = "nobody@nowhere"


@dataclass(frozen=True)
class Job:
    """What a CI service says about the job that is running."""

    commit: str | None = None
    # The temporary merge of a pull request into its target, made for this job. No branch will contain it.
    trial_merge: str | None = None
    branch: str | None = None
    # Where the branch was before a push that may have been forced.
    former_tip: str | None = None
    pull_request: str | None = None
    target_branch: str | None = None
    default_branch: str | None = None
    url: str | None = None
    workspace: str | None = None


def detect(
    folder: Path, commit: str | None = None, branch: str | None = None, suite: str | None = None
) -> Json:
    """Returns the labels for `POST /runs` that can be detected in `folder`.

    `commit` and `branch` override what is detected. `suite` names a file in `folder`, all of whose cases are
    being run. If a label is withheld, as for uncommitted changes, the reason goes to stderr.
    """
    checkout = Checkout(folder)
    if checkout.refusal:
        print(f"git gives no history: {checkout.refusal}", file=sys.stderr)
    ci_job, head = _current_job(checkout), checkout.commit("HEAD")
    job = _as_checked_out(ci_job, checkout, head)
    job = _with_commit(commit, job, checkout) if commit else job
    builds_on = _merge_target(job, head)
    if head and not (commit or ci_job or _in_any_ci() or checkout.is_clean()):
        print(
            "Tracked files have uncommitted changes, so this run has no commit and stays out of the history. "
            "--commit HEAD files it anyway.",
            file=sys.stderr,
        )
        job, builds_on = replace(job, commit=None, branch=None), head.sha
    tested, branch = checkout.commit(job.commit), branch or _valid_label(_branch_of(job))
    graph: Json = {}
    for tip in filter(None, [checkout.commit(builds_on), tested]):
        graph |= checkout.parents(tip)
    found = {
        "commit": tested.sha if tested else job.commit,
        "branch": branch,
        # The server keeps these links for ever, so they come from commit objects and are never inferred.
        "ancestors": tested and checkout.ancestors(tested),
        "parents": graph,
        "builds_on": builds_on,
        "replaces": tested and branch and _replaced_commits(ci_job, checkout, branch, tested, graph),
        # A file that a job generates may hold other cases in the next job.
        "suite": suite and _valid_label(checkout.tracked_name(suite)),
        "committed_at": tested and tested.committed_at,
        "pull_request": _valid_label(job.pull_request),
        "build_url": _valid_link(job.url),
        "default_branch": _valid_label(job.default_branch),
    }
    return {key: value for key, value in found.items() if value}


def checked_out_job(folder: Path) -> Job | None:
    """The CI job, if any. It has a pull request only if that is what `folder` holds."""
    checkout = Checkout(folder)
    job = _current_job(checkout)
    return job and _as_checked_out(job, checkout, checkout.commit("HEAD"))


def _as_checked_out(job: Job | None, checkout: Checkout, head: Commit | None) -> Job:
    """Corrects a job by the checkout, which may be of another commit than the one that started the job."""
    if head is None:
        return job or Job()
    if job is None:
        return Job(commit=head.sha, branch=checkout.branch(), default_branch=checkout.default_branch())
    named = checkout.commit(job.commit)
    is_workspace = job.workspace and Path(job.workspace).resolve() == checkout.root
    if (job.commit or job.trial_merge) and not (named or is_workspace or checkout.commit(job.trial_merge)):
        # The folder is in some other repository, such as a submodule.
        return job
    job = replace(job, default_branch=job.default_branch or checkout.default_branch())
    if head.sha == job.trial_merge or (job.pull_request and head.parents[1:] and job.commit in head.parents):
        return replace(job, trial_merge=head.sha)
    if job.commit is None or named == head:
        return replace(job, commit=head.sha)
    local = checkout.branch()
    # The pull request's branch has moved on since the job was queued.
    if job.pull_request and local and local == job.branch != job.target_branch:
        return replace(job, commit=head.sha)
    return replace(job, commit=head.sha, trial_merge=None, branch=local, pull_request=None)


def _with_commit(commit: str, job: Job, checkout: Checkout) -> Job:
    """Applies --commit. Unless it is the job's own commit, the branch and pull request are dropped."""
    tested = checkout.commit(commit)
    sha = tested.sha if tested else commit
    if sha in (job.commit, job.trial_merge):
        return replace(job, commit=sha)
    return replace(job, commit=sha, branch=None, pull_request=None)


def _merge_target(job: Job, head: Commit | None) -> str | None:
    """The commit that a pull request was merged into, if its trial merge is what is checked out."""
    if head is None or head.sha != job.trial_merge or head.sha == job.commit:
        return None
    return next((parent for parent in head.parents if parent != job.commit), None)


def _replaced_commits(
    job: Job | None, checkout: Checkout, branch: str, commit: Commit, graph: Json
) -> list[str]:
    """The commits that a reset or force push removed from the branch.

    In CI the reflog is ignored, since a service moves the branch back to retry an old job.
    """
    if job is None:
        return checkout.dropped_from(branch, commit)
    is_ancestor = any(job.former_tip in parents for parents in graph.values())
    return [job.former_tip] if job.former_tip and job.commit == commit.sha and not is_ancestor else []


def _branch_of(job: Job) -> str | None:
    """The job's branch. A pull request from a fork's `main` becomes `pull/N`, so as not to pass for ours."""
    if job.pull_request and job.branch and job.branch in (job.target_branch, job.default_branch):
        return f"pull/{job.pull_request}"
    return job.branch


def _valid_label(text: str | None) -> str | None:
    """Drops a label for which the server would refuse the whole run."""
    return text if text and text.isprintable() and len(text) <= MAX_NAME_LENGTH else None


def _valid_link(text: str | None) -> str | None:
    return text if text and text.isprintable() and re.fullmatch(r"https?://\S{1,1990}", text) else None


def _current_job(checkout: Checkout) -> Job | None:
    if _variable("GITHUB_ACTIONS"):
        return _github(checkout)
    if _variable("GITLAB_CI"):
        return _gitlab()
    if _variable("BUILDKITE"):
        return _buildkite(checkout)
    if _variable("JENKINS_URL") and (_variable("BUILD_NUMBER") or _variable("GIT_COMMIT")):
        return _jenkins(checkout)
    return None


def _in_any_ci() -> bool:
    return (_variable("CI") or "0").lower() not in ("0", "false")


def _github(checkout: Checkout) -> Job:
    event, reference = _github_event(), _variable("GITHUB_REF") or ""
    server, repository, run = map(_variable, ("GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"))
    numbered = re.match(r"refs/(?:pull/(\d+)/|heads/gh-readonly-queue/.+/pr-(\d+)-)", reference)
    job = Job(
        commit=_sha(_variable("GITHUB_SHA")),
        branch=reference.removeprefix("refs/heads/") if reference.startswith("refs/heads/") else None,
        former_tip=_sha(_json_field(event, "before")) if _json_field(event, "forced") == "True" else None,
        pull_request=(numbered[1] or numbered[2]) if numbered else None,
        default_branch=_json_field(event, "repository", "default_branch"),
        url=server and repository and run and f"{server}/{repository}/actions/runs/{run}",
        workspace=_variable("GITHUB_WORKSPACE"),
    )
    head = _sha(_json_field(event, "pull_request", "head", "sha"))
    runs_on_base = _variable("GITHUB_EVENT_NAME") == "pull_request_target"
    merged = job.branch and not runs_on_base and _json_field(event, "pull_request", "merged") == "True"
    if merged or not (head or reference.startswith("refs/pull/")):
        return job
    merge = None if runs_on_base else job.commit
    if not head and (found := checkout.commit(merge)) and found.parents[1:]:
        head = found.parents[1]
    return replace(
        job,
        commit=head,
        trial_merge=merge,
        branch=_json_field(event, "pull_request", "head", "ref") or _variable("GITHUB_HEAD_REF"),
        pull_request=_json_field(event, "pull_request", "number")
        or _json_field(event, "number")
        or job.pull_request,
        target_branch=_variable("GITHUB_BASE_REF") or _json_field(event, "pull_request", "base", "ref"),
    )


def _github_event() -> Any:
    """The job's event, or None. A container may get the variable without the file that it names."""
    path = _variable("GITHUB_EVENT_PATH")
    try:
        return path and json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        print(f"warning: cannot read GitHub's event file {path}: {error}", file=sys.stderr)
        return None


def _json_field(document: Any, *keys: str) -> str | None:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return str(document) if isinstance(document, str | int) else None


def _gitlab() -> Job:
    # Set only in merged-results pipelines and merge trains, where CI_COMMIT_SHA is the trial merge.
    source, built = _sha(_variable("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA")), _sha(_variable("CI_COMMIT_SHA"))
    reference = None if _variable("CI_COMMIT_TAG") else _variable("CI_COMMIT_REF_NAME")
    return Job(
        commit=source or built,
        trial_merge=built if source else None,
        branch=_variable("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME") or _variable("CI_COMMIT_BRANCH") or reference,
        former_tip=_sha(_variable("CI_COMMIT_BEFORE_SHA")),
        pull_request=_variable("CI_MERGE_REQUEST_IID") or _variable("CI_EXTERNAL_PULL_REQUEST_IID"),
        target_branch=_variable("CI_MERGE_REQUEST_TARGET_BRANCH_NAME"),
        default_branch=_variable("CI_DEFAULT_BRANCH"),
        url=_variable("CI_JOB_URL") or _variable("CI_PIPELINE_URL"),
        workspace=_variable("CI_PROJECT_DIR"),
    )


def _buildkite(checkout: Checkout) -> Job:
    branch = _variable("BUILDKITE_BRANCH")
    job = Job(
        commit=_sha(_variable("BUILDKITE_COMMIT")),
        branch=None if branch == _variable("BUILDKITE_TAG") else branch,
        pull_request=_variable("BUILDKITE_PULL_REQUEST"),
        target_branch=_variable("BUILDKITE_PULL_REQUEST_BASE_BRANCH"),
        default_branch=_variable("BUILDKITE_PIPELINE_DEFAULT_BRANCH"),
        url=_variable("BUILDKITE_BUILD_URL"),
        workspace=_variable("BUILDKITE_BUILD_CHECKOUT_PATH"),
    )
    if not (job.pull_request and _variable("BUILDKITE_PULL_REQUEST_USING_MERGE_REFSPEC")):
        return job
    # BUILDKITE_COMMIT is then GitHub's trial merge. Its second parent is the head that was tested, even if
    # GitHub has not yet merged the newest.
    merge, head = checkout.commit(job.commit or "HEAD"), _sha(_variable("BUILDKITE_PULL_REQUEST_HEAD_COMMIT"))
    if merge and _is_head(merge, checkout):
        return job
    if merge and merge.parents[1:] and merge.sha != head:
        return replace(job, commit=merge.parents[1], trial_merge=merge.sha)
    return replace(job, commit=head, trial_merge=job.commit) if head and head != job.commit else job


def _is_head(commit: Commit, checkout: Checkout) -> bool:
    """Whether the checkout is a merge of this commit, which then is the pull request's own."""
    checked_out = checkout.commit("HEAD")
    return bool(checked_out and commit.sha in checked_out.parents)


def _jenkins(checkout: Checkout) -> Job:
    tracked = re.sub(r"^(refs/heads/|(refs/)?remotes/[^/]+/|origin/)", "", _variable("GIT_BRANCH") or "")
    branch = _variable("CHANGE_BRANCH") or _variable("BRANCH_NAME") or tracked
    is_tag = _variable("TAG_NAME") or branch.startswith(("refs/tags/", "tags/"))
    job = Job(
        commit=_sha(_variable("GIT_COMMIT")),
        branch=None if is_tag else branch,
        pull_request=_variable("CHANGE_ID"),
        target_branch=_variable("CHANGE_TARGET"),
        default_branch=branch if _variable("BRANCH_IS_PRIMARY") else None,
        url=_variable("BUILD_URL"),
        workspace=_variable("WORKSPACE"),
    )
    # Jenkins merges the target into the pull request, and no variable names the head from before that.
    head = checkout.commit("HEAD") if job.pull_request else None
    if head and head.parents[1:] and head.committer == _JENKINS_COMMITTER:
        return replace(job, commit=head.parents[0], trial_merge=head.sha)
    return job


def _variable(name: str) -> str | None:
    """An environment variable, or None if it is empty or "false", as services write what does not apply."""
    value = os.environ.get(name, "").strip()
    return None if value in ("", "false") else value


def _sha(text: str | None) -> str | None:
    """A commit's hash, or None. Services write all zeros for no commit."""
    return text if text and text.strip("0") and re.fullmatch(r"[0-9a-fA-F]{4,64}", text) else None
