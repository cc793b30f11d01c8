"""Places a ggml tensor between guard zones on its device, and carries any damage back to the call's buffer.

ggml needs its own form of a tensor: contiguous, and perhaps transposed or quantised. So a buffer is not
copied whole, as for other devices. Its two outer zones are put right against that form.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ggml
import numpy as np

from ulpwatch.backends.arrays import regions, view
from ulpwatch.backends.base import Call
from ulpwatch.errors import NoVerdictError
from ulpwatch.guards import bit_patterns
from ulpwatch.tensors.dtypes import Array


class GuardedTensor:
    """A tensor that starts as `data`, between the zones of the buffer `name`. Tensors may share zones."""

    def __init__(self, tensor: Any, call: Call, name: str, data: Array) -> None:
        self._tensor, self._host = tensor, view(call, name)
        self._data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        buffer = call.buffers[name]
        region, end = regions(call)[buffer.start], buffer.last_offset + self._host.itemsize
        self._host_zones = region[: buffer.offset - buffer.start], region[end - buffer.start :]
        self._poisons = [zone.copy() for zone in self._host_zones]
        self._zones: list[Any] = []

    @contextmanager
    def on_device(self, context: Any, backend: Any) -> Iterator[None]:
        """ggml's own allocator would leave a gap for alignment after the tensor, in which a write is lost."""
        before, after = self._poisons
        # Not `ggml_backend_alloc_buffer`, whose binding cuts the pointer that it returns to 32 bits.
        kind = ggml.ggml_backend_get_default_buffer_type(backend)
        # Some devices pad a quantised tensor, and may use the padding.
        size = ggml.ggml_backend_buft_get_alloc_size(kind, self._tensor)
        if not (memory := ggml.ggml_backend_buft_alloc_buffer(kind, before.size + size + after.size)):
            raise NoVerdictError("infrastructure", "ggml cannot allocate the tensors")
        try:
            self._zones = [ggml.ggml_new_tensor_1d(context, ggml.GGML_TYPE_I8, x.size) for x in self._poisons]
            base: Any = ggml.ggml_backend_buffer_get_base(memory)
            for tensor, offset, data in (
                (self._zones[0], 0, before),
                (self._tensor, before.size, self._data),
                (self._zones[1], before.size + size, after),
            ):
                if ggml.ggml_backend_tensor_alloc(memory, tensor, base + offset):
                    raise NoVerdictError("infrastructure", "ggml cannot place a tensor on the device")
                ggml.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.size)
            yield
        finally:
            ggml.ggml_backend_buffer_free(memory)

    def copy_back(self) -> None:
        """Copies only the bytes that changed, so that an intact zone hides no other tensor's damage."""
        for zone, poison, host in zip(self._zones, self._poisons, self._host_zones, strict=True):
            found = _read(zone)
            np.copyto(host, found, where=found != poison)


class GuardedInput(GuardedTensor):
    def copy_back(self) -> None:
        """A change to ggml's form may have no counterpart in the buffer, so the whole input is marked."""
        super().copy_back()
        if not np.array_equal(_read(self._tensor), self._data):
            bits = bit_patterns(self._host)
            bits[...] = ~bits


class GuardedOutput(GuardedTensor):
    def copy_back(self) -> None:
        super().copy_back()
        self._host[...] = _read(self._tensor).view(self._host.dtype).reshape(self._host.shape)


def _read(tensor: Any) -> Array:
    data = np.empty(ggml.ggml_nbytes(tensor), np.uint8)
    ggml.ggml_backend_tensor_get(tensor, data.ctypes.data, 0, data.size)
    return data
