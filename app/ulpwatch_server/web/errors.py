"""Turns exceptions into responses: RFC 9457 problem documents under /api, and pages elsewhere."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ulpwatch.cases.fields import TOO_DEEP, TOO_LONG
from ulpwatch.errors import InputError
from ulpwatch.validation import as_input_error
from ulpwatch_server.db.lookups import NotFoundError
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.storage.store import DamagedTensorError, MissingTensorError
from ulpwatch_server.web.dependencies import render

logger = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
# The status, the message, and the seconds after which to try again.
_OUTAGES = {
    "full": (HTTPStatus.INSUFFICIENT_STORAGE, "The service's disk is full. Try again later.", 30),
    "unavailable": (HTTPStatus.SERVICE_UNAVAILABLE, "The database or the store is away. Try again.", 2),
}


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = Field(
        description="The part of the request at fault, as in `cases[0].inputs.a.shape`."
    )


def install_handlers(app: FastAPI) -> None:
    for kind in (
        HTTPException,
        InputError,
        RequestValidationError,
        ClientDisconnect,
        MissingTensorError,
        Exception,
    ):
        app.add_exception_handler(kind, _handle)
    for fault in (DBAPIError, OSError):
        app.add_exception_handler(fault, _handle_outage)


def _handle_outage(request: Request, error: Exception) -> Response:
    """Outages need their own handler: that of `Exception` logs a traceback and drops the connection."""
    if not outage_of(error):
        raise error
    return _handle(request, error)


def _handle(request: Request, error: Exception) -> Response:
    # A tensor file's reader wraps any OSError as bad input, so look at the cause too.
    if outage := outage_of(error) or (error.__cause__ and outage_of(error.__cause__)):
        status, detail, wait_s = _OUTAGES[outage]
        logger.warning(
            "%s %s met an outage: %s", request.method, request.url.path, getattr(error, "orig", error)
        )
        return _respond(request, status, detail, headers={"Retry-After": str(wait_s)})
    if isinstance(error, DamagedTensorError):
        logger.error("%s %s: %s", request.method, request.url.path, error)
        error = NotFoundError(
            "A stored tensor is damaged. Uploading it or running its case again repairs it."
        )
    if isinstance(error, MissingTensorError):
        # As when retention comes between a page's query and its reading of the file.
        error = NotFoundError("A tensor was dropped, or the store has lost it.")
    if isinstance(error, RequestValidationError):
        error = _first_validation_error(error)
    if isinstance(error, HTTPException) and error.status_code == HTTPStatus.BAD_REQUEST:
        error = _why_unreadable(error)
    if isinstance(error, InputError):
        return _respond(request, HTTPStatus.UNPROCESSABLE_ENTITY, str(error), error.field or None)
    if isinstance(error, HTTPException):
        return _respond(request, HTTPStatus(error.status_code), error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return _respond(request, HTTPStatus.BAD_REQUEST, "The request was cut short.")
    return _respond(request, HTTPStatus.INTERNAL_SERVER_ERROR, "The service failed; its log has the cause.")


def _why_unreadable(error: HTTPException) -> Exception:
    """FastAPI gives one message for every unreadable body but a syntax error. This finds the reason."""
    match error.__cause__:
        case RecursionError():
            return InputError(TOO_DEEP)
        case UnicodeError():
            return InputError("the body is not UTF-8 text")
        case ValueError() as cause if "integer string conversion" in str(cause):
            return InputError(TOO_LONG)
    return error


def _first_validation_error(error: RequestValidationError) -> InputError:
    detail = error.errors()[0]
    if detail["type"] == "json_invalid":
        return InputError(
            f"the body is not valid JSON: {detail['ctx']['error']} at character {detail['loc'][-1]}"
        )
    if detail["loc"] == ("body",) and detail["type"] not in ("unknown_key", "value_error"):
        return InputError("the body must be a JSON object, sent with Content-Type: application/json")
    return as_input_error({**detail, "loc": detail["loc"][1:]})


def _respond(
    request: Request,
    status: HTTPStatus,
    detail: str,
    field: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    # JSON can bring in lone surrogates, which no encoding can send back.
    detail, field = (text.encode(errors="backslashreplace").decode() for text in (detail, field or ""))
    problem = Problem(title=status.phrase, status=status, detail=detail, field=field or None)
    if request.url.path.startswith("/api/"):
        return JSONResponse(problem.model_dump(), status, headers, MEDIA_TYPE)
    return render("error.html", status=status, problem=problem)
