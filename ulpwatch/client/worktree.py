"""A temporary git worktree, in which old commits are built without touching the user's checkout."""

import os
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ulpwatch.errors import InputError


class Worktree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def switch(self, commit: str) -> None:
        """Also deletes what the last build left, since a stale binary would get the wrong commit blamed."""
        _git(self.root, "checkout", "--quiet", "--force", "--detach", commit)
        _git(self.root, "clean", "-ffdxq")

    def merge_base(self, first: str, second: str) -> str | None:
        with suppress(InputError):
            return _git(self.root, "merge-base", first, second).strip()
        return None

    def suspects(self, bad: str, good: Collection[str]) -> list[str]:
        """The ancestors of `bad` that are of no good commit. The first divides them most evenly."""
        listed = _git(self.root, "rev-list", "--bisect-all", bad, "--not", *good, "--")
        return [line.split()[0] for line in listed.splitlines() if not line.startswith(bad)]

    def first_parents(self, branch: str) -> set[str]:
        """The commits at which a branch has stood, here or on origin."""
        tips = f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"
        return set(_git(self.root, "rev-list", "--first-parent", "--ignore-missing", *tips, "--").split())

    def describe(self, commit: str) -> str:
        return _git(self.root, "log", "-1", "--no-show-signature", "--format=%h %s", commit, "--").strip()


@contextmanager
def temporary_worktree(repository: Path, commit: str) -> Iterator[Worktree]:
    with tempfile.TemporaryDirectory(prefix="ulpwatch-bisect-") as folder:
        root = Path(folder).resolve() / repository.name
        _git(repository, "worktree", "add", "--quiet", "--detach", str(root), commit)
        try:
            yield Worktree(root)
        finally:
            _git(repository, "worktree", "remove", "--force", "--force", str(root))


def _git(folder: Path, *arguments: str) -> str:
    # The user's hooks are for their own checkout. So are GIT_DIR and its like, which a hook or an alias sets.
    own = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    done = subprocess.run(
        ["git", "-c", f"core.hooksPath={os.devnull}", "-c", "submodule.recurse=false", *arguments],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name not in own},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise InputError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout
