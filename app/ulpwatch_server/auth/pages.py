"""The pages for signing in and out."""

import re
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse

from ulpwatch_server.auth.callers import LIFETIME_S, cookie_name, end_sign_in, identify_token, start_sign_in
from ulpwatch_server.web.dependencies import render, see_other
from ulpwatch_server.web.request_limits import count_wrong_token, form_router

router = APIRouter()
forms = form_router()


@router.get("/signin")
def sign_in_page(back: str = "/") -> HTMLResponse:
    return render("signin.html", back=_local_path(back), refused=None)


@forms.post("/signin")
async def sign_in(
    request: Request, token: Annotated[str, Form()] = "", back: Annotated[str, Form()] = "/"
) -> Response:
    identity = await identify_token(request, token)
    if identity.token_error:
        count_wrong_token(request)
        return render(
            "signin.html", HTTPStatus.FORBIDDEN, back=_local_path(back), refused=identity.token_error
        )
    response = see_other(_local_path(back))
    response.set_cookie(
        cookie_name(request),
        await run_in_threadpool(start_sign_in, request, identity.caller.digest),
        LIFETIME_S,
        httponly=True,
        # Behind a proxy, only the browser may know that the page came over HTTPS.
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
    )
    return response


@forms.post("/signout")
def sign_out(request: Request) -> Response:
    end_sign_in(request)
    response = see_other("/")
    response.delete_cookie(cookie_name(request))
    return response


def _local_path(path: str) -> str:
    """Returns the path if it stays on this site. Browsers take `//host` and `/\\host` for another site."""
    return path if re.fullmatch(r"/(?![/\\])[!-~]*", path) else "/"
