"""Checks tensors, or a kernel that can be called, against an op in this process."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ulpwatch.errors import InputError, within
from ulpwatch.execution.check import CheckedCall, CheckedOutputs
from ulpwatch.execution.placement import Options, on_device_first
from ulpwatch.execution.quantiser_check import by_output_name, check_op_outputs
from ulpwatch.ops import bind_op
from ulpwatch.ops.base import Op
from ulpwatch.plan import Operand, OutputPlan, Plan, bind_outputs
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext
from ulpwatch.tensors.convert import as_field_array
from ulpwatch.tensors.dtypes import Array, Tensors


def check_op(op: Op, inputs: Any, actual: object, options: Options) -> CheckedCall:
    """`actual` is the main output, or the outputs by name."""
    stays = options.stays_on_device(actual, inputs, op)
    tensors = op.with_float4_axes(inputs, named_tensors(inputs, stays))
    named = by_output_name(op, actual if isinstance(actual, Mapping) else {"out": actual})
    if "out" not in named:
        raise InputError("the main output must be there, as `out`", "actual")
    actuals = {name: as_field_array("actual", x, stays) for name, x in named.items()}
    checked = on_device_first(partial(_judged, op, options), actuals, tensors)
    return CheckedCall(checked, tensors, options.precision)


def check_op_kernel(
    op: Op, kernel: Callable[..., Any], inputs: object, params: object, options: Options
) -> CheckedCall:
    # Imported here, so that `verify` does not pay for it.
    from ulpwatch.execution.local_function import Arguments, call_kernel, with_modified_inputs

    arguments = Arguments.of(inputs, params, options, op)
    call = call_kernel(kernel, arguments)
    left = arguments.arrays | call.changed
    actuals = call.outputs or ({"out": left[op.destination]} if op.destination in left else {})
    tensors = op.with_float4_axes(arguments.given, arguments.arrays)
    checked = check_op(op, tensors, actuals, options._replace(precision=options.precision.on(call.hardware)))
    modified = [name for name in call.changed if name != op.destination]
    return checked._replace(outputs=with_modified_inputs(checked.outputs, modified))


def named_tensors(inputs: object, stays: bool = False) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise InputError('expected tensors by name, as in {"a": a, "b": b}', "inputs")
    return {name: as_field_array(f"inputs.{name}", tensor, stays) for name, tensor in inputs.items()}


def _judged(op: Op, options: Options, actuals: Tensors, inputs: Tensors) -> CheckedOutputs:
    operands = {name: Operand.of(tensor) for name, tensor in inputs.items()}
    main = bind_op(op, {name: operand.type for name, operand in operands.items()}, options.precision)
    with within("actual"):
        output_ops = bind_outputs(main, actuals)
    outputs = {}
    for name, bound_op in output_ops.items():
        operand = Operand.of(actuals[name])
        with within("actual"):
            bound_op.check_output(operand.type)
        rules = resolve_checks(options.checks, CheckContext(operand.type.dtype, bound_op))
        outputs[name] = OutputPlan(operand, bound_op, rules)
    plan = Plan(inputs=operands, outputs=outputs, selection=options.selection)
    return check_op_outputs(plan, actuals, inputs)
