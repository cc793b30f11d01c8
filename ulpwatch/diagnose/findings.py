"""From a failed comparison to its findings, likeliest first. docs/explanation/diagnosis.md has the order."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from ulpwatch.diagnose.causes import positions, values
from ulpwatch.diagnose.causes.misplaced import find_mirrored, find_misplaced
from ulpwatch.diagnose.causes.packing import find_repacked
from ulpwatch.diagnose.causes.positions import ErrorMask
from ulpwatch.diagnose.causes.values import value_hypotheses
from ulpwatch.diagnose.failure import Elements, Failure
from ulpwatch.diagnose.hypothesis import Hypothesis, description_length, explains, likeliest, loses_to
from ulpwatch.diagnose.op_causes.families import family_of, op_hypotheses, other_function
from ulpwatch.diagnose.op_causes.intermediates import find_overflow, narrowed_intermediates
from ulpwatch.diagnose.op_causes.overruns import low_rank_errors, unknown_terms
from ulpwatch.diagnose.op_causes.precision import PrecisionAnalysis
from ulpwatch.diagnose.op_causes.scales import scale_hypotheses
from ulpwatch.diagnose.op_slice import OpSlice, OpWithInputs, slice_op
from ulpwatch.diagnose.wording import counted, finding, format_number
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.base import Op
from ulpwatch.ops.normalisation import Softmax
from ulpwatch.ops.rope import Rope
from ulpwatch.reference import OpCall
from ulpwatch.report.model import Finding, Report
from ulpwatch.tensors.dtypes import is_complex

Pattern = Callable[[ErrorMask], Finding | None]
# Searches a function for the change that reproduces these elements of its output.
Explain = Callable[[Elements], Hypothesis | None]

_ELEMENTS_FITTED = 2**14
_PATTERNS: tuple[Pattern, ...] = (
    positions.find_tail,
    positions.find_edge,
    positions.find_periodic,
    positions.find_tile,
    positions.find_sparse,
)


def diagnose(failure: Failure, op_call: OpCall | None, explain: Explain | None = None) -> list[Finding]:
    """The findings for a failure, of which there is at least one. `op_call` is None if there was no op."""
    if not failure.actual.size:
        return [Finding("unknown", "The tensors are empty, so there is no error to explain.")]
    with np.errstate(all="ignore"):
        if repacked := find_repacked(failure):
            return [repacked]
        found = _ranked_findings(failure, _analyse_op(failure, op_call), explain)
        if not any(found) and failure.rules and "noise" not in failure.reference.aux_tensors:
            # A rule that is too tight also rejects correct elements, which hide the fault's own.
            found = _ranked_findings(replace(failure, only_gross=True), None, None)
    return [entry for entry in found if entry] or [unknown_cause(failure.report)]


def _ranked_findings(
    failure: Failure, analysis: PrecisionAnalysis | None, explain: Explain | None
) -> list[Finding | None]:
    """Tries overflow, then hypotheses that reproduce the output, then patterns, then narrow arithmetic."""
    elements = failure.elements
    if analysis and (bits := analysis.other_bits()):
        return [bits]
    overflow = analysis and find_overflow(analysis.op_slice, analysis.intermediates)
    nonfinite = values.find_nonfinite(failure, overflow.reason if overflow else "")
    if overflow and overflow.alone:
        zeros = values.find_zeros(failure, overflow.reason) if overflow.everywhere else None
        return [nonfinite or zeros or overflow.finding]
    if computed := _best_hypothesis(failure, analysis, explain) or (
        analysis and _other_axis(analysis.op_slice)
    ):
        # A hypothesis explains the values, so any pattern in the errors' positions only reflects the data.
        only_nonfinite = not np.isfinite(elements.actual[elements.wrong]).any()
        cut = analysis.cut_by_unit() if analysis and computed.cause in ("scaled", "offset") else None
        return [nonfinite, computed] if only_nonfinite else [cut, computed, nonfinite]
    observed = _observed_causes(failure, nonfinite, analysis.op_slice.op if analysis else None)
    causes = {found.cause for found in observed if found}
    if explain and causes == {"tile"} and _resembles_widely(elements):
        # A function's masks and loops shape its errors, so a wrong formula too may spare whole blocks.
        return [unknown_cause(failure.report), *observed]
    # A narrow accumulator may spoil only the few sums that grow large.
    if analysis and causes <= {"nonfinite", "tile", "sparse"} and (narrow := analysis.emulated()):
        return [nonfinite, narrow]
    if causes or analysis is None:
        return observed
    if blocks := low_rank_errors(analysis.op_slice):
        # Rounding errors do not have a low rank, so narrow arithmetic is ruled out.
        return [unknown_terms(analysis.op_slice, blocks)]
    return [analysis.by_size() or other_function(analysis.op_slice)]


def _resembles_widely(elements: Elements) -> bool:
    """Whether many elements are wrong, and yet follow the reference as no misplaced or stale value would."""
    wrong = elements.wrong & elements.block.finite
    return bool(
        wrong.mean() > 1 / 4 and np.corrcoef(elements.actual[wrong], elements.reference[wrong])[0, 1] > 0.3
    )


def _other_axis(op_slice: OpSlice) -> Finding | None:
    """Tries softmax along each other axis. That needs other rows, and so a slice of its own."""
    op, inputs = op_slice.whole
    if not isinstance(op, Softmax) or _is_uninformative(op_slice.elements):
        return None
    for axis in set(range(inputs["x"].ndim)) - {op.axis % inputs["x"].ndim}:
        if other := slice_op(op_slice.failure, OpWithInputs(Softmax(axis=axis), inputs)):
            clause = f"the output matches axis = {axis}, not {op.axis}"
            if explains(other.elements, Hypothesis("formula", clause, other.predict())):
                return finding("formula", clause, other.sample_size)
    return None


def _is_real(failure: Failure) -> bool:
    return failure.actual.dtype.kind not in "bc"


def _analyse_op(failure: Failure, op_call: OpCall | None) -> PrecisionAnalysis | None:
    if op_call is None or not _is_real(failure) or any(is_complex(x.dtype) for x in op_call.inputs.values()):
        return None
    op_slice = slice_op(failure, OpWithInputs(op_call.bound_op.op, op_call.inputs))
    # A slice that has none of the wrong elements cannot say what is wrong with them.
    if (
        op_slice is None
        or not len(op_slice.elements)
        or op_slice.elements.wrong.any() < failure.elements.wrong.any()
    ):
        return None
    return PrecisionAnalysis(op_slice, family_of(op_slice), op_call)


def _best_hypothesis(
    failure: Failure, analysis: PrecisionAnalysis | None, explain: Explain | None
) -> Finding | None:
    """The likeliest hypothesis that reproduces the output, wrong and right elements alike."""
    if not _is_real(failure):
        return None
    elements = failure.elements.take(failure.elements.balanced_subset(_ELEMENTS_FITTED))
    best = likeliest(elements, value_hypotheses(elements))
    if explain and not _is_uninformative(elements) and (mutated := explain(elements)):
        best = mutated if _beats(elements, mutated, best) else best
    if analysis and not _is_uninformative(analysis.op_slice.elements):
        op_slice = analysis.op_slice
        narrow = chain(analysis.operands, narrowed_intermediates(op_slice, analysis.intermediates))
        faults = chain(
            op_hypotheses(op_slice, analysis.family), scale_hypotheses(op_slice, analysis.op_call.stored)
        )
        of_op = likeliest(op_slice.elements, chain(faults, narrow))
        # A narrow sum that stops growing leaves what looks like a factor, or like lost terms.
        if any(found and found.cause in ("scaled", "offset", "missing_term") for found in (best, of_op)):
            of_op = likeliest(op_slice.elements, chain([of_op] if of_op else [], analysis.accumulators))
        if of_op and _beats(op_slice.elements, of_op, best):
            best, elements = of_op, op_slice.elements
            if len(elements) > 1 and of_op.cause.endswith("_term") and not np.ptp(elements.reference):
                best = of_op._replace(
                    clause=f"{of_op.clause}, though on constant data other faults give the same"
                )
        if best and best.cause == "low_precision":
            return analysis.confirmed(best.clause)
    # Many mistakes would give nothing but zeros, so such an output singles out none of them.
    if best and best.cause != "flush_to_zero" and not elements.actual.any():
        return None
    sample_size = None if len(elements) == failure.actual.size else len(elements)
    return best and finding(best.cause, best.clause, sample_size)


def _beats(elements: Elements, of_op: Hypothesis, best: Hypothesis | None) -> bool:
    """Whether the op's hypothesis beats `best`, whose kind is refitted to these elements for a fair test."""
    if best is None or of_op.yields_to is not None:
        return best is None or loses_to(best, of_op)
    rivals = (rival for rival in value_hypotheses(elements) if rival.cause == best.cause)
    return all(description_length(elements, of_op) < description_length(elements, rival) for rival in rivals)


def _is_uninformative(elements: Elements) -> bool:
    """Whether the output is all non-finite, or wrongly constant. Many mistakes would give that."""
    return bool(
        not np.isfinite(elements.actual).any() or np.ptp(elements.actual) == 0 != np.ptp(elements.reference)
    )


def _observed_causes(failure: Failure, nonfinite: Finding | None, op: Op | None) -> list[Finding | None]:
    """Where the wrong elements are, what they hold, and where that came from."""
    pattern, place = _spatial_pattern(failure)
    # Whatever their fault, rope leaves the first token right, and causal attention the first query.
    first = (
        None
        if place
        else positions.find_all_but_first(
            failure, thin=op is not None and not isinstance(op, Rope | Attention)
        )
    )
    if zeros := values.find_zeros(failure):
        elements = failure.elements
        if not elements.actual.any() or np.mean(elements.reference == 0) > 0.5:
            # The errors then only show where the reference is not zero.
            return [nonfinite, zeros, first]
        # A block only says where the zeros are, but a partial tile, a period or a race says why.
        says_why = pattern in (positions.find_tail, positions.find_periodic, positions.find_sparse)
        return [nonfinite, place, zeros] if says_why else [nonfinite, zeros, place or first]
    if reflected := find_mirrored(failure):
        return [nonfinite, reflected]
    if move := find_misplaced(failure):
        return [nonfinite, move, place] if move.cause == "transposed" else [nonfinite, place, move]
    return [nonfinite, place or first]


def _spatial_pattern(failure: Failure) -> tuple[Pattern | None, Finding | None]:
    for mask in ErrorMask.candidates(failure):
        for pattern in _PATTERNS if mask.share(mask.flagged) < 0.9 else ():
            if found := pattern(mask):
                return pattern, found
    return None, None


def unknown_cause(report: Report) -> Finding:
    rejected = max(check.failures or 0 for check in report.checks)
    total = counted(report.stats.count, "element")
    facts = f"{rejected:,} of {total} rejected" if rejected else f"a test of all {total} failed"
    if report.stats.finite:
        facts += f", with errors of up to {format_number(report.stats.max_abs)}"
    return Finding("unknown", f"No known cause fits: {facts}.")
