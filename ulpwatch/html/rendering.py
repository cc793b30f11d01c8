"""The Jinja environment, with its filters. Everything that a template prints is escaped."""

import re
import zlib
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from ulpwatch.jsonable import Json
from ulpwatch.report import summary

# Failures first: the order of results on a run's page, and of the counts beside a run.
STATUS_ORDER = ("failed", "error", "running", "queued", "unsupported", "unchecked", "cancelled", "passed")

_LINK_TAGS = {
    "css": Markup('<link rel="stylesheet" href="{}">'),
    "js": Markup('<script src="{}" defer></script>'),
}
# An inline script cannot have `defer`, but a module waits for the document in the same way.
_INLINE_TAGS = {"css": Markup("<style>{}</style>"), "js": Markup('<script type="module">{}</script>')}
_BELOW_A_MILLION = re.compile(r"-?([\d.]+e\+0[1-5]|\d{4,6})")
_EXPONENT = re.compile(r"e\+?(-?)0*(?=\d)")
# Between backticks, or from one to where a text was cut short. A linker's quotes, `such', are not code.
_CODE = re.compile(r"(?<![\w`])`([^`\n]+)(?:`(?![\w`])|(?:(?<=\.\.\.)|(?<=…))\Z)")


class Viewer(NamedTuple):
    """Who is looking at a page, which decides the links and buttons that it offers."""

    # None unless the viewer has signed in.
    token_name: str | None = None
    # The page's path and query, to return to after signing in.
    address: str = "/"
    may_submit: bool = False
    sees_all_projects: bool = False
    # Set if the token may write to only one project.
    project: str | None = None

    def may_submit_to(self, project: str) -> bool:
        return self.may_submit and self.project in (None, project)


_ANONYMOUS = Viewer()
current_viewer = ContextVar("current_viewer", default=_ANONYMOUS)


@cache
def _read_static(name: str) -> str:
    return (files("ulpwatch.templates") / "static" / name).read_text("utf-8")


@jinja2.pass_context
def _assets(context: jinja2.runtime.Context, *names: str) -> Markup:
    """Tags for style sheets and scripts: links, or their whole text if the page has `offline` set."""
    tags = []
    for name in names:
        kind, text = name.rpartition(".")[2], _read_static(name)
        address = f"/static/{name}?{zlib.crc32(text.encode()):x}"
        tags.append(
            _INLINE_TAGS[kind].format(Markup(text))
            if context["offline"]
            else _LINK_TAGS[kind].format(address)
        )
    return Markup("\n").join(tags)


def _readable(figure: str) -> str:
    """Writes 2.1e+05 as 210,000 and 1.2e-06 as 1.2e-6, as the charts do."""
    if _BELOW_A_MILLION.fullmatch(figure):
        return f"{float(figure):,.0f}"
    return _EXPONENT.sub(lambda found: f"e{found[1]}", figure).replace("Infinity", "∞")


def _figure(value: Any, digits: int = 3) -> str:
    return _readable(summary.figure(value, digits))


def _number(value: float | None, metric: str = "") -> str:
    """One of a result's stored figures. Rounding never brings a share of the tolerance to 1, its limit."""
    if value is None:
        return "\N{EN DASH}"
    if metric == "max_ulp" and value < 1e6 and value == int(value):
        return _figure(int(value))
    if metric == "tolerance_used" and 0.99 < value < 1.01:
        return _figures_apart([value, 1.0])[0]
    return _figure(value)


def _value_and_limit(check: Json) -> list[str]:
    return [_readable(figure) for figure in summary.value_and_limit(check)]


def _figures_apart(pair: list[Any]) -> list[str]:
    return [_readable(figure) for figure in summary.figures_apart(pair[0], pair[1], 3)]


def _prose(message: str) -> Markup:
    """Shows what a message has in backticks as code. Everything in it stays text."""
    pieces = enumerate(_CODE.split(message))
    return Markup().join(Markup("<code>{}</code>").format(x) if number % 2 else x for number, x in pieces)


def _minute(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("ulpwatch.templates", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    STATUS_ORDER=STATUS_ORDER,
    ICON=f"data:image/svg+xml,{quote(_read_static('icon.svg'))}",
    assets=_assets,
    offline=False,
    viewer=current_viewer.get,
)
_templates.filters.update(
    figure=_figure,
    number=_number,
    element_figures=summary.element_figures,
    figures_apart=_figures_apart,
    value_and_limit=_value_and_limit,
    headline=summary.headline,
    main_output=summary.main_output,
    describe_shrunk=summary.describe_shrunk,
    minute=_minute,
    prose=_prose,
)


def render_text(template: str, **context: Any) -> str:
    return _templates.get_template(template).render(context)
