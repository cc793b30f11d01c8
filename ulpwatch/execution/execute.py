"""Runs one case, for the command line and workers alike: makes its inputs, launches it and checks it."""

import errno
from collections.abc import Callable, Iterator
from dataclasses import replace

from ulpwatch.cases.plan import CasePlan, all_operands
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
    """Returns a result whatever the kernel does: one with a report, or with the reason that there is none.

    The kernel has its own time limit. To limit the time and memory of everything else, call this in a
    CaseProcess, which also handles MemoryError. `save` is called with a failure as soon as it is known, so
    that the failure survives if the process is killed during diagnosis.
    """
    result, first_failure = CaseResult(), None
    save = progress.untimed("storing its failure")(save)

    def save_first(output: CheckedOutput) -> None:
        nonlocal first_failure
        if first_failure is None or first_failure is output.actual:
            first_failure = output.actual
            save(replace(result, report=output.report, outputs={"": output}))

    _check_memory(plan)
    with on_failure(save_first):
        _run_once(plan, fetch, runner, result)
    if plan.case.shrink and result.report is not None and result.report.failed:
        save(result)
        shrunk = shrink_case(plan, result.report, fetch, lambda x: _run_once(x, fetch, runner, CaseResult()))
        result.report = replace(result.report, shrunk=shrunk)
    progress.begin("storing its result", timed=False)
    return result


def _check_memory(plan: CasePlan) -> None:
    """Raises MemoryError for a case that cannot fit in this machine, before it takes any memory."""
    needed = sum(operand.type.nbytes for operand in all_operands(plan))
    if needed > _ALWAYS_FITS_BYTES and needed > (total := total_bytes()):
        raise MemoryError(f"its tensors alone take {needed >> 20:,} MiB, and there are {total >> 20:,} MiB")


def _run_once(plan: CasePlan, fetch: FetchTensor, runner: KernelRunner, result: CaseResult) -> CaseResult:
    """Fills in `result`, with an error in place of a report if the case cannot finish."""
    progress.begin("making its inputs", plan.case.judging_time_s)
    killed_before = oom_kills()
    try:
        runner.keep_only(
            [kernel.given() for kernel in plan.case.kernels + plan.case.references], plan.dtype.name
        )
        _launch_and_check(plan, fetch, runner, result)
    except NoVerdictError as error:
        if error.kind == "infrastructure" and oom_kills() > killed_before:
            raise OomKillError(f"Linux killed a process. {error}") from None
        result.error = error
    except UnsupportedError as error:
        result.declined = str(error)
    except InputError as error:
        result.error = NoVerdictError("input", str(error))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(str(error)) from None
        result.error = NoVerdictError("infrastructure", f"{type(error).__name__}: {error}")
        result.error.__cause__ = error
    return result


def _launch_and_check(plan: CasePlan, fetch: FetchTensor, runner: KernelRunner, result: CaseResult) -> None:
    problems = [(problem, make_tensors(problem, fetch)) for problem in plan.problems]
    result.input_ids = {
        name + problem.point.scope: tensor_id(tensor)
        for problem, tensors in problems
        for name, tensor in tensors.items()
        if name != "actual"
    }
    if plan.case.nodes:
        result.outputs = _run_graph(plan, problems[0][1], runner, result.trace)
        members = {name: output.report for name, output in result.outputs.items()}
    else:
        checked = run_problems(plan, problems, runner, result.trace)
        members = {
            name: _add_outputs(name, *problem, outputs, result)
            for name, problem, outputs in zip(plan.members or [""], problems, checked, strict=True)
        }
    result.report = Report.gathered(members) if plan.members else members[""]
    result.outputs[""] = result.outputs[result.report.shows or ""]


def _add_outputs(
    member: str, plan: CasePlan, tensors: Tensors, checked: CheckedOutputs, result: CaseResult
) -> Report:
    """Adds one problem's outputs to the result, each under its part's name, and returns their report."""
    for name, part in part_names(checked, member).items():
        result.outputs[part] = checked[name]
        log_elements(plan, part or name, tensors, checked[name], result.trace)
    return combined_report(checked)


def _run_graph(
    plan: CasePlan, inputs: Tensors, runner: KernelRunner, trace: Trace
) -> dict[str, CheckedOutput]:
    """Runs a graph node by node. Each is judged on the inputs that it got, so it inherits no blame."""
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
        # The earlier node's wrong values may be why it stopped, so that failure is the verdict.
        nodes[failed] = nodes[failed]._replace(report=nodes[failed].report.with_warning("stopped", stopped))
    return nodes


def _run_nodes(
    plan: CasePlan, inputs: Tensors, runner: KernelRunner, trace: Trace
) -> Iterator[tuple[str, CheckedOutput]]:
    """Tracks two values for each tensor: what the kernels really pass on, and what references alone give."""
    passed_on, ideal = dict(inputs), dict(inputs)
    for name, node in plan.members.items():
        tensors = make_tensors(node, passed_on.__getitem__)
        output = against_ideal = run_problems(node, [(node, tensors)], runner, trace)[0]["out"]
        announce_failures([output])
        log_elements(node, name, tensors, output, trace)
        if not plan.case.use_cpu_result:
            ideal_tensors = make_tensors(node, ideal.__getitem__)
            if any(ideal_tensors[role] is not tensors[role] for role in tensors):
                against_ideal = _measure_error(node, ideal_tensors, output.actual, runner, trace)
            output = output._replace(report=replace(output.report, accumulated=against_ideal.report.stats))
        assert against_ideal.expected is not None, "a graph is never sampled"
        ideal[name] = round_to(against_ideal.expected, output.actual.dtype)
        # Passing on a wrong NaN or infinity would only hide the later nodes' errors, or fail them.
        replaced = plan.case.use_cpu_result or output.report.stats.nonfinite_mismatches
        passed_on[name] = ideal[name] if replaced else output.actual
        yield name, output
        progress.begin("preparing its next node", plan.case.judging_time_s)


def _measure_error(
    node: CasePlan, tensors: Tensors, actual: Array, runner: KernelRunner, trace: Trace
) -> CheckedOutput:
    """Compares with the reference only for the statistics. No tolerance is derived and no cause sought."""
    target = node.outputs["out"]
    # Rules that ask for a working-precision reference must stay, since they decide how it is computed.
    if not all(rule.takes_working_reference for rule in target.rules):
        node = replace(node, outputs={"out": replace(target, rules=[NoCheck()])})
    with without_diagnosis():
        return check_outputs(node, tensors, {"out": actual}, runner, trace)["out"]
