"""Withholds a pass where `auto` would also accept zeros for a reference that is clearly not zero."""

from dataclasses import replace

import numpy as np

from ulpwatch.reference import OpCall, Reference, compute_reference
from ulpwatch.report.model import Report
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import (
    DTYPES,
    Array,
    DType,
    Index,
    dtype_of,
    format_of,
    is_integer,
    widen,
)
from ulpwatch.tensors.rounding import round_to

# A reference below this share of its usual size has cancelled, and zero is a fair answer.
_CANCELLED = 2.0**-10

_ADVICE = {
    "rounding": "Shorten the sum, or use and declare a wider accumulator.",
    "operands": "Shorten the sum, or use wider operands.",
}


def withhold_vacuous_pass(
    report: Report, reference: Reference, op_call: OpCall | None, index: Index | None
) -> Report:
    """Marks `auto` as unchecked, with the reason and advice, if its pass says nothing."""
    auto = next((check for check in report.checks if check.rule == "auto"), None)
    if auto is None or not report.passed or all(warning.code != "vacuous" for warning in report.warnings):
        return report
    with np.errstate(all="ignore"):
        size = _largest(reference.expected, reference.aux_tensors.get("noise.flush"))
        if size <= _nearly_zero(DTYPES[report.dtype]) or size <= _CANCELLED * _usual_size(
            reference, op_call, index
        ):
            return report
    terms = auto.details["terms"]
    source = max(terms, key=terms.get)
    advice = _ADVICE.get("rounding" if source == "drift" else source, "Use other inputs, or more precision.")
    reason = (
        f"An all-zero output would pass too, though the reference reaches {size:.3g}: in this precision a "
        f"correct kernel's error may be as large as the result. {advice}"
    )
    withheld = replace(auto, details={**auto.details, "unchecked": reason})
    return replace(report, checks=[withheld if check is auto else check for check in report.checks])


def _largest(reference: Array, flushed: Array | None = None) -> float:
    """The largest finite magnitude, less what a declared flush to zero may take."""
    largest = 0.0
    for block in ComparedTensors(
        reference, reference, {} if flushed is None else {"flush": flushed}
    ).blocks():
        sizes = np.abs(block.wide_expected) - 2 * block.aux_tensors.get("flush", 0.0)
        largest = float(np.max(sizes, where=np.isfinite(sizes), initial=largest))
    return largest


def _nearly_zero(dtype: DType) -> float:
    if is_integer(dtype):
        return 0.5
    underflow = format_of(DTYPES["float64" if format_of(dtype).bits == 64 else "float32"]).smallest_normal
    return max(underflow, 2 * format_of(dtype).smallest_subnormal)


def _usual_size(reference: Reference, op_call: OpCall | None, index: Index | None) -> float:
    """The output's size for inputs like these. Scaling each at random keeps them from cancelling exactly."""
    if op_call is None:
        return _largest(reference.aux_tensors.get("usual_size", np.zeros(1)))
    stream = np.random.default_rng(0)
    inputs = dict(op_call.inputs)
    for name, x in op_call.inputs.items():
        if not (is_integer(x.dtype) or name in op_call.bound_op.op.weighting_inputs):
            inputs[name] = round_to(widen(x) * stream.random(x.shape), dtype_of(x))
    request = replace(op_call.request, index=index and tuple(map(np.asarray, index)))
    return _largest(compute_reference(op_call.bound_op, inputs, [NoCheck()], request).expected)
