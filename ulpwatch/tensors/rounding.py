"""Rounding to a dtype, once and to nearest even, and the handling of subnormal numbers."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import (
    Array,
    DType,
    FloatFormat,
    format_of,
    integer_range,
    is_complex,
    is_integer,
    widen,
)

# FE_DFL_ENV in glibc and musl, and more room than any processor's fenv_t takes.
_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)
_ENVIRONMENT_BYTES = 256


def spacing(values: Array, float_format: FloatFormat) -> Array:
    """The size of one ULP at each finite value, as if the format's range had no top."""
    _, exponents = np.frexp(np.maximum(np.abs(values), float_format.smallest_normal))
    return asarray(np.ldexp(1.0, exponents - 1 - float_format.fraction_bits))


def round_to(values: Array, dtype: DType) -> Array:
    """Rounds to `dtype`. NaN stays NaN where the dtype has one.

    Beyond the range, integers and floats of up to 8 bits saturate, and other floats become infinite. Infinity
    stays infinite where the dtype has one, and saturates elsewhere. In e8m0 a tie goes up, as in PyTorch,
    zero becomes the smallest value, and a negative number becomes NaN.
    """
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if is_integer(dtype):
            low, high = integer_range(dtype)
            # The next float down, because 2**63 - 1 as a float is already out of range.
            return asarray(np.clip(np.rint(widen(values)), low, np.floor(np.nextafter(high + 1, 0))), dtype)
        if is_complex(dtype) or dtype.itemsize >= 4:
            return values.astype(dtype)
        return asarray(_round_narrow(widen(values), format_of(dtype)), dtype)


def has_no_nearest(values: Array, dtype: DType) -> Array:
    """Where `round_to` would give something unrelated: for a NaN in float4, or zero or less in e8m0."""
    form = format_of(dtype)
    return asarray(np.isnan(values) & (not form.has_nan) | (values.real <= 0) & (not form.is_signed))


def flush_to_zero(values: Array, dtype: DType) -> Array:
    """Zeroes the values that are subnormal in `dtype`."""
    if is_integer(dtype):
        return values
    return np.where(np.abs(values) < format_of(dtype).smallest_normal, 0.0, values)


def _round_narrow(values: Array, float_format: FloatFormat) -> Array:
    # Not a plain cast: that turns a float8 overflow into NaN, and may round twice by way of float32.
    step = spacing(values, float_format)
    rounded = np.rint(values / step) * step
    if not float_format.saturates:
        return asarray(rounded)
    if not float_format.is_signed:
        return np.where(
            values < 0, np.nan, np.clip(rounded, float_format.smallest_normal, float_format.largest)
        )
    clipped = np.clip(rounded, -float_format.largest, float_format.largest)
    return np.where(np.isinf(values) & float_format.has_infinity, values, clipped)


@contextmanager
def keep_subnormals() -> Iterator[None]:
    """Makes this thread, and those it starts, compute with subnormal numbers inside the `with` block.

    After `torch.set_flush_denormal`, or loading a library built with -ffast-math, 1e-40 would equal 0.
    """
    if sys.float_info.min / 2 > 0 or sys.platform != "linux":
        yield
        return
    library, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    library.fegetenv(saved)
    library.fesetenv(_DEFAULT_ENVIRONMENT)
    try:
        yield
    finally:
        library.fesetenv(saved)


def fits(values: Array, dtype: DType) -> bool:
    """Whether a real dtype represents all the values."""
    return np.array_equal(widen(values), widen(round_to(values.real, dtype)), equal_nan=True)
