"""A project's notification addresses: checking and storing them, and the route that tells how they fare.

An address is a secret, so errors and replies name it only by its position.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, NamedTuple

from fastapi import APIRouter
from pydantic import BaseModel, BeforeValidator, Field, SecretStr
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from ulpwatch.errors import InputError
from ulpwatch_server.commits.commit_index import lock_project
from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.lookups import get_project
from ulpwatch_server.db.tables import Delivery, NotifyAddress, Project, Result, Run, Watch
from ulpwatch_server.notifications.apprise_process import service_names
from ulpwatch_server.web.dependencies import SessionDep

MAX_ADDRESSES = 20
_URL = re.compile(r"[A-Za-z0-9]+://.*")
# Apprise would take the second for a part of the first.
_SECOND_URL = re.compile(r"[\s,][A-Za-z0-9]+://")
_NOT_UNDERSTOOD = "Apprise does not understand this address, or lacks a package that it needs"

reads = APIRouter()


def _check_form(urls: object) -> object:
    """Pydantic's own complaints would quote the value."""
    if not isinstance(urls, list) or len(urls) > MAX_ADDRESSES:
        raise InputError(f"expected a list of at most {MAX_ADDRESSES} Apprise URLs")
    for position, url in enumerate(urls):
        if not (isinstance(url, str) and url.isprintable() and _URL.fullmatch(url)) or _SECOND_URL.search(
            url
        ):
            raise InputError("expected one Apprise URL, as in slack://...", f"[{position}]")
    return urls


Urls = Annotated[list[SecretStr], BeforeValidator(_check_form)]


class Address(NamedTuple):
    url: SecretStr
    service: str


class AddressOut(BaseModel):
    position: int = Field(description="In the list that was set, from 0.")
    service: str
    waiting: int = Field(description="The messages that have yet to be delivered.")
    dropped: int = Field(description="The messages that were given up.")
    delivered_at: datetime | None
    failed_at: datetime | None
    error: str | None = Field(description="Why the last attempt failed. Null if it did not.")


class NotificationsOut(BaseModel):
    addresses: list[AddressOut]


@reads.get("/projects/{project}/notifications")
def read_notifications(project: str, session: SessionDep) -> NotificationsOut:
    """How delivery to each notification address is going. Only for the service's admin."""
    return NotificationsOut(addresses=describe_addresses(session, get_project(session, project)))


def describe_addresses(session: Session, project: Project) -> list[AddressOut]:
    waiting = select(func.count()).where(Delivery.address_id == NotifyAddress.id).scalar_subquery()
    columns = (getattr(NotifyAddress, name) for name in AddressOut.model_fields if name != "waiting")
    query = select(*columns, waiting.label("waiting")).where(NotifyAddress.project_id == project.id)
    rows = session.execute(query.order_by(NotifyAddress.position)).mappings()
    return [AddressOut(**row) for row in rows]


def identify(urls: Sequence[SecretStr]) -> list[Address]:
    """Raises InputError for a URL that Apprise cannot use. It starts a process, so hold no lock."""
    addresses = []
    for position, name in enumerate(service_names([url.get_secret_value() for url in urls])):
        if name is None:
            raise InputError(_NOT_UNDERSTOOD, f"notify[{position}]")
        addresses.append(Address(urls[position], name))
    return addresses


def set_addresses(session: Session, project: Project, addresses: Sequence[Address], base_url: str) -> None:
    """Replaces the list. An address that stays keeps its waiting messages, and a repeated one counts once."""
    lock_project(session, project)
    watch = session.get(Watch, project.id, with_for_update=True)
    old = {row.url: row for row in session.scalars(select(NotifyAddress).filter_by(project_id=project.id))}
    for address in dict.fromkeys(addresses):
        row = old.pop(address.url, None) or NotifyAddress(project_id=project.id, url=address.url)
        row.position, row.service = addresses.index(address), address.service
        session.add(row)
    removed = [row.id for row in old.values()]
    session.execute(delete(Delivery).where(in_ids(Delivery.address_id, removed)))
    session.execute(delete(NotifyAddress).where(in_ids(NotifyAddress.id, removed)))
    if addresses:
        watch = watch or _watch_from_now(session, project)
        watch.base_url = base_url
        session.add(watch)
    elif watch:
        session.delete(watch)


def _watch_from_now(session: Session, project: Project) -> Watch:
    """The runs that have finished are no news. Those under way will be."""
    of_project = Run.project_id == project.id
    unfinished = Result.due_at.is_not(None), Result.status.in_(("queued", "running"))
    under_way = select(Result.run_id).join(Result.run).where(*unfinished, of_project)
    return Watch(
        project_id=project.id,
        last_run_id=session.scalar(select(func.max(Run.id)).where(of_project)) or 0,
        pending=sorted(session.scalars(under_way.distinct())),
    )
