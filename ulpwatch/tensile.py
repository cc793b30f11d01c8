"""Tensile's reference GEMM on its own. docs/reference/tensile.md describes it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, look_up, within
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.ops.base import BoundOp, ReferenceRequest
from ulpwatch.ops.gemm import fast_path_is_eligible
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array, Tensors, parse_dtype
from ulpwatch.tensors.layout import TensorType

__all__ = ["is_fast_path_eligible", "reference_gemm"]


def reference_gemm(
    inputs: Mapping[str, object],
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    *,
    dtype: str | None = None,
    output: str = "out",
) -> Array:
    """Computes the `gemm` op in its compute type, by the path that a column-major D would take.

    Args:
        inputs: The tensors by name: `a`, `b`, and optionally `c`, the scales, `alpha_vec` and `bias`.
        params: The op's parameters, such as `alpha` and `activation`.
        precision: The kernel's declared precision, as for `verify`.
        dtype: The result's dtype. The default is that of `c`, or else of `a`.
        output: Which result to return: `out`, `e` or `amax`.

    Raises:
        InputError: An argument is invalid, or the inputs do not fit together.
    """
    tensors, bound_op = _bind_gemm(inputs, params, precision)
    with within("output"):
        op = look_up("output", output, {"out": bound_op.op, **bound_op.op.further_outputs()})
    with within("dtype"):
        result_dtype = parse_dtype(tensors.get("c", tensors["a"]).dtype.name if dtype is None else dtype)
        chosen = bind_op(op, bound_op.types, bound_op.precision)
        chosen.check_output(TensorType(result_dtype, chosen.output_shape))
    *batch, rows, columns = bound_op.output_shape
    strides = {**_strides(tensors), "out": (*(rows * columns for _ in batch), 1, rows)}
    with np.errstate(all="ignore"):
        return np.asarray(
            op.working_reference(tensors, ReferenceRequest(result_dtype, strides, bound_op.precision))
        )


def is_fast_path_eligible(
    inputs: Mapping[str, object],
    out: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    *,
    further_outputs: Collection[str] = (),
) -> bool:
    """Whether the BLAS path can solve this problem. Only dtypes, shapes and strides are looked at.

    `inputs`, `params` and `precision` are as for `reference_gemm`. `out` stands for D. `further_outputs`
    names those of `e` and `amax` that are wanted too; either rules the fast path out.
    """
    tensors, bound_op = _bind_gemm(inputs, params, precision)
    with within("out"):
        result = as_array(out)
        bound_op.check_output(TensorType.of(result))
    with within("further_outputs"):
        for name in further_outputs:
            look_up("output", name, bound_op.op.further_outputs())
    request = ReferenceRequest(result.dtype, _strides({**tensors, "out": result}), bound_op.precision)
    return not further_outputs and fast_path_is_eligible(tensors, result.shape, request)


def _bind_gemm(inputs: object, params: object, precision: object) -> tuple[Tensors, BoundOp]:
    if not isinstance(inputs, Mapping):
        raise InputError('expected tensors by name, as in {"a": a, "b": b}', "inputs")
    tensors = {}
    for name, tensor in inputs.items():
        with within(f"inputs.{name}"):
            tensors[name] = as_array(tensor)
    with within("precision"):
        declared = Precision.parse({} if precision is None else precision)
    types = {name: TensorType.of(tensor) for name, tensor in tensors.items()}
    return tensors, bind_op(parse_op("gemm", {} if params is None else params), types, declared)


def _strides(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(step // x.itemsize for step in x.strides) for name, x in tensors.items()}
