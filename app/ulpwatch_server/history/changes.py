"""What a run changed against its baseline, and whether CI should let it through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import ColumnElement, Select, and_, case, func, select
from sqlalchemy.orm import Session

from ulpwatch_server.commits.lineage import Lineage, commit_lineage
from ulpwatch_server.db.engine import in_ids, inline, int_parameter
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.history.acknowledgements import acknowledgements_for
from ulpwatch_server.history.baseline import Baseline, Doubt, find_baseline, find_doubts, sharing_series
from ulpwatch_server.history.drift import Drift
from ulpwatch_server.history.parts import model_drifts
from ulpwatch_server.history.samples import (
    Sample,
    contradiction,
    could_drift,
    drift_of,
    grouped,
    last_pass,
    read_samples,
    status_of,
    what_changed,
)
from ulpwatch_server.history.state import SERIES, RecentRevisions, State, earlier_states, states_of
from ulpwatch_server.history.transitions import Change, lists_of, passed_by_chance, same_failure_in, worsened

_LISTS = (
    *("new_failures", "fixed", "still_failing", "drifted", "flaky"),
    *("added", "missing", "redefined", "not_run"),
)
_GONE_MESSAGE = "The baseline has this case, and this run does not."
_DOUBT_MESSAGES = {
    "broke_again": "It fails in the baseline too, but has been fixed since, so this may be a new break.",
    "unknown_base": (
        "It fails on the default branch too, but this run's ancestry does not lead there, "
        "so this may be another failure. Fetch more of the history."
    ),
}
_PAST_TENSE = {
    "cancelled": "was cancelled",
    "passed": "passed",
    "failed": "failed",
    "unsupported": "was unsupported",
    "unchecked": "was unchecked",
}
_PASSING_OUTPUT = case((Result.status == inline("passed"), Result.output_digest))
_IS_STEADY = and_(
    func.count(_PASSING_OUTPUT) == func.count(),
    func.min(_PASSING_OUTPUT) == func.max(_PASSING_OUTPUT),
    func.count().filter(in_ids(Result.run_id, "before")) > 0,
)
_STEADINESS = (
    select(SERIES, _IS_STEADY)
    .where(in_ids(Result.run_id, "runs"))
    .group_by("series")
    .having(func.count().filter(Result.run_id == int_parameter("run")) > 0)
)


@dataclass(frozen=True)
class Changes:
    """`lists` has the results by kind of change, and `gate` the run's status under `any` and `new`."""

    baseline: Run | None
    lists: dict[str, list[Change]]
    gate: dict[str, str]


@dataclass(frozen=True)
class _Before:
    """What a run's results are compared with, by series."""

    states: dict[int, State] = field(default_factory=dict)
    # The settled samples that led to each state, oldest first, as far back as matters.
    pasts: dict[int, list[Sample]] = field(default_factory=dict)
    # Each of the run's failures that is not new, after the same failure in the past.
    old_failures: list[tuple[Sample, Sample]] = field(default_factory=list)
    doubts: dict[int, Doubt] = field(default_factory=dict)


def changes_of(session: Session, run: Run, against: Run | None = None) -> Changes:
    """Compares a run with its baseline, or with any other run of its project."""
    if against:
        theirs = read_samples(session, Result.run_id == against.id)
        return changes_against(session, run, samples_of_same_code(session, run), against, theirs)
    baseline = find_baseline(session, run)
    recent = baseline.revisions(session) if baseline else None
    steady, others = _split_off_steady(session, run, recent) if recent else ([], [])
    same_code = samples_of_same_code(session, run, *([in_ids(SERIES.element, others)] if steady else []))
    own = _own_samples(run, same_code)
    lists = _lists(session, own, same_code, _at_baseline(session, run, own, baseline, recent))
    lists["missing"] += map(_gone, baseline.cases_missing_from(session, run) if baseline else [])
    return Changes(baseline.run if baseline else None, lists, _gate(own, lists, len(steady)))


def _split_off_steady(session: Session, run: Run, recent: RecentRevisions) -> tuple[list[int], list[int]]:
    """Returns the run's steady series and its others.

    A steady one passed with one and the same output in every run of this code and of the baseline's newest
    revision. It is in no list, so its results need not be read.
    """
    before = recent.revisions[0].run_ids
    runs = {*session.scalars(_runs_of_same_code(run)), *before}
    given = {"run": run.id, "before": before, "runs": sorted(runs)}
    rows = session.connection().execute(_STEADINESS, given).all()
    return [key for key, steady in rows if steady], [key for key, steady in rows if not steady]


def changes_against(
    session: Session, run: Run, same_code: Sequence[Sample], other: Run, theirs: Sequence[Sample]
) -> Changes:
    """Compares two runs whose samples the caller has read. The other run's past serves only to find drift."""
    own, commit = _own_samples(run, same_code), other.commit
    states = {old.series_id: State.of([old], [old]) for old in theirs if old.series_id in own}
    lineage = commit_lineage(session, commit).before(commit.position) if commit else Lineage(other.project_id)
    wanted = [key for key, state in states.items() if state.sample and could_drift(state.sample, own[key])]
    earlier = (
        earlier_states(session, lineage, sharing_series(session, run, lineage), wanted) if wanted else {}
    )
    pasts = _pasts(states, earlier)
    lists = _lists(session, own, same_code, _Before(states, pasts, _old_failures(own, pasts)))
    lists["missing"] += [_gone(old) for old in theirs if old.series_id not in own]
    return Changes(other, lists, _gate(own, lists))


def changes_of_result(session: Session, run: Run, series_id: int) -> tuple[dict[str, Change], Sample | None]:
    """Returns one result's changes by list, and its series' sample at the baseline.

    It reads no other series.
    """
    same_code = samples_of_same_code(session, run, Result.series_id == series_id)
    own = _own_samples(run, same_code)
    baseline = find_baseline(session, run)
    before = _at_baseline(session, run, own, baseline, baseline.revisions(session) if baseline else None)
    changes = {
        name: change for name, listed in _lists(session, own, same_code, before).items() for change in listed
    }
    return changes, before.states[series_id].sample if before.states else None


def samples_of_same_code(session: Session, run: Run, *only: ColumnElement[bool]) -> list[Sample]:
    """Returns the run's own samples, and those of the other runs of the same code."""
    return read_samples(session, Result.run_id.in_(_runs_of_same_code(run)), *only)


def _runs_of_same_code(run: Run) -> Select[int]:
    same = {"commit_id": run.commit_id, "builds_on_id": run.builds_on_id} if run.commit else {"id": run.id}
    return select(Run.id).filter_by(**same).correlate(None)


def _own_samples(run: Run, same_code: Sequence[Sample]) -> dict[int, Sample]:
    run_id = run.id
    return {sample.series_id: sample for sample in same_code if sample.run_id == run_id}


def _at_baseline(
    session: Session,
    run: Run,
    own: Mapping[int, Sample],
    baseline: Baseline | None,
    recent: RecentRevisions | None,
) -> _Before:
    if not (baseline and recent):
        return _Before()
    states = states_of(session, recent, own)
    wanted = [key for key, state in states.items() if state.sample and needs_past(state.sample, own[key])]
    pasts = _pasts(states, earlier_states(session, baseline.base.lineage, baseline.shares_series, wanted))
    old_failures = _old_failures(own, pasts)
    return _Before(states, pasts, old_failures, find_doubts(session, run, baseline, old_failures))


def needs_past(before: Sample, after: Sample) -> bool:
    """Whether earlier states are needed: to judge a drift, or to find a failure that another kind hid."""
    if after.status == "passed":
        return before.status != "passed" or could_drift(before, after)
    return after.broken and before.broken and not before.broke_like(after)


def _pasts(states: Mapping[int, State], earlier: Mapping[int, list[Sample]]) -> dict[int, list[Sample]]:
    return {
        key: [*(old for old in earlier.get(key, ()) if old.commit_id != sample.commit_id), sample]
        for key, state in states.items()
        if (sample := state.sample)
    }


def _old_failures(
    own: Mapping[int, Sample], pasts: Mapping[int, list[Sample]]
) -> list[tuple[Sample, Sample]]:
    failing = (sample for sample in own.values() if sample.broken)
    return [(old, x) for x in failing if (old := same_failure_in(pasts.get(x.series_id, ()), x))]


def _lists(
    session: Session, own: Mapping[int, Sample], same_code: Sequence[Sample], before: _Before
) -> dict[str, list[Change]]:
    reruns = grouped(same_code, "series_id")
    of_layers = model_drifts(session, ((last_pass(past), own[key]) for key, past in before.pasts.items()))
    drifts = {
        key: drift
        for key, past in before.pasts.items()
        if (drift := of_layers.get(own[key].id) or drift_of(past, own[key]))
    }
    worse = worsened(session, before.old_failures)
    reasons_new = {own[key].id: _DOUBT_MESSAGES[doubt] for key, doubt in before.doubts.items()}
    reasons_new |= {result_id: _describe_far_worse(how) for (_, result_id), how in worse.items()}
    suspect = [sample for key, sample in own.items() if sample.broken or key in drifts]
    records = acknowledgements_for(session, suspect, past_the_fix=before.doubts)
    lists: dict[str, list[Change]] = {name: [] for name in _LISTS}
    for key, sample in own.items():
        past, drift = before.pasts.get(key, []), drifts.get(key)
        # Most results pass as they did before, and so are in no list.
        if past and past[-1].status == sample.status == "passed" and not drift and len(reruns[key]) == 1:
            continue
        old, record = past[-1] if past else None, records.get(sample.id)
        change = Change(
            sample.name, sample.device, sample, old, what_changed(old, sample), None, drift, record
        )
        if reason := reasons_new.get(sample.id):
            lists["new_failures"].append(replace(change, message=reason))
        for name in () if reason else lists_of(past, sample, drift):
            if name != "fixed" or not passed_by_chance(change, reruns[key], before.states[key].reruns):
                message = _describe_change(name, old, sample, change.changed, drift)
                lists[name].append(replace(change, message=message))
        if key not in before.states:
            lists["added"].append(change)
        if rival := contradiction(sample, reruns[key]):
            flaky = replace(
                change, changed=what_changed(rival, sample), message=_describe_flaky(sample, rival)
            )
            lists["flaky"].append(flaky)
    return lists


def _gone(old: Sample) -> Change:
    return Change(old.name, old.device, None, old, [], _GONE_MESSAGE)


def _gate(own: Mapping[int, Sample], lists: Mapping[str, list[Change]], steady: int = 0) -> dict[str, str]:
    """Returns the run's status, and its status if the old and known failures had passed.

    `steady` counts the passes that `own` leaves out.
    """
    old = [*lists["still_failing"], *(change for change in lists["new_failures"] if change.acknowledgement)]
    excused = {change.after.id for change in old if change.after and change.after.broken}
    counted = [each._replace(status="passed") if each.id in excused else each for each in own.values()]
    return {"any": status_of(own.values(), steady), "new": status_of(counted, steady)}


def _describe_change(
    list_name: str, before: Sample | None, after: Sample, changed: Sequence[str], drift: Drift | None
) -> str:
    if drift and list_name == "drifted":
        rise = f"{drift.statistic} rose from {drift.before:.3g} to {drift.after:.3g}"
        passes = "It passes again" if before and before.status != "passed" else "It still passes"
        return f"{passes}, but {rise}{describe_conditions(changed)}."
    if before is None:
        return f"It {_past_tense(after)}, and has no earlier result to compare with."
    if list_name == "redefined" and after.status == "passed":
        return f"It passed{describe_conditions(changed)}, which does not show that the failure is fixed."
    now = _past_tense(after) + describe_conditions(changed)
    if list_name == "missing":
        return f"No longer verified: it {now}; in the baseline it {_past_tense(before)}."
    if _past_tense(before) == _past_tense(after):
        return f"It {now}, as it did in the baseline."
    return f"It {now}; in the baseline it {_past_tense(before)}."


def _describe_far_worse(how: str) -> str:
    return f"It failed in the baseline too, but is far worse: {how}."


def _describe_flaky(sample: Sample, rival: Sample) -> str:
    outcome = "gave another output" if sample.status == rival.status else _past_tense(rival)
    kernel = ", with another kernel" if "kernel" in what_changed(rival, sample) else ""
    return f"In run {rival.run_id}, of the same commit, it {outcome}{kernel}."


def _past_tense(sample: Sample) -> str:
    return _PAST_TENSE.get(sample.status) or f"ended in an error ({sample.error_kind})"


def describe_conditions(changed: Sequence[str]) -> str:
    phrases = {"inputs": "on other inputs", "checks": "under other checks"}
    return " and".join(f" {phrase}" for name, phrase in phrases.items() if name in changed)
