"""A git repository with a suite, which `ulpwatch run` posts to a real server."""

import itertools
import json
import re

from typer.testing import CliRunner

from tests.service.client.repositories import commit, git
from tests.service.history.projects import words_of
from ulpwatch.cli.main import build
from ulpwatch.client.ci import detect

_numbers = itertools.count()
_KERNEL_CASE = """
[[cases]]
name = "k"
op = "add"
inputs = { a = { shape = [1000] }, b = { shape = [1000] } }
kernel = { backend = "python", entry = "add", file = "k.py" }
checks = [{ rule = "allclose", rtol = 0, atol = 0.01 }]
"""
_PLAIN_CASE = """
[[cases]]
name = "{}"
device = "python"
actual = {{ values = [{}] }}
expected = {{ values = [1.0] }}
"""
GOOD = "pass"
BROKEN = "out[7] += 1"
CRASH = "raise ValueError('no')"


def suite(k=True, **others):
    """Each of the others passes if its value is 1."""
    return {"suite.toml": _KERNEL_CASE * k + "".join(_PLAIN_CASE.format(*x) for x in others.items())}


def kernel(flaw):
    return {"k.py": f"def add(a, b):\n    out = a + b\n    {flaw}\n    return out\n"}


class Repository:
    """Its cases `k` and `other` pass at its first commit, which has been tested on main."""

    def __init__(self, server, folder):
        self.server, self.folder, self.project = server, folder, f"workflow-{next(_numbers)}"
        folder.mkdir()
        self.first = commit(folder, suite(other=1.0) | kernel(GOOD))
        self.run()

    def git(self, *arguments):
        return git(self.folder, *arguments)

    def commit(self, flaw=None, files=None):
        """With neither, it changes only a note."""
        note = f"note-{next(_numbers)}"
        return commit(self.folder, {note: note, **(kernel(flaw) if flaw else {}), **(files or {})})

    def push(self, flaw=None, files=None, **options):
        self.commit(flaw, files)
        return self.run(**options)

    def command(self, *arguments, env=None):
        """In this process, which saves starting Python each time."""
        settings = {"ULPWATCH_SERVER": self.server.url, "ULPWATCH_TOKEN": self.server.token, "CI": None}
        given = [*map(str, arguments), "--project", self.project]
        return CliRunner().invoke(build(), given, env=settings | (env or {}), catch_exceptions=False)

    def run(self, folder=None, env=None):
        """The exit status under `--gate new`."""
        done = self.command("run", (folder or self.folder) / "suite.toml", "--gate", "new", "--json", env=env)
        self.last = json.loads(done.stdout)
        return done.exit_code

    def report(self, **statuses):
        """Posts results that were judged elsewhere, for a new commit."""
        self.commit()
        cases = [{"name": name, "status": status, "device": "python"} for name, status in statuses.items()]
        run_id = self.server.submit(*cases, project=self.project, **detect(self.folder))
        self.last = {"changes": self.server.get(f"/runs/{run_id}/changes")}

    def listed(self, name):
        return [change["name"] for change in self.last["changes"][name]]

    def mark_as_known(self):
        (failure,) = (result for result in self.last["results"] if result["status"] != "passed")
        body = {"kind": "known_failure", "note": "See the tracker."}
        self.server.api.post(f"/results/{failure['id']}/acknowledgements", json=body).raise_for_status()

    def clone(self, branch, depth):
        target = self.folder.with_name(f"clone-{next(_numbers)}")
        # A clone takes the branch that is checked out here for the default one.
        current = self.git("branch", "--show-current")
        self.git("switch", "main")
        self.git("clone", "--branch", branch, "--depth", depth, self.folder.as_uri(), target)
        self.git("switch", current)
        return target

    def on_github(self, folder, name, reference, **event):
        """The variables of a job that has `folder` checked out."""
        path = self.folder.with_name("event.json")
        path.write_text(json.dumps({"repository": {"default_branch": "main"}, **event}))
        sha = git(folder, "rev-parse", "HEAD")
        values = {"ACTIONS": "true", "EVENT_NAME": name, "EVENT_PATH": path, "SHA": sha, "REF": reference}
        return {f"GITHUB_{key}": str(value) for key, value in values.items()}

    def run_trial_merge(self, branch):
        """As GitHub checks out a pull request by default: merged into main, with a depth of 1."""
        self.git("switch", "-C", "trial", "main")
        self.git("merge", "--no-ff", branch)
        self.git("switch", branch)
        folder, head = self.clone("trial", 1), {"sha": self.git("rev-parse", branch), "ref": branch}
        request = {"number": 7, "head": head, "base": {"ref": "main"}}
        return self.run(
            folder, self.on_github(folder, "pull_request", "refs/pull/7/merge", pull_request=request)
        )

    def page(self, path="", **query):
        return words_of(self.server.api.get(f"{self.server.url}/projects/{self.project}{path}", params=query))

    def run_page(self, run_id):
        return words_of(self.server.api.get(f"{self.server.url}/runs/{run_id}"))

    def health(self, **query):
        """The health line's verdict, and the badge."""
        badge = words_of(self.server.api.get(f"/projects/{self.project}/badge.svg", params=query))
        verdict = re.search(r"\b((?:is|has) [a-z ]+) (?:at|in run) \w+:", self.page(**query))[1]
        return verdict, badge.rpartition("ulpwatch")[2]

    def history(self, **query):
        return self.server.get(f"/projects/{self.project}/history", case="k", **query)
