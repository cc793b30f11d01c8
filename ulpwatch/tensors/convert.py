"""Other libraries' tensors as arrays, without a copy where they are in host memory or stay on a GPU."""

import ctypes
import sys
from typing import Any, cast

import numpy as np

from ulpwatch.errors import InputError, within
from ulpwatch.tensors.arrays import OnDevice
from ulpwatch.tensors.dtypes import DTYPES, Array, dtype_of, without_spare_bits
from ulpwatch.tensors.layout import Layout
from ulpwatch.tensors.packing import pack, require_one_per_byte, unpack

DLPACK_CPU = 1
_DLPACK_UNSIGNED = 1
# The DLPack type codes that NumPy refuses.
_DLPACK_NAMES = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
# The offset of DLTensor.dtype.code in each kind of capsule, on a 64-bit machine.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
# Methods to call before exporting. PyTorch refuses to export a tensor that has a gradient or a pending
# conjugation, and drops a pending negation.
_TORCH_PREPARATIONS = ("detach", "resolve_conj", "resolve_neg", "cpu")
_FLOAT4, _TORCH_FLOAT4 = DTYPES["float4_e2m1fn"], "float4_e2m1fn_x2"
_TORCH_ONLY_DTYPES = frozenset({*_DLPACK_NAMES.values(), _TORCH_FLOAT4, "int4", "uint4"})

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_array(tensor: object, stays: bool = False) -> Array:
    """Accepts an array, anything with DLPack, a number or nested lists of numbers.

    If it `stays`, a real PyTorch tensor that is on a device gives a `DeviceArray`, and is not copied.
    """
    if isinstance(tensor, OnDevice):
        return cast(Array, tensor)
    try:
        array = _from_torch(tensor, stays) if is_torch(tensor) else _on_host(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        if stays:
            # Its device may have no room to unpack it.
            return as_array(tensor)
        raise InputError(f"cannot read this {type(tensor).__name__} as a tensor: {error}") from error
    if array.dtype.kind in "OUS":
        raise InputError(f"expected a tensor of numbers, got {tensor!r:.60}")
    dtype_of(array)
    return without_spare_bits(array)


def as_field_array(field: str, tensor: object, stays: bool = False) -> Array:
    """`as_array`, with an error that names the argument."""
    try:
        return as_array(tensor, stays)
    except InputError:
        with within(field):
            raise


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def is_packed_float4(tensor: Any) -> bool:
    return is_torch(tensor) and str(tensor.dtype) == f"torch.{_TORCH_FLOAT4}"


def float4_along(tensor: Any, axis: int) -> Array:
    """PyTorch's packed float4, unpacked along this axis whatever its strides."""
    return unpack(as_array(tensor.detach().view(sys.modules["torch"].uint8)), _FLOAT4, axis)


def as_torch(values: Array, like: Any = None) -> Any:
    """A PyTorch copy, on the CPU. Float4 is packed along the same axis as `like`, or else its fastest."""
    import torch

    name = values.dtype.name
    if values.dtype == _FLOAT4:
        axes = [axis for axis in Layout.of(values).axes_fastest_first if values.shape[axis] > 1] or [-1]
        values, name = pack(values, axes[0] if like is None else _packed_axis(like)), _TORCH_FLOAT4
    if not hasattr(torch, name):
        raise InputError(f"PyTorch {torch.__version__} has no {name}")
    # As bytes, because PyTorch takes no dtype of ml_dtypes from NumPy.
    data = torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
    dtype = getattr(torch, name)
    return (data.view(dtype) if values.size else torch.empty(0, dtype=dtype)).reshape(values.shape)


def synchronise(device: Any) -> None:
    """Waits for every stream of a PyTorch or CuPy device. A copy to the host waits only for its own."""
    kind = getattr(device, "type", "cpu")
    if hasattr(device, "synchronize"):
        device.synchronize()
    elif kind != "cpu" and hasattr(module := getattr(sys.modules.get("torch"), kind, None), "synchronize"):
        # There is only one MPS device, and its function takes no argument.
        module.synchronize(*([] if kind == "mps" else [device]))  # type: ignore[union-attr]


def _on_host(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    if hasattr(tensor, "block_until_ready"):  # JAX
        tensor.block_until_ready()
    else:
        synchronise(getattr(tensor, "device", None))
    try:
        return _from_dlpack(tensor)
    except (BufferError, RuntimeError):
        # JAX exports neither a sharded array nor 4 bits by DLPack, but gives both to NumPy.
        if not hasattr(tensor, "__array__"):
            raise
        return np.asarray(tensor)


def _from_torch(tensor: Any, stays: bool) -> Array:
    """By DLPack, since after `Tensor.numpy` the user could no longer resize the tensor."""
    torch = sys.modules["torch"]
    synchronise(tensor.device)
    if tensor.layout != torch.strided:
        return _from_dlpack(tensor)
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        # DLPack would export a null pointer, which NumPy reads as uninitialised memory.
        raise InputError(
            "it has no memory of its own; pass the tensors that it wraps, or the result of "
            "dequantize() or full_tensor()"
        ) from None
    name, data = str(tensor.dtype).removeprefix("torch."), tensor
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        data = tensor.detach().resolve_conj().resolve_neg()
    if name not in _TORCH_ONLY_DTYPES:
        return _read(data, stays)
    # As integers, because NumPy refuses these dtypes. PyTorch also cannot copy int4, and exports it as int8.
    codes = _read(data.view(torch.int16 if name == "bfloat16" else torch.uint8), stays)
    if name == _TORCH_FLOAT4:
        return unpack(np.atleast_1d(codes), _FLOAT4, _packed_axis(tensor))
    values = codes.view(DTYPES[name])
    return require_one_per_byte(values) if name in ("int4", "uint4") else values


def _read(tensor: Any, stays: bool) -> Array:
    if not stays or tensor.is_cpu or tensor.is_complex():
        return np.from_dlpack(tensor.cpu())
    from ulpwatch.tensors.device import DeviceArray

    return cast(Array, DeviceArray(tensor))


def _packed_axis(tensor: Any) -> int:
    """The axis along which a byte's two elements are neighbours. PyTorch records only the strides."""
    axes = [axis for axis, stride in enumerate(tensor.stride()) if stride == 1]
    if tensor.ndim and not axes:
        raise InputError(
            f"{_TORCH_FLOAT4} is unpacked along the axis whose stride is 1, but the strides are "
            f"{list(tensor.stride())}"
        )
    # Two axes have that stride if the packed one is a single byte long.
    return max(axes, key=lambda axis: (tensor.shape[axis] == 1, axis), default=-1)


def _from_dlpack(tensor: Any) -> Array:
    for method in _TORCH_PREPARATIONS:
        if hasattr(tensor, method):
            tensor = getattr(tensor, method)()
    on_host = tensor.__dlpack_device__()[0] == DLPACK_CPU
    relabelled: Any = _Relabelled(tensor)
    array = np.from_dlpack(relabelled, device=None if on_host else "cpu")
    return array.view(DTYPES[relabelled.true_dtype]) if relabelled.true_dtype else array


class _Relabelled:
    """Exports bfloat16 and float8 as unsigned integers of the same width, and remembers what they were."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.true_dtype: str | None = None

    def __dlpack__(self, **options: Any) -> object:
        capsule = self.tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])
        self.true_dtype = _DLPACK_NAMES.get(code.value)
        if self.true_dtype:
            code.value = _DLPACK_UNSIGNED
        return capsule
