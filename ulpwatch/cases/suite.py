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
    try:
        document = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    cases = document.get("cases")
    files = [
        found
        for number, case in enumerate(cases if isinstance(cases, list) else [])
        if isinstance(case, dict)
        for found in _take_files(case, number, path.parent)
    ]
    # Parsed before any tensor is read, so that a misspelt key is reported as that.
    draft = _SuiteFile.parse(document)
    tensors: dict[str, Array] = {}
    for number, field, entry, tensor_path in files:
        with within(f"cases[{number}].{field}"):
            tensor = _load_tensor(tensor_path, Input.parse(entry), draft.cases[number])
        entry["tensor"] = tensor_id(tensor)
        tensors[entry["tensor"]] = tensor
    return Suite(draft.project, _SuiteFile.parse(document).cases, tensors)


def _take_files(case: Json, number: int, folder: Path) -> Iterator[tuple[int, str, Json, Path]]:
    """Inlines the kernel's source, and gives each tensor file's place in the suite."""
    if _names_file(kernel := case.get("kernel")):
        with within(f"cases[{number}].kernel.file"):
            case["kernel"]["source"] = _read_text(_take_path(kernel, folder, "source"))
    inputs = case.get("inputs")
    entries = {f"inputs.{name}": entry for name, entry in inputs.items()} if isinstance(inputs, dict) else {}
    entries |= {role: case.get(role) for role in ("actual", "expected", "bound")}
    for field, entry in entries.items():
        if _names_file(entry):
            with within(f"cases[{number}].{field}.file"):
                path = _take_path(entry, folder, "tensor")
            entry["tensor"] = _NOT_READ_YET
            yield number, field, entry, path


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
