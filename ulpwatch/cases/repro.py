"""Reproduces one result: its case without sweeps, and a folder that runs it with no server."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tomli_w

from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import Point
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.files import as_file

SUITE_FILE = "suite.toml"
_SUFFIXES = {"c": ".c", "python": ".py", "opencl": ".cl", "cuda": ".cu"}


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
        (folder / name).write_bytes(content)
    return folder / SUITE_FILE


def _extract_files(
    holder: Json, prefix: str, download: Callable[[str], Array]
) -> Iterator[tuple[str, bytes]]:
    """Replaces each source and uploaded tensor by a file. Generated inputs are made again from their seed."""
    for role in ("kernel", "reference"):
        if "source" in (kernel := holder.get(role, {})):
            kernel["file"] = prefix + role + _SUFFIXES.get(kernel["backend"], ".txt")
            yield kernel["file"], kernel.pop("source").encode()
    given = {role: holder[role] for role in ("actual", "expected", "bound") if role in holder}
    for name, entry in {**holder.get("inputs", {}), **given}.items():
        if isinstance(entry, dict) and "tensor" in entry:
            entry["file"], content = as_file(prefix + name, download(entry.pop("tensor")))
            yield entry["file"], content
    for number, member in enumerate(holder.get("nodes", []) + holder.get("group", [])):
        yield from _extract_files(member, f"{member.get('name', number)}.", download)


def _without_nulls(value: Any) -> Any:
    """TOML has no null, and a null key means the same as an absent one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
