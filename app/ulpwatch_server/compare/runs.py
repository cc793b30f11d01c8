"""Any two runs of a project side by side, as a page and as JSON."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError, look_up, within
from ulpwatch_server.auth.callers import Caller, CallerDep
from ulpwatch_server.auth.permissions import require_access
from ulpwatch_server.auth.scopes import Scope
from ulpwatch_server.compare.run_pairs import Comparison, Difference, Pair, compare_runs
from ulpwatch_server.db.engine import MAX_ID, in_ids
from ulpwatch_server.db.lookups import count_results, get_run
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.history.api import Figure
from ulpwatch_server.history.baseline import baseline_run
from ulpwatch_server.history.chart import METRICS
from ulpwatch_server.history.samples import Sample
from ulpwatch_server.storage.catalog import unless_dropped
from ulpwatch_server.web.dependencies import (
    BaseUrl,
    Page,
    PagingDep,
    QueryText,
    SessionDep,
    render,
    see_other,
)

_PAIRS_PREVIEWED, _PAIRS_PER_PAGE = 10, 50
_RUNS_OFFERED = 25
_COMPARED_METRICS = {name: METRICS[name] for name in ("max_abs", "rmse", "tolerance_used")}

OtherId = Annotated[int | None, Query(alias="with", ge=0, le=MAX_ID, description="By default, the baseline.")]

router = APIRouter()
reads = APIRouter()


class SideOut(BaseModel):
    result_id: int
    url: str
    device: str
    status: str
    error_kind: str | None
    value: Figure | None = Field(description="Of the metric. It leaves out NaN and infinity.")
    nonfinite_mismatches: int | None

    @classmethod
    def of(cls, sample: Sample, metric: str, base_url: str) -> Self:
        return cls(
            result_id=sample.id,
            url=f"{base_url}/results/{sample.id}",
            device=sample.device,
            status=sample.status,
            error_kind=sample.error_kind,
            value=getattr(sample, metric),
            nonfinite_mismatches=sample.nonfinite_mismatches,
        )


class PairOut(BaseModel):
    name: str
    before: SideOut | None = Field(description="In the other run.")
    after: SideOut | None
    ratio: Figure | None
    difference: Difference | None = Field(description="What counts in place of the ratio, if anything.")

    @classmethod
    def of(cls, pair: Pair, metric: str, base_url: str) -> Self:
        before, after = (SideOut.of(x, metric, base_url) if x else None for x in (pair.before, pair.after))
        ratio = pair.ratio(metric)
        return cls(name=pair.name, before=before, after=after, ratio=ratio, difference=pair.difference)


class ComparisonOut(Page[PairOut]):
    run_id: int
    other_id: int
    url: str
    metric: str
    finished: bool = Field(description="Whether both runs have ended.")
    across_devices: bool
    counts: dict[str, int] = Field(description="The length of each list that `show` can name.")
    titles: dict[str, str]


@router.get("/runs/compare")
def compare_picked(after: int, before: int) -> RedirectResponse:
    """Redirects, since a form cannot put what was picked into its path."""
    return see_other(f"/runs/{after}/compare?with={before}")


@router.get("/runs/{run_id:id}/compare")
def compare_page(
    run_id: int,
    session: SessionDep,
    caller: CallerDep,
    other_id: OtherId = None,
    show: str = "",
    metric: str = "",
    q: QueryText = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> HTMLResponse:
    run, metric = get_run(session, run_id), _parse_metric(metric)
    other = _other_run(session, caller, run, other_id)
    chooser: dict[str, Any] = {"run": run, "other": other, "choices": _runs_offered(session, run, other)}
    if other is None or other is run:
        return render("compare/runs.html", comparison=None, **chooser)
    comparison = compare_runs(session, run, other, metric)
    lists = _matching(comparison, q)
    with within("show"):
        chosen = look_up("list", show, lists) if show else []
    pages = max(math.ceil(len(chosen) / _PAIRS_PER_PAGE), 1)
    page = min(page, pages)
    previews = {name: pairs[:_PAIRS_PREVIEWED] for name, pairs in lists.items() if pairs and name != "all"}
    shown = {show: chosen[(page - 1) * _PAIRS_PER_PAGE : page * _PAIRS_PER_PAGE]} if show else previews
    return render(
        "compare/runs.html",
        **chooser,
        comparison=comparison,
        is_baseline=other_id is None,
        asked={"with": other.id, "show": show, "metric": metric, "q": q},
        counts={name: len(pairs) for name, pairs in lists.items()},
        shown=shown,
        page=page,
        pages=pages,
        with_heatmaps=_with_heatmaps(session, shown),
        tallies=count_results(session, [run, other]),
        METRICS=_COMPARED_METRICS,
    )


@reads.get("/runs/{run_id:id}/compare")
def read_comparison(
    run_id: int,
    session: SessionDep,
    caller: CallerDep,
    paging: PagingDep,
    base_url: BaseUrl,
    other_id: OtherId = None,
    show: Annotated[str, Query(description="One of the lists in `counts`.")] = "all",
    metric: Annotated[str, Query(description="`max_abs`, `rmse` or `tolerance_used`.")] = "max_abs",
) -> ComparisonOut:
    """The cases of two runs side by side, worst difference first. The runs may be of different devices."""
    run, metric = get_run(session, run_id), _parse_metric(metric)
    if (other := _other_run(session, caller, run, other_id)) is None:
        raise InputError(f"run {run.id} has no baseline, so name a run to compare it with", "with")
    finished = not any(tally.waiting for tally in count_results(session, [run, other]).values())
    comparison = compare_runs(session, run, other, metric)
    with within("show"):
        pairs = look_up("list", show, comparison.lists)
    start = paging.cursor or 0
    end = start + paging.limit
    return ComparisonOut(
        items=[PairOut.of(pair, metric, base_url) for pair in pairs[start:end]],
        next=str(end) if end < len(pairs) else None,
        run_id=run.id,
        other_id=other.id,
        url=f"{base_url}/runs/{run.id}/compare?with={other.id}",
        metric=metric,
        finished=finished,
        across_devices=comparison.across_devices,
        counts={name: len(members) for name, members in comparison.lists.items()},
        titles=comparison.titles,
    )


def _other_run(session: Session, caller: Caller, run: Run, other_id: int | None) -> Run | None:
    """Returns the run to compare with, which by default is the baseline."""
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


def _parse_metric(name: str) -> str:
    metric = name.lower() or "max_abs"
    with within("metric"):
        look_up("metric", metric, _COMPARED_METRICS)
    return metric


def _runs_offered(session: Session, run: Run, other: Run | None) -> list[Run]:
    """Returns the newest runs, those just before this one, and those of its commit."""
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
            select(Result.id).where(in_ids(Result.id, ids), unless_dropped(Result.heatmap_id).is_not(None))
        )
    )
