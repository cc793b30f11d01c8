from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from ulpwatch_server.database import Base, now
from ulpwatch_server.projects.models import Project


class Token(Base):
    """A revoked one stays, since acknowledgements name it."""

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
