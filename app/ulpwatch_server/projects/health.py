"""A branch's health: the state of each case at its tip, summed up."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from sqlalchemy.orm import Session

from ulpwatch_server.db.tables import Acknowledgement
from ulpwatch_server.history.acknowledgements import acknowledgements_for
from ulpwatch_server.history.samples import Sample, representative, status_of
from ulpwatch_server.history.state import RecentRevisions, Revision, State, states_of


class UnreportedCases(NamedTuple):
    """The cases of a device that were last seen at an older revision."""

    device: str
    revision: Revision
    cases: list[Sample]

    @property
    def failing(self) -> int:
        return sum(sample.broken for sample in self.cases)


@dataclass(frozen=True)
class Health:
    recent: RecentRevisions
    states: list[State]
    # The acknowledgements of its failures, by result id.
    records: Mapping[int, Acknowledgement] = field(default_factory=dict)

    def age(self, sample: Sample) -> int:
        return self.recent.age_of_run[sample.run_id]

    @cached_property
    def failing(self) -> list[tuple[Sample, Acknowledgement | None]]:
        """The failures, unacknowledged ones first, and then those of the newest revision."""
        broken = [state.shown for state in self.states if state.broken]
        broken.sort(
            key=lambda each: (each.id in self.records, self.age(each), each.status != "failed", each.id)
        )
        return [(sample, self.records.get(sample.id)) for sample in broken]

    @property
    def known(self) -> int:
        return sum(record is not None for _, record in self.failing)

    @property
    def stale(self) -> int:
        """The number of failures that the newest revision has not confirmed."""
        return sum(self.age(sample) > 0 for sample, _ in self.failing)

    @cached_property
    def lapsed(self) -> list[Sample]:
        """The cases that once had a verdict, and are now unsupported or unchecked."""
        return [state.sample for state in self.states if state.sample and state.lapsed]

    @cached_property
    def no_verdict(self) -> int:
        return sum(state.shown.has_no_verdict for state in self.states)

    @property
    def passing_series(self) -> set[int]:
        return {
            each.sample.series_id for each in self.states if each.sample and each.sample.status == "passed"
        }

    @cached_property
    def _newest(self) -> list[State]:
        runs = set(self.recent.revisions[0].run_ids)
        return [state for state in self.states if state.latest[0].run_id in runs]

    @cached_property
    def counts(self) -> Counter[str]:
        """The newest revision's cases, by `Sample.detailed_status`."""
        return Counter(representative(state.latest).detailed_status for state in self._newest)

    @cached_property
    def waiting(self) -> list[Sample]:
        """One result for each case of the newest revision that is under way, if only in a rerun."""
        under_way: dict[int, Sample] = {}
        for sample in (each for state in self._newest for each in state.latest if each.waiting):
            under_way.setdefault(sample.series_id, sample)
        return [*under_way.values()]

    @cached_property
    def behind(self) -> list[UnreportedCases]:
        cases, ages = defaultdict(list), self.recent.age_of_run
        for state in self.states:
            if ages[state.latest[0].run_id]:
                cases[ages[state.shown.run_id], state.shown.device].append(state.shown)
        groups = [
            UnreportedCases(device, self.recent.revisions[age], cases[age, device])
            for age, device in sorted(cases)
        ]
        return sorted(groups, key=lambda group: not group.failing)

    @cached_property
    def status(self) -> str:
        """It is `passed` only if everything has reported at the newest revision."""
        if self.failing:
            return "failed" if any(sample.status == "failed" for sample, _ in self.failing) else "error"
        if self.waiting:
            return "running"
        if self.counts["infrastructure"] or self.no_verdict:
            return "error"
        if self.counts["cancelled"]:
            return "cancelled"
        if not self.counts["passed"]:
            return "error"
        return "incomplete" if self.behind or self.lapsed else "passed"

    @property
    def finished_status(self) -> str:
        """Like `status`, without waiting for the jobs that are under way or have yet to report."""
        if self.failing:
            return self.status
        shown = [each.sample if each.shown.waiting else each.shown for each in self.states]
        finished = [sample for sample in shown if sample] or [each.shown for each in self.states]
        status = status_of(finished)
        return "incomplete" if status == "passed" and self.lapsed else status

    @property
    def run_id(self) -> int:
        """The run that best explains the status."""
        unfinished = (state.shown for state in self._newest if not state.shown.settled)
        odd = next(chain((sample for sample, _ in self.failing), unfinished, self.lapsed), None)
        return odd.run_id if odd else self.recent.revisions[0].run_ids[-1]


def health_of(session: Session, recent: RecentRevisions) -> Health:
    """`recent` must have at least one revision."""
    states = list(states_of(session, recent).values())
    return Health(
        recent, states, acknowledgements_for(session, [state.shown for state in states if state.broken])
    )
