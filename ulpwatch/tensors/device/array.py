"""`DeviceArray`: NumPy's rules for dtypes, broadcasting and indexing, on a PyTorch tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from ulpwatch.tensors.arrays import OnDevice, asarray, is_array
from ulpwatch.tensors.device import ufuncs
from ulpwatch.tensors.device.storage import converted, download, dtype_of_tensor, storage_of, upload
from ulpwatch.tensors.dtypes import Array, DType, Shape, dtype_of

# Filled by `functions`.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

Axes = int | tuple[int, ...] | None


class DeviceArray(OnDevice, NDArrayOperatorsMixin):
    """Host arrays that meet one are sent to its device. A result with no axes is a NumPy scalar."""

    def __init__(self, tensor: Tensor, dtype: DType | None = None) -> None:
        """With `dtype`, the tensor holds that dtype's `storage_of`."""
        self.dtype = dtype_of_tensor(tensor) if dtype is None else dtype
        self.tensor = tensor if tensor.dtype == (storage := storage_of(self.dtype)) else tensor.view(storage)

    @classmethod
    def on(cls, device: Any, values: Any) -> Self:
        if isinstance(values, cls):
            return cls(values.tensor.to(device), values.dtype)
        values = np.asarray(values)
        values = values.astype(dtype_of(values), copy=False)
        return cls(upload(values, device), values.dtype)

    def beside(self, values: Any, dtype: DType) -> Tensor:
        """Any array or number, as a tensor of `dtype` on this array's device."""
        if not isinstance(values, DeviceArray):
            return upload(np.asarray(values, dtype), self.tensor.device)
        return converted(values.tensor, values.dtype, dtype)

    def holding(self, tensor: Tensor) -> Self:
        return type(self)(tensor, self.dtype)

    def on_host(self) -> Array:
        return download(self.tensor, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = np.asarray(self.on_host(), dtype, copy=copy or None)
        # A write to this copy would be lost, and so must raise.
        values.flags.writeable = bool(copy)
        return values

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise NotImplementedError(f"np.{function.__name__} on a device")
        return FUNCTIONS[function](self, *args, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        methods: dict[str, Callable[..., Any]] = {
            "reduce": self._reduce,
            "accumulate": self._accumulate,
            "reduceat": self._reduce_at,
        }
        if method in methods and inputs[0] is self:
            return methods[method](ufunc, *inputs[1:], **options)
        if method != "__call__" or options.keys() - {"out", "order"}:
            raise NotImplementedError(f"{ufunc.__name__}.{method} with {list(options)} on a device")
        # Python's own numbers take the other operand's dtype.
        given = (type(x) if type(x) in (int, float) else asarray(x).dtype for x in inputs)
        dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
        if len(set(dtypes[: ufunc.nin])) > 1 and ufunc is not np.ldexp:
            raise NotImplementedError(f"{ufunc.__name__} of {dtypes} on a device")
        found = ufuncs.apply(ufunc, list(map(self.beside, inputs, dtypes)), dtypes[0])
        if ufunc.nout > 1:
            return tuple(map(result, found, dtypes[ufunc.nin :]))
        if "out" not in options:
            return result(found, dtypes[-1])
        options["out"][0][...] = result(found, dtypes[-1])
        return options["out"][0]

    def _reduce(
        self,
        ufunc: np.ufunc,
        axis: Axes = 0,
        dtype: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        dtype = ufunc.reduce(np.zeros(1, self.dtype), dtype=dtype).dtype
        axes = tuple(range(self.ndim)) if axis is None else normalize_axis_tuple(axis, self.ndim)
        values, start = self.beside(self, dtype), ufunc.identity if initial is None else initial
        if start is None and not (self.size and where is True):
            raise NotImplementedError(f"{ufunc.__name__} of nothing on a device")
        if where is not True:
            neutral = start if ufunc.identity is None else ufunc.identity
            values = torch.where(self.beside(where, np.dtype(bool)), values, self.beside(neutral, dtype))
        if not self.size:
            kept = [1 if number in axes else size for number, size in enumerate(self.shape)]
            values = self.beside(start, dtype).expand(kept).clone()
        else:
            values = ufuncs.reduce(ufunc, values, axes, dtype) if axes else values.clone()
            if initial is not None:
                values = ufuncs.apply(ufunc, [values, self.beside(initial, dtype)], dtype)
        return result(values if keepdims or not axes else values.squeeze(axes), dtype)

    def _accumulate(self, ufunc: np.ufunc, axis: int = 0) -> "DeviceArray":
        if ufunc is not np.maximum:
            raise NotImplementedError(f"{ufunc.__name__}.accumulate on a device")
        return self.holding(ufuncs.in_order(self._in_order.cummax(axis).values, self.dtype))

    def _reduce_at(self, ufunc: np.ufunc, starts: Array, axis: int = 0) -> Any:
        """A short run repeats its last element, which changes no maximum."""
        if ufunc not in (np.maximum, np.fmax):
            raise NotImplementedError(f"{ufunc.__name__}.reduceat on a device")
        ends = np.append(starts[1:], self.shape[axis])
        places = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        return ufunc.reduce(self.take(places, axis), axis % self.ndim + 1)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        found = self.tensor[self._key(parts)]
        return self.holding(found) if any(x is Ellipsis for x in parts) else result(found, self.dtype)

    def __setitem__(self, key: Any, values: Any) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        self.tensor[self._key(parts)] = self.beside(values, self.dtype)

    def _key(self, parts: Sequence[Any]) -> tuple[Any, ...]:
        parts = [asarray(x) if isinstance(x, list | bool | np.bool | np.ndarray) else x for x in parts]
        widths = [
            x.ndim if is_array(x) and x.dtype == bool else x is not None and x is not ... for x in parts
        ]
        # Beside an array, NumPy treats an integer as one too, which decides the order of the result's axes.
        has_array, axis, key = any(is_array(x) and x.ndim for x in parts), 0, []
        for part, width in zip(parts, widths, strict=True):
            if is_array(part) and part.dtype == bool:
                part = self.beside(part, part.dtype)
            elif width and not isinstance(part, slice):
                part = self.indices(np.atleast_1d(part), axis) if has_array else int(part)
            key.append(part)
            axis += self.ndim - sum(widths) if part is Ellipsis else width
        return tuple(key)

    def indices(self, places: Any, axis: int) -> Tensor:
        """Checked here, since on a GPU an index out of range breaks every later call in the process."""
        size = self.shape[axis]
        if places.size and not -size <= int(places.min()) <= int(places.max()) < size:
            raise IndexError(f"an index is out of range for axis {axis}, of size {size}")
        return self.beside(places, np.dtype(np.int64)) % max(size, 1)

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return int(self.tensor.ndim)

    @property
    def size(self) -> int:
        return int(self.tensor.numel())

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.tensor.stride())

    @property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(c_contiguous=self.tensor.is_contiguous(), aligned=True)

    @property
    def T(self) -> Self:  # noqa: N802
        return self.transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:  # noqa: N802
        return self.holding(self.tensor.mT)

    @property
    def real(self) -> Self:
        return self

    @property
    def flat(self) -> Self:
        """Only for reading."""
        return self.ravel()

    @property
    def _in_order(self) -> Tensor:
        return ufuncs.in_order(self.tensor, self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on {self.tensor.device}>"

    def item(self) -> Any:
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def map_by_name(self, name: str) -> Any:
        """Applies PyTorch's element-wise function of this name."""
        return self.holding(getattr(torch, name)(self.tensor))

    def conj(self) -> Self:
        return self

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> "DeviceArray":
        found = DeviceArray(self.beside(self, np.dtype(dtype)), np.dtype(dtype))
        is_ready = order != "C" or found.flags.c_contiguous
        return found if is_ready and not (copy and found.tensor is self.tensor) else found.copy(order)

    def copy(self, order: str = "C") -> Self:
        layout = torch.contiguous_format if order == "C" else torch.preserve_format
        return self.holding(self.tensor.clone(memory_format=layout))

    def view(self, dtype: Any) -> "DeviceArray":
        return DeviceArray(self.tensor, np.dtype(dtype))

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        assert order == "C"
        return self.holding(self.tensor.reshape(*shape))

    def ravel(self, order: str = "C") -> Self:
        slowest_first = sorted(range(self.ndim), key=lambda axis: -self.strides[axis])
        return (self.transpose(slowest_first) if order == "K" else self).reshape(-1)

    def transpose(self, order: Sequence[int]) -> Self:
        return self.holding(self.tensor.permute(tuple(order)))

    def squeeze(self, axis: int) -> Self:
        return self.holding(self.tensor.squeeze(axis))

    def take(self, places: Any, axis: int | None = None, mode: str = "raise") -> Any:
        source, axis = (self.ravel(), 0) if axis is None else (self, axis % self.ndim)
        size, places = source.shape[axis], asarray(places)
        places = (
            places % size if mode == "wrap" else np.clip(places, 0, size - 1) if mode == "clip" else places
        )
        return source[(*[slice(None)] * axis, places)]

    def compress(self, mask: Any) -> Any:
        return self.ravel()[mask]

    def sort(self, axis: int = -1) -> None:
        # NaN without its sign, by which a GPU's radix sort might put it first.
        values = self._in_order
        values = values.masked_fill(values.isnan(), math.nan) if values.is_floating_point() else values
        self.tensor.copy_(ufuncs.in_order(values.sort(axis).values, self.dtype))

    def argmax(self) -> np.intp:
        values = self.tensor.view(torch.uint8) if self.dtype == bool else self._in_order
        return np.intp(values.argmax().item())

    def sum(self, axis: Axes = None, dtype: Any = None, **options: Any) -> Any:
        return np.add.reduce(self, axis, dtype, **options)

    def prod(self, axis: Axes = None, **options: Any) -> Any:
        return np.multiply.reduce(self, axis, **options)

    def max(self, axis: Axes = None, **options: Any) -> Any:
        return np.maximum.reduce(self, axis, **options)

    def min(self, axis: Axes = None, **options: Any) -> Any:
        return np.minimum.reduce(self, axis, **options)

    def any(self, axis: Axes = None, **options: Any) -> Any:
        return np.logical_or.reduce(self, axis, **options)

    def all(self, axis: Axes = None, **options: Any) -> Any:
        return np.logical_and.reduce(self, axis, **options)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        total = self.sum(axis, None if self.dtype.kind == "f" else np.float64, keepdims=keepdims)
        return total / (self.size // max(total.size, 1))

    def var(self, axis: int, ddof: int = 0) -> Any:
        return np.square(self - self.mean(axis, keepdims=True)).sum(axis) / (self.shape[axis] - ddof)

    def std(self, axis: int) -> Any:
        return np.sqrt(self.var(axis))


def result(tensor: Tensor, dtype: DType) -> Any:
    assert tensor.dtype == storage_of(dtype), f"PyTorch gave {tensor.dtype} for {dtype}"
    return DeviceArray(tensor, dtype) if tensor.ndim else download(tensor, dtype)[()]
