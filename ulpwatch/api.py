"""The public functions: `compare`, `verify`, `verify_kernel` and `verify_model`, and their assertions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, TypedDict, Unpack

from ulpwatch.error_model.hardware import hardware_of
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, within
from ulpwatch.execution.check import (
    CheckedCall,
    CheckedOutput,
    CheckedOutputs,
    check_output,
    combined_report,
    part_names,
)
from ulpwatch.execution.local_op import check_op, check_op_kernel
from ulpwatch.execution.placement import Options, ReferenceDevice, on_device_first, stays_on_device
from ulpwatch.ops import parse_op
from ulpwatch.ops.base import Op
from ulpwatch.plan import Operand, OutputPlan, Plan
from ulpwatch.reference import Reference
from ulpwatch.report.model import DeferredPass, Report
from ulpwatch.rules import resolve_comparison_checks
from ulpwatch.rules.base import Rule
from ulpwatch.scan.judge import check_comparable
from ulpwatch.scan.sampling import EVERY_ELEMENT, Selection
from ulpwatch.scan.small_pass import is_small_pass
from ulpwatch.tensors.arrays import on_host
from ulpwatch.tensors.convert import as_field_array
from ulpwatch.tensors.dtypes import Array, Tensors, dtype_of
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.nested import Member, members

Checks = Sequence[Mapping[str, Any]]
Inputs = Mapping[str, object]
Function = Callable[..., Any]


class SelectionKeywords(TypedDict, total=False):
    """Tensile's options for judging a sample of the elements, and for listing them one by one."""

    elements_to_validate: int
    print_valids: bool
    print_max: int | None


@dataclass(frozen=True)
class Comparison:
    """One call of a public function, as the pytest plugin records it.

    The tensors are the caller's own and may change, so an observer must copy what it keeps.
    """

    report: Report
    # Keyed by the name of a part. The main output is under "", except in a group.
    outputs: Mapping[str, CheckedOutput]
    inputs: Tensors
    checks: Sequence[Mapping[str, Any]] | None
    op: Op | None = None
    precision: Precision = field(default_factory=Precision)
    # Those of a function. An op holds its own.
    params: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, call: CheckedCall, checks: Checks | None, op: Op | None = None) -> "Comparison":
        """A single tensor is the main output, and its gradients are parts. So are a tuple's members."""
        outputs = call.outputs
        if next(iter(outputs)) == "out":
            report = combined_report(outputs)
            outputs = {part: outputs[name] for name, part in part_names(outputs).items()}
        else:
            report = Report.gathered({name: x.report for name, x in outputs.items()})
        return cls(report, outputs, call.inputs, checks, op, call.precision, call.params)

    @classmethod
    def gathered(cls, members: Iterable[tuple[str, "Comparison"]]) -> "Comparison":
        """Combines the problems of a group, or the members of a tuple or dict, as the parts of one report."""
        reports: dict[str, Report] = {}
        outputs: dict[str, CheckedOutput] = {}
        inputs: dict[str, Array] = {}
        for path, member in members:
            reports[path] = member.report
            # Without an observer, each reference is freed before the next is computed.
            if OBSERVERS:
                outputs |= {f"{path}.{name}" if name else path: x for name, x in member.outputs.items()}
                inputs |= {f"{path}.{name}": tensor for name, tensor in member.inputs.items()}
        return replace(member, report=Report.gathered(reports), outputs=outputs, inputs=inputs)

    def on_host(self) -> "Comparison":
        outputs = {
            name: x._replace(
                actual=on_host(x.actual), expected=None if x.expected is None else on_host(x.expected)
            )
            for name, x in self.outputs.items()
        }
        return replace(self, outputs=outputs, inputs={name: on_host(x) for name, x in self.inputs.items()})


# Only the last one is called, so that a pytest session inside a test keeps its comparisons to itself.
OBSERVERS: list[Callable[[Comparison], None]] = []


def compare(
    actual: object,
    expected: object,
    checks: Checks | None = None,
    bound: object = None,
    *,
    reference_device: ReferenceDevice = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Judges `actual` against `expected`.

    Args:
        actual: The kernel's output: a NumPy array, nested lists, or anything with DLPack. A tuple, dict or
            list of tensors is judged member by member, and each member is a part of the report.
        expected: The reference, with the same shape and structure. Its dtype may be wider.
        checks: The rules that must all pass, as in `[{"rule": "ulp", "max": 2}]`. By default `allclose`.
        bound: The tensor by which TOSA's rules scale each error.
        reference_device: "cpu" keeps the check off the GPU that holds its tensors.
        selection: `elements_to_validate`, `print_valids` and `print_max`, as in Tensile.

    Returns:
        The report, which is true if it passed. Wrong values raise nothing. Empty tensors are `unchecked`.

    Raises:
        InputError: An argument is invalid. Shapes must be equal, since nothing is broadcast.
    """
    paired = members(actual, expected, bound)
    selected = Selection.parse(selection) if selection else EVERY_ELEMENT
    # Each member by itself, since a GPU is slower for a small one.
    staying = {path: stays_on_device(reference_device, x, checks, selected) for path, x in paired.items()}

    def compare_one(path: str) -> Comparison:
        with within(path):
            return _compare_arrays(*_read_member(paired[path], checks, staying[path]), checks, selected)

    if "" not in paired:
        return announce(Comparison.gathered((path, compare_one(path)) for path in paired))
    found, given, rules = _read_member(paired[""], checks, stays := staying[""])
    # An observer reads every report, so nothing would be saved.
    if not (selection or OBSERVERS or stays) and is_small_pass(found, given["expected"], rules):
        # Copied, since the caller may overwrite its tensors before it reads the report.
        found, given = found.copy(), {role: tensor.copy() for role, tensor in given.items()}
        return DeferredPass(lambda: _compare_arrays(found, given, rules, checks, selected).report)
    return announce(_compare_arrays(found, given, rules, checks, selected))


def verify(
    op: str | Function,
    inputs: Inputs | Sequence[Inputs],
    actual: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    *,
    reference_device: ReferenceDevice = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Judges `actual` against `op` of `inputs`, computed in float64.

    Args:
        op: A built-in op's name, such as "matmul", or a NumPy or PyTorch function. A function takes the
            inputs and the params by name, and returns a tensor, a tuple or a dict.
        inputs: The op's input tensors by name. A list of such dicts is a group of independent problems.
        actual: The kernel's output. For an op with further outputs, a dict that has the main one as `out`.
            For a function, what it returns. For a group, a list with an entry for each problem.
        params: The op's parameters, such as `{"eps": 1e-6}`.
        precision: The arithmetic that the kernel declares, such as `{"accumulate": "float16"}`. Its
            `hardware` is by default the device that holds the output, or else an input.
        checks: The rules that must all pass. By default `auto`, which derives the tolerance.
        reference_device: "cpu" keeps the check off the GPU that holds its tensors.
        selection: `elements_to_validate`, `print_valids` and `print_max`, as in Tensile.

    Returns:
        The report, which is true if it passed. Where the derived tolerance would accept an output of all
        zeros, its status is `unchecked` and it has not passed.

    Raises:
        InputError: An argument is invalid, or the tensors do not fit the op.
    """
    parsed = op if callable(op) else parse_op(op, {} if params is None else params)
    declared_precision = parse_precision(precision).on(hardware_of(actual, inputs))
    options = Options(checks, Selection.parse(selection), reference_device, declared_precision)

    def verify_one(inputs: object, actual: object) -> Comparison:
        if isinstance(parsed, Op):
            return Comparison.of(check_op(parsed, inputs, actual, options), checks, parsed)
        from ulpwatch.execution.local_function import check_function_outputs

        return Comparison.of(check_function_outputs(parsed, inputs, params, actual, options), checks)

    if not (isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping)):
        return announce(verify_one(inputs, actual))
    if not isinstance(actual, list | tuple) or len(actual) != len(inputs):
        raise InputError(f"a group of {len(inputs)} problems needs a list of {len(inputs)} outputs", "actual")
    problems = enumerate(zip(inputs, actual, strict=True))
    return announce(Comparison.gathered((str(number), verify_one(*pair)) for number, pair in problems))


def verify_kernel(
    kernel: Function,
    reference: str | Function,
    inputs: Inputs,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    *,
    backward: bool = False,
    reference_device: ReferenceDevice = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Calls `kernel` on copies of the inputs, and judges what it returns as `verify` does.

    The report fails if the kernel changes an input that the reference leaves alone. An input that both update
    in place is judged as an output. Whatever either function raises is passed on.

    Args:
        kernel: Takes the inputs and the params by name, and returns a tensor, a tuple or a dict.
        reference: A NumPy or PyTorch function that does the same, or a built-in op's name.
        backward: Whether to judge autograd's gradients too, each as a part `grad_<input>`. They are those of
            the inputs that require one or, if none does, of every floating-point input.
    """
    if not callable(kernel):
        raise InputError(f"expected a function, got {kernel!r:.60}", "kernel")
    # Imported here, so that `assert_close` does not pay for it.
    from ulpwatch.execution.local_function import check_function_kernel
    from ulpwatch.kernel_calls import accepted_params
    from ulpwatch.ops.torch_forms import torch_form

    declared_precision = parse_precision(precision)
    options = Options(checks, Selection.parse(selection), reference_device, declared_precision)
    op = reference if callable(reference) else parse_op(reference, {} if params is None else params)
    if isinstance(op, Op):
        # A kernel may have some of its op's params built in.
        params = accepted_params(kernel, params or {})
        op = torch_form(op) if backward else op
    if isinstance(op, Op):
        return announce(Comparison.of(check_op_kernel(op, kernel, inputs, params, options), checks, op))
    checked = check_function_kernel(op, kernel, inputs, params, options, backward)
    return announce(Comparison.of(checked, checks))


def verify_model(
    model: object,
    inputs: object,
    reference: object = None,
    *,
    names: Mapping[str, str] | None = None,
    backward: bool = False,
    precision: Mapping[str, Any] | None = None,
    reference_device: ReferenceDevice = None,
) -> Report:
    """Judges each module of a port on the inputs that it really got, against the reference's code in float64.

    Args:
        model: A PyTorch module. Or its dumps from any runtime: `{module name: its output}`, or the path of a
            file or a folder of such tensors.
        inputs: A tuple or a dict of the arguments of `forward`.
        reference: The PyTorch module that is trusted. By default, the model's own code.
        names: The reference's name for each module that the model calls otherwise. It renames children too.
        backward: Whether to judge each module's gradients too, as a part `<module>.grad`.
        precision: The arithmetic that the port declares, as for `verify`.
        reference_device: "cpu" keeps the check off the GPU that holds the model.

    Returns:
        The report. Its parts are the modules in the order in which they finished, and `first_failure` names
        the first one whose own code is wrong.
    """
    return announce(model_comparison(model, inputs, reference, names, backward, precision, reference_device))


def model_comparison(
    model: object,
    inputs: object,
    reference: object = None,
    names: Mapping[str, str] | None = None,
    backward: bool = False,
    precision: Mapping[str, Any] | None = None,
    reference_device: ReferenceDevice = None,
) -> Comparison:
    if find_spec("torch") is None:
        raise InputError("a model's reference is a PyTorch module, so this needs `pip install torch`")
    from ulpwatch.models.check import check_model

    checked = check_model(
        model, inputs, reference, names, backward, parse_precision(precision), reference_device
    )
    return Comparison(checked.report, checked.outputs, checked.inputs, None, None, checked.precision)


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
    reference_device: ReferenceDevice = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Like `compare`, but raises AssertionError with the report's summary unless it passes.

    This is not PyTorch's `assert_close`: docs/reference/python.md lists the differences.

    Args:
        rtol, atol: Tolerances for an `allclose` check, in place of `checks`. Nothing is added to a given
            tolerance, and if only one is given the other is 0.
        equal_nan: Whether NaN matches NaN.
        check_dtype: Whether to fail if the two dtypes differ.
        msg, err_msg: Text to put before the summary. `msg` may also be a function of the summary.
    """
    __tracebackhide__ = True
    for path, member in members(actual, expected, None).items() if check_dtype else ():
        found, wanted = (
            dtype_of(as_field_array("actual", member.actual, stays=True)),
            dtype_of(as_field_array("expected", member.expected, stays=True)),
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
    return _raise_unless_passed(
        compare(actual, expected, checks, bound, reference_device=reference_device, **selection),
        msg or err_msg,
    )


def assert_op(
    op: str | Function,
    inputs: Inputs | Sequence[Inputs],
    actual: object,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    *,
    reference_device: ReferenceDevice = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Like `verify`, but raises AssertionError with the report's summary unless it passes."""
    __tracebackhide__ = True
    return _raise_unless_passed(
        verify(op, inputs, actual, params, precision, checks, reference_device=reference_device, **selection)
    )


def assert_kernel(
    kernel: Function,
    reference: str | Function,
    inputs: Inputs,
    params: Mapping[str, Any] | None = None,
    precision: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    *,
    backward: bool = False,
    reference_device: ReferenceDevice = None,
    **selection: Unpack[SelectionKeywords],
) -> Report:
    """Like `verify_kernel`, but raises AssertionError with the report's summary unless it passes."""
    __tracebackhide__ = True
    report = verify_kernel(
        kernel,
        reference,
        inputs,
        params,
        precision,
        checks,
        backward=backward,
        reference_device=reference_device,
        **selection,
    )
    return _raise_unless_passed(report)


def assert_model(
    model: object,
    inputs: object,
    reference: object = None,
    *,
    names: Mapping[str, str] | None = None,
    backward: bool = False,
    precision: Mapping[str, Any] | None = None,
    reference_device: ReferenceDevice = None,
) -> Report:
    """Like `verify_model`, but raises AssertionError with the report's summary unless it passes."""
    __tracebackhide__ = True
    report = verify_model(
        model,
        inputs,
        reference,
        names=names,
        backward=backward,
        precision=precision,
        reference_device=reference_device,
    )
    return _raise_unless_passed(report)


def _read_member(member: Member, checks: Checks | None, stays: bool) -> tuple[Array, Tensors, list[Rule]]:
    """The output, the tensors that it is judged against by their roles, and the rules."""
    actual = as_field_array("actual", member.actual, stays)
    expected = as_field_array("expected", member.expected, stays)
    aux_tensors = {} if member.bound is None else {"bound": as_field_array("bound", member.bound)}
    given, actual_type = {"expected": expected, **aux_tensors}, TensorType.of(actual)
    for role, tensor in given.items():
        check_comparable(actual_type, TensorType.of(tensor), role)
    return actual, given, resolve_comparison_checks(checks, actual_type.dtype, bool(aux_tensors))


def _compare_arrays(
    actual: Array, given: Tensors, rules: list[Rule], checks: Checks | None, selection: Selection
) -> Comparison:
    def check(actuals: Tensors, given: Tensors) -> CheckedOutputs:
        aux_tensors = {role: tensor for role, tensor in given.items() if role != "expected"}
        output = OutputPlan(Operand.of(actuals[""]), None, rules)
        plan = Plan(inputs={}, outputs={"out": output}, selection=selection)
        return {
            "": check_output(plan, output, actuals[""], {}, Reference(given["expected"], rules, aux_tensors))
        }

    checked = on_device_first(check, {"": actual}, given)
    return Comparison(checked[""].report, checked, given, checks)


def parse_precision(precision: object) -> Precision:
    with within("precision"):
        return Precision.parse({} if precision is None else precision)


def _raise_unless_passed(report: Report, message: str | Callable[[str], str] | None = None) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        summary = report.summary()
        raise AssertionError(
            message(summary) if callable(message) else f"{message or ''}\n{summary}".lstrip()
        )
    return report


def announce(comparison: Comparison) -> Report:
    """Passes a comparison to the observer, if there is one, and returns its report."""
    for observer in OBSERVERS[-1:]:
        observer(comparison.on_host())
    return comparison.report
