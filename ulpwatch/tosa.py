"""The pieces of TOSA's dot-product check, for another harness. docs/reference/tosa.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, look_up, within
from ulpwatch.inputs.tosa import tosa_input
from ulpwatch.limits import MAX_CASE_ELEMENTS, MAX_RANK
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.ops.base import BoundOp, Types
from ulpwatch.rules.base import CheckContext, first_failure
from ulpwatch.rules.tosa import (
    error_limits,
    floored_bound,
    plain_bound,
    require_accumulator,
    require_dot_product,
    require_dtype,
    require_float_inputs,
    scaled_length,
)
from ulpwatch.rules.tosa_dot import DotRule, Length, TosaDot2023, TosaDotV1
from ulpwatch.scan.judge import check_comparable
from ulpwatch.tensors.blocks import make_block
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array, DType, dtype_of, is_complex, parse_dtype, widen
from ulpwatch.tensors.layout import TensorType
from ulpwatch.validation import Model

__all__ = ["check_elements", "check_sums", "dot_bound", "dot_limits", "generate"]

_DOT_RULES: dict[str, type[DotRule]] = {rule.name: rule for rule in (TosaDotV1, TosaDot2023)}


@dataclass(frozen=True, eq=False)
class ElementTestResult:
    """The result of `check_elements`. `errors` holds each signed, scaled error, and 0 where not `valid`."""

    passed: bool
    errors: Array
    valid: Array

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class SumTestResult:
    """The result of `check_sums`. `tests` has the bias and variance entries of a check's details."""

    passed: bool
    reason: str | None
    tests: list[dict[str, Any]]

    def __bool__(self) -> bool:
        return self.passed


class _Arguments(Model):
    """Validates the plain arguments of this module's functions, so that an error names the bad one."""

    ks: Length = 0
    nonzero_bias: bool = False
    local_bound: bool = False
    rule: Literal["tosa_dot_v1", "tosa_dot_2023"] = "tosa_dot_v1"
    shapes: dict[str, Annotated[tuple[Length, ...], Field(max_length=MAX_RANK)]] = Field(default_factory=dict)


def check_elements(
    actual: object, expected: object, bound: object, check: Mapping[str, Any]
) -> ElementTestResult:
    """Tests each element's error, scaled by `bound`, against the rule's limit.

    The three tensors must have one shape. `check` names a dot-product rule and states its limits, as in
    `{"rule": "tosa_dot_2023", "ks": 64}`. The result is true if every element is valid.
    """
    output, reference = _tensor("actual", actual), _tensor("expected", expected)
    scale = _tensor("bound", bound)
    for role, tensor in {"expected": reference, "bound": scale}.items():
        check_comparable(TensorType.of(output), TensorType.of(tensor), role)
    rule = _dot_rule(check).resolve(CheckContext(dtype_of(output), has_bound=True))
    with np.errstate(all="ignore"):
        block = make_block(output.astype(dtype_of(output), copy=False), reference, {"bound": scale})
        errors, valid = rule.scaled_errors(block)
    return ElementTestResult(bool(valid.all()), np.where(valid, errors, 0.0), np.asarray(valid))


def check_sums(errors: object, check: Mapping[str, Any]) -> SumTestResult:
    """Tests the sum (bias) and the sum of squares (variance) of the `errors` from `check_elements`.

    `check` is as for `check_elements`. Its `s`, the data set, decides whether there is a bias test.
    """
    values, rule = widen(_tensor("errors", errors)), _dot_rule(check)
    if is_complex(values.dtype):
        raise InputError("expected real numbers", "errors")
    with np.errstate(all="ignore"):
        outcomes = rule.sum_tests(float(values.sum()), float((values * values).sum()), values.size)
    failed = first_failure(outcomes)
    return SumTestResult(
        not failed, failed.test if failed else None, [outcome._asdict() for outcome in outcomes]
    )


def dot_limits(
    ks: int,
    dtype: object,
    *,
    output_dtype: object = None,
    accumulate: object = "float32",
    nonzero_bias: bool = False,
) -> dict[str, float]:
    """The `ksb`, `abs_bound` and `variance_bound` of `tosa_dot_v1`, for `ks` terms of `dtype`.

    `output_dtype` defaults to `dtype`, and `accumulate` must be at least as precise. A non-zero bias counts
    as one more term.
    """
    given = _Arguments.parse({"ks": ks, "nonzero_bias": nonzero_bias})
    operand, output = _dtypes(dtype, output_dtype)
    accumulator = _dtype("accumulate", accumulate)
    require_accumulator(accumulator, output)
    ksb = scaled_length(given.ks, accumulator, output, given.nonzero_bias)
    return {"ksb": ksb, **error_limits(ksb, [operand], accumulator)}


def dot_bound(
    op: str,
    inputs: Mapping[str, object],
    params: Mapping[str, Any] | None = None,
    *,
    rule: str = "tosa_dot_v1",
    local_bound: bool = False,
) -> Array:
    """The float64 tensor by which `rule` scales the errors of `op`: matmul, conv2d or sum.

    For conv2d, `tosa_dot_v1` uses the image's largest magnitude throughout, unless `local_bound` is set.
    """
    given = _Arguments.parse({"rule": rule, "local_bound": local_bound})
    if not isinstance(inputs, Mapping):
        raise InputError('expected tensors by name, as in {"a": a, "b": b}', "inputs")
    tensors = {name: _tensor(f"inputs.{name}", tensor) for name, tensor in inputs.items()}
    bound_op = _bind(op, params, {name: TensorType.of(tensor) for name, tensor in tensors.items()})
    require_dot_product(given.rule, bound_op)
    require_float_inputs(given.rule, bound_op)
    with np.errstate(all="ignore"):
        if given.rule == TosaDot2023.name:
            return np.asarray(plain_bound(bound_op, bound_op.widened(tensors)))
        return np.asarray(floored_bound(bound_op, bound_op.widened(tensors), given.local_bound))


def generate(
    op: str,
    shapes: Mapping[str, Sequence[int]],
    data_set: int,
    params: Mapping[str, Any] | None = None,
    *,
    dtype: object = "float32",
    output_dtype: object = None,
) -> dict[str, Array]:
    """The inputs of `op` by name, in these `shapes`, from one of TOSA's data sets 0 to 5.

    `output_dtype` defaults to `dtype`. It sets the range of the values, and is the dtype of a bias.
    """
    operand, output = _dtypes(dtype, output_dtype)
    types = {
        name: TensorType(output if name == "bias" else operand, shape)
        for name, shape in _Arguments.parse({"shapes": shapes}).shapes.items()
    }
    if sum(tensor.size for tensor in types.values()) > MAX_CASE_ELEMENTS:
        raise InputError(f"at most {MAX_CASE_ELEMENTS:,} elements can be generated", "shapes")
    bound_op = _bind(op, params, types)
    number = int(data_set) if isinstance(data_set, np.integer) else data_set
    return {name: tosa_input(bound_op, name, output, number) for name in types}


def _dot_rule(check: object) -> DotRule:
    with within("check"):
        if not isinstance(check, Mapping) or "rule" not in check:
            raise InputError('expected a check such as {"rule": "tosa_dot_2023", "ks": 64}')
        rule_type = look_up("dot-product rule", check["rule"], _DOT_RULES)
        rule = rule_type.parse({key: value for key, value in check.items() if key != "rule"})
        rule.require_limits()
    return rule


def _bind(op: str, params: Mapping[str, Any] | None, types: Types) -> BoundOp:
    return bind_op(parse_op(op, {} if params is None else params), types, Precision())


def _dtypes(dtype: object, output_dtype: object) -> tuple[DType, DType]:
    operand = _dtype("dtype", dtype)
    output = operand if output_dtype is None else _dtype("output_dtype", output_dtype)
    for each in (operand, output):
        require_dtype("a TOSA dot product", each)
    return operand, output


def _dtype(field: str, value: object) -> DType:
    """From a name, a NumPy dtype or a scalar type."""
    with within(field):
        return parse_dtype(np.dtype(value).name if isinstance(value, np.dtype | type) else value)


def _tensor(field: str, value: object) -> Array:
    with within(field):
        return as_array(value)
