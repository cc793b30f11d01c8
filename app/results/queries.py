from collections.abc import Sequence

from sqlalchemy import ColumnElement, case, select
from sqlalchemy.orm import Session, defer, joinedload

from app.broker import Job
from app.problems import NotFoundError
from app.rendering import STATUS_ORDER
from app.results.models import Result
from app.runs.models import StoredCase
from app.tensors.queries import describer
from app.web import Paging
from ulpwatch.cases.plan import plan_point
from ulpwatch.cases.schema import Case
from ulpwatch.cases.single import Plan
from ulpwatch.cases.sweep import Point


def get_result(session: Session, result_id: int) -> Result:
    """With its run and its case."""
    options = joinedload(Result.run), joinedload(Result.case)
    result = session.get(Result, result_id, options=options)
    if result is None:
        raise NotFoundError(f"There is no result {result_id}.")
    return result


def list_results(session: Session, run_id: int, status: str | None, paging: Paging) -> Sequence[Result]:
    """In the order of submission, which stays the same while results arrive."""
    query = select(Result).where(Result.run_id == run_id, Result.id > (paging.cursor or 0))
    if status:
        query = query.where(Result.status == status)
    return session.scalars(query.order_by(Result.id).limit(paging.limit + 1)).all()


def failures_first(session: Session, run_id: int, offset: int, limit: int) -> Sequence[Result]:
    order = case({status: rank for rank, status in enumerate(STATUS_ORDER)}, value=Result.status), Result.id
    # Sorted as bare ids, so that only one page of reports is read.
    page = select(Result.id).where(Result.run_id == run_id).order_by(*order).offset(offset).limit(limit)
    query = select(Result).where(Result.id.in_(page)).order_by(*order)
    return session.scalars(query.options(defer(Result.log, raiseload=True))).all()


def jobs_where(session: Session, *conditions: ColumnElement[bool]) -> list[Job]:
    columns = Result.id, Result.run_id, Result.queue, Result.kernel_digest, StoredCase.time_limit_s
    return [
        Job(*row)
        for row in session.execute(select(*columns).join(Result.case).where(*conditions).order_by(Result.id))
    ]


def point_of(result: Result) -> Point:
    case = Case.parse(result.case.spec)
    return Point(result.name, case, result.dims, result.params, result.dtype, result.hard_values)


def plan_result(session: Session, result: Result) -> Plan:
    return plan_point(point_of(result), describer(session, result.run.project_id))
