"""How each dtype is held in a tensor, and converted. GPUs lack most operations on the rarer dtypes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpwatch.tensors.dtypes import DTYPES, Array, DType, bits_of, is_integer, is_numpy_dtype, torch_dtypes

_NATIVE = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A wide unsigned integer is held as the signed one with its bits, and a narrow number as its byte.
_STORAGE = {
    dtype: getattr(torch, name)
    if name in _NATIVE
    else _SIGNED[dtype.itemsize]
    if dtype.itemsize > 1
    else torch.uint8
    for name, dtype in DTYPES.items()
    if dtype.kind != "c"
}


def storage_of(dtype: DType) -> torch.dtype:
    if dtype not in _STORAGE:
        raise NotImplementedError(f"{dtype} on a device")
    return _STORAGE[dtype]


def dtype_of_tensor(tensor: Tensor) -> DType:
    dtype = torch_dtypes().get(tensor.dtype)
    if dtype is None or dtype not in _STORAGE:
        raise NotImplementedError(f"{tensor.dtype} on a device")
    return dtype


def is_wide_unsigned(dtype: DType) -> bool:
    return dtype.kind == "u" and dtype.itemsize > 1


def is_coded(dtype: DType) -> bool:
    """Whether its values are held as bytes that must be looked up, as those of float8 and int4 are."""
    return dtype.itemsize == 1 and not is_numpy_dtype(dtype)


def upload(values: Array, device: Any) -> Tensor:
    storage = storage_of(values.dtype)
    if not values.ndim:
        # Filling does not wait for the device, as a copy does.
        bits = values.view(f"i{values.itemsize}").item()
        return torch.full((), bits, dtype=_SIGNED[values.itemsize], device=device).view(storage)
    # A broadcast array is sent only once.
    distinct = values[tuple(slice(None if stride else 1) for stride in values.strides)]
    bits = torch.from_numpy(np.array(distinct, order="K").view(f"i{values.itemsize}"))
    return bits.to(device).view(storage).expand(values.shape)


def download(tensor: Tensor, dtype: DType) -> Array:
    return np.from_dlpack(tensor.view(_SIGNED[dtype.itemsize]).cpu()).view(dtype)


def converted(tensor: Tensor, source: DType, target: DType) -> Tensor:
    """As `astype`. A float of under 32 bits must represent the values, as `round_to` has seen to."""
    if source == target:
        return tensor
    if is_coded(source):
        codes = np.arange(256, dtype=np.uint8) & (2 ** bits_of(source) - 1)
        with np.errstate(all="ignore"):
            table = codes.view(source).astype(np.float32).astype(target)
        return upload(table, tensor.device)[tensor.int()]
    if source == np.uint64 and not is_integer(target):
        tensor = ((tensor >> 11) & (2**53 - 1)).double() * 2**11 + (tensor & (2**11 - 1))
    elif is_wide_unsigned(source) and source != np.uint64:
        tensor = tensor.long() & (2 ** bits_of(source) - 1)
    elif is_wide_unsigned(target) and not is_integer(source):
        if not bool((tensor.abs() < 2.0**63).all()):
            raise NotImplementedError("a float of 2**63 or more as an integer")
        tensor = tensor.long()
    if not is_coded(target):
        return tensor.to(storage_of(target))
    if bits_of(target) < 8:
        raise NotImplementedError(f"rounding to {target} on a device")
    return tensor.float().to(getattr(torch, target.name)).view(torch.uint8)
