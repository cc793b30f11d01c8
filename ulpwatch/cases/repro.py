"""Reproduces one result: its case without sweeps, and a folder that runs it with no server."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.project import is_library_file, project_contents
from ulpwatch.cases.projects.collecting import SUFFIXES
from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import Point
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.files import as_file

SUITE_FILE = "suite.toml"


def case_of(point: Point) -> Json:
    """The case of one point. It takes the result's name, so the original name's seed is given explicitly."""
    case = point.case
    fixed = {
        "name": point.name if len(point.name) <= MAX_NAME_LENGTH else case.name,
        "seed": case.name if case.seed is None else case.seed,
        "dims": point.dims,
        "params": point.params,
        "dtype": point.dtype,
        "hard_values": point.hard_values,
    }
    kept = case.model_dump(exclude_unset=True, exclude={"edge_shapes", "shrink", *fixed})
    described: Json = jsonable(
        {**{key: value for key, value in fixed.items() if value not in (None, {})}, **kept}
    )
    return described


def write_repro(folder: Path, case: Json, comment: str, download: Callable[[str], Array]) -> Path:
    """Writes the folder and returns its suite's path. A failed download leaves nothing written."""
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty; name another folder with --out")
    # Parsed first, so that only valid names go into file names.
    case = _without_nulls(jsonable(Case.parse(case).model_dump(exclude_unset=True)))
    files = dict(_extract_files(case, "", download))
    heading = "".join(f"# {line}\n" for line in comment.splitlines() if line.isprintable())
    files[SUITE_FILE] = (heading + tomli_w.dumps({"cases": [case]})).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / SUITE_FILE


def _extract_files(
    holder: Json, prefix: str, download: Callable[[str], Array]
) -> Iterator[tuple[str, bytes]]:
    """Replaces each source and uploaded tensor by a file. Generated inputs are made again from their seed."""
    for role in ("kernel", "reference"):
        if (kernel := holder.get(role, {})) and BACKENDS[kernel["backend"]].language:
            yield from _extract_project(kernel, prefix + role, download)
        if "source" in kernel:
            kernel["file"] = prefix + role + SUFFIXES.get(kernel["backend"], ".txt")
            yield kernel["file"], kernel.pop("source").encode()
    given = {role: holder[role] for role in ("actual", "expected", "bound") if role in holder}
    for name, entry in {**holder.get("inputs", {}), **given}.items():
        if isinstance(entry, dict) and "tensor" in entry:
            entry["file"], content = as_file(prefix + name, download(entry.pop("tensor")))
            yield entry["file"], content
    for number, member in enumerate(holder.get("nodes", []) + holder.get("group", [])):
        yield from _extract_files(member, f"{member.get('name', number)}.", download)


def _extract_project(
    kernel: Json, folder: str, download: Callable[[str], Array]
) -> Iterator[tuple[str, bytes]]:
    """Puts a kernel's project in its own folder, since two kernels may have different files at a path."""

    def moved(path: str) -> str:
        return str(PurePosixPath(folder, path))

    yield from ((moved(path), content) for path, content in project_contents(kernel, download))
    # A suite refuses a folder that is not there, and git would drop an empty one.
    yield from ((moved(f"{path}/.keep"), b"") for path in kernel.get("include", []))
    if "source_path" in kernel:
        kernel["file"] = moved(kernel.pop("source_path"))
        del kernel["source"]
    built = {kernel.get("library"), *kernel.get("libraries", []), *kernel.get("sources", [])}
    kernel["files"] = [x["path"] for x in kernel.get("files", []) if x["path"] not in built]
    for key in ("files", "sources", "include", "libraries"):
        if listed := kernel.pop(key, None):
            kernel[key] = [x if key == "libraries" and not is_library_file(x) else moved(x) for x in listed]
    if "library" in kernel:
        kernel["library"] = moved(kernel["library"])


def _without_nulls(value: Any) -> Any:
    """TOML has no null, and a null key means the same as an absent one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
