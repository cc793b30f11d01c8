"""The look-ups that several packages share. `get_*` raises NotFoundError, and `find_*` returns None."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from http import HTTPStatus

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session, joinedload
from starlette.exceptions import HTTPException

from ulpwatch.errors import InputError
from ulpwatch.execution.result import run_status
from ulpwatch_server.db.engine import insert_missing, now
from ulpwatch_server.db.tables import NO_VERDICT, STATUSES, Project, Result, Run, Series

_NAMES_PER_QUERY = 5000


class NotFoundError(HTTPException):
    """Becomes a 404."""

    def __init__(self, detail: str) -> None:
        super().__init__(HTTPStatus.NOT_FOUND, detail)


@dataclass(frozen=True)
class Tally:
    """The number of a run's results with each status."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    # How many of the unchecked results could not have failed. These keep the run from passing.
    no_verdict: int = 0

    @property
    def status(self) -> str:
        return run_status(self.counts, self.no_verdict)

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def waiting(self) -> int:
        return self.counts["queued"] + self.counts["running"]


def find_project(session: Session, name: str) -> Project | None:
    return session.scalar(select(Project).where(Project.name == name)) if name.isprintable() else None


def get_project(session: Session, name: str) -> Project:
    project = find_project(session, name)
    if project is None:
        raise NotFoundError(f"There is no project {name!r}.")
    return project


def all_projects(session: Session, visible: ColumnElement[bool]) -> Sequence[Project]:
    return session.scalars(select(Project).where(visible).order_by(Project.name)).all()


def ensure_project(session: Session, name: str) -> Project:
    insert_missing(session, Project, [{"name": name}])
    return get_project(session, name)


def ensure_series(
    session: Session, project: Project, keys: Collection[tuple[str, str]]
) -> dict[tuple[str, str], int]:
    """Returns the id of each (name, device), and creates the series that are new."""
    rows = [{"project_id": project.id, "name": name, "device": device} for name, device in sorted(keys)]
    insert_missing(session, Series, rows)
    ids: dict[tuple[str, str], int] = {}
    for first in range(0, len(rows), _NAMES_PER_QUERY):
        names = [row["name"] for row in rows[first : first + _NAMES_PER_QUERY]]
        found = session.scalars(select(Series).where(Series.project_id == project.id, Series.name.in_(names)))
        ids |= {(series.name, series.device): series.id for series in found}
    return ids


def get_series(session: Session, project: Project, name: str, device: str | None) -> Series:
    """`device` may be left out if the case has run on only one."""
    query = select(Series).where(Series.project_id == project.id, Series.name == name)
    by_device = {series.device: series for series in session.scalars(query.order_by(Series.device))}
    if not by_device:
        raise NotFoundError(
            f"Project {project.name} has no case {name!r:.200}.{_did_you_mean(session, project, name)}"
        )
    devices = ", ".join(by_device)
    if not device and len(by_device) > 1:
        raise InputError(f"{name} has run on several devices, so name one of: {devices}", "device")
    if device and device not in by_device:
        raise NotFoundError(f"{name} has not run on the device {device!r:.200}, only on: {devices}.")
    return by_device[device or devices]


def get_run(session: Session, run_id: int) -> Run:
    run = session.get(Run, run_id)
    if run is None:
        raise NotFoundError(f"There is no run {run_id}.")
    return run


def count_results(session: Session, runs: Sequence[Run]) -> dict[int, Tally]:
    """Returns each run's tally, by its id."""
    tallies = {run.id: Tally() for run in runs}
    query = select(Result.run_id, Result.status, func.count()).where(Result.run_id.in_(tallies))
    for run_id, status, count in session.execute(query.group_by(Result.run_id, Result.status)):
        tallies[run_id].counts[status] = count
    if with_unchecked := [run_id for run_id, tally in tallies.items() if tally.counts["unchecked"]]:
        query = query.where(
            Result.run_id.in_(with_unchecked), Result.status == "unchecked", Result.error_kind == NO_VERDICT
        )
        for run_id, _, count in session.execute(query.group_by(Result.run_id, Result.status)):
            tallies[run_id] = replace(tallies[run_id], no_verdict=count)
    return tallies


def get_result(session: Session, result_id: int) -> Result:
    """Loads the result with its run and its case."""
    options = joinedload(Result.run), joinedload(Result.case)
    result = session.get(Result, result_id, options=options)
    if result is None:
        raise NotFoundError(f"There is no result {result_id}.")
    return result


def word_pattern(word: str) -> str:
    """Returns a regular expression, for both Python and PostgreSQL, that finds a search word in a case's
    name.

    `N=1` is not found in `N=16` or `BLOCK_N=1`.
    """
    before = r"(?<!\w)" if re.match(r"\w+=", word) else ""
    after = r"(?!\w|\.\d)" if re.search(r"\d\Z", word) and "=" in word else ""
    return f"(?i){before}{re.escape(word)}{after}"


def _did_you_mean(session: Session, project: Project, name: str) -> str:
    """Suggests the points of a sweep that was named without its brackets, or else the nearest spellings."""
    names = select(Series.name).where(Series.project_id == project.id).distinct().order_by(Series.name)
    likely = session.scalars(names.where(Series.name.istartswith(name[:200], autoescape=True)).limit(3)).all()
    likely = likely or get_close_matches(name[:200], session.scalars(names.limit(_NAMES_PER_QUERY)).all())
    return f" Did you mean {' or '.join(map(repr, likely))}?" if likely else ""


def cancel_results(session: Session, which: ColumnElement[bool]) -> int:
    """Cancels and counts the unfinished ones. Their workers lose their leases, and can write nothing more."""
    unfinished = update(Result).where(which, Result.status.in_(["queued", "running"]))
    cancelled = unfinished.values(status="cancelled", due_at=None, finished_at=now())
    return session.connection().execute(cancelled).rowcount
