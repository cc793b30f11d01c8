"""`ulpwatch model`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ulpwatch.cli.options import LOCAL_SERVER, DataOption, NoDetect
from ulpwatch.cli.output import check_writable, exit_with, plain_text, print_json
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json

if TYPE_CHECKING:
    from ulpwatch.api import Comparison
    from ulpwatch.client.http import Client

_EVIDENCE_BYTES = 2**22
_OWN_CODE = "With no --reference, the port's own code was the reference, so a wrong formula would pass too."


def model(
    port: Annotated[
        str,
        typer.Argument(
            help="The model to check, as file.py:name or package.module:name. Or its dumps: a tensor file "
            "with names, or a folder."
        ),
    ],
    inputs: Annotated[
        str, typer.Option(help="A tensor file, whose names are keywords for forward, or file.py:name.")
    ],
    reference: Annotated[
        str | None, typer.Option(help="The trusted model, as file.py:name.", show_default="the port's code")
    ] = None,
    names: Annotated[
        list[str] | None,
        typer.Option(help="The reference's names for modules: 'port=reference,...', or a JSON file."),
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Check the gradients too.")] = False,
    precision: Annotated[list[str] | None, typer.Option(help="Such as 'inputs=tf32,hardware=a100'.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page that opens offline.")] = None,
    project: Annotated[str | None, typer.Option(help="Post the result to this project.")] = None,
    server: Annotated[
        str | None,
        typer.Option(help="The server to post to.", show_default=f"ULPWATCH_SERVER, or {LOCAL_SERVER}"),
    ] = None,
    case: Annotated[str | None, typer.Option(help="The result's name.", show_default="the port's")] = None,
    commit: Annotated[
        str | None, typer.Option(help="The commit under test.", show_default="detected")
    ] = None,
    branch: Annotated[str | None, typer.Option(help="Its branch.")] = None,
    device: Annotated[str | None, typer.Option(help="The device label.")] = None,
    data: DataOption = None,
    no_detect: NoDetect = False,
) -> None:
    """Find the first wrong layer of a model's port."""
    if not find_spec("torch"):
        raise InputError(
            "`ulpwatch model` runs the reference in PyTorch, which is missing: pip install torch"
        )
    from ulpwatch.api import model_comparison, parse_precision
    from ulpwatch.cases.reported import ReportedCase
    from ulpwatch.cli import model_arguments as arguments
    from ulpwatch.html.report_page import render_model_page

    # A check may take minutes, so all that can be refused is refused before it.
    with within("--names"):
        renames = arguments.load_names(names or [])
    with within("--precision"):
        declared = arguments.parse_settings(precision or [])
    parse_precision(declared)
    if html:
        check_writable(html, arguments.source_files(port, reference, inputs, *(names or [])))
    case = case or arguments.default_case(port)
    with within("--case"):
        ReportedCase.parse({"name": case, "status": "passed"})
    with ExitStack() as stack:
        client, labels = None, {"project": project, "commit": commit, "branch": branch, "device": device}
        if project or server:
            labels = _run_labels(labels, no_detect)
            client = stack.enter_context(_connected(server, data))
        with _users_code():
            with within("PORT"):
                checked = arguments.load_port(port)
            with within("--reference"):
                trusted = None if reference is None else arguments.load_reference(reference)
                if trusted is None and not callable(checked):
                    raise InputError("dumps need one, to say what each module should compute")
            with within("--inputs"):
                given = arguments.load_inputs(inputs, checked if callable(checked) else trusted)
            comparison = model_comparison(
                checked, given, trusted, names=renames or None, backward=backward, precision=declared
            )
        if as_json:
            print_json(comparison.report.to_dict())
        else:
            print(plain_text(comparison.report.summary()))
        if reference is None and comparison.report.passed:
            print(_OWN_CODE, file=sys.stderr)
        if html:
            html.write_text(render_model_page(case, comparison), "utf-8", errors="backslashreplace")
        if client:
            _post(client, labels, case, comparison)
        elif os.environ.get("ULPWATCH_SERVER"):
            print("To post this to ULPWATCH_SERVER, give --project.", file=sys.stderr)
    exit_with(comparison.report.status)


@contextmanager
def _users_code() -> Iterator[None]:
    """Keeps what a model prints out of the JSON, and its `sys.exit(0)` from reading as a pass."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except SystemExit as stop:
        raise InputError(f"the model's code called sys.exit({stop.code!r}), so nothing was checked") from None


def _run_labels(given: Json, no_detect: bool) -> Json:
    from ulpwatch.cli.runs import run_labels
    from ulpwatch.client.ci import detect

    if not given["project"]:
        raise InputError("a server needs a project to post to", "--project")
    labels = run_labels(given, None)
    return labels if no_detect else labels | detect(Path(), labels["commit"], labels["branch"])


@contextmanager
def _connected(server: str | None, data: Path | None) -> Iterator["Client"]:
    from ulpwatch.client.data_folder import default_data_folder
    from ulpwatch.client.http import Client

    address = server or os.environ.get("ULPWATCH_SERVER") or LOCAL_SERVER
    with closing(Client(address, data or default_data_folder())) as client:
        client.ping()
        yield client


def _post(client: "Client", labels: Json, name: str, comparison: "Comparison") -> None:
    from ulpwatch.cli.runs import wait_for_run
    from ulpwatch.client.reporting import Reporter

    case = {**Reporter(_EVIDENCE_BYTES).case_of(comparison), "name": name}
    if "report" not in case:
        print(plain_text(f"warning: {case['message'].splitlines()[-1]}"), file=sys.stderr)
    (result,) = wait_for_run(client, client.submit({**labels, "cases": [case]}))["results"]
    print(f"Its layers: {result['url']}", file=sys.stderr)
