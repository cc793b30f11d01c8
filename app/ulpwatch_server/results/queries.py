from collections.abc import Sequence

from sqlalchemy import ColumnElement, case, func, select
from sqlalchemy.orm import Session, joinedload

from ulpwatch.cases.plan import Plan
from ulpwatch.cases.run_plan import plan_point
from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import Point
from ulpwatch.report.summary import headline
from ulpwatch_server.broker import Job
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.results.models import Result
from ulpwatch_server.tensors.queries import describer
from ulpwatch_server.web import Paging

_REMARK_LENGTH = 400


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


def remarks_on(session: Session, result_ids: Sequence[int]) -> dict[int, str]:
    """Why a result has no verdict, or else its first warning. For one page, since it reads the reports."""
    warning = Result.report[("warnings", 0, "message")].as_string()
    remark = func.substr(func.coalesce(Result.note, warning), 1, _REMARK_LENGTH)
    unchecked = case((Result.status == "unchecked", Result.report))
    rows = session.execute(select(Result.id, remark, unchecked).where(Result.id.in_(result_ids)))
    return {
        result_id: headline(report) if report else text for result_id, text, report in rows if text or report
    }


def jobs_where(session: Session, *conditions: ColumnElement[bool]) -> list[Job]:
    jobs = select(Result.id, Result.run_id, Result.queue).where(*conditions).order_by(Result.id)
    return [Job(*row) for row in session.execute(jobs)]


def point_of(result: Result) -> Point:
    spec = Case.parse(result.case.spec)
    return Point(result.name, spec, result.dims, result.params, result.dtype, result.hard_values)


def plan_result(session: Session, result: Result) -> Plan:
    return plan_point(point_of(result), describer(session, result.run.project_id))
