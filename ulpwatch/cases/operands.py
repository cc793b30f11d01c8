"""Works out the shapes and strides of a case's tensors, and the values of its kernel's `args`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ulpwatch.cases.fields import evaluate
from ulpwatch.cases.schema import Input, Output
from ulpwatch.errors import InputError, look_up, unknown, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_CASE_ELEMENTS
from ulpwatch.ops.base import BoundOp
from ulpwatch.plan import Operand
from ulpwatch.tensors.dtypes import DTYPES, DType, Shape, integer_range, is_integer
from ulpwatch.tensors.layout import Layout, TensorType, check_shape

# Looks up the dtype and shape of an uploaded tensor by its id. None means that there is no such tensor.
DescribeTensor = Callable[[str], TensorType | None]
Argument = tuple[str, Any]
_SCALAR_TYPES = {name: DTYPES[name] for name in ("int32", "int64", "uint32", "uint64", "float32", "float64")}


def describe_upload(tensor_id: str, describe: DescribeTensor) -> TensorType:
    uploaded = describe(tensor_id)
    if uploaded is None:
        raise InputError(f"no tensor {tensor_id} has been uploaded to this project", "tensor")
    return uploaded


def plan_input(
    given: Input, default_dtype: DType, names: Mapping[str, int], describe: DescribeTensor
) -> Operand:
    dtype = DTYPES[given.dtype] if given.dtype else default_dtype
    shape = _shape(given.shape, names)
    if given.tensor:
        tensor = describe_upload(given.tensor, describe)
        if shape not in (None, tensor.shape) or given.dtype not in (None, tensor.dtype.name):
            raise InputError(f"this tensor is {tensor}, which is not the shape or dtype that the case states")
    elif given.values is not None:
        with within("values"):
            tensor = TensorType.of(given.literal(dtype, shape))
    else:
        tensor = TensorType(dtype, shape or ())
    return _with_layout(tensor, given.strides, 0, names)


def plan_output(
    given: Output,
    default_dtype: DType,
    bound_op: BoundOp | None,
    inputs: Mapping[str, Operand],
    names: Mapping[str, int],
) -> Operand:
    shape = _shape(given.shape, names)
    dtype = DTYPES[given.dtype] if given.dtype else default_dtype
    if bound_op:
        tensor = TensorType(dtype, bound_op.output_shape if shape is None else shape)
        bound_op.check_output(tensor)
    elif shape is None and not inputs:
        raise InputError("with no op and no input, the output's shape must be given", "shape")
    elif shape is None:
        tensor = TensorType(dtype, inputs.get(given.alias or "", next(iter(inputs.values()))).type.shape)
    else:
        tensor = TensorType(dtype, shape)
    if given.alias is None:
        return _with_layout(tensor, given.strides, given.row_pad, names)
    if given.alias not in inputs:
        raise InputError(unknown("input", given.alias, inputs), "alias")
    if inputs[given.alias].type != tensor:
        raise InputError(f"the output is {tensor}, but {given.alias} is {inputs[given.alias].type}", "alias")
    return inputs[given.alias]


def _shape(extents: list[int | str] | None, names: Mapping[str, int]) -> Shape | None:
    with within("shape"):
        return None if extents is None else check_shape(tuple(evaluate(extent, names) for extent in extents))


def _with_layout(
    tensor: TensorType, strides: list[int | str] | None, row_pad: int, names: Mapping[str, int]
) -> Operand:
    if strides is None:
        layout = Layout.row_major(tensor.shape, row_pad)
    else:
        with within("strides"):
            layout = Layout.strided(tensor.shape, tuple(evaluate(stride, names) for stride in strides))
    extent = max(layout.span, *tensor.shape, *map(abs, layout.strides), 0)
    if extent > MAX_CASE_ELEMENTS:
        raise InputError(f"{tensor} spans {extent:,} elements; the limit is {MAX_CASE_ELEMENTS:,}")
    return Operand(tensor, layout)


def integers_of(scalars: Json) -> dict[str, int]:
    """The scalars that an integer expression may name."""
    return {name: int(value) for name, value in scalars.items() if isinstance(value, int)}


def bind_arguments(
    args: Sequence[float | str], tensors: Mapping[str, Operand], scalars: Json
) -> list[Argument]:
    """Turns `args` into (C type, value) pairs. A tensor is `("pointer", name)`."""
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
    value = _scalar_value(text, scalars, integers)
    dtype = look_up(
        "argument type", type_name or ("float32" if isinstance(value, float) else "int32"), _SCALAR_TYPES
    )
    if is_integer(dtype):
        low, high = integer_range(dtype)
        if isinstance(value, float) or not low <= value <= high:
            raise InputError(
                f"{text} is {value}, which {dtype.name} cannot hold; name another type, as in 'K:int64'"
            )
    return dtype.name, value


def _scalar_value(text: str, scalars: Json, integers: Mapping[str, int]) -> float:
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
