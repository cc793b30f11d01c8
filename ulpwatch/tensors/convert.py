"""Other libraries' tensors as NumPy arrays, without a copy where they are in host memory."""

import ctypes
from typing import Any

import numpy as np

from ulpwatch.errors import InputError, within
from ulpwatch.tensors.dtypes import DTYPES, Array, dtype_of

_DLPACK_CPU = 1
_DLPACK_UNSIGNED = 1
# The DLPack type codes that NumPy refuses.
_DLPACK_NAMES = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}
# The offset of DLTensor.dtype.code in each kind of capsule, on a 64-bit machine.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
# Methods to call before exporting. PyTorch refuses to export a tensor that has a gradient or a pending
# conjugation, and drops a pending negation.
_TORCH_PREPARATIONS = ("detach", "resolve_conj", "resolve_neg", "cpu")

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_array(tensor: object) -> Array:
    """Accepts an array, anything with DLPack, a number or nested lists of numbers."""
    foreign = hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray)
    try:
        array = _from_dlpack(tensor) if foreign else np.asarray(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read this {type(tensor).__name__} as a tensor: {error}") from error
    if array.dtype.kind in "OUS":
        raise InputError(f"expected a tensor of numbers, got {tensor!r:.60}")
    dtype_of(array)
    return array


def as_field_array(field: str, tensor: object) -> Array:
    """`as_array`, with an error that names the argument."""
    with within(field):
        return as_array(tensor)


def _from_dlpack(tensor: Any) -> Array:
    for method in _TORCH_PREPARATIONS:
        if hasattr(tensor, method):
            tensor = getattr(tensor, method)()
    on_host = tensor.__dlpack_device__()[0] == _DLPACK_CPU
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
