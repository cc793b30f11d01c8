"""NumPy's functions on `DeviceArray`s. Each first gets one of them, which tells the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.device.array import FUNCTIONS, DeviceArray
from ulpwatch.tensors.device.storage import storage_of
from ulpwatch.tensors.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])
_INT64, _BOOL = np.dtype(np.int64), np.dtype(bool)


def _implements(*functions: Any) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _by_member(name: str, _: DeviceArray, values: DeviceArray, *args: Any, **options: Any) -> Any:
    member = getattr(values, name)
    return member(*args, **options) if callable(member) or args or options else member


_MEMBERS = np.shape, np.ndim, np.size, np.ravel, np.reshape, np.max, np.any, np.all, np.mean, np.argmax
FUNCTIONS |= {function: partial(_by_member, function.__name__) for function in _MEMBERS}


@_implements(np.result_type)
def _result_type(_: DeviceArray | None, *values: Any) -> DType:
    return np.result_type(*(x.dtype if isinstance(x, DeviceArray) else x for x in values))


@_implements(np.asarray)
def _asarray(like: DeviceArray, values: Any, dtype: Any = None) -> DeviceArray:
    array = DeviceArray.on(like.tensor.device, values)
    return array if dtype is None else array.astype(dtype, copy=False)


@_implements(np.zeros)
def _zeros(like: DeviceArray, shape: Any, dtype: Any = float) -> DeviceArray:
    sizes = np.atleast_1d(shape).tolist()
    return DeviceArray(like.tensor.new_zeros(sizes, dtype=storage_of(np.dtype(dtype))), np.dtype(dtype))


@_implements(np.zeros_like, np.empty_like)
def _zeros_like(_: DeviceArray, values: DeviceArray, dtype: Any = None) -> DeviceArray:
    dtype = np.dtype(values.dtype if dtype is None else dtype)
    return DeviceArray(torch.zeros_like(values.tensor, dtype=storage_of(dtype)), dtype)


@_implements(np.atleast_1d)
def _at_least_1d(_: DeviceArray, values: DeviceArray) -> DeviceArray:
    return values.holding(torch.atleast_1d(values.tensor))


@_implements(np.atleast_2d)
def _at_least_2d(_: DeviceArray, values: DeviceArray) -> DeviceArray:
    return values.holding(torch.atleast_2d(values.tensor))


@_implements(np.expand_dims)
def _expand_dims(_: DeviceArray, values: DeviceArray, axis: int) -> DeviceArray:
    return values.holding(values.tensor.unsqueeze(axis))


@_implements(np.broadcast_to)
def _broadcast_to(_: DeviceArray, values: DeviceArray, shape: Any) -> DeviceArray:
    return values.holding(values.tensor.expand(np.atleast_1d(shape).tolist()))


@_implements(np.moveaxis)
def _moveaxis(_: DeviceArray, values: DeviceArray, source: Any, target: Any) -> DeviceArray:
    return values.holding(values.tensor.movedim(*(np.atleast_1d(x).tolist() for x in (source, target))))


def _joined(join: Any, like: DeviceArray, arrays: Sequence[Any], axis: int = 0) -> DeviceArray:
    dtype = _result_type(None, *map(asarray, arrays))
    return DeviceArray(join([like.beside(x, dtype) for x in arrays], axis), dtype)


FUNCTIONS |= {np.stack: partial(_joined, torch.stack), np.concatenate: partial(_joined, torch.cat)}


@_implements(np.where)
def _where(like: DeviceArray, condition: Any, chosen: Any, other: Any) -> DeviceArray:
    dtype = _result_type(None, chosen, other)
    operands = like.beside(condition, _BOOL), like.beside(chosen, dtype), like.beside(other, dtype)
    return DeviceArray(torch.where(*operands), dtype)


@_implements(np.clip)
def _clip(_: DeviceArray, values: Any, low: Any, high: Any, out: Any = None) -> Any:
    return np.minimum(np.maximum(values, low), high, out=out)


@_implements(np.nan_to_num)
def _nan_to_num(_: DeviceArray, values: DeviceArray, **replacements: float) -> DeviceArray:
    return values.holding(values.tensor.nan_to_num(**replacements))


@_implements(np.array_equal)
def _array_equal(_: DeviceArray, first: Any, second: Any, equal_nan: bool = False) -> bool:
    if np.shape(first) != np.shape(second):
        return False
    equal = first == second
    return bool(np.all(equal | ((first != first) & (second != second)) if equal_nan else equal))


@_implements(np.allclose)
def _allclose(like: DeviceArray, first: Any, second: Any, **options: Any) -> bool:
    return bool(torch.allclose(*(like.beside(x, np.dtype(float)) for x in (first, second)), **options))


@_implements(np.linalg.norm)
def _norm(_: DeviceArray, values: Any, *, axis: int) -> Any:
    return np.sqrt(np.square(values).sum(axis))


@_implements(np.count_nonzero)
def _count_nonzero(_: DeviceArray, values: DeviceArray, **options: Any) -> Any:
    return values.astype(bool, copy=False).sum(**options)


@_implements(np.nonzero)
def _nonzero(like: DeviceArray, values: DeviceArray) -> tuple[DeviceArray, ...]:
    return tuple(map(DeviceArray, like.beside(values, _BOOL).nonzero(as_tuple=True)))


@_implements(np.flatnonzero)
def _flatnonzero(like: DeviceArray, values: DeviceArray) -> DeviceArray:
    return _nonzero(like, values.ravel())[0]


@_implements(np.cumsum)
def _cumsum(_: DeviceArray, values: DeviceArray, axis: int) -> DeviceArray:
    dtype = np.zeros(1, values.dtype).cumsum().dtype
    return DeviceArray(values.beside(values, dtype).cumsum(axis), dtype)


@_implements(np.diff)
def _diff(_: DeviceArray, values: Any, *, axis: int = -1, prepend: Any = None) -> Any:
    lines = np.moveaxis(values, axis, -1)
    if prepend is not None:
        lines = np.concatenate([np.broadcast_to(prepend, (*lines.shape[:-1], 1)), lines], -1)
    return np.moveaxis(lines[..., 1:] - lines[..., :-1], -1, axis)


@_implements(np.sort)
def _sort(_: DeviceArray, values: DeviceArray, axis: int = -1) -> DeviceArray:
    ordered = values.copy()
    ordered.sort(axis)
    return ordered


@_implements(np.partition)
def _partition(like: DeviceArray, values: DeviceArray, place: int) -> DeviceArray:
    return _sort(like, values)


@_implements(np.bincount)
def _bincount(like: DeviceArray, bins: Any, weights: Any = None, minlength: int = 0) -> DeviceArray:
    places = like.beside(bins, _INT64)
    if weights is None:
        return DeviceArray(places.bincount(minlength=minlength))
    # Not PyTorch's own with weights, which refuses to run under `use_deterministic_algorithms`.
    sums = _zeros(like, max(minlength, int(bins.max(initial=-1)) + 1))
    sums.tensor.index_add_(0, sums.indices(bins, 0), like.beside(weights, sums.dtype))
    return sums


@_implements(np.take_along_axis)
def _take_along_axis(like: DeviceArray, values: Any, places: Any, axis: int) -> DeviceArray:
    source = _asarray(like, values)
    return source.holding(source.tensor.take_along_dim(source.indices(places, axis), axis))


@_implements(np.put_along_axis)
def _put_along_axis(_: DeviceArray, target: DeviceArray, places: Any, values: Any, axis: int) -> None:
    indices, source = torch.broadcast_tensors(
        target.indices(places, axis), target.beside(values, target.dtype)
    )
    target.tensor.scatter_(axis, indices, source)
