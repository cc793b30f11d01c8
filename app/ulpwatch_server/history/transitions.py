"""How one series changed, and so which lists of changes its result belongs in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ulpwatch_server.history.drift import Drift
from ulpwatch_server.history.models import Acknowledgement
from ulpwatch_server.history.samples import Sample, contradiction, what_changed
from ulpwatch_server.history.worsening import how_much_worse


@dataclass(frozen=True)
class Change:
    name: str
    device: str
    after: Sample | None
    before: Sample | None
    changed: list[str]
    message: str | None
    drift: Drift | None = None
    acknowledgement: Acknowledgement | None = None


def passed_by_chance(change: Change, reruns: Sequence[Sample], at_baseline: Sequence[Sample]) -> bool:
    """It still fails at times, or the same kernel already passed at times."""
    if change.after and contradiction(change.after, [rerun for rerun in reruns if rerun.broken]):
        return True
    passes = [old for old in at_baseline if old.status == "passed"]
    return any("kernel" not in what_changed(old, change.after) for old in passes)


def lists_of(past: Sequence[Sample], after: Sample, drift: Drift | None) -> list[str]:
    """`past` has the series' earlier states, oldest first. A fix can bring a drift with it."""
    name = _transition(past, after)
    return [*([name] if name else []), *(["drifted"] if drift else [])]


def same_failure_in(past: Sequence[Sample], after: Sample) -> Sample | None:
    """The newest failure of the same kind, if the series has been broken ever since."""
    stretch = takewhile(lambda old: old.broken, reversed(past))
    return next((old for old in stretch if old.broke_like(after)), None)


def _transition(past: Sequence[Sample], after: Sample) -> str | None:
    if not after.settled:
        return None if after.waiting else "not_run"
    if after.broken:
        old = same_failure_in(past, after)
        return "still_failing" if old and not how_much_worse(old, after) else "new_failures"
    if not (past and past[-1].judged):
        return None
    if past[-1].broken and {"checks", "inputs"}.intersection(what_changed(past[-1], after)):
        return "redefined"
    if not after.judged:
        return "missing"
    return "fixed" if past[-1].broken else None
