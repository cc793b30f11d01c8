"""`ulpwatch run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.cli.options import Comment, DataOption, Gate, JunitFile, NoDetect
from ulpwatch.errors import InputError


def run(
    suite: Annotated[Path, typer.Argument(help="A TOML file of cases.")],
    server: Annotated[
        str | None, typer.Option(envvar="ULPWATCH_SERVER", help="Run on this server, and not here.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, even if ULPWATCH_SERVER is set.")] = False,
    shrink: Annotated[bool, typer.Option("--shrink", help="Shrink every failure.")] = False,
    project: Annotated[str | None, typer.Option(help="Use this project, and not the suite's.")] = None,
    commit: Annotated[
        str | None, typer.Option(help="The commit under test. By default it is detected.")
    ] = None,
    branch: Annotated[str | None, typer.Option(help="Its branch.")] = None,
    device: Annotated[str | None, typer.Option(help="The device label of cases that have none.")] = None,
    data: DataOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    junit: JunitFile = None,
    gate: Gate = "any",
    no_detect: NoDetect = False,
    comment: Comment = False,
) -> None:
    """Run a suite, here or on a server."""
    from ulpwatch.cases.labels import digest
    from ulpwatch.cases.suite import read_suite
    from ulpwatch.cli.run_output import report_and_exit
    from ulpwatch.cli.runs import run_labels, run_locally, run_on_server
    from ulpwatch.client.ci_reports import start_junit
    from ulpwatch.client.git import Checkout

    if junit:
        start_junit(junit)
    loaded = read_suite(suite, keep_unpaired=True)
    if shrink:
        cases = [case.model_copy(update={"shrink": True}) if case.kernels else case for case in loaded.cases]
        loaded = replace(loaded, cases=cases)
    if local or not server:
        if gate == "new":
            raise InputError("`new` compares with a server's history, so it needs --server", "--gate")
        finished = run_locally(loaded, device)
    else:
        given = {"project": project or loaded.project, "commit": commit, "branch": branch, "device": device}
        finished = run_on_server(loaded, server, data, run_labels(given, None if no_detect else suite))
    # Not the suite's whole path, which differs between runners.
    name = comment and (Checkout(suite.parent).tracked_name(suite.name) or suite.name)
    key = digest([project or loaded.project, name, device])[:16] if comment else None
    report_and_exit(finished, gate, junit, as_json, key)
