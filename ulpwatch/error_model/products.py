"""The error of a matrix product.

Each output is a sum, with the rounding and drift that `sums` describes. A product has too many terms to
examine one by one, so both are estimated from statistics of the operands' rows and columns.
"""

import math
from functools import cached_property, lru_cache

import numpy as np

from ulpwatch.error_model.budget import Budget, ErrorSize, correlated_share
from ulpwatch.error_model.precision import Arithmetic, rounding_error
from ulpwatch.error_model.sums import drift_bound, partial_sum_size, squared, unit_scale
from ulpwatch.error_model.truncation import unit_noise
from ulpwatch.tensors.arrays import asarray, piece_size
from ulpwatch.tensors.dtypes import Array, is_complex
from ulpwatch.tensors.parallel import Slicer, map_pieces, parallel_map

# If all K roundings err the same way, they cost at most u K partial_sum_size / sqrt(3). The factor 0.5 is
# there because `auto` allows twice the noise.
_FULL_DRIFT = 0.5 / math.sqrt(3)
# Rows are scaled to about this, which leaves float32 room for squared sums and small products.
_SCALED_MAXIMUM = 2.0**12
# A smaller scale would have no reciprocal.
_LEAST_SCALE = 2.0**-1022
# The quantiles of each row's magnitudes at which terms are tested for being too small to change the sum.
_QUANTILES = np.array([1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2])
# This many rows of partial sums stay in the cache, and are still enough for BLAS to run at full speed.
_STRIP_ROWS = 512
# How much Winograd's F(6x6, 3x3), F(4x4, 3x3) and F(2x2, 3x3) magnify a rounding, at a tile's worst place.
_WINOGRAD_6, _WINOGRAD_4, _WINOGRAD_2 = 130, 48, 3


def product_budget(
    a: Array, b: Array, arithmetic: Arithmetic, start: ErrorSize = 0.0, unscaled: bool = True
) -> Budget:
    """The budget of a [..., M, K] @ b [..., K, N].

    The accumulator may begin at a value of size `start`, such as a bias. Pass `unscaled=False` if a kernel
    may fold a factor into an operand.
    """
    if not a.shape[-1]:
        return Budget(rounding=np.zeros((a @ b).shape))
    rows, columns = parallel_map(lambda lines: _Operand(lines, arithmetic.u), (a, b.mT), min(a.size, b.size))
    product = _ProductModel(rows, columns, arithmetic, start if np.any(start) else 0.0, unscaled)
    parts = map_pieces(np.broadcast_shapes(product.norm.shape, np.shape(product.start)), product.parts)
    budget = Budget(**parts, arithmetic=product.length * arithmetic.underflow / 2)
    return budget + _subnormal_operands(a, b, arithmetic, unscaled)


def winograd_budget(size: ErrorSize, length: ErrorSize, arithmetic: Arithmetic) -> Budget:
    """What Winograd's transforms add to a convolution of `length` terms, if that algorithm is declared.

    Each output gets the errors of its whole tile, so `size` is that of the largest sum near it.
    """
    if not arithmetic.winograd:
        return Budget()
    # The transformed tiles are stored as the inputs are. In bfloat16, larger tiles would leave no digit.
    narrow = arithmetic.operand_error or (
        arithmetic.intermediate.unit_roundoff if arithmetic.intermediate else 0
    )
    own = arithmetic.u * _WINOGRAD_6 * np.sqrt(1 + asarray(length) / 200)
    return Budget(winograd=(own + narrow * (_WINOGRAD_4 if narrow < 2.0**-8 else _WINOGRAD_2)) * size)


def _subnormal_operands(a: Array, b: Array, arithmetic: Arithmetic, unscaled: bool) -> Budget:
    """The error of operands that a unit flushes to zero, or that lose bits on being narrowed to float16."""
    flushes = arithmetic.unit and arithmetic.unit.flushes
    forms = [x for x in arithmetic.operands if x.bits == 16 and (flushes or arithmetic.operand_error)]
    if not forms:
        return Budget()
    form = max(forms, key=lambda x: x.min_exponent)

    def change(values: Array) -> Array:
        small = np.where(np.abs(values) < form.smallest_normal, values, 0.0)
        if flushes or is_complex(values.dtype):
            return -small
        return rounding_error(small, form)

    left, right = change(a), change(b)
    if not (left.any() or right.any()):
        return Budget()
    if not unscaled:
        # A factor that is folded into an operand changes which of its values are subnormal.
        a, b, left, right = map(np.abs, (a, b, left, right))
    return Budget(flush=np.abs(left @ b + (a + left) @ right) / 2)


class RowProfile:
    """Statistics of the magnitudes in each row, from a sample. Zeros are left out, as adding one is exact."""

    def __init__(self, rows: Array, unit: ErrorSize = 1.0) -> None:
        """The magnitudes are counted in multiples of `unit`."""
        self._length = rows.shape[-1]
        self._sorted = np.abs(rows[..., _sample_positions(self._length)], order="C")
        self._sorted /= unit
        counted = self._sorted > 0
        self._count = counted.sum(-1, keepdims=True)
        self._sorted[~counted] = np.nan
        self._sorted.sort(-1)

    def quantile(self, share: ErrorSize) -> Array:
        return np.take_along_axis(self._sorted, (self._count * share).astype(np.intp), -1)

    @cached_property
    def repetition(self) -> Array:
        """The probability that two of a row's values are equal."""
        places = np.arange(1, self._sorted.shape[-1], dtype=np.int32)
        starts = (self._sorted[..., 1:] != self._sorted[..., :-1]) * places
        pairs = places.sum() - np.maximum.accumulate(starts, -1).sum(-1, keepdims=True)
        return asarray(2 * pairs / np.maximum(self._count * (self._count - 1), 1))

    @cached_property
    def quantum(self) -> Array:
        """The largest power of two that divides all of a row's values."""
        bits = self._sorted.view(np.int64)
        # A value less the same without its lowest set bit. A power of two has none, and is its own quantum.
        rest = (bits & (bits - 1)) * (bits << 12 != 0)
        return asarray(
            np.fmin.reduce(self._sorted - rest.view(np.float64), -1, keepdims=True, initial=2.0**100)
        )

    def correlation(self, u: ErrorSize) -> Array:
        """How far a row's roundings err together, from 0 (independently) to 1 (all the same way).

        They do so where values are equal, or closer together than their sum can resolve at unit roundoff `u`.
        """
        return asarray(np.maximum(correlated_share(self.repetition), self.crowding(u, 32)))

    def crowding(self, u: ErrorSize, groups: int) -> Array:
        """The share of a row's values that its sum cannot tell from one in `groups` of the others."""
        sampled = self._sorted.shape[-1]
        lag = max(2, sampled // groups)
        resolution = np.fmax(self._sorted, 0).sum(-1, keepdims=True) * (self._length / sampled * u / 2)
        close = self._sorted[..., lag:] - self._sorted[..., :-lag] <= resolution
        return asarray(close.sum(-1, keepdims=True) / np.maximum(self._count - lag, 1))


class _Operand:
    """The rows of a, or the columns of b, each along the last axis and scaled to about `_SCALED_MAXIMUM`."""

    def __init__(self, values: Array, u: float) -> None:
        real = not is_complex(values.dtype)
        extremes = np.stack([values.min(-1), values.max(-1)], -1) if real else values
        self.scale = np.maximum(unit_scale(np.abs(extremes), -1) / _SCALED_MAXIMUM, _LEAST_SCALE)
        self.values, self.squares = _scaled_with_squares(values, self.scale)
        profile = RowProfile(values, self.scale)
        self.extremes = extremes / self.scale if real else np.zeros(0)
        self.correlation = profile.correlation(u)
        self.quantum, self.repetition = profile.quantum, profile.repetition
        self.quantiles = profile.quantile(_QUANTILES)
        self.profile = profile


class _ProductModel:
    """Holds the matrix products that the estimate needs. The rest is element-wise, in `parts`."""

    def __init__(
        self, rows: _Operand, columns: _Operand, arithmetic: Arithmetic, start: ErrorSize, unscaled: bool
    ) -> None:
        self.unscaled = unscaled and not arithmetic.operand_error
        self.rows, self.columns, self.arithmetic, self.start = rows, columns, arithmetic, start
        self.a, self.b = rows.values, columns.values.mT
        self.is_complex = is_complex(self.a.dtype) or is_complex(self.b.dtype)
        self.terms = int(self.a.shape[-1])
        self.length = self.terms * (4 if self.is_complex else 1)
        self.norm = rows.squares @ columns.squares.mT
        np.sqrt(self.norm, out=self.norm)
        self.partial_sum_size = np.empty_like(self.norm)
        height = piece_size(_STRIP_ROWS)
        for top in range(0, self.norm.shape[-2], height):
            self._estimate_partial_sums(slice(top, top + height))
        self.unit_noise: Array | None = None
        if arithmetic.truncating_unit and not self.is_complex:
            begins = np.nan_to_num(start / (rows.scale * columns.scale.mT))
            self.unit_noise = unit_noise(self.a, self.b, self.norm, begins, self._alike(), arithmetic)

    def _alike(self) -> Array:
        """How far the terms of each sum lose the same amount in a matrix unit, from 0 to 1."""
        rows, columns, unit = self.rows.profile, self.columns.profile, self.arithmetic.truncating_unit
        assert unit is not None
        span = min(1.0, (self.arithmetic.promote_every or self.terms) / self.terms)
        crowded = [x.crowding(2.0**-unit.kept_bits * span, 4) for x in (rows, columns)]
        repeated = correlated_share(rows.repetition * columns.repetition.mT)
        return asarray(np.maximum(repeated, np.minimum(crowded[0], crowded[1].mT)))

    def _estimate_partial_sums(self, rows: slice) -> None:
        a, norm = self.a[..., rows, :], self.norm[..., rows, :]

        def part(run: slice) -> Array:
            # Copied, since BLAS takes no strided rows.
            return asarray(a[..., run].copy() @ self.b[..., run, :])

        self.partial_sum_size[..., rows, :] = partial_sum_size(part, norm, self.terms)

    def parts(self, cut: Slicer) -> dict[str, ErrorSize]:
        """The budget's parts for the piece of the output that `cut` selects."""
        rows, columns, arithmetic, length = self.rows, self.columns, self.arithmetic, self.length
        scale = cut(rows.scale) * cut(columns.scale.mT)
        # `magnitude` bounds the sum of the terms' magnitudes, whose exact value would take another product.
        partial_of_terms, magnitude = cut(self.partial_sum_size), math.sqrt(self.terms) * cut(self.norm)
        partial, largest_partial, start = partial_of_terms, magnitude, np.zeros(())
        if np.ndim(self.start) or self.start:
            start = np.nan_to_num(cut(self.start) / scale)
            partial, largest_partial = partial_of_terms + math.sqrt(3) * start, magnitude + start
        worst, half_step = (arithmetic.u * (length + 1) / 2) * largest_partial, arithmetic.u * partial
        rounding = np.minimum(math.sqrt(length) * half_step, worst)
        correlation = np.minimum(cut(length * rows.correlation), cut(length * columns.correlation.mT))
        if (small := self._absorbed_share(cut, half_step)).any():
            correlation = np.maximum(
                correlation, small * self._unpaired_terms(cut, partial_of_terms, magnitude)
            )
        # Terms that are whole steps of the sum, such as small integers, add exactly.
        inexact = cut(rows.quantum) * cut(columns.quantum.mT) <= half_step
        headroom = worst - rounding
        drift = np.minimum(_FULL_DRIFT * half_step * correlation * inexact, headroom)
        if not self.is_complex and (drift > rounding).any():
            drift = np.fmin(drift, self._drift_bound(cut, start) / 2)
        if self.unit_noise is None and (truncation := arithmetic.truncation_error(length)):
            # A kernel rounds each term, or else a matrix unit truncates after each group of them.
            drift, headroom = (
                np.maximum(drift, truncation * np.minimum(partial, largest_partial)),
                headroom + truncation * largest_partial,
            )
        budget = Budget(rounding=rounding, drift=drift, reserve=headroom - drift)
        if self.unit_noise is not None:
            # A kernel uses the unit or ordinary additions, so it needs the larger allowance and not both.
            excess = np.maximum(cut(self.unit_noise) - rounding - drift, 0)
            budget += Budget(
                matrix_unit=excess, reserve=2 * arithmetic.truncation_error(length) * largest_partial
            )
            budget += Budget(correlated_error=np.minimum(cut(self.unit_noise), rounding))
        budget += arithmetic.partials_error(np.minimum(partial, largest_partial), cut(self.norm))
        if arithmetic.operand_error:
            repeated = (
                correlated_share(np.maximum(cut(rows.repetition), cut(columns.repetition.mT))) * magnitude
            )
            budget += _capped_budget(
                "operands", arithmetic.operand_error, np.maximum(partial_of_terms, repeated), magnitude
            )
        return budget.times(scale).parts

    def _drift_bound(self, cut: Slicer, start: Array) -> Array:
        """`sums.drift_bound`, for terms between the products of the operands' extremes."""
        lefts = [cut(self.rows.extremes[..., end, None]) for end in (0, 1)]
        corners = np.stack(
            [left * cut(self.columns.extremes[..., None, :, end]) for left in lefts for end in (0, 1)]
        )
        return drift_bound(
            corners.min(0), corners.max(0), self.length + 1, start, self.arithmetic, self.unscaled
        )

    def _absorbed_share(self, cut: Slicer, half_step: Array) -> Array:
        """About how many of the terms are too small to change the sum, as a share of them all."""
        share = np.zeros(())
        for at, small in enumerate(_QUANTILES):
            left, right = self.rows.quantiles[..., at, None], self.columns.quantiles[..., None, :, at]
            absorbed = cut(left) * cut(right) < half_step
            if not absorbed.any():
                break
            share = np.maximum(share, absorbed * (2 * small))
        return share

    def _unpaired_terms(self, cut: Slicer, partial: Array, magnitude: Array) -> Array | float:
        """How many terms have no partner of the opposite sign, whose rounding error would cancel theirs."""
        if self.is_complex:
            return self.length
        return asarray(np.maximum(cut(self._net_signs), self.terms * np.fmin(partial / magnitude, 1.0)))

    @cached_property
    def _net_signs(self) -> Array:
        return asarray(np.abs(np.sign(self.a).astype(np.float32) @ np.sign(self.b).astype(np.float32)))


@lru_cache(maxsize=16)
def _sample_positions(length: int) -> Array:
    """Fixed random positions in a row. A regular stride could fall in step with the data."""
    count = min(length, max(256, 4 * math.isqrt(length)))
    return np.sort(np.random.default_rng(0).choice(length, count, replace=False))


def _scaled_with_squares(values: Array, scale: Array) -> tuple[Array, Array]:
    """An estimate needs few digits, so float32 serves wherever no product's square can underflow."""
    if not is_complex(values.dtype):
        single = np.multiply(values, 1 / scale, out=np.empty_like(values, np.float32))
        squares = np.square(single)
        if not (small := squares < 2.0**-60).any() or not (small & (values != 0)).any():
            return single, squares
    scaled = values * (1 / scale)
    return scaled, squared(scaled)


def _capped_budget(name: str, relative: float, likely: Array, worst: Array) -> Budget:
    """A budget of `relative` times the likely size, with the rest of the worst case as reserve."""
    size = np.minimum(likely, worst)
    return Budget(**{name: relative * size}, reserve=relative * (worst - size))
