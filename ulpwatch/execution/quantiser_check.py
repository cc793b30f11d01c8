"""Checks the outputs of `quantize`, each of which depends on the others."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, check_output, is_diagnosing
from ulpwatch.ops import bind_op
from ulpwatch.ops.base import Op, ReferenceRequest
from ulpwatch.ops.movement import Cont
from ulpwatch.ops.quantisation import Quantisation
from ulpwatch.ops.quantize import Quantize
from ulpwatch.plan import Operand, Plan
from ulpwatch.reference import compute_whole
from ulpwatch.tensors.convert import as_field_array
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, Tensors, dtype_of
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.rounding import keep_subnormals

# These need an unrounded reference. On values of a few bits they fit almost any small error.
_FITTED_CAUSES = ("rounding", "low_precision", "offset")


class _Same(Cont):
    """A copy whose reference takes no memory of its own."""

    def reference(self, x: Tensors) -> Array:
        return x["x"]


def by_output_name(op: Op, actuals: Mapping[str, object]) -> Mapping[str, object]:
    """Names the members of a quantiser's tuple, whether it is still whole or already numbered."""
    if not isinstance(op, Quantize):
        return actuals
    whole = actuals.get("out")
    members = {str(n): x for n, x in enumerate(whole)} if isinstance(whole, tuple) else actuals
    names = {"0": "out", "1": "scale", "2": "zero"}
    if {"1", "2"} <= members.keys():
        # Zero points have the shape of the scales, and do not go with NVFP4's scales of one byte.
        scale, third = (as_field_array("actual", members[key]) for key in "12")
        if third.size == 1 and dtype_of(third) in FORMATS and (scale.size > 1 or scale.itemsize == 1):
            names["2"] = "tensor_scale"
    return {names.get(key, key): x for key, x in members.items()}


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
        gaps = {"hold a NaN or an infinity": ~call.judged, "are beyond the reach of their scale": call.lost}
    counts = [
        f"{np.count_nonzero(blocks):,} of {blocks.size:,} blocks {words}"
        for words, blocks in gaps.items()
        if blocks.any()
    ]
    if not counts or any(x.report.failed for x in checked.values()):
        return checked
    if not np.any(call.live & ~call.lost):
        raise InputError(f"{' and '.join(counts)}, so there is nothing to judge", "inputs.x")
    message = f"{' and '.join(counts)}, so the verdict says nothing of their values."
    report = checked["out"].report.with_warning("unchecked", message)
    return checked | {"out": checked["out"]._replace(report=report)}


def _check(plan: Plan, call: Quantisation, name: str, stored: Tensors) -> CheckedOutput:
    actual, expected = call.outputs[name], call.expected(name)
    output = replace(plan.outputs[name], operand=Operand.of(actual))
    # The output must be a copy of the nearest right answer, so the rules are bound as they are for a copy.
    copy = bind_op(_Same(), {"x": TensorType.of(expected)}, Precision())
    request = ReferenceRequest(dtype_of(actual), {}, copy.precision)
    reference = compute_whole(copy, {"x": expected}, output.rules, request)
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
