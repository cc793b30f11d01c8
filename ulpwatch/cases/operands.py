"""A case's tensors with their sizes worked out, before any is made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ulpwatch.cases.expressions import evaluate
from ulpwatch.cases.schema import Input, Output
from ulpwatch.errors import InputError, unknown, within
from ulpwatch.limits import MAX_CASE_ELEMENTS
from ulpwatch.ops.problem import Problem
from ulpwatch.tensors.dtypes import DTYPES, DType, Shape
from ulpwatch.tensors.layout import Layout, TensorType, check_shape

# The type of an uploaded tensor, by its id; None if there is no such tensor.
Describe = Callable[[str], TensorType | None]


@dataclass(frozen=True)
class Operand:
    type: TensorType
    layout: Layout


def describe_upload(tensor_id: str, describe: Describe) -> TensorType:
    uploaded = describe(tensor_id)
    if uploaded is None:
        raise InputError(f"no tensor {tensor_id} has been uploaded to this project", "tensor")
    return uploaded


def plan_input(given: Input, default_dtype: DType, names: Mapping[str, int], describe: Describe) -> Operand:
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
    return _laid_out(tensor, given.strides, 0, names)


def plan_output(
    given: Output,
    default_dtype: DType,
    problem: Problem | None,
    inputs: Mapping[str, Operand],
    names: Mapping[str, int],
) -> Operand:
    shape = _shape(given.shape, names)
    dtype = DTYPES[given.dtype] if given.dtype else default_dtype
    if problem:
        tensor = TensorType(dtype, problem.output_shape if shape is None else shape)
        problem.check_output(tensor)
    elif shape is None:
        raise InputError("with a `reference` in place of an op, the output's shape must be given", "shape")
    else:
        tensor = TensorType(dtype, shape)
    if given.alias is None:
        return _laid_out(tensor, given.strides, given.row_pad, names)
    if given.alias not in inputs:
        raise InputError(unknown("input", given.alias, inputs), "alias")
    if inputs[given.alias].type != tensor:
        raise InputError(f"the output is {tensor}, but {given.alias} is {inputs[given.alias].type}", "alias")
    return inputs[given.alias]


def _shape(extents: list[int | str] | None, names: Mapping[str, int]) -> Shape | None:
    with within("shape"):
        return None if extents is None else check_shape(tuple(evaluate(extent, names) for extent in extents))


def _laid_out(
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
