"""The history pages: a project's list of cases, and one case over commits, also as CSV and JSON."""

import re
import shlex
from collections.abc import Sequence
from difflib import get_close_matches
from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, JSONResponse
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from ulpwatch.client.history_csv import history_csv
from ulpwatch.errors import look_up, within
from ulpwatch_server.db.engine import MAX_ID, int_parameter
from ulpwatch_server.db.lookups import get_project, get_series, word_pattern
from ulpwatch_server.db.tables import Project, Result, Run, Series
from ulpwatch_server.history.api import HistoryOut
from ulpwatch_server.history.chart import LAYER_METRICS, METRICS, Chart, likely_picks, rows_of, timelines_of
from ulpwatch_server.history.parts import latest_part
from ulpwatch_server.history.state import State, home_branch, recent_on_branch, states_of
from ulpwatch_server.history.timeline import MAX_UNTESTED, Blame, Timeline
from ulpwatch_server.web.dependencies import BaseUrl, Paging, QueryText, SessionDep, render

COMMITS_SHOWN = 40
_COMMITS_DOWNLOADED = 2000
_DEVICES_DRAWN = 12
_BRANCHES_OFFERED = 50
_CASES_PER_PAGE = 100
_MAX_SEARCH_WORDS = 10
_SPELLINGS_TRIED = 5000
_NEWEST_JUDGES = (
    select(Result.judged_by, Run.suite)
    .join(Result.run)
    .where(Result.series_id == int_parameter("series"))
    .order_by(Result.id.desc())
    .limit(COMMITS_SHOWN)
)

Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID)]
Cases = dict[str, list[tuple[str, State | None]]]

router = APIRouter()


@router.get("/projects/{project}/history")
def history_page(
    project: str,
    session: SessionDep,
    base_url: BaseUrl,
    case: QueryText = "",
    device: QueryText = "",
    branch: QueryText = "",
    part: QueryText = "",
    metric: str = "",
    cursor: Cursor = None,
    q: QueryText = "",
    after: QueryText = "",
) -> HTMLResponse:
    found = get_project(session, project)
    if not case:
        return _list_cases(session, found, q, after, branch)
    if not (all_series := _series(session, found, case)):
        return _suggest_cases(session, found, case, branch)
    is_layer = bool(part) and latest_part(session, all_series, part).is_layer
    metrics = LAYER_METRICS if is_layer else METRICS
    metric = metric.lower() or next(iter(metrics))
    with within("metric"):
        look_up("metric", metric, metrics)
    series = [get_series(session, found, case, device)] if device else all_series[:_DEVICES_DRAWN]
    paging = Paging(COMMITS_SHOWN, cursor)
    timelines = timelines_of(session, found, series, branch or None, paging, part or None)
    rows, older = rows_of(session, found, timelines, paging, metrics, metric)
    drawn = sorted({name for row in rows for name in row.entries})
    broken = [each for each in timelines if each.blame.first_bad]
    broken.sort(key=lambda each: each.blame.fixed_at is not None)
    return render(
        "history/case.html",
        project=found,
        asked={
            "case": case,
            "device": device,
            "branch": branch,
            "part": part,
            "metric": metric,
            "cursor": cursor,
        },
        branch=timelines[0].branch,
        branches=_recent_branches(session, found),
        devices=[each.device for each in all_series],
        left_out=0 if device else len(all_series) - len(series),
        blames={each.series.device: each.blame for each in broken},
        lapsed={each.series.device for each in broken if cursor is None and each.has_lapsed},
        rows=rows,
        older=older,
        picks=likely_picks(rows),
        chart=Chart(rows, drawn, metric) if rows else None,
        latest=None if rows else _latest_result(session, series),
        commands={each.series.device: _bisect_commands(session, found, each, base_url) for each in timelines},
        drifts={each.series.device: ends for each in timelines if (ends := _drift_ends(each))},
        METRICS=metrics,
        MAX_UNTESTED=MAX_UNTESTED,
        COMMITS_DOWNLOADED=_COMMITS_DOWNLOADED,
    )


@router.get("/projects/{project}/history.{kind}")
def download_history(
    project: str,
    kind: Literal["csv", "json"],
    case: QueryText,
    session: SessionDep,
    base_url: BaseUrl,
    device: QueryText = "",
    branch: QueryText = "",
    part: QueryText = "",
    cursor: Cursor = None,
) -> Response:
    """Gives the API's answer for each device, as a JSON list or as one table."""
    found = get_project(session, project)
    series = (not device and _series(session, found, case)) or [get_series(session, found, case, device)]
    if part:
        latest_part(session, series, part)
    paging = Paging(_COMMITS_DOWNLOADED, cursor)
    timelines = timelines_of(session, found, series, branch or None, paging, part or None)
    histories = [HistoryOut.of(session, each, base_url).model_dump(mode="json") for each in timelines]
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", f"history {case} {part} {device}"))[:100]
    headers = {"Content-Disposition": f'attachment; filename="{stem}.{kind}"'}
    if kind == "json":
        return JSONResponse(histories, headers=headers)
    first, *others = map(history_csv, histories)
    table = first + "".join(text.partition("\n")[2] for text in others)
    return Response(table, headers=headers, media_type="text/csv")


def _drift_ends(timeline: Timeline) -> tuple[str, str] | None:
    """The commits between which the error last grew, unless the case fails or the drift was accepted."""
    if timeline.blame.first_bad and not timeline.blame.fixed_at:
        return None
    passed = [step for step in timeline.steps if step.sample.status == "passed"]
    for number, step in enumerate(passed):
        if drift := step.drift:
            errors = ((x.commit.sha, getattr(x.sample, drift.statistic, None)) for x in passed[number + 1 :])
            good = next((sha for sha, error in errors if error is not None and error <= drift.before), None)
            return (good, step.commit.sha) if good and not step.acknowledgement else None
    return None


def _first_bad_that_ran(timeline: Timeline) -> str | None:
    """`ulpwatch bisect` steps over a commit that does not compile, so it cannot start from one."""
    shas = [step.commit.sha for step in timeline.steps]
    if timeline.blame.first_bad not in shas:
        return timeline.blame.first_bad
    for step in timeline.steps[shas.index(timeline.blame.first_bad) :: -1]:
        if step.sample.status == "passed":
            break
        if step.sample.status == "failed" or step.sample.error_kind in ("crash", "timeout"):
            return step.commit.sha
    return None


def _bisect_commands(
    session: Session, project: Project, timeline: Timeline, server: str
) -> dict[str, str | None]:
    """For the `break` and the `drift`. A result that was judged elsewhere, such as pytest's, has no suite."""
    series, blame = timeline.series, timeline.blame
    recent = session.execute(_NEWEST_JUDGES, {"series": series.id}).all()
    commands = {"break": bisect_command(blame), "drift": None}
    if not (recent and recent[0].judged_by == "worker"):
        return commands
    suite = next((x.suite for x in recent if x.suite), "SUITE")

    def command(good: str, bad: str) -> str:
        options = {"good": good, "bad": bad, "case": series.name, "device": series.device}
        options |= {"branch": timeline.branch or "", "project": project.name, "server": server}
        words = [f"--{name}={value}" for name, value in options.items() if value]
        return shlex.join(["ulpwatch", "bisect", f"./{suite}" if suite.startswith("-") else suite, *words])

    if blame.last_good and (bad := _first_bad_that_ran(timeline)):
        commands["break"] = command(blame.last_good, bad)
    if ends := _drift_ends(timeline):
        commands["drift"] = command(*ends)
    return commands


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


def _list_cases(session: Session, project: Project, search: str, after: str, branch: str) -> HTMLResponse:
    names = session.scalars(
        _case_names(project, search).where(Series.name > after).limit(_CASES_PER_PAGE + 1)
    ).all()
    last = names[_CASES_PER_PAGE - 1] if len(names) > _CASES_PER_PAGE else None
    return _cases_page(
        session, project, names[:_CASES_PER_PAGE], branch, HTTPStatus.OK, q=search, after=after, last=last
    )


def _suggest_cases(session: Session, project: Project, name: str, branch: str) -> HTMLResponse:
    """For an unknown case, lists the names that contain it, or else the nearest spellings."""
    names = session.scalars(_case_names(project, name).limit(_CASES_PER_PAGE)).all() or get_close_matches(
        name[:200], session.scalars(_case_names(project, "").limit(_SPELLINGS_TRIED)).all(), n=10
    )
    return _cases_page(session, project, names, branch, HTTPStatus.NOT_FOUND, q=name, unknown=True)


def _cases_page(
    session: Session,
    project: Project,
    names: Sequence[str],
    asked: str,
    status: HTTPStatus,
    **context: object,
) -> HTMLResponse:
    branch = asked or home_branch(session, project)
    cases = _states_by_case(session, project, branch, names)
    return render(
        "history/cases.html", status, project=project, cases=cases, branch=branch, asked=asked, **context
    )


def _case_names(project: Project, search: str) -> Select[str]:
    words = [word[:1000] for word in search.split()[:_MAX_SEARCH_WORDS]]
    found = [Series.name.icontains(word, autoescape=True) for word in words]
    # SQLite calls back into Python for a pattern, so it sees only the names that are left.
    found += [Series.name.regexp_match(word_pattern(word)) for word in words if "=" in word]
    return select(Series.name).where(Series.project_id == project.id, *found).distinct().order_by(Series.name)


def _states_by_case(session: Session, project: Project, branch: str | None, names: Sequence[str]) -> Cases:
    """Returns each name's devices, with their state on the branch if they have one."""
    query = select(Series).where(Series.project_id == project.id, Series.name.in_(names))
    series = session.scalars(query.order_by(Series.device)).all()
    states = states_of(session, recent_on_branch(session, project, branch), [each.id for each in series])
    found: Cases = {name: [] for name in names}
    for each in series:
        found[each.name].append((each.device, states.get(each.id)))
    return found
