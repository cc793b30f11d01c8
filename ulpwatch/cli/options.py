"""Options that several commands share, and the lookup of the project or result that they name."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ulpwatch.errors import InputError, unknown

if TYPE_CHECKING:
    from ulpwatch.client.http import Client

LOCAL_SERVER = "http://127.0.0.1:8000"
RESULT_HELP = "A result's id, or the address of its page."

ServerOption = Annotated[str, typer.Option(envvar="ULPWATCH_SERVER", help="The server to ask.")]
DataOption = Annotated[Path | None, typer.Option(help="A local server's data folder, for its token.")]
ProjectOption = Annotated[str | None, typer.Option(help="The project.", show_default="the only one")]


Gate = Annotated[
    Literal["any", "new"],
    typer.Option(case_sensitive=False, help="Fail on any failure, or only on one that is new and not known."),
]
JunitFile = Annotated[Path | None, typer.Option(help="Write the results to this file as JUnit XML.")]
Comment = Annotated[bool, typer.Option("--comment", help="Keep a comment on the pull request up to date.")]
NoDetect = Annotated[bool, typer.Option("--no-detect", help="Take nothing from git or the CI service.")]


def locate_result(text: str, server: str) -> tuple[str, int]:
    """Parses a result's id or its page's URL into a server and an id. A URL overrides `server`."""
    given = re.fullmatch(r"(?:(.+?)(?:/api/v1)?/results/)?([0-9]{1,18})/?(?:[?#].*)?", text.strip())
    if given is None:
        raise InputError(f"{text!r} is neither a result's id nor the address of its page")
    return given[1] or server, int(given[2])


def choose_project(client: "Client", wanted: str | None) -> str:
    """The project named `wanted`, or the server's only project if none is named."""
    from ulpwatch.client.http import RefusedError

    names = [project["name"] for page in client.pages("/projects") for project in page["items"]]
    if wanted and wanted not in names:
        # Without a token only public projects are listed. Asking by name makes the server demand one.
        try:
            if re.fullmatch(r"\w[\w.-]*", wanted):
                return str(client.get(f"/projects/{wanted}")["name"])
        except RefusedError as error:
            if error.status != 404:
                raise
        raise InputError(unknown("project", wanted, names), "--project")
    if not names:
        raise InputError(f"{client.server} has no runs yet")
    if not wanted and len(names) > 1:
        raise InputError(f"the server has several projects. Choose from: {', '.join(names)}.", "--project")
    return wanted or str(names[0])
