"""The files of a kernel's project: the keys that name them, and their copy in the kernel's working folder.

A kernel's `files` pairs each path with the id of an upload, which holds its bytes as a tensor of uint8.
"""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ulpwatch.backends.base import Backend
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_PATH_DEPTH, MAX_PROJECT_FILES

FOLDER = Path("project")
# Every backend that takes a project takes these. `source_path` is where `source` lies among the files.
KEYS = ("files", "include", "source_path")
_LIBRARY_FILE = re.compile(r"/|\.(a|o|dylib|so(\.\d+)*)$")
SHARED_OBJECT = re.compile(r"\.so(\.\d+)*$")
_LIBRARY_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 1024


def is_library_file(library: str) -> bool:
    """Whether an entry of `libraries` is a path, as opposed to the name of one that the host has."""
    return _LIBRARY_FILE.search(library) is not None


def library_files(kernel: Json) -> list[str]:
    return [library for library in kernel.get("libraries", []) if is_library_file(library)]


def shared_objects(kernel: Json) -> list[str]:
    return [path for path in library_files(kernel) if not path.endswith((".a", ".o"))]


def shared_files(kernel: Json) -> list[str]:
    """All of the project's shared objects: `library`, those in `libraries`, and any others."""
    others = (x["path"] for x in kernel.get("files", []) if SHARED_OBJECT.search(x["path"]))
    return list(dict.fromkeys([*filter(None, [kernel.get("library")]), *shared_objects(kernel), *others]))


def check_project(kernel: Json) -> None:
    """Requires that every path stays inside the project, and that each file that a key names is there."""
    paths = _check_files(_listed(kernel, "files"))
    for key in ("sources", "include", "libraries"):
        for number, path in enumerate(_listed(kernel, key)):
            with within(f"{key}[{number}]"):
                if key == "libraries" and isinstance(path, str) and not is_library_file(path):
                    if not _LIBRARY_NAME.fullmatch(path):
                        raise InputError(f"expected a path, or a name such as 'openblas', got {path!r:.80}")
                elif key != "include":
                    _check_among(path, paths)
                elif path != ".":
                    _check_path(path)
    if "library" in kernel:
        with within("library"):
            _check_among(kernel["library"], paths)
    if "source_path" in kernel:
        with within("source_path"):
            if "source" not in kernel:
                raise InputError("this key would have no effect without `source`")
            paths.add(_check_path(kernel["source_path"]))
    folders = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
    for folder in map(PurePosixPath, kernel.get("include", [])):
        folders |= {str(folder), *map(str, folder.parents)}
    if both := paths & folders:
        raise InputError(f"{min(both)!r} is named both as a file and as a folder", "files")


def _listed(kernel: Json, key: str) -> list[Any]:
    if not isinstance(listed := kernel.get(key, []), list):
        raise InputError(f"expected a list, got {listed!r:.60}", key)
    if len(listed) > MAX_PROJECT_FILES:
        raise InputError(f"a kernel has at most {MAX_PROJECT_FILES:,} files, got {len(listed):,}", key)
    return listed


def _check_files(files: list[Any]) -> set[str]:
    paths: set[str] = set()
    for number, file in enumerate(files):
        with within(f"files[{number}]"):
            if not (isinstance(file, dict) and file.keys() == {"path", "tensor"}):
                raise InputError(f"expected a `path` and the id of its uploaded `tensor`, got {file!r:.80}")
            if not (isinstance(file["tensor"], str) and re.fullmatch("[0-9a-f]{64}", file["tensor"])):
                raise InputError("expected a tensor id of 64 hexadecimal digits", "tensor")
            if _check_path(file["path"]) in paths:
                raise InputError(f"{file['path']!r} is listed twice")
            paths.add(file["path"])
    return paths


def _check_path(path: object) -> str:
    if not (isinstance(path, str) and path.isprintable()):
        raise InputError(f"expected a path, got {path!r:.80}")
    names = path.split("/")
    if {"", ".", ".."}.intersection(names):
        raise InputError(f"expected a path inside the project, with no '..' or leading '/', got {path!r:.80}")
    if len(names) > MAX_PATH_DEPTH:
        raise InputError(f"a path is at most {MAX_PATH_DEPTH} names deep, got {path!r:.80}")
    if len(path.encode()) > _MAX_PATH_BYTES or max(len(name.encode()) for name in names) > _MAX_NAME_BYTES:
        raise InputError(f"a path has at most {_MAX_PATH_BYTES:,} bytes, and a name {_MAX_NAME_BYTES}")
    return path


def _check_among(path: object, paths: set[str]) -> None:
    if _check_path(path) not in paths:
        raise InputError(f"{path!r} is not among the kernel's `files`; only a suite can name a local file")


def project_contents(kernel: Json, fetch: Callable[[str], Any]) -> Iterator[tuple[str, bytes]]:
    """Each file's path and bytes. `source` comes last, so that it replaces an upload at its path."""
    for file in kernel.get("files", []):
        yield file["path"], fetch(file["tensor"]).tobytes()
    if "source_path" in kernel:
        yield kernel["source_path"], kernel["source"].encode()


def copy_project(kernel: Json, working_folder: Path, fetch: Callable[[str], Any]) -> None:
    """Call this before any of the kernel's code has run there, since it follows links."""
    root = working_folder / FOLDER
    for folder in kernel.get("include", []):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for path, content in project_contents(kernel, fetch):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
        # An upload has no mode, and a package may bring a program.
        (root / path).chmod(0o700)


def located(path: str) -> str:
    """A path of the project, from the working folder. It is relative, so a build works in any such folder."""
    return str(FOLDER / path)


def search_folders(kernel: Json) -> list[str]:
    """The folder of the source, and then those of `include`."""
    own = [str(PurePosixPath(kernel["source_path"]).parent)] if "source_path" in kernel else []
    return [located(folder) for folder in (*own, *kernel.get("include", []))]


def include_flags(kernel: Json) -> list[str]:
    return [f"-I{located(folder)}" for folder in kernel.get("include", [])]


def process_variables(kernel: Json, backend: Backend) -> dict[str, str]:
    """What a kernel's process must have in its environment from its start."""
    variables: dict[str, str] = dict(kernel.get("env", {}))
    if backend.loads_shared_objects and (libraries := shared_files(kernel)):
        folders = [located(str(PurePosixPath(path).parent)) for path in libraries]
        searched = dict.fromkeys(filter(None, [*folders, variables.get("LD_LIBRARY_PATH")]))
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(searched)
    return variables
