"""Follows one part of a series' results, such as a model's layer, as if it were a series of its own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, and_, bindparam, select
from sqlalchemy.orm import Session, aliased

from ulpwatch.jsonable import Json, jsonable
from ulpwatch_server.commits.lineage import has_result
from ulpwatch_server.db.engine import in_ids, int_parameter
from ulpwatch_server.db.lookups import NotFoundError
from ulpwatch_server.db.tables import Part, Result, Series
from ulpwatch_server.history.drift import LEAST_STEP, Drift
from ulpwatch_server.history.samples import (
    BROKEN,
    SAMPLE_COLUMNS,
    Sample,
    at_commits,
    drift_of,
    ever_passed,
    fetch_samples,
    passes,
    same_output,
    select_samples,
)

_STATISTICS = (
    *("nonfinite_mismatches", "max_abs", "mean_abs", "mean_signed", "max_rel", "max_ulp", "rmse", "cosine"),
    *("own_error", "accumulated_error"),
)
# The part's own verdict and figures, with its result's identity and digests.
_PART_COLUMNS = (
    *(column if column.key == "name" else getattr(Part, column.key, column) for column in SAMPLE_COLUMNS),
    Part.own_error,
)
_OF_SERIES = Result.series_id == int_parameter("series")
_IS_PART = Part.name == bindparam("part")
_AT_COMMITS = at_commits("commits")
_SAMPLES_AT_COMMITS = select_samples(_OF_SERIES, _AT_COMMITS)
_MODELS = (
    select(Part.result_id).where(in_ids(Part.result_id, "results"), Part.own_error.is_not(None)).distinct()
)


@dataclass(frozen=True, eq=False)
class Conditions:
    """The SQL for following a series or a part. It takes `Followed.parameters`."""

    # These two are conditions on results.
    results: ColumnElement[bool]
    broken: ColumnElement[bool]
    # Conditions on commits: it passed there, and no rerun disagrees.
    passes: tuple[ColumnElement[bool], ...]


def _with_part(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    part = select(Part.name).where(Part.result_id == Result.id, _IS_PART, *conditions)
    return and_(_OF_SERIES, part.correlate_except(Part).exists())


_PART_FAILED = _with_part(Part.status == "failed")
_WHOLE_SERIES = Conditions(
    _OF_SERIES, and_(_OF_SERIES, BROKEN), (ever_passed(_OF_SERIES), passes(_OF_SERIES))
)
_ONE_PART = Conditions(
    _with_part(), _PART_FAILED, (has_result(_with_part(Part.status == "passed")), ~has_result(_PART_FAILED))
)


@dataclass(frozen=True)
class Followed:
    """A series, or one part of its results. Where a result lacks that part, it is untested."""

    series_id: int
    part: str | None = None

    @property
    def conditions(self) -> Conditions:
        return _ONE_PART if self.part else _WHOLE_SERIES

    @property
    def parameters(self) -> dict[str, object]:
        return {"series": self.series_id, "part": self.part}

    def samples(self, session: Session, commit_ids: Iterable[int]) -> list[Sample]:
        """Returns its samples at these commits, oldest first."""
        given = {**self.parameters, "commits": sorted(commit_ids)}
        if self.part:
            found = _part_samples(session, _OF_SERIES, _IS_PART, _AT_COMMITS, **given)
            return sorted(sample for _, sample in found)
        return fetch_samples(session, _SAMPLES_AT_COMMITS, **given)


def latest_part(session: Session, series: Sequence[Series], name: str) -> Part:
    """Raises NotFoundError if no result of these series has such a part."""
    parts = select(Part).join(Result).where(Result.series_id.in_(x.id for x in series), Part.name == name)
    if found := session.scalar(parts.order_by(Result.id.desc()).limit(1)):
        return found
    raise NotFoundError(f"No result of {series[0].name} has a part {name!r:.100}.")


def stats_of(part: Part) -> Json:
    """Those of a part's statistics that are columns, which saves reading a report of thousands of parts."""
    stats: Json = jsonable({name: getattr(part, name) for name in _STATISTICS})
    return {"count": part.element_count, **stats}


def drifted_layers(session: Session, before_id: int, after_id: int) -> dict[str, Drift]:
    """By name, the layers that pass in both results, but whose own error has drifted."""
    old = aliased(Part)
    risen = select(Part.name).join(old, and_(old.result_id == before_id, old.name == Part.name))
    risen = risen.where(Part.result_id == after_id, Part.own_error > LEAST_STEP * old.own_error)
    pairs: dict[str, dict[int, Sample]] = defaultdict(dict)
    both = Result.id.in_([before_id, after_id])
    for name, sample in _part_samples(session, both, Part.name.in_(risen.correlate(None))):
        pairs[name][sample.id] = sample
    return {name: drift for name, x in pairs.items() if (drift := drift_of([x[before_id]], x[after_id]))}


def model_drifts(session: Session, pairs: Iterable[tuple[Sample | None, Sample]]) -> dict[int, Drift]:
    """By result, the largest drift of a layer. Each pair has the last pass, if any, and then the result.

    A model's own figures are those of one part, and the rounding of all the others hides one layer's drift.
    """
    changed = {
        after.id: before
        for before, after in pairs
        if before and after.status == "passed" and not same_output(before, after)
    }
    found = {}
    for after_id in session.scalars(_MODELS, {"results": sorted(changed)}).all():
        if drifts := drifted_layers(session, changed[after_id].id, after_id):
            name = max(drifts, key=lambda name: (drifts[name].factor, name))
            found[after_id] = drifts[name]._replace(statistic=f"own_error of {name}")
    return found


def _part_samples(
    session: Session, *conditions: ColumnElement[bool], **parameters: object
) -> list[tuple[str, Sample]]:
    query = select(Part.name, *_PART_COLUMNS).select_from(Result).join(Result.run).join(Part)
    rows = session.connection().execute(query.where(*conditions), parameters)
    # A result's `error_kind` may say that another of its parts gave no verdict.
    return [(name, Sample._make(row)._replace(error_kind=None)) for name, *row in rows]
