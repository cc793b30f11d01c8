"""When a failure has become so much worse that it is a new one."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch_server.database import among
from ulpwatch_server.history.samples import Sample
from ulpwatch_server.results.models import Part

_FAR_WORSE = 10


def worsened(session: Session, pairs: Collection[tuple[Sample, Sample]]) -> dict[tuple[int, int], str]:
    """For pairs of failures, by their ids: in what way the second is far worse, if it is."""
    parts: dict[int, dict[str, Part]] = defaultdict(dict)
    if ids := {each.id for pair in pairs if not _same_output(*pair) for each in pair}:
        for part in session.scalars(select(Part).where(among(Part.result_id, ids))):
            parts[part.result_id][part.name] = part
    reasons = {
        (before.id, after.id): _worse_part(parts[before.id], parts[after.id]) or how_much_worse(before, after)
        for before, after in pairs
    }
    return {key: reason for key, reason in reasons.items() if reason}


def how_much_worse(before: Sample | Part, after: Sample | Part) -> str | None:
    if not (before.element_count and after.element_count):
        return None
    if after.guard_errors and before.guard_errors == 0:
        return "it now writes outside its output"
    if isinstance(before, Sample) and isinstance(after, Sample) and _same_output(before, after):
        return None
    for field, words in (("nonfinite_mismatches", "NaN or infinite"), ("failures", "wrong")):
        old, new = getattr(before, field), getattr(after, field)
        if old is None or not new:
            continue
        old_share, new_share = old / before.element_count, new / after.element_count
        # A share that was large cannot grow tenfold, so it is enough that half of what was right is lost.
        if new_share > old_share and new_share >= min(_FAR_WORSE * old_share, (old_share + 1) / 2):
            return f"{new:,} of {after.element_count:,} elements are {words}, against {old:,}"
    # The statistics leave out non-finite elements, so they may rise only because some became finite.
    became_finite = (before.nonfinite_mismatches or 0) > (after.nonfinite_mismatches or 0)
    for field in () if became_finite else ("max_abs", "rmse"):
        old, new = getattr(before, field), getattr(after, field)
        if old is not None and new and new > old and new >= _FAR_WORSE * old:
            return f"{field} rose from {old:.3g} to {new:.3g}"
    return None


def _same_output(before: Sample, after: Sample) -> bool:
    return after.output_digest is not None and after.output_digest == before.output_digest


def _worse_part(before: dict[str, Part], after: dict[str, Part]) -> str | None:
    """A result's own figures are those of only one of its outputs or nodes."""
    for name, part in after.items() if before else ():
        if part.status != "failed":
            continue
        if name not in before or before[name].status != "failed":
            return f"its part {name} now fails"
        if reason := how_much_worse(before[name], part):
            return f"in its part {name}, {reason}"
    return None
