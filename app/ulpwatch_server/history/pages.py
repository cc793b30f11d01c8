"""One case over commits, as a page and as files."""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, JSONResponse
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ulpwatch.client.history_csv import history_csv
from ulpwatch.errors import look_up, within
from ulpwatch_server.database import MAX_ID
from ulpwatch_server.history import compare_page
from ulpwatch_server.history.cases_page import list_cases, suggest_cases
from ulpwatch_server.history.chart import Chart
from ulpwatch_server.history.chart_rows import METRICS, likely_picks, rows_of, timelines_of
from ulpwatch_server.history.schemas import HistoryOut
from ulpwatch_server.history.timeline import MAX_UNTESTED, Blame
from ulpwatch_server.projects.models import Project, Series
from ulpwatch_server.projects.queries import get_project, get_series
from ulpwatch_server.projects.schemas import QueryText
from ulpwatch_server.rendering import render
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run
from ulpwatch_server.web import BaseUrl, Paging, Reading

COMMITS_SHOWN = 40
COMMITS_DOWNLOADED = 2000
DEVICES_DRAWN = 12
_BRANCHES_OFFERED = 50

Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID)]

router = APIRouter()
router.include_router(compare_page.router)


@router.get("/projects/{project}/history")
def history_page(
    project: str,
    session: Reading,
    case: QueryText = "",
    device: QueryText = "",
    branch: QueryText = "",
    metric: str = "",
    cursor: Cursor = None,
    q: QueryText = "",
    after: QueryText = "",
) -> HTMLResponse:
    found = get_project(session, project)
    if not case:
        return list_cases(session, found, q, after, branch)
    if not (everywhere := _series(session, found, case)):
        return suggest_cases(session, found, case, branch)
    metric = metric.lower() or "tolerance_used"
    with within("metric"):
        look_up("metric", metric, METRICS)
    series = [get_series(session, found, case, device)] if device else everywhere[:DEVICES_DRAWN]
    paging = Paging(COMMITS_SHOWN, cursor)
    timelines = timelines_of(session, found, series, branch or None, paging)
    rows, older = rows_of(session, found, timelines, paging)
    drawn = sorted({name for row in rows for name in row.entries})
    broken = [each for each in timelines if each.blame.first_bad]
    broken.sort(key=lambda each: each.blame.fixed_at is not None)
    return render(
        "history/case.html",
        project=found,
        asked={"case": case, "device": device, "branch": branch, "metric": metric, "cursor": cursor},
        branch=timelines[0].branch,
        branches=_recent_branches(session, found),
        devices=[each.device for each in everywhere],
        left_out=0 if device else len(everywhere) - len(series),
        blames={each.series.device: each.blame for each in broken},
        lapsed={each.series.device for each in broken if cursor is None and each.has_lapsed},
        rows=rows,
        older=older,
        picks=likely_picks(rows),
        chart=Chart(rows, drawn, metric) if rows else None,
        latest=None if rows else _latest_result(session, series),
        bisect_command=bisect_command,
        METRICS=METRICS,
        MAX_UNTESTED=MAX_UNTESTED,
        COMMITS_DOWNLOADED=COMMITS_DOWNLOADED,
    )


@router.get("/projects/{project}/history.{kind}")
def download_history(
    project: str,
    kind: Literal["csv", "json"],
    case: QueryText,
    session: Reading,
    base_url: BaseUrl,
    device: QueryText = "",
    branch: QueryText = "",
    cursor: Cursor = None,
) -> Response:
    """The API's answer for each device, as a list or as one table."""
    found = get_project(session, project)
    series = (not device and _series(session, found, case)) or [get_series(session, found, case, device)]
    timelines = timelines_of(session, found, series, branch or None, Paging(COMMITS_DOWNLOADED, cursor))
    histories = [HistoryOut.of(timeline, base_url).model_dump(mode="json") for timeline in timelines]
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", f"history {case} {device}"))[:100]
    headers = {"Content-Disposition": f'attachment; filename="{stem}.{kind}"'}
    if kind == "json":
        return JSONResponse(histories, headers=headers)
    first, *others = map(history_csv, histories)
    table = first + "".join(text.partition("\n")[2] for text in others)
    return Response(table, headers=headers, media_type="text/csv")


def bisect_command(blame: Blame) -> str | None:
    """A commit's name is any text, and git would take one that starts with a dash for an option."""
    ends = [end for end in (blame.first_bad, blame.last_good) if end and not end.startswith("-")]
    return shlex.join(["git", "bisect", "start", *ends]) if len(ends) == 2 else None


def _series(session: Session, project: Project, name: str) -> Sequence[Series]:
    query = select(Series).where(Series.project_id == project.id, Series.name == name)
    return session.scalars(query.order_by(Series.device)).all()


def _latest_result(session: Session, series: Sequence[Series]) -> int | None:
    return session.scalar(select(func.max(Result.id)).where(Result.series_id.in_(each.id for each in series)))


def _recent_branches(session: Session, project: Project) -> list[str]:
    runs = select(Run.branch).where(Run.project_id == project.id).order_by(Run.id.desc())
    names = dict.fromkeys([project.trunk, *session.scalars(runs.limit(20 * _BRANCHES_OFFERED))])
    return [name for name in names if name][:_BRANCHES_OFFERED]
