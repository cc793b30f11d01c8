"""The columns of a result that history compares, and what several results say together.

History uses these terms, besides those of `commits.lineage`:

- A series is one result name on one device, followed over commits.
- A sample is one result of a series, without its report.
- Reruns are a series' samples at one commit. Their representative, usually the worst, stands for them all.
- A sample is broken if it failed, or ended in an error that was not the infrastructure's.
- It is judged if it passed or is broken.
- It is settled if it ran to its end: it is judged, unsupported or unchecked.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, and_, null, or_, select
from sqlalchemy.orm import Session

from ulpwatch.execution.result import run_status
from ulpwatch_server.commits.lineage import has_result
from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.tables import NO_VERDICT, Result, Run
from ulpwatch_server.history.drift import WINDOW, Drift, Observation, find_drift, is_beyond_chance, may_drift

BROKEN = or_(Result.status == "failed", and_(Result.status == "error", Result.error_kind != "infrastructure"))
PASSED = Result.status == "passed"
JUDGED = or_(PASSED, BROKEN)
SETTLED = or_(Result.status.in_(["passed", "unsupported", "unchecked"]), BROKEN)
# The order in which reruns become the representative, weakest first. A pass hides no failure of the kernel.
_WEAKEST_FIRST = "cancelled queued running infrastructure unsupported unchecked passed error failed".split()  # noqa: SIM905
_DIGESTS = ("inputs", "checks", "kernel", "output")
_digests_of = attrgetter(*(f"{name}_digest" for name in _DIGESTS))


class Sample(NamedTuple):
    id: int
    run_id: int
    series_id: int
    name: str
    device: str
    op: str | None
    base_name: str
    dtype: str
    status: str
    error_kind: str | None
    tolerance_used: float | None
    max_abs: float | None
    max_ulp: float | None
    rmse: float | None
    element_count: int | None
    failures: int | None
    nonfinite_mismatches: int | None
    guard_errors: int | None
    inputs_digest: str | None
    checks_digest: str | None
    kernel_digest: str | None
    output_digest: str | None
    commit_id: int | None
    # Only where the sample is of one layer of a model.
    own_error: float | None = None

    @property
    def detailed_status(self) -> str:
        """The status, or `infrastructure` for an error that says nothing of the kernel."""
        lost = self.status == "error" and self.error_kind == "infrastructure"
        return "infrastructure" if lost else self.status

    @property
    def has_no_verdict(self) -> bool:
        """Whether its check could not have failed."""
        return self.error_kind == NO_VERDICT

    @property
    def kind_in_words(self) -> str | None:
        """`error_kind`, as pages print it."""
        return "no verdict" if self.has_no_verdict else self.error_kind

    @property
    def broken(self) -> bool:
        return self.status == "failed" or (self.status == "error" and self.error_kind != "infrastructure")

    @property
    def judged(self) -> bool:
        return self.status == "passed" or self.broken

    @property
    def settled(self) -> bool:
        """Whether it says anything of the kernel."""
        return self.status in ("passed", "unsupported", "unchecked") or self.broken

    @property
    def waiting(self) -> bool:
        return self.status in ("queued", "running")

    def broke_like(self, other: "Sample") -> bool:
        """Whether both broke in the same way.

        Wrong numbers excuse no crash, nor a compile error wrong numbers.
        """
        return self.broken and (self.status, self.error_kind) == (other.status, other.error_kind)

    @property
    def observation(self) -> Observation:
        """A layer's inputs change with the layers before it, so only its relative error can be followed."""
        if self.own_error is not None:
            return Observation(None, self.own_error, self.element_count, self.inputs_digest)
        return Observation(self.max_abs, self.rmse, self.element_count, self.inputs_digest)


SAMPLE_COLUMNS = (*(getattr(Result, name) for name in Sample._fields[:-2]), Run.commit_id)
_SAMPLES = select(*SAMPLE_COLUMNS, null()).select_from(Result).join(Result.run)
SampleQuery = Select[*tuple[Any, ...]]


def select_samples(*conditions: ColumnElement[bool]) -> SampleQuery:
    return _SAMPLES.where(*conditions)


def fetch_samples(session: Session, query: SampleQuery, **parameters: object) -> list[Sample]:
    """Runs a query of `select_samples`, and returns its results oldest first."""
    return sorted(map(Sample._make, session.connection().execute(query, parameters).all()))


def read_samples(session: Session, *conditions: ColumnElement[bool]) -> list[Sample]:
    """Returns the matching results, oldest first."""
    return fetch_samples(session, select_samples(*conditions))


def at_commits(commit_ids: Iterable[int] | str) -> ColumnElement[bool]:
    """A condition on results: its run is of one of these commits."""
    return Result.run_id.in_(select(Run.id).where(in_ids(Run.commit_id, commit_ids)).correlate(None))


def passes(*series: ColumnElement[bool]) -> ColumnElement[bool]:
    """A condition on commits: the series passed there, and no rerun disagrees."""
    return and_(has_result(*series, Result.status == "passed"), ~has_result(*series, BROKEN))


def ever_passed(series: ColumnElement[bool]) -> ColumnElement[bool]:
    """A condition to put before `passes`. Without it, a series that never passed would try every commit."""
    return select(Result.run_id).where(series, Result.status == "passed").correlate_except(Result).exists()


def status_of(samples: Collection[Sample], more_passes: int = 0) -> str:
    """Returns the status of a run that has these results."""
    counts = Counter(each.status for each in samples) + Counter(passed=more_passes)
    return run_status(counts, sum(each.has_no_verdict for each in samples))


def grouped(samples: Iterable[Sample], field: str) -> defaultdict[int, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[getattr(sample, field)].append(sample)
    return groups


def representative(reruns: Sequence[Sample]) -> Sample:
    """Returns the worst of a series' reruns. A pass gives way to a later result with no verdict."""
    if len(reruns) == 1:
        return reruns[0]
    worst = max(reruns, key=_badness)
    last = max((each for each in reruns if each.settled), default=worst)
    return last if worst.status == "passed" and not last.judged else worst


def _badness(sample: Sample) -> tuple[float, ...]:
    figures = sample.nonfinite_mismatches, sample.failures, sample.max_abs
    return _WEAKEST_FIRST.index(sample.detailed_status), *(figure or 0 for figure in figures), sample.id


def what_changed(before: Sample | None, after: Sample | None) -> list[str]:
    """Returns which of inputs, checks, kernel and output differ.

    An unknown digest is no evidence of a change.
    """
    if before is None or after is None:
        return []
    olds, news = _digests_of(before), _digests_of(after)
    if olds == news:
        return []
    changed = [
        name for name, old, new in zip(_DIGESTS, olds, news, strict=True) if old and new and old != new
    ]
    # A test that broke before it compared anything has no checks to differ.
    if any(sample.broken and sample.element_count is None for sample in (before, after)):
        return [name for name in changed if name != "checks"]
    return changed


def contradiction(sample: Sample, reruns: Iterable[Sample]) -> Sample | None:
    """Finds a rerun that shows flakiness: on the same inputs, another output or another verdict.

    Another verdict counts only under the same checks.
    """
    for other in reruns:
        if other is sample:
            continue
        changed = what_changed(other, sample)
        if "inputs" in changed or not (sample.judged and other.judged):
            continue
        if "output" in changed and sample.inputs_digest and other.inputs_digest:
            return other
        if "checks" not in changed and other.status != sample.status:
            return other
    return None


def same_output(before: Sample, after: Sample) -> bool:
    return after.output_digest is not None and after.output_digest == before.output_digest


def could_drift(previous: Sample, current: Sample) -> bool:
    """With the same output, a larger error comes from another reference and not from the kernel."""
    if same_output(previous, current):
        return False
    return previous.status == current.status == "passed" and may_drift(
        previous.observation, current.observation
    )


def last_pass(earlier: Sequence[Sample]) -> Sample | None:
    for sample in reversed(earlier):
        if sample.status == "passed":
            return sample
    return None


def drift_of(earlier: Sequence[Sample], current: Sample) -> Drift | None:
    """`earlier` has a settled sample for each commit, oldest first. Failures among them are skipped."""
    previous = last_pass(earlier) if current.status == "passed" else None
    if previous is None or not could_drift(previous, current):
        return None
    passing = [sample for sample in earlier[-WINDOW:] if sample.status == "passed"] or [previous]
    drift = find_drift([sample.observation for sample in passing], current.observation)
    if drift is None or current.own_error is None:
        return drift
    # The model's inputs may be the same, but a layer's own change with any layer before it.
    return (
        drift._replace(statistic="own_error") if is_beyond_chance(drift, current.element_count or 1) else None
    )
