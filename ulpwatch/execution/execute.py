"""The one way a case travels: inputs, guarded buffers, kernel, reference, scan, checks, findings, report."""

import errno
from collections.abc import Callable, Iterator
from dataclasses import replace

from ulpwatch.cases.plan import CasePlan
from ulpwatch.cases.run_plan import all_operands
from ulpwatch.errors import InputError, NoVerdictError, UnsupportedError
from ulpwatch.execution.check import (
    CheckedOutput,
    CheckedOutputs,
    announce_failures,
    combined_report,
    on_failure,
    part_names,
    without_diagnosis,
)
from ulpwatch.execution.inputs import FetchTensor, make_tensors
from ulpwatch.execution.kernels.runner import KernelRunner, Trace
from ulpwatch.execution.launch import check_outputs, log_elements, run_problems
from ulpwatch.execution.result import CaseResult
from ulpwatch.execution.shrink import shrink_case
from ulpwatch.host_memory import OomKillError, oom_kills, total_bytes
from ulpwatch.progress import progress
from ulpwatch.report.model import Report
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.tensors.dtypes import Array, Tensors
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.rounding import round_to

# Reading the cgroups' limits takes too long to do for every small case.
_ALWAYS_FITS_BYTES = 2**26


def run_case(
    plan: CasePlan,
    fetch: FetchTensor,
    runner: KernelRunner,
    save: Callable[[CaseResult], None] = lambda _: None,
) -> CaseResult:
    """Whatever the kernel does, this returns: with a report, or with the reason that there is none.

    Only a CaseProcess limits the time and memory of the rest, and answers for a MemoryError. `save` gets
    a failure as soon as it is known, so that it outlives a kill.
    """
    outcome, first_failure = CaseResult(), None
    save = progress.untimed("storing its failure")(save)

    def save_first(output: CheckedOutput) -> None:
        nonlocal first_failure
        if first_failure is None or first_failure is output.actual:
            first_failure = output.actual
            save(replace(outcome, report=output.report, outputs={"": output}))

    _check_fit(plan)
    with on_failure(save_first):
        _run_once(plan, fetch, runner, outcome)
    if plan.case.shrink and outcome.report is not None and outcome.report.failed:
        save(outcome)
        shrunk = shrink_case(plan, outcome.report, fetch, lambda x: _run_once(x, fetch, runner, CaseResult()))
        outcome.report = replace(outcome.report, shrunk=shrunk)
    progress.begin("storing its result", timed=False)
    return outcome


def _check_fit(plan: CasePlan) -> None:
    """Ends a hopeless case before it takes any memory."""
    needed = sum(operand.type.nbytes for operand in all_operands(plan))
    if needed > _ALWAYS_FITS_BYTES and needed > (total := total_bytes()):
        raise MemoryError(f"its tensors alone take {needed >> 20:,} MiB, and there are {total >> 20:,} MiB")


def _run_once(plan: CasePlan, fetch: FetchTensor, runner: KernelRunner, outcome: CaseResult) -> CaseResult:
    progress.begin("making its inputs", plan.case.judging_time_s)
    killed_before = oom_kills()
    try:
        runner.keep_only(
            [kernel.given() for kernel in plan.case.kernels + plan.case.references], plan.dtype.name
        )
        _travel(plan, fetch, runner, outcome)
    except NoVerdictError as error:
        if error.kind == "infrastructure" and oom_kills() > killed_before:
            raise OomKillError(f"Linux killed a process. {error}") from None
        outcome.error = error
    except UnsupportedError as error:
        outcome.declined = str(error)
    except InputError as error:
        outcome.error = NoVerdictError("input", str(error))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(str(error)) from None
        outcome.error = NoVerdictError("infrastructure", f"{type(error).__name__}: {error}")
        outcome.error.__cause__ = error
    return outcome


def _travel(plan: CasePlan, fetch: FetchTensor, runner: KernelRunner, outcome: CaseResult) -> None:
    problems = [(problem, make_tensors(problem, fetch)) for problem in plan.problems]
    outcome.input_ids = {
        name + problem.point.scope: tensor_id(tensor)
        for problem, tensors in problems
        for name, tensor in tensors.items()
        if name != "actual"
    }
    if plan.case.nodes:
        outcome.outputs = run_graph(plan, problems[0][1], runner, outcome.trace)
        members = {name: output.report for name, output in outcome.outputs.items()}
    else:
        checked = run_problems(plan, problems, runner, outcome.trace)
        members = {
            name: _file_outputs(name, *problem, outputs, outcome)
            for name, problem, outputs in zip(plan.members or [""], problems, checked, strict=True)
        }
    outcome.report = Report.gathered(members) if plan.members else members[""]
    outcome.outputs[""] = outcome.outputs[outcome.report.shows or ""]


def _file_outputs(
    member: str, plan: CasePlan, tensors: Tensors, checked: CheckedOutputs, outcome: CaseResult
) -> Report:
    """Files each output under its part's name. Returns the first one's report, with the others as parts."""
    for name, part in part_names(checked, member).items():
        outcome.outputs[part] = checked[name]
        log_elements(plan, part or name, tensors, checked[name], outcome.trace)
    return combined_report(checked)


def run_graph(
    plan: CasePlan, inputs: Tensors, runner: KernelRunner, trace: Trace
) -> dict[str, CheckedOutput]:
    nodes: dict[str, CheckedOutput] = {}
    try:
        for name, output in _run_nodes(plan, inputs, runner, trace):
            nodes[name] = output
    except (InputError, NoVerdictError, UnsupportedError) as error:
        stopped = f"The graph stopped at {list(plan.members)[len(nodes)]}: {error}"
        kind = error.kind if isinstance(error, NoVerdictError) else "input"
        failed = next((name for name, output in nodes.items() if output.report.failed), None)
        if failed is None and isinstance(error, UnsupportedError):
            raise UnsupportedError(stopped) from None
        if failed is None or kind == "infrastructure":
            raise NoVerdictError(kind, stopped) from None
        # The wrong values may well be why it stopped, so they are the verdict.
        nodes[failed] = nodes[failed]._replace(report=nodes[failed].report.with_warning("stopped", stopped))
    return nodes


def _run_nodes(
    plan: CasePlan, inputs: Tensors, runner: KernelRunner, trace: Trace
) -> Iterator[tuple[str, CheckedOutput]]:
    flowing, ideal = dict(inputs), dict(inputs)
    for name, node in plan.members.items():
        tensors = make_tensors(node, flowing.__getitem__)
        output = on_ideal = run_problems(node, [(node, tensors)], runner, trace)[0]["out"]
        announce_failures([output])
        log_elements(node, name, tensors, output, trace)
        if not plan.case.use_cpu_result:
            ideal_tensors = make_tensors(node, ideal.__getitem__)
            if any(ideal_tensors[role] is not tensors[role] for role in tensors):
                on_ideal = _measured(node, ideal_tensors, output.actual, runner, trace)
            output = output._replace(report=replace(output.report, accumulated=on_ideal.report.stats))
        assert on_ideal.expected is not None, "a graph is never sampled"
        ideal[name] = round_to(on_ideal.expected, output.actual.dtype)
        # A wrong NaN or infinity has no growth to show, and would only blind or fail the later nodes.
        replaced = plan.case.use_cpu_result or output.report.stats.nonfinite_mismatches
        flowing[name] = ideal[name] if replaced else output.actual
        yield name, output
        progress.begin("preparing its next node", plan.case.judging_time_s)


def _measured(
    node: CasePlan, tensors: Tensors, actual: Array, runner: KernelRunner, trace: Trace
) -> CheckedOutput:
    """For the statistics and the reference only, so no allowance is derived and no failure explained."""
    target = node.outputs["out"]
    # Such rules choose the reference.
    if not all(rule.takes_working_reference for rule in target.rules):
        node = replace(node, outputs={"out": replace(target, rules=[NoCheck()])})
    with without_diagnosis():
        return check_outputs(node, tensors, {"out": actual}, runner, trace)["out"]
