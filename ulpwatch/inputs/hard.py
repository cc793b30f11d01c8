"""Shapes and values at which kernels break, yet at which a correct one still passes."""

import math
from collections.abc import Iterable
from itertools import count

import numpy as np

from ulpwatch.inputs.generators import Stream
from ulpwatch.tensors.dtypes import Array, format_of, widen
from ulpwatch.tensors.layout import folded_shape
from ulpwatch.tensors.rounding import round_to

HARD_KINDS = ("plain", "large", "tiny", "cancelling", "nonfinite")
_SMALL_PRIME = 7


def prime_from(least: int) -> int:
    return next(n for n in count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def edge_sizes(tiles: Iterable[int]) -> set[int]:
    """1, a small prime, each tile size with its two neighbours, and a prime that spans several tiles."""
    around = {size for tile in tiles for size in (tile - 1, tile, tile + 1, prime_from(2 * tile + 1))}
    return {1, _SMALL_PRIME, *around} - {0}


def harden(kind: str, tensor: Array, stream: Stream, is_first: bool) -> Array:
    """Changes a generated float tensor. Scaling every input would overflow or underflow a correct product."""
    form, values = format_of(tensor.dtype), widen(tensor).reshape(folded_shape(tensor.shape))
    if kind == "large" and is_first:
        # Past where exp overflows, and where a float16 square does.
        values = values * min(2.0**12, 2.0 ** (math.frexp(form.largest)[1] // 2))
    elif kind == "tiny" and is_first:
        values = values * form.smallest_normal
    elif kind == "cancelling":
        values = _cancelling(values, 2.0 ** (form.fraction_bits // 2), is_first)
    elif kind == "nonfinite" and is_first and values.size:
        values = values.copy()
        specials = [np.nan, np.inf, -np.inf] if form.has_infinity else [np.nan]
        # A row each, and never the last, so that some outputs stay finite.
        for row, special in zip(stream.permutation(max(len(values) - 1, 1)), specials, strict=False):
            values[row, stream.randint(values.shape[1])] = special
    return round_to(values, tensor.dtype).reshape(tensor.shape)


def _cancelling(values: Array, size: float, is_first: bool) -> Array:
    """Even rows alternate in sign, so that their sums cancel. Odd rows have a mean far above their spread.

    Other inputs are nearly constant, so that a dot product with such a row cancels too.
    """
    if not is_first:
        return 1 + values / size
    rows, columns = np.arange(values.shape[0])[:, None], np.arange(values.shape[1])
    return np.asarray(values + np.where((rows % 2 == 0) & (columns % 2 == 1), -size, size))
