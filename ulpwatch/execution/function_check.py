"""Checks all the outputs of a plan against a function, which gives their references in one go."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpwatch.diagnose.declarations import Declaration, declarations, named_in, sensitivity_cost
from ulpwatch.diagnose.wording import finding
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import NoVerdictError
from ulpwatch.execution.check import (
    CheckedOutput,
    CheckedOutputs,
    check_output,
    is_diagnosing,
    without_diagnosis,
)
from ulpwatch.function_reference import Estimates, FunctionReference
from ulpwatch.guards import bit_patterns
from ulpwatch.kernel_calls import UpstreamLayout, repeated
from ulpwatch.plan import Operand, OutputPlan, Plan
from ulpwatch.reference import Reference
from ulpwatch.report.model import Finding, Report, Verdict
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import CheckContext
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.arrays import or_on_host
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Tensors
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.rounding import fits
from ulpwatch.tracing.steps import UnmodelledError

# A pass needs only a rough tolerance. A failure that a rough one could have caused is judged again.
_FEW_SAMPLES = 16
_MANY_SAMPLES = 64
_CLEAR_FAILURE = 4
# Errors that use less than this share of a declaration's limit are too small to come from that arithmetic.
_LEAST_TYPICAL_SHARE = 0.08
_LAYOUTS: dict[UpstreamLayout, str] = {
    "strided": "a strided one, which a transposed or sliced output gets",
    "expanded": "an expanded one, with strides of 0, which sum().backward() gives",
    "expanded along rows": "one whose last stride is 0, which sum(-1) gives",
}


def check_function(
    plan: Plan,
    function: FunctionReference,
    actuals: Tensors,
    precision: Precision,
    input_dtypes: Sequence[DType],
    given: Tensors | None = None,
) -> CheckedOutputs:
    """`given` holds auxiliary tensors that the user supplied, such as `bound`."""
    derives = derives_tolerance(plan)

    def judged(name: str, estimates: Estimates) -> CheckedOutput:
        output, estimate = plan.outputs[name], estimates.outputs[name]
        rules = [
            x.with_spread(estimate.spread, precision.hardware) if isinstance(x, Auto) else x
            for x in output.rules
        ]
        sizes = {"noise": estimate.noise} if derives else {}
        if estimate.tie_noise.any():
            sizes |= {
                "noise.ties": estimate.tie_noise,
                "noise.arithmetic": estimate.noise - estimate.tie_noise,
            }
        if estimate.usual_size:
            sizes["usual_size"] = np.asarray(estimate.usual_size)
        aux_tensors = {key: np.broadcast_to(x, estimate.expected.shape) for key, x in sizes.items()}
        reference = Reference(estimate.expected, rules, {**aux_tensors, **(given or {})})
        checked = check_output(plan, output, actuals[name], {}, reference, partial(function.explain, name))
        report = (
            checked.report.with_warning("opaque", estimates.caveat) if estimates.caveat else checked.report
        )
        return checked._replace(report=report)

    try:
        with without_diagnosis():
            estimates = function.estimate(actuals, precision, _FEW_SAMPLES if derives else 0)
            checked = {name: judged(name, estimates) for name in plan.outputs}
            if any(_is_doubtful(output.report, estimates) for output in checked.values()):
                estimates = function.estimate(actuals, precision, _MANY_SAMPLES)
                checked = {name: judged(name, estimates) for name in plan.outputs}
    except UnmodelledError as error:
        return without_verdict(plan, actuals, str(error))
    failed = [name for name, output in checked.items() if output.report.failed and is_diagnosing()]
    checked |= {name: judged(name, estimates) for name in failed}
    if not (derives and failed):
        return checked
    narrowest = min((actuals[name].dtype for name in failed), key=lambda dtype: dtype.itemsize)
    offers = list(declarations(precision, input_dtypes, narrowest, estimates.has_sums, estimates.has_sums))
    wanted = {name: _worth_trying(offers, checked[name], input_dtypes, estimates.has_sums) for name in failed}
    for declaration in offers:
        if not (names := [name for name, own in wanted.items() if declaration in own]):
            continue
        try:
            declared = declaration.applied_to(precision)
            estimates = function.estimate({name: actuals[name] for name in names}, declared, _FEW_SAMPLES)
        except (NoVerdictError, UnmodelledError):
            # The function may refuse values that are this noisy. The failure stands.
            break
        for name in names:
            with without_diagnosis():
                report = _with_offer(checked[name].report, declaration, judged(name, estimates).report)
            if report is not None:
                checked[name], wanted[name] = checked[name]._replace(report=report), []
    return checked


def function_plan(
    actuals: Tensors, checks: Sequence[Mapping[str, Any]] | None = None, selection: Selection | None = None
) -> Plan:
    outputs = {}
    for name, actual in actuals.items():
        operand = Operand.of(actual)
        rules = resolve_checks(checks, CheckContext(operand.type.dtype, traced=True))
        outputs[name] = OutputPlan(operand, None, rules)
    return Plan(inputs={}, outputs=outputs, selection=selection or Selection())


def derives_tolerance(plan: Plan) -> bool:
    return any(isinstance(rule, Auto) for output in plan.outputs.values() for rule in output.rules)


def check_upstream_layouts(
    checked: CheckedOutputs,
    tensors: Tensors,
    upstream: Collection[str],
    run_kernel: Callable[[Tensors, UpstreamLayout], Tensors],
    check: Callable[[Tensors, Tensors], CheckedOutputs],
) -> CheckedOutputs:
    """Adds to a check that has not failed the gradients that only a strided or expanded upstream one spoils.

    `upstream` names the upstream gradients among `tensors`. `check` takes those and a kernel's outputs.
    """
    if all(tensors[name].size < 2 for name in upstream):
        return checked
    for layout, words in _LAYOUTS.items():
        given = {**tensors, **{name: repeated(tensors[name], layout) for name in upstream}}
        contiguous: Tensors = {name: output.actual for name, output in checked.items()}
        if layout != "strided":
            contiguous = run_kernel(given, "contiguous")
        actuals = run_kernel(given, layout)
        # The very bits that a contiguous copy gives need no reference of their own.
        if all(same_bits(actual, contiguous[name]) for name, actual in actuals.items()):
            continue
        with without_diagnosis():
            failed = {name: x for name, x in check(given, actuals).items() if x.report.failed}
        message = (
            f"It is right for a contiguous upstream gradient, but wrong for {words}. The backward "
            "pass must follow the strides, or call contiguous()."
        )
        if failed:
            findings = [Finding("strides", message)]
            return checked | {
                n: x._replace(report=replace(x.report, findings=findings)) for n, x in failed.items()
            }
    return checked


def same_bits(first: Array, second: Array) -> bool:
    return TensorType.of(first) == TensorType.of(second) and or_on_host(
        np.array_equal, bit_patterns(first), bit_patterns(second)
    )


def without_verdict(plan: Plan, actuals: Tensors, reason: str) -> CheckedOutputs:
    """Reports that neither pass nor fail, since there is no reference to compare with."""
    checked = {}
    for name, output in plan.outputs.items():
        nothing = replace(plan, selection=plan.selection.model_copy(update={"elements_to_validate": 0}))
        report = check_output(
            nothing, output, actuals[name], {}, Reference(actuals[name], [NoCheck()], {})
        ).report
        checks = [rule.verdict(None, None, None, 0, unchecked=reason) for rule in output.rules]
        checked[name] = CheckedOutput(
            replace(report, checks=checks, warnings=[], sampling=None), actuals[name], None
        )
    return checked


def _auto(report: Report) -> Verdict | None:
    return next((check for check in report.checks if check.rule == "auto"), None)


def _is_doubtful(report: Report, estimates: Estimates) -> bool:
    verdict = _auto(report)
    if verdict is None or verdict.passed or verdict.value is None or verdict.limit is None:
        return False
    return estimates.has_choices or verdict.value < _CLEAR_FAILURE * verdict.limit


def _worth_trying(
    offers: list[Declaration], output: CheckedOutput, inputs: Sequence[DType], has_sums: bool
) -> list[Declaration]:
    """Those that may have given this output. Each costs many runs of the function."""
    first, *others = output.report.findings
    if first.cause == "low_precision":
        return named_in(first.message, offers)[:1]
    if first.cause in ("scaled", "offset"):
        # What a matrix unit cuts off a sum of one sign looks like either.
        return [x for x in offers if x.changes_unit]
    # A kernel that stores all its values in 16 bits gives results that fit those.
    stored = [x for x in ("float16", "bfloat16") if fits(output.actual, DTYPES[x])]

    def is_plausible(offer: Declaration) -> bool:
        if offer.kind in ("intermediates", "partials"):
            return offer.value in stored
        if offer.kind == "accumulate":
            loses_range = (offer.value, stored) == ("float16", ["bfloat16"])
            return has_sums and offer.value != "float32" and not loses_range
        if offer.changes_unit:
            return not stored or any(x.itemsize == 1 for x in inputs)
        return not stored and (offer.kind == "fast_math" or offer.value == "tf32")

    return list(filter(is_plausible, offers)) if first.cause == "unknown" and not others else []


def _with_offer(failure: Report, declaration: Declaration, declared: Report) -> Report | None:
    """The failure with a finding that offers the declaration, if its report under that bears it out."""
    first, leans = failure.findings[0], declaration.changes_unit
    if first.cause == "low_precision" and declared.passed:
        reason = first.message[0].lower() + first.message[1:-1]
    elif _is_typical(declared, leans):
        reason = "its errors have the size that this gives"
    else:
        return None
    offer = finding("low_precision", f"{declaration.clause()}: {reason}")
    cost = sensitivity_cost(failure.sensitivity, declared.sensitivity)
    kept = [x for x in failure.findings if x.cause not in ("low_precision", "unknown")]
    return replace(failure, findings=[replace(offer, message=f"{offer.message} {cost}"), *kept])


def _is_typical(report: Report, may_lean: bool) -> bool:
    """Whether the output passed, with errors that are as large, as even and as unbiased as rounding's."""
    verdict = _auto(report)
    tests = (
        {x["test"]: x for x in verdict.details["tests"] if x["limit"]} if verdict and verdict.passed else {}
    )
    if "rms" not in tests:
        return False
    rms, bias, row, column = (
        tests[name]["value"] if name in tests else 0 for name in ("rms", "bias", "row", "column")
    )
    return bool(
        rms > _LEAST_TYPICAL_SHARE * tests["rms"]["limit"]
        and (may_lean or bias < rms / 3)
        and max(row, column) < 4 * rms
    )
