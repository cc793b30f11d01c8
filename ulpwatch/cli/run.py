"""What a command does with a finished run: it prints it, writes the reports, and exits by the gate."""

import os
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer

from ulpwatch.cli.output import exit_with, plain_text, print_json
from ulpwatch.client.junit import write_junit
from ulpwatch.client.run_summary import (
    CHANGE_TITLES,
    append_step_summary,
    describe_change,
    describe_commit,
    describe_counts,
    describe_gate,
    details,
    gate_status,
    kinds_of_change,
)
from ulpwatch.errors import InputError, ServerError
from ulpwatch.jsonable import Json

_CHANGES_SHOWN = 5


def finish(finished: Json, gate: str = "any", junit: Path | None = None, as_json: bool = False) -> NoReturn:
    if as_json:
        print_json(finished)
    else:
        print(plain_text(_describe_run(finished)))
    if junit:
        write_junit(junit, finished)
    _write_step_summary(finished, gate if finished["changes"] else "any")
    if gate == "new" and not finished["changes"]:
        raise ServerError("--gate new needs the run's changes, and this server did not give them")
    if explained := describe_gate(finished, gate):
        print(explained, file=sys.stderr if as_json else sys.stdout)
    exit_with(gate_status(finished, gate))


def _write_step_summary(finished: Json, gate: str) -> None:
    """Nobody asked for it, so it must not cost the verdict."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            append_step_summary(Path(path), finished, gate)
        except OSError as error:
            print(f"warning: no step summary: {error}", file=sys.stderr)


def _describe_run(finished: Json) -> str:
    """Passes first, so that the failures are what stays on the screen."""
    results = sorted(finished["results"], key=lambda result: result["status"] != "passed")
    changes = _describe_changes(finished["changes"]) if finished["changes"] else []
    total = f"\n{finished['status'].upper()}: {describe_counts(finished)}"
    return "\n".join([*map(_describe_result, results), *changes, total])


def _describe_result(result: Json) -> str:
    report = result["report"]
    if result["status"] == "passed" and report and not report["listing"]:
        text = "\n".join(f"warning: {warning['message']}" for warning in report["warnings"])
    else:
        text = details(result)
    if result["status"] != "passed" and result["log"]:
        text += f"\nlog:\n{result['log'].rstrip()}"
    if result["status"] != "passed" and "url" in result:
        text += f"\n{result['url']}"
    return f"{result['status']:11} {result['name']}\n{textwrap.indent(text.lstrip(), ' ' * 12)}".rstrip()


def _describe_changes(changes: Json) -> Iterator[str]:
    baseline, kinds = changes["baseline"], kinds_of_change(changes)
    if baseline:
        ending = ":" if kinds else ": no change."
        yield f"\nAgainst the baseline, {describe_commit(baseline)} (run {baseline['id']}){ending}"
    else:
        yield "\nThere is no baseline to compare with."
    for kind in kinds:
        yield f"  {CHANGE_TITLES[kind]} ({len(changes[kind]):,})"
        for change in changes[kind][:_CHANGES_SHOWN]:
            yield f"    {change['name']}  {describe_change(change)}".rstrip()
        if len(changes[kind]) > _CHANGES_SHOWN:
            yield f"    and {len(changes[kind]) - _CHANGES_SHOWN:,} more"


# MERGED: `ulpwatch run`.


Gate = Annotated[
    Literal["any", "new"],
    typer.Option(case_sensitive=False, help="Fail on any failure, or only on one that is new and not known."),
]
JunitFile = Annotated[Path | None, typer.Option(help="Write the results to this file as JUnit XML.")]
NoDetect = Annotated[bool, typer.Option("--no-detect", help="Take nothing from git or the CI service.")]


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
    data: Annotated[Path | None, typer.Option(help="A local server's data folder, for its token.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    junit: JunitFile = None,
    gate: Gate = "any",
    no_detect: NoDetect = False,
) -> None:
    """Run a suite, here or on a server."""
    from ulpwatch.cases.suite import read_suite

    pass
    from ulpwatch.cli.running import label_run, run_here, run_on_server
    from ulpwatch.client.junit import start_junit

    if junit:
        start_junit(junit)
    loaded = read_suite(suite, keep_unpaired=True)
    if shrink:
        cases = [case.model_copy(update={"shrink": True}) if case.kernels else case for case in loaded.cases]
        loaded = replace(loaded, cases=cases)
    if local or not server:
        if gate == "new":
            raise InputError("`new` compares with a server's history, so it needs --server", "--gate")
        finished = run_here(loaded, device)
    else:
        given = {"project": project or loaded.project, "commit": commit, "branch": branch, "device": device}
        finished = run_on_server(loaded, server, data, label_run(given, None if no_detect else suite))
    finish(finished, gate, junit, as_json)
