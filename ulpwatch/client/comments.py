"""Keeps a comment up to date on the job's pull request at GitHub, or its merge request at GitLab."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from ulpwatch.client.ci import Job, checked_out_job
from ulpwatch.client.ci_reports import comment_text
from ulpwatch.client.http import retry_after_s
from ulpwatch.client.run_summary import kinds_of_change
from ulpwatch.jsonable import Json

# GitHub's limit. GitLab's is a million, but nobody reads that far.
_MAX_BYTES = 65_536
_PAGE_SIZE = 100
_MOST_REDIRECTS = 5
_LONGEST_WAIT_S = 120
# What GitHub asks for where a rate limit names no time.
_DEFAULT_WAIT_S = 60


class CommentError(Exception):
    """No comment was written. That never changes a run's verdict."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class _Thread:
    """The addresses of one request's comments."""

    service: str
    # Says whose the token is.
    user: str
    comments: str
    # A comment's address is this, followed by its id.
    edits: str
    edit_method: str
    headers: dict[str, str]
    permission: str


class _Comment(NamedTuple):
    id: int
    body: str
    author: Json


def update_comment(finished: Json, gate: str, key: str) -> None:
    """`key` tells this job's comment from those of other suites and devices. A push gets no comment."""
    job = checked_out_job(Path())
    if job and not job.pull_request:
        return
    thread, marker = _thread(job), f"<!-- ulpwatch {key} -->"
    # A job that ends early leaves the comment as it was, and an old job may be run again.
    footer = f"\nAt `{job.commit[:10]}`.\n" if job and job.commit else ""
    text = marker + comment_text(finished, gate, _MAX_BYTES - len(marker + footer)) + footer
    with closing(_Api(thread)) as api:
        # Only at the start, since a reply may quote it.
        for comment in api.own([x for x in api.comments() if x.body.startswith(marker)]):
            try:
                if comment.body.strip() != text.strip():
                    api.call(thread.edit_method, f"{thread.edits}/{comment.id}", json={"body": text})
                return
            except CommentError as error:
                # It has just been deleted, or is somebody else's.
                if error.status not in (403, 404):
                    raise
        if _has_news(finished):
            api.call("POST", thread.comments, json={"body": text})


def _has_news(finished: Json) -> bool:
    if not (changes := finished["changes"]):
        return bool(finished["status"] != "passed")
    return changes["gate"]["new"] != "passed" or bool(
        set(kinds_of_change(changes)) - {"added", "still_failing"}
    )


def _thread(job: Job | None) -> _Thread:
    get = os.environ.get
    if job and get("GITHUB_ACTIONS"):
        api = get("GITHUB_API_URL") or "https://api.github.com"
        base = f"{api}/repos/{get('GITHUB_REPOSITORY')}/issues"
        headers = {
            "Authorization": f"Bearer {_token('GITHUB_TOKEN')}",
            "Accept": "application/vnd.github+json",
        }
        permission = "`pull-requests: write`, which a fork's pull request does not get"
        comments = f"{base}/{job.pull_request}/comments"
        return _Thread("GitHub", f"{api}/user", comments, f"{base}/comments", "PATCH", headers, permission)
    if job and (number := get("CI_MERGE_REQUEST_IID")):
        # A fork's pipeline has a project of its own.
        project = get("CI_MERGE_REQUEST_PROJECT_ID") or get("CI_PROJECT_ID")
        api, headers = get("CI_API_V4_URL", ""), {"PRIVATE-TOKEN": _token("GITLAB_TOKEN")}
        notes = f"{api}/projects/{project}/merge_requests/{number}/notes"
        return _Thread("GitLab", f"{api}/user", notes, notes, "PUT", headers, "the scope `api`")
    raise CommentError("this is no job of GitHub Actions, nor a merge request's at GitLab")


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise CommentError(f"{variable} holds no token")
    return token


class _Api:
    def __init__(self, thread: _Thread) -> None:
        self._thread, self._waited_s = thread, 0.0
        try:
            self._http = httpx.Client(headers=thread.headers, timeout=30)
        # From the variables that name a proxy or certificates.
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise CommentError(f"cannot reach {thread.service}: {error}") from None

    def close(self) -> None:
        self._http.close()

    def comments(self) -> Iterator[_Comment]:
        # By number, so that the token never follows a link to another host.
        for page in count(1):
            response = self.call("GET", self._thread.comments, params={"per_page": _PAGE_SIZE, "page": page})
            try:
                listed = [
                    _Comment(int(x["id"]), str(x.get("body")), dict(x.get("user") or x.get("author") or {}))
                    for x in response.json()
                ]
            except (ValueError, TypeError, KeyError):
                raise CommentError(f"{self._thread.service} gave no list of comments") from None
            yield from listed
            if not (listed and ("next" in response.links or response.headers.get("X-Next-Page"))):
                return

    def own(self, comments: list[_Comment]) -> list[_Comment]:
        """Newest first. A token may edit other people's comments, which they could then rewrite."""
        comments = sorted(comments, key=lambda comment: -comment.id)
        try:
            user = comments and self.call("GET", self._thread.user).json()["id"]
        except (ValueError, TypeError, KeyError):
            raise CommentError(f"{self._thread.service} did not say whose the token is") from None
        except CommentError as error:
            if error.status not in (403, 404):
                raise
            # GitHub does not answer this for an app's token, such as a job's, which writes as a bot.
            return [x for x in comments if x.author.get("type") != "User"]
        return [x for x in comments if x.author.get("id", user) == user]

    def call(self, method: str, url: str, **options: Any) -> httpx.Response:
        """Waits out a rate limit. Nothing else is repeated, since that could write a second comment."""
        service = self._thread.service
        while True:
            try:
                response = self._send(method, url, options)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise CommentError(f"cannot reach {service}: {error}") from None
            if response.is_success:
                return response
            if not (wait_s := _rate_limit_s(response)):
                break
            self._waited_s += wait_s
            if self._waited_s > _LONGEST_WAIT_S:
                raise CommentError(f"{service}'s rate limit asks for a wait of {wait_s:,.0f} s")
            time.sleep(wait_s)
        status = response.status_code
        hint = f". The token needs {self._thread.permission}" if status in (401, 403, 404) else ""
        raise CommentError(f"{service} answered {status}{hint}", status)

    def _send(self, method: str, url: str, options: Json) -> httpx.Response:
        """Follows a renamed repository. httpx would turn a POST into a GET, and send GitLab's token on."""
        response = self._http.request(method, url, **options)
        for _ in range(_MOST_REDIRECTS):
            here = response.url
            there = response.next_request and response.next_request.url
            if not there or (there.scheme, there.netloc) != (here.scheme, here.netloc):
                break
            response = self._http.request(method, there, json=options.get("json"))
        return response


def _rate_limit_s(response: httpx.Response) -> float:
    """The wait that a rate limit asks for, or 0. GitHub answers 403 for some of them."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return 0
    if "Retry-After" in headers:
        return max(retry_after_s(response), 1)
    for prefix in ("X-RateLimit", "RateLimit"):
        if (
            headers.get(f"{prefix}-Remaining") == "0"
            and (reset := headers.get(f"{prefix}-Reset", "")).isdecimal()
        ):
            return max(int(reset) - time.time(), 1)
    return _DEFAULT_WAIT_S if response.status_code == 429 or "rate limit" in response.text else 0
