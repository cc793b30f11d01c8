from datetime import datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from ulpwatch_server.database import Base, now

# The positions of a new commit, and of one that has to be placed again because more is known of it.
UNPLACED, OUTDATED = 0, -1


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
        """The default branch in force. None stands for the runs that name no branch."""
        return self.default_branch or self.guessed_branch


class Commit(Base):
    """One that was tested, or that a run named as an ancestor."""

    __tablename__ = "commits"
    __table_args__ = (UniqueConstraint("project_id", "sha"), Index(None, "project_id", "position"))

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    # The views join by it.
    sha: Mapped[str] = mapped_column(index=True)
    # The first parent. `CommitParent` has them all.
    parent_sha: Mapped[str | None]
    # A run has stated all its parents, and not only the first.
    parents_known: Mapped[bool] = mapped_column(server_default=false())
    committed_at: Mapped[datetime | None]
    # The rest is derived by `ulpwatch_server.history.placing`, and changes as runs tell more: see `order.Arrangement`.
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
