"""SQL picks out the few series whose status or error moved, so that only their results are read."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, and_, case, cast, func, or_, select
from sqlalchemy.orm import Session

from ulpwatch_server.history.drift import WINDOW
from ulpwatch_server.history.revisions import SERIES, Recent
from ulpwatch_server.history.samples import SETTLED, Sample, read_samples
from ulpwatch_server.history.state import last_runs_before
from ulpwatch_server.results.models import Result

# Changes are reported for this many of the newest revisions.
LATELY = 10
# Each takes a history to judge.
MAX_DRIFT_SUSPECTS = 100
# Where inputs vary, `find_drift` asks for at least this much of one statistic or the other.
_RMSE_RISE, _MAX_ABS_RISE = 1.5, 2.0


class _Moved(NamedTuple):
    series_id: int
    # Sets of ages, as bits.
    failed: int | None
    erred: int | None
    passed: int | None
    settled: int
    least_rmse: float | None
    most_rmse: float | None
    error_moved: bool | None
    failure_moved: bool | None

    @property
    def rise(self) -> float:
        return (self.most_rmse or 0) / self.least_rmse if self.least_rmse else float("inf")

    def ages_around_changes(self) -> Iterator[int]:
        masks = self.failed or 0, self.erred or 0, self.passed or 0
        ages = [age for age in range(self.settled.bit_length()) if self.settled >> age & 1]
        for newer, older in pairwise(ages):
            if self.failure_moved or any((mask >> newer ^ mask >> older) & 1 for mask in masks):
                yield from (newer, older)
        if ages[-1] < LATELY:
            yield ages[-1]


def moved_samples(session: Session, recent: Recent) -> tuple[list[Sample], set[int], bool]:
    """The results, the series with enough of them to judge a drift, and whether others might have drifted."""
    # A job that skips commits has its baseline further back, and a drift may span a break.
    older: dict[int, set[int]] = defaultdict(set)
    for wanted_there in (SETTLED, Result.status == "passed"):
        for age, series in recent.by_age(
            last_runs_before(session, recent, LATELY, None, wanted_there)
        ).items():
            older[age].update(series)
    window = recent.index_entries_of(older, all_to=LATELY)
    moved = [_Moved(*row) for row in session.execute(_moved(recent, window))]
    risen = sorted((each for each in moved if each.error_moved), key=lambda each: -each.rise)
    suspects = {each.series_id for each in risen[:MAX_DRIFT_SUSPECTS]}
    wanted = defaultdict(set)
    for each in moved:
        for age in range(len(recent.revisions)) if each.series_id in suspects else each.ages_around_changes():
            if age < LATELY + WINDOW or each.settled >> age & 1:
                wanted[age].add(each.series_id)
    return read_samples(session, recent.results_of(wanted), SETTLED), suspects, len(risen) > len(suspects)


def _moved(recent: Recent, window: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    bit = case({run_id: 1 << age for run_id, age in recent.age_of_run.items()}, value=Result.run_id)
    masks = [
        _ages(case((Result.status == status, bit))).label(status) for status in ("failed", "error", "passed")
    ]
    rmse = _passing(Result.rmse)
    errors = func.min(rmse).label("least"), func.max(rmse).label("most"), _error_moved().label("error_moved")
    query = select(
        SERIES, *masks, _ages(bit).label("settled"), *errors, _failure_moved().label("failure_moved")
    )
    each = query.where(window, SETTLED).group_by("series").subquery().c
    states = each.failed, each.error, each.passed
    mixed = or_(*(mask != each.settled for mask in states))
    new_and_broken = and_(func.coalesce(each.failed, each.error).is_not(None), each.settled < 1 << LATELY)
    return select(*each).where(or_(mixed, new_and_broken, each.error_moved, each.failure_moved))


def _ages(bit: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.sum(bit.distinct()), BigInteger)


def _passing(figure: Any) -> ColumnElement[Any]:
    return case((Result.status == "passed", figure))


def _failure_moved() -> ColumnElement[bool]:
    """Its failures are not all alike, so one may be of a new kind or far worse."""
    kind, rmse = Result.error_kind, case((Result.status == "failed", func.coalesce(Result.rmse, -1)))
    return or_(func.min(kind) != func.max(kind), func.min(rmse) != func.max(rmse))


def _error_moved() -> ColumnElement[bool]:
    """With the same inputs any step counts, since small ones add up to a drift."""
    same_inputs = func.min(Result.inputs_digest) == func.max(Result.inputs_digest)
    rises = []
    for figure, factor in ((Result.rmse, _RMSE_RISE), (Result.max_abs, _MAX_ABS_RISE)):
        least, most = func.min(_passing(figure)), func.max(_passing(figure))
        rises.append(and_(most > least, or_(same_inputs, most / factor >= least)))
    return or_(*rises)
