"""The one way a case travels: inputs, guarded buffers, kernel, reference, scan, checks, findings, report."""

import errno
from collections.abc import Callable
from dataclasses import replace

from ulpwatch.cases.plan import Plan
from ulpwatch.cases.run_plan import all_operands
from ulpwatch.errors import InputError, NoVerdictError, UnsupportedError
from ulpwatch.execution.assess import Assessed, on_failure
from ulpwatch.execution.graph import run_graph
from ulpwatch.execution.inputs import Fetch, make_tensors
from ulpwatch.execution.kernels.runner import KernelRunner
from ulpwatch.execution.launch import Judged, log_elements, run_problems
from ulpwatch.execution.result import Outcome
from ulpwatch.execution.shrink import shrink_case
from ulpwatch.host_memory import OomKillError, oom_kills, total_bytes
from ulpwatch.progress import progress
from ulpwatch.report.model import Report
from ulpwatch.tensors.dtypes import Tensors
from ulpwatch.tensors.identity import tensor_id

# Reading the cgroups' limits takes too long to do for every small case.
_ALWAYS_FITS_BYTES = 2**26


def run_case(
    plan: Plan, fetch: Fetch, runner: KernelRunner, save: Callable[[Outcome], None] = lambda _: None
) -> Outcome:
    """Whatever the kernel does, this returns: with a report, or with the reason that there is none.

    Only a CaseProcess limits the time and memory of the rest, and answers for a MemoryError. `save` gets
    a failure as soon as it is known, so that it outlives a kill.
    """
    outcome, first_failure = Outcome(), None
    save = progress.untimed("storing its failure")(save)

    def save_first(output: Assessed) -> None:
        nonlocal first_failure
        if first_failure is None or first_failure is output.actual:
            first_failure = output.actual
            save(replace(outcome, report=output.report, outputs={"": output}))

    _check_fit(plan)
    with on_failure(save_first):
        _run_once(plan, fetch, runner, outcome)
    if plan.case.shrink and outcome.report is not None and outcome.report.failed:
        save(outcome)
        shrunk = shrink_case(plan, outcome.report, fetch, lambda x: _run_once(x, fetch, runner, Outcome()))
        outcome.report = replace(outcome.report, shrunk=shrunk)
    progress.begin("storing its result", timed=False)
    return outcome


def _check_fit(plan: Plan) -> None:
    """Ends a hopeless case before it takes any memory."""
    needed = sum(operand.type.nbytes for operand in all_operands(plan))
    if needed > _ALWAYS_FITS_BYTES and needed > (total := total_bytes()):
        raise MemoryError(f"its tensors alone take {needed >> 20:,} MiB, and there are {total >> 20:,} MiB")


def _run_once(plan: Plan, fetch: Fetch, runner: KernelRunner, outcome: Outcome) -> Outcome:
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


def problems_of(plan: Plan) -> list[Plan]:
    """The plans that make tensors of their own."""
    return list(plan.members.values()) if plan.case.group else [plan]


def _travel(plan: Plan, fetch: Fetch, runner: KernelRunner, outcome: Outcome) -> None:
    problems = [(problem, make_tensors(problem, fetch)) for problem in problems_of(plan)]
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
        judged = run_problems(plan, problems, runner, outcome.trace)
        members = {
            name: _file_outputs(name, *problem, outputs, outcome)
            for name, problem, outputs in zip(plan.members or [""], problems, judged, strict=True)
        }
    outcome.report = Report.gathered(members) if plan.members else members[""]
    outcome.outputs[""] = outcome.outputs[outcome.report.shows or ""]


def _file_outputs(member: str, plan: Plan, tensors: Tensors, judged: Judged, outcome: Outcome) -> Report:
    """Files each output under its part's name. Returns the first one's report, with the others as parts."""
    main, *further = judged
    for name, output in judged.items():
        part = member if name == main else f"{member}.{name}".lstrip(".")
        outcome.outputs[part] = output
        log_elements(plan, part or name, tensors, output, outcome.trace)
    return replace(judged[main].report, parts={name: judged[name].report for name in further})
