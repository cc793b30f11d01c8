"""NumPy views of a call's buffers, for the backends that need arrays."""

import numpy as np

from ulpwatch.backends.base import Buffer, Call
from ulpwatch.errors import NoVerdictError
from ulpwatch.tensors.dtypes import DTYPES, Array, is_complex, is_integer, widen
from ulpwatch.tensors.layout import TensorType


def view(call: Call, name: str) -> Array:
    """The tensor `name`, as a writable view of the shared memory."""
    buffer = call.buffers[name]
    return np.ndarray(buffer.shape, DTYPES[buffer.dtype], call.memory, buffer.offset, buffer.byte_strides)


def regions(call: Call) -> dict[int, Array]:
    """The bytes of each buffer with its guard zones, by `start`. Aliased names share one."""
    return {buffer.start: _region(call, buffer) for buffer in call.buffers.values()}


def _region(call: Call, buffer: Buffer) -> Array:
    return np.ndarray(buffer.stop - buffer.start, np.uint8, call.memory, buffer.start)


def input_names(call: Call) -> list[str]:
    return [name for name in call.buffers if name not in call.outputs]


def store(call: Call, name: str, result: Array, origin: str) -> None:
    """Copies `result` into the buffer `name`. `origin` begins the message if its shape or dtype is wrong.

    Nothing is broadcast, and only a reference's result is converted to the buffer's dtype.
    """
    out = view(call, name)
    if call.is_reference and result.shape == out.shape and result.dtype != out.dtype:
        result = _converted(result, out)
    if TensorType.of(result) != TensorType.of(out):
        role = "the output" if len(call.outputs) == 1 else f"the output {name!r}"
        raise NoVerdictError("crash", f"{origin} {TensorType.of(result)}, but {role} is {TensorType.of(out)}")
    out[...] = result


def _converted(result: Array, out: Array) -> Array:
    """Returns `result` itself where a conversion would drop an imaginary part or change an integer."""
    if is_complex(result.dtype) and not is_complex(out.dtype):
        return result
    values = result if is_integer(result.dtype) else widen(result)
    with np.errstate(all="ignore"):
        converted = values.astype(out.dtype)
    return result if is_integer(out.dtype) and not np.array_equal(converted, values) else converted
