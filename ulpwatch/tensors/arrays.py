"""What a formula needs in order to work on NumPy arrays and on a GPU's tensors alike.

A `device.DeviceArray` answers NumPy's functions, so most formulas need nothing. But `np.asarray` copies it to
the host and `np.zeros` makes a host array, so formulas use `asarray` and `zeros` from here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")

# A GPU launches a kernel for each operation, so its pieces are this many times those that fit a CPU's cache.
_DEVICE_SCALE = 64

_device: ContextVar[Any] = ContextVar("device", default=None)


class OnDevice:
    """The base of `DeviceArray`, which can be tested for without importing PyTorch."""

    tensor: Any
    on_host: Callable[[], NDArray[Any]]
    map_by_name: Callable[[str], NDArray[Any]]


def on_host(values: NDArray[Any]) -> NDArray[Any]:
    return values.on_host() if isinstance(values, OnDevice) else values


def or_on_host(work: Callable[..., T], *arrays: NDArray[Any]) -> T:
    """`work` of the arrays, or of their copies on the host if their device has no room for it."""
    try:
        return work(*arrays)
    except RuntimeError:
        return work(*map(on_host, arrays))


def is_array(values: object) -> TypeGuard[NDArray[Any]]:
    return isinstance(values, np.ndarray | OnDevice)


def asarray(values: Any, dtype: DTypeLike | None = None, like: object = None) -> NDArray[Any]:
    """`np.asarray`, but a device's array stays where it is. A host array joins `like`, if that is one."""
    like = values if like is None else like
    if isinstance(like, OnDevice):
        return np.asarray(values, dtype, like=cast(Any, like))
    return np.asarray(values, dtype)


def zeros(shape: Sequence[int], like: object, dtype: DTypeLike = float) -> NDArray[Any]:
    """On the device of `like`, or else on the host."""
    if isinstance(like, OnDevice):
        return np.zeros(shape, dtype, like=cast(Any, like))
    return np.zeros(shape, dtype)


@contextmanager
def working_on(device: Any) -> Iterator[None]:
    """Inside the block, work is cut into larger pieces, and stays on this thread and so on its stream."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def is_working_on_device() -> bool:
    return _device.get() is not None


def working_device() -> Any:
    """The PyTorch device of the enclosing `working_on`, or None."""
    return _device.get()


def piece_size(on_host: int) -> int:
    """The size of a piece of work on which no result depends."""
    return on_host * _DEVICE_SCALE if is_working_on_device() else on_host
