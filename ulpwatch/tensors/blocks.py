"""Blocks: cache-sized, flat pieces of an output and its reference, which rules and statistics work on.

Each per-element quantity is plain NumPy, computed on first use. NaN and overflow are routine here, so the
scan switches NumPy's floating-point warnings off.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import Array, format_of, is_complex, is_integer, widen
from ulpwatch.tensors.rounding import round_to

_UINT64_MAX = np.uint64(2**64 - 1)
# The quantities that are slow to compute and do not depend on the output's values.
_REFERENCE_QUANTITIES = ("wide_expected", "wide_rounded")

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:  # noqa: N801
        """Before Python 3.12, functools has one lock for all instances, so that threads take turns."""

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, block, owner=None):
            if block is None:
                return self
            value = block.__dict__[self._compute.__name__] = self._compute(block)
            return value


class Block(ABC):
    """The same elements of `actual` and `expected`. A `wide_` attribute is float64, or complex128.

    `aux_tensors` holds those elements of each further tensor that a rule needs, such as `bound` or `noise`.
    """

    def __init__(self, actual: Array, expected: Array, aux_tensors: Mapping[str, Array]) -> None:
        self.actual = actual
        self.expected = expected
        self.aux_tensors = aux_tensors

    def subset(self, which: Array | slice) -> Self:
        aux_tensors = {name: aux[which] for name, aux in self.aux_tensors.items()}
        block = type(self)(self.actual[which], self.expected[which], aux_tensors)
        vars(block).update(
            {name: vars(self)[name][which] for name in _REFERENCE_QUANTITIES if name in vars(self)}
        )
        return block

    def with_actual(self, actual: Array) -> Self:
        """A block for another output of the same dtype, which reuses the work done on the reference."""
        block = type(self)(actual, self.expected, self.aux_tensors)
        vars(block).update({name: getattr(self, name) for name in _REFERENCE_QUANTITIES})
        return block

    @cached_property
    def wide_actual(self) -> Array:
        return widen(self.actual)

    @cached_property
    def wide_expected(self) -> Array:
        return widen(self.expected)

    @cached_property
    def rounded(self) -> Array:
        """The reference in the dtype of `actual`."""
        return round_to(self.expected, self.actual.dtype)

    @cached_property
    def wide_rounded(self) -> Array:
        return widen(self.rounded)

    @cached_property
    def promoted(self) -> "Block":
        """This block with `actual` widened, so that `rounded` is the reference without any rounding."""
        if is_integer(self.actual.dtype) and is_integer(self.expected.dtype):
            return self
        return make_block(self.wide_actual, self.expected, self.aux_tensors)

    @cached_property
    def finite(self) -> Array:
        """Where both values are finite. The statistics cover these pairs only."""
        return np.isfinite(self.wide_actual) & np.isfinite(self.wide_expected)

    @cached_property
    def difference(self) -> Array:
        """Actual minus the unrounded reference."""
        rough = self.wide_actual - self.wide_expected
        if self.expected.dtype.kind in "iu" and self.expected.itemsize == 8:
            return asarray(rough - _lost_in_widening(self.expected, self.wide_expected))
        return rough

    @cached_property
    def error(self) -> Array:
        """The absolute difference from the unrounded reference."""
        return np.abs(self.difference)

    @cached_property
    def max_error(self) -> float:
        """It is finite only if every value is, which spares most blocks the masks for NaN and infinity."""
        return float(self.error.flat[self.error.argmax()]) if self.error.size else 0.0

    @cached_property
    def magnitude(self) -> Array:
        """The absolute value of the reference."""
        return np.abs(self.wide_expected)

    @cached_property
    def equal(self) -> Array:
        """Where actual is the rounded reference. NaN equals nothing, and the two zeros are equal."""
        return asarray(self.wide_actual == self.wide_rounded)

    @cached_property
    def same(self) -> Array:
        """As `equal`, but any NaN is the same as any NaN."""
        return self.equal | (np.isnan(self.wide_actual) & np.isnan(self.wide_expected))

    @cached_property
    def ulps(self) -> Array:
        """`steps` as floats, but infinite wherever a NaN or an infinity has no match."""
        if self.rounded is self.expected and math.isfinite(self.max_error):
            return self.steps.astype(np.float64)
        measurable = np.isfinite(self.wide_actual) & np.isfinite(self.wide_rounded)
        return np.where(self.same, 0.0, np.where(measurable, self.steps, np.inf))

    @property
    @abstractmethod
    def steps(self) -> Array:
        """Representable steps from actual to the rounded reference, unsigned. Meaningless at a NaN."""


class FloatBlock(Block):
    @cached_property
    def wide_rounded(self) -> Array:
        if self.rounded is self.expected:
            return self.wide_expected
        wide = widen(self.rounded)
        if format_of(self.actual.dtype).has_nan:
            return wide
        # `rounded` has a zero there, which an output must not match.
        return np.where(np.isnan(self.wide_expected), np.nan, wide)

    @cached_property
    def steps(self) -> Array:
        # Without its sign, a bit pattern counts the steps from zero. Two of them add up without overflow.
        form, unsigned = format_of(self.actual.dtype), f"u{self.actual.itemsize}"
        first, second = self.actual.view(unsigned), self.rounded.view(unsigned)
        mask = (1 << form.bits - form.is_signed) - 1
        opposite = (first ^ second) > mask
        if not np.count_nonzero(opposite):
            return asarray(np.maximum(first, second) - np.minimum(first, second))
        first, second = first & mask, second & mask
        apart: Array = np.maximum(first, second) - np.minimum(first, second)
        return np.where(opposite, first + second, apart)


class IntegerBlock(Block):
    """A block with an integer output, exact for all 64 bits.

    A reference outside the dtype's range neither wraps nor saturates.
    """

    @cached_property
    def wide_rounded(self) -> Array:
        return np.rint(self.wide_expected)

    @cached_property
    def _ordinals(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        reference = self.expected if is_integer(self.expected.dtype) else self.wide_rounded
        return _integer_ordinals(self.actual), _integer_ordinals(reference)

    @cached_property
    def _is_small(self) -> bool:
        """Whether both hold integers that float64 holds exactly, with their differences."""
        return is_integer(self.expected.dtype) and bool(
            max(self.actual.itemsize, self.expected.itemsize) < 8
            or np.maximum(np.abs(self.wide_actual), self.magnitude).max(initial=0.0) < 2.0**52
        )

    @cached_property
    def steps(self) -> Array:
        if self._is_small:
            return self.error.astype(np.uint64)
        beyond_uint64 = (np.abs(self.wide_rounded) >= 2.0**64) & (not is_integer(self.expected.dtype))
        return np.where(beyond_uint64, _UINT64_MAX, _distance(*self._ordinals))

    @cached_property
    def equal(self) -> Array:
        return asarray((self.steps == 0) & self.finite)

    @cached_property
    def difference(self) -> Array:
        rough = self.wide_actual - self.wide_expected
        if self._is_small:
            return rough
        (negative, size), (reference_negative, reference_size) = self._ordinals
        below = np.where(negative == reference_negative, (size < reference_size) != negative, negative)
        exact = np.where(below, -1.0, 1.0) * self.steps + (self.wide_rounded - self.wide_expected)
        return np.where(np.abs(rough) < 2.0**53, exact, rough)


class ComplexBlock(Block):
    """A block with a complex output. The error is a modulus; the ULP distance is that of the worse part."""

    @cached_property
    def parts(self) -> tuple[FloatBlock, FloatBlock]:
        expected = self.wide_expected
        return FloatBlock(self.actual.real, expected.real, {}), FloatBlock(
            self.actual.imag, expected.imag, {}
        )

    @cached_property
    def same(self) -> Array:
        return self.parts[0].same & self.parts[1].same

    @cached_property
    def steps(self) -> Array:
        return np.maximum(self.parts[0].steps, self.parts[1].steps)


def make_block(actual: Array, expected: Array, aux_tensors: Mapping[str, Array]) -> Block:
    if is_complex(actual.dtype):
        return ComplexBlock(actual, expected, aux_tensors)
    return (IntegerBlock if is_integer(actual.dtype) else FloatBlock)(actual, expected, aux_tensors)


def _lost_in_widening(integers: Array, wide: Array) -> Array:
    """`integers - wide`, exactly. Without its 11 lowest bits, a 64-bit integer fits float64."""
    low = integers & 2047
    return asarray(widen(integers - low) - wide + widen(low))


def _integer_ordinals(values: Array) -> tuple[Array, Array]:
    # abs() of the most negative int64 wraps to the very bit pattern that is wanted.
    sizes = np.abs(values.astype(np.int64) if values.dtype.kind in "ibV" else values)
    return values < 0, sizes.astype(np.uint64)


def _distance(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
    """The steps between two values given as (is negative, steps from zero). It saturates at 2**64 - 1."""
    high, low = np.maximum(first[1], second[1]), np.minimum(first[1], second[1])
    return np.where(first[0] == second[0], high - low, high + np.minimum(low, _UINT64_MAX - high))
