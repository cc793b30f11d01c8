"""The status badge."""

from html import escape
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ulpwatch_server.history.revisions import recent_on_branch
from ulpwatch_server.history.state import states_of
from ulpwatch_server.projects.branches import home_branch
from ulpwatch_server.projects.health import Health
from ulpwatch_server.projects.queries import get_project
from ulpwatch_server.projects.schemas import QueryText
from ulpwatch_server.web import Reading, answers_with

_SVG = "image/svg+xml"
_GREY = "#5a6574"
# Only a pass is green. White text has a contrast of at least 4.5 on each.
_LOOKS = {
    "passed": ("passed", "#1a7f37"),
    "failed": ("failed", "#c62d20"),
    "error": ("error", "#9a5b00"),
    "queued": ("queued", "#1559b7"),
    "running": ("running", "#1559b7"),
    "cancelled": ("cancelled", _GREY),
    "incomplete": ("incomplete", "#9a5b00"),
    None: ("no runs", _GREY),
}
_LONGEST_LABEL = 40
_CHARACTER_WIDTH = 7
_MARGIN = 6

reads = APIRouter()


@reads.get("/projects/{project}/badge.svg", **answers_with(_SVG))
def read_badge(
    project: str,
    session: Reading,
    branch: Annotated[QueryText | None, Query(description="The default branch, if left out.")] = None,
    device: Annotated[QueryText | None, Query(description="Only this device's results.")] = None,
) -> Response:
    """A branch's latest status on all its devices, as a picture for a README."""
    found = get_project(session, project)
    recent = recent_on_branch(session, found, branch or home_branch(session, found))
    states = [
        each for each in states_of(session, recent).values() if each.shown.device == device or not device
    ]
    status = Health(recent, states).finished_status if states else None
    # Without this, GitHub's image proxy would go on showing an old status.
    headers = {"Cache-Control": "no-cache, no-store, max-age=0"}
    return Response(draw_badge(device or "ulpwatch", status), media_type=_SVG, headers=headers)


def draw_badge(label: str, status: str | None) -> str:
    word, colour = _LOOKS[status]
    shown = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
    left, right = _width(shown), _width(word)
    title = escape(f"{label}: {word}")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + right}" height="20" role="img" '
        f'aria-label="{title}"><title>{title}</title>'
        f'<clipPath id="corners"><rect width="{left + right}" height="20" rx="3"/></clipPath>'
        '<g clip-path="url(#corners)" font-family="Menlo,Consolas,DejaVu Sans Mono,monospace" font-size="11">'
        f"{_part(shown, 0, '#2e3540')}{_part(word, left, colour)}</g></svg>"
    )


def _width(text: str) -> int:
    return len(text) * _CHARACTER_WIDTH + 2 * _MARGIN


def _part(text: str, x: int, colour: str) -> str:
    """`textLength` makes the text fit, whichever font the reader has."""
    return (
        f'<rect x="{x}" width="{_width(text)}" height="20" fill="{colour}"/>'
        f'<text x="{x + _MARGIN}" y="14" fill="#fff" textLength="{_width(text) - 2 * _MARGIN}" '
        f'lengthAdjust="spacingAndGlyphs">{escape(text)}</text>'
    )
