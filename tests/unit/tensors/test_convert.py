"""Other libraries' tensors, by stand-ins."""

from types import SimpleNamespace

import numpy as np
import pytest

import ulpwatch
from ulpwatch.tensors.convert import as_array


class ShardedJaxArray:
    """Behaves as one of JAX 0.10 does on four devices."""

    def __init__(self, values):
        self._shards = np.split(values, 4)

    def block_until_ready(self):
        return self

    def devices(self):
        return [SimpleNamespace(platform="cpu")] * 4

    def __dlpack_device__(self):
        raise BufferError("__dlpack__ only supported for unsharded arrays.")

    def __dlpack__(self, **options):
        self.__dlpack_device__()

    def __array__(self, dtype=None, copy=None):
        return np.concatenate(self._shards)


class CupyArray:
    """Its values arrive when its device is synchronised."""

    def __init__(self, values):
        memory = np.zeros_like(values)
        self.__dlpack__, self.__dlpack_device__ = memory.__dlpack__, memory.__dlpack_device__
        self.device = SimpleNamespace(synchronize=lambda: np.copyto(memory, values))


@pytest.mark.parametrize("library", [ShardedJaxArray, CupyArray])
def test_the_whole_and_final_values_are_read(library):
    values = np.arange(1, 9, dtype=np.float32)
    assert as_array(library(values)).tolist() == values.tolist()
    assert ulpwatch.verify("neg", {"x": library(values)}, library(-values)).passed
