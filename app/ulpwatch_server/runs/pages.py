"""The run page, and its forms."""

from collections.abc import Sequence
from typing import Annotated, get_args

from fastapi import APIRouter, BackgroundTasks, Query, Response
from fastapi.responses import HTMLResponse
from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from ulpwatch.assertions.audit import audit_headline, percent, shortlist, why_no_suggestion
from ulpwatch.errors import ErrorKind
from ulpwatch.report.summary import headline
from ulpwatch_server.auth.callers import CallerDep
from ulpwatch_server.db.engine import MAX_ID
from ulpwatch_server.db.lookups import count_results, get_run
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.runs.actions import RerunCases, cancel, count_reruns, rerun, rerun_refusals
from ulpwatch_server.runs.overview import Overview, snapshot_of
from ulpwatch_server.runs.results_table import CHANGE_LABELS, Selection
from ulpwatch_server.runs.sweeps import usage_class, usage_figure
from ulpwatch_server.web.dependencies import ServiceDep, SessionDep, render, see_other
from ulpwatch_server.web.request_limits import form_router
from ulpwatch_server.workers.queues import unserved_queues

_NEIGHBOURS, _SIBLINGS = 20, 6
_REMARK_LENGTH = 400

router = APIRouter()
forms = form_router()


@router.get("/runs/{run_id:id}")
def run_page(
    run_id: int,
    session: SessionDep,
    service: ServiceDep,
    caller: CallerDep,
    selection: Annotated[Selection, Query()],
) -> HTMLResponse:
    run = get_run(session, run_id)
    source = [get_run(session, run.rerun_of)] if run.rerun_of else []
    siblings = _runs_of_commit(session, run, _SIBLINGS)
    tallies = count_results(session, [run, *source, *siblings])
    view = Overview(selection, snapshot_of(session, run))
    return render(
        "run.html",
        run=run,
        tally=tallies[run.id],
        tallies=tallies,
        view=view,
        selection=selection,
        remarks=_remarks_on(session, [entry.id for entry in view.rows if not entry.broken]),
        unserved=unserved_queues(session, run.id),
        siblings=siblings,
        neighbours=_neighbours(session, run, _NEIGHBOURS),
        reruns=count_reruns(session, run),
        rerun_refusals=rerun_refusals(session, service, caller, run),
        audit_headline=audit_headline,
        why_no_suggestion=why_no_suggestion,
        percent=percent,
        shortlist=shortlist,
        usage_class=usage_class,
        usage_figure=usage_figure,
        CHANGE_LABELS=CHANGE_LABELS,
        ERROR_KINDS=get_args(ErrorKind),
    )


@router.get("/runs/{run_id:id}/progress")
def run_progress(run_id: int, session: SessionDep) -> HTMLResponse:
    """An open page polls this every second. It reads only indexes and the waiting results."""
    run = get_run(session, run_id)
    tally = count_results(session, [run])[run.id]
    return render("run/progress.html", run=run, tally=tally, unserved=unserved_queues(session, run.id))


@forms.post("/runs/{run_id:id}/cancel")
def cancel_from_page(run_id: int, service: ServiceDep) -> Response:
    return see_other(f"/runs/{cancel(service, run_id).id}")


@forms.post("/runs/{run_id:id}/rerun")
def rerun_from_page(
    run_id: int,
    service: ServiceDep,
    caller: CallerDep,
    background: BackgroundTasks,
    cases: RerunCases = "all",
    after: Annotated[int, Query(ge=0, le=MAX_ID)] = 0,
) -> Response:
    """`after` counts the reruns that the page knew of, so two clicks on one page ask for the same run."""
    run, jobs = rerun(service, caller, run_id, cases, f"rerun {after + 1} of run {run_id}: {cases}")
    background.add_task(service.broker.wake, jobs)
    return see_other(f"/runs/{run.id}")


def _neighbours(session: Session, run: Run, limit: int) -> Sequence[Run]:
    """Returns the project's newest other runs."""
    others = select(Run).where(Run.project_id == run.project_id, Run.id != run.id)
    return session.scalars(others.order_by(Run.id.desc()).limit(limit)).all()


def _runs_of_commit(session: Session, run: Run, limit: int) -> Sequence[Run]:
    """Returns the newest other runs of the same commit."""
    others = select(Run).where(Run.commit_id == run.commit_id, Run.id != run.id)
    return session.scalars(others.order_by(Run.id.desc()).limit(limit)).all() if run.commit_id else []


def _remarks_on(session: Session, result_ids: Sequence[int]) -> dict[int, str]:
    """Returns why each result has no verdict, or else its first warning.

    It reads reports, so give it one page.
    """
    warning = Result.report[("warnings", 0, "message")].as_string()
    remark = func.substr(func.coalesce(Result.note, warning), 1, _REMARK_LENGTH)
    unchecked = case((Result.status == "unchecked", Result.report))
    rows = session.execute(select(Result.id, remark, unchecked).where(Result.id.in_(result_ids)))
    return {
        result_id: headline(report) if report else text for result_id, text, report in rows if text or report
    }
