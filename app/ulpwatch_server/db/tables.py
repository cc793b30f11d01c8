"""All the tables. A change here needs a migration in `migrations/versions/`."""

from datetime import datetime
from typing import Any, ClassVar, Literal, get_args

import sqlalchemy as sa
from pydantic import SecretStr
from sqlalchemy import JSON, ForeignKey, Index, UniqueConstraint, false, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from ulpwatch.cases.schema import NO_BACKEND
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.db.engine import SecretText, UtcDateTime, now
from ulpwatch_server.db.reports import StoredReport

# `Commit.position` of a new commit, and of one that must be ordered again because more is known of it.
UNPLACED, OUTDATED = 0, -1

Status = Literal["queued", "running", "passed", "failed", "error", "unsupported", "unchecked", "cancelled"]

STATUSES: tuple[str, ...] = get_args(Status)
MAX_ATTEMPTS = 3
# The `error_kind` of an unchecked result whose check could not have failed.
NO_VERDICT = "no_verdict"
_VERDICT_COLUMNS = ("status", "error_kind")
_QUEUE_ORDER = ("status", "queue", "run_id", "id")

# The conditions of partial indexes. They are text, since a planner matches no parameter with an index.
_UNFINISHED = text("due_at IS NOT NULL")
# A commit whose name may be an abbreviated hash.
HAS_SHORT_NAME = text("length(sha) < 40")
# The first release kept a heatmap as it does any tensor, so its id does not tell what it is.
HAS_PLAIN_HEATMAP = text("length(heatmap_id) = 64")
HAS_EVIDENCE = text(f"(status IN ('failed', 'error') OR {HAS_PLAIN_HEATMAP})")
# An acknowledgement that someone made or withdrew. The others come with every run.
WAS_EDITED = text("(NOT posted_with_result OR withdrawn_at IS NOT NULL)")

AcknowledgementKind = Literal["known_failure", "accepted_drift"]

# Joins a backend and a device label in a queue's name.
LABEL_MARK = "@"
# The prefix of the queues for code that the admin did not post. Only a sandboxed worker takes from them.
SANDBOXED = "sandboxed/"
# The project of a file comparison whose token has none. In any other project it is the branch, so that no
# real branch is affected.
COMPARE = "compare"

# SQLite numbers rows by itself only for a key declared as INTEGER, which there has 64 bits.
BigInt = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _partial(name: str, condition: sa.TextClause, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=condition, postgresql_where=condition)


class Base(DeclarativeBase):
    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: BigInt,
        float: sa.Double(),
        str: sa.Text(),
        datetime: UtcDateTime(),
        Json: sa.JSON(none_as_null=True),
    }


class Project(Base):
    __tablename__ = "projects"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=now)
    # As stated by a run or a person. Until then it is guessed from the branches that have runs.
    default_branch: Mapped[str | None]
    guessed_branch: Mapped[str | None]
    public: Mapped[bool] = mapped_column(server_default=false())

    @property
    def trunk(self) -> str | None:
        """The default branch, as stated or else as guessed. None stands for the runs that name no branch."""
        return self.default_branch or self.guessed_branch


class Commit(Base):
    """A commit that was tested, or that a run named as an ancestor."""

    __tablename__ = "commits"
    __table_args__ = (
        UniqueConstraint("project_id", "sha"),
        Index(None, "project_id", "position"),
        _partial("ix_commits_short", HAS_SHORT_NAME, "project_id"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    # Indexed, because the SQL views join by it.
    sha: Mapped[str] = mapped_column(index=True)
    # The first parent. `CommitParent` has them all.
    parent_sha: Mapped[str | None]
    # Whether a run has stated all its parents, and not only the first.
    parents_known: Mapped[bool] = mapped_column(server_default=false())
    committed_at: Mapped[datetime | None]
    # `commits.commit_index` derives these three, which change as runs tell more. See `order.Arrangement`.
    position: Mapped[int] = mapped_column(server_default="0")
    on_trunk: Mapped[bool] = mapped_column(server_default=false())
    landed_run_id: Mapped[int | None]


class CommitParent(Base):
    __tablename__ = "commit_parents"

    commit_id: Mapped[int] = mapped_column(ForeignKey("commits.id"), primary_key=True)
    # In git's order, from 1.
    number: Mapped[int] = mapped_column(primary_key=True)
    parent_id: Mapped[int] = mapped_column(ForeignKey("commits.id"))


class Series(Base):
    """One result name on one device, followed over commits."""

    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("project_id", "name", "device"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    name: Mapped[str]
    device: Mapped[str]


class Run(Base):
    """The cases that were submitted together. Its status is derived from its results, and is not stored."""

    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("project_id", "idempotency_key"),
        Index(None, "project_id", "id"),
        Index(None, "project_id", "branch"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    commit_id: Mapped[int | None] = mapped_column(ForeignKey("commits.id"), index=True)
    # A commit that the tested files contain, and that may be no ancestor of the run's own.
    builds_on_id: Mapped[int | None]
    # Its commit was taken from its branch by a reset or a force push.
    abandoned: Mapped[bool] = mapped_column(server_default=false())
    # The name of the suite, if the run had all its cases.
    suite: Mapped[str | None]
    branch: Mapped[str | None]
    device: Mapped[str | None]
    pull_request: Mapped[str | None]
    build_url: Mapped[str | None]
    # The run whose cases this one repeats, all or some of them.
    rerun_of: Mapped[int | None]
    # Whether the service's admin posted it and any run that it repeats. Only then may it run unsandboxed.
    by_admin: Mapped[bool] = mapped_column(server_default=false())
    # The token that posted it, whose revocation cancels it. The admin token has no row.
    token_id: Mapped[int | None]
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now)
    # The weakest tests of a pytest session. Deferred, since only the run's own page reads it.
    audit: Mapped[Json | None] = mapped_column(deferred=True)

    project: Mapped[Project] = relationship(lazy="joined", innerjoin=True)
    commit: Mapped[Commit | None] = relationship(lazy="joined")

    @property
    def is_file_comparison(self) -> bool:
        """Whether it came from the Compare page."""
        return COMPARE in (self.project.name, self.branch) and not self.commit


class StoredCase(Base):
    """A case as it was submitted, before its sweep was expanded. The results of its points share it."""

    __tablename__ = "cases"

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), index=True)
    # The longest that all its compilations and launches can take.
    time_limit_s: Mapped[float]
    spec: Mapped[Json]


class ReportColumns:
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


class Result(ReportColumns, Base):
    """One point of a case. Until its status is final, the row is also the job."""

    __tablename__ = "results"
    __table_args__ = (
        Index(None, "run_id", "id"),
        Index(None, "run_id", "status"),
        Index(None, "series_id", "id"),
        Index(None, "finished_at"),
        # A row fills a page with its report, so these two hold all that history searches by.
        Index(
            "ix_results_by_run", "run_id", "series_id", *_VERDICT_COLUMNS, "max_abs", "rmse", "inputs_digest"
        ),
        Index("ix_results_by_series", "series_id", "run_id", *_VERDICT_COLUMNS),
        # Partial, or SQLite would answer IS NOT NULL by reading every row.
        _partial("ix_results_unfinished", _UNFINISHED, *_QUEUE_ORDER),
        _partial("ix_results_with_evidence", HAS_EVIDENCE, "id"),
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
    # Unused. Released databases have the column.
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
    # For a failure that has a report: its likeliest cause, and the sentence that explains it.
    cause: Mapped[str | None]
    headline: Mapped[str | None]

    # The large columns come last, so that SQLite reads the others without their overflow pages.
    error_message: Mapped[str | None] = mapped_column(sort_order=1)
    # Why the backend declined the case.
    note: Mapped[str | None] = mapped_column(sort_order=1)
    input_ids: Mapped[Json | None] = mapped_column(sort_order=1)
    environment: Mapped[Json | None] = mapped_column(sort_order=1)
    report: Mapped[Json | None] = mapped_column(StoredReport, sort_order=1)
    log: Mapped[str] = mapped_column(default="", sort_order=1)

    run: Mapped[Run] = relationship(lazy="raise")
    case: Mapped[StoredCase] = relationship(lazy="raise")


class Part(ReportColumns, Base):
    """One of the named reports in a result's `parts`."""

    __tablename__ = "parts"
    __table_args__ = (_partial("ix_parts_plain_heatmap", HAS_PLAIN_HEATMAP, "result_id"),)

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), primary_key=True, sort_order=-1)
    name: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    status: Mapped[str]
    # Only for a layer of a model: see `report.model.Layer`.
    own_error: Mapped[float | None]
    accumulated_error: Mapped[float | None]

    @property
    def is_layer(self) -> bool:
        return self.own_error is not None or self.accumulated_error is not None


class Acknowledgement(Base):
    """An engineer's note that a failure is known or a drift accepted. A withdrawn one stays on record."""

    __tablename__ = "acknowledgements"
    __table_args__ = (
        Index(None, "project_id", "id"),
        _partial("ix_acknowledgements_edited", WAS_EDITED, "project_id"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    kind: Mapped[str]
    note: Mapped[str]
    link: Mapped[str | None]
    # `author` is whatever the request said. `token` is the name of the token that it used.
    author: Mapped[str | None]
    token: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now)
    withdrawn_at: Mapped[datetime | None]
    # If true, it covers that result alone, so that removing an xfail mark takes effect at once.
    posted_with_result: Mapped[bool] = mapped_column(server_default=false())

    series: Mapped[Series] = relationship(lazy="joined", innerjoin=True)


class StoredTensor(Base):
    """A project's claim on a file in the store. Projects that hold the same tensor share the file."""

    __tablename__ = "tensors"

    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True, index=True)
    dtype: Mapped[str]
    shape: Mapped[list[int]] = mapped_column(JSON)
    size_bytes: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=now)
    # Set before retention deletes the file. The row stays, to describe the tensor and say where it went.
    dropped_at: Mapped[datetime | None]

    @property
    def type(self) -> TensorType:
        return TensorType(DTYPES[self.dtype], tuple(self.shape))


class TensorUse(Base):
    """When a file was last stored, looked up or named by a run, whether or not a project has claimed it."""

    __tablename__ = "tensor_uses"

    id: Mapped[str] = mapped_column(primary_key=True)
    used_at: Mapped[datetime] = mapped_column(index=True)


class StoreStamp(Base):
    """A random name that this database has left in its store. See `storage.ownership`."""

    __tablename__ = "store_stamps"

    id: Mapped[int] = mapped_column(primary_key=True)
    stamp: Mapped[str]


class Worker(Base):
    """A registered worker. The row outlives it, so that its label's cases wait and do not run elsewhere."""

    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    slots: Mapped[int]
    labels: Mapped[list[str]] = mapped_column(JSON)
    devices: Mapped[list[Json]] = mapped_column(JSON)
    isolation: Mapped[str] = mapped_column(server_default="none")
    started_at: Mapped[datetime] = mapped_column(default=now)
    alive_until: Mapped[datetime]

    @property
    def online(self) -> bool:
        return self.alive_until > now()

    @property
    def queues(self) -> list[str]:
        """The queues that it takes cases from."""
        routes = [device["route"] for device in self.devices if device["works"]]
        routes += [route + LABEL_MARK + label for route in routes for label in self.labels]
        sandboxed = [] if self.isolation == "none" else [SANDBOXED + route for route in routes]
        return [NO_BACKEND, *routes, *sandboxed]


class Token(Base):
    """An access token. A revoked one stays, since acknowledgements name it."""

    __tablename__ = "tokens"

    id: Mapped[int] = mapped_column(primary_key=True)
    # None stands for all projects.
    project_id: Mapped[int | None] = mapped_column(ForeignKey("projects.id"))
    name: Mapped[str]
    scope: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=now)
    revoked_at: Mapped[datetime | None]

    project: Mapped[Project | None] = relationship(lazy="joined")


class SignIn(Base):
    """A browser's session. Only a digest of its cookie is stored."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    # Empty for the admin token, which has no row.
    token_digest: Mapped[str]
    expires_at: Mapped[datetime]


class MetricTotals(Base):
    """The running totals behind `/metrics`, in a single row. See `monitoring.totals`."""

    __tablename__ = "tallies"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    through: Mapped[datetime]
    totals: Mapped[Json]


class NotifyAddress(Base):
    """An Apprise URL that hears of a project's changes, and how delivery to it has gone."""

    __tablename__ = "notify_addresses"
    # An id is never used again, or a delivery under way could be credited to an address that came later.
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    position: Mapped[int]
    url: Mapped[SecretStr] = mapped_column(SecretText)
    # Apprise's name for its kind, such as Slack.
    service: Mapped[str]
    delivered_at: Mapped[datetime | None]
    failed_at: Mapped[datetime | None]
    # Why the last attempt failed, if it did.
    error: Mapped[str | None]
    dropped: Mapped[int] = mapped_column(default=0)


class Watch(Base):
    """Which runs of a project with addresses have been considered. See `notifications.announcements`."""

    __tablename__ = "watches"

    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    # How the admin reached the server. The links in messages start with it.
    base_url: Mapped[str]
    # The branch that `Announced` is about. Empty for the runs that name none, and None at first.
    branch: Mapped[str | None]
    # All runs up to this one have been considered, except the pending ones.
    last_run_id: Mapped[int]
    pending: Mapped[list[int]] = mapped_column(JSON)


class Announced(Base):
    """The result that gave a series' state when its project's addresses were last brought up to date."""

    __tablename__ = "announced"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"))
    # The result is a failure, and people have since heard that its case was retired.
    removed: Mapped[bool] = mapped_column(server_default=false())


class Delivery(Base):
    """A message that one address has yet to take."""

    __tablename__ = "deliveries"

    id: Mapped[int] = mapped_column(primary_key=True)
    address_id: Mapped[int] = mapped_column(ForeignKey("notify_addresses.id"))
    title: Mapped[str]
    body: Mapped[str]
    kind: Mapped[str]
    attempts: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[datetime]
    # When to try next. During an attempt, it is when that attempt's lease ends.
    due_at: Mapped[datetime]
