"""The library's public functions. docs/reference/python.md describes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, Unpack

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, within
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, check_output, combined_report, part_names
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.ops.base import Op
from ulpwatch.plan import Operand, OutputPlan, Plan, bind_outputs
from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext
from ulpwatch.scan.judge import check_comparable
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array, Tensors, dtype_of
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.nested import Member, members

Checks = Sequence[Mapping[str, Any]]
Inputs = Mapping[str, object]


class SelectionKeywords(TypedDict, total=False):
    elements_to_validate: int
    print_valids: bool
    print_max: int | None


@dataclass(frozen=True)
class Comparison:
    """The tensors are the caller's own, so they are good only until the observer returns."""

    report: Report
    # By the name of a part. The report's own is under "", unless it shows a part.
    outputs: Mapping[str, CheckedOutput]
    inputs: Tensors
    checks: Sequence[Mapping[str, Any]] | None
    op: Op | None = None
    precision: Precision = field(default_factory=Precision)

    @classmethod
    def gathered(cls, members: Iterable[tuple[str, "Comparison"]]) -> "Comparison":
        """A group or a tuple's members, whose parts are named as in `Report.gathered`."""
        reports: dict[str, Report] = {}
        outputs: dict[str, CheckedOutput] = {}
        inputs: dict[str, Array] = {}
        for path, member in members:
            reports[path] = member.report
            # A large group's references are held all at once only if someone will look at them.
            if OBSERVERS:
                outputs |= {f"{path}.{name}" if name else path: x for name, x in member.outputs.items()}
                inputs |= {f"{path}.{name}": tensor for name, tensor in member.inputs.items()}
        return replace(member, report=Report.gathered(reports), outputs=outputs, inputs=inputs)


# Only the last one listens, so that a pytest session inside a test keeps its comparisons to itself.
OBSERVERS: list[Callable[[Comparison], None]] = []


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
        tensors = named_tensors(inputs)
        actuals = actual if isinstance(actual, Mapping) else {"out": actual}
        checked = check_op(parsed, tensors, actuals, declared, checks, chosen)
        parts = {part: checked[name] for name, part in part_names(checked).items()}
        return Comparison(combined_report(checked), parts, tensors, checks, parsed, declared)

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


def check_op(
    op: Op,
    inputs: Tensors,
    actuals: Mapping[str, object],
    precision: Precision,
    checks: Checks | None,
    selection: Selection,
) -> CheckedOutputs:
    """Plans and checks one call of an op, whose outputs are `actuals`."""
    if "out" not in actuals:
        raise InputError("the main output must be there, as `out`", "actual")
    tensors = {name: _tensor("actual", actual) for name, actual in actuals.items()}
    operands = {name: Operand.of(tensor) for name, tensor in inputs.items()}
    main = bind_op(op, {name: operand.type for name, operand in operands.items()}, precision)
    with within("actual"):
        output_ops = bind_outputs(main, tensors)
    outputs = {}
    for name, bound_op in output_ops.items():
        operand = Operand.of(tensors[name])
        with within("actual"):
            bound_op.check_output(operand.type)
        rules = resolve_checks(checks, CheckContext(operand.type.dtype, bound_op))
        outputs[name] = OutputPlan(operand, bound_op, rules)
    plan = Plan(inputs=operands, outputs=outputs, selection=selection)
    return {name: check_output(plan, output, tensors[name], inputs) for name, output in outputs.items()}


def _compare_member(member: Member, checks: Checks | None, selection: Selection) -> Comparison:
    actual, expected = _tensor("actual", member.actual), _tensor("expected", member.expected)
    aux_tensors = {} if member.bound is None else {"bound": _tensor("bound", member.bound)}
    given, operand = {"expected": expected, **aux_tensors}, Operand.of(actual)
    for role, tensor in given.items():
        check_comparable(operand.type, TensorType.of(tensor), role)
    rules = resolve_checks(checks, CheckContext(operand.type.dtype, has_bound=bool(aux_tensors)))
    plan = Plan(inputs={}, outputs={"out": OutputPlan(operand, None, rules)}, selection=selection)
    checked = check_output(plan, plan.main, actual, {}, Reference(expected, rules, aux_tensors))
    return Comparison(checked.report, {"": checked}, given, checks)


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


def announce(comparison: Comparison) -> Report:
    for observer in OBSERVERS[-1:]:
        observer(comparison)
    return comparison.report
