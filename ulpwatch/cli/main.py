"""The entry point of `ulpwatch`: it registers the commands, and turns errors into an exit status."""

import io
import sys
import traceback
from importlib.metadata import entry_points
from typing import Annotated

import typer

from ulpwatch import __version__
from ulpwatch.cli.commands.bisect import bisect
from ulpwatch.cli.commands.compare import compare
from ulpwatch.cli.commands.devices import devices
from ulpwatch.cli.commands.history import acknowledge, compare_runs, history
from ulpwatch.cli.commands.importing import import_results
from ulpwatch.cli.commands.model import model
from ulpwatch.cli.commands.repro import repro
from ulpwatch.cli.commands.run import run
from ulpwatch.cli.output import EXIT_NO_VERDICT, print_error
from ulpwatch.errors import InputError, ServerError

# The full distribution supplies these through entry points. `ulpwatch-client` has none of them.
_SERVICE_COMMANDS = ("serve", "worker", "migrate", "token", "backup", "restore", "prune")


def _needs_service(context: typer.Context) -> None:
    """Needs the full ulpwatch, not ulpwatch-client."""
    raise InputError(
        f"`ulpwatch {context.info_name}` is part of the service, which ulpwatch-client does not have. "
        "To install the full ulpwatch, run `pip uninstall ulpwatch-client`, then `pip install .` in a clone."
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ulpwatch {__version__}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Verifies device kernels against CPU references.

    Exit status: 0 passed, 1 failed, 2 no verdict.
    """


def build() -> typer.Typer:
    # Plain help, since loading Rich would take as long as all the rest.
    cli = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    installed = entry_points(group="ulpwatch.commands")
    for name in _SERVICE_COMMANDS:
        if name not in installed.names:
            any_arguments = {"allow_extra_args": True, "ignore_unknown_options": True}
            cli.command(name, context_settings=any_arguments, add_help_option=False)(_needs_service)
    for entry in installed:
        if isinstance(command := entry.load(), typer.Typer):
            cli.add_typer(command, name=entry.name)
        else:
            cli.command(entry.name)(command)
    cli.command()(run)
    cli.command()(compare)
    cli.command()(model)
    cli.command()(compare_runs)
    cli.command()(history)
    cli.command()(bisect)
    cli.command()(acknowledge)
    cli.command("import")(import_results)
    cli.command()(repro)
    cli.command()(devices)
    return cli


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build()(prog_name="ulpwatch")
    except (InputError, OSError, ServerError) as error:
        print_error(str(error))
        sys.exit(EXIT_NO_VERDICT)
    except Exception:
        # Python would exit with 1, which here means that a kernel is wrong.
        traceback.print_exc()
        sys.exit(EXIT_NO_VERDICT)
