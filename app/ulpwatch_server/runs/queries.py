from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from ulpwatch.execution.result import run_status
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.projects.models import Project
from ulpwatch_server.results.models import NO_VERDICT, STATUSES, Result
from ulpwatch_server.runs.models import Run
from ulpwatch_server.web import Paging


@dataclass(frozen=True)
class Tally:
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    # Of the unchecked results, those that keep the run from passing.
    vacuous: int = 0

    @property
    def status(self) -> str:
        return run_status({**self.counts, "error": self.counts["error"] + self.vacuous})

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def waiting(self) -> int:
        return self.counts["queued"] + self.counts["running"]


def get_run(session: Session, run_id: int) -> Run:
    run = session.get(Run, run_id)
    if run is None:
        raise NotFoundError(f"There is no run {run_id}.")
    return run


def list_runs(
    session: Session, visible: ColumnElement[bool], project: Project | None, paging: Paging
) -> Sequence[Run]:
    """Newest first."""
    query = select(Run).order_by(Run.id.desc()).limit(paging.limit + 1)
    query = query.where(Run.project_id == project.id if project else Run.project.has(visible))
    if paging.cursor is not None:
        query = query.where(Run.id < paging.cursor)
    return session.scalars(query).all()


def latest_runs(session: Session) -> Sequence[Run]:
    """Each project's newest."""
    newest = select(func.max(Run.id)).where(Run.project_id == Project.id).correlate(Project).scalar_subquery()
    return session.scalars(select(Run).where(Run.id.in_(select(newest).select_from(Project)))).all()


def count_results(session: Session, runs: Sequence[Run]) -> dict[int, Tally]:
    tallies = {run.id: Tally() for run in runs}
    query = select(Result.run_id, Result.status, func.count()).where(Result.run_id.in_(tallies))
    for run_id, status, count in session.execute(query.group_by(Result.run_id, Result.status)):
        tallies[run_id].counts[status] = count
    if unsure := [run_id for run_id, tally in tallies.items() if tally.counts["unchecked"]]:
        query = query.where(
            Result.run_id.in_(unsure), Result.status == "unchecked", Result.error_kind == NO_VERDICT
        )
        for run_id, _, count in session.execute(query.group_by(Result.run_id, Result.status)):
            tallies[run_id] = replace(tallies[run_id], vacuous=count)
    return tallies


def neighbours(session: Session, run: Run, limit: int) -> Sequence[Run]:
    """The project's newest other runs."""
    others = select(Run).where(Run.project_id == run.project_id, Run.id != run.id)
    return session.scalars(others.order_by(Run.id.desc()).limit(limit)).all()


def runs_of_commit(session: Session, run: Run, limit: int) -> Sequence[Run]:
    """The newest others."""
    others = select(Run).where(Run.commit_id == run.commit_id, Run.id != run.id)
    return session.scalars(others.order_by(Run.id.desc()).limit(limit)).all() if run.commit_id else []
