"""Plans one point of a case: its tensors' types and layouts, its checks, and its kernel's arguments.

No tensor is made here, so a mistake in a case is refused before anything runs. The nodes of a graph and the
problems of a group are planned as cases of their own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ulpwatch.backends import BACKENDS
from ulpwatch.cases.operands import (
    Argument,
    DescribeTensor,
    bind_arguments,
    describe_upload,
    integers_of,
    plan_input,
    plan_output,
)
from ulpwatch.cases.schema import Case, Input, Kernel, Output, route_of
from ulpwatch.cases.sweep import Point
from ulpwatch.errors import InputError, unknown, within
from ulpwatch.inputs.generators import GENERATORS
from ulpwatch.inputs.tensile import check_pattern
from ulpwatch.inputs.tosa import check_tosa_input
from ulpwatch.jsonable import Json
from ulpwatch.kernel_calls import gradient_name
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.ops.base import BoundOp, Op
from ulpwatch.plan import Operand, OutputPlan, Plan, bind_outputs
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext
from ulpwatch.scan.judge import check_comparable
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, DType, is_complex, is_integer
from ulpwatch.tensors.layout import Layout

_RESERVED = ("out", "actual", "expected", "bound")


@dataclass(frozen=True, kw_only=True)
class CasePlan(Plan):
    """A plan that also says how to make a case's tensors and launch its kernel."""

    point: Point
    dtype: DType
    # Whichever of the tensors `actual`, `expected` and `bound` the case supplies.
    given: dict[str, Operand] = field(default_factory=dict)
    # The dims and params, which a kernel's arguments may name.
    scalars: Json = field(default_factory=dict)
    # What the `kernel` and the `reference` are called with.
    calls: dict[str, Json] = field(default_factory=dict)
    # A graph's nodes, or a group's problems.
    members: dict[str, "CasePlan"] = field(default_factory=dict)
    # With `backward`, the field of that name in `Call`.
    backward: Json | None = None

    @property
    def case(self) -> Case:
        return self.point.case

    @property
    def first_input(self) -> str:
        bound_op = self.main.bound_op if self.outputs else None
        return bound_op.op.inputs[0] if bound_op else next(iter(self.inputs), "")

    @property
    def problems(self) -> "list[CasePlan]":
        """The plans that make tensors of their own: a group's members, or else this one."""
        return list(self.members.values()) if self.case.group else [self]


def plan_point(point: Point, describe: DescribeTensor) -> CasePlan:
    """Raises InputError for anything in the point that could not run."""
    # Refuses a mix of backends that no one worker would take.
    route_of(point.case)
    if point.case.nodes:
        return _plan_graph(point, describe)
    if point.case.group:
        return _plan_group(point, describe)
    return _with_calls(_plan_single(point, describe))


def _plan_single(point: Point, describe: DescribeTensor) -> CasePlan:
    """Plans one op or reference: a plain case, a node of a graph, or a problem of a group."""
    case = point.case
    op = parse_op(case.op, point.params) if case.op is not None else None
    if op and (clashes := point.dims.keys() & type(op).model_fields.keys()):
        raise InputError(f"this is a param of {op.name}; put it in `params`", f"dims.{min(clashes)}")
    plan = _plan_inputs(point, op, describe)
    bound_op = bind_op(op, {name: x.type for name, x in plan.inputs.items()}, case.precision) if op else None
    params = bound_op.op.scalars(bound_op.types) if bound_op else _reference_params(point.params)
    plan = replace(plan, scalars={**params, **point.dims})
    uses_tosa = [name for name, given in case.inputs.items() if given.init == "tosa"]
    outputs = {}
    for name, (operand, alias, output_op) in _outputs(plan, bound_op):
        data_set = point.dims.get("data_set") if uses_tosa else None
        context = CheckContext(operand.type.dtype, output_op, "bound" in plan.given, data_set, case.traces)
        outputs[name] = OutputPlan(operand, output_op, resolve_checks(_checks(case), context), alias)
    plan = replace(plan, outputs=outputs)
    plan = _with_gradients(plan) if case.backward else plan
    if not case.kernel and plan.dtype not in [operand.type.dtype for operand in plan.operands.values()]:
        raise InputError(
            f"no tensor of this case is {plan.dtype.name}; an uploaded one keeps its own dtype", "dtype"
        )
    for name in uses_tosa:
        with within(f"inputs.{name}.init"):
            if bound_op is None or "data_set" not in point.dims:
                raise InputError("TOSA data needs an op, and the dim `data_set`, from 0 to 5")
            check_tosa_input(bound_op, name, plan.main.operand.type.dtype, point.dims["data_set"])
    return plan


def _with_gradients(plan: CasePlan) -> CasePlan:
    """Adds each output's upstream gradient as an input, and each input's gradient as an output."""

    def like(operand: Operand) -> Operand:
        return Operand(operand.type, Layout.row_major(operand.type.shape))

    floats = {name: x.operand for name, x in plan.outputs.items() if not is_integer(x.operand.type.dtype)}
    upstream = {gradient_name(name): like(operand) for name, operand in floats.items()}
    leaves = [
        name for name, x in plan.inputs.items() if not is_integer(x.type.dtype) and name not in upstream
    ]
    if not floats or not leaves:
        raise InputError("a backward pass needs a floating-point input and output", "backward")
    for name in upstream.keys() & plan.inputs.keys():
        if plan.inputs[name].type != upstream[name].type:
            raise InputError(
                f"an upstream gradient is like its output, {upstream[name].type}", f"inputs.{name}"
            )
    gradients = {}
    for name in leaves:
        if gradient_name(name) in plan.operands:
            raise InputError(f"the gradient of {name} needs the name {gradient_name(name)}", "backward")
        context = CheckContext(plan.inputs[name].type.dtype, traced=True)
        rules = resolve_checks(_checks(plan.case), context)
        gradients[gradient_name(name)] = OutputPlan(like(plan.inputs[name]), None, rules)
    backward = {"of": leaves, "outputs": list(floats), "layout": "contiguous"}
    inputs = plan.inputs | {name: x for name, x in upstream.items() if name not in plan.inputs}
    return replace(plan, inputs=inputs, outputs=plan.outputs | gradients, backward=backward)


def _plan_inputs(point: Point, op: Op | None, describe: DescribeTensor) -> CasePlan:
    """A plan that has the inputs and the given tensors, but no outputs yet."""
    case = point.case
    names = {**integers_of(op.model_dump() if op else point.params), **point.dims}
    dtype = DTYPES[point.dtype] if point.dtype else _default_dtype(case, op, describe)

    def planned(place: str, tensor: Input, default: DType) -> Operand:
        with within(place):
            operand = plan_input(tensor, default, names, describe)
            with within("init"):
                check_pattern(tensor.init or "", operand.type.dtype)
        return operand

    inputs = {}
    for name, tensor in case.inputs.items():
        if name in _RESERVED or name in (case.outputs or ()) or (not op and name in point.params):
            raise InputError("this name is taken; give the input another", f"inputs.{name}")
        inputs[name] = planned(
            f"inputs.{name}", tensor, DTYPES["int32"] if op and name in op.index_inputs else dtype
        )
    for role, tensor in case.given_tensors.items():
        if tensor.generated:
            raise InputError("give this tensor's `values`, or an uploaded `tensor`", role)
    # Literal `expected` and `bound` values are read at full width, so they keep all their digits.
    wide = dtype if is_integer(dtype) else DTYPES["complex128" if is_complex(dtype) else "float64"]
    given = {
        role: planned(role, x, dtype if role == "actual" else wide) for role, x in case.given_tensors.items()
    }
    if point.hard_values:
        first = op.inputs[0] if op else next(iter(inputs), "")
        is_random = (
            first in inputs
            and case.inputs[first].generated
            and case.inputs[first].init in (None, *GENERATORS)
        )
        if not is_random or inputs[first].type.dtype not in FORMATS:
            raise InputError("hard values need a first input of real floats that is generated", "hard_values")
    return CasePlan(point=point, selection=case, dtype=dtype, inputs=inputs, given=given)


def _checks(case: Case) -> list[Json] | None:
    """The case's checks. With an untraced reference, NaN may be the answer, so by default it matches NaN."""
    if case.checks is not None or case.reference is None or case.traces:
        return case.checks
    return [{"rule": "allclose", "equal_nan": True}]


def _default_dtype(case: Case, op: Op | None, describe: DescribeTensor) -> DType:
    """The dtype of a case that states none: that of its first tensor."""
    # With no op to say which inputs are indices, integer inputs beside others are assumed to be.
    values = [name for name, x in case.inputs.items() if not (x.dtype and is_integer(DTYPES[x.dtype]))]
    name = op.inputs[0] if op else next(iter(values or case.inputs), "")
    place, tensor = (f"inputs.{name}", case.inputs[name]) if name in case.inputs else ("actual", case.actual)
    if tensor and tensor.tensor:
        with within(place):
            return describe_upload(tensor.tensor, describe).dtype
    return DTYPES[tensor.dtype if tensor and tensor.dtype else "float32"]


def _reference_params(params: Json) -> Json:
    """The params of a case with its own reference, which no op's schema checks."""
    for name, value in params.items():
        if not name.isidentifier() or not isinstance(value, int | float | str) or value != value:
            raise InputError("a reference's param is a named number, boolean or text", f"params.{name!a}")
    return params


def _outputs(
    plan: CasePlan, bound_op: BoundOp | None
) -> Iterator[tuple[str, tuple[Operand, str | None, BoundOp | None]]]:
    """Each output's name, with its operand, the input that it aliases, and its op."""
    case = plan.case
    if not case.kernel:
        _check_given(plan.given, bound_op)
        yield "out", (plan.given["actual"], None, bound_op)
        return
    declared = case.outputs or {"out": case.output}
    with within("outputs"):
        output_ops = bind_outputs(bound_op, declared) if bound_op else dict.fromkeys(declared)
    for name, output_op in output_ops.items():
        output = _in_place_by_default(declared.get(name, Output()), output_op)
        with within(f"outputs.{name}" if case.outputs else "output"):
            operand = plan_output(output, plan.dtype, output_op, plan.inputs, integers_of(plan.scalars))
            if "bound" in plan.given:
                check_comparable(operand.type, plan.given["bound"].type, "bound")
        yield name, (operand, output.alias, output_op)


def _in_place_by_default(output: Output, bound_op: BoundOp | None) -> Output:
    """An op that changes only part of its destination works in place, unless the case lays out a copy."""
    if bound_op is None or output.alias or output.row_pad or output.strides is not None:
        return output
    return output.model_copy(update={"alias": bound_op.op.destination})


def _check_given(given: dict[str, Operand], bound_op: BoundOp | None) -> None:
    for role, operand in given.items():
        with within(role):
            if role != "actual":
                check_comparable(given["actual"].type, operand.type, role)
            elif bound_op:
                bound_op.check_output(operand.type)


def _with_calls(plan: CasePlan) -> CasePlan:
    """Adds what the kernel and the reference are called with: every field of `Call` but its buffers."""
    calls = {}
    for role, kernel in {"kernel": plan.case.kernel, "reference": plan.case.reference}.items():
        if kernel:
            with within(f"{role}.args"):
                arguments = bind_arguments(kernel.args or [], plan.operands, plan.scalars)
            calls[role] = _call(plan, role, kernel, arguments, list(plan.outputs), plan.scalars)
    return replace(plan, calls=calls)


def _with_group_call(plan: CasePlan) -> CasePlan:
    """Adds a group's one call. In `args`, `a_0` is the first problem's `a`, and `a[]` is an array of all."""
    kernel = plan.case.kernel
    if kernel is None:
        return plan
    members = list(plan.members.values())
    operands = {name + m.point.scope: operand for m in members for name, operand in m.operands.items()}
    scalars = {name + m.point.scope: value for m in members for name, value in m.scalars.items()}
    scalars |= {
        name: value
        for name, value in members[0].scalars.items()
        if all(m.scalars.get(name) == value for m in members)
    }
    scalars["problems"] = len(members)
    arguments = []
    for number, arg in enumerate(kernel.args or []):
        try:
            arguments.append(_group_argument(arg, members, operands, scalars))
        except InputError as error:
            raise InputError(error.message, f"kernel.args[{number}]") from None
    outputs = [name + member.point.scope for member in members for name in member.outputs]
    return replace(plan, calls={"kernel": _call(plan, "kernel", kernel, arguments, outputs, scalars)})


def _group_argument(
    arg: float | str, members: list[CasePlan], operands: Mapping[str, Operand], scalars: Json
) -> Argument:
    if not str(arg).endswith("[]"):
        return bind_arguments([arg], operands, scalars)[0]
    each = [
        bind_arguments([str(arg).removesuffix("[]")], member.operands, member.scalars)[0]
        for member in members
    ]
    kind = each[0][0]
    values = [
        value + m.point.scope if kind == "pointer" else value
        for (_, value), m in zip(each, members, strict=True)
    ]
    return f"{kind}[]", values


def _call(
    plan: CasePlan, role: str, kernel: Kernel, arguments: list[Argument], outputs: list[str], scalars: Json
) -> Json:
    if (
        role == "kernel"
        and plan.case.bounds_check.startswith("guard_page")
        and not BACKENDS[kernel.backend].in_host_memory
    ):
        raise InputError(
            f"guard pages need host memory, which {kernel.backend} kernels do not work on", "bounds_check"
        )
    with within(role):
        sizes = kernel.launch_sizes(integers_of(scalars))
    return {
        "outputs": outputs,
        "arguments": arguments,
        "scalars": scalars,
        "op": plan.case.op,
        "sizes": sizes,
        "is_reference": role == "reference",
        "backward": plan.backward,
    }


def _plan_graph(point: Point, describe: DescribeTensor) -> CasePlan:
    """Plans each node as a case whose inputs' `tensor` names an input of the graph or an earlier node."""
    case, plan = point.case, _plan_inputs(point, None, describe)
    if tosa := [name for name, given in case.inputs.items() if given.init == "tosa"]:
        raise InputError("TOSA data is defined for one op, not for a graph", f"inputs.{tosa[0]}.init")
    types = {name: operand.type for name, operand in plan.inputs.items()}
    strides = {name: given.strides for name, given in case.inputs.items()}
    members = {}
    for number, node in enumerate(case.nodes or []):
        with within(f"nodes[{number}]"):
            if node.name in types:
                raise InputError("an input or an earlier node has this name", "name")
            for role, source in node.inputs.items():
                if source not in types:
                    raise InputError(unknown("input or earlier node", source, types), f"inputs.{role}")
            overrides = {
                "nodes": None,
                "inputs": {
                    role: Input.model_construct(tensor=source, strides=strides.get(source))
                    for role, source in node.inputs.items()
                },
                **{key: getattr(node, key) for key in ("op", "reference", "output", "kernel")},
                **{
                    key: value for key in ("checks", "precision") if (value := getattr(node, key)) is not None
                },
            }
            member = replace(
                point,
                case=case.model_copy(update=overrides),
                params=node.params,
                hard_values=None,
                dtype=plan.dtype.name,
            )
            members[node.name] = _with_calls(_plan_single(member, types.get))
        output = members[node.name].main.operand
        types[node.name], strides[node.name] = output.type, list(output.layout.strides)
    return replace(plan, members=members)


def _plan_group(point: Point, describe: DescribeTensor) -> CasePlan:
    case = point.case
    members: dict[str, CasePlan] = {}
    for number, entry in enumerate(case.group or []):
        overrides = {
            "group": None,
            "inputs": {**case.inputs, **entry.inputs},
            "actual": entry.actual or case.actual,
        }
        member = replace(
            point,
            case=case.model_copy(update=overrides),
            dims={**point.dims, **entry.dims},
            params={**point.params, **entry.params},
            dtype=members["0"].dtype.name if members else point.dtype,
            scope=f"_{number}",
        )
        with within(f"group[{number}]"):
            members[str(number)] = _plan_single(member, describe)
    return _with_group_call(
        CasePlan(point=point, selection=case, dtype=members["0"].dtype, inputs={}, members=members)
    )


def all_operands(plan: CasePlan) -> list[Operand]:
    """Every tensor of a plan and its members. A worker holds them all at once."""
    operands = [
        each for problem in plan.problems for each in (*problem.inputs.values(), *problem.given.values())
    ]
    operands += [
        target.operand for each in (plan, *plan.members.values()) for target in each.outputs.values()
    ]
    return operands
