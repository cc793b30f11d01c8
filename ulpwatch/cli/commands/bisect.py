"""`ulpwatch bisect`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.cli.options import DataOption
from ulpwatch.cli.output import EXIT_NO_VERDICT, one_line, print_json
from ulpwatch.errors import InputError


def bisect(
    suite: Annotated[Path, typer.Argument(help="A TOML file of cases, in a git repository.")],
    good: Annotated[str, typer.Option(help="A commit at which the case was right.")],
    bad: Annotated[str, typer.Option(help="A later one at which it fails, or its error has grown.")] = "HEAD",
    case: Annotated[str | None, typer.Option(help="The case.", show_default="all that got worse")] = None,
    build: Annotated[str | None, typer.Option(help="A shell command to run first at each commit.")] = None,
    server: Annotated[
        str | None,
        typer.Option(envvar="ULPWATCH_SERVER", help="Run each step on this server, and use its history."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, even if ULPWATCH_SERVER is set.")] = False,
    project: Annotated[str | None, typer.Option(help="Use this project, and not the suite's.")] = None,
    branch: Annotated[str | None, typer.Option(help="The branch to file the steps under.")] = None,
    device: Annotated[str | None, typer.Option(help="The device label of cases that have none.")] = None,
    data: DataOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find the commit that broke a case, or made its error grow."""
    from ulpwatch.cases.suite import suite_project
    from ulpwatch.cli import bisection
    from ulpwatch.cli.commit_runs import Server, Tester
    from ulpwatch.cli.runs import run_labels
    from ulpwatch.client.data_folder import default_data_folder
    from ulpwatch.client.git import Checkout
    from ulpwatch.client.worktree import temporary_worktree

    # Read first, so that a missing suite is reported as that.
    own_project = suite_project(suite)
    suite = suite.parent.resolve() / suite.name
    checkout = Checkout(suite.parent)
    if checkout.root is None:
        raise InputError(checkout.refusal or f"{suite} is in no git repository")
    ends = []
    for option, name in (("--good", good), ("--bad", bad)):
        if (commit := checkout.commit(name)) is None:
            raise InputError(f"git knows no commit {name!r:.100}", option)
        ends.append(commit.sha)
    here = Path.cwd()
    # So that a cancelled job or a closed terminal leaves no worktree behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with temporary_worktree(checkout.root, ends[1]) as worktree:
        remote = None
        if server and not local:
            branches = filter(None, (checkout.default_branch(), checkout.branch()))
            branch = branch or next((x for x in branches if ends[1] in worktree.first_parents(x)), None)
            labels = run_labels({"project": project or own_project, "branch": branch}, None)
            remote = Server(server, (data or default_data_folder()).resolve(), labels["project"], branch)
        folder = here.relative_to(checkout.root) if here.is_relative_to(checkout.root) else Path()
        tester = Tester(worktree, suite, build, device, remote, folder)
        found = bisection.bisect(tester, ends[0], ends[1], case)
        described = [one_line(worktree.describe(x)) for x in found["suspects"]]
    if as_json:
        print_json(found)
    else:
        words = one_line(found["regression"])
        hidden = f"Commits with no verdict hide the one that {words}. It is one of these:"
        print(f"This commit {words}:" if found["first_bad"] else hidden, *described, sep="\n  ")
        if found["case_changed"]:
            print("The case itself changed there, so the kernel may have been like this before.")
        if others := one_line(bisection.listed(found["other_cases"])):
            print(f"Also broken at --bad, but not there: {others}. Look for each with --case.")
    raise typer.Exit(0 if found["first_bad"] else EXIT_NO_VERDICT)
