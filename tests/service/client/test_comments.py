"""`--comment`, against stand-ins for GitHub's issue comments and GitLab's notes.

They follow GitHub's OpenAPI description (@octokit/openapi 24.0.0) and its guide to rate limits and
redirects, and GitLab's page on the Notes API.
"""

import json
import os
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import yaml

from tests.server import ROOT, ULPWATCH
from tests.service.client.repositories import commit, git
from ulpwatch.client import comments
from ulpwatch.client.comments import CommentError, update_comment
from ulpwatch.client.run_summary import CHANGE_TITLES

ROUTES = {
    "github": (
        "/repos/o/r/issues/7/comments",
        "PATCH /repos/o/r/issues/comments",
        "Authorization",
        "Bearer t",
    ),
    "gitlab": (
        "/projects/3/merge_requests/7/notes",
        "PUT /projects/3/merge_requests/7/notes",
        "PRIVATE-TOKEN",
        "t",
    ),
}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        forge, url = self.server, urlsplit(self.path)
        listing, editing, header, token = ROUTES[forge.kind]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}").get("body", "")
        if forge.refusals:
            return self.reply(*forge.refusals.pop(0))
        if self.headers.get(header) != token:
            return self.reply(401)
        is_github = forge.kind == "github"
        if url.path == "/user":
            # GitHub's route is not open to apps, and a job's token is an app's.
            return self.reply(403) if is_github and forge.is_app else self.reply(200, {}, {"id": 1})
        if forge.moved and not url.path.startswith("/moved"):
            return self.reply(301 if self.command == "GET" else 307, {"Location": forge.moved + self.path})
        url = url._replace(path=url.path.removeprefix("/moved"))
        if (self.command, url.path) == ("GET", listing):
            query = dict(parse_qsl(url.query))
            size, page = (
                min(int(query.get("per_page", 30 if is_github else 20)), 100),
                int(query.get("page", 1)),
            )
            link = f'<{forge.url}{listing}?per_page={size}&page={page + 1}>; rel="next"'
            more = {"Link": link} if is_github else {"X-Next-Page": page + 1}
            # GitHub lists the oldest first, and GitLab the newest.
            items = [self.comment(key) for key in sorted(forge.comments, reverse=not is_github)]
            return self.reply(
                200, more if len(items) > page * size else {}, items[(page - 1) * size :][:size]
            )
        edited = re.fullmatch(rf"{editing}/(\d+)", f"{self.command} {url.path}")
        if not (edited or (self.command, url.path) == ("POST", listing)):
            return self.reply(404)
        key = int(edited[1]) if edited else len(forge.comments) + 1
        # GitHub lets whoever may write edit anybody's comment.
        if forge.is_read_only or (key in forge.others and not is_github):
            return self.reply(403)
        if len(body) > (65_536 if is_github else 1_000_000):
            return self.reply(422)
        forge.comments[key], forge.writes = body, forge.writes + 1
        return self.reply(200 if edited else 201, {}, self.comment(key))

    do_GET = do_POST = do_PATCH = do_PUT = answer  # noqa: N815

    def comment(self, key):
        forge = self.server
        author = {"id": 2 if key in forge.others else 1}
        kind = "Bot" if forge.is_app and key not in forge.others else "User"
        by = {"user": author | {"type": kind}} if forge.kind == "github" else {"author": author}
        return {"id": key, "body": forge.comments[key], **by}

    def reply(self, status, headers=(), document=None):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(params=ROUTES)
def forge(request, monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            kind=request.param, comments={}, others=[], refusals=[], is_read_only=False, writes=0
        )
        url = f"http://127.0.0.1:{server.server_port}"
        vars(server).update(url=url, is_app=True, moved=None)
        variables = {
            "github": f"GITHUB_ACTIONS=true GITHUB_REF=refs/pull/7/merge GITHUB_REPOSITORY=o/r "
            f"GITHUB_API_URL={url}",
            "gitlab": f"GITLAB_CI=true CI_MERGE_REQUEST_IID=7 CI_MERGE_REQUEST_PROJECT_ID=3 "
            f"CI_API_V4_URL={url}",
        }
        for pair in (*variables[request.param].split(), f"{request.param.upper()}_TOKEN=t", "no_proxy=*"):
            monkeypatch.setenv(*pair.split("="))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def finished(kind=None, names=("gemm",)):
    status = "error" if kind in ("new_failures", "still_failing") else "passed"
    error = {"kind": "crash", "message": "SIGSEGV @everyone" + "é" * 400} if status == "error" else None
    results = [
        {"name": name, "device": "gpu", "status": status, "error": error, "report": None, "note": None}
        | {"url": "http://ulpwatch.test/results/1", "message": "Changed.", "acknowledgement": None}
        for name in names
    ]
    changes = {key: results if key == kind else [] for key in CHANGE_TITLES}
    changes |= {"gate": {"new": "error" if kind == "new_failures" else "passed"}}
    changes["baseline"] = {"commit": "abc", "branch": "main", "url": "http://ulpwatch.test/runs/1"}
    return {"status": status, "results": results, "changes": changes}


def test_one_comment_follows_the_request_and_is_silent_until_there_is_news(forge):
    for quiet in (None, "added", "still_failing"):
        update_comment(finished(quiet), "new", "a")
    assert forge.comments == {}
    forge.comments |= dict.fromkeys(range(1, 121), "> <!-- ulpwatch a --> quoted")
    for _ in range(2):
        update_comment(finished("new_failures"), "new", "a")
    assert (len(forge.comments), forge.writes) == (121, 1)
    assert (
        "[`gemm`](http://ulpwatch.test/results/1) on `gpu`: crash: SIGSEGV \\@\u200beveryone"
        in forge.comments[121]
    )
    update_comment(finished("drifted"), "new", "another job")
    update_comment(finished(), "new", "a")
    assert ("passed: 1 passed" in forge.comments[121], "Drifted" in forge.comments[122]) == (True, True)


@pytest.mark.parametrize("is_app", [True, False])
def test_a_long_comment_is_cut_and_somebody_elses_is_left(forge, is_app):
    forge.comments[1], forge.others, forge.is_app = "<!-- ulpwatch a -->", [1], is_app
    update_comment(finished("new_failures", [f"{n}{'界' * 290}" for n in range(60)]), "new", "a")
    assert forge.comments[2].endswith("The rest does not fit.\n")
    update_comment(finished(), "new", "a")
    assert (forge.comments[1], "1 passed" in forge.comments[2]) == ("<!-- ulpwatch a -->", True)


def test_a_redirect_is_followed_but_the_token_stays_with_its_host(forge):
    forge.moved = f"{forge.url}/moved"
    for kind in ("new_failures", "fixed"):
        update_comment(finished(kind), "new", "a")
    assert (len(forge.comments), forge.writes) == (1, 2)
    # The same stand-in, under another name.
    forge.moved = forge.moved.replace("127.0.0.1", "localhost")
    with pytest.raises(CommentError, match="answered 301"):
        update_comment(finished("drifted"), "new", "a")


def test_missing_certificates_are_only_a_reason_for_no_comment(forge, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(CommentError, match="cannot reach"):
        update_comment(finished("fixed"), "new", "a")


@pytest.mark.parametrize("forge", ["github"], indirect=True)
def test_a_comment_names_its_commit_and_a_run_of_the_target_branch_writes_none(forge, monkeypatch, tmp_path):
    base, head = commit(tmp_path, {"a": "1"}), commit(tmp_path, {"a": "2"})
    (tmp_path / "event").write_text(json.dumps({"pull_request": {"number": 7, "head": {"sha": head}}}))
    variables = {
        "EVENT_NAME": "pull_request_target",
        "EVENT_PATH": "event",
        "REF": "refs/heads/main",
        "SHA": base,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    update_comment(finished("new_failures"), "new", "a")
    git(tmp_path, "checkout", "--detach", base)
    update_comment(finished(), "new", "a")
    assert (forge.writes, forge.comments[1].endswith(f"At `{head[:10]}`.\n")) == (1, True)


def test_a_short_rate_limit_is_waited_out(forge, monkeypatch):
    waits = []
    monkeypatch.setattr(comments, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    spent = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 30}
    forge.refusals = [(429, {"Retry-After": 3}), (403, spent), (403, {}, {"message": "secondary rate limit"})]
    update_comment(finished("fixed"), "new", "a")
    assert (waits, len(forge.comments)) == (pytest.approx([3, 30, 60], abs=5), 1)
    forge.refusals = [(429, {"Retry-After": 3600})]
    with pytest.raises(CommentError, match="a wait of 3,600 s"):
        update_comment(finished("fixed"), "new", "a")


@pytest.mark.parametrize("forge", ["github"], indirect=True)
@pytest.mark.parametrize("is_fork", [False, True])
def test_the_action_comments_and_a_missing_permission_leaves_the_gate_alone(forge, tmp_path, is_fork):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: x.get("default") for name, x in action["inputs"].items()}
    inputs |= {"suite": "-a $(suite).toml", "github-token": "t"}
    (tmp_path / inputs["suite"]).write_text(
        '[[cases]]\nname = "a"\nactual.values = [2]\nexpected.values = [1]'
    )
    # In place of the first step. test_packaging.py installs the client.
    (tmp_path / "ulpwatch/bin").mkdir(parents=True)
    (tmp_path / "ulpwatch/bin/ulpwatch").symlink_to(ULPWATCH)
    step = action["runs"]["steps"][1]
    variables = {name: inputs[re.search(r"inputs\.(\S+)", x)[1]] for name, x in step["env"].items()}
    forge.is_read_only = is_fork
    environment = os.environ | variables | {"RUNNER_TEMP": str(tmp_path)}
    done = subprocess.run(["bash", "-ec", step["run"]], env=environment, capture_output=True, text=True)
    assert (done.returncode, len(forge.comments)) == (1, 0 if is_fork else 1), done.stderr
    assert (
        "no comment: GitHub answered 403. The token needs `pull-requests: write`" in done.stderr
    ) == is_fork
    # The job's own server is not dropped for want of an input.
    environment["ULPWATCH_SERVER"] = forge.url
    done = subprocess.run(["bash", "-ec", step["run"]], env=environment, capture_output=True, text=True)
    assert "a server needs a project" in done.stderr
