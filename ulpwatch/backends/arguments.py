"""A call's arguments as C values."""

import ctypes
from collections.abc import Callable
from typing import Any

from ulpwatch.backends.base import Call
from ulpwatch.errors import NoVerdictError

SCALAR_TYPES: dict[str, Any] = {
    "int32": ctypes.c_int32,
    "int64": ctypes.c_int64,
    "uint32": ctypes.c_uint32,
    "uint64": ctypes.c_uint64,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}


def c_values(call: Call, address_of: Callable[[str], int]) -> list[Any]:
    """ctypes passes an array as a pointer to its first element."""

    def c_value(kind: str, value: Any) -> Any:
        if kind == "pointer[]":
            return (ctypes.c_void_p * len(value))(*map(address_of, value))
        if kind.endswith("[]"):
            return (SCALAR_TYPES[kind.removesuffix("[]")] * len(value))(*value)
        return ctypes.c_void_p(address_of(value)) if kind == "pointer" else SCALAR_TYPES[kind](value)

    return [c_value(kind, value) for kind, value in call.arguments]


def refuse_arrays(call: Call, backend: str) -> None:
    for number, (kind, _) in enumerate(call.arguments):
        if kind.endswith("[]"):
            message = f"args[{number}] is an array, which the {backend} backend cannot pass; only c can"
            raise NoVerdictError("input", message)
