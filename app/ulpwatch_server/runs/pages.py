from typing import Annotated, get_args

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from ulpwatch.errors import ErrorKind
from ulpwatch_server.auth.callers import TheCaller
from ulpwatch_server.comparing import is_comparison
from ulpwatch_server.hosts.queries import unserved_queues
from ulpwatch_server.rendering import render
from ulpwatch_server.results.queries import remarks_on
from ulpwatch_server.runs.overview import Overview
from ulpwatch_server.runs.queries import count_results, get_run, neighbours, runs_of_commit
from ulpwatch_server.runs.rerun import count_reruns, rerun_refusals
from ulpwatch_server.runs.selection import CHANGE_LABELS, Selection
from ulpwatch_server.runs.snapshots import snapshot_of
from ulpwatch_server.usage import usage_class, usage_figure
from ulpwatch_server.web import Reading, TheService

router = APIRouter()

_NEIGHBOURS, _OF_THE_COMMIT = 20, 6


@router.get("/runs/{run_id:id}")
def run_page(
    run_id: int,
    session: Reading,
    service: TheService,
    caller: TheCaller,
    selection: Annotated[Selection, Query()],
) -> HTMLResponse:
    run = get_run(session, run_id)
    source = [get_run(session, run.rerun_of)] if run.rerun_of else []
    siblings = runs_of_commit(session, run, _OF_THE_COMMIT)
    # Counted first: a page that says that the run has ended must hold all its verdicts.
    tallies = count_results(session, [run, *source, *siblings])
    view = Overview(selection, snapshot_of(session, run, tallies[run.id]))
    return render(
        "run.html",
        run=run,
        tally=tallies[run.id],
        tallies=tallies,
        view=view,
        selection=selection,
        remarks=remarks_on(session, [entry.id for entry in view.rows if not entry.broken]),
        unserved=unserved_queues(session, run.id),
        siblings=siblings,
        neighbours=neighbours(session, run, _NEIGHBOURS),
        reruns=count_reruns(session, run),
        rerun_refusals=rerun_refusals(session, service, caller, run),
        is_comparison=is_comparison,
        usage_class=usage_class,
        usage_figure=usage_figure,
        CHANGE_LABELS=CHANGE_LABELS,
        ERROR_KINDS=get_args(ErrorKind),
    )


@router.get("/runs/{run_id:id}/progress")
def run_progress(run_id: int, session: Reading) -> HTMLResponse:
    """What an open page asks for every second. It reads only indexes and the waiting results."""
    run = get_run(session, run_id)
    tally = count_results(session, [run])[run.id]
    return render("run/progress.html", run=run, tally=tally, unserved=unserved_queues(session, run.id))
