"""Reads commits and branches from git. Without git, or outside a repository, every answer is empty."""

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
# Take no locks, and keep a partial clone from fetching an unknown commit over the network.
_GIT_ENVIRONMENT = {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
_YEAR_9000 = 221_845_392_000


@dataclass(frozen=True)
class Commit:
    sha: str
    parents: list[str]
    committer: str
    committed_at: str | None


class Checkout:
    """The git repository around a folder. `root` is None if there is none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # git's message if it refuses to read the repository, as it does when another user owns it.
        self.refusal: str | None = None
        top = self._git("rev-parse", "--show-toplevel")
        self.root = Path(top) if top else None

    def commit(self, name: str | None) -> Commit | None:
        """Looks up a commit. It reads the raw object, which names the parents even in a shallow clone."""
        if not (self.root and name and name.isprintable()) or name.startswith(("-", "^")):
            return None
        sha = self._git("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")
        stored = sha and self._git("cat-file", "commit", sha)
        if not (sha and stored):
            return None
        headers = [line.partition(" ") for line in stored.partition("\n\n")[0].split("\n")]
        signature = next((value for key, _, value in headers if key == "committer"), "")
        committer, _, when = signature.rpartition("> ")
        parents = [value for key, _, value in headers if key == "parent"]
        return Commit(sha, parents, committer.rpartition("<")[2], _iso_time(when.partition(" ")[0]))

    def ancestors(self, commit: Commit) -> list[str]:
        """First parents, nearest first."""
        listed = self._git("rev-list", "--first-parent", f"--max-count={ANCESTORS_SENT}", commit.sha, "--")
        chain = (listed or commit.sha).split()
        oldest = self.commit(chain[-1])
        return chain[1:] + (oldest.parents[:1] if oldest else [])

    def parents(self, commit: Commit) -> dict[str, list[str]]:
        """Maps a commit and its newest ancestors to their parents, even at the edge of a shallow clone."""
        listed = self._git("rev-list", "--pretty=raw", f"--max-count={ANCESTORS_SENT}", commit.sha, "--")
        found = re.findall(r"^commit (\w+).*\ntree \w+\n((?:parent \w+\n)*)", listed or "", re.MULTILINE)
        graph = {sha: lines.split()[1::2] for sha, lines in found}
        return {sha: parents for sha, parents in graph.items() if len(parents) <= MAX_COMMITS_LISTED}

    def dropped_from(self, branch: str, commit: Commit) -> list[str]:
        """The commits that resets and force pushes removed from a branch, by its local and origin reflogs."""
        references = f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"
        newest = "rev-list", "--ignore-missing", f"--max-count={MAX_COMMITS_LISTED}"
        former = [sha for name in references for sha in (self._git(*newest, "-g", name, "--") or "").split()]
        return (self._git(*newest, *former, "--not", commit.sha, *references, "--") or "").split()

    def tracked_name(self, file: str) -> str | None:
        """The path from the root of a file in this folder, if git tracks it."""
        listed = self.root and self._git("--literal-pathspecs", "ls-files", "-z", "--full-name", "--", file)
        return (listed or "").partition("\0")[0] or None

    def branch(self) -> str | None:
        return self._symbolic_ref("HEAD", "refs/heads/")

    def default_branch(self) -> str | None:
        """The branch of origin's HEAD, or else a guess from the common names.

        Without one, a server would take the first feature branch that it sees for the default.
        """
        if stated := self._symbolic_ref("refs/remotes/origin/HEAD", "refs/remotes/origin/"):
            return stated
        wanted = [
            f"refs/{place}/{name}"
            for place in ("heads", "remotes/origin")
            for name in COMMON_DEFAULT_BRANCHES
        ]
        listed = self.root and self._git("for-each-ref", "--format=%(refname)", *wanted)
        names = {name.rpartition("/")[2] for name in (listed or "").split() if name in wanted}
        return names.pop() if len(names) == 1 and self.branch() not in COMMON_DEFAULT_BRANCHES else None

    def is_clean(self) -> bool:
        return self._git("status", "--porcelain", "--untracked-files=no") == ""

    def _symbolic_ref(self, reference: str, prefix: str) -> str | None:
        target = self.root and self._git("symbolic-ref", "--quiet", reference)
        return target.removeprefix(prefix) if target else None

    def _git(self, *arguments: str) -> str | None:
        try:
            done = subprocess.run(
                ["git", "--no-replace-objects", *arguments],
                cwd=self._folder,
                env={**os.environ, **_GIT_ENVIRONMENT},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        if b"safe.directory" in done.stderr:
            self.refusal = " ".join(os.fsdecode(done.stderr).removeprefix("fatal: ").split())
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def _iso_time(seconds: str) -> str | None:
    if not (seconds.isdecimal() and int(seconds) < _YEAR_9000):
        return None
    return datetime.fromtimestamp(int(seconds), UTC).isoformat()
