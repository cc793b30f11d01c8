"""Server-rendered pages. Everything that a template prints is escaped."""

from datetime import datetime
from typing import Any

import jinja2
from fastapi.responses import HTMLResponse

from ulpwatch.comparison import summary

# Failures first: the order of results on a run's page, and of the counts beside a run.
STATUS_ORDER = ("failed", "error", "running", "queued", "unsupported", "unchecked", "cancelled", "passed")


def _minute(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("app.templates", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["STATUS_ORDER"] = STATUS_ORDER
_templates.filters.update(
    figure=summary.figure,
    element_figure=summary.element_figure,
    value_and_limit=summary.value_and_limit,
    headline=summary.headline,
    describe_shrunk=summary.describe_shrunk,
    minute=_minute,
)


def render(template: str, status: int = 200, **context: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(context), status)
