"""Results for tests that compared nothing, and the known failures that a run brings with it."""

import re

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from ulpwatch.cases.labels import NO_BACKEND
from ulpwatch.cases.reported import ReportedCase
from ulpwatch_server.database import among
from ulpwatch_server.history.models import Acknowledgement
from ulpwatch_server.projects.models import Project, Series
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run
from ulpwatch_server.runs.schemas import RunIn

# A further attempt at a test, or its crash as stored data may name it. These come only when the test fails.
_OF_A_FAILURE = re.compile(r"( #\d+)?( #repeat \d+)+$| #error$")


def outcome_cases(session: Session, project: Project | None, request: RunIn) -> list[ReportedCase]:
    """Only tests with a history get one. That ends their failures, and keeps all other tests out of runs."""
    if project is None or not request.tests:
        return []
    present = {case.name for case in request.cases}
    of_device = Series.project_id == project.id, Series.device == (request.device or NO_BACKEND)
    absent = {
        series_id: (name, outcome)
        for series_id, name in session.execute(select(Series.id, Series.name).where(*of_device))
        if name not in present and (outcome := request.tests.get(_OF_A_FAILURE.sub("", name)))
    }
    newest = select(Result.element_count).where(Result.series_id == Series.id).order_by(Result.id.desc())
    compares = newest.limit(1).scalar_subquery().is_not(None)
    compared = set(session.scalars(select(Series.id).where(among(Series.id, absent), compares)))
    cases = []
    for series_id, (name, outcome) in absent.items():
        is_the_test = name in request.tests
        if outcome == "xfailed" and is_the_test:
            cases.append(
                ReportedCase(name=name, status="error", message="It failed, as expected.", known="xfail")
            )
        # A comparison that was deleted has not passed.
        elif not (is_the_test and series_id in compared):
            cases.append(ReportedCase(name=name, status="passed", message="The test did not fail."))
    return cases


def add_known_failures(session: Session, run: Run, request: RunIn, token: str) -> None:
    notes = {case.name: case.known for case in request.cases if isinstance(case, ReportedCase) and case.known}
    if not notes:
        return
    shared = {
        "project_id": run.project_id,
        "kind": "known_failure",
        "token": token,
        "posted_with_result": True,
    }
    results = session.execute(select(Result.id, Result.series_id, Result.name).where(Result.run_id == run.id))
    rows = [
        {**shared, "result_id": result_id, "series_id": series_id, "note": notes[name]}
        for result_id, series_id, name in results
        if name in notes
    ]
    session.execute(insert(Acknowledgement), rows)
