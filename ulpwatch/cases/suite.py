"""Suite files: cases in TOML, which may name kernel files and tensor files beside them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpwatch.cases.expressions import evaluate
from ulpwatch.cases.schema import Case, ProjectName
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.files import load
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import TensorType
from ulpwatch.validation import Model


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
    tensors: dict[str, Array] = {}
    cases = document.get("cases")
    for number, case in enumerate(cases if isinstance(cases, list) else []):
        if isinstance(case, dict):
            with within(f"cases[{number}]"):
                _inline_files(case, path.parent, tensors)
    parsed = _SuiteFile.parse(document)
    return Suite(parsed.project, parsed.cases, tensors)


def _inline_files(case: Json, folder: Path, tensors: dict[str, Array]) -> None:
    if _names_file(kernel := case.get("kernel")):
        with within("kernel.file"):
            case["kernel"]["source"] = _read_text(_take_path(kernel, folder, "source"))
    inputs = case.get("inputs")
    entries = {f"inputs.{name}": entry for name, entry in inputs.items()} if isinstance(inputs, dict) else {}
    entries |= {role: case.get(role) for role in ("actual", "expected", "bound")}
    for field, entry in entries.items():
        if _names_file(entry):
            with within(f"{field}.file"):
                path = _take_path(entry, folder, "tensor")
                tensor = load(
                    path, dtype=entry.get("dtype", _fixed_dtype(case)), shape=_fixed_shape(entry, case)
                )
            entry["tensor"] = tensor_id(tensor)
            tensors[entry["tensor"]] = tensor


def _names_file(entry: object) -> bool:
    return isinstance(entry, dict) and "file" in entry


def _take_path(entry: Any, folder: Path, stands_for: str) -> Path:
    name = entry.pop("file")
    if stands_for in entry:
        raise InputError(f"give `file` or `{stands_for}`, not both")
    if not isinstance(name, str) or "\0" in name:
        raise InputError(f"expected a path, got {name!r}")
    return folder / name


def _fixed_dtype(case: Json) -> str | None:
    dtype = case.get("dtype")
    return dtype if isinstance(dtype, str) else None


def _fixed_shape(entry: Json, case: Json) -> list[int] | None:
    """A raw file's shape, unless it depends on a sweep. The schema reports any other fault in it."""
    try:
        dims = {name: size for name, size in case.get("dims", {}).items() if isinstance(size, int)}
        return [evaluate(extent, dims) for extent in entry["shape"]]
    except (InputError, KeyError, TypeError, AttributeError):
        return None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
