"""ggml's .gguf, read and dequantised by the optional `gguf` package."""

import importlib
import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_GGUF_HEADER_VALUES
from ulpwatch.tensors.dtypes import DTYPES, Array
from ulpwatch.tensors.file_formats.base import TensorEntry, check_tensor_count, join_pieces
from ulpwatch.tensors.layout import check_shape

GGUF_MAGIC = b"GGUF"
_PIECE_BLOCKS = 2048


def gguf_entries(path: Path) -> dict[str, TensorEntry]:
    try:
        gguf = importlib.import_module("gguf")
    except ImportError:
        raise InputError("reading .gguf needs the gguf package: pip install gguf") from None
    try:
        with np.errstate(all="raise"):
            reader = _bounded_reader(gguf, path)
    except InputError:
        raise
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise InputError(f"the .gguf file is truncated or damaged: {error!s:.200}") from None
    return {
        tensor.name: TensorEntry(
            partial(_read, gguf, tensor, swapped=reader.byte_order == "S"),
            tensor.n_elements * 4 if _is_quantised(tensor) else 0,
        )
        for tensor in reader.tensors
    }


def _bounded_reader(gguf: Any, path: Path) -> Any:
    """A `GGUFReader` with limits. The library's own reads past the end of a file with a damaged count."""
    reads = itertools.count()

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if next(reads) > MAX_GGUF_HEADER_VALUES:
                raise InputError(f"the .gguf header is past the limit of {MAX_GGUF_HEADER_VALUES:,} values")
            found = super()._get(offset, dtype, count, override_order)
            if found.size != count:
                raise ValueError("it ends too soon")
            return np.asarray(found)

        def _build_tensor_info(self, offset: int, count: int) -> Any:
            check_tensor_count(count)
            return super()._build_tensor_info(offset, count)

    return Reader(path)


def _is_quantised(tensor: Any) -> bool:
    return bool(tensor.data.dtype == np.uint8 and tensor.tensor_type.name != "BF16")


def _read(gguf: Any, tensor: Any, swapped: bool) -> Array:
    # The file lists the fastest dimension first; `data` has them in NumPy's order already.
    shape = check_shape(tuple(reversed(tensor.shape.tolist())))
    data: Array = tensor.data
    kind = tensor.tensor_type
    if data.dtype != np.uint8:
        return data
    if swapped:
        raise InputError(f"{kind.name} is not supported in a big-endian .gguf")
    if kind.name == "BF16":
        return data.view(DTYPES["bfloat16"])
    if not data.size:
        return np.empty(shape, np.float32)
    flat, step = data.reshape(-1), _PIECE_BLOCKS * gguf.GGML_QUANT_SIZES[kind][1]
    pieces = (gguf.dequantize(flat[at : at + step], kind).tobytes() for at in range(0, flat.size, step))
    try:
        with np.errstate(all="ignore"):
            return join_pieces(pieces, tensor.n_elements * 4).view(np.float32).reshape(shape)
    except NotImplementedError:
        raise InputError(f"the gguf package cannot dequantise {kind.name}") from None
