from datetime import datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from ulpwatch.jsonable import Json
from ulpwatch_server.database import Base, now
from ulpwatch_server.projects.models import Commit, Project


class Run(Base):
    """Its status is derived from its results, so the two cannot disagree."""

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
    # The name of a suite that it ran whole.
    suite: Mapped[str | None]
    branch: Mapped[str | None]
    device: Mapped[str | None]
    pull_request: Mapped[str | None]
    build_url: Mapped[str | None]
    # The run whose cases this one repeats, all or some of them.
    rerun_of: Mapped[int | None]
    # The service's admin posted it, and any run that it repeats. Only then may its code run unsandboxed.
    by_admin: Mapped[bool] = mapped_column(server_default=false())
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now)

    project: Mapped[Project] = relationship(lazy="joined", innerjoin=True)
    commit: Mapped[Commit | None] = relationship(lazy="joined")


class StoredCase(Base):
    """A case as it was submitted, before its sweep. Its results share it."""

    __tablename__ = "cases"

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), index=True)
    # The longest that all its compilations and launches can take.
    time_limit_s: Mapped[float]
    spec: Mapped[Json]
