"""Generated inputs, hard shapes and values, and inputs written out in a case.

Inputs are regenerated, not stored, so a released stream must never change.
"""

import hashlib
import math
from collections.abc import Callable, Iterable
from itertools import count

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_RANK
from ulpwatch.tensors.dtypes import (
    Array,
    DType,
    Shape,
    bits_of,
    format_of,
    integer_range,
    is_complex,
    is_integer,
    is_unsigned,
    part_dtype,
    widen,
)
from ulpwatch.tensors.layout import TensorType, folded_shape
from ulpwatch.tensors.rounding import has_no_nearest, round_to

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

# Kinds of values that break faulty kernels, while a correct one still passes.
HARD_KINDS = ("plain", "large", "tiny", "cancelling", "nonfinite")
_SMALL_PRIME = 7


def seeded_stream(seed: int | str, input_name: str, reused: Stream | None = None) -> Stream:
    """Seeding `reused` again gives the same values, in a tenth of the time that a new stream takes."""
    stream = reused or Stream()
    stream.seed(np.frombuffer(hashlib.sha256(f"{seed}\0{input_name}".encode()).digest(), "<u4"))
    return stream


def generate(
    init: str, tensor: TensorType, stream: Stream, scale: float | None = None, offset: float | None = None
) -> Array:
    """`scale * value + offset`, rounded once. A random complex value draws each part."""
    draws_parts = is_complex(tensor.dtype) and init in _RANDOM
    values = GENERATORS[init](stream, math.prod(tensor.shape) * (2 if draws_parts else 1))
    if init in _RANDOM and scale is None and offset is None:
        values = _spread(values, tensor.dtype, reach=2 if init == "normal" else 1)
    with np.errstate(over="ignore"):
        values = values * (1.0 if scale is None else scale) + (offset or 0.0)
    if draws_parts:
        return round_to(values, part_dtype(tensor.dtype)).view(tensor.dtype).reshape(tensor.shape)
    return _rounded_like(values, tensor)


def _spread(values: Array, dtype: DType, reach: float) -> Array:
    """Stretches values within `reach` of zero over a dtype of 4 or 6 bits, or over 1/4 to 4 in e8m0.

    Values of size 1 would use only a few codes, and so hide a kernel that misreads the others.
    """
    if not is_integer(dtype) and is_unsigned(dtype):
        return np.asarray(np.exp2(np.rint(2 * values / reach)))
    if bits_of(dtype) >= 8:
        return values
    if not is_integer(dtype):
        return values / reach * format_of(dtype).largest
    low, high = integer_range(dtype)
    return np.clip((low + high + values / reach * (high - low + 1)) / 2, low, high)


def _rounded_like(values: Array, tensor: TensorType) -> Array:
    """An unsigned dtype takes the magnitudes."""
    values = np.abs(values) if is_unsigned(tensor.dtype) else values
    return round_to(values, tensor.dtype).reshape(tensor.shape)


def generate_indices(tensor: TensorType, stream: Stream, limit: int, distinct: bool) -> Array:
    """Random indices from 0 to `limit - 1`. With `distinct`, no row repeats a value."""
    rows, length = folded_shape(tensor.shape)
    if tensor.size and limit < (length if distinct else 1):
        raise InputError(f"cannot draw {length} {'distinct ' * distinct}indices from {limit} values")
    if distinct:
        values = np.array([stream.permutation(limit)[:length] for _ in range(rows)])
    else:
        values = stream.randint(0, max(limit, 1), tensor.size, np.int64)
    return values.astype(tensor.dtype).reshape(tensor.shape)


def apply_hard_kind(kind: str, tensor: Array, stream: Stream, is_first: bool) -> Array:
    """Turns a generated float tensor into one of the `HARD_KINDS`.

    Only an op's first input is scaled, since scaling them all would overflow or underflow a correct product.
    """
    form, values = format_of(tensor.dtype), widen(tensor).reshape(folded_shape(tensor.shape))
    if kind == "large" and is_first:
        # Past where exp overflows, and where a float16 square does.
        values = values * min(2.0**12, 2.0 ** (math.frexp(form.largest)[1] // 2))
    elif kind == "tiny" and is_first:
        values = values * form.smallest_normal
    elif kind == "cancelling":
        values = _cancelling(values, 2.0 ** (form.fraction_bits // 2), is_first)
    elif kind == "nonfinite" and is_first and values.size:
        values = values.copy()
        # Without NaN, the infinities stand for the ends of the range.
        specials = [np.nan] * form.has_nan + [np.inf, -np.inf] * (form.has_infinity or not form.has_nan)
        # A row each, and never the last, so that some outputs stay finite.
        for row, special in zip(stream.permutation(max(len(values) - 1, 1)), specials, strict=False):
            values[row, stream.randint(values.shape[1])] = special
    return _rounded_like(values, TensorType.of(tensor))


def edge_sizes(tiles: Iterable[int]) -> set[int]:
    """1, a small prime, each tile size with its two neighbours, and a prime that spans several tiles."""
    around = {size for tile in tiles for size in (tile - 1, tile, tile + 1, prime_from(2 * tile + 1))}
    return {1, _SMALL_PRIME, *around} - {0}


def prime_from(least: int) -> int:
    return next(n for n in count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def parse_literal(values: object, dtype: DType, shape: Shape | None) -> Array:
    """Reads nested lists. A number may be text, such as "NaN", "-Infinity" or "1+2j"."""
    nested = np.array(values, dtype=object)
    if nested.ndim > MAX_RANK:
        raise InputError(f"a tensor has at most {MAX_RANK} dimensions")
    numbers = [_parse_number(value, dtype) for value in nested.flat]
    if is_integer(dtype):
        return reshape_literal(np.array(numbers, dtype).reshape(nested.shape), shape)
    exact = np.array(numbers)
    if (foreign := has_no_nearest(exact, dtype)).any():
        raise InputError(f"{exact[foreign][0]} is not a value of {dtype.name}")
    rounded = round_to(exact, dtype)
    if (overflowed := np.isfinite(exact) & np.isinf(widen(rounded))).any():
        raise InputError(f"{exact[overflowed][0]} is beyond the range of {dtype.name}")
    return reshape_literal(rounded.reshape(nested.shape), shape)


def reshape_literal(values: Array, shape: Shape | None) -> Array:
    """Gives the values this shape. They must already have it, or be flat."""
    if shape is None:
        return values
    if values.shape not in (shape, (math.prod(shape),)):
        raise InputError(f"values of shape {list(values.shape)} do not fill shape {list(shape)}")
    return values.reshape(shape)


def _cancelling(values: Array, size: float, is_first: bool) -> Array:
    """Even rows alternate in sign, so that their sums cancel. Odd rows have a mean far above their spread.

    Other inputs are nearly constant, so that a dot product with such a row cancels too.
    """
    if not is_first:
        return 1 + values / size
    rows, columns = np.arange(values.shape[0])[:, None], np.arange(values.shape[1])
    return np.asarray(values + np.where((rows % 2 == 0) & (columns % 2 == 1), -size, size))


def _parse_number(value: object, dtype: DType) -> complex:
    if isinstance(value, list):
        raise InputError("the rows have different lengths")
    try:
        if isinstance(value, int | float | str):
            if not is_integer(dtype):
                return complex(value) if is_complex(dtype) else float(value)
            low, high = integer_range(dtype)
            if (isinstance(value, str) or value == int(value)) and low <= int(value) <= high:
                return int(value)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{value!r:.40} is not a value of {dtype.name}")
