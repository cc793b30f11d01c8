from typing import Any

from starlette.responses import HTMLResponse

from ulpwatch.html.rendering import render_text


def render(template: str, status: int = 200, **context: Any) -> HTMLResponse:
    return HTMLResponse(render_text(template, **context), status)
