"""Reads a port's dumps: the outputs of its modules by name, from any runtime."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module

from ulpwatch.error_model.hardware import hardware_of
from ulpwatch.errors import InputError, MismatchError, unknown, within
from ulpwatch.models.calls import run_reference
from ulpwatch.models.live import Inputs
from ulpwatch.models.modules import ROOT, joined, leaves, named_arguments, named_modules, plain_name
from ulpwatch.models.recording import PortCall, Recording, Stored, TensorStore, renamed
from ulpwatch.models.verdicts import relative_error
from ulpwatch.report.model import join_names
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Shape, is_integer, widen
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.file_formats.hex import HEX_SUFFIXES
from ulpwatch.tensors.files import label_errors, open_file
from ulpwatch.tensors.rounding import fits, round_to

Reader = Callable[[], Array]
_SUFFIXES = (
    ".npy",
    ".npz",
    ".safetensors",
    ".gguf",
    ".csv",
    ".tsv",
    ".txt",
    ".bin",
    ".raw",
    ".pt",
    ".pth",
    ".pb",
    *HEX_SUFFIXES,
)
# Fewer values might all fit 16 bits by chance.
_FEWEST_TO_INFER_DTYPE = 32
# A 16-bit port may keep a few modules, such as its norms, in float32.
_NARROW_SHARE = 0.75


class _Dump(NamedTuple):
    label: str
    # The call's number from 0, if the name gives one, and the rest of the name after the module's.
    number: int | None
    member: str
    read: Reader


class _Seen(NamedTuple):
    """One of the reference's calls of a module that has dumps."""

    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    integers: set[str]
    # How far its first output is from the module's first dump.
    distance: float


def read_dumps(
    source: object, inputs: Inputs, reference: Module, names: Mapping[str, str], store: TensorStore
) -> Recording:
    modules = named_modules(reference)
    known = set(modules.values())
    own_dtype = next((x.dtype for x in reference.parameters() if x.is_floating_point()), torch.float32)
    widest = DTYPES[str(own_dtype).removeprefix("torch.")]
    dumps: dict[str, list[_Dump]] = defaultdict(list)
    strays, readers = [], dict(_readers(source, widest))
    for label, read in readers.items():
        if found := _parse_name(label, known, names):
            dumps[found[0]].append(_Dump(label, *found[1:], read))
        else:
            strays.append(label)
    seen = _survey(reference, inputs, dumps)
    placed: dict[tuple[str, int, bool, str], tuple[_Dump, Shape]] = {}
    for name, own in dumps.items():
        for dump in own:
            if place := _place(dump, seen[name]):
                if (key := (name, *place[:3])) in placed:
                    raise InputError(
                        f"the dumps {placed[key][0].label!r} and {dump.label!r} are of one tensor", "model"
                    )
                placed[key] = dump, place[3]
            else:
                strays.append(dump.label)
    if all(is_input for _, _, is_input, _ in placed):
        example = (
            f" There is an {unknown('module', strays[0], [x for x in modules.values() if x]):.300}"
            if strays
            else ""
        )
        raise InputError(f"no dump is the output of one of the reference's modules.{example}", "model")
    dtype, is_inferred = _computed_in([dump.read for dump, _ in placed.values()], widest)
    calls: dict[str, list[PortCall | None]] = {
        name: [PortCall({}) for _ in seen[name]] for name, *_ in placed
    }
    for (name, number, is_input, path), (dump, shape) in placed.items():
        call = calls[name][number]
        assert call
        with within(f"the dump {dump.label!r}"):
            values = dump.read()
            if not is_input and is_integer(values.dtype) != (path in seen[name][number].integers):
                values = _as_other_kind(values)
            (call.arguments if is_input else call.outputs)[path] = _fitted(values, shape, dtype, store)
    recording = Recording(calls, getattr(torch, dtype.name), is_inexact=True, hardware=hardware_of(source))
    recording.strays = {label: readers[label]().shape for label in strays}
    if strays:
        recording.warnings["unpaired"] = (
            f"These dumps are of no tensor that the reference computes: {join_names(strays)}."
        )
    if is_inferred:
        recording.warnings["dtype"] = (
            f"Most dumps hold {dtype.name} values, so the port is judged as one in {dtype.name}."
        )
    return recording


def _readers(source: object, dtype: DType) -> Iterator[tuple[str, Reader]]:
    """Each dump by its name. A file is read only when it is needed. Raw bytes and hex hold `dtype`."""
    if isinstance(source, Mapping):
        for name, value in source.items():
            if not isinstance(name, str):
                raise InputError(f"expected the names of modules as keys, got {name!r:.60}", "model")
            yield from _members(name, value)
        return
    assert isinstance(source, str | os.PathLike)
    path = Path(source)
    files = sorted(x for x in path.iterdir() if _is_dump(x)) if path.is_dir() else [path]
    for each in files:
        with label_errors(str(each)):
            count = each.stat().st_size // dtype.itemsize
        suffix = each.suffix.lower()
        shape = (count,) if suffix in (".bin", ".raw") else None
        file = open_file(
            each, StatedType(dtype if shape or suffix in HEX_SUFFIXES else None, shape), str(each)
        )
        # In a folder, a file of one tensor is named for its module, whatever it calls the tensor.
        is_named = file.has_names and (each is path or len(file.entries) > 1 or suffix == ".gguf")
        for name in file.entries:
            yield (name if is_named else each.stem), (file.pick(name) if file.has_names else file).read


def _is_dump(path: Path) -> bool:
    """A folder may also hold notes and settings."""
    return path.is_file() and path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")


def _members(name: str, value: Any) -> Iterator[tuple[str, Reader]]:
    if isinstance(value, Mapping | tuple) or (isinstance(value, list) and any(map(_is_structure, value))):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(joined(name or ROOT, key), member)
    elif hasattr(value, "shape") or isinstance(value, list | int | float | str):
        with within(f"the dump {name!r}"):
            as_array(value)
        yield name, lambda: as_array(value)


def _is_structure(member: object) -> bool:
    return hasattr(member, "shape") or isinstance(member, Mapping | tuple)


def _parse_name(label: str, known: set[str], names: Mapping[str, str]) -> tuple[str, int | None, str] | None:
    """The module, the call's number and the member, for a name such as `h.0.attn #2.1`."""
    match = re.fullmatch(r"(.*?)\s*#([1-9]\d*)(\..*)?", label := plain_name(label.strip()))
    name, number = (match[1] + (match[3] or ""), int(match[2]) - 1) if match else (label, None)
    parts = renamed(name, names)[0].removeprefix(ROOT).strip(".").split(".")
    for length in range(len(parts), -1, -1):
        if (module := ".".join(parts[:length])) in known:
            return module, number, ".".join(parts[length:])
    return None


def _survey(reference: Module, inputs: Inputs, dumps: Mapping[str, list[_Dump]]) -> dict[str, list[_Seen]]:
    names, seen = named_modules(reference), defaultdict[str, list[_Seen]](list)

    def intercept(module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        taken = {path: tuple(x.shape) for path, x in leaves(named_arguments(module, args, kwargs)).items()}
        output = run(*args, **kwargs)
        if (name := names[module]) in dumps and (outputs := leaves(output)):
            dump, own = dumps[name][0].read(), as_array(next(iter(outputs.values())))
            distance = relative_error(dump.reshape(own.shape), own) if dump.size == own.size else np.inf
            shapes = {path: tuple(x.shape) for path, x in outputs.items()}
            integers = {path for path, x in outputs.items() if not (x.is_floating_point() or x.is_complex())}
            seen[name].append(_Seen(taken, shapes, integers, distance or 0.0))
        return output

    run_reference(reference, inputs, intercept)
    return seen


def _place(dump: _Dump, calls: list[_Seen]) -> tuple[int, bool, str, Shape] | None:
    """The call's number, whether the dump is of an input, and the tensor's path and shape."""
    number, member = dump.number, dump.member
    head, _, rest = member.partition(".")
    if number is None and calls and head.isdigit() and member not in calls[0].outputs:
        # A list with an entry for each call.
        number, member = int(head), rest
        head, _, rest = member.partition(".")
    elif number is None and len(calls) > 1:
        # A hook that overwrites its entry leaves the last call's. Beside numbered ones it is the first.
        number = min((0, len(calls) - 1), key=lambda x: calls[x].distance)
    if (number := number or 0) >= len(calls):
        return None
    is_input = head == "input" and member not in calls[number].outputs
    shapes = calls[number].inputs if is_input else calls[number].outputs
    member = rest if is_input or (head == "output" and member not in shapes) else member
    path = member if member in shapes else next(iter(shapes), None) if member in ("", "0") else None
    return None if path is None else (number, is_input, path, shapes[path])


def _computed_in(readers: list[Reader], widest: DType) -> tuple[DType, bool]:
    """The port's dtype, and whether only the values show it. Dumps are often widened to float32."""
    narrow = [x for x in (DTYPES["bfloat16"], DTYPES["float16"]) if x.itemsize < widest.itemsize]
    dtypes, dumps, fitting, fractions = {widest}, 0, Counter[DType](), Counter[DType]()
    for values in (read() for read in readers):
        if _is_real(values) and values.itemsize > 1:
            dtypes.add(values.dtype)
            # Whole numbers, such as a mask's, fit anything.
            count = int(np.count_nonzero(np.nan_to_num(widen(values)) % 1))
            dumps += bool(count)
            for dtype in (x for x in narrow if count and fits(values, x)):
                fitting[dtype] += 1
                fractions[dtype] += count
    narrowest = min(dtypes, key=lambda x: (x.itemsize, x == widest))
    for dtype in narrow if narrowest.itemsize > 2 else ():
        if fitting[dtype] >= _NARROW_SHARE * dumps and fractions[dtype] >= _FEWEST_TO_INFER_DTYPE:
            return dtype, True
    return narrowest, False


def _is_real(values: Array) -> bool:
    return not is_integer(values.dtype) and values.dtype.kind != "c"


def _as_other_kind(values: Array) -> Array:
    """Text and some runtimes give integers as floats. Integers in place of floats are usually their bits."""
    if is_integer(values.dtype) or (widen(values) % 1).any():
        kind = "floats" if is_integer(values.dtype) else "integers"
        raise MismatchError(f"it holds {values.dtype.name}, but the reference gives {kind}")
    return values.astype(np.int64)


def _fitted(values: Array, shape: Shape, dtype: DType, store: TensorStore) -> Stored:
    """Runtimes drop and merge axes, and text has no dtype. Any other shape may hide a transposition."""
    if values.shape != shape and not _merges(values.shape, shape):
        raise MismatchError(f"its shape is {list(values.shape)}, but the reference's is {list(shape)}")
    is_wider = _is_real(values) and values.itemsize > dtype.itemsize
    if is_wider and (values.itemsize == 8 or fits(values, dtype)):
        values = round_to(widen(values), dtype)
    return store.keep(values.reshape(shape))


def _merges(first: Shape, second: Shape) -> bool:
    """Whether one shape is the other with some neighbouring axes merged."""
    coarse, fine = sorted(({1, *np.cumprod(x, dtype=int).tolist()} for x in (first, second)), key=len)
    return coarse <= fine and int(np.prod(first)) == int(np.prod(second))
