"""A tensor in a remote store, of which only the parts that are looked at are downloaded."""

import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.layout import TensorType

_PAGE_BYTES = 1024
# A request costs more than a gap of this many pages does.
_GAP_PAGES = 4
_PAGES_AT_ONCE = 2**14

# From the starts and ends of byte ranges, counted from the first element, to their content.
ReadRanges = Callable[[list[int], list[int]], Sequence[bytes]]


class SparseCopy:
    """`array` maps a sparse file, and holds zeros wherever `fetch` has not been asked for the elements."""

    def __init__(self, kind: TensorType, read_ranges: ReadRanges) -> None:
        self._read_ranges = read_ranges
        self._present = np.zeros(-(-kind.nbytes // _PAGE_BYTES), bool)
        # It has no name, so its space is freed when the map goes.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(max(kind.nbytes, 1))
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self.array: Array = np.ndarray(kind.shape, kind.dtype, mapped)

    def fetch(self, numbers: Array) -> None:
        """Takes the elements' row-major positions. Threads that overlap only write the same bytes twice."""
        pages = np.minimum(numbers.ravel(), self.array.size - 1) // (_PAGE_BYTES // self.array.itemsize)
        missing = np.unique(pages[~self._present[pages]])
        for first in range(0, missing.size, _PAGES_AT_ONCE):
            wanted = missing[first : first + _PAGES_AT_ONCE]
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > _GAP_PAGES) + 1)
            starts = [int(run[0]) * _PAGE_BYTES for run in runs]
            ends = [min((int(run[-1]) + 1) * _PAGE_BYTES, self.array.nbytes) for run in runs]
            for start, content in zip(starts, self._read_ranges(starts, ends), strict=True):
                # Not through the map, where a full disk would be a SIGBUS.
                if os.pwrite(self._file.fileno(), content, start) < len(content):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._present[wanted] = True
