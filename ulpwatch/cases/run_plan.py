"""Checks each point in full without making its tensors, so that bad input is refused before anything runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ulpwatch.cases.labels import checks_digest, route_of
from ulpwatch.cases.operands import Describe, Operand
from ulpwatch.cases.plan import Plan, plan_graph, plan_group, plan_single, with_calls
from ulpwatch.cases.reported import ReportedCase, check_evidence
from ulpwatch.cases.run_size import measure_run
from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import Point, sweep
from ulpwatch.errors import InputError, within
from ulpwatch.limits import MAX_ELEMENTS_PER_RESULT, MAX_NAME_LENGTH
from ulpwatch.tensors.dtypes import DType


class Planned(NamedTuple):
    """What is kept of a point's plan until it runs. A run's whole plans would take far more memory."""

    point: Point
    dtype: DType
    checks_digest: str


def plan_run(cases: Sequence[Case | ReportedCase], describe: Describe) -> list[Planned]:
    """A case that was judged elsewhere is checked too, but needs no plan."""
    if not cases:
        raise InputError("a run needs at least one case", "cases")
    measure_run(cases)
    points = _sweep_run(cases)
    check_evidence(cases)
    planned: dict[str, Planned] = {}
    # One point of each case comes first, so that a plain mistake does not wait behind a long sweep.
    for number, point in [*dict(reversed(points)).items()][::-1] + points:
        if point.name in planned:
            continue
        with within(f"cases[{number}]"):
            try:
                plan = _within_memory(plan_point(point, describe))
            except InputError as error:
                error.message += f" (in {point.name})"
                raise
        planned[point.name] = Planned(point, plan.dtype, checks_digest(plan))
    return [planned[point.name] for _, point in points]


def all_operands(plan: Plan) -> list[Operand]:
    """A worker holds all the tensors of a group or a graph at once."""
    problems = list(plan.members.values()) if plan.case.group else [plan]
    operands = [each for problem in problems for each in (*problem.inputs.values(), *problem.given.values())]
    operands += [
        target.operand for each in (plan, *plan.members.values()) for target in each.outputs.values()
    ]
    return operands


def _within_memory(plan: Plan) -> Plan:
    if (total := sum(math.prod(each.type.shape) for each in all_operands(plan))) > MAX_ELEMENTS_PER_RESULT:
        raise InputError(
            f"its tensors have {total:,} elements in all; the limit is {MAX_ELEMENTS_PER_RESULT:,}"
        )
    return plan


def _sweep_run(cases: Sequence[Case | ReportedCase]) -> list[tuple[int, Point]]:
    """Every point, with the number of its case."""
    points: list[tuple[int, Point]] = []
    names: set[str] = set()
    for number, case in enumerate(cases):
        with within(f"cases[{number}]"):
            if isinstance(case, ReportedCase):
                _claim(case.name, names)
                continue
            for point in sweep(case):
                _claim(point.name, names)
                points.append((number, point))
    return points


def _claim(name: str, taken: set[str]) -> None:
    if len(name) > 2 * MAX_NAME_LENGTH:
        raise InputError(f"a swept name has at most {2 * MAX_NAME_LENGTH} characters", "name")
    if name in taken:
        raise InputError(f"duplicate name {name!r}; names must be unique within a run", "name")
    taken.add(name)


def plan_point(point: Point, describe: Describe) -> Plan:
    route_of(point.case)
    if point.case.nodes:
        return plan_graph(point, describe)
    if point.case.group:
        return plan_group(point, describe)
    return with_calls(plan_single(point, describe))
