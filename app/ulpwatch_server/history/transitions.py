"""How one series changed from one result to the next: broken, fixed, drifted, or far worse than before."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.tables import Acknowledgement, Part
from ulpwatch_server.history.drift import Drift
from ulpwatch_server.history.samples import Sample, contradiction, same_output, what_changed

_FAR_WORSE = 10


@dataclass(frozen=True)
class Change:
    """One series before and after. A side on which it has no result is None."""

    name: str
    device: str
    after: Sample | None
    before: Sample | None
    changed: list[str]
    message: str | None
    drift: Drift | None = None
    acknowledgement: Acknowledgement | None = None


def passed_by_chance(change: Change, reruns: Sequence[Sample], at_baseline: Sequence[Sample]) -> bool:
    """Whether a pass shows no fix: the series still fails at times, or the same kernel already passed at
    times.
    """
    if change.after and contradiction(change.after, [rerun for rerun in reruns if rerun.broken]):
        return True
    passes = [old for old in at_baseline if old.status == "passed"]
    return any("kernel" not in what_changed(old, change.after) for old in passes)


def lists_of(past: Sequence[Sample], after: Sample, drift: Drift | None) -> list[str]:
    """Returns the lists of `Changes` that a result is in. `past` has its series' states, oldest first."""
    name = _transition(past, after)
    return [*([name] if name else []), *(["drifted"] if drift else [])]


def same_failure_in(past: Sequence[Sample], after: Sample) -> Sample | None:
    """Returns the newest failure of the same kind, if the series has been broken ever since."""
    stretch = takewhile(lambda old: old.broken, reversed(past))
    return next((old for old in stretch if old.broke_like(after)), None)


def worsened(session: Session, pairs: Collection[tuple[Sample, Sample]]) -> dict[tuple[int, int], str]:
    """For pairs of failures, by their ids: says in what way the second is far worse, if it is."""
    parts: dict[int, dict[str, Part]] = defaultdict(dict)
    if ids := {each.id for pair in pairs if not same_output(*pair) for each in pair}:
        for part in session.scalars(select(Part).where(in_ids(Part.result_id, ids))):
            parts[part.result_id][part.name] = part
    reasons = {
        (before.id, after.id): _worse_part(parts[before.id], parts[after.id])
        or _how_much_worse(before, after)
        for before, after in pairs
    }
    return {key: reason for key, reason in reasons.items() if reason}


def _how_much_worse(before: Sample | Part, after: Sample | Part) -> str | None:
    """Says in what way a failure is so much worse that it counts as a new one, or returns None."""
    if not (before.element_count and after.element_count):
        return None
    if after.guard_errors and before.guard_errors == 0:
        return "it now writes outside its output"
    if isinstance(before, Sample) and isinstance(after, Sample) and same_output(before, after):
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


def _transition(past: Sequence[Sample], after: Sample) -> str | None:
    if not after.settled:
        return None if after.waiting else "not_run"
    if after.broken:
        old = same_failure_in(past, after)
        return "still_failing" if old and not _how_much_worse(old, after) else "new_failures"
    if not (past and past[-1].judged):
        return None
    if past[-1].broken and {"checks", "inputs"}.intersection(what_changed(past[-1], after)):
        return "redefined"
    if not after.judged:
        return "missing"
    return "fixed" if past[-1].broken else None


def _worse_part(before: dict[str, Part], after: dict[str, Part]) -> str | None:
    """Compares the parts, since a result's own figures are those of only one of its outputs or nodes."""
    for name, part in after.items() if before else ():
        if part.status != "failed":
            continue
        if name not in before or before[name].status != "failed":
            return f"its part {name} now fails"
        if reason := _how_much_worse(before[name], part):
            return f"in its part {name}, {reason}"
    return None
