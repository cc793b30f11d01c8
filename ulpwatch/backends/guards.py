"""Tensors laid in poison, so that a stray write shows and a stray read spoils the result."""

import mmap
from dataclasses import dataclass
from typing import Self

import numpy as np

from ulpwatch.comparison.report import StrayWrite, Zone
from ulpwatch.tensors.dtypes import Array, DType, format_of, is_complex, is_integer, python_values
from ulpwatch.tensors.layout import Layout

# Each outer zone is as large as its tensor, within these bounds: a runaway tile lands many rows past the end.
_MIN_ZONE_BYTES = 2**16
_MAX_ZONE_BYTES = 2**22
_WRITES_LISTED = 8


def poison(dtype: DType, for_output: bool) -> Array:
    """One element: infinity in an output and NaN around an input, or the nearest that the dtype has."""
    if dtype.name in ("int8", "int32"):
        return np.array([np.iinfo(dtype).min if for_output else np.iinfo(dtype).max], dtype)
    if is_integer(dtype):
        return np.full(dtype.itemsize, 0xA5, np.uint8).view(dtype)
    value = np.inf if for_output and format_of(dtype).has_infinity else np.nan
    return np.array([complex(value, value) if is_complex(dtype) else value]).astype(dtype)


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
    def poisoned(cls, dtype: DType, layout: Layout, for_output: bool) -> Self:
        """Whole pages, with the tensor at the start of one."""
        tensor_bytes = layout.span * dtype.itemsize
        zone_bytes = _whole_pages(min(max(tensor_bytes, _MIN_ZONE_BYTES), _MAX_ZONE_BYTES))
        element = poison(dtype, for_output)
        flat = np.repeat(element, (2 * zone_bytes + _whole_pages(tensor_bytes)) // dtype.itemsize)
        return cls(flat, zone_bytes // dtype.itemsize, layout, element)

    @property
    def tensor(self) -> Array:
        return self.layout.view(self.flat[self.offset :])

    def count_unwritten(self) -> int:
        return int(np.count_nonzero(bit_patterns(self.tensor) == bit_patterns(self.poison)[0]))

    def examine(self) -> dict[str, Zone]:
        """A slot is intact only if its bits are the poison's."""
        end = self.offset + self.layout.span
        padding = self.layout.span - self.tensor.size
        damaged = bit_patterns(self.flat) != bit_patterns(self.poison)[0]
        self.layout.view(damaged[self.offset :])[...] = False
        return {
            "before": self._zone(damaged, 0, self.offset, self.offset),
            "inside": self._zone(damaged, self.offset, end, padding),
            "after": self._zone(damaged, end, self.flat.size, self.flat.size - end),
        }

    def _zone(self, damaged: Array, start: int, stop: int, checked: int) -> Zone:
        slots = np.flatnonzero(damaged[start:stop]) + start
        listed = slots[:_WRITES_LISTED]
        found = zip(listed.tolist(), python_values(self.flat[listed]), strict=True)
        return Zone(checked, slots.size, [StrayWrite(slot - self.offset, value) for slot, value in found])


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
