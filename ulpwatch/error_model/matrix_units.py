"""What a GPU's matrix unit computes, bit for bit. `hardware` says which GPU has which.

NVIDIA's units follow Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", and AMD's follow
Xie and others, "MMA-Sim".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, FloatFormat
from ulpwatch.tensors.rounding import round_to, spacing

_FLOAT32 = FORMATS[DTYPES["float32"]]
# The exponent of a zero, which lies below every other.
_NO_EXPONENT = -1000


@dataclass(frozen=True)
class MatrixUnit:
    """Adds `terms` exact products to the accumulator at a time.

    It aligns them to the largest exponent and keeps `kept_bits` fraction bits of each. NVIDIA's units then
    truncate the sum to `result_bits`. AMD's round it to nearest, and align the accumulator separately.
    """

    terms: int
    kept_bits: int = 23
    result_bits: int = 23
    design: Literal["nvidia", "cdna2", "cdna3", "cdna3_float8"] = "nvidia"

    @property
    def truncates(self) -> bool:
        """Whether its errors lean towards zero, and so can exceed those of a sum in float32."""
        return self.design == "nvidia"

    @property
    def flushes(self) -> bool:
        return self.design == "cdna2"

    @property
    def is_coarse(self) -> bool:
        return self.result_bits < _FLOAT32.fraction_bits

    def dot(
        self, a: Array, b: Array, forms: Sequence[FloatFormat], start: Array, half: bool = False
    ) -> Array:
        """`start` plus the dot product of each row of a and b, in order. All are float64.

        `forms` are the operands' formats. With `half`, the accumulator is float16.
        """
        if self.flushes:
            a, b, start = _flushed(a, forms[0]), _flushed(b, forms[-1]), _flushed(start, _FLOAT32)
        products = self._in_groups(a * b, 0.0)
        # A product's exponent is not normalised, so 1.5 * 1.5 counts as 2.25 * 2**0.
        exponents = self._in_groups(_exponent(a, forms[0]) + _exponent(b, forms[-1]), _NO_EXPONENT)
        total = start
        for group, powers in zip(products, exponents, strict=True):
            if self.design == "nvidia":
                total = self._nvidia_step(group, powers, total, half)
            elif self.design == "cdna2":
                total = _cdna2_step(group, total)
            else:
                total = self._cdna3_step(group, powers, total)
        return total

    def _in_groups(self, values: Array, padding: float) -> Array:
        """[sums, K] as [groups, terms, sums]."""
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % self.terms)), constant_values=padding)
        return np.ascontiguousarray(padded.T).reshape(padded.shape[1] // self.terms, self.terms, len(values))

    def _nvidia_step(self, products: Array, exponents: Array, total: Array, half: bool) -> Array:
        accumulator = FORMATS[DTYPES["float16"]] if half else _FLOAT32
        # Alignment stops a little below the accumulator's smallest normal number.
        lowest = accumulator.min_exponent - (self.kept_bits - 18)
        grid = np.maximum(exponents.max(0), _exponent(total, accumulator)).clip(lowest) - self.kept_bits
        exact = _cut(products, grid).sum(0) + _cut(total, grid)
        if half:
            return _nearest(exact, "float16")
        step = spacing(exact, replace(accumulator, fraction_bits=self.result_bits))
        return _nearest(np.where(np.isfinite(exact), np.trunc(exact / step) * step, exact), "float32")

    def _cdna3_step(self, products: Array, exponents: Array, total: Array) -> Array:
        # For float8, the even and the odd products are summed apart, and then rounded down to one grid.
        halves = [np.s_[::2], np.s_[1::2]] if self.design == "cdna3_float8" else [np.s_[:]]
        own = exponents.max(0)
        sums = (_cut(products[x], exponents[x].max(0) - self.kept_bits).sum(0) for x in halves)
        dot = sum(_cut(x, own - self.kept_bits, np.floor) for x in sums)
        held = np.maximum(_exponent(total, _FLOAT32), _FLOAT32.min_exponent)
        top = np.maximum(own, held)
        kept = _cut(total, top - self.kept_bits, np.floor)
        if self.design == "cdna3_float8":
            kept = np.where(held < top - self.kept_bits - 1, 0.0, kept)
        exact = _cut(np.asarray(dot), top - 32, np.floor) + kept
        return _nearest(_cut(exact, _exponent(exact, _FLOAT32) - 31, np.floor), "float32")


def promoted_sum(
    dot: Callable[[Array, Array], Array], a: Array, b: Array, span: int | None, total: Array
) -> Array:
    """Adds the `dot` of every `span` terms to `total`, in ordinary float32."""
    span = span or max(a.shape[1], 1)
    for first in range(0, a.shape[1], span):
        total = _nearest(total + dot(a[:, first : first + span], b[:, first : first + span]), "float32")
    return total


def _exponent(values: Array, form: FloatFormat) -> Array:
    return np.where(values == 0, _NO_EXPONENT, np.maximum(np.frexp(values)[1] - 1, form.min_exponent))


def _cut(values: Array, exponent: Array, way: Callable[[Array], Array] = np.trunc) -> Array:
    """The values as whole multiples of 2**exponent."""
    step = np.ldexp(1.0, np.maximum(exponent, _NO_EXPONENT // 2))
    return np.asarray(way(values / step) * step)


def _nearest(values: Array, dtype: str) -> Array:
    return round_to(values, DTYPES[dtype]).astype(np.float64)


def _flushed(values: Array, form: FloatFormat) -> Array:
    return np.where(np.abs(values) < form.smallest_normal, 0.0, values)


def _cdna2_step(products: Array, total: Array) -> Array:
    """Ordinary float32 additions, in pairs, with every subnormal result flushed."""

    def rounded(values: Array) -> Array:
        return _flushed(_nearest(values, "float32"), _FLOAT32)

    terms = rounded(products)
    pairs = rounded(terms[::2] + terms[1::2])
    return rounded(total + rounded(pairs[0] + pairs[1]))
