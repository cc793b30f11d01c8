"""Reads a suite: cases in TOML, with the kernel files and tensor files that they name."""

import contextlib
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ulpwatch.cases.fields import TOO_DEEP, TOO_LONG, ProjectName, check_document, evaluate
from ulpwatch.cases.projects import add_files
from ulpwatch.cases.projects.collecting import ProjectReader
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

# A kernel's `file` that is already compiled.
_BUILT_SUFFIXES = (".ptx", ".cubin", ".fatbin", ".so")
_ROLES = ("actual", "expected", "bound")
# A placeholder id, so that a case can be parsed before its files are read.
_NOT_READ_YET = "0" * 64


@dataclass(frozen=True)
class _FileUse:
    """A table of the suite that gave `file`, and perhaps the `name` of a tensor in that file."""

    # Its place in the case, such as `inputs.a`.
    field: str
    entry: Json
    path: Path
    name: str | None


class _SuiteFile(Model):
    project: ProjectName | None = None
    cases: list[Case]


@dataclass(frozen=True)
class Suite:
    """A suite that has been read. Sources are inline in its cases. `tensors` has its tensors, and the bytes
    of its kernels' other files, by id.
    """

    project: str | None
    cases: list[Case]
    tensors: dict[str, Array]
    # An error result for each tensor that has no partner in the other file.
    unpaired: list[ReportedCase] = field(default_factory=list)

    def describe(self, identifier: str) -> TensorType | None:
        return TensorType.of(self.tensors[identifier]) if identifier in self.tensors else None

    @classmethod
    def joined(cls, suites: Sequence["Suite"]) -> "Suite":
        """Their cases, with only the tensors that those use."""
        used = ((x, key) for x in suites for case in x.cases for key in case.upload_ids if key in x.tensors)
        cases, unpaired = [c for x in suites for c in x.cases], [c for x in suites for c in x.unpaired]
        return cls(None, cases, {key: suite.tensors[key] for suite, key in used}, unpaired)


def read_suite(path: Path, keep_unpaired: bool = False) -> Suite:
    """Reads a suite and every file that it names.

    If two files of many tensors do not pair up, that is an InputError, unless `keep_unpaired` is set and the
    caller reports `Suite.unpaired` itself.
    """
    suite = SuiteReader(path).read(read_document(path))
    if suite.unpaired and not keep_unpaired:
        raise InputError("\n".join(f"{case.name}: {case.message}" for case in suite.unpaired), "cases")
    return suite


class SuiteReader:
    """Reads documents whose paths start at the suite `path`. They share their sources and `tensors`."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        # Many cases may name one large source.
        self._read_source = cache(_read_text)
        self._tensors: dict[str, Array] = {}
        self._projects = ProjectReader(path, self._tensors)

    def read(self, document: Json) -> Suite:
        """Changes `document`."""
        uses = {}
        for number, table in _tables(document, "cases"):
            with within(f"cases[{number}]"):
                check_document(table)
                uses[number] = list(_take_files(table, "", self._folder, self._read_source, self._projects))
        # Parsed before any tensor is read, so that a misspelt key is reported as that.
        draft = _SuiteFile.parse(document)
        cases: list[Case | ReportedCase] = []
        for number, table in _tables(document, "cases"):
            with within(f"cases[{number}]"):
                cases += _resolve_files(table, draft.cases[number], uses[number], self._tensors)
        unpaired = [case for case in cases if isinstance(case, ReportedCase)]
        return Suite(draft.project, [x for x in cases if isinstance(x, Case)], self._tensors, unpaired)


def suite_project(path: Path) -> str | None:
    """The project that a suite names. The files that it names need not exist yet."""
    return _SuiteFile.parse({"project": read_document(path).get("project"), "cases": []}).project


def read_document(path: Path) -> Json:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except ValueError:
        raise InputError(f"{path}: {TOO_LONG}") from None


def _take_files(
    parent: Json, place: str, folder: Path, read_source: Callable[[Path], str], projects: ProjectReader
) -> Iterator[_FileUse]:
    """Inlines the source files of a case, node or group entry, and yields its tensor files."""
    for key in ("kernel", "reference"):
        if isinstance(kernel := parent.get(key), dict):
            is_built = str(kernel.get("file")).lower().endswith(_BUILT_SUFFIXES)
            if is_built and str(kernel.get("backend")).lower() in ("c", "cuda") and "library" not in kernel:
                kernel["library"] = kernel.pop("file")
            if (file := kernel.get("file")) is not None:
                with within(f"{place}{key}.file"):
                    kernel["source"] = read_source(_take_path(kernel, folder, "source"))
            with within(place + key):
                add_files(projects, kernel, file)
    inputs = parent.get("inputs")
    entries = {f"inputs.{name}": entry for name, entry in inputs.items()} if isinstance(inputs, dict) else {}
    entries |= {role: parent.get(role) for role in ("actual", "expected", "bound")}
    for key, entry in entries.items():
        if _names_file(entry):
            with within(f"{place}{key}.file"):
                path = _take_path(entry, folder, "tensor")
            if not isinstance(name := entry.pop("name", None), str | None):
                raise InputError(f"expected the name of a tensor, got {name!r:.60}", f"{place}{key}.name")
            entry["tensor"] = _NOT_READ_YET
            yield _FileUse(place + key, entry, path, name)
    for key in ("nodes", "group"):
        for number, member in _tables(parent, key):
            yield from _take_files(member, f"{place}{key}[{number}].", folder, read_source, projects)


def _tables(parent: Json, key: str) -> list[tuple[int, Json]]:
    """The tables in the list at `key`, numbered. Anything else there is left for the schema to refuse."""
    listed = parent.get(key)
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


def _resolve_files(
    table: Json, draft: Case, uses: Sequence[_FileUse], tensors: dict[str, Array]
) -> list[Case | ReportedCase]:
    """Reads a case's tensor files into `tensors`. Two files of many tensors make a case for each name."""
    by_field = {use.field: use for use in uses}
    if {"actual", "expected"} <= by_field.keys():
        paired = [by_field.pop(role) for role in _ROLES if role in by_field]
    else:
        paired = []
    for use in by_field.values():
        file = _open(use, draft)
        with within(f"{use.field}.file"):
            use.entry["tensor"] = _add_tensor(_read_unpaired(file, use.field), tensors)
    if paired:
        files = FilePair(*(_open(use, draft) for use in paired))
        if files.by_name and not any(use.name for use in paired):
            return list(_case_for_each_name(table, draft, files, tensors))
        for role, tensor in files.read().items():
            table[role]["tensor"] = _add_tensor(tensor, tensors)
            if role != "actual" and getattr(files, role).table:
                table[role]["dtype"] = tensor.dtype.name
    return [Case.parse(table)]


def _open(use: _FileUse, case: Case) -> TensorFile:
    """Opens a tensor file. A raw or text one takes its dtype and shape from the case, unless they sweep."""
    given = Input.parse(use.entry)
    dims = {name: size for name, size in case.dims.items() if isinstance(size, int)}
    shape = None
    with contextlib.suppress(InputError):
        shape = None if given.shape is None else [evaluate(extent, dims) for extent in given.shape]
    dtype = given.dtype or (case.dtype if isinstance(case.dtype, str) else None)
    with within(f"{use.field}.file"):
        return open_file(use.path, StatedType.parse(dtype, shape), str(use.path)).pick(use.name)


def _read_unpaired(file: TensorFile, field: str) -> Array:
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
    for name, missing_from in files.names():
        labels = {"name": f"{draft.name}[tensor={name}]", "device": draft.device}
        try:
            if missing_from:
                raise InputError(describe_absence(name, missing_from))
            found = files.pick(name).read()
            for role, tensor in found.items():
                check_comparable(TensorType.of(found["actual"]), TensorType.of(tensor), role)
        except InputError as error:
            yield ReportedCase.parse(
                labels | {"status": "error", "error_kind": "input", "message": str(error)}
            )
            continue
        # The stated dtype was only for reading tensors that have none, so it must not constrain the others.
        entries = {
            role: _without_dtype(table[role]) | {"tensor": _add_tensor(tensor, tensors)}
            for role, tensor in found.items()
        }
        yield Case.parse(_without_dtype(table) | entries | {"name": labels["name"]})


def _without_dtype(table: Json) -> Json:
    return {key: value for key, value in table.items() if key != "dtype"}


def _add_tensor(tensor: Array, tensors: dict[str, Array]) -> str:
    identifier = tensor_id(tensor)
    tensors[identifier] = tensor
    return identifier
