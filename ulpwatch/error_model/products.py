"""What a sample of each row says about how its values will round."""

import math
from functools import cached_property, lru_cache

import numpy as np

from ulpwatch.error_model.budget import Budget, Size, coherence
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.sums import drift_bound, reach, squared, unit_scale
from ulpwatch.tensors.dtypes import Array, is_complex
from ulpwatch.tensors.parallel import Cut, each, in_pieces


@lru_cache(maxsize=16)
def _positions(length: int) -> Array:
    """Scattered, since a stride could fall in step with the data."""
    count = min(length, max(256, 4 * math.isqrt(length)))
    return np.sort(np.random.default_rng(0).choice(length, count, replace=False))


class Profile:
    """The magnitudes along each row, from a sample. Zeros are left out, since adding one is exact."""

    def __init__(self, rows: Array) -> None:
        sizes = np.abs(rows[..., _positions(rows.shape[-1])])
        self._length = rows.shape[-1]
        self._sorted = np.sort(np.where(sizes > 0, sizes, np.nan), -1)
        self._count = np.count_nonzero(sizes > 0, axis=-1, keepdims=True)

    def quantile(self, share: Size) -> Array:
        return np.take_along_axis(self._sorted, (self._count * share).astype(np.intp), -1)

    @cached_property
    def repetition(self) -> Array:
        """The probability that two of a row's values are equal."""
        places = np.arange(1, self._sorted.shape[-1])
        starts = np.where(self._sorted[..., 1:] != self._sorted[..., :-1], places, 0)
        pairs = (places - np.maximum.accumulate(starts, -1)).sum(-1, keepdims=True)
        return np.asarray(2 * pairs / np.maximum(self._count * (self._count - 1), 1))

    @cached_property
    def quantum(self) -> Array:
        """The largest power of two that divides all of a row's values."""
        fractions, exponents = np.frexp(np.nan_to_num(self._sorted, nan=2.0**100))
        digits = (fractions * 2.0**53).astype(np.int64)
        lowest = np.ldexp((digits & -digits).astype(np.float64), exponents - 53)
        return np.asarray(lowest.min(-1, keepdims=True))

    def alike(self, u: Size) -> Array:
        """The coherence of values that are equal, or closer together than their sum can resolve."""
        sampled = self._sorted.shape[-1]
        lag = max(2, sampled // 32)
        resolution = np.nansum(self._sorted, -1, keepdims=True) * (self._length / sampled * u / 2)
        close = self._sorted[..., lag:] - self._sorted[..., :-lag] <= resolution
        crowded = close.sum(-1, keepdims=True) / np.maximum(self._count - lag, 1)
        return np.asarray(np.maximum(coherence(self.repetition), crowded))


# MERGED: The error of a matrix product. Its terms are too many to look at, so its operands stand in for them.


# Roundings that all err alike cost at most u K reach / sqrt(3), and noise is half an allowance.
_ALL_ALIKE = 0.5 / math.sqrt(3)
# Rows are scaled to about this, which leaves float32 room for squared sums and small products.
_LARGEST = 2.0**12
_SMALL_SHARES = np.array([1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2])
# So many rows of partial sums stay in the cache, and are still enough for BLAS to run at full speed.
_STRIP = 512


def product_budget(
    a: Array, b: Array, arithmetic: Arithmetic, start: Size = 0.0, unscaled: bool = True
) -> Budget:
    """For [..., M, K] @ [..., K, N], whose accumulator may begin at a value of size `start`.

    `unscaled` is false if a kernel may fold a factor into an operand.
    """
    if not a.shape[-1]:
        return Budget(rounding=np.zeros((a @ b).shape))
    rows, columns = each(lambda lines: _Lines(lines, arithmetic.u), (a, b.mT), min(a.size, b.size))
    product = _Product(rows, columns, arithmetic, start if np.any(start) else 0.0, unscaled)
    parts = in_pieces(np.broadcast_shapes(product.norm.shape, np.shape(product.start)), product.parts)
    return Budget(**parts, arithmetic=product.length * arithmetic.underflow / 2)


class _Lines:
    """One operand's rows or columns, each along the last axis and scaled to about `_LARGEST`."""

    def __init__(self, values: Array, u: float) -> None:
        real = not is_complex(values.dtype)
        ends = np.stack([values.min(-1), values.max(-1)], -1) if real else values
        unit = unit_scale(np.abs(ends), -1)
        scaled = values / unit
        scaled *= _LARGEST
        profile = Profile(scaled)
        self.scale, self.values = unit / _LARGEST, _cheapest(scaled) if real else scaled
        self.ends = ends / self.scale if real else np.zeros(0)
        self.squares = squared(self.values)
        self.alike, self.quantum, self.repetition = profile.alike(u), profile.quantum, profile.repetition
        self.quantiles = profile.quantile(_SMALL_SHARES)


def _cheapest(values: Array) -> Array:
    """An estimate needs few digits, so float32 serves wherever no product's square can underflow."""
    single = values.astype(np.float32)
    small = np.abs(single) < 2.0**-30
    return values if small.any() and values[small].any() else single


class _Product:
    def __init__(
        self, rows: _Lines, columns: _Lines, arithmetic: Arithmetic, start: Size, unscaled: bool
    ) -> None:
        self.unscaled = unscaled and not arithmetic.operand_error
        self.rows, self.columns, self.arithmetic, self.start = rows, columns, arithmetic, start
        self.a, self.b = rows.values, columns.values.mT
        self.is_complex = is_complex(self.a.dtype) or is_complex(self.b.dtype)
        self.terms = int(self.a.shape[-1])
        self.length = self.terms * (4 if self.is_complex else 1)
        self.norm = rows.squares @ columns.squares.mT
        np.sqrt(self.norm, out=self.norm)
        self.reach = np.empty_like(self.norm)
        for top in range(0, self.norm.shape[-2], _STRIP):
            self._find_reach(slice(top, top + _STRIP))

    def _find_reach(self, rows: slice) -> None:
        a, norm = self.a[..., rows, :], self.norm[..., rows, :]

        def part(run: slice) -> Array:
            # Packed, since BLAS takes no strided rows.
            return np.asarray(np.ascontiguousarray(a[..., run]) @ self.b[..., run, :])

        self.reach[..., rows, :] = reach(part, norm, self.terms)

    def parts(self, cut: Cut) -> dict[str, Size]:
        rows, columns, arithmetic, length = self.rows, self.columns, self.arithmetic, self.length
        scale = cut(rows.scale) * cut(columns.scale.mT)
        # At least the sum of the terms' magnitudes, which would take another product.
        own, magnitude = cut(self.reach), math.sqrt(self.terms) * cut(self.norm)
        partial, most, start = own, magnitude, np.zeros(())
        if np.ndim(self.start) or self.start:
            start = np.nan_to_num(cut(self.start) / scale)
            partial, most = own + math.sqrt(3) * start, magnitude + start
        worst, half_step = (arithmetic.u * (length + 1) / 2) * most, arithmetic.u * partial
        rounding = np.minimum(math.sqrt(length) * half_step, worst)
        alike = np.minimum(cut(length * rows.alike), cut(length * columns.alike.mT))
        if (small := self._small_share(cut, half_step)).any():
            alike = np.maximum(alike, small * self._one_sided(cut, own, magnitude))
        # Terms that are whole steps of the sum, such as small integers, add exactly.
        inexact = cut(rows.quantum) * cut(columns.quantum.mT) <= half_step
        spare = worst - rounding
        drift = np.minimum(_ALL_ALIKE * half_step * alike * inexact, spare)
        if not self.is_complex and (drift > rounding).any():
            drift = np.fmin(drift, self._drift_bound(cut, start) / 2)
        if truncation := arithmetic.truncation_error(length):
            # A kernel rounds each term, or else a matrix unit truncates after each group of them.
            drift, spare = (
                np.maximum(drift, truncation * np.minimum(partial, most)),
                spare + truncation * most,
            )
        budget = Budget(rounding=rounding, drift=drift, reserve=spare - drift)
        if arithmetic.operand_error:
            repeated = coherence(np.maximum(cut(rows.repetition), cut(columns.repetition.mT))) * magnitude
            budget += _capped("operands", arithmetic.operand_error, np.maximum(own, repeated), magnitude)
        return budget.times(scale).parts

    def _drift_bound(self, cut: Cut, start: Array) -> Array:
        lefts = [cut(self.rows.ends[..., end, None]) for end in (0, 1)]
        corners = np.stack(
            [left * cut(self.columns.ends[..., None, :, end]) for left in lefts for end in (0, 1)]
        )
        return drift_bound(
            corners.min(0), corners.max(0), self.length + 1, start, self.arithmetic, self.unscaled
        )

    def _small_share(self, cut: Cut, half_step: Array) -> Array:
        """About how many of the terms are too small to change the sum, as a share of them all."""
        share = np.zeros(())
        for at, small in enumerate(_SMALL_SHARES):
            left, right = self.rows.quantiles[..., at, None], self.columns.quantiles[..., None, :, at]
            absorbed = cut(left) * cut(right) < half_step
            if not absorbed.any():
                break
            share = np.maximum(share, absorbed * (2 * small))
        return share

    def _one_sided(self, cut: Cut, partial: Array, magnitude: Array) -> Array | float:
        """How many terms have no partner of the other sign, whose rounding would undo theirs."""
        if self.is_complex:
            return self.length
        return np.asarray(np.maximum(cut(self._net_signs), self.terms * np.fmin(partial / magnitude, 1.0)))

    @cached_property
    def _net_signs(self) -> Array:
        return np.asarray(np.abs(np.sign(self.a).astype(np.float32) @ np.sign(self.b).astype(np.float32)))


def _capped(name: str, relative: float, likely: Array, most: Array) -> Budget:
    size = np.minimum(likely, most)
    return Budget(**{name: relative * size}, reserve=relative * (most - size))
