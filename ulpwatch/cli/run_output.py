"""How `run` and `import` end: they print the finished run, write its CI reports, and exit by the gate."""

import os
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ulpwatch.cli.output import exit_with, plain_text, print_json
from ulpwatch.client.ci_reports import append_step_summary, write_junit
from ulpwatch.client.comments import CommentError, update_comment
from ulpwatch.client.run_summary import (
    CHANGE_TITLES,
    describe_change,
    describe_commit,
    describe_counts,
    describe_gate,
    gate_status,
    kinds_of_change,
    result_details,
)
from ulpwatch.errors import ServerError
from ulpwatch.jsonable import Json

_CHANGES_SHOWN = 5


def report_and_exit(
    finished: Json,
    gate: str = "any",
    junit: Path | None = None,
    as_json: bool = False,
    comment_key: str | None = None,
) -> NoReturn:
    """With `comment_key`, which names the job's comment, it also comments on the pull request."""
    if as_json:
        print_json(finished)
    else:
        print(plain_text(_describe_run(finished)))
    if junit:
        write_junit(junit, finished)
    reported_gate = gate if finished["changes"] else "any"
    _write_step_summary(finished, reported_gate)
    if comment_key:
        try:
            update_comment(finished, reported_gate, comment_key)
        except CommentError as error:
            print(plain_text(f"warning: no comment: {error}"), file=sys.stderr)
    if gate == "new" and not finished["changes"]:
        raise ServerError("--gate new needs the run's changes, and this server did not give them")
    if explained := describe_gate(finished, gate):
        print(explained, file=sys.stderr if as_json else sys.stdout)
    exit_with(gate_status(finished, gate))


def _write_step_summary(finished: Json, gate: str) -> None:
    """A failure here is only a warning, since the user did not ask for the summary."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            append_step_summary(Path(path), finished, gate)
        except OSError as error:
            print(f"warning: no step summary: {error}", file=sys.stderr)


def _describe_run(finished: Json) -> str:
    """Lists the passes first, so that the failures stay on the screen."""
    results = sorted(finished["results"], key=lambda result: result["status"] != "passed")
    changes = _describe_changes(finished["changes"]) if finished["changes"] else []
    total = f"\n{finished['status'].upper()}: {describe_counts(finished)}"
    return "\n".join([*map(_describe_result, results), *changes, total])


def _describe_result(result: Json) -> str:
    report = result["report"]
    if result["status"] == "passed" and report and not report["listing"]:
        text = "\n".join(f"warning: {warning['message']}" for warning in report["warnings"])
    else:
        text = result_details(result)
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
