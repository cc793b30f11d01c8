"""From a failed comparison to its findings, likeliest first. docs/explanation/diagnosis.md has the order."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from ulpwatch.diagnose.causes import positions, values
from ulpwatch.diagnose.causes.misplaced import mirrored, moved
from ulpwatch.diagnose.causes.positions import Marks
from ulpwatch.diagnose.causes.values import of_values
from ulpwatch.diagnose.failure import Failure, Points
from ulpwatch.diagnose.hypothesis import Hypothesis, explains, gives_way, length, likeliest
from ulpwatch.diagnose.op_causes.families import family_of, of_op, other_function
from ulpwatch.diagnose.op_causes.intermediates import find_overflow, narrowed
from ulpwatch.diagnose.op_causes.overruns import low_rank_errors, unknown_terms
from ulpwatch.diagnose.op_causes.precision import Narrowing
from ulpwatch.diagnose.op_slice import Call, Crop, crop_of
from ulpwatch.diagnose.wording import counted, finding, number
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.base import Op
from ulpwatch.ops.normalisation import Softmax
from ulpwatch.ops.rope import Rope
from ulpwatch.reference import OpCall
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import is_complex

Pattern = Callable[[Marks], Finding | None]

_POINTS_FITTED = 2**14
_PATTERNS: tuple[Pattern, ...] = (
    positions.tail,
    positions.edge,
    positions.periodic,
    positions.tile,
    positions.sparse,
)


def diagnose(failure: Failure, posed: OpCall | None) -> list[Finding]:
    """At least one finding."""
    if not failure.actual.size:
        return [Finding("unknown", "The tensors are empty, so there is no error to explain.")]
    with np.errstate(all="ignore"):
        found = _ranked(failure, _narrowing(failure, posed))
        if not any(found) and failure.rules and "noise" not in failure.solution.aux_tensors:
            # A rule that is too tight also rejects correct elements, which hide the fault's own.
            found = _ranked(replace(failure, coarse=True), None)
    return [entry for entry in found if entry] or [_unknown(failure)]


def _ranked(failure: Failure, narrowing: Narrowing | None) -> list[Finding | None]:
    points = failure.points
    overflow = narrowing and find_overflow(narrowing.crop, narrowing.stages)
    nonfinite = values.nonfinite(failure, overflow.reason if overflow else "")
    if overflow and overflow.alone:
        zeros = values.zeros(failure, overflow.reason) if overflow.everywhere else None
        return [nonfinite or zeros or overflow.finding]
    if computed := _computed(failure, narrowing) or (narrowing and _other_axis(narrowing.crop)):
        # The place of the errors then only reflects the data.
        only_nonfinite = not np.isfinite(points.actual[points.wrong]).any()
        return [nonfinite, computed] if only_nonfinite else [computed, nonfinite]
    observed = _observed(failure, nonfinite, narrowing.crop.op if narrowing else None)
    causes = {found.cause for found in observed if found}
    # A narrow accumulator may spoil only the few sums that grow large.
    if narrowing and causes <= {"nonfinite", "tile", "sparse"} and (narrow := narrowing.emulated()):
        return [nonfinite, narrow]
    if causes or narrowing is None:
        return observed
    if blocks := low_rank_errors(narrowing.crop):
        # Rounding leaves no such order.
        return [unknown_terms(narrowing.crop, blocks)]
    return [narrowing.by_size() or other_function(narrowing.crop)]


def _other_axis(crop: Crop) -> Finding | None:
    """Softmax along another axis needs other rows, and so a crop of its own."""
    op, inputs = crop.whole
    if not isinstance(op, Softmax) or _says_nothing(crop.points):
        return None
    for axis in set(range(inputs["x"].ndim)) - {op.axis % inputs["x"].ndim}:
        if other := crop_of(crop.failure, Call(Softmax(axis=axis), inputs)):
            clause = f"the output matches axis = {axis}, not {op.axis}"
            if explains(other.points, Hypothesis("formula", clause, other.predict())):
                return finding("formula", clause, other.examined)
    return None


def _is_real(failure: Failure) -> bool:
    return failure.actual.dtype.kind not in "bc"


def _narrowing(failure: Failure, posed: OpCall | None) -> Narrowing | None:
    if posed is None or not _is_real(failure) or any(is_complex(x.dtype) for x in posed.inputs.values()):
        return None
    crop = crop_of(failure, Call(posed.bound_op.op, posed.inputs))
    # A slice that has none of the wrong elements cannot say what is wrong with them.
    if crop is None or not len(crop.points) or crop.points.wrong.any() < failure.points.wrong.any():
        return None
    return Narrowing(crop, family_of(crop), posed)


def _computed(failure: Failure, narrowing: Narrowing | None) -> Finding | None:
    """The likeliest hypothesis that reproduces the output, wrong and right elements alike."""
    if not _is_real(failure):
        return None
    points = failure.points.take(failure.points.telling(_POINTS_FITTED))
    best = likeliest(points, of_values(points))
    if narrowing and not _says_nothing(narrowing.crop.points):
        crop = narrowing.crop
        narrow = chain(narrowing.operands, narrowed(crop, narrowing.stages))
        own = likeliest(crop.points, chain(of_op(crop, narrowing.family), narrow))
        # A narrow sum that stops growing leaves what looks like a factor, or like lost terms.
        if any(found and found.cause in ("scaled", "offset", "missing_term") for found in (best, own)):
            own = likeliest(crop.points, chain([own] if own else [], narrowing.accumulators))
        if own and _beats(crop.points, own, best):
            best, points = own, crop.points
            if len(points) > 1 and own.cause.endswith("_term") and not np.ptp(points.reference):
                best = own._replace(
                    clause=f"{own.clause}, though on constant data other faults give the same"
                )
        if best and best.cause == "low_precision":
            return narrowing.confirmed(best.clause)
    # Many a mistake would give nothing but zeros, so such an output singles out none of them.
    if best and best.cause != "flush_to_zero" and not points.actual.any():
        return None
    examined = None if len(points) == failure.actual.size else len(points)
    return best and finding(best.cause, best.clause, examined)


def _beats(points: Points, own: Hypothesis, best: Hypothesis | None) -> bool:
    """`best` was fitted to other points, so its kind is fitted again to these."""
    if best is None or own.yields_to is not None:
        return best is None or gives_way(best, own)
    rivals = (rival for rival in of_values(points) if rival.cause == best.cause)
    return all(length(points, own) < length(points, rival) for rival in rivals)


def _says_nothing(points: Points) -> bool:
    """Many a mistake in an op would give nothing but NaN, or one value where several are due."""
    return bool(
        not np.isfinite(points.actual).any() or np.ptp(points.actual) == 0 != np.ptp(points.reference)
    )


def _observed(failure: Failure, nonfinite: Finding | None, op: Op | None) -> list[Finding | None]:
    """Where the wrong elements are, what they hold, and where that came from."""
    pattern, place = _place(failure)
    # Whatever their fault, rope leaves the first token right, and causal attention the first query.
    first = (
        None
        if place
        else positions.all_but_first(failure, thin=op is not None and not isinstance(op, Rope | Attention))
    )
    if zeros := values.zeros(failure):
        points = failure.points
        if not points.actual.any() or np.mean(points.reference == 0) > 0.5:
            # The errors then only show where the reference is not zero.
            return [nonfinite, zeros, first]
        # A block is only where the zeros are, but a partial tile, a period or a race says why.
        telling = pattern in (positions.tail, positions.periodic, positions.sparse)
        return [nonfinite, place, zeros] if telling else [nonfinite, zeros, place or first]
    if reflected := mirrored(failure):
        return [nonfinite, reflected]
    if move := moved(failure):
        return [nonfinite, move, place] if move.cause == "transposed" else [nonfinite, place, move]
    return [nonfinite, place or first]


def _place(failure: Failure) -> tuple[Pattern | None, Finding | None]:
    for marks in Marks.candidates(failure):
        for pattern in _PATTERNS if marks.share(marks.marked) < 0.9 else ():
            if found := pattern(marks):
                return pattern, found
    return None, None


def _unknown(failure: Failure) -> Finding:
    report = failure.report
    rejected = max(check.failures or 0 for check in report.checks)
    elements = counted(report.stats.count, "element")
    facts = f"{rejected:,} of {elements} rejected" if rejected else f"a test of all {elements} failed"
    if report.stats.finite:
        facts += f", with errors of up to {number(report.stats.max_abs)}"
    return Finding("unknown", f"No known cause fits: {facts}.")
