"""The modules and packages that a Python kernel imports."""

import ast
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ulpwatch.cases.projects.collecting import Project, ProjectReader, files_under
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

# A kernel's neighbour may be named for the framework that it uses, and must not stand in for it.
_NEVER_NEIGHBOURS = sys.stdlib_module_names | {"numpy", "torch", "triton", "ulpwatch"}


class PythonProject(Project):
    """A package is sent whole, since it may load its modules and data in ways that no import shows."""

    _SEARCH_VARIABLES = ("PYTHONPATH",)

    def __init__(self, reader: ProjectReader, kernel: Json) -> None:
        super().__init__(reader, kernel)
        self._own_folder: Path | None = None
        self._packages: set[Path] = set()

    def _check_complete(self, own: Path | None) -> None:
        sent = [*(self._reader.root / name for name in self._ids), *filter(None, [own])]
        for folder in self._folders:
            if not any(path.is_relative_to(folder) for path in sent):
                raise InputError(
                    f"no import leads to {folder}, so nothing in it is sent and an installed copy might be "
                    "used. List in `files` what is imported in another way, or leave the folder out.",
                    "include",
                )

    def _follow(self, content: bytes, path: Path | None, is_main: bool) -> None:
        if is_main:
            self._own_folder = path and path.parent
        elif path and path.suffix != ".py":
            return
        for level, names in dict.fromkeys(_imports(content)):
            if is_main:
                self._add_enclosing_package(None if level else names[0])
            if level:
                folders = [path.parents[level - 1]] if path and level <= len(path.parents) else []
            else:
                is_itself = is_main and path is not None and names[0] == path.stem
                may_be_near = not is_itself and names[0] not in _NEVER_NEIGHBOURS
                own = [self._own_folder] if self._own_folder and may_be_near else []
                folders = own + self._folders
            for folder in folders:
                self._add_module(folder, names)

    def _add_enclosing_package(self, name: str | None) -> None:
        """Adds the package that the source lies in, or that an `include` folder does if it has this name."""
        for folder in filter(None, [self._own_folder, *self._folders * bool(name)]):
            package = None
            while folder != self._reader.root and (folder / "__init__.py").is_file():
                package, folder = folder, folder.parent
            if package and name in (None, package.name):
                self._include(self._reader.name_of(folder))
                self._folders += [folder] * (folder not in self._folders)
                self._add_module(folder, (package.name,))

    def _add_module(self, folder: Path, names: tuple[str, ...]) -> None:
        """Goes down through namespace packages, to a module or a package."""
        for name in names:
            if (package := folder / name) in self._packages:
                return
            if (package / "__init__.py").is_file():
                self._packages.add(package)
                for file in files_under([package]):
                    self._add(file)
                return
            # An extension's name has the version of the Python that it was built for.
            for module in (folder / f"{name}.py", folder / f"{name}.so", *folder.glob(f"{name}.*.so")):
                if module.is_file():
                    self._add(module)
            if not (folder := package).is_dir():
                return


def _imports(source: bytes) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each import's number of leading dots and its dotted name. `from a import b` may mean a module a.b."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # The kernel's process reports this, if it imports the file.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, tuple(x.name.split("."))) for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = node.module.split(".") if node.module else []
            yield from ((node.level, (*start, x.name.replace("*", "__init__"))) for x in node.names)
        elif name := _name_imported_by_call(node):
            yield 0, tuple(name.split("."))


def _name_imported_by_call(node: ast.AST) -> str | None:
    match node:
        case ast.Call(
            ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
            [ast.Constant(str(name)), *_],
        ) if all(part.isidentifier() for part in name.split(".")):
            return name
    return None
