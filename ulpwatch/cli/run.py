"""`ulpwatch run`."""

import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.cli.output import exit_with, plain_text, print_json
from ulpwatch.comparison.summary import summarise
from ulpwatch.jsonable import Json


def run(
    suite: Annotated[Path, typer.Argument(help="A TOML file of cases.")],
    server: Annotated[
        str | None, typer.Option(envvar="ULPWATCH_SERVER", help="Run on this server, and not here.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, even if ULPWATCH_SERVER is set.")] = False,
    shrink: Annotated[bool, typer.Option("--shrink", help="Shrink every failure.")] = False,
    project: Annotated[str | None, typer.Option(help="Use this project, and not the suite's.")] = None,
    commit: Annotated[str | None, typer.Option(help="The commit under test.")] = None,
    branch: Annotated[str | None, typer.Option(help="Its branch.")] = None,
    device: Annotated[str | None, typer.Option(help="The device label of cases that have none.")] = None,
    data: Annotated[Path | None, typer.Option(help="A local server's data folder, for its token.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run a suite, here or on a server."""
    from ulpwatch.cases.suite import read_suite
    from ulpwatch.cli.running import run_here, run_on_server

    loaded = read_suite(suite)
    if shrink:
        cases = [case.model_copy(update={"shrink": True}) if case.kernels else case for case in loaded.cases]
        loaded = replace(loaded, cases=cases)
    if local or not server:
        finished = run_here(loaded, device)
    else:
        labels = {"project": project or loaded.project, "commit": commit, "branch": branch, "device": device}
        finished = run_on_server(loaded, server, data, labels)
    if as_json:
        print_json(finished)
    else:
        print(plain_text(_describe_run(finished)))
    exit_with(finished["status"])


def _describe_run(finished: Json) -> str:
    """Passes first, so that the failures are what stays on the screen."""
    results = sorted(finished["results"], key=lambda result: result["status"] != "passed")
    counts = ", ".join(
        f"{count:,} {status}" for status, count in Counter(r["status"] for r in results).items()
    )
    return "\n".join([*map(_describe_result, results), f"\n{finished['status'].upper()}: {counts}"])


def _describe_result(result: Json) -> str:
    line = f"{result['status']:11} {result['name']}"
    if result["error"]:
        details = f"{result['error']['kind']}: {result['error']['message']}"
    elif result["status"] == "passed" and not result["report"]["listing"]:
        details = "\n".join(f"warning: {warning['message']}" for warning in result["report"]["warnings"])
    else:
        details = (
            summarise(result["report"]).replace("\n  ", "\n") if result["report"] else result["note"] or ""
        )
    if result["status"] != "passed" and result["log"]:
        details += f"\nlog:\n{result['log'].rstrip()}"
    if result["status"] != "passed" and "url" in result:
        details += f"\n{result['url']}"
    return f"{line}\n{textwrap.indent(details, ' ' * 12)}".rstrip()
