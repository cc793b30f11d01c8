"""Turns the arguments of `ulpwatch model` into those of `verify_model`."""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ulpwatch.errors import InputError, unknown
from ulpwatch.tensors.convert import as_torch
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.files import open_file

_IN_CODE = re.compile(r"(.+\.py|\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
_FORMS = "file.py:name or package.module:name"


def load_port(text: str) -> Any:
    """A live model, or the path of its dumps."""
    if _names_code(text):
        return _model_in(text, may_be_dumps=True)
    return _tensor_path(text)


def load_reference(text: str) -> Any:
    if not _names_code(text):
        raise InputError(f"expected a PyTorch model, as {_FORMS}, got {text!r:.100}")
    return _model_in(text, may_be_dumps=False)


def load_inputs(text: str, model: Any) -> tuple[Any, ...] | dict[str, Any]:
    """The arguments of `forward`. Those from a file are put on the model's device."""
    inputs = _read_inputs(text, model)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except ValueError:  # TorchScript has none
        return inputs
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join(kwargs) or f"{len(args)} by position"
        takes = ", ".join(signature.parameters)
        raise InputError(f"they do not fit forward({takes:.300}): {error}. Given: {given:.300}.") from None
    return inputs


def _read_inputs(text: str, model: Any) -> tuple[Any, ...] | dict[str, Any]:
    if _names_code(text):
        found = _object_in(text)
        inputs = _called(found, text) if callable(found) else found
        if isinstance(inputs, Mapping):
            return dict(inputs)
        return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    file = open_file(_tensor_path(text), StatedType.parse(None, None), text)
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    device = next((weight.device for weight in weights), "cpu")
    tensors = {name: as_torch(values).to(device) for name, values in file.read_all().items()}
    return tensors if file.has_names else (tensors[""],)


def load_names(texts: Sequence[str]) -> dict[str, str]:
    """Each text is pairs, or a JSON file that holds an object."""
    return _unique(pair for text in texts for pair in (_pairs(text) if "=" in text else _json_pairs(text)))


def parse_settings(texts: Sequence[str]) -> dict[str, str]:
    return _unique(pair for text in texts for pair in _pairs(text))


def default_case(port: str) -> str:
    """The name to file a result under. It has no folder, since that may differ from one run to the next."""
    return Path(port).absolute().name


def source_files(*texts: str | None) -> list[Path]:
    """The files that these arguments name."""
    return [Path(text.rpartition(":")[0] if _names_code(text) else text) for text in texts if text]


def _names_code(text: str) -> bool:
    return bool(_IN_CODE.fullmatch(text)) and not Path(text).exists()


def _tensor_path(text: str) -> Path:
    if text.endswith(".py"):
        raise InputError(f"say what to take from {text}, as in {text}:name")
    if not (text and Path(text).exists()):
        raise InputError(f"there is no file or folder {text!r:.200}. For code, write {_FORMS}.")
    return Path(text)


def _model_in(text: str, may_be_dumps: bool) -> Any:
    found = _object_in(text)
    # What `torch.compile` makes of a module is a module too.
    if callable(found) and not isinstance(found, torch.nn.Module):
        found = _called(found, text)
    if callable(found) or (may_be_dumps and isinstance(found, Mapping)):
        return found
    raise InputError(
        f"{text} is of type {type(found).__name__}; expected a module, or a function that returns one"
    )


def _called(function: Any, text: str) -> Any:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise InputError(f"{text} is called with no arguments, but is {error}") from None
    return function()


def _object_in(text: str) -> Any:
    source, _, path = text.rpartition(":")
    found: Any = _import_file(Path(source).resolve()) if source.endswith(".py") else _import_module(source)
    for name in path.split("."):
        if not hasattr(found, name):
            raise InputError(
                f"in {source}: {unknown('name', name, [x for x in dir(found) if x[0] != '_']):.300}"
            )
        found = getattr(found, name)
    return found


@cache
def _import_file(path: Path) -> ModuleType:
    """Runs a file once, however many arguments name it or import it. It can import its neighbours."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    sys.path.insert(0, str(path.parent))
    known = find_spec(path.stem) if path.stem.isidentifier() else None
    if known and known.origin == str(path):
        return importlib.import_module(path.stem)
    # Its own name is that of another module, or cannot be imported.
    name = re.sub(r"\W", "_", str(path))
    spec = spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    """Looks in the current folder too, as `python -m` does."""
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # If it is the module's own import that failed, the traceback shows where.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module {error.name!r}") from None


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    for setting in text.split(","):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise InputError(f"cannot read {setting!r:.100}; write key=value,key=value")
        yield key, value


def _json_pairs(path: str) -> list[tuple[str, str]]:
    try:
        names = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"expected name=name, or a JSON file, but cannot read {path!r:.200}: {error}"
        ) from None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(f'{path} must hold one object, such as {{"port.name": "reference.name"}}')
    return list(names.items())


def _unique(pairs: Iterator[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise InputError(f"{key!r:.100} is given twice")
    return found
