from datetime import datetime
from typing import Literal, get_args

from sqlalchemy import ForeignKey, Index, text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from ulpwatch.jsonable import Json
from ulpwatch_server.database import Base
from ulpwatch_server.runs.models import Run, StoredCase

Status = Literal["queued", "running", "passed", "failed", "error", "unsupported", "unchecked", "cancelled"]
STATUSES: tuple[str, ...] = get_args(Status)
MAX_ATTEMPTS = 3
# The `error_kind` of an unchecked result whose check could not have failed.
NO_VERDICT = "no_verdict"
_VERDICT = ("status", "error_kind")
_TURN = ("status", "queue", "run_id", "id")
_WAITING = text("due_at IS NOT NULL")


class Figures:
    """A report's statistics as columns, and the ids of what the store keeps for it.

    No column ever holds NaN, which SQLite would turn into NULL and PostgreSQL would sort above everything.
    An undefined figure is NULL, and an unbounded one is IEEE infinity, which both store and order alike.
    """

    element_count: Mapped[int | None]
    nonfinite_mismatches: Mapped[int | None]
    failures: Mapped[int | None]
    guard_errors: Mapped[int | None]
    tolerance_used: Mapped[float | None]
    max_abs: Mapped[float | None]
    mean_abs: Mapped[float | None]
    mean_signed: Mapped[float | None]
    max_rel: Mapped[float | None]
    # A float, because a distance can pass 2**63. The report has the exact integer.
    max_ulp: Mapped[float | None]
    rmse: Mapped[float | None]
    cosine: Mapped[float | None]
    heatmap_id: Mapped[str | None]
    actual_id: Mapped[str | None]
    expected_id: Mapped[str | None]
    explorer_id: Mapped[str | None]


class Result(Figures, Base):
    """One point of a case. Until its status is final, the row is also the job."""

    __tablename__ = "results"
    __table_args__ = (
        Index(None, "run_id", "id"),
        Index(None, "run_id", "status"),
        Index(None, "series_id", "id"),
        Index(None, "finished_at"),
        # A row fills a page with its report, so these two hold all that history searches by.
        Index("ix_results_by_run", "run_id", "series_id", *_VERDICT, "max_abs", "rmse", "inputs_digest"),
        Index("ix_results_by_series", "series_id", "run_id", *_VERDICT),
        # Partial, or SQLite would answer IS NOT NULL by reading every row.
        Index("ix_results_unfinished", *_TURN, sqlite_where=_WAITING, postgresql_where=_WAITING),
        *(Index(None, column) for column in ("tolerance_used", "max_abs", "max_rel", "max_ulp", "rmse")),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"))
    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"))
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"))
    name: Mapped[str]
    base_name: Mapped[str]
    op: Mapped[str | None]
    dtype: Mapped[str]
    dims: Mapped[Json]
    params: Mapped[Json]
    hard_values: Mapped[str | None]
    device: Mapped[str]
    backend: Mapped[str]
    queue: Mapped[str]
    status: Mapped[str] = mapped_column(default="queued")
    judged_by: Mapped[str] = mapped_column(default="worker")

    # Counts claims and only grows, so that a worker that lost its lease can write nothing.
    attempt: Mapped[int] = mapped_column(default=0)
    attempts_left: Mapped[int] = mapped_column(default=MAX_ATTEMPTS)
    # No longer used.
    resends: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    # Set until the status is final. For a running job it is when its lease ends.
    due_at: Mapped[datetime | None]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    inputs_digest: Mapped[str | None]
    output_digest: Mapped[str | None]
    kernel_digest: Mapped[str | None]
    checks_digest: Mapped[str]
    kernel_seconds: Mapped[float | None]
    error_kind: Mapped[str | None]
    # Of a failure that has a report: its likeliest cause, and the sentence that says it.
    cause: Mapped[str | None]
    headline: Mapped[str | None]

    # The large columns come last, so that SQLite reads the others without their overflow pages.
    error_message: Mapped[str | None] = mapped_column(sort_order=1)
    # Why the backend declined the case.
    note: Mapped[str | None] = mapped_column(sort_order=1)
    input_ids: Mapped[Json | None] = mapped_column(sort_order=1)
    environment: Mapped[Json | None] = mapped_column(sort_order=1)
    report: Mapped[Json | None] = mapped_column(sort_order=1)
    log: Mapped[str] = mapped_column(default="", sort_order=1)

    run: Mapped[Run] = relationship(lazy="raise")
    case: Mapped[StoredCase] = relationship(lazy="raise")


class Part(Figures, Base):
    """One of the named reports in a result's `parts`."""

    __tablename__ = "parts"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), primary_key=True, sort_order=-1)
    name: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    status: Mapped[str]
