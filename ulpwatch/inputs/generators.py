"""Generated inputs. They are regenerated, not stored, so a released stream must never change."""

import hashlib
import math
from collections.abc import Callable

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.tensors.dtypes import Array, is_complex, is_integer, part_dtype
from ulpwatch.tensors.layout import TensorType, folded_shape
from ulpwatch.tensors.rounding import round_to

# RandomState, because NumPy has frozen its streams and makes no such promise for Generator.
Stream = np.random.RandomState

GENERATORS: dict[str, Callable[[Stream, int], Array]] = {
    "normal": lambda stream, size: stream.standard_normal(size),
    "uniform": lambda stream, size: stream.uniform(-1, 1, size),
    "zeros": lambda stream, size: np.zeros(size),
    "ones": lambda stream, size: np.ones(size),
    "arange": lambda stream, size: np.arange(size, dtype=np.float64),
}
_RANDOM = ("normal", "uniform")


def seeded_stream(seed: int | str, input_name: str) -> Stream:
    digest = hashlib.sha256(f"{seed}\0{input_name}".encode()).digest()
    return Stream(np.frombuffer(digest, "<u4"))


def generate(init: str, tensor: TensorType, stream: Stream, scale: float = 1.0, offset: float = 0.0) -> Array:
    """`scale * value + offset`, rounded once. A random complex value draws each part."""
    draws_parts = is_complex(tensor.dtype) and init in _RANDOM
    with np.errstate(over="ignore"):
        values = (
            GENERATORS[init](stream, math.prod(tensor.shape) * (2 if draws_parts else 1)) * scale + offset
        )
    if draws_parts:
        return round_to(values, part_dtype(tensor.dtype)).view(tensor.dtype).reshape(tensor.shape)
    if is_integer(tensor.dtype) and tensor.dtype.kind != "i":
        values = np.abs(values)
    return round_to(values, tensor.dtype).reshape(tensor.shape)


def generate_indices(tensor: TensorType, stream: Stream, limit: int, distinct: bool) -> Array:
    """From 0 up to `limit`. With `distinct`, no row repeats a value."""
    rows, length = folded_shape(tensor.shape)
    if tensor.size and limit < (length if distinct else 1):
        raise InputError(f"cannot draw {length} {'distinct ' * distinct}indices from {limit} values")
    if distinct:
        values = np.array([stream.permutation(limit)[:length] for _ in range(rows)])
    else:
        values = stream.randint(0, max(limit, 1), tensor.size, np.int64)
    return values.astype(tensor.dtype).reshape(tensor.shape)
