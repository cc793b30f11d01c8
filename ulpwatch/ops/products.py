"""The error of a matrix product. Its terms are too many to look at, so its operands stand in for them."""

import math
from functools import cached_property, lru_cache

import numpy as np

from ulpwatch.ops.budget import Budget, Size, coherence
from ulpwatch.ops.precision import Arithmetic
from ulpwatch.ops.sums import reach, unit_scale
from ulpwatch.tensors.dtypes import Array, is_complex

# Roundings that all err alike cost at most u K reach / sqrt(3), and noise is half an allowance.
_ALL_ALIKE = 0.5 / math.sqrt(3)
# Rows are scaled to about this, which leaves float32 room for squared sums and small products.
_LARGEST = 2.0**12
_SMALL_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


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

    def quantile(self, share: float) -> Array:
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


def product_budget(a: Array, b: Array, arithmetic: Arithmetic, start: Size = 0.0) -> Budget:
    """For [..., M, K] @ [..., K, N], whose accumulator may begin at a value of size `start`."""
    if not a.shape[-1]:
        return Budget(rounding=np.zeros((a @ b).shape))
    rows, columns = unit_scale(np.abs(a), -1), unit_scale(np.abs(b), -2)
    scale = (rows / _LARGEST) * (columns / _LARGEST)
    start = np.nan_to_num(start / scale) if np.any(start) else 0.0
    budget = _scaled_budget(a / rows * _LARGEST, b / columns * _LARGEST, arithmetic, start)
    return budget.times(scale) + Budget(arithmetic=_length(a, b) * arithmetic.underflow / 2)


def _length(a: Array, b: Array) -> int:
    return int(a.shape[-1]) * (4 if is_complex(a.dtype) or is_complex(b.dtype) else 1)


def _cheapest(values: Array) -> Array:
    """An estimate needs few digits, so float32 serves wherever no product's square can underflow."""
    sizes = np.abs(values)
    fits = not is_complex(values.dtype) and not ((sizes > 0) & (sizes < 2.0**-30)).any()
    return values.astype(np.float32) if fits else values


def _scaled_budget(a: Array, b: Array, arithmetic: Arithmetic, start: Size) -> Budget:
    u, length, terms = arithmetic.u, _length(a, b), a.shape[-1]
    rows, columns = Profile(a), Profile(b.mT)
    a, b = _cheapest(a), _cheapest(b)
    norm = np.sqrt(np.square(np.abs(a)) @ np.square(np.abs(b)))
    # At least the sum of the terms' magnitudes, which would take another product.
    magnitude = math.sqrt(terms) * norm
    # Packed, since BLAS takes no strided rows.
    own = reach(lambda run: np.ascontiguousarray(a[..., run]) @ b[..., run, :], a @ b, norm, terms)
    partial = own + math.sqrt(3) * start
    worst, half_step = (u * (length + 1) / 2) * (magnitude + start), u * partial
    rounding = np.minimum(math.sqrt(length) * half_step, worst)
    alike = length * np.minimum(rows.alike(u), columns.alike(u).mT)
    if (small := _small_share(rows, columns, half_step)).any():
        alike = np.maximum(alike, small * _one_sided(a, b, own, magnitude))
    # Terms that are whole steps of the sum, such as small integers, add exactly.
    inexact = rows.quantum * columns.quantum.mT <= half_step
    drift = np.minimum(_ALL_ALIKE * half_step * alike * inexact, worst - rounding)
    budget = Budget(rounding=rounding, drift=drift, reserve=worst - rounding - drift)
    if truncation := arithmetic.truncation_error(length):
        budget += _capped("drift", truncation, partial, magnitude + start)
    if arithmetic.operand_error:
        repeated = coherence(np.maximum(rows.repetition, columns.repetition.mT)) * magnitude
        budget += _capped("operands", arithmetic.operand_error, np.maximum(own, repeated), magnitude)
    return budget


def _capped(name: str, relative: float, likely: Array, most: Array) -> Budget:
    size = np.minimum(likely, most)
    return Budget(**{name: relative * size}, reserve=relative * (most - size))


def _one_sided(a: Array, b: Array, partial: Array, magnitude: Array) -> Array | float:
    """How many terms have no partner of the other sign, whose rounding would undo theirs."""
    if is_complex(a.dtype) or is_complex(b.dtype):
        return _length(a, b)
    net = np.abs(np.sign(a).astype(np.float32) @ np.sign(b).astype(np.float32))
    return np.asarray(np.maximum(net, a.shape[-1] * np.fmin(partial / magnitude, 1.0)))


def _small_share(rows: Profile, columns: Profile, half_step: Array) -> Array:
    """About how many of the terms are too small to change the sum, as a share of them all."""
    share = np.zeros(())
    for small in _SMALL_SHARES:
        absorbed = rows.quantile(small) * columns.quantile(small).mT < half_step
        if not absorbed.any():
            break
        share = np.maximum(share, absorbed * (2 * small))
    return share
