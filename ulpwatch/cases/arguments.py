"""A kernel's `args`, as the typed values that it is called with."""

from collections.abc import Mapping, Sequence
from typing import Any

from ulpwatch.cases.expressions import evaluate
from ulpwatch.cases.operands import Operand
from ulpwatch.errors import InputError, look_up, within
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import DTYPES, integer_range, is_integer

Argument = tuple[str, Any]

_TYPES = {name: DTYPES[name] for name in ("int32", "int64", "uint32", "uint64", "float32", "float64")}


def integers_of(scalars: Json) -> dict[str, int]:
    return {name: int(value) for name, value in scalars.items() if isinstance(value, int)}


def bind_arguments(
    args: Sequence[float | str], tensors: Mapping[str, Operand], scalars: Json
) -> list[Argument]:
    integers = integers_of(scalars)
    for name, tensor in tensors.items():
        for axis, (size, stride) in enumerate(zip(tensor.layout.shape, tensor.layout.strides, strict=True)):
            integers |= {f"{name}.shape{axis}": size, f"{name}.stride{axis}": stride}
    bound: list[Argument] = []
    for number, arg in enumerate(args):
        with within(f"[{number}]"):
            bound.append(("pointer", arg) if arg in tensors else _scalar(arg, scalars, integers))
    return bound


def _scalar(arg: float | str, scalars: Json, integers: Mapping[str, int]) -> Argument:
    text, _, type_name = (part.strip() for part in str(arg).partition(":"))
    value = _value(text, scalars, integers)
    dtype = look_up(
        "argument type", type_name or ("float32" if isinstance(value, float) else "int32"), _TYPES
    )
    if is_integer(dtype):
        low, high = integer_range(dtype)
        if isinstance(value, float) or not low <= value <= high:
            raise InputError(
                f"{text} is {value}, which {dtype.name} cannot hold; name another type, as in 'K:int64'"
            )
    return dtype.name, value


def _value(text: str, scalars: Json, integers: Mapping[str, int]) -> float:
    if isinstance(scalars.get(text), float):
        return float(scalars[text])
    if text in scalars and text not in integers:
        raise InputError(f"{text} is {scalars[text]!r}, and only numbers can be passed")
    if not text.isidentifier() and not text.lstrip("-").isdigit():
        try:
            return float(text)
        except ValueError:
            pass
    return evaluate(text, integers)
