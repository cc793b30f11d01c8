"""Measures, copies and deletes a folder that a kernel may be changing, without following links or FIFOs."""

import contextlib
import errno
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ulpwatch.errors import NoVerdictError
from ulpwatch.processes import DELETE_FOLDER

MAX_ENTRIES = 10_000
MAX_DEPTH = 32
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CHUNK_BYTES = 2**20


class _Entry(NamedTuple):
    # A descriptor of the folder that it is in.
    parent: int
    relative: Path
    status: os.stat_result


def folder_bytes(folder: Path) -> int:
    """The size of a folder's contents, counting holes in sparse files and space that is only reserved."""
    return sum(max(entry.status.st_size, 512 * entry.status.st_blocks) for entry in _entries(folder))


def copy_folder(source: Path, target: Path) -> None:
    """Replaces `target` with a copy of `source`. Links stay links, and special files are left out."""
    delete_folder(target)
    target.mkdir()
    for entry in _entries(source):
        mode, copy = entry.status.st_mode, target / entry.relative
        if stat.S_ISDIR(mode):
            copy.mkdir()
        elif stat.S_ISLNK(mode):
            copy.symlink_to(os.readlink(entry.relative.name, dir_fd=entry.parent))
        elif stat.S_ISREG(mode):
            _copy_file(entry, copy)


def delete_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        if os.path.lexists(folder):
            subprocess.run(["/bin/sh", "-c", DELETE_FOLDER, "sh", folder], capture_output=True, check=False)


def _copy_file(entry: _Entry, copy: Path) -> None:
    with _opened(entry.relative.name, 0, entry.parent) as source, copy.open("xb") as target:
        left = entry.status.st_size if stat.S_ISREG(os.fstat(source).st_mode) else 0
        while left and (data := os.read(source, min(left, _CHUNK_BYTES))):
            left -= target.write(data)
        os.fchmod(target.fileno(), 0o600 | entry.status.st_mode & 0o100)


def _entries(folder: Path) -> Iterator[_Entry]:
    with _opened(str(folder), os.O_DIRECTORY, None) as top:
        for count, entry in enumerate(_walk(top, Path()), 1):
            if count > MAX_ENTRIES or len(entry.relative.parts) > MAX_DEPTH:
                limit = f"{MAX_ENTRIES:,} files, {MAX_DEPTH} folders deep"
                raise NoVerdictError("crash", f"the kernel's folder passed the limit of {limit}")
            yield entry


def _walk(parent: int, relative: Path) -> Iterator[_Entry]:
    with os.scandir(parent) as found:
        for item in found:
            # A compiler's temporary files may vanish during the walk.
            with contextlib.suppress(FileNotFoundError), _blaming_the_kernel(item.name):
                status = item.stat(follow_symlinks=False)
                yield _Entry(parent, relative / item.name, status)
                if stat.S_ISDIR(status.st_mode):
                    inner = os.open(item.name, _READ_FLAGS | os.O_DIRECTORY, dir_fd=parent)
                    try:
                        yield from _walk(inner, relative / item.name)
                    finally:
                        os.close(inner)


@contextlib.contextmanager
def _opened(name: str, flags: int, parent: int | None) -> Iterator[int]:
    with _blaming_the_kernel(name):
        descriptor = os.open(name, _READ_FLAGS | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _blaming_the_kernel(name: str) -> Iterator[None]:
    """Turns the errors that a kernel can cause, by permissions or special files, into its `crash`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.ELOOP, errno.ENOTDIR, errno.ENXIO):
            raise
        message = f"the kernel left {Path(name).name!r} in its folder unreadable: {error.strerror}"
        raise NoVerdictError("crash", message) from None
