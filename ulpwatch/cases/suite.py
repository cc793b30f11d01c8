"""The tensor files that a suite's case names. Files of many tensors make a case for each name."""

import contextlib
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ulpwatch.cases.fields import TOO_DEEP, TOO_LONG, ProjectName, check_document, evaluate
from ulpwatch.cases.reported import ReportedCase
from ulpwatch.cases.schema import Case, Input
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_TEXT_BYTES, MAX_UNPACKED_BYTES
from ulpwatch.scan.judge import check_comparable
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.file_formats.base import StatedType, check_unpacked
from ulpwatch.tensors.files import TensorFile, label_errors, open_file
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.pairing import FilePair, describe_absence, read_reference
from ulpwatch.validation import Model

_ROLES = ("actual", "expected", "bound")


@dataclass(frozen=True)
class FileUse:
    """An entry of the suite that had `file`, and perhaps the `name` of a tensor in it."""

    # Its place in the case, such as `inputs.a`.
    field: str
    entry: Json
    path: Path
    name: str | None


def resolve_files(
    table: Json, draft: Case, uses: Sequence[FileUse], tensors: dict[str, Array]
) -> list[Case | ReportedCase]:
    """The cases that `table` stands for. Their tensors are added to `tensors`."""
    by_field = {use.field: use for use in uses}
    if {"actual", "expected"} <= by_field.keys():
        paired = [by_field.pop(role) for role in _ROLES if role in by_field]
    else:
        paired = []
    for use in by_field.values():
        file = _open(use, draft)
        with within(f"{use.field}.file"):
            use.entry["tensor"] = _keep(_read_alone(file, use.field), tensors)
    if paired:
        files = FilePair(*(_open(use, draft) for use in paired))
        if files.by_name and not any(use.name for use in paired):
            return list(_case_for_each_name(table, draft, files, tensors))
        for role, tensor in files.read().items():
            table[role]["tensor"] = _keep(tensor, tensors)
            if role != "actual" and getattr(files, role).table:
                table[role]["dtype"] = tensor.dtype.name
    return [Case.parse(table)]


def _open(use: FileUse, case: Case) -> TensorFile:
    """A raw or text file is described by the input and its case, so far as they do not sweep."""
    given = Input.parse(use.entry)
    dims = {name: size for name, size in case.dims.items() if isinstance(size, int)}
    shape = None
    with contextlib.suppress(InputError):
        shape = None if given.shape is None else [evaluate(extent, dims) for extent in given.shape]
    dtype = given.dtype or (case.dtype if isinstance(case.dtype, str) else None)
    with within(f"{use.field}.file"):
        return open_file(use.path, StatedType.parse(dtype, shape), str(use.path)).pick(use.name)


def _read_alone(file: TensorFile, field: str) -> Array:
    if field in ("expected", "bound"):
        return read_reference(file, None, None)
    if file.table and file.stated.dtype is None:
        raise InputError(f"{file.label} is text, which has no dtype; give one `dtype` here or in the case")
    return file.read()


def _case_for_each_name(
    table: Json, draft: Case, files: FilePair, tensors: dict[str, Array]
) -> Iterator[Case | ReportedCase]:
    for file in (files.actual, files.expected):
        with label_errors(file.label):
            check_unpacked(file.entries.values(), MAX_UNPACKED_BYTES)
    for name, lacking in files.names():
        labels = {"name": f"{draft.name}[tensor={name}]", "device": draft.device}
        try:
            if lacking:
                raise InputError(describe_absence(name, lacking))
            found = files.pick(name).read()
            for role, tensor in found.items():
                check_comparable(TensorType.of(found["actual"]), TensorType.of(tensor), role)
        except InputError as error:
            yield ReportedCase.parse(
                labels | {"status": "error", "error_kind": "input", "message": str(error)}
            )
            continue
        # A stated dtype has described the tensors that lack one. The others keep their own.
        entries = {
            role: _without_dtype(table[role]) | {"tensor": _keep(tensor, tensors)}
            for role, tensor in found.items()
        }
        yield Case.parse(_without_dtype(table) | entries | {"name": labels["name"]})


def _without_dtype(table: Json) -> Json:
    return {key: value for key, value in table.items() if key != "dtype"}


def _keep(tensor: Array, tensors: dict[str, Array]) -> str:
    identifier = tensor_id(tensor)
    tensors[identifier] = tensor
    return identifier


# MERGED: Suite files: cases in TOML, which may name kernel files and tensor files beside them.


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
    # The names in files of many tensors that have nothing to be judged against, each with the reason.
    unpaired: list[ReportedCase] = field(default_factory=list)

    def describe(self, identifier: str) -> TensorType | None:
        return TensorType.of(self.tensors[identifier]) if identifier in self.tensors else None


def read_suite(path: Path, keep_unpaired: bool = False) -> Suite:
    """A tensor without a partner refuses the suite, unless the caller undertakes to report `unpaired`."""
    text = _read_text(path)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except ValueError:
        raise InputError(f"{path}: {TOO_LONG}") from None
    uses = {}
    # Many cases may name one large source.
    read_source = cache(_read_text)
    for number, table in _tables(document, "cases"):
        with within(f"cases[{number}]"):
            check_document(table)
            uses[number] = list(_take_files(table, "", path.parent, read_source))
    # Parsed before any tensor is read, so that a misspelt key is reported as that.
    draft = _SuiteFile.parse(document)
    tensors: dict[str, Array] = {}
    cases: list[Case | ReportedCase] = []
    for number, table in _tables(document, "cases"):
        with within(f"cases[{number}]"):
            cases += resolve_files(table, draft.cases[number], uses[number], tensors)
    unpaired = [case for case in cases if isinstance(case, ReportedCase)]
    if unpaired and not keep_unpaired:
        raise InputError("\n".join(f"{case.name}: {case.message}" for case in unpaired), "cases")
    return Suite(draft.project, [case for case in cases if isinstance(case, Case)], tensors, unpaired)


def _take_files(
    holder: Json, place: str, folder: Path, read_source: Callable[[Path], str]
) -> Iterator[FileUse]:
    """Inlines each kernel's source, and gives each tensor file's place in a case, node or group entry."""
    for key in ("kernel", "reference"):
        if _names_file(holder.get(key)):
            with within(f"{place}{key}.file"):
                holder[key]["source"] = read_source(_take_path(holder[key], folder, "source"))
    inputs = holder.get("inputs")
    entries = {f"inputs.{name}": entry for name, entry in inputs.items()} if isinstance(inputs, dict) else {}
    entries |= {role: holder.get(role) for role in ("actual", "expected", "bound")}
    for key, entry in entries.items():
        if _names_file(entry):
            with within(f"{place}{key}.file"):
                path = _take_path(entry, folder, "tensor")
            if not isinstance(name := entry.pop("name", None), str | None):
                raise InputError(f"expected the name of a tensor, got {name!r:.60}", f"{place}{key}.name")
            entry["tensor"] = _NOT_READ_YET
            yield FileUse(place + key, entry, path, name)
    for key in ("nodes", "group"):
        for number, member in _tables(holder, key):
            yield from _take_files(member, f"{place}{key}[{number}].", folder, read_source)


def _tables(holder: Json, key: str) -> list[tuple[int, Json]]:
    """The schema reports whatever is not a list of tables."""
    listed = holder.get(key)
    return [
        (n, table)
        for n, table in enumerate(listed if isinstance(listed, list) else [])
        if isinstance(table, dict)
    ]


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
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_TEXT_BYTES:,} bytes for a text file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
