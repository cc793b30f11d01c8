"""What `torch.save` writes, read by PyTorch's restricted unpickler, which runs none of the file's code."""

import importlib
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_DEPTH, MAX_LIST_ITEMS
from ulpwatch.tensors.convert import as_array, is_torch
from ulpwatch.tensors.file_formats.base import TensorEntry, check_directory_size, check_tensor_count

# The format before 1.6 starts with this pickled number.
LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
# Before this version, a file could run code in spite of `weights_only`.
_OLDEST_SAFE = "2.6"
_PIECE_BYTES = 2**20
_ADVICE = "save only tensors, or a dict or list of them such as a state_dict"


def is_torch_archive(head: bytes) -> bool:
    """PyTorch writes the pickle first."""
    length = int.from_bytes(head[26:28], "little")
    return head.startswith(b"PK\x03\x04") and head[30 : 30 + length].endswith(b"data.pkl")


def torch_entries(path: Path, is_archive: bool) -> dict[str, TensorEntry]:
    """A bare tensor is under "". Others are named by their paths, and what is no tensor is left out."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise InputError("reading a .pt file needs PyTorch: pip install torch") from None
    if torch.__version__ < _OLDEST_SAFE:
        raise InputError(f"reading a .pt file safely needs PyTorch {_OLDEST_SAFE} or later")
    try:
        extents = _checked_extents(path) if is_archive else set()
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except InputError:
        raise
    # The unpickler raises whatever a damaged file leads it to.
    except Exception as error:
        raise InputError(_why_not_loaded(str(error), is_archive)) from None
    members = list(islice(_members("", saved, MAX_DEPTH), MAX_LIST_ITEMS + 1))
    if len(members) > MAX_LIST_ITEMS:
        raise InputError(f"it holds more than {MAX_LIST_ITEMS:,} values; {_ADVICE}")
    tensors = [(name, x) for name, x in members if is_torch(x)]
    check_tensor_count(len(tensors))
    if len(dict(tensors)) < len(tensors):
        raise InputError("two of its tensors have one name, once nested keys are joined by dots")
    dense = [x for _, x in tensors if x.layout == torch.strided and not (x.is_nested or x.is_meta)]
    # Mapped in place, a tensor would run on into whatever follows its data.
    mapped = [x for x in dense if is_archive and x.numel() and type(x) in (torch.Tensor, torch.nn.Parameter)]
    if any(x.untyped_storage().nbytes() not in extents for x in mapped):
        raise InputError("the .pt file is damaged: a tensor's data has the wrong size")
    # An expanded tensor takes far more memory than file.
    unpacked = {id(x): x.numel() * x.itemsize for x in dense if not x.is_contiguous()}
    return {name: TensorEntry(partial(as_array, x), unpacked.get(id(x), 0)) for name, x in tensors}


def _checked_extents(path: Path) -> set[int]:
    """The sizes of the tensors' data. PyTorch verifies no checksum of what it maps."""
    with zipfile.ZipFile(path) as archive:
        pickled, *members = archive.infolist()
        check_directory_size(pickled.file_size)
        stored = [x for x in members if "/data/" in x.filename]
        # Mapped in place, a compressed tensor would be read as garbage.
        if any(x.compress_type != zipfile.ZIP_STORED for x in stored):
            raise InputError("the .pt file was compressed after it was saved; save it again with torch.save")
        if sum(x.file_size for x in stored) > path.stat().st_size:
            raise zipfile.BadZipFile("its members overlap")
        # Checksums can be turned off, and are then all 0.
        for member in stored if pickled.CRC else ():
            with archive.open(member) as stream:
                while stream.read(_PIECE_BYTES):
                    pass
    return {x.file_size for x in stored}


def _why_not_loaded(error: str, is_archive: bool) -> str:
    named = re.search(r"GLOBAL ([\w.]{1,100})", error)
    if named or "TorchScript" in error:
        kind = f" ({named[1]})" if named else ""
        return f"it holds objects{kind}, which are never loaded, because that can run code; {_ADVICE}"
    if "Unsupported operand" in error:
        return "the .pt file is damaged, or was saved with a `pickle_protocol` that cannot be read safely"
    old = "" if is_archive else ", or has a dtype such as float8 that PyTorch cannot read from its old format"
    return f"the .pt file is truncated or damaged{old}"


def _members(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, Mapping | list | tuple):
        if not depth:
            raise InputError(f"its members are nested too deeply; {_ADVICE}")
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(f"{path}.{key}" if path else str(key), member, depth - 1)
