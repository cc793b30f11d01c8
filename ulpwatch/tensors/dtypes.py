"""The supported dtypes. A `FloatFormat` describes each float, so that other code needs no case for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ulpwatch.errors import look_up
from ulpwatch.tensors.arrays import asarray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

# A table, because NumPy gives int4 the kind "V" and has no `iinfo` for it.
_INTEGER_RANGES = {
    np.dtype(f"{sign}int{bits}"): (0, 2**bits - 1) if sign else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for sign in ("", "u")
    for bits in (4, 8, 16, 32, 64)
} | {np.dtype(bool): (0, 1)}

Tensors = Mapping[str, Array]

# The coordinates of some elements: one array for each axis.
Index = tuple[Array, ...]

# Values below this stand for minus infinity. BERT's -10,000 is -9,984 in bfloat16.
MASKED_BELOW = -9000.0


@dataclass(frozen=True)
class FloatFormat:
    bits: int
    fraction_bits: int
    min_exponent: int  # of the smallest normal number
    largest: float
    has_infinity: bool = True
    has_nan: bool = True
    is_signed: bool = True  # e8m0 is not, and has no zero either: it holds only powers of two

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.fraction_bits)

    @property
    def saturates(self) -> bool:
        """Whether a finite value beyond the range rounds to the largest value and not to infinity."""
        return self.bits <= 8


def _format(scalar_type: Any, **traits: bool) -> tuple[DType, FloatFormat]:
    info = ml_dtypes.finfo(scalar_type)  # type: ignore[no-untyped-call]
    return np.dtype(scalar_type), FloatFormat(info.bits, info.nmant, info.minexp, float(info.max), **traits)


FORMATS = dict(
    [
        _format(np.float64),
        _format(np.float32),
        _format(np.float16),
        _format(ml_dtypes.bfloat16),
        _format(ml_dtypes.float8_e4m3fn, has_infinity=False),
        _format(ml_dtypes.float8_e4m3fnuz, has_infinity=False),
        _format(ml_dtypes.float8_e5m2),
        _format(ml_dtypes.float8_e5m2fnuz, has_infinity=False),
        _format(ml_dtypes.float8_e8m0fnu, has_infinity=False, is_signed=False),
        _format(ml_dtypes.float6_e2m3fn, has_infinity=False, has_nan=False),
        _format(ml_dtypes.float6_e3m2fn, has_infinity=False, has_nan=False),
        _format(ml_dtypes.float4_e2m1fn, has_infinity=False, has_nan=False),
    ]
)


DTYPES: dict[str, DType] = {
    dtype.name: dtype for dtype in [*FORMATS, *_INTEGER_RANGES, np.dtype("complex64"), np.dtype("complex128")]
}


@cache
def torch_dtypes() -> dict[Any, DType]:
    """Our dtype for each of PyTorch's that has the same name."""
    import torch

    return {getattr(torch, name): dtype for name, dtype in DTYPES.items() if hasattr(torch, name)}


def parse_dtype(name: object) -> DType:
    return look_up("dtype", name, DTYPES)


def dtype_of(array: Array) -> DType:
    """The array's dtype in this machine's byte order. Refuses text, objects and other unsupported kinds."""
    return _native(array.dtype)


@lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """Cached, because NumPy works out a dtype's name anew each time, and slowly."""
    return dtype.name


@lru_cache(maxsize=256)
def _native(dtype: DType) -> DType:
    return parse_dtype(dtype.name)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_integer(dtype: DType) -> bool:
    """True for bool too, which is compared as 0 and 1."""
    return dtype.kind in "iub" or dtype in _INTEGER_RANGES


def part_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's real part. Any other dtype is returned unchanged."""
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def format_of(dtype: DType) -> FloatFormat:
    return FORMATS[part_dtype(dtype)]


def integer_range(dtype: DType) -> tuple[int, int]:
    return _INTEGER_RANGES[_native(dtype)]


def bits_of(dtype: DType) -> int:
    """The bits that a value needs. In an array, one of 4 or 6 bits still takes a whole byte."""
    if dtype in FORMATS:
        return FORMATS[dtype].bits
    return 4 if dtype.kind == "V" and is_integer(dtype) else 8 * dtype.itemsize


def is_unsigned(dtype: DType) -> bool:
    return integer_range(dtype)[0] == 0 if is_integer(dtype) else not format_of(dtype).is_signed


def is_numpy_dtype(dtype: DType) -> bool:
    """False for those of ml_dtypes, whose names np.save does not record."""
    return issubclass(dtype.type, np.number | np.bool)


def without_spare_bits(array: Array) -> Array:
    """Clears the high bits of each byte that holds a value of 4 or 6 bits. It copies only if some are set.

    They mean nothing, but ml_dtypes would read any of them as a float's sign.
    """
    if array.dtype.kind != "V" or array.itemsize > 1 or (bits := bits_of(array.dtype)) >= 8:
        return array
    codes = array.view(np.uint8)
    return asarray(codes & 2**bits - 1).view(array.dtype) if codes.max(initial=0) >> bits else array


def widen(array: Array) -> Array:
    """The values as float64 or complex128: exact, except for integers beyond 2**53."""
    wide = np.complex128 if is_complex(array.dtype) else np.float64
    if array.dtype == wide:
        return array
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return without_spare_bits(array).astype(wide)


def python_values(array: Array) -> Any:
    """Nested lists of Python numbers, with every integer exact."""
    return (array if is_integer(array.dtype) else widen(array)).tolist()
