"""The library's public functions. docs/library.md describes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ulpwatch.comparison.judge import check_comparable, judge
from ulpwatch.comparison.report import Report
from ulpwatch.comparison.solving import solve
from ulpwatch.errors import InputError, within
from ulpwatch.ops import parse_op, pose
from ulpwatch.ops.base import Request
from ulpwatch.ops.precision import Precision
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import Subject
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.layout import TensorType

Checks = Sequence[Mapping[str, Any]]


def compare(actual: object, expected: object, checks: Checks | None = None, bound: object = None) -> Report:
    """Judges `actual` against `expected`, which may be of a wider dtype. The default check is `allclose`.

    `bound` is the tensor by which the TOSA dot-product rules scale their errors.
    """
    output, reference = _tensor("actual", actual), _tensor("expected", expected)
    aids = {} if bound is None else {"bound": _tensor("bound", bound)}
    output_type = TensorType.of(output)
    for role, tensor in {"expected": reference, **aids}.items():
        check_comparable(output_type, TensorType.of(tensor), role)
    rules = resolve_checks(checks, Subject(output_type.dtype, has_bound=bool(aids)))
    return judge(output, reference, rules, aids)


def verify(
    op: str,
    inputs: Mapping[str, object],
    actual: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
) -> Report:
    """Judges `actual` against `op` of `inputs`, computed in float64. The default check is `auto`."""
    if not isinstance(inputs, Mapping):
        raise InputError('expected tensors by name, as in {"a": a, "b": b}', "inputs")
    tensors = {name: _tensor(f"inputs.{name}", tensor) for name, tensor in inputs.items()}
    output = _tensor("actual", actual)
    output_type = TensorType.of(output)
    with within("precision"):
        declared = Precision.parse({} if precision is None else precision)
    types = {name: TensorType.of(tensor) for name, tensor in tensors.items()}
    problem = pose(parse_op(op, {} if params is None else params), types, declared)
    with within("actual"):
        problem.check_output(output_type)
    rules = resolve_checks(checks, Subject(output_type.dtype, problem))
    strides = {
        name: tuple(s // x.itemsize for s in x.strides) for name, x in {**tensors, "out": output}.items()
    }
    return judge(output, *solve(problem, tensors, rules, Request(output_type.dtype, strides, declared)))


def assert_close(
    actual: object,
    expected: object,
    checks: Checks | None = None,
    bound: object = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> Report:
    """As `compare`, but raises AssertionError on a failure. The keywords set an `allclose` check."""
    __tracebackhide__ = True
    if rtol is not None or atol is not None or equal_nan:
        if checks is not None:
            raise InputError("give either `checks` or rtol, atol and equal_nan, not both")
        checks = [{"rule": "allclose", "rtol": rtol, "atol": atol, "equal_nan": equal_nan}]
    return _asserted(compare(actual, expected, checks, bound))


def assert_op(
    op: str,
    inputs: Mapping[str, object],
    actual: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
) -> Report:
    """As `verify`, but raises AssertionError on a failure."""
    __tracebackhide__ = True
    return _asserted(verify(op, inputs, actual, params, precision, checks))


def _asserted(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise AssertionError(report.summary())
    return report


def _tensor(field: str, value: object) -> Array:
    with within(field):
        return as_array(value)
