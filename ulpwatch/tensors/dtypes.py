"""The supported dtypes. A `FloatFormat` describes each float, so that other code needs no case for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ulpwatch.errors import look_up

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

Tensors = Mapping[str, Array]

# The coordinates of some elements: one array for each axis.
Index = tuple[Array, ...]


@dataclass(frozen=True)
class FloatFormat:
    bits: int
    fraction_bits: int
    min_exponent: int  # of the smallest normal number
    largest: float
    has_infinity: bool = True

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
        return self.bits == 8


def _format(scalar_type: Any, has_infinity: bool = True) -> tuple[DType, FloatFormat]:
    info = ml_dtypes.finfo(scalar_type)  # type: ignore[no-untyped-call]
    return np.dtype(scalar_type), FloatFormat(
        info.bits, info.nmant, info.minexp, float(info.max), has_infinity
    )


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
    ]
)


DTYPES: dict[str, DType] = {
    dtype.name: dtype for dtype in [*FORMATS, *map(np.dtype, [*_INTEGERS, "bool", "complex64", "complex128"])]
}


def parse_dtype(name: object) -> DType:
    return look_up("dtype", name, DTYPES)


def dtype_of(array: Array) -> DType:
    """The array's dtype in this machine's byte order. Refuses text, objects and other unsupported kinds."""
    return _native(array.dtype)


@lru_cache(maxsize=256)
def _native(dtype: DType) -> DType:
    """Cached, because NumPy works out a dtype's name anew each time, and slowly."""
    return parse_dtype(dtype.name)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_integer(dtype: DType) -> bool:
    """True for bool too, which is compared as 0 and 1."""
    return dtype.kind in "iub"


def part_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's real part. Any other dtype is returned unchanged."""
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def format_of(dtype: DType) -> FloatFormat:
    return FORMATS[part_dtype(dtype)]


def integer_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def widen(array: Array) -> Array:
    """The values as float64 or complex128: exact, except for integers beyond 2**53."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.complex128 if is_complex(array.dtype) else np.float64, copy=False)


def python_values(array: Array) -> Any:
    """Nested lists of Python numbers, with every integer exact."""
    return (array if is_integer(array.dtype) else widen(array)).tolist()
