"""Errors, as RFC 9457 problem documents under /api and as pages elsewhere."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.rendering import render
from ulpwatch.errors import InputError
from ulpwatch.validation import as_input_error

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = Field(
        description="The part of the request at fault, as in `cases[0].inputs.a.shape`."
    )


class NotFoundError(HTTPException):
    def __init__(self, detail: str) -> None:
        super().__init__(HTTPStatus.NOT_FOUND, detail)


def install_handlers(app: FastAPI) -> None:
    for kind in (HTTPException, InputError, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _first_complaint(error)
    if isinstance(error, InputError):
        return _respond(request, HTTPStatus.UNPROCESSABLE_ENTITY, str(error), error.field or None)
    if isinstance(error, HTTPException):
        return _respond(request, HTTPStatus(error.status_code), error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return _respond(request, HTTPStatus.BAD_REQUEST, "The request was cut short.")
    return _respond(request, HTTPStatus.INTERNAL_SERVER_ERROR, "The service failed; its log has the cause.")


def _first_complaint(error: RequestValidationError) -> InputError:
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
