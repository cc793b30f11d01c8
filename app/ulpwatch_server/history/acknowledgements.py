"""Known failures and accepted drifts."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch_server.database import now
from ulpwatch_server.history.models import Acknowledgement
from ulpwatch_server.history.placing import lock_project
from ulpwatch_server.history.samples import read_samples
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.projects.models import Project
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.queries import get_run
from ulpwatch_server.web import Paging


def acknowledge(session: Session, result_id: int, kind: str, **record: str | None) -> Acknowledgement:
    """`record` is the note, link, author and token. Saying the same again, as a retry does, adds nothing."""
    sample = next(iter(read_samples(session, Result.id == result_id)), None)
    if sample is None:
        raise NotFoundError(f"There is no result {result_id}.")
    state = "an infrastructure error" if sample.standing == "infrastructure" else f"status {sample.status}"
    if kind == "known_failure" and not sample.broken:
        raise InputError(f"result {result_id} has {state}, so it is no failure of the kernel", "kind")
    if kind == "accepted_drift" and sample.status != "passed":
        raise InputError(f"result {result_id} has {state}, and only one that passed can drift", "kind")
    project = get_run(session, sample.run_id).project
    lock_project(session, project)
    columns = {"series_id": sample.series_id, "result_id": result_id, "kind": kind, **record}
    if same := session.scalar(select(Acknowledgement).filter_by(withdrawn_at=None, **columns)):
        return same
    made = Acknowledgement(project_id=project.id, **columns)
    session.add(made)
    session.flush()
    session.refresh(made)
    return made


def withdraw(session: Session, acknowledgement_id: int) -> Acknowledgement:
    found = session.get(Acknowledgement, acknowledgement_id)
    if found is None:
        raise NotFoundError(f"There is no acknowledgement {acknowledgement_id}.")
    found.withdrawn_at = found.withdrawn_at or now()
    return found


def list_acknowledgements(session: Session, project: Project, paging: Paging) -> Sequence[Acknowledgement]:
    """Newest first, with those that were withdrawn, and without those that were posted with their result."""
    query = select(Acknowledgement).where(
        Acknowledgement.project_id == project.id, ~Acknowledgement.posted_with_result
    )
    if paging.cursor is not None:
        query = query.where(Acknowledgement.id < paging.cursor)
    return session.scalars(query.order_by(Acknowledgement.id.desc()).limit(paging.limit + 1)).all()
