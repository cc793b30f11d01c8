"""Graphs and groups, whose members are planned as cases of their own."""

from dataclasses import replace

from ulpwatch.cases.calls import with_calls, with_group_call
from ulpwatch.cases.operands import Describe
from ulpwatch.cases.schema import Input
from ulpwatch.cases.single import Plan, plan_inputs, plan_single
from ulpwatch.cases.sweep import Point
from ulpwatch.errors import InputError, unknown, within


def plan_graph(point: Point, describe: Describe) -> Plan:
    """In a node's case, an input's `tensor` is the name of the case's input or of an earlier node."""
    case, plan = point.case, plan_inputs(point, None, describe)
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
            own = {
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
                case=case.model_copy(update=own),
                params=node.params,
                hard_values=None,
                dtype=plan.dtype.name,
            )
            members[node.name] = with_calls(plan_single(member, types.get))
        output = members[node.name].main.operand
        types[node.name], strides[node.name] = output.type, list(output.layout.strides)
    return replace(plan, members=members)


def plan_group(point: Point, describe: Describe) -> Plan:
    case = point.case
    members: dict[str, Plan] = {}
    for number, entry in enumerate(case.group or []):
        own = {
            "group": None,
            "inputs": {**case.inputs, **entry.inputs},
            "actual": entry.actual or case.actual,
        }
        member = replace(
            point,
            case=case.model_copy(update=own),
            dims={**point.dims, **entry.dims},
            params={**point.params, **entry.params},
            dtype=members["0"].dtype.name if members else point.dtype,
            scope=f"_{number}",
        )
        with within(f"group[{number}]"):
            members[str(number)] = plan_single(member, describe)
    return with_group_call(Plan(point, members["0"].dtype, {}, members=members))
