"""The steps of a case's trip: launching a kernel, and judging its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.guards import Flush
from ulpwatch.backends.runner import KernelRunner, Trace
from ulpwatch.cases.reference import run_reference
from ulpwatch.cases.single import Plan
from ulpwatch.cases.staging import modified_inputs, stage, with_guards
from ulpwatch.comparison.assess import Assessed, against_op, against_tensor
from ulpwatch.comparison.listing import element_log
from ulpwatch.comparison.solving import Solution
from ulpwatch.errors import NoVerdictError
from ulpwatch.tensors.dtypes import Array

Tensors = Mapping[str, Array]
# One plan's outputs, by name.
Judged = dict[str, Assessed]

_FLUSHES: dict[str, list[Flush]] = {
    "guard_page_front": ["front"],
    "guard_page_back": ["back"],
    "guard_page_all": ["front", "back"],
}
_SIDES = {"front": "start", "back": "end"}


@dataclass(frozen=True)
class Steps:
    runner: KernelRunner
    trace: Trace

    def run(self, plan: Plan, problems: Sequence[tuple[Plan, Tensors]]) -> list[Judged]:
        """One launch of the plan's kernel serves all the problems. Only a group has several."""
        if plan.case.kernel is None:
            return [self.judge(problem, tensors, {"out": tensors["actual"]}) for problem, tensors in problems]
        for flush in _FLUSHES.get(plan.case.bounds_check, [None]):
            try:
                judged = self._launch(plan, problems, flush)
            except NoVerdictError as error:
                if flush is None or error.kind != "crash":
                    raise
                hint = f"A guard page lay at each tensor's {_SIDES[flush]}: look for an access beyond it."
                raise NoVerdictError("crash", f"{error.message}\n{hint}") from None
            if not all(output.report.passed for outputs in judged for output in outputs.values()):
                break
        return judged

    def judge(self, plan: Plan, tensors: Tensors, actuals: Tensors) -> Judged:
        case, judged = plan.case, {}
        inputs = {name: tensors[name] for name in plan.inputs}
        if case.kernel and (operands := BACKENDS[case.kernel.backend].operands):
            inputs = operands(case.kernel.given(), case.op, inputs)
        own = run_reference(plan, case.reference, inputs, self.runner, self.trace) if case.reference else {}
        for name, target in plan.outputs.items():
            layout = target.operand.layout
            if target.problem:
                layouts = {**{role: operand.layout for role, operand in plan.inputs.items()}, "out": layout}
                judged[name] = against_op(actuals[name], layouts, target.problem, inputs, target.rules, case)
            else:
                aids = {"bound": tensors["bound"]} if "bound" in plan.given else {}
                solution = Solution(own[name] if own else tensors["expected"], target.rules, aids)
                judged[name] = against_tensor(actuals[name], layout, solution, case)
        return judged

    def log_elements(self, plan: Plan, title: str, tensors: Tensors, output: Assessed) -> None:
        if plan.case.log_differences and output.expected is not None:
            inputs = {name: tensors[name] for name in plan.inputs}
            text = element_log(
                output.report, output.actual, output.expected, inputs, plan.case.max_log_elements
            )
            self.trace.log.add(f"{title}:\n{text}\n".encode())

    def _launch(self, plan: Plan, problems: Sequence[tuple[Plan, Tensors]], flush: Flush) -> list[Judged]:
        staged = [(problem, tensors, stage(problem, tensors, flush)) for problem, tensors in problems]
        named = {
            name + problem.point.scope: x for problem, _, buffers in staged for name, x in buffers.items()
        }
        host = self.runner.host(plan.case.kernels[0].given(), plan.dtype.name, is_reference=False)
        wrote_outputs = host.launch(named, plan.calls["kernel"], plan.case.timeout_s, self.trace)
        results = []
        for problem, tensors, buffers in staged:
            judged = self.judge(problem, tensors, {name: buffers[name].tensor for name in problem.outputs})
            modified = modified_inputs(problem, tensors, buffers)
            for name, output in judged.items():
                report = replace(
                    output.report, modified_inputs=modified if name == next(iter(judged)) else []
                )
                judged[name] = output._replace(
                    report=with_guards(report, problem, name, buffers[name], wrote_outputs)
                )
            if any(output.report.wrote_astray for output in judged.values()):
                host.replace_process()
            results.append(judged)
        return results
