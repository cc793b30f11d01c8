"""The library's public functions. docs/reference/python.md describes them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, unknown, within
from ulpwatch.execution.assess import Assessed, against_op, against_tensor
from ulpwatch.observers import Comparison, announce
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.ops.base import Op
from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext
from ulpwatch.scan.judge import check_comparable
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array, Tensors, dtype_of
from ulpwatch.tensors.layout import Layout, TensorType
from ulpwatch.tensors.nested import Member, members

Checks = Sequence[Mapping[str, Any]]
Inputs = Mapping[str, object]


class SelectionKeywords(TypedDict, total=False):
    elements_to_validate: int
    print_valids: bool
    print_max: int | None


def compare(
    actual: object,
    expected: object,
    checks: Checks | None = None,
    bound: object = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Judges `actual` against `expected`, which may be of a wider dtype. The default check is `allclose`.

    Tuples, dicts and lists of tensors are judged member by member, each as a part of the report.
    `bound` is the tensor by which the TOSA rules scale their errors.
    """
    paired, chosen = members(actual, expected, bound), Selection.parse(selection)

    def compare_one(path: str) -> Comparison:
        with within(path) if path else nullcontext():
            return _compare_member(paired[path], checks, chosen)

    if "" in paired:
        return announce(compare_one(""))
    return announce(Comparison.gathered((path, compare_one(path)) for path in paired))


def _compare_member(member: Member, checks: Checks | None, selection: Selection) -> Comparison:
    output, reference = _tensor("actual", member.actual), _tensor("expected", member.expected)
    aux_tensors = {} if member.bound is None else {"bound": _tensor("bound", member.bound)}
    output_type = TensorType.of(output)
    for role, tensor in {"expected": reference, **aux_tensors}.items():
        check_comparable(output_type, TensorType.of(tensor), role)
    rules = resolve_checks(checks, CheckContext(output_type.dtype, has_bound=bool(aux_tensors)))
    judged = against_tensor(output, Layout.of(output), Reference(reference, rules, aux_tensors), selection)
    return Comparison(judged.report, {"": judged}, {"expected": reference, **aux_tensors}, checks)


def verify(
    op: str,
    inputs: Inputs | Sequence[Inputs],
    actual: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Judges `actual` against `op` of `inputs`, computed in float64. The default check is `auto`.

    `actual` may map `out` and the op's further outputs to tensors. A list of inputs, with a list of outputs
    as long, is a group of independent problems.
    """
    parsed, chosen = parse_op(op, {} if params is None else params), Selection.parse(selection)
    declared = parse_precision(precision)

    def verify_one(inputs: object, actual: object) -> Comparison:
        tensors, further = named_tensors(inputs), parsed.further_outputs()
        outputs = dict(actual) if isinstance(actual, Mapping) else {"out": actual}
        if "out" not in outputs:
            raise InputError("the main output must be there, as `out`", "actual")
        main = outputs.pop("out")
        judged = assess_op(parsed, tensors, main, declared, checks, chosen, beside=outputs)
        parts = {}
        for name, output in outputs.items():
            if name not in further:
                raise InputError(unknown(f"{op} output", name, ["out", *further]), "actual")
            parts[name] = assess_op(further[name], tensors, output, declared, checks, chosen)
        report = replace(judged.report, parts={name: part.report for name, part in parts.items()})
        return Comparison(report, {"": judged, **parts}, tensors, checks, parsed, declared)

    if not (isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping)):
        return announce(verify_one(inputs, actual))
    if not isinstance(actual, list | tuple) or len(actual) != len(inputs):
        raise InputError(f"a group of {len(inputs)} problems needs a list of {len(inputs)} outputs", "actual")
    problems = enumerate(zip(inputs, actual, strict=True))
    return announce(Comparison.gathered((str(number), verify_one(*pair)) for number, pair in problems))


def assert_close(
    actual: object,
    expected: object,
    checks: Checks | None = None,
    bound: object = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = False,
    msg: str | Callable[[str], str] | None = None,
    err_msg: str | None = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """As `compare`, but raises AssertionError unless it passes.

    If `rtol` or `atol` is given, nothing is added to it, and the other is 0. This is not PyTorch's
    `assert_close`: docs/reference/python.md lists the differences.
    """
    __tracebackhide__ = True
    for path, member in members(actual, expected, None).items() if check_dtype else ():
        found, wanted = (
            dtype_of(_tensor("actual", member.actual)),
            dtype_of(_tensor("expected", member.expected)),
        )
        if found != wanted:
            place = f" in {path}" if path else ""
            raise AssertionError(
                f"The dtypes differ{place}: actual is {found.name}, expected is {wanted.name}."
            )
    if rtol is not None or atol is not None or equal_nan:
        if checks is not None:
            raise InputError("give either `checks` or rtol, atol and equal_nan, not both")
        checks = [{"rule": "allclose", "rtol": rtol, "atol": atol, "equal_nan": equal_nan}]
    return _asserted(compare(actual, expected, checks, bound, **selection), msg or err_msg)


def assert_op(
    op: str,
    inputs: Inputs | Sequence[Inputs],
    actual: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """As `verify`, but raises AssertionError on a failure."""
    __tracebackhide__ = True
    return _asserted(verify(op, inputs, actual, params, precision, checks, **selection))


def assess_op(
    op: Op,
    inputs: Tensors,
    actual: object,
    precision: Precision,
    checks: Checks | None,
    selection: Selection,
    beside: Inputs | None = None,
) -> Assessed:
    """`beside` has the further outputs that were asked for, which can change how a reference is computed."""
    output = _tensor("actual", actual)
    bound_op = bind_op(op, {name: TensorType.of(tensor) for name, tensor in inputs.items()}, precision)
    output_type = TensorType.of(output)
    with within("actual"):
        bound_op.check_output(output_type)
    rules = resolve_checks(checks, CheckContext(output_type.dtype, bound_op))
    layouts = {
        name: Layout.of(tensor)
        for name, tensor in {**inputs, **named_tensors(beside or {}), "out": output}.items()
    }
    return against_op(output, layouts, bound_op, inputs, rules, selection)


def named_tensors(inputs: object) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise InputError('expected tensors by name, as in {"a": a, "b": b}', "inputs")
    return {name: _tensor(f"inputs.{name}", tensor) for name, tensor in inputs.items()}


def parse_precision(precision: object) -> Precision:
    with within("precision"):
        return Precision.parse({} if precision is None else precision)


def _asserted(report: Report, message: str | Callable[[str], str] | None = None) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        summary = report.summary()
        raise AssertionError(
            message(summary) if callable(message) else f"{message or ''}\n{summary}".lstrip()
        )
    return report


def _tensor(field: str, value: object) -> Array:
    with within(field):
        return as_array(value)
