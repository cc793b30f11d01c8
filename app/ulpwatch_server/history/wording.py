"""One sentence for each change."""

from collections.abc import Sequence

from ulpwatch_server.history.drift import Drift
from ulpwatch_server.history.samples import Sample, what_changed

GONE = "The baseline has this case, and this run does not."
DOUBTS = {
    "broke_again": "It fails in the baseline too, but has been fixed since, so this may be a new break.",
    "unknown_base": (
        "It fails on the default branch too, but this run's ancestry does not lead there, "
        "so this may be another failure. Fetch more of the history."
    ),
}
_PAST = {
    "cancelled": "was cancelled",
    "passed": "passed",
    "failed": "failed",
    "unsupported": "was unsupported",
    "unchecked": "was unchecked",
}


def describe(
    list_name: str, before: Sample | None, after: Sample, changed: Sequence[str], drift: Drift | None
) -> str:
    if drift and list_name == "drifted":
        rise = f"{drift.statistic} rose from {drift.before:.3g} to {drift.after:.3g}"
        passes = "It passes again" if before and before.status != "passed" else "It still passes"
        return f"{passes}, but {rise}{_conditions(changed)}."
    if before is None:
        return f"It {_past(after)}, and has no earlier result to compare with."
    if list_name == "redefined" and after.status == "passed":
        return f"It passed{_conditions(changed)}, which does not show that the failure is fixed."
    now = _past(after) + _conditions(changed)
    if list_name == "missing":
        return f"No longer verified: it {now}; in the baseline it {_past(before)}."
    if _past(before) == _past(after):
        return f"It {now}, as it did in the baseline."
    return f"It {now}; in the baseline it {_past(before)}."


def far_worse(how: str) -> str:
    return f"It failed in the baseline too, but is far worse: {how}."


def flaky(sample: Sample, rival: Sample) -> str:
    outcome = "gave another output" if sample.status == rival.status else _past(rival)
    kernel = ", with another kernel" if "kernel" in what_changed(rival, sample) else ""
    return f"In run {rival.run_id}, of the same commit, it {outcome}{kernel}."


def _past(sample: Sample) -> str:
    return _PAST.get(sample.status) or f"ended in an error ({sample.error_kind})"


def _conditions(changed: Sequence[str]) -> str:
    phrases = {"inputs": "on other inputs", "checks": "under other checks"}
    return " and".join(f" {phrase}" for name, phrase in phrases.items() if name in changed)
