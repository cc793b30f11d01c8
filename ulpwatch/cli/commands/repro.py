"""`ulpwatch repro`."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.cli.options import LOCAL_SERVER, RESULT_HELP, DataOption, ServerOption, locate_result
from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.errors import InputError


def repro(
    result: Annotated[str, typer.Argument(help=RESULT_HELP)],
    server: ServerOption = LOCAL_SERVER,
    out: Annotated[Path | None, typer.Option(help="The folder to write.", show_default="repro-ID")] = None,
    shrunk: Annotated[
        bool, typer.Option("--shrunk", help="Use the smallest dims that shrinking found.")
    ] = False,
    data: DataOption = None,
) -> None:
    """Write a folder that reproduces a result with no server."""
    from ulpwatch.cases.repro import write_repro
    from ulpwatch.client.http import Client
    from ulpwatch.report.summary import headline

    server, result_id = locate_result(result, server)
    with closing(Client(server, data or default_data_folder(), writes=False)) as client:
        stored, case = client.result(result_id), client.case(result_id)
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
