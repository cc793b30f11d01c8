"""Running totals of finished results, so that `/metrics` need not count them all each time.

One row holds the totals up to a moment. A reader adds the results that finished after it, and the sweeper
moves it forward.
"""

from collections import Counter
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Double, SQLColumnExpression, cast, func, select, update
from sqlalchemy.orm import Session

from ulpwatch.jsonable import Json
from ulpwatch_server.db.engine import Database, insert_missing, now
from ulpwatch_server.db.tables import MetricTotals, Result, Run

# Stored totals are keyed by these, so a bound can be dropped but not added.
BOUNDS_S = (0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600)
# A result is dated before its transaction ends, and by another host's clock.
_SETTLED_AFTER = timedelta(minutes=2)
_FOLD_EVERY = timedelta(seconds=30)
_SECONDS_A_DAY = 86_400


def current_totals(session: Session) -> Counter[str]:
    """The keys are `results STATUS KIND`, and for each duration `NAME BOUND`, `NAME count` and `NAME sum`."""
    stored = session.get(MetricTotals, 1) or MetricTotals(through=now() - _SETTLED_AFTER, totals={})
    return _plus_results(session, stored.totals, Result.finished_at > stored.through)


def fold_totals(database: Database) -> None:
    """Moves the stored totals forward. Any number of processes may do this at once."""
    settled = now() - _SETTLED_AFTER
    with database.reading() as session:
        stored = session.get(MetricTotals, 1)
        if stored and stored.through > settled - _FOLD_EVERY:
            return
        stored = stored or MetricTotals(through=settled, totals={})
        between = (Result.finished_at > stored.through) & (Result.finished_at <= settled)
        totals = _plus_results(session, stored.totals, between)
    with database.writing() as session:
        insert_missing(session, MetricTotals, [{"id": 1, "through": settled, "totals": {}}])
        session.execute(
            update(MetricTotals).filter_by(through=stored.through).values(through=settled, totals=totals)
        )


def _plus_results(session: Session, earlier: Json, finished: ColumnElement[bool]) -> Counter[str]:
    durations: dict[str, SQLColumnExpression[Any]] = {
        "wait": _seconds(session, Run.created_at, Result.started_at),
        "case": _seconds(session, Result.started_at, Result.finished_at),
        "kernel": Result.kernel_seconds,
    }
    figures: dict[str, ColumnElement[Any]] = {}
    for name, seconds in durations.items():
        figures |= {f"{name} {bound}": func.count().filter(seconds <= bound) for bound in BOUNDS_S}
        figures |= {f"{name} count": func.count(seconds), f"{name} sum": func.sum(seconds)}
    verdict = Result.status, Result.error_kind
    query = select(*verdict, func.count(), *figures.values()).join(Result.run).where(finished)
    totals = Counter(earlier)
    for status, kind, count, *values in session.execute(query.group_by(*verdict)):
        totals[f"results {status} {kind or ''}"] += count
        # These ended when a person or the sweeper came by, which says nothing of the case.
        if status != "cancelled" and kind != "infrastructure":
            totals.update({key: value or 0 for key, value in zip(figures, values, strict=True)})
    return totals


def _seconds(
    session: Session, start: SQLColumnExpression[Any], end: SQLColumnExpression[Any]
) -> ColumnElement[Any]:
    if session.get_bind().dialect.name == "sqlite":
        return (func.julianday(end) - func.julianday(start)) * _SECONDS_A_DAY
    return cast(func.date_part("epoch", end.op("-")(start)), Double)
