"""`ulpwatch repro`."""

import re
import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.errors import InputError


def repro(
    result: Annotated[str, typer.Argument(help="A result's id, or the address of its page.")],
    server: Annotated[
        str, typer.Option(envvar="ULPWATCH_SERVER", help="The server that has it.")
    ] = "http://127.0.0.1:8000",
    out: Annotated[Path | None, typer.Option(help="The folder to write.", show_default="repro-ID")] = None,
    shrunk: Annotated[
        bool, typer.Option("--shrunk", help="Use the smallest dims that shrinking found.")
    ] = False,
) -> None:
    """Write a folder that reproduces a result with no server."""
    from ulpwatch.cases.repro import write_repro
    from ulpwatch.client.http import Client
    from ulpwatch.comparison.summary import headline

    given = re.fullmatch(r"(?:(.+?)(?:/api/v1)?/results/)?([0-9]{1,18})/?(?:[?#].*)?", result.strip())
    if given is None:
        raise InputError(f"{result!r} is neither a result's id nor the address of its page")
    with closing(Client(given[1] or server)) as client:
        stored, case = client.result(int(given[2])), client.case(int(given[2]))
        report, project = stored["report"], client.run(stored["run_id"])["project"]
        outcome = headline(report) if report else ""
        if shrunk:
            if not (report and report["shrunk"]):
                raise InputError(
                    "this result was not shrunk; run its folder with `ulpwatch run --shrink`", "--shrunk"
                )
            case["dims"], outcome = report["shrunk"]["dims"], report["shrunk"]["headline"]
            case["name"] = stored["base_name"]
        notes = [f"{stored['url']}: {stored['status']}. {outcome}"]
        notes += [f"{key}: {value}" for key, value in (stored["environment"] or {}).items()]
        suite = write_repro(
            out or Path(f"repro-{stored['id']}"),
            case,
            "\n".join(notes),
            lambda tensor: client.download(project, tensor),
        )
    print(f"Wrote {suite.parent}. It holds the case's code; run it with:")
    print(f"ulpwatch run --local {shlex.quote(str(suite))}")
