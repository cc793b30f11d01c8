"""The FastAPI dependencies, parameter types and response helpers that routes share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any, Generic, Protocol, TypeVar

from fastapi import Depends, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import AfterValidator, BaseModel, Field
from sqlalchemy.orm import Session
from starlette.convertors import IntegerConvertor, register_url_convertor
from starlette.responses import HTMLResponse

from ulpwatch.errors import InputError
from ulpwatch.html.rendering import render_text
from ulpwatch_server.db.engine import MAX_ID
from ulpwatch_server.service import Service

T = TypeVar("T")


class _RowId(IntegerConvertor):
    """The `id` in a path such as `{run_id:id}`. Anything that cannot be a row's id gets a 404."""

    regex = "[0-9]{1,18}"


register_url_convertor("id", _RowId())


class _HasId(Protocol):
    @property
    def id(self) -> int: ...


def _web_link(text: str) -> str:
    if not (re.fullmatch(r"https?://\S+", text, re.IGNORECASE) and text.isprintable()):
        raise InputError("expected an address that starts with http:// or https://, with no spaces")
    return text


# A URL that pages will link to, so it must not be a script.
WebLink = Annotated[str, Field(max_length=2000), AfterValidator(_web_link)]
Row = TypeVar("Row", bound=_HasId)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(service_of)]


def _read_session(service: ServiceDep) -> Iterator[Session]:
    with service.database.reading() as session:
        yield session


SessionDep = Annotated[Session, Depends(_read_session)]


def _base_url(request: Request) -> str:
    return str(request.base_url).rstrip("/")


BaseUrl = Annotated[str, Depends(_base_url)]


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")


@dataclass
class Paging:
    limit: Annotated[int, Query(ge=1, le=500, description="The most items to return.")] = 100
    cursor: Annotated[int | None, Query(ge=0, le=MAX_ID, description="The `next` of the page before.")] = None

    def split(self, rows: Sequence[Row]) -> tuple[Sequence[Row], str | None]:
        """Returns a page and the next cursor. `rows` has one more than `limit` if another page follows."""
        return rows[: self.limit], str(rows[self.limit - 1].id) if len(rows) > self.limit else None


PagingDep = Annotated[Paging, Depends()]


def non_json_response(media_type: str) -> dict[str, Any]:
    """Returns the options for a route that does not answer in JSON."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


def see_other(path: str) -> RedirectResponse:
    """Redirects after a form, so that a reload does not send it again."""
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise InputError("expected text with no NUL character")
    return text


# Text from a query string. PostgreSQL cannot even compare a NUL.
QueryText = Annotated[str, AfterValidator(_no_nul)]


def render(template: str, status: int = 200, **context: Any) -> HTMLResponse:
    return HTMLResponse(render_text(template, **context), status)
