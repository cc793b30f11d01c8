"""The two element-wise changes of a noisy run: adding noise, and rounding.

Each is defined by a NumPy formula. For a large NumPy array, `machine_code` gives the same values in one pass.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulpwatch.error_model.budget import ErrorSize
from ulpwatch.jit import has_compiler
from ulpwatch.tensors.arrays import asarray, piece_size
from ulpwatch.tensors.dtypes import Array, FloatFormat, Shape, is_complex
from ulpwatch.tensors.layout import row_major_pieces
from ulpwatch.tensors.parallel import PIECE_ELEMENTS, SPLIT_FROM_ELEMENTS, map_pieces, parallel_map

# Noise that is finer than this would be lost in the float64 run's own rounding, which it must also cover.
MOST_FRACTION_BITS = 50
# The shifts and factors of SplitMix64.
_MIXES = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Noise(NamedTuple):
    """One sample of an error. Its parts are multiples of the standard deviations that it is given."""

    seed: int
    # The bound of each element's own error, which is uniform.
    bound: float = math.sqrt(3)
    # What elements share may be an offset, or a factor.
    offset: float = 0.0
    factor: float = 0.0

    def __call__(self, values: Array, own: ErrorSize, shared: ErrorSize | None = None) -> Array:
        noisy = values + _by_parts(lambda x: _hash(x, self.seed), values) * finite(self.bound * own)
        if shared is not None:
            noisy = noisy + finite((self.offset + self.factor * np.sign(values)) * shared)
        return asarray(noisy)

    def write(self, out: Array, values: Array, own: Array, shared: Array | None = None) -> None:
        from ulpwatch.tracing import machine_code

        machine_code.add_noise(out, values, own, own if shared is None else shared, *self)


class Rounding(NamedTuple):
    """Rounds `scale` times each value, and divides by it again."""

    form: FloatFormat
    scale: float = 1.0

    def __call__(self, values: Array) -> Array:
        return _by_parts(lambda x: nearest(x * self.scale, self.form) / self.scale, values)

    def write(self, out: Array, values: Array) -> None:
        from ulpwatch.tracing import machine_code

        form = self.form
        machine_code.round_scaled(
            out, values, _dropped_bits(form), self.scale, form.smallest_normal, form.smallest_subnormal
        )


def changed(
    change: Noise | Rounding,
    values: Array,
    *operands: ErrorSize,
    deviations: Callable[..., tuple[ErrorSize, ...]] | None = None,
    overwrite: bool = False,
) -> Array:
    """`change(values, *operands)`, in pieces. `deviations` turns the same arguments into other operands.

    Set `overwrite` if nothing else needs the values, so that their memory may hold the result.
    """

    def formula(piece: Array, *others: ErrorSize) -> Array:
        return asarray(change(piece, *(deviations(piece, *others) if deviations else others)))

    if is_complex(values.dtype) or values.size < SPLIT_FROM_ELEMENTS:
        return formula(values, *operands)
    if type(values) is not np.ndarray or not has_compiler():
        return map_pieces(values.shape, lambda cut: {"": formula(cut(values), *map(cut, operands))})[""]
    out = values if overwrite and values.flags.carray else np.empty(values.shape)
    whole = [np.broadcast_to(x, values.shape) for x in (values, *operands)]

    def fill(index: tuple[int | slice, ...]) -> None:
        piece, *others = (x[index] for x in whole)
        sizes = deviations(piece, *others) if deviations else others
        change.write(out[index], *(_dense(x, piece.shape) for x in (piece, *sizes)))

    # Only NumPy's temporaries need to fit the cache.
    pieces = row_major_pieces(values.shape, PIECE_ELEMENTS * (1 if deviations else 4))
    parallel_map(fill, (index for _, index in pieces), values.size)
    return out


def fits(values: Array, form: FloatFormat) -> bool:
    """Whether the format represents all the values. Their step was then exact, as with small integers."""
    if is_complex(values.dtype):
        return fits(values.real, form) and fits(values.imag, form)
    # Nearly always the first few decide.
    if (values.flat[:16].view(np.int64) & (2 ** _dropped_bits(form) - 1)).any():
        return False
    pieces = (values[index] for _, index in row_major_pieces(values.shape, piece_size(PIECE_ELEMENTS)))
    return all(((nearest(asarray(x), form) == x) | np.isnan(x)).all() for x in pieces)


def nearest(values: Array, form: FloatFormat) -> Array:
    """Rounds float64 values to nearest even, as if the format's range had no top."""
    dropped = _dropped_bits(form)
    bits = values.view(np.int64)
    rounded = asarray((bits + ((bits >> dropped & 1) + (2 ** (dropped - 1) - 1))) & -(2**dropped))
    # The comparison is false for NaN too, whose bits must not carry over into the sign.
    usual = np.abs(values) >= form.smallest_normal
    if usual.all():
        return rounded.view(np.float64)
    step = form.smallest_subnormal
    return np.where(usual, rounded.view(np.float64), np.rint(values / step) * step)


def finite(sizes: ErrorSize) -> Array:
    """With zero in place of infinity and NaN."""
    usable = np.isfinite(sizes)
    return asarray(sizes if usable.all() else np.where(usable, sizes, 0.0))


def _dense(values: ErrorSize, shape: Shape) -> Array:
    array = asarray(values, np.float64)
    is_dense = array.shape == shape and array.flags.c_contiguous and array.flags.aligned
    return array if is_dense else np.broadcast_to(array, shape).copy()


def _dropped_bits(form: FloatFormat) -> int:
    return 52 - min(form.fraction_bits, MOST_FRACTION_BITS)


def _hash(values: Array, seed: int) -> Array:
    """A number between -1 and 1 for each float64 value."""
    bits = np.atleast_1d(values).view(np.uint64) ^ np.uint64(seed)
    for shift, factor in _MIXES:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return asarray((bits.view(np.int64) * 2.0**-63).reshape(values.shape))


def _by_parts(change: Callable[[Array], Array], values: Array) -> Array:
    """Applies a function of real values, to each part if they are complex."""
    if not is_complex(values.dtype):
        return change(values)
    parts = np.empty_like(values)
    parts.real, parts.imag = change(values.real), change(values.imag)
    return parts
