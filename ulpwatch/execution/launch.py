"""Launches a case's kernel as often as the case asks, and checks each launch until one fails.

A launch is repeated for `repeat`, for each side of a guard page, and to prove a cause that the buffers
suggest: that an element was never written, or that the kernel read past an input.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ulpwatch.backends import BACKENDS
from ulpwatch.cases.plan import CasePlan
from ulpwatch.diagnose.causes.buffers import with_stray_read
from ulpwatch.error_model.hardware import hardware_named
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.buffers import (
    Buffers,
    Probe,
    Variation,
    make_buffers,
    modified_inputs,
    outputs_with_poison,
    with_guard_report,
)
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, announce_failures, check_output
from ulpwatch.execution.function_check import check_function, check_upstream_layouts, derives_tolerance
from ulpwatch.execution.kernels.runner import KernelHost, KernelRunner, Trace
from ulpwatch.execution.own_reference import OwnReference
from ulpwatch.execution.quantiser_check import check_op_outputs
from ulpwatch.guards import FlushSide, UnwrittenCounts, count_unwritten
from ulpwatch.kernel_calls import gradient_name
from ulpwatch.plan import OutputPlan
from ulpwatch.progress import progress
from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.scan.judge import judge
from ulpwatch.scan.listing import element_log
from ulpwatch.tensors.dtypes import Tensors, dtype_of

# Each problem's plan and input tensors. Only a group has several, and one launch computes them all.
Problems = Sequence[tuple[CasePlan, Tensors]]
_GUARD_PAGE_SIDES: dict[str, list[FlushSide]] = {
    "guard_page_front": ["front"],
    "guard_page_back": ["back"],
    "guard_page_all": ["front", "back"],
}
_SIDE_NAMES = {"front": "start", "back": "end"}


def check_outputs(
    plan: CasePlan, tensors: Tensors, actuals: Tensors, runner: KernelRunner, trace: Trace
) -> CheckedOutputs:
    """Judges each output against the case's op, its own reference, or its `expected` tensor."""
    case = plan.case
    progress.begin("computing the reference")
    inputs = {name: tensors[name] for name in plan.inputs}
    if case.kernel and (operands := BACKENDS[case.kernel.backend].operands):
        inputs = operands(case.kernel.given(), case.op, inputs)
    given = {"bound": tensors["bound"]} if "bound" in plan.given else {}
    expected: Tensors = {"out": tensors["expected"]} if case.expected else {}
    if case.reference:
        own = OwnReference(plan, case.reference, inputs, runner, trace.log)
        if case.traces and (case.backward or derives_tolerance(plan)):
            # PyTorch on the CPU counts as tensors in host memory do.
            hardware = (
                None
                if case.kernel and case.kernel.route == "torch"
                else hardware_named(trace.environment.get("device", ""))
            )
            return check_function(
                plan, own, actuals, case.precision.on(hardware), [dtype_of(x) for x in inputs.values()], given
            )
        expected = own.outputs()
    if not expected:
        outputs = {name: on_hardware(output, trace.environment) for name, output in plan.outputs.items()}
        return check_op_outputs(replace(plan, outputs=outputs), actuals, inputs)
    return {
        name: check_output(
            plan, output, actuals[name], inputs, Reference(expected[name], output.rules, given)
        )
        for name, output in plan.outputs.items()
    }


def on_hardware(output: OutputPlan, environment: Mapping[str, str]) -> OutputPlan:
    """The output's plan with the hardware that its kernel's backend reported, unless one is declared."""
    if (bound_op := output.bound_op) is None:
        return output
    precision = bound_op.precision.on(hardware_named(environment.get("device", "")))
    return replace(output, bound_op=replace(bound_op, precision=precision))


def log_elements(plan: CasePlan, title: str, tensors: Tensors, output: CheckedOutput, trace: Trace) -> None:
    """Adds ggml's listing of the output's elements to the case's log, if the case asks for it."""
    if plan.case.log_differences and output.expected is not None:
        inputs = {name: tensors[name] for name in plan.inputs}
        text = element_log(output.report, output.actual, output.expected, inputs, plan.case.max_log_elements)
        trace.log.add(f"{title}:\n{text}\n".encode())


class _Launched(NamedTuple):
    """One problem's buffers after a launch."""

    plan: CasePlan
    tensors: Tensors
    buffers: Buffers
    wrote_outputs: bool


def run_problems(
    plan: CasePlan, problems: Problems, runner: KernelRunner, trace: Trace
) -> list[CheckedOutputs]:
    """Returns each problem's outputs from the first launch that fails, or else from the last."""
    if plan.case.kernel is None:
        return [check_outputs(own, given, {"out": given["actual"]}, runner, trace) for own, given in problems]
    host = runner.host(plan.case.kernel.given(), plan.dtype.name, is_reference=False)
    checked: list[CheckedOutputs] = []
    variations: dict[tuple[int, str], Variation] = defaultdict(Variation)
    try:
        launches = _launches(plan, problems, host, trace)
        for launched in _distinct_launches(launches, variations) if plan.case.repeat > 1 else launches:
            if not any(report.failed for report in _reports(checked)):
                probes = _probe_unwritten(plan, launched, host, trace)
                checked = [_check_launch(*pair, runner, trace) for pair in zip(launched, probes, strict=True)]
                _note_stray_reads(plan, launched, checked, host, trace)
                if len(_guard_page_sides(plan)) > 1:
                    announce_failures(output for outputs in checked for output in outputs.values())
            if any(report.has_stray_write for report in _reports(checked)):
                host.replace_process()
                break
        if (
            plan.backward
            and plan.case.kernel.route.startswith("torch")
            and not any(x.failed for x in _reports(checked))
        ):
            checked = [_check_upstream_layouts(plan, problems[0][1], checked[0], host, runner, trace)]
    except NoVerdictError as error:
        if error.kind == "infrastructure" or not any(report.failed for report in _reports(checked)):
            raise
        trace.log.add(f"A launch after the one that failed ended in an error: {error}\n".encode())
    for (number, name), variation in variations.items():
        output = checked[number][name]
        checked[number][name] = output._replace(report=variation.add_to(output.report))
    return checked


def _check_upstream_layouts(
    plan: CasePlan,
    tensors: Tensors,
    checked: CheckedOutputs,
    host: KernelHost,
    runner: KernelRunner,
    trace: Trace,
) -> CheckedOutputs:
    """Runs the backward pass again with strided and expanded upstream gradients."""
    assert plan.backward is not None
    upstream = [gradient_name(name) for name in plan.backward["outputs"]]

    def outputs(given: Tensors, layout: str) -> Tensors:
        call = {**plan.calls["kernel"], "backward": {**(plan.backward or {}), "layout": layout}}
        try:
            launched = _launch(
                replace(plan, calls={"kernel": call}), [(plan, given)], host, Trace(trace.log), None
            )
        except NoVerdictError as error:
            raise NoVerdictError(
                error.kind, f"{error.message}\nThe upstream gradient was {layout}."
            ) from None
        return {name: launched[0].buffers[name].tensor for name in plan.outputs}

    check = partial(check_outputs, plan, runner=runner, trace=trace)
    return check_upstream_layouts(checked, tensors, upstream, outputs, check)


def _distinct_launches(
    launches: Iterator[list[_Launched]], variations: dict[tuple[int, str], Variation]
) -> Iterator[list[_Launched]]:
    """Records how the outputs vary, and skips any launch whose buffers equal an earlier one's."""
    seen = set()
    for launched in launches:
        for number, problem in enumerate(launched):
            for name in problem.plan.outputs:
                variations[number, name].add(problem.buffers[name].tensor)
        if (fingerprint := _fingerprint(launched)) not in seen:
            seen.add(fingerprint)
            yield launched


def _guard_page_sides(plan: CasePlan) -> list[FlushSide]:
    """For each launch, the side of the tensors that has a guard page, or None."""
    return _GUARD_PAGE_SIDES.get(plan.case.bounds_check, [None]) * plan.case.repeat


def _launches(
    plan: CasePlan, problems: Problems, host: KernelHost, trace: Trace
) -> Iterator[list[_Launched]]:
    for number, flush in enumerate(_guard_page_sides(plan)):
        if number:
            progress.begin("repeating its launch", plan.case.judging_time_s)
        try:
            launched = _launch(plan, problems, host, trace, flush)
        except NoVerdictError as error:
            if flush is None or error.kind != "crash":
                raise
            hint = f"A guard page lay at each tensor's {_SIDE_NAMES[flush]}: look for an access beyond it."
            raise NoVerdictError("crash", f"{error.message}\n{hint}") from None
        yield launched


def _launch(
    plan: CasePlan, problems: Problems, host: KernelHost, trace: Trace, flush: FlushSide, probe: Probe = None
) -> list[_Launched]:
    prepared = [(own, tensors, make_buffers(own, tensors, flush, probe)) for own, tensors in problems]
    named = {name + own.point.scope: x for own, _, buffers in prepared for name, x in buffers.items()}
    with progress.untimed("running its kernel"):
        wrote_outputs = host.launch(named, plan.calls["kernel"], plan.case.timeout_s, trace)
    return [_Launched(*problem, wrote_outputs) for problem in prepared]


def _probe_unwritten(
    plan: CasePlan, launched: list[_Launched], host: KernelHost, trace: Trace
) -> list[Buffers]:
    """Relaunches with other starting values if an output still holds poison, and returns those outputs.

    An element that follows the starting value was never written. One that does not was computed.
    """
    suspects = [outputs_with_poison(x.plan, x.buffers) if x.wrote_outputs else [] for x in launched]
    again = _launch_again(plan, launched, host, trace, "outputs") if any(suspects) else None
    if again is None:
        return [{} for _ in launched]
    return [{name: x.buffers[name] for name in names} for x, names in zip(again, suspects, strict=True)]


def _launch_again(
    plan: CasePlan, launched: list[_Launched], host: KernelHost, trace: Trace, probe: Probe
) -> list[_Launched] | None:
    """A launch for the diagnosis only. If it fails, that is logged and changes no verdict."""
    try:
        return _launch(plan, [x[:2] for x in launched], host, Trace(), None, probe)
    except (NoVerdictError, UnsupportedError) as error:
        if isinstance(error, NoVerdictError) and error.kind == "infrastructure":
            raise
        trace.log.add(f"A launch that looks for the cause ended in an error: {error}\n".encode())
        return None


def _note_stray_reads(
    plan: CasePlan, launched: list[_Launched], checked: list[CheckedOutputs], host: KernelHost, trace: Trace
) -> None:
    """Reports a read outside the inputs if NaN outputs vanish when the poison around them is zeroed."""
    suspects = [
        (number, name)
        for number, outputs in enumerate(checked)
        for name, output in outputs.items()
        if [x.cause for x in output.report.findings[:1]] == ["nonfinite"] and np.isnan(output.actual).any()
    ]
    if not suspects or not (in_zeros := _launch_again(plan, launched, host, trace, "inputs")):
        return
    # Check that the NaN comes back with the poison, since a kernel with a race may lose it in any launch.
    if not (in_poison := _launch_again(plan, launched, host, trace, None)):
        return
    for number, name in suspects:
        first, cleared, again = (
            np.isnan(x[number].buffers[name].tensor) for x in (launched, in_zeros, in_poison)
        )
        output, bound_op = checked[number][name], launched[number].plan.outputs[name].bound_op
        if np.array_equal(first, again) and (count := int(np.count_nonzero(first & ~cleared))):
            reference, without_poison = output.reference, in_zeros[number].buffers[name].tensor
            is_extra_term = bool(
                bound_op and bound_op.dot_length and reference and judge(without_poison, *reference).passed
            )
            checked[number][name] = output._replace(
                report=with_stray_read(output.report, count, is_extra_term)
            )


def _check_launch(launched: _Launched, probed: Buffers, runner: KernelRunner, trace: Trace) -> CheckedOutputs:
    """Checks one problem's outputs, then adds what its guard zones and inputs show."""
    plan, tensors, buffers, wrote_outputs = launched
    actuals = {name: buffers[name].tensor for name in plan.outputs}
    checked = check_outputs(plan, tensors, actuals, runner, trace)
    unwritten = {name: count_unwritten(buffers[name], buffer) for name, buffer in probed.items()}
    passed_by_luck = {
        name: probed[name].tensor
        for name, x in unwritten.items()
        if any(x) and not checked[name].report.failed
    }
    if passed_by_luck and plan.case.guard_mode == "strict":
        # An unwritten element passed because the poison was the right answer. Judge the relaunch instead.
        checked = check_outputs(plan, tensors, {**actuals, **passed_by_luck}, runner, trace)
    modified = modified_inputs(plan, tensors, buffers)
    for name, output in checked.items():
        report = replace(output.report, modified_inputs=modified if name == next(iter(checked)) else [])
        report = with_guard_report(
            report, plan, name, buffers[name], wrote_outputs, unwritten.get(name, UnwrittenCounts())
        )
        checked[name] = output._replace(report=report)
    return checked


def _fingerprint(launched: Sequence[_Launched]) -> bytes:
    """A digest of all the memory that a launch can change."""
    digest = hashlib.sha256()
    for problem in launched:
        for buffer in problem.buffers.values():
            digest.update(buffer.flat.view(np.uint8).data)
    return digest.digest()


def _reports(checked: Sequence[CheckedOutputs]) -> list[Report]:
    return [output.report for outputs in checked for output in outputs.values()]
