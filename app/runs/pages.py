from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from app.hosts.queries import unserved_queues
from app.rendering import render
from app.results.queries import failures_first
from app.runs.queries import count_results, get_run
from app.web import Reading
from ulpwatch.limits import MAX_RESULTS_PER_RUN

router = APIRouter()

PAGE_SIZE = 100


@router.get("/runs/{run_id:id}")
def run_page(
    run_id: int, session: Reading, page: Annotated[int, Query(ge=1, le=MAX_RESULTS_PER_RUN)] = 1
) -> HTMLResponse:
    run = get_run(session, run_id)
    tally = count_results(session, [run])[run.id]
    results = failures_first(session, run.id, (page - 1) * PAGE_SIZE, PAGE_SIZE)
    return render(
        "run.html",
        run=run,
        tally=tally,
        results=results,
        unserved=unserved_queues(session, run.id),
        page=page,
        pages=-(-tally.total // PAGE_SIZE),
    )
