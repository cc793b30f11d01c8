"""A temporary git worktree, in which old commits are built without touching the user's checkout."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ulpwatch.errors import InputError


class Worktree:
    def __init__(self, root: Path, repository: Path) -> None:
        self.root, self.repository = root, repository

    def switch(self, commit: str) -> None:
        """Also deletes what the last build left, since a stale binary would get the wrong commit blamed."""
        # git neither cleans a submodule nor moves it.
        for path in _submodules(self.root):
            if (self.root / path).is_dir():
                shutil.rmtree(self.root / path)
        _git(self.root, "checkout", "--quiet", "--force", "--detach", commit)
        _git(self.root, "clean", "-ffdxq")
        _copy_submodules(self.repository, self.root)

    def merge_base(self, first: str, second: str) -> str | None:
        with suppress(InputError):
            return _git(self.root, "merge-base", first, second).strip()
        return None

    def between(self, good: Collection[str], bad: str) -> list[str]:
        """`bad` and its ancestors that are of no good commit, each before its parents."""
        return self._listed("--topo-order", bad, good)

    def suspects(self, bad: str, good: Collection[str]) -> list[str]:
        """The same without `bad`. The first divides them most evenly."""
        return [commit for commit in self._listed("--bisect-all", bad, good) if commit != bad]

    def descendants(self, commit: str, tip: str) -> set[str]:
        return set(self._listed("--ancestry-path", tip, [commit]))

    def parents(self, commits: Collection[str]) -> list[str]:
        return _git(self.root, "rev-parse", *(f"{commit}^@" for commit in commits)).split()

    def first_parents(self, branch: str) -> set[str]:
        """The commits at which a branch has stood, here or on origin."""
        tips = f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"
        return set(_git(self.root, "rev-list", "--first-parent", "--ignore-missing", *tips, "--").split())

    def describe(self, commit: str) -> str:
        return _git(self.root, "log", "-1", "--no-show-signature", "--format=%h %s", commit, "--").strip()

    def _listed(self, option: str, tip: str, excluded: Collection[str]) -> list[str]:
        lines = "".join(f"^{commit}\n" for commit in excluded)
        listed = _git(self.root, "rev-list", option, tip, "--stdin", "--", given=lines)
        return [line.split()[0] for line in listed.splitlines()]


@contextmanager
def temporary_worktree(repository: Path, commit: str) -> Iterator[Worktree]:
    with tempfile.TemporaryDirectory(prefix="ulpwatch-bisect-") as folder:
        root = Path(folder).resolve() / repository.name
        _git(repository, "worktree", "add", "--quiet", "--detach", str(root), commit)
        try:
            yield Worktree(root, repository)
        finally:
            _git(repository, "worktree", "remove", "--force", "--force", str(root))


def environment() -> dict[str, str]:
    """Without the variables with which a hook or an alias points git at the user's checkout."""
    own = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    return {name: value for name, value in os.environ.items() if name not in own}


def _submodules(root: Path) -> dict[str, str]:
    """Each one's commit, by its path."""
    entries = (entry.partition("\t") for entry in _git(root, "ls-files", "--stage", "-z").split("\0"))
    return {path: details.split()[1] for details, _, path in entries if details.startswith("160000 ")}


def _copy_submodules(source: Path, root: Path) -> None:
    """From the user's own clones, so that nothing is fetched. One that they lack is left to the build."""
    for path, commit in _submodules(root).items():
        if (source / path / ".git").exists():
            try:
                _git(root, "clone", "--quiet", "--shared", "--no-checkout", "--", str(source / path), path)
                _git(root / path, "checkout", "--quiet", "--detach", commit)
            except InputError:
                shutil.rmtree(root / path, ignore_errors=True)
            else:
                _copy_submodules(source / path, root / path)


def _git(folder: Path, *arguments: str, given: str = "") -> str:
    # The user's hooks are for their own checkout.
    done = subprocess.run(
        ["git", "-c", f"core.hooksPath={os.devnull}", "-c", "submodule.recurse=false", *arguments],
        cwd=folder,
        env=environment(),
        input=given,
        capture_output=True,
        text=True,
        errors="surrogateescape",
    )
    if done.returncode:
        raise InputError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout
