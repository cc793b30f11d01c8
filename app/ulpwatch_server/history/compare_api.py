"""The comparison of two runs as JSON."""

from typing import Annotated, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from ulpwatch.errors import InputError, look_up, within
from ulpwatch_server.auth.callers import TheCaller
from ulpwatch_server.history.compare_page import OtherId, metric_named, other_run
from ulpwatch_server.history.pairing import Difference, Pair, compare_runs
from ulpwatch_server.history.samples import Sample
from ulpwatch_server.history.schemas import Figure
from ulpwatch_server.runs.queries import count_results, get_run
from ulpwatch_server.web import BaseUrl, Page, Paged, Reading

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


@reads.get("/runs/{run_id:id}/compare")
def read_comparison(
    run_id: int,
    session: Reading,
    caller: TheCaller,
    paging: Paged,
    base_url: BaseUrl,
    other_id: OtherId = None,
    show: Annotated[str, Query(description="One of the lists in `counts`.")] = "all",
    metric: Annotated[str, Query(description="`max_abs`, `rmse` or `tolerance_used`.")] = "max_abs",
) -> ComparisonOut:
    """The cases of two runs side by side, worst difference first. The runs may be of different devices."""
    run, metric = get_run(session, run_id), metric_named(metric)
    if (other := other_run(session, caller, run, other_id)) is None:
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
