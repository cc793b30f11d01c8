"""Makes a Python kernel import its project's modules, and never an installed copy in their place."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from ulpwatch.backends import project
from ulpwatch.backends.own_libraries import OwnLibraries
from ulpwatch.errors import NoVerdictError
from ulpwatch.jsonable import Json


def add_search_folders(kernel: Json) -> None:
    """Makes the project's modules importable, ahead of any that are installed."""
    folders = [str(Path(folder).absolute()) for folder in project.search_folders(kernel)]
    if package_of_source(kernel):
        # A package's own modules, such as its `types` or `triton`, must not hide those of that name.
        sys.path.append(own_folder := folders[0])
        folders = [folder for folder in folders if folder != own_folder]
    sys.path[:0] = folders
    if "source_path" in kernel and kernel["source_path"] not in _paths(kernel):
        # No module imports it, and it may be named after a package that it uses, as triton.py is.
        Path(project.located(kernel["source_path"])).unlink()
    for name in sorted({module.name for module in pkgutil.iter_modules(folders)}):
        own = PathFinder.find_spec(name, folders)
        # The verdict would be on an installed copy if that is already loaded, or has an import hook.
        if own and (found := find_spec(name)) and found.origin != own.origin:
            message = f"`import {name}` would give {found.origin}, not the project's own module of that name"
            raise NoVerdictError("compile", message)
    if folders:
        sys.meta_path.insert(0, _NamespaceCheck(folders))
    OwnLibraries(kernel)


def package_of_source(kernel: Json) -> tuple[str, ...]:
    """The parts of the name of the package that the source lies in, if that package was sent."""
    folder, paths = PurePosixPath(kernel.get("source_path", "")).parent, _paths(kernel)
    if str(folder / "__init__.py") not in paths:
        return ()
    holders = [x for x in map(PurePosixPath, kernel.get("include", [])) if x in folder.parents]
    return folder.relative_to(max(holders)).parts if holders else ()


def _paths(kernel: Json) -> set[str]:
    return {file["path"] for file in kernel.get("files", [])}


class _NamespaceCheck:
    """Python prefers an installed package to a folder with no __init__.py, wherever that is on its path."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if path is None:
            return
        *packages, last = name.split(".")
        holders = [str(x) for folder in self._folders if (x := Path(folder, *packages)).is_dir()]
        if not holders or any(x in holders for x in path):
            return
        if (own := PathFinder.find_spec(last, holders)) and own.origin:
            # Not an ImportError, which a fallback might catch.
            raise RuntimeError(
                f"`import {name}` would give an installed copy, not the project's own module, since its "
                "package was sent without an __init__.py"
            )
