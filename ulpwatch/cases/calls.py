"""What a planned kernel is called with: the fields of `Call` that follow its buffers."""

from collections.abc import Mapping
from dataclasses import replace

from ulpwatch.backends import BACKENDS
from ulpwatch.cases.arguments import Argument, bind_arguments, integers_of
from ulpwatch.cases.kernel import Kernel
from ulpwatch.cases.operands import Operand
from ulpwatch.cases.single import Plan
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json


def with_calls(plan: Plan) -> Plan:
    calls = {}
    for role, kernel in {"kernel": plan.case.kernel, "reference": plan.case.reference}.items():
        if kernel:
            with within(f"{role}.args"):
                arguments = bind_arguments(kernel.args or [], plan.operands, plan.scalars)
            calls[role] = _call(plan, role, kernel, arguments, list(plan.outputs), plan.scalars)
    return replace(plan, calls=calls)


def with_group_call(plan: Plan) -> Plan:
    """One launch takes every problem: `a_0` is the first one's `a`, and `a[]` an array of each one's."""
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
    arg: float | str, members: list[Plan], operands: Mapping[str, Operand], scalars: Json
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
    plan: Plan, role: str, kernel: Kernel, arguments: list[Argument], outputs: list[str], scalars: Json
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
    }
