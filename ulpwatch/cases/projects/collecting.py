"""Reads the files that a kernel's keys name, and the shared objects that those need, within the project."""

import glob
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from ulpwatch.backends.base import Backend
from ulpwatch.backends.c import CXX_HEADER_SUFFIXES, SOURCE_SUFFIXES
from ulpwatch.backends.elf import SharedObject
from ulpwatch.backends.project import SHARED_OBJECT, is_library_file, shared_objects
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_PROJECT_BYTES, MAX_PROJECT_FILES
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.identity import tensor_id

# One of these marks a folder of installed packages, which the worker has its own of.
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# The suffix of a file that holds a backend's `source`.
SUFFIXES = {"c": ".c", "python": ".py", "opencl": ".cl", "cuda": ".cu"}


class ProjectReader:
    """Reads the projects of one suite's kernels into `uploads`, and each file only once."""

    def __init__(self, suite: Path, uploads: dict[str, Array]) -> None:
        self.suite = suite.parent.resolve() / suite.name
        self.uploads = uploads
        self._ids: dict[Path, str] = {}
        # What `collect` made of each set of keys, since many cases may name one project.
        self.collected: dict[Hashable, Json] = {}

    @cached_property
    def root(self) -> Path:
        """The folder that no path may leave: the suite's git repository, or else its own folder."""
        return next((x for x in self.suite.parents if (x / ".git").exists()), self.suite.parent)

    def path_of(self, name: str, folder: Path | None = None) -> Path:
        return Path(os.path.normpath((folder or self.suite.parent) / name))

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self.root) and Path(os.path.realpath(path)).is_relative_to(self.root)

    def name_of(self, path: Path) -> str:
        if not self.holds(path):
            kind = "repository" if (self.root / ".git").exists() else "folder"
            leads = f" leads to {os.path.realpath(path)}, which" if path.is_relative_to(self.root) else ""
            raise InputError(
                f"{path}{leads} is outside the suite's {kind}, {self.root}. Copy it there or, if the "
                "worker has it, name it in `flags`."
            )
        return path.relative_to(self.root).as_posix()

    def upload(self, path: Path, most_bytes: int) -> str:
        if path not in self._ids:
            if not path.is_file():
                raise InputError(f"{path} is not a file" if path.exists() else f"there is no file {path}")
            if path.stat().st_size > most_bytes:
                raise InputError(f"with {path}, the kernel's files pass {MAX_PROJECT_BYTES:,} bytes")
            content = np.fromfile(path, np.uint8)
            self._ids[path] = tensor_id(content)
            self.uploads[self._ids[path]] = content
        return self._ids[path]


class Project:
    """One kernel's files."""

    # The variables that do the work of `include`.
    _SEARCH_VARIABLES: tuple[str, ...]

    def __init__(self, reader: ProjectReader, kernel: Json) -> None:
        self._reader, self._kernel = reader, kernel
        self._ids: dict[str, str] = {}
        self._bytes = 0
        self._unscanned: list[tuple[Path, str]] = []
        self._folders: list[Path] = []

    def collect(self, source_file: str | None, backend: Backend) -> None:
        kernel = self._kernel
        if "source_path" in kernel:
            raise InputError("a suite gives this with `file`", "source_path")
        self._include_relative_folders()
        self._replace("include", self._add_folder)
        self._replace("files", self._add_matches)
        self._replace("sources", self._add_matches)
        self._replace("libraries", lambda x: self._add_binary(x) if is_library_file(x) else [x])
        if "library" in kernel:
            with within("library"):
                (kernel["library"],) = self._add_binary(_as_path(kernel["library"]))
        own = self._source_path(source_file, backend.name)
        self._follow_flags()
        if isinstance(kernel.get("source"), str):
            self._follow(kernel["source"].encode(), own, is_main=True)
        while self._unscanned:
            path, key = self._unscanned.pop()
            self._follow(self._reader.uploads[key].tobytes(), path, is_main=False)
        if backend.loads_shared_objects:
            self._add_needed_libraries(backend)
        self._check_complete(own)
        kernel.pop("files", None)
        if self._ids:
            kernel["files"] = [{"path": path, "tensor": key} for path, key in sorted(self._ids.items())]
        not_c = [suffix for suffix in (*SOURCE_SUFFIXES, *CXX_HEADER_SUFFIXES) if suffix != ".c"]
        is_not_c = backend.name == "c" and own and own.suffix in not_c
        if own and "source" in kernel and (self._ids or is_not_c):
            kernel["source_path"] = self._reader.name_of(own)

    def _include_relative_folders(self) -> None:
        """A relative folder means the suite's, which the kernel's process does not start in."""
        for name in self._SEARCH_VARIABLES:
            entries = self._entries_of(name)
            if relative := [x for x in entries if not Path(x).is_absolute()]:
                self._include(*relative)
                self._kernel["env"][name] = os.pathsep.join(x for x in entries if x not in relative)

    def _entries_of(self, variable: str) -> list[str]:
        variables = self._kernel.get("env")
        listed = variables.get(variable) if isinstance(variables, dict) else None
        return [x for x in listed.split(os.pathsep) if x] if isinstance(listed, str) else []

    def _include(self, *folders: str) -> None:
        given = self._kernel.get("include", [])
        given = given if isinstance(given, list) else [given]
        self._kernel["include"] = [*given, *(x for x in folders if x not in given)]

    def _source_path(self, source_file: str | None, backend: str) -> Path | None:
        """Where the source lies. One that is written in the suite is named after that."""
        path = self._reader.path_of(source_file or self._reader.suite.name + SUFFIXES.get(backend, ""))
        return path if self._reader.holds(path) else None

    def _replace(self, key: str, add: Callable[[str], list[str]]) -> None:
        if key not in self._kernel:
            return
        given, names = self._kernel[key], []
        for number, name in enumerate(given if isinstance(given, list) else [given]):
            with within(f"{key}[{number}]"):
                names += add(_as_path(name))
        self._kernel[key] = list(dict.fromkeys(names)) if key == "sources" else names

    def _add_folder(self, name: str) -> list[str]:
        if not (folder := self._reader.path_of(name)).is_dir():
            raise InputError(f"there is no folder {folder}")
        self._folders.append(folder)
        return [self._reader.name_of(folder)]

    def _add_matches(self, pattern: str) -> list[str]:
        if (path := self._reader.path_of(pattern)).exists() or not glob.has_magic(pattern):
            return [self._add(path)]
        found = glob.iglob(pattern, root_dir=self._reader.suite.parent, recursive=True)  # noqa: PTH207 (../)
        if not (names := sorted(self._add(x) for x in map(self._reader.path_of, found) if x.is_file())):
            raise InputError(f"no file matches {path}")
        return names

    def _add_binary(self, name: str) -> list[str]:
        return [self._add(self._reader.path_of(name), scan=False)]

    def _add(self, path: Path, scan: bool = True) -> str:
        if (name := self._reader.name_of(path)) not in self._ids:
            if len(self._ids) == MAX_PROJECT_FILES:
                raise InputError(f"with {path}, the kernel has over {MAX_PROJECT_FILES:,} files")
            self._ids[name] = self._reader.upload(path, MAX_PROJECT_BYTES - self._bytes)
            self._bytes += self._reader.uploads[self._ids[name]].size
            self._unscanned += [(path, self._ids[name])] if scan else []
        return name

    def _add_needed_libraries(self, backend: Backend) -> None:
        """Adds the build's shared objects that those here need, or the worker would use its host's."""
        named = {self._kernel.get("library"), *shared_objects(self._kernel)}
        objects = {x: self._shared_object(x) for x in self._ids if x in named or SHARED_OBJECT.search(x)}
        present = {Path(each.soname or name).name for name, each in objects.items()}
        waiting = list(objects.items())
        while waiting:
            name, each = waiting.pop()
            for needed in each.needed:
                if Path(needed).name in present:
                    continue
                if found := self._find_library(needed, self._reader.root / name, each):
                    present.add(Path(needed).name)
                    waiting.append((added := self._add(found, scan=False), self._shared_object(added)))
                    if "libraries" in backend.optional:
                        self._kernel.setdefault("libraries", []).append(added)

    def _shared_object(self, name: str) -> SharedObject:
        return SharedObject(self._reader.uploads[self._ids[name]].data)

    def _find_library(self, needed: str, user: Path, shared_object: SharedObject) -> Path | None:
        """Looks where the loader would, and then beside the object that needs it."""
        reader = self._reader
        origins = [user.parent, user.resolve().parent]
        folders = [*map(reader.path_of, self._entries_of("LD_LIBRARY_PATH"))]
        for entry in shared_object.search_path:
            entry = entry.replace("${ORIGIN}", "$ORIGIN")
            folders += [reader.path_of(entry.replace("$ORIGIN", str(x))) for x in origins]
        paths = [folder / Path(needed).name for folder in folders + origins]
        if "/" in needed:
            paths[:0] = reader.path_of(needed), reader.path_of(needed, reader.root)
        for path in (Path(os.path.realpath(x.parent), x.name) for x in paths):
            if os.path.isfile(path) and reader.holds(path):  # noqa: PTH113 (long names)
                folders = [x for x in path.parents if x.is_relative_to(reader.root)]
                is_installed = any((x / mark).exists() for x in folders for mark in _ENVIRONMENT_MARKS)
                return None if is_installed else path
        return None

    def _follow_flags(self) -> None:
        """Adds the files that `flags` name."""

    def _check_complete(self, own: Path | None) -> None:
        """Refuses a kernel that names a part of the project that is not sent. The host's might stand in."""
        raise NotImplementedError

    def _follow(self, content: bytes, path: Path | None, is_main: bool) -> None:
        """Adds the files that this one refers to. It has no `path` if it lies outside the project."""
        raise NotImplementedError


def files_under(folders: Iterable[Path]) -> Iterator[Path]:
    """Leaves out hidden files and Python's caches, and does not follow a link back to a folder above it."""
    for folder in folders:
        for parent, inner, names in os.walk(folder, followlinks=True):
            above = {x.resolve() for x in (Path(parent), *Path(parent).parents)}
            shown = (x for x in inner if not x.startswith(".") and x != "__pycache__")
            inner[:] = sorted(x for x in shown if Path(parent, x).resolve() not in above)
            yield from (x for name in sorted(names) if name[0] != "." and (x := Path(parent, name)).is_file())


def _as_path(name: object) -> str:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise InputError(f"expected a path, got {name!r:.80}")
    return name
