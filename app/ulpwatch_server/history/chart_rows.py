"""One case on several devices, lined up by commit: what the history page draws and lists."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.jsonable import Json
from ulpwatch.report.summary import figure
from ulpwatch_server.database import among
from ulpwatch_server.history.lines import branch_line
from ulpwatch_server.history.samples import Sample
from ulpwatch_server.history.timeline import Step, Timeline, timeline_of
from ulpwatch_server.projects.models import Commit, Project, Series
from ulpwatch_server.results.models import Result
from ulpwatch_server.web import Paging

METRICS = {
    "tolerance_used": "Tolerance used",
    "max_abs": "Max abs error",
    "rmse": "RMSE",
    "max_rel": "Max rel error",
    "max_ulp": "Max ULPs",
}
_RERUNS_SHOWN = 8


@dataclass(frozen=True)
class Measured:
    sample: Sample
    figures: dict[str, float | None]
    limits: dict[str, float]


@dataclass(frozen=True)
class Entry:
    """A device at a commit. `reruns` are the latest of its other results there."""

    step: Step
    worst: Measured
    reruns: list[Measured]

    @property
    def marks(self) -> dict[str, str]:
        """What is notable beyond its status, in words."""
        step, marks = self.step, {}
        if drift := step.drift:
            marks["drift"] = f"drift: {drift.statistic} from {figure(drift.before)} to {figure(drift.after)}"
        if step.flaky:
            marks["flaky"] = "flaky: runs of this commit disagree"
        if redefined := [name for name in ("checks", "inputs") if name in step.changed]:
            marks["redefined"] = f"other {' and '.join(redefined)}"
        if record := step.acknowledgement:
            marks["acknowledged"] = f"{record.kind.replace('_', ' ')}: {record.note}"
        return marks


@dataclass(frozen=True)
class Row:
    commit: Commit
    entries: dict[str, Entry]
    # The commits after this one, up to the next row, at which none of the devices has a result.
    untested: int


def timelines_of(
    session: Session, project: Project, series: Sequence[Series], branch: str | None, paging: Paging
) -> list[Timeline]:
    """All of one branch, though left to itself each device would choose its own."""
    found = [timeline_of(session, project, each, branch, paging) for each in series]
    named = [timeline.branch for timeline in found if timeline.branch]
    shared = (
        project.trunk if any(each.branch == project.trunk for each in found) else min(named, default=None)
    )
    found = [
        each if each.branch == shared else timeline_of(session, project, each.series, shared, paging)
        for each in found
    ]
    return [each for each in found if each.branch == shared]


def rows_of(
    session: Session, project: Project, timelines: Sequence[Timeline], paging: Paging
) -> tuple[list[Row], int | None]:
    """A page of commits, newest first, and the cursor of the next."""
    tested = {step.commit for timeline in timelines for step in timeline.steps}
    commits = sorted(tested, key=lambda commit: -commit.position)[: paging.limit]
    if not commits:
        return [], None
    steps = [step for timeline in timelines for step in timeline.steps if step.commit in commits]
    entries: dict[Commit, dict[str, Entry]] = {commit: {} for commit in commits}
    for entry in _entries(session, steps):
        entries[entry.step.commit][entry.step.sample.device] = entry
    line = branch_line(session, project, timelines[0].branch)
    if paging.cursor is not None:
        line = line.before(session.get_one(Commit, paging.cursor).position)
    since = line.commits(Commit.position > commits[-1].position).with_only_columns(Commit.position)
    known = sorted(session.scalars(since))
    ends = [len(known), *(bisect_left(known, commit.position) for commit in commits[:-1])]
    rows = [
        Row(commit, entries[commit], end - bisect_right(known, commit.position))
        for commit, end in zip(commits, ends, strict=True)
    ]
    more = len(tested) > len(commits) or any(timeline.next for timeline in timelines)
    return rows, commits[-1].id if more else None


def likely_picks(rows: Sequence[Row]) -> list[int]:
    """The newest run, and the one before it on its device or else any other. Empty if there is no other."""
    samples = [entry.step.sample for row in rows for entry in row.entries.values()]
    others = [sample for sample in samples if sample.run_id != samples[0].run_id]
    others.sort(key=lambda sample: sample.device != samples[0].device)
    return [samples[0].run_id, others[0].run_id] if others else []


def _entries(session: Session, steps: Sequence[Step]) -> Iterator[Entry]:
    shown = [
        [step.sample, *[other for other in step.reruns if other != step.sample][-_RERUNS_SHOWN:]]
        for step in steps
    ]
    wanted = among(Result.id, (sample.id for samples in shown for sample in samples))
    query = select(Result.id, Result.report["checks"], *(getattr(Result, name) for name in METRICS))
    found = {
        result_id: (dict(zip(METRICS, figures, strict=True)), limits_of(checks or []))
        for result_id, checks, *figures in session.execute(query.where(wanted))
    }
    for step, samples in zip(steps, shown, strict=True):
        worst, *reruns = (Measured(sample, *found[sample.id]) for sample in samples)
        yield Entry(step, worst, reruns)


def limits_of(checks: Sequence[Json]) -> dict[str, float]:
    """The tightest bound on each metric. A check that mixes `atol` and `rtol` bounds neither alone."""
    bounds: list[tuple[str, object]] = [("tolerance_used", 1)]
    for check in checks:
        params = check["params"]
        if check["rule"] in ("exact", "ulp"):
            bounds.append(("max_ulp", check["limit"]))
        if check["rule"] == "allclose" and params.get("rtol") == 0:
            bounds.append(("max_abs", params.get("atol")))
        if check["rule"] == "allclose" and params.get("atol") == 0:
            bounds.append(("max_rel", params.get("rtol")))
    numbers = [(bound, metric) for metric, bound in bounds if isinstance(bound, int | float)]
    return {metric: bound for bound, metric in sorted(numbers, reverse=True)}
