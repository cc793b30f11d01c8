"""Tensile's input patterns. Its dimension 0 is the axis with the smallest stride."""

import math
from collections.abc import Callable

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.guards import poison
from ulpwatch.inputs.generators import Stream
from ulpwatch.tensors.dtypes import (
    Array,
    DType,
    bits_of,
    format_of,
    integer_range,
    is_complex,
    is_integer,
    is_unsigned,
    part_dtype,
    without_spare_bits,
)
from ulpwatch.tensors.layout import Layout
from ulpwatch.tensors.rounding import round_to

# Takes a real dtype, and gives values that broadcast to the layout's shape.
Pattern = Callable[[Stream, DType, Layout], Array | float]


def _random(stream: Stream, dtype: DType, layout: Layout) -> Array:
    limit = {"float32": 100, "float64": 1000}.get(dtype.name, 3)
    return stream.randint(-limit, limit + 1, layout.shape, np.int64)


def _random_narrow(stream: Stream, dtype: DType, layout: Layout) -> Array:
    exponents = stream.randint(-189 if dtype == np.float64 else -100, 1, layout.shape, np.int64)
    signs = stream.randint(0, 2, layout.shape, np.int64) * 2 - 1
    steps = 2 ** format_of(dtype).fraction_bits
    return np.asarray(
        np.ldexp(signs * (1 + stream.randint(0, steps, layout.shape, np.int64) / steps), exponents)
    )


def _random_limited(stream: Stream, dtype: DType, layout: Layout) -> Array:
    if not is_integer(dtype):
        return stream.uniform(-1, 1, layout.shape)
    low, high = integer_range(dtype) if bits_of(dtype) < 8 else (-128, 128)
    return stream.randint(low, high + 1, layout.shape, np.int64)


def _element_numbers(layout: Layout) -> Array:
    """Each element's number in memory order."""
    slowest_first = layout.axes_fastest_first[::-1]
    numbers = np.arange(math.prod(layout.shape)).reshape([layout.shape[axis] for axis in slowest_first])
    return numbers.transpose(np.argsort(slowest_first).tolist())


def _coordinate(layout: Layout, dimension: int) -> Array | float:
    if dimension >= len(layout.shape):
        return 0
    return np.indices(layout.shape, sparse=True)[layout.axes_fastest_first[dimension]]


def _largest(dtype: DType) -> Array:
    return np.array(integer_range(dtype)[1] if is_integer(dtype) else format_of(dtype).largest, dtype)


PATTERNS: dict[str, Pattern] = {
    "zero": lambda *_: 0,
    "one": lambda *_: 1,
    "two": lambda *_: 2,
    "neg_one": lambda *_: -1,
    "max": lambda _, dtype, __: _largest(dtype),
    "denorm_min": lambda _, dtype, __: format_of(dtype).smallest_subnormal,
    "denorm_max": lambda _, dtype, __: format_of(dtype).smallest_normal - format_of(dtype).smallest_subnormal,
    "nan": lambda *_: math.nan,
    "inf": lambda *_: math.inf,
    "bad_input": lambda _, dtype, __: poison(dtype, for_output=False)[0, ...],
    "bad_output": lambda _, dtype, __: poison(dtype, for_output=True)[0, ...],
    "random": _random,
    "random_narrow": _random_narrow,
    "random_neg_pos_limited": _random_limited,
    "serial_idx": lambda _, __, layout: _element_numbers(layout),
    "serial_dim0": lambda _, __, layout: _coordinate(layout, 0),
    "serial_dim1": lambda _, __, layout: _coordinate(layout, 1),
    "identity": lambda _, __, layout: np.equal(_coordinate(layout, 0), _coordinate(layout, 1)),
    "trig_sin": lambda _, __, layout: np.sin(_element_numbers(layout)),
    "trig_cos": lambda _, __, layout: np.cos(_element_numbers(layout)),
    "trig_abs_sin": lambda _, __, layout: np.abs(np.sin(_element_numbers(layout))),
    "trig_abs_cos": lambda _, __, layout: np.abs(np.cos(_element_numbers(layout))),
}
_FLOATS_ONLY = ("denorm_min", "denorm_max", "nan", "inf", "random_narrow")
# In a complex tensor these fill both parts. The others leave the imaginary part 0.
_BOTH_PARTS = ("max", "denorm_min", "denorm_max", "nan", "inf", "bad_input", "bad_output")


def check_pattern(name: str, dtype: DType) -> None:
    if is_integer(dtype):
        has_values = name not in _FLOATS_ONLY
    else:
        form = format_of(dtype)
        has_values = {
            "inf": form.has_infinity,
            "nan": form.has_nan,
            "neg_one": form.is_signed,
            "denorm_min": form.fraction_bits > 0,
            "denorm_max": form.fraction_bits > 0,
        }.get(name, True)
    if not has_values:
        raise InputError(f"{dtype.name} has no values for the pattern {name}")


def fill_pattern(name: str, dtype: DType, layout: Layout, stream: Stream) -> Array:
    def part() -> Array:
        values = np.asarray(PATTERNS[name](stream, part_dtype(dtype), layout))
        # An unsigned integer saturates at zero, but e8m0 would make a NaN.
        values = np.abs(values) if is_unsigned(dtype) and not is_integer(dtype) else values
        return without_spare_bits(round_to(values, part_dtype(dtype)))

    tensor = np.zeros(layout.shape, dtype)
    tensor[...] = part()
    if is_complex(dtype) and (name in _BOTH_PARTS or name.startswith("random")):
        tensor.imag[...] = part()
    return tensor
