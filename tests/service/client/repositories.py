"""Real git repositories."""

import os
import shutil
import subprocess

from tests.conftest import need

COMMITTED_AT = "2024-05-06T07:08:09+00:00"


def git(folder, *arguments, email="test@example.com"):
    need(shutil.which("git"), "these tests need the package git")
    settings = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_COMMITTER_DATE": "2024-05-06T09:08:09+02:00"}
    command = ["git", "-c", "user.name=test", "-c", f"user.email={email}", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit(folder, files):
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add", *files)
    git(folder, "commit", "-m", "A change\n\nparent of nothing")
    return git(folder, "rev-parse", "HEAD")


def graph(folder, parents):
    """Empty commits, each with the parents whose numbers are listed for it. Returns their hashes."""
    git(folder, "init", "--initial-branch=main")
    tree, made = git(folder, "write-tree"), []
    for number, own in enumerate(parents):
        made.append(
            git(folder, "commit-tree", tree, "-m", number, *(y for x in own for y in ("-p", made[x])))
        )
    return made
