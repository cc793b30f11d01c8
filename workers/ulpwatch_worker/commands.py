"""`ulpwatch serve`, `worker` and `migrate`. Every call of `ulpwatch` loads this, so it must stay light."""

from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.processes import loading_for_good

DataOption = Annotated[
    Path | None,
    typer.Option(
        help="The folder for the database, broker, tensors and token.", show_default="~/.local/share/ulpwatch"
    ),
]
BackendsOption = Annotated[
    list[str] | None,
    typer.Option("--backend", help="Offer only this backend. May be repeated.", show_default="all that work"),
]
LabelsOption = Annotated[
    list[str] | None,
    typer.Option("--device", help="Claim this device label: its cases run only here. May be repeated."),
]
NoSandboxOption = Annotated[
    bool, typer.Option("--no-sandbox", help="Run compilers and kernels without bubblewrap's isolation.")
]


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    data: DataOption = None,
    workers: Annotated[
        int, typer.Option(min=0, max=1024, help="How many cases run at once. 0 starts no worker.")
    ] = 2,
    backends: BackendsOption = None,
    labels: LabelsOption = None,
    demo: Annotated[bool, typer.Option("--demo", help="Queue the example suite.")] = False,
    demo_model: Annotated[
        bool, typer.Option("--demo-model", help="Check the example model, in PyTorch.")
    ] = False,
    no_sandbox: NoSandboxOption = False,
) -> None:
    """Start the API, the dashboard and a Celery worker."""
    with loading_for_good():
        from ulpwatch_worker.serve import run_server, worker_options

    run_server(host, port, data, worker_options(workers, backends, labels, no_sandbox), demo, demo_model)


def worker(
    data: DataOption = None,
    workers: Annotated[int, typer.Option(min=1, max=1024, help="How many cases run at once.")] = 2,
    backends: BackendsOption = None,
    labels: LabelsOption = None,
    no_sandbox: NoSandboxOption = False,
) -> None:
    """Start a worker for the database and broker of a server."""
    with loading_for_good():
        from ulpwatch_worker.serve import run_worker, worker_options

    run_worker(data, worker_options(workers, backends, labels, no_sandbox))


def migrate(data: DataOption = None) -> None:
    """Create the database, or bring it up to this version. `serve` and `worker` do so too."""
    with loading_for_good():
        from ulpwatch_worker.serve import run_migration

    run_migration(data)
