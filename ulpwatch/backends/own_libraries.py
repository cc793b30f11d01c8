"""Makes the loader take a project's shared objects from its copy, whatever paths their build gave them."""

import ctypes
import mmap
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from ulpwatch.backends import project
from ulpwatch.backends.elf import SharedObject
from ulpwatch.errors import NoVerdictError
from ulpwatch.jsonable import Json


class OwnLibraries:
    """Create this before any is loaded. `project.process_variables` puts their folders on the path."""

    def __init__(self, kernel: Json) -> None:
        paths = [Path(project.located(path)) for path in project.shared_files(kernel)]
        with ExitStack() as files:
            objects = {path: _open(path, files) for path in paths if path.stat().st_size}
            # What others call each one.
            self._names = {path: Path(x.soname or path).name for path, x in objects.items()}
            self._needed = {Path(name).name for x in objects.values() for name in x.needed}
            for each in objects.values():
                each.prefer_library_path(set(self._names.values()))
        for path, name in self._names.items():
            with suppress(FileExistsError):
                (path.parent / name).symlink_to(path.name)

    def is_needed(self, path: str) -> bool:
        """Whether another one needs it, and so loads it."""
        return self._names.get(Path(path)) in self._needed

    def require_no_other_copy(self, path: str) -> None:
        """The loader keeps one library of each name, and this process may have had the host's already."""
        name = self._names.get(Path(path))
        if name and _handle(name) not in (None, _handle(path)):
            raise NoVerdictError("compile", f"another {name} is loaded, and would be used in place of {path}")


def _open(path: Path, files: ExitStack) -> SharedObject:
    with path.open("r+b") as file:
        return SharedObject(files.enter_context(mmap.mmap(file.fileno(), 0)))


def _handle(name: str) -> int | None:
    with suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)._handle
    return None
