"""The history page's table and chart: one case on several devices, lined up by commit."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import null, select
from sqlalchemy.orm import Session

from ulpwatch.html.charts import BandedScale
from ulpwatch.jsonable import Json
from ulpwatch.report.summary import figure
from ulpwatch_server.commits.lineage import branch_lineage
from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.reports import report_key
from ulpwatch_server.db.tables import Commit, Part, Project, Result, Series
from ulpwatch_server.history.samples import Sample
from ulpwatch_server.history.timeline import Step, Timeline, timeline_of
from ulpwatch_server.web.dependencies import Paging

METRICS = {
    "tolerance_used": "Tolerance used",
    "max_abs": "Max abs error",
    "rmse": "RMSE",
    "max_rel": "Max rel error",
    "max_ulp": "Max ULPs",
}
LAYER_METRICS = {
    "own_error": "Own error",
    "accumulated_error": "Built-up error",
    **{name: METRICS[name] for name in ("tolerance_used", "max_abs", "rmse")},
}
_LIMITED_BY_CHECKS = ("max_abs", "max_rel", "max_ulp")
_RERUNS_SHOWN = 8
_TOP, _PLOT, _BAND, _FOOT = 30, 230, 30, 40
_LABELS = 9
# Devices are drawn this far apart, or one would hide another that has the same error.
_DODGE = 1.3


@dataclass(frozen=True)
class Measured:
    """A sample with its value for each metric, and the limits that its checks set."""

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
        """Describes what is notable beyond its status."""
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
    session: Session,
    project: Project,
    series: Sequence[Series],
    branch: str | None,
    paging: Paging,
    part: str | None,
) -> list[Timeline]:
    """Returns the timelines of one and the same branch. By default each device would choose its own."""
    found = [timeline_of(session, project, each, branch, paging, part) for each in series]
    named = [timeline.branch for timeline in found if timeline.branch]
    shared = (
        project.trunk if any(each.branch == project.trunk for each in found) else min(named, default=None)
    )
    found = [
        each if each.branch == shared else timeline_of(session, project, each.series, shared, paging, part)
        for each in found
    ]
    return [each for each in found if each.branch == shared]


def rows_of(
    session: Session,
    project: Project,
    timelines: Sequence[Timeline],
    paging: Paging,
    metrics: Collection[str],
    drawn: str,
) -> tuple[list[Row], int | None]:
    """Returns a page of commits, newest first, and the cursor of the next. `drawn` is the chart's metric."""
    tested = {step.commit for timeline in timelines for step in timeline.steps}
    commits = sorted(tested, key=lambda commit: -commit.position)[: paging.limit]
    if not commits:
        return [], None
    entries: dict[Commit, dict[str, Entry]] = {commit: {} for commit in commits}
    steps = [step for timeline in timelines for step in timeline.steps if step.commit in entries]
    for entry in _entries(session, steps, timelines[0].part, metrics, drawn):
        entries[entry.step.commit][entry.step.sample.device] = entry
    lineage = branch_lineage(session, project, timelines[0].branch)
    if paging.cursor is not None:
        lineage = lineage.before(session.get_one(Commit, paging.cursor).position)
    since = lineage.commits(Commit.position > commits[-1].position).with_only_columns(Commit.position)
    known = sorted(session.scalars(since))
    ends = [len(known), *(bisect_left(known, commit.position) for commit in commits[:-1])]
    rows = [
        Row(commit, entries[commit], end - bisect_right(known, commit.position))
        for commit, end in zip(commits, ends, strict=True)
    ]
    more = len(tested) > len(commits) or any(timeline.next for timeline in timelines)
    return rows, commits[-1].id if more else None


def likely_picks(rows: Sequence[Row]) -> list[int]:
    """Returns two runs to compare: the newest, and the one before it on its device or else any other."""
    samples = [entry.step.sample for row in rows for entry in row.entries.values()]
    others = [sample for sample in samples if sample.run_id != samples[0].run_id]
    others.sort(key=lambda sample: sample.device != samples[0].device)
    return [samples[0].run_id, others[0].run_id] if others else []


def _entries(
    session: Session, steps: Sequence[Step], part: str | None, metrics: Collection[str], drawn: str
) -> Iterator[Entry]:
    shown = [
        [step.sample, *[other for other in step.reruns if other != step.sample][-_RERUNS_SHOWN:]]
        for step in steps
    ]
    wanted = in_ids(Result.id, (sample.id for samples in shown for sample in samples))
    columns = [getattr(Part if part else Result, name) for name in metrics]
    # A part's checks are not read, since they lie deep in a report that may have thousands of parts.
    needs_checks = drawn in _LIMITED_BY_CHECKS and not part
    query = select(Result.id, report_key(Result.report, "checks") if needs_checks else null(), *columns)
    if part:
        query = query.join(Part).where(Part.name == part)
    found = {
        result_id: (dict(zip(metrics, figures, strict=True)), limits_of(checks or []))
        for result_id, checks, *figures in session.execute(query.where(wanted))
    }
    for step, samples in zip(steps, shown, strict=True):
        worst, *reruns = (Measured(sample, *found[sample.id]) for sample in samples)
        yield Entry(step, worst, reruns)


def limits_of(checks: Sequence[Json]) -> dict[str, float]:
    """Returns the tightest bound on each metric.

    A check that mixes `atol` and `rtol` bounds neither alone.
    """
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


class Point(NamedTuple):
    x: float
    y: float
    slot: int
    entry: Entry
    measured: Measured


class Stroke(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    dashed: bool = False


class Chart:
    """The layout of the chart. x is in percent of its width, and y in pixels.

    Each row has a slot, oldest first, and so has each stretch of untested commits.
    """

    def __init__(self, rows: Sequence[Row], devices: Sequence[str], metric: str) -> None:
        self.metric, self.devices = metric, devices
        self.slots: list[Row | int] = [slot for row in reversed(rows) for slot in (row, row.untested) if slot]
        self.width = 100 / len(self.slots)
        entries = [entry for row in rows for entry in row.entries.values()]
        self._limits = {entry.worst.limits.get(metric) for entry in entries}
        values = [each.figures[metric] for entry in entries for each in (entry.worst, *entry.reruns)]
        self.scale = BandedScale([*values, *(x for x in self._limits if x is not None)], _TOP, _PLOT, _BAND)
        self.height = self.scale.bottom + _FOOT
        self.marks = {mark for entry in entries for mark in entry.marks}
        self.has_reruns = any(entry.reruns for entry in entries)
        self.statuses = {entry.worst.sample.status for entry in entries}

    def points(self, device: str) -> list[Point]:
        dodge = min(_DODGE, 0.7 * self.width / len(self.devices))
        shift = dodge * (self.devices.index(device) - (len(self.devices) - 1) / 2)
        return [
            Point(self._x(slot, shift), self._y(entry.worst), slot, entry, entry.worst)
            for slot, row in enumerate(self.slots)
            if isinstance(row, Row) and (entry := row.entries.get(device))
        ]

    def reruns(self, point: Point) -> list[Point]:
        return [point._replace(y=self._y(each), measured=each) for each in point.entry.reruns]

    def strokes(self, device: str) -> list[Stroke]:
        """Returns the lines between a device's points.

        They are dashed across commits at which it has no figure.
        """
        known = [point for point in self.points(device) if point.measured.figures[self.metric] is not None]
        return [Stroke(a.x, a.y, b.x, b.y, b.slot > a.slot + 1) for a, b in pairwise(known)]

    def limits(self) -> list[Stroke]:
        """One line if every result has the same limit, and else a piece under each commit's own."""
        if len(self._limits) == 1:
            spans = {(0.0, 100.0, limit) for limit in self._limits}
        else:
            spans = {
                (slot * self.width, (slot + 1) * self.width, entry.worst.limits.get(self.metric))
                for slot, row in enumerate(self.slots)
                if isinstance(row, Row)
                for entry in row.entries.values()
            }
        drawn = {(a, self.scale.position(limit), b) for a, b, limit in spans if limit is not None}
        return [Stroke(round(a, 2), y, round(b, 2), y) for a, y, b in sorted(drawn)]

    def gaps(self) -> list[tuple[float, int]]:
        """The left edge of each untested stretch, and its number of commits."""
        return [
            (round(n * self.width, 2), slot) for n, slot in enumerate(self.slots) if isinstance(slot, int)
        ]

    def labels(self) -> Iterator[tuple[float, Row]]:
        """Yields the commits to label, newest first, and far enough apart to read."""
        stride, free = math.ceil(len(self.slots) / _LABELS), len(self.slots)
        for slot, row in reversed(list(enumerate(self.slots))):
            if isinstance(row, Row) and slot <= free:
                free = slot - stride
                yield self._x(slot), row

    def _x(self, slot: int, shift: float = 0) -> float:
        return round((slot + 0.5) * self.width + shift, 2)

    def _y(self, measured: Measured) -> float:
        return self.scale.position(measured.figures[self.metric])
