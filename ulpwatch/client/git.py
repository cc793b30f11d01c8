"""What git knows about a folder. Without git, or outside a repository, it knows nothing."""

import os
import re
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ulpwatch.limits import MAX_COMMITS_LISTED

ANCESTORS_SENT = 1000
_TIMEOUT_S = 60
COMMON_DEFAULT_BRANCHES = ("main", "master", "trunk", "develop")
# Only read: take no lock, and let no partial clone go to the network for an unknown commit.
_SETTINGS = {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
_YEAR_9000 = 221_845_392_000


@dataclass(frozen=True)
class Commit:
    sha: str
    parents: list[str]
    committer: str
    committed_at: str | None


class Checkout:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Why git declined a repository that is there, as it does one that belongs to another user.
        self.refusal: str | None = None
        top = self._ask("rev-parse", "--show-toplevel")
        self.root = Path(top) if top else None

    def commit(self, name: str | None) -> Commit | None:
        """Reads the object itself: at the edge of a shallow clone, nothing else still names the parents."""
        if not (self.root and name and name.isprintable()) or name.startswith(("-", "^")):
            return None
        sha = self._ask("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")
        stored = sha and self._ask("cat-file", "commit", sha)
        if not (sha and stored):
            return None
        headers = [line.partition(" ") for line in stored.partition("\n\n")[0].split("\n")]
        signed = next((value for key, _, value in headers if key == "committer"), "")
        committer, _, when = signed.rpartition("> ")
        parents = [value for key, _, value in headers if key == "parent"]
        return Commit(sha, parents, committer.rpartition("<")[2], _moment(when.partition(" ")[0]))

    def ancestors(self, commit: Commit) -> list[str]:
        """First parents, nearest first."""
        listed = self._ask("rev-list", "--first-parent", f"--max-count={ANCESTORS_SENT}", commit.sha, "--")
        chain = (listed or commit.sha).split()
        oldest = self.commit(chain[-1])
        return chain[1:] + (oldest.parents[:1] if oldest else [])

    def parents(self, commit: Commit) -> dict[str, list[str]]:
        """All those of a commit and of its newest ancestors. The raw form keeps them at a shallow edge."""
        listed = self._ask("rev-list", "--pretty=raw", f"--max-count={ANCESTORS_SENT}", commit.sha, "--")
        found = re.findall(r"^commit (\w+).*\ntree \w+\n((?:parent \w+\n)*)", listed or "", re.MULTILINE)
        graph = {sha: lines.split()[1::2] for sha, lines in found}
        return {sha: parents for sha, parents in graph.items() if len(parents) <= MAX_COMMITS_LISTED}

    def dropped_from(self, branch: str, commit: Commit) -> list[str]:
        """The commits that resets and force pushes took from a branch, by its reflogs here and for origin."""
        references = f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"
        newest = "rev-list", "--ignore-missing", f"--max-count={MAX_COMMITS_LISTED}"
        former = [sha for name in references for sha in (self._ask(*newest, "-g", name, "--") or "").split()]
        return (self._ask(*newest, *former, "--not", commit.sha, *references, "--") or "").split()

    def tracked_name(self, file: str) -> str | None:
        """The path from the root of a file in this folder, if git tracks it."""
        listed = self.root and self._ask("--literal-pathspecs", "ls-files", "-z", "--full-name", "--", file)
        return (listed or "").partition("\0")[0] or None

    def branch(self) -> str | None:
        return self._target_of("HEAD", "refs/heads/")

    def default_branch(self) -> str | None:
        """Only a clone has origin's HEAD. Without one, a server would take a first feature branch for it."""
        if stated := self._target_of("refs/remotes/origin/HEAD", "refs/remotes/origin/"):
            return stated
        wanted = [
            f"refs/{place}/{name}"
            for place in ("heads", "remotes/origin")
            for name in COMMON_DEFAULT_BRANCHES
        ]
        listed = self.root and self._ask("for-each-ref", "--format=%(refname)", *wanted)
        names = {name.rpartition("/")[2] for name in (listed or "").split() if name in wanted}
        return names.pop() if len(names) == 1 and self.branch() not in COMMON_DEFAULT_BRANCHES else None

    def is_clean(self) -> bool:
        return self._ask("status", "--porcelain", "--untracked-files=no") == ""

    def _target_of(self, reference: str, prefix: str) -> str | None:
        target = self.root and self._ask("symbolic-ref", "--quiet", reference)
        return target.removeprefix(prefix) if target else None

    def _ask(self, *arguments: str) -> str | None:
        try:
            done = subprocess.run(
                ["git", "--no-replace-objects", *arguments],
                cwd=self._folder,
                env={**os.environ, **_SETTINGS},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        if b"safe.directory" in done.stderr:
            self.refusal = " ".join(os.fsdecode(done.stderr).removeprefix("fatal: ").split())
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def _moment(seconds: str) -> str | None:
    if not (seconds.isdecimal() and int(seconds) < _YEAR_9000):
        return None
    return datetime.fromtimestamp(int(seconds), UTC).isoformat()
