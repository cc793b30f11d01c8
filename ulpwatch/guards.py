"""Guard zones: poison around a tensor, so that a stray write shows and a stray read spoils the result."""

import mmap
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from ulpwatch.report.model import GuardZone, StrayWrite
from ulpwatch.tensors.dtypes import Array, DType, format_of, is_complex, is_integer, python_values, widen
from ulpwatch.tensors.layout import Layout

# Each outer zone is as large as its tensor, within these bounds: a runaway tile lands many rows past the end.
_MIN_ZONE_BYTES = 2**16
_MAX_ZONE_BYTES = 2**22
WRITES_LISTED = 8

# The end of its buffer at which a tensor lies, with no zone on that side. None leaves both zones.
FlushSide = Literal["front", "back"] | None


def poison(dtype: DType, for_output: bool) -> Array:
    """The one-element array that fills a fresh output (infinity) or surrounds an input (NaN).

    A dtype without that value gets the nearest that it has.
    """
    if dtype.name in ("int8", "int32"):
        return np.array([np.iinfo(dtype).min if for_output else np.iinfo(dtype).max], dtype)
    if is_integer(dtype):
        return np.full(dtype.itemsize, 0xA5, np.uint8).view(dtype)
    if not format_of(dtype).has_nan:
        # The lowest value, with a spare bit set that no kernel has reason to write.
        return np.array([0xBF], np.uint8).view(dtype)
    value = np.inf if for_output and format_of(dtype).has_infinity else np.nan
    return np.array([complex(value, value) if is_complex(dtype) else value]).astype(dtype)


def fence(dtype: DType) -> Array:
    """What surrounds an output: a value that no stray write is likely to put back.

    Infinity survives `out[i] /= sum`, and a quiet NaN any arithmetic, but a signalling NaN survives none.
    Other dtypes get bytes that no input's poison has, since a copy that overruns would carry that across.
    """
    if is_integer(dtype) or dtype.itemsize == 1:
        return np.full(dtype.itemsize, 0x5A, np.uint8).view(dtype)
    infinity = poison(dtype, for_output=True).view(f"u{format_of(dtype).bits // 8}")
    return np.asarray(infinity | 0x15).view(dtype)


def bit_patterns(values: Array) -> Array:
    """A view that compares bit for bit."""
    return values.view(f"u{values.itemsize}" if values.itemsize <= 8 else f"V{values.itemsize}")


@dataclass(frozen=True)
class GuardedBuffer:
    """`flat` holds the zone before, the tensor from `offset` on, and the zone after."""

    flat: Array
    offset: int
    layout: Layout
    poison: Array

    @classmethod
    def surrounded(cls, element: Array, layout: Layout, flush: FlushSide = None) -> Self:
        """A buffer of whole pages, filled with `element`. `flush` leaves out the zone on that side."""
        dtype = element.dtype
        tensor_bytes = layout.span * dtype.itemsize
        zone_bytes = _whole_pages(min(max(tensor_bytes, _MIN_ZONE_BYTES), _MAX_ZONE_BYTES))
        size = ((1 if flush else 2) * zone_bytes + _whole_pages(tensor_bytes)) // dtype.itemsize
        offset = {"front": 0, "back": size - layout.span, None: zone_bytes // dtype.itemsize}[flush]
        return cls(np.repeat(element, size), offset, layout, element)

    @property
    def tensor(self) -> Array:
        return self.layout.view(self.flat[self.offset :])

    def holds(self, element: Array) -> Array:
        """Where the tensor has exactly these bits."""
        return np.asarray(bit_patterns(self.tensor) == bit_patterns(element)[0])

    def examine(
        self, compat: bool = False, sampled: bool = False, listed: int = WRITES_LISTED
    ) -> dict[str, GuardZone]:
        """Finds stray writes before the tensor, in its padding and after it, by comparing bits with the
        poison.

        With `compat`, as in Tensile, an infinity of either sign is intact, and a sampled check skips the
        padding.
        """
        end = self.offset + self.layout.span
        damaged = bit_patterns(self.flat) != bit_patterns(self.poison)[0]
        if compat and np.isinf(widen(self.poison)).all():
            values = widen(self.flat)
            damaged = ~(np.isinf(values.real) & (np.isinf(values.imag) | (not is_complex(values.dtype))))
        self.layout.view(damaged[self.offset :])[...] = False
        padding = self._zone(damaged, self.offset, end, self.layout.span - self.tensor.size, listed)
        return {
            "before": self._zone(damaged, 0, self.offset, self.offset, listed),
            "inside": GuardZone(0, 0, []) if compat and sampled else padding,
            "after": self._zone(damaged, end, self.flat.size, self.flat.size - end, listed),
        }

    def _zone(self, damaged: Array, start: int, stop: int, checked: int, most: int) -> GuardZone:
        slots = np.flatnonzero(damaged[start:stop]) + start
        listed = slots[:most]
        found = zip(listed.tolist(), python_values(self.flat[listed]), strict=True)
        return GuardZone(
            checked, slots.size, [StrayWrite(slot - self.offset, value) for slot, value in found]
        )


class UnwrittenCounts(NamedTuple):
    """How many of an output's elements were never written, and how many were read before they were."""

    unwritten: int = 0
    read_first: int = 0


def count_unwritten(poisoned: GuardedBuffer, fenced: GuardedBuffer) -> UnwrittenCounts:
    """Compares an output after two launches, which began with it as the poison and as the fence.

    One launch is not enough, as a kernel can compute any single value: an overflow computes the poison. No
    result equals both.
    """
    dtype = poisoned.flat.dtype
    first, second = poison(dtype, for_output=True), fence(dtype)
    still_poison = poisoned.holds(first)
    unwritten = still_poison & fenced.holds(second)
    before, after = bit_patterns(poisoned.tensor), bit_patterns(fenced.tensor)
    if is_integer(dtype):
        # `out += x` keeps the distance between the two starting values.
        read_first = np.subtract(after, before) == bit_patterns(second) - bit_patterns(first)
    else:
        # Arithmetic keeps an infinity, and makes the fence an ordinary NaN.
        with np.errstate(invalid="ignore"):
            read_first = still_poison & (before != after) & (np.isnan(fenced.tensor) | (dtype.itemsize == 1))
    return UnwrittenCounts(int(np.count_nonzero(unwritten)), int(np.count_nonzero(read_first & ~unwritten)))


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
