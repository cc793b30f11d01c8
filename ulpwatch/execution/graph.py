"""Runs a graph node by node.

A node is judged on the inputs that it really got, so it is never blamed for an earlier node's error.
"""

from collections.abc import Iterator
from dataclasses import replace

from ulpwatch.cases.plan import Plan
from ulpwatch.errors import InputError, NoVerdictError, UnsupportedError
from ulpwatch.execution.assess import Assessed, announce_failures, undiagnosed
from ulpwatch.execution.inputs import make_tensors
from ulpwatch.execution.kernels.runner import KernelRunner, Trace
from ulpwatch.execution.launch import judge_outputs, log_elements, run_problems
from ulpwatch.progress import progress
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.tensors.dtypes import Array, Tensors
from ulpwatch.tensors.rounding import round_to


def run_graph(plan: Plan, inputs: Tensors, runner: KernelRunner, trace: Trace) -> dict[str, Assessed]:
    nodes: dict[str, Assessed] = {}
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
    plan: Plan, inputs: Tensors, runner: KernelRunner, trace: Trace
) -> Iterator[tuple[str, Assessed]]:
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


def _measured(node: Plan, tensors: Tensors, actual: Array, runner: KernelRunner, trace: Trace) -> Assessed:
    """For the statistics and the reference only, so no allowance is derived and no failure explained."""
    target = node.outputs["out"]
    # Such rules choose the reference.
    if not all(rule.takes_working_reference for rule in target.rules):
        node = replace(node, outputs={"out": replace(target, rules=[NoCheck()])})
    with undiagnosed():
        return judge_outputs(node, tensors, {"out": actual}, runner, trace)["out"]
