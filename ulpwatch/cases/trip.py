"""The one way a case travels: inputs, guarded buffers, kernel, reference, scan, checks, findings, report."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ulpwatch.backends.guards import GuardedBuffer, bit_patterns
from ulpwatch.backends.runner import KernelRunner, Launch
from ulpwatch.cases.kernel import Kernel
from ulpwatch.cases.outcome import Outcome
from ulpwatch.cases.plan import Plan
from ulpwatch.comparison.judge import judge
from ulpwatch.comparison.report import Report
from ulpwatch.comparison.solving import solve
from ulpwatch.diagnose.buffers import with_buffer_findings
from ulpwatch.errors import InputError, NoVerdictError
from ulpwatch.inputs.generators import generate, seeded_stream
from ulpwatch.inputs.literal import literal
from ulpwatch.ops.base import Request
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.identity import tensor_id

# An uploaded tensor, by its id.
Fetch = Callable[[str], Array]


def run_case(plan: Plan, fetch: Fetch, runner: KernelRunner) -> Outcome:
    """Whatever the kernel does, this returns: with a report, or with the reason that there is none."""
    outcome = Outcome()
    try:
        inputs = {name: make_tensor(plan, name, fetch) for name in plan.inputs}
        outcome.input_ids = {name: tensor_id(tensor) for name, tensor in inputs.items()}
        if kernel := plan.point.case.kernel:
            outcome.report = _launch_and_judge(plan, kernel, inputs, runner, outcome)
        else:
            given = {role: make_tensor(plan, role, fetch) for role in plan.given}
            actual = given.pop("actual")
            outcome.input_ids |= {role: tensor_id(tensor) for role, tensor in given.items()}
            outcome.report = _judge(plan, {**inputs, **given}, actual, outcome)
    except NoVerdictError as error:
        outcome.error = error
    except InputError as error:
        outcome.error = NoVerdictError("input", str(error))
    except (MemoryError, OSError) as error:
        outcome.error = NoVerdictError("infrastructure", f"{type(error).__name__}: {error}")
    return outcome


def make_tensor(plan: Plan, name: str, fetch: Fetch) -> Array:
    """An input, or a tensor that the case brings, with the same values every time."""
    case = plan.point.case
    given, tensor = {**case.inputs, **case.given_tensors}[name], {**plan.inputs, **plan.given}[name].type
    if given.tensor:
        return fetch(given.tensor)
    if given.values is not None:
        return literal(given.values, tensor.dtype, tensor.shape)
    stream = seeded_stream(case.name if case.seed is None else case.seed, name)
    scale = 1.0 if given.scale is None else given.scale
    return generate(given.init or "normal", tensor, stream, scale, given.offset or 0.0)


def _judge(plan: Plan, tensors: dict[str, Array], actual: Array, outcome: Outcome) -> Report:
    aids = dict(tensors)
    if plan.problem:
        request = Request(plan.output.type.dtype, {}, plan.problem.precision)
        expected, _, aids = solve(plan.problem, tensors, plan.rules, request)
    else:
        expected = aids.pop("expected")
    outcome.actual, outcome.expected = actual, expected
    return judge(actual, expected, plan.rules, aids)


def _launch_and_judge(
    plan: Plan, kernel: Kernel, inputs: dict[str, Array], runner: KernelRunner, outcome: Outcome
) -> Report:
    case = plan.point.case
    # The kernel gets copies, so the reference sees the inputs as they were even if it works in place.
    buffers = {}
    for name, operand in plan.inputs.items():
        buffers[name] = GuardedBuffer.poisoned(operand.type.dtype, operand.layout, for_output=False)
        buffers[name].tensor[...] = inputs[name]
    if alias := case.output.alias:
        output = buffers[alias]
    else:
        output = GuardedBuffer.poisoned(plan.output.type.dtype, plan.output.layout, for_output=True)
    launch = Launch(
        kernel.given(),
        plan.dtype.name,
        {**buffers, "out": output},
        {
            "outputs": ["out"],
            "arguments": plan.arguments,
            "scalars": plan.scalars,
            "op": case.op,
            "sizes": {},
            "is_reference": False,
        },
        case.timeout_s,
    )
    wrote_output = runner.launch(launch, outcome.trace)
    guards = output.examine()
    modified = [name for name, buffer in buffers.items() if name != alias and _changed(buffer, inputs[name])]
    report = _judge(plan, inputs, output.tensor, outcome)
    report = replace(report, guards=guards if wrote_output or alias else None, modified_inputs=modified)
    if report.wrote_astray:
        runner.replace_process()
    if report.passed:
        return report
    looks_unwritten = wrote_output and not alias and not all(check.passed for check in report.checks)
    return with_buffer_findings(report, output.count_unwritten() if looks_unwritten else 0)


def _changed(buffer: GuardedBuffer, original: Array) -> bool:
    if any(zone.errors for zone in buffer.examine().values()):
        return True
    return not np.array_equal(
        bit_patterns(buffer.tensor), bit_patterns(original.astype(buffer.flat.dtype, copy=False))
    )
