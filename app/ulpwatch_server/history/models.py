from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from ulpwatch_server.database import Base, now
from ulpwatch_server.projects.models import Series

Kind = Literal["known_failure", "accepted_drift"]


class Acknowledgement(Base):
    """An engineer's word on a failure or a drift. A withdrawn one stays on record."""

    __tablename__ = "acknowledgements"
    __table_args__ = (Index(None, "project_id", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"))
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"))
    kind: Mapped[str]
    note: Mapped[str]
    link: Mapped[str | None]
    # As stated. `token` is what the service can vouch for.
    author: Mapped[str | None]
    token: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now)
    withdrawn_at: Mapped[datetime | None]
    # It then covers that result alone, so that taking an xfail mark away takes effect at once.
    posted_with_result: Mapped[bool] = mapped_column(server_default=false())

    series: Mapped[Series] = relationship(lazy="joined", innerjoin=True)
