"""Floats of any format in generated code: from their bits to float64, and back."""

import math
import struct

from llvmlite import ir

from ulpwatch.scan.compiled.codegen import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    NO_POISON,
    Value,
    converts_halves,
    is_nan,
    larger,
    smaller,
    where,
)
from ulpwatch.tensors.dtypes import FloatFormat

_SINGLE_MIN_EXPONENT, _HALF_MIN_EXPONENT = -126, -14

_HALF_INFINITY = 0x7C00
# The exponent field of a float32 integer, less its bit length.
LENGTH_BIAS = 126
NEAR_STEPS = 2**23


def decode(bits: Value, form: FloatFormat) -> Value:
    """Takes integers of the format's width, and gives float64."""
    if form.bits >= 32:
        return bits.view(F64 if form.bits == 64 else F32).to(F64)
    if form.min_exponent == _SINGLE_MIN_EXPONENT:
        return (bits.to(I32) << 32 - form.bits).view(F32).to(F64)
    sign, top = 1 << form.bits - 1, _ordinal_of_largest(form)
    wide = bits.to(I16)
    size = wide & sign - 1
    # A format whose every pattern is a number gives up its negative zero for NaN.
    nan = wide.equals(sign) if top == sign - 1 else size > top + form.has_infinity
    if converts_halves() and form.has_infinity:
        return (wide << 16 - form.bits).view(F16).to(F32).to(F64)
    if converts_halves() and top << 10 - form.fraction_bits < _HALF_INFINITY:
        half = where(nan, -1, size << 10 - form.fraction_bits | (wide ^ size) << 16 - form.bits)
        return (half.view(F16).to(F32) * 2.0 ** (form.min_exponent - _HALF_MIN_EXPONENT)).to(F64)
    normal = (size.to(I32) << 23 - form.fraction_bits) + (form.min_exponent - _SINGLE_MIN_EXPONENT << 23)
    subnormal = size.to(I32).to(F32) * form.smallest_subnormal
    value = where(size < 1 << form.fraction_bits, subnormal, normal.view(F32))
    if form.has_infinity:
        value = where(size.equals(top + 1), math.inf, value)
    signed = value.view(I32) | (wide ^ size).to(I32) << 32 - form.bits
    return where(nan, -1, signed).view(F32).to(F64)


def distance(first: Value, second: Value, form: FloatFormat) -> Value:
    """The steps between two bit patterns, unsigned. The two zeros are 0 apart."""
    one, other = (bits & (1 << form.bits - 1) - 1 for bits in (first, second))
    return where(first ^ second < 0, one + other, (one - other).intrinsic("abs", flags=[NO_POISON]))


def near_distance(first: Value, second: Value) -> Value:
    """`distance` for float32 numbers, if it gives less than `NEAR_STEPS`. Opposite signs never do."""
    return (first - second).intrinsic("abs", flags=[NO_POISON])


def round_to(value: Value, form: FloatFormat, finite: Value) -> tuple[Value, Value]:
    """As `tensors.rounding.round_to`. Gives the result as float64, and its bits."""
    if form.bits >= 32:
        rounded = value.to(F64 if form.bits == 64 else F32)
        return rounded.to(F64), rounded.view(ir.IntType(form.bits))
    size = smaller(abs(value), 2 * form.largest)
    # Adding this leaves room for just the bits that the format keeps, so the hardware rounds to even.
    carrier = binade(size, form) * 2.0 ** (52 - form.fraction_bits)
    size = (size + carrier) - carrier
    size = smaller(size, form.largest) if form.saturates else where(size > form.largest, math.inf, size)
    if form.saturates and form.has_infinity:
        size = where(~finite & abs(value).equals(math.inf), math.inf, size)
    rounded = where(~finite & is_nan(value), value, size.intrinsic("copysign", value))
    return rounded, _encode(rounded.to(F32), form)


def binade(size: Value, form: FloatFormat) -> Value:
    """The power of two at or below a finite value, but no less than the smallest normal number."""
    return larger((size.view(I64) & 0x7FF << 52).view(F64), form.smallest_normal)


def length_code(number: Value, near: bool) -> Value:
    """A byte for each unsigned integer: 0 for 0, and otherwise its bit length plus `LENGTH_BIAS`.

    With `near` it is quicker, but right only below `NEAR_STEPS`.
    """
    if number.element == I64:
        zeros = number.intrinsic("ctlz", flags=[NO_POISON])
        return where(number.equals(0), 0, number.like(64 + LENGTH_BIAS) - zeros).to(I8)
    # Few processors count a vector's zeros. A float's exponent does, once no carry can reach the top bit.
    if near or number.element != I32:
        return (number.to(I32).to(F32).view(I32) >> 23).to(I8)
    return smaller((number & ~(number >> 1)).to(F32).view(I32) >> 23, 32 + LENGTH_BIAS).to(I8)


def _encode(single: Value, form: FloatFormat) -> Value:
    size, shift = abs(single), 23 - form.fraction_bits
    steps = size.view(I32) >> shift
    if form.min_exponent != _SINGLE_MIN_EXPONENT:
        normal = steps - (form.min_exponent - _SINGLE_MIN_EXPONENT << form.fraction_bits)
        subnormal = (smaller(size, form.smallest_normal) * (1 / form.smallest_subnormal)).to(I32)
        steps = smaller(where(size < form.smallest_normal, subnormal, normal), _ordinal_of_largest(form) + 1)
    return (steps | single.view(I32) >> 31 << form.bits - 1).to(ir.IntType(form.bits))


def _ordinal_of_largest(form: FloatFormat) -> int:
    (single,) = struct.unpack("I", struct.pack("f", form.largest))
    rebased = single - (form.min_exponent - _SINGLE_MIN_EXPONENT << 23)
    return int(rebased >> 23 - form.fraction_bits)
