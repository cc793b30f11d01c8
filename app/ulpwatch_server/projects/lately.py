"""What broke, drifted or was fixed at each of a branch's newest revisions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sqlalchemy.orm import Session

from ulpwatch_server.history.coverage import acknowledged
from ulpwatch_server.history.revisions import Recent, Revision, recent_on
from ulpwatch_server.history.samples import Sample, drift_of, grouped, spokesman, what_changed
from ulpwatch_server.history.timeline import MAX_UNTESTED
from ulpwatch_server.history.transitions import Change, lists_of, passed_by_chance
from ulpwatch_server.projects.models import Commit
from ulpwatch_server.projects.moved import LATELY, moved_samples

_KINDS = ("new_failures", "drifted", "missing", "redefined", "fixed")


@dataclass(frozen=True)
class Event:
    """The changes of one kind between the same two revisions."""

    kind: str
    revision: Revision
    # Where these cases last had a result. None for new ones.
    before: Revision | None
    # The commits between the two, newest first.
    untested: list[str]
    changes: list[Change]

    @property
    def was_good(self) -> bool:
        return all(change.before and change.before.status == "passed" for change in self.changes)

    @property
    def was_bad(self) -> bool:
        return all(change.before and change.before.broken for change in self.changes)


@dataclass(frozen=True)
class Lately:
    # Newest first.
    events: list[Event]
    more_may_drift: bool


def lately_on(session: Session, recent: Recent) -> Lately:
    if recent.line.merged:
        # Each commit is set against its own first parent, and not against what a later one merged.
        recent = recent_on(session, replace(recent.line, merged=None))
    if not recent.revisions:
        return Lately([], False)
    samples, suspects, more_may_drift = moved_samples(session, recent)
    found = [
        each
        for series_id, results in grouped(samples, "series_id").items()
        for each in _changes(recent, results, series_id in suspects)
    ]
    records = acknowledged(session, [sample for _, sample, change in found if sample.broken or change.drift])
    groups = defaultdict(list)
    for kind, sample, change in found:
        before = recent.age_of_run[change.before.run_id] if change.before else -1
        change = replace(change, acknowledgement=records.get(sample.id))
        groups[recent.age_of_run[sample.run_id], _KINDS.index(kind), before].append(change)
    commits = _commits(session, recent)
    events = []
    for (age, rank, before), changes in sorted(groups.items()):
        newer, older = recent.revisions[age], recent.revisions[before] if before >= 0 else None
        events.append(
            Event(_KINDS[rank], newer, older, _between(commits, newer, older), sorted(changes, key=_urgency))
        )
    return Lately(events, more_may_drift)


def _changes(
    recent: Recent, results: Sequence[Sample], may_drift: bool
) -> Iterator[tuple[str, Sample, Change]]:
    """Of one series, by the rules of a run's changes."""
    by_age = defaultdict(list)
    for result in results:
        by_age[recent.age_of_run[result.run_id]].append(result)
    past: list[Sample] = []
    earlier_reruns: list[Sample] = []
    for age, reruns in sorted(by_age.items(), reverse=True):
        sample, before = spokesman(reruns), past[-1] if past else None
        if age < LATELY:
            changed, drift = what_changed(before, sample), drift_of(past, sample) if may_drift else None
            change = Change(sample.name, sample.device, sample, before, changed, None)
            for kind in lists_of(past, sample, drift):
                if kind == "drifted":
                    yield kind, sample, replace(change, drift=drift)
                elif kind in _KINDS and not (
                    kind == "fixed" and passed_by_chance(change, reruns, earlier_reruns)
                ):
                    yield kind, sample, change
        past.append(sample)
        earlier_reruns = reruns


def _urgency(change: Change) -> tuple[bool, float, int]:
    rise = change.drift.factor if change.drift else 0
    return change.acknowledgement is not None, -rise, change.after.id if change.after else 0


def _commits(session: Session, recent: Recent) -> dict[int, str]:
    """By position, tested or not."""
    newest, oldest = recent.revisions[0].commit, recent.revisions[-1].commit
    if newest is None or oldest is None:
        return {}
    query = recent.line.commits(Commit.position.between(oldest.position, newest.position)).limit(MAX_UNTESTED)
    return dict(session.execute(query.with_only_columns(Commit.position, Commit.sha)).all())


def _between(commits: dict[int, str], newer: Revision, older: Revision | None) -> list[str]:
    if not (older and older.commit and newer.commit):
        return []
    return [
        sha for position, sha in commits.items() if older.commit.position < position < newer.commit.position
    ]
