"""The newest tested commits of a line, with their runs. States and recent changes are read from these."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, or_, select, union_all
from sqlalchemy.orm import Session

from ulpwatch_server.database import among
from ulpwatch_server.history.lines import Line, branch_line, has_result
from ulpwatch_server.projects.models import Commit, Project
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run

# A case that has not run for this many tested commits is retired.
REVISIONS_READ = 50
# The sum keeps a planner off the index by series, which would walk the results of every commit.
SERIES = (Result.series_id + 0).label("series")


class RunInfo(NamedTuple):
    id: int
    commit_id: int | None
    rerun_of: int | None
    suite: str | None
    device: str | None
    created_at: datetime
    builds_on_id: int | None


@dataclass(frozen=True)
class Revision:
    """A tested commit with all its runs or, on a branch without commits, one run with its reruns."""

    commit: Commit | None
    # Oldest first.
    runs: list[RunInfo]

    @property
    def run_ids(self) -> list[int]:
        return [run.id for run in self.runs]

    @property
    def tested_at(self) -> datetime:
        return self.runs[-1].created_at


@dataclass(frozen=True)
class Recent:
    line: Line
    # Newest first. A revision's index is its age.
    revisions: list[Revision]

    @cached_property
    def age_of_run(self) -> dict[int, int]:
        """The newest revision's runs come first."""
        return {run.id: age for age, revision in enumerate(self.revisions) for run in revision.runs}

    @cached_property
    def runs(self) -> dict[int, RunInfo]:
        """In the same order."""
        return {run.id: run for revision in self.revisions for run in revision.runs}

    def by_age(self, runs: Mapping[int, int]) -> dict[int, list[int]]:
        """Series, by the age of the run that each is mapped to."""
        ages = defaultdict(list)
        for series_id, run_id in runs.items():
            ages[self.age_of_run[run_id]].append(series_id)
        return ages

    def revision_of(self, run_id: int) -> Revision:
        return self.revisions[self.age_of_run[run_id]]

    def runs_between(self, newest: int, oldest: int) -> ColumnElement[bool]:
        """Of a result, by age and with both ends."""
        return among(Result.run_id, (run for run, age in self.age_of_run.items() if newest <= age <= oldest))

    def results_of(self, series_by_age: Mapping[int, Collection[int]]) -> ColumnElement[bool]:
        """Those of some series at some ages. It seeks for each."""
        parts = [
            select(Result.id).where(among(Result.run_id, runs), among(Result.series_id, ids)).correlate(None)
            for ids, runs in self._runs(series_by_age) or [((), ())]
        ]
        # A union, since SQLite may answer alternatives by reading the whole table.
        return Result.id.in_(union_all(*parts))

    def index_entries_of(
        self, series_by_age: Mapping[int, Collection[int]], all_to: int
    ) -> ColumnElement[bool]:
        """The same and every result up to the age `all_to`, for a query that reads only the index by run."""
        runs = (run for run, age in self.age_of_run.items() if age <= all_to or age in series_by_age)
        some = (
            among(Result.run_id, runs) & among(SERIES.element, ids) for ids, runs in self._runs(series_by_age)
        )
        return and_(among(Result.run_id, runs), or_(self.runs_between(0, all_to), *some))

    def _runs(
        self, series_by_age: Mapping[int, Collection[int]]
    ) -> list[tuple[Iterable[int], Iterable[int]]]:
        runs_by_series: dict[frozenset[int], list[int]] = defaultdict(list)
        for age, series in series_by_age.items():
            runs_by_series[frozenset(series)] += self.revisions[age].run_ids
        return list(runs_by_series.items())


_RUNS = select(*(getattr(Run, name) for name in RunInfo._fields))


def recent_on(session: Session, line: Line) -> Recent:
    """Where a branch has merged the trunk, its own commits are followed by those of the trunk from there."""
    parts = [line]
    if line.merged:
        parts = [replace(line, fork=None), Line(line.project_id, fork=line.merged)]
    tested = (part.commits(has_result(of_run=line.runs)).limit(REVISIONS_READ) for part in parts)
    commits = [commit for query in tested for commit in session.scalars(query)][:REVISIONS_READ]
    query = _RUNS.join(Run.commit).where(among(Run.commit_id, (commit.id for commit in commits)), line.runs)
    runs = defaultdict(list)
    for run in map(RunInfo._make, session.execute(query.order_by(Run.id))):
        runs[run.commit_id].append(run)
    return Recent(line, [Revision(commit, _without_old_merges(runs[commit.id])) for commit in commits])


def _without_old_merges(runs: list[RunInfo]) -> list[RunInfo]:
    """A trial merge tested other code than a later run of its suite that builds on something else."""
    targets: dict[tuple[str | None, str | None], int | None] = {
        (run.suite, run.device): run.builds_on_id for run in runs if run.suite and not run.rerun_of
    }
    return [x for x in runs if x.builds_on_id in (None, targets.get((x.suite, x.device), x.builds_on_id))]


def recent_on_branch(session: Session, project: Project, name: str | None) -> Recent:
    """None stands for the runs that name no branch."""
    recent = recent_on(session, branch_line(session, project, name))
    return recent if recent.revisions else Recent(recent.line, _without_commits(session, project, name))


def _without_commits(session: Session, project: Project, name: str | None) -> list[Revision]:
    query = _RUNS.where(Run.project_id == project.id, Run.branch == name, Run.commit_id.is_(None))
    if name == project.trunk and name is not None:
        # A fork's pull request may come from a branch of the same name.
        query = query.where(Run.pull_request.is_(None))
    originals = query.where(Run.rerun_of.is_(None)).order_by(Run.id.desc()).limit(REVISIONS_READ)
    families = {run.id: [run] for run in map(RunInfo._make, session.execute(originals))}
    revisions = [Revision(None, runs) for runs in families.values()]
    reruns = query.where(Run.rerun_of >= min(families, default=0)).order_by(Run.id)
    # A rerun repeats old code, however late it is.
    for run in map(RunInfo._make, session.execute(reruns)):
        if run.rerun_of in families:
            families[run.id] = families[run.rerun_of]
            families[run.id].append(run)
    return revisions
