"""Checks the outputs of `quantize`, each of which depends on the others."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ulpwatch.error_model.precision import Precision
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, check_output, is_diagnosing
from ulpwatch.ops import bind_op
from ulpwatch.ops.base import Op, ReferenceRequest
from ulpwatch.ops.movement import Cont
from ulpwatch.ops.quantisation import Quantisation
from ulpwatch.ops.quantize import Quantize
from ulpwatch.plan import Operand, Plan
from ulpwatch.reference import compute_reference
from ulpwatch.tensors.dtypes import DTYPES, Tensors, dtype_of
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.rounding import keep_subnormals

# These need an unrounded reference. On values of a few bits they fit almost any small error.
_FITTED_CAUSES = ("rounding", "low_precision", "offset")


def by_output_name(op: Op, actuals: Mapping[str, object]) -> Mapping[str, object]:
    """Names the members of a quantiser's tuple, whether it is still whole or already numbered."""
    whole = actuals.get("out")
    members = {str(n): x for n, x in enumerate(whole)} if isinstance(whole, tuple) else actuals
    names = {"0": "out", "1": "scale", "2": "zero"}
    return {names.get(key, key): x for key, x in members.items()} if isinstance(op, Quantize) else actuals


def check_op_outputs(plan: Plan, actuals: Tensors, inputs: Tensors) -> CheckedOutputs:
    """Judges each output of a plan against its op."""
    bound_op = plan.main.bound_op
    if bound_op is None or not isinstance(bound_op.op, Quantize):
        return {
            name: check_output(plan, output, actuals[name], inputs) for name, output in plan.outputs.items()
        }
    outputs = {name: bound_op.op.decoded(name, actuals[name], inputs["x"].shape) for name in plan.outputs}
    call = Quantisation(bound_op.op, inputs, outputs, DTYPES.get(bound_op.precision.intermediates or ""))
    with np.errstate(all="ignore"), keep_subnormals():
        checked = {name: _check(plan, call, name, actuals) for name in plan.outputs}
    if skipped := int(np.count_nonzero(~call.judged)):
        message = (
            f"{skipped:,} of {call.judged.size:,} blocks hold a NaN or an infinity, and were not judged."
        )
        checked["out"] = checked["out"]._replace(
            report=checked["out"].report.with_warning("unchecked", message)
        )
    return checked


def _check(plan: Plan, call: Quantisation, name: str, stored: Tensors) -> CheckedOutput:
    actual, expected = call.outputs[name], call.expected(name)
    output = replace(plan.outputs[name], operand=Operand.of(actual))
    # The output must be a copy of the nearest right answer, so the rules are bound as they are for a copy.
    copy = bind_op(Cont(), {"x": TensorType.of(expected)}, Precision())
    request = ReferenceRequest(dtype_of(actual), {}, copy.precision)
    reference = compute_reference(copy, {"x": expected}, output.rules, request)
    checked = check_output(plan, output, actual, {}, reference)
    if not (checked.report.failed and is_diagnosing()):
        return checked
    # Imported here, so that a passing check does not pay for it.
    from ulpwatch.diagnose.findings import unknown_cause
    from ulpwatch.diagnose.op_causes.quantiser import find_quantiser_cause

    found = find_quantiser_cause(call, name, expected, stored[name])
    general = [x for x in checked.report.findings if x.cause not in _FITTED_CAUSES]
    findings = [found] if found else general or [unknown_cause(checked.report)]
    return checked._replace(report=replace(checked.report, findings=findings))
