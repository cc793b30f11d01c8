"""Suite files: cases in TOML, which may name kernel files and tensor files beside them."""

import contextlib
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpwatch.cases.expressions import evaluate
from ulpwatch.cases.fields import ProjectName
from ulpwatch.cases.schema import Case, Input
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.files import load
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import TensorType
from ulpwatch.validation import Model

_NOT_READ_YET = "0" * 64


class _SuiteFile(Model):
    project: ProjectName | None = None
    cases: list[Case]


@dataclass(frozen=True)
class Suite:
    """Its cases name no file: sources are inline, and tensor files are in `tensors`, by id."""

    project: str | None
    cases: list[Case]
    tensors: dict[str, Array]

    def describe(self, identifier: str) -> TensorType | None:
        return TensorType.of(self.tensors[identifier]) if identifier in self.tensors else None


def read_suite(path: Path) -> Suite:
    text = _read_text(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    files = [
        (number, *found)
        for number, case in _tables(document, "cases")
        for found in _take_files(case, f"cases[{number}]", path.parent)
    ]
    # Parsed before any tensor is read, so that a misspelt key is reported as that.
    draft = _SuiteFile.parse(document)
    tensors: dict[str, Array] = {}
    for number, field, entry, tensor_path in files:
        with within(field):
            tensor = _load_tensor(tensor_path, Input.parse(entry), draft.cases[number])
        entry["tensor"] = tensor_id(tensor)
        tensors[entry["tensor"]] = tensor
    return Suite(draft.project, _SuiteFile.parse(document).cases, tensors)


def _take_files(holder: Json, place: str, folder: Path) -> Iterator[tuple[str, Json, Path]]:
    """Inlines each kernel's source, and gives each tensor file's place in a case, node or group entry."""
    for key in ("kernel", "reference"):
        if _names_file(holder.get(key)):
            with within(f"{place}.{key}.file"):
                holder[key]["source"] = _read_text(_take_path(holder[key], folder, "source"))
    inputs = holder.get("inputs")
    entries = {f"inputs.{name}": entry for name, entry in inputs.items()} if isinstance(inputs, dict) else {}
    entries |= {role: holder.get(role) for role in ("actual", "expected", "bound")}
    for field, entry in entries.items():
        if _names_file(entry):
            with within(f"{place}.{field}.file"):
                path = _take_path(entry, folder, "tensor")
            entry["tensor"] = _NOT_READ_YET
            yield f"{place}.{field}", entry, path
    for key in ("nodes", "group"):
        for number, member in _tables(holder, key):
            yield from _take_files(member, f"{place}.{key}[{number}]", folder)


def _tables(holder: Json, key: str) -> list[tuple[int, Json]]:
    """The schema reports whatever is not a list of tables."""
    listed = holder.get(key)
    return [
        (n, table)
        for n, table in enumerate(listed if isinstance(listed, list) else [])
        if isinstance(table, dict)
    ]


def _load_tensor(path: Path, given: Input, case: Case) -> Array:
    """A raw file is described by the input and its case, so far as they do not sweep."""
    dims = {name: size for name, size in case.dims.items() if isinstance(size, int)}
    shape = None
    with contextlib.suppress(InputError):
        shape = None if given.shape is None else [evaluate(extent, dims) for extent in given.shape]
    with within("file"):
        return load(
            path, dtype=given.dtype or (case.dtype if isinstance(case.dtype, str) else None), shape=shape
        )


def _names_file(entry: object) -> bool:
    return isinstance(entry, dict) and "file" in entry


def _take_path(entry: Any, folder: Path, stands_for: str) -> Path:
    name = entry.pop("file")
    if stands_for in entry:
        raise InputError(f"give `file` or `{stands_for}`, not both")
    if not isinstance(name, str) or "\0" in name:
        raise InputError(f"expected a path, got {name!r}")
    return folder / name


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
