"""Checks a point in full without making its tensors, so that bad input is refused before anything runs."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from ulpwatch.cases.arguments import Argument, bind_arguments, integers_of
from ulpwatch.cases.operands import Describe, Operand, describe_upload, plan_input, plan_output
from ulpwatch.cases.schema import Case, Input
from ulpwatch.cases.sweep import Point, count_points, sweep
from ulpwatch.comparison.judge import check_comparable
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_RESULTS_PER_RUN
from ulpwatch.ops import parse_op, pose
from ulpwatch.ops.problem import Problem
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import Rule, Subject
from ulpwatch.tensors.dtypes import DTYPES, DType


@dataclass(frozen=True)
class Plan:
    point: Point
    dtype: DType
    inputs: dict[str, Operand]
    # Those of `actual`, `expected` and `bound` that the case brings.
    given: dict[str, Operand]
    output: Operand
    problem: Problem | None
    rules: list[Rule]
    arguments: list[Argument]
    scalars: Json

    @property
    def checks_digest(self) -> str:
        checks = [{"rule": rule.name, **rule.model_dump()} for rule in self.rules]
        return digest([checks, self.point.case.precision.model_dump(exclude_defaults=True)])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def plan_run(cases: Sequence[Case], describe: Describe) -> list[Plan]:
    plans: dict[str, Plan] = {}
    for number, point in sweep_run(cases):
        with within(f"cases[{number}]"):
            try:
                plans[point.name] = plan_point(point, describe)
            except InputError as error:
                error.message += f" (in {point.name})"
                raise
    return list(plans.values())


def sweep_run(cases: Sequence[Case]) -> list[tuple[int, Point]]:
    """Every point, with the number of its case."""
    if not cases:
        raise InputError("a run needs at least one case", "cases")
    points: dict[str, tuple[int, Point]] = {}
    for number, case in enumerate(cases):
        with within(f"cases[{number}]"):
            if (total := len(points) + count_points(case)) > MAX_RESULTS_PER_RUN:
                raise InputError(
                    f"the sweeps come to {total:,} results; the limit is {MAX_RESULTS_PER_RUN:,}"
                )
            for point in sweep(case):
                if point.name in points:
                    raise InputError(
                        f"duplicate name {point.name!r}; names must be unique within a run", "name"
                    )
                points[point.name] = number, point
    return list(points.values())


def plan_point(point: Point, describe: Describe) -> Plan:
    case = point.case
    op = parse_op(case.op, point.params) if case.op is not None else None
    if op and (clashes := point.dims.keys() & type(op).model_fields.keys()):
        raise InputError(f"this is a param of {op.name}; put it in `params`", f"dims.{min(clashes)}")
    names = {**integers_of(op.model_dump() if op else {}), **point.dims}
    first = (
        ("actual", case.actual) if op is None else (f"inputs.{op.inputs[0]}", case.inputs.get(op.inputs[0]))
    )
    with within(first[0]):
        dtype = DTYPES[point.dtype] if point.dtype else _own_dtype(first[1], describe)

    def planned(field: str, tensor: Input) -> Operand:
        with within(field):
            return plan_input(tensor, dtype, names, describe)

    inputs = {name: planned(f"inputs.{name}", tensor) for name, tensor in case.inputs.items()}
    given = {role: planned(role, tensor) for role, tensor in case.given_tensors.items()}
    problem = (
        pose(op, {name: operand.type for name, operand in inputs.items()}, case.precision) if op else None
    )
    scalars = {**(problem.op.scalars(problem.types) if problem else {}), **point.dims}
    arguments = []
    if case.kernel and problem:
        with within("output"):
            output = plan_output(case.output, dtype, problem, inputs, names)
        with within("kernel.args"):
            arguments = bind_arguments(case.kernel.args or [], {**inputs, "out": output}, scalars)
    else:
        output = given["actual"]
        _check_given(given, problem)
    rules = resolve_checks(case.checks, Subject(output.type.dtype, problem, has_bound="bound" in given))
    return Plan(point, dtype, inputs, given, output, problem, rules, arguments, scalars)


def _own_dtype(tensor: Input | None, describe: Describe) -> DType:
    """A case that states no dtype takes that of its first tensor."""
    if tensor and tensor.tensor:
        return describe_upload(tensor.tensor, describe).dtype
    return DTYPES[tensor.dtype if tensor and tensor.dtype else "float32"]


def _check_given(given: dict[str, Operand], problem: Problem | None) -> None:
    for role, operand in given.items():
        with within(role):
            if role != "actual":
                check_comparable(given["actual"].type, operand.type, role)
            elif problem:
                problem.check_output(operand.type)


def device_label(case: Case, run_device: str | None) -> str:
    """The stable name under which a result's history is followed."""
    return case.device or run_device or (case.kernel.backend if case.kernel else "external")
