"""Any two runs of a project, side by side."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse, RedirectResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError, look_up, within
from ulpwatch_server.auth.callers import Caller, TheCaller
from ulpwatch_server.auth.owners import require_access
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.database import MAX_ID, among
from ulpwatch_server.history.baseline import baseline_run
from ulpwatch_server.history.chart_rows import METRICS
from ulpwatch_server.history.pairing import Comparison, Pair, compare_runs
from ulpwatch_server.projects.schemas import QueryText
from ulpwatch_server.rendering import render
from ulpwatch_server.results.models import Result
from ulpwatch_server.runs.models import Run
from ulpwatch_server.runs.queries import count_results, get_run
from ulpwatch_server.tensors.queries import unless_dropped
from ulpwatch_server.web import Reading, see_other

PREVIEW, PAGE = 10, 50
_RUNS_OFFERED = 25
_METRICS = {name: METRICS[name] for name in ("max_abs", "rmse", "tolerance_used")}
OtherId = Annotated[int | None, Query(alias="with", ge=0, le=MAX_ID, description="By default, the baseline.")]

router = APIRouter()


@router.get("/runs/compare")
def compare_picked(after: int, before: int) -> RedirectResponse:
    """A form cannot put what was picked into its path."""
    return see_other(f"/runs/{after}/compare?with={before}")


def other_run(session: Session, caller: Caller, run: Run, other_id: int | None) -> Run | None:
    """By default its baseline."""
    if other_id is None:
        return baseline_run(session, run)
    require_access(session, caller, Scope.read, "run", other_id)
    other = get_run(session, other_id)
    if other.project_id != run.project_id:
        raise InputError(
            f"Run {run.id} belongs to {run.project.name} and run {other.id} to {other.project.name}. "
            "Only runs of one project can be compared."
        )
    return other


def metric_named(name: str) -> str:
    metric = name.lower() or "max_abs"
    with within("metric"):
        look_up("metric", metric, _METRICS)
    return metric


@router.get("/runs/{run_id:id}/compare")
def compare_page(
    run_id: int,
    session: Reading,
    caller: TheCaller,
    other_id: OtherId = None,
    show: str = "",
    metric: str = "",
    q: QueryText = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> HTMLResponse:
    run, metric = get_run(session, run_id), metric_named(metric)
    other = other_run(session, caller, run, other_id)
    chooser: dict[str, Any] = {"run": run, "other": other, "choices": _choices(session, run, other)}
    if other is None or other is run:
        return render("history/compare.html", comparison=None, **chooser)
    comparison = compare_runs(session, run, other, metric)
    lists = _matching(comparison, q)
    with within("show"):
        chosen = look_up("list", show, lists) if show else []
    pages = max(math.ceil(len(chosen) / PAGE), 1)
    page = min(page, pages)
    previews = {name: pairs[:PREVIEW] for name, pairs in lists.items() if pairs and name != "all"}
    shown = {show: chosen[(page - 1) * PAGE : page * PAGE]} if show else previews
    return render(
        "history/compare.html",
        **chooser,
        comparison=comparison,
        is_baseline=other_id is None,
        asked={"with": other.id, "show": show, "metric": metric, "q": q},
        counts={name: len(pairs) for name, pairs in lists.items()},
        shown=shown,
        page=page,
        pages=pages,
        pictured=_with_heatmaps(session, shown),
        tallies=count_results(session, [run, other]),
        METRICS=_METRICS,
    )


def _choices(session: Session, run: Run, other: Run | None) -> list[Run]:
    """The newest runs, those just before this one, and those of its commit."""
    runs = select(Run).where(Run.project_id == run.project_id).order_by(Run.id.desc()).limit(_RUNS_OFFERED)
    queries = [runs, runs.where(Run.id < run.id), runs.where(Run.commit_id == run.commit_id)]
    found = {each for query in queries for each in session.scalars(query)} | {other or run}
    return sorted(found - {run}, key=lambda each: -each.id)


def _matching(comparison: Comparison, search: str) -> dict[str, list[Pair]]:
    words = set(search.casefold().split())
    return {
        name: [pair for pair in pairs if all(word in pair.name.casefold() for word in words)]
        if words
        else pairs
        for name, pairs in comparison.lists.items()
    }


def _with_heatmaps(session: Session, shown: Mapping[str, Sequence[Pair]]) -> Collection[int]:
    ids = {
        each.id for pairs in shown.values() for pair in pairs for each in (pair.before, pair.after) if each
    }
    return set(
        session.scalars(
            select(Result.id).where(among(Result.id, ids), unless_dropped(Result.heatmap_id).is_not(None))
        )
    )
