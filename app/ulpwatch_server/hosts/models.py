from datetime import datetime

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from ulpwatch.cases.labels import NO_BACKEND
from ulpwatch.jsonable import Json
from ulpwatch_server.database import Base, now

LABEL_MARK = "@"
# Starts the queues of code that the admin did not post. A worker without a sandbox takes none of them.
SANDBOXED = "sandboxed/"


class Worker(Base):
    """The row outlives the worker, so that the cases of a label wait for it and do not run elsewhere."""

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
        routes = [device["route"] for device in self.devices if device["works"]]
        routes += [route + LABEL_MARK + label for route in routes for label in self.labels]
        sandboxed = [] if self.isolation == "none" else [SANDBOXED + route for route in routes]
        return [NO_BACKEND, *routes, *sandboxed]
