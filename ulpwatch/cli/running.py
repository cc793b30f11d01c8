"""The two ways to run a suite. Both give `{"status", "results"}`."""

import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from ulpwatch.backends.runner import KernelRunner
from ulpwatch.cases.labels import device_label
from ulpwatch.cases.outcome import run_status
from ulpwatch.cases.plan import plan_run
from ulpwatch.cases.schema import RunLabels
from ulpwatch.cases.suite import Suite
from ulpwatch.cases.trip import run_case
from ulpwatch.cli.output import plain_text
from ulpwatch.client.http import Client
from ulpwatch.client.local import default_data_folder
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable

_POLL_S = 0.25


def run_here(suite: Suite, device: str | None) -> Json:
    plans = plan_run(suite.cases, suite.describe)
    results = []
    with closing(KernelRunner()) as runner, _progress_bar() as progress:
        for plan in progress.track(plans):
            outcome = run_case(plan, suite.tensors.__getitem__, runner)
            labels = {"name": plan.point.name, "device": device_label(plan.point.case, device)}
            results.append({**labels, **outcome.to_dict()})
    return {"status": run_status(Counter(result["status"] for result in results)), "results": results}


def run_on_server(suite: Suite, server: str, data_folder: Path | None, labels: Json) -> Json:
    if not labels["project"]:
        raise InputError(
            'a server needs a project: put project = "..." at the top of the suite, or give --project'
        )
    # An unset variable in a CI script arrives as empty text.
    labels = RunLabels.parse({key: value for key, value in labels.items() if value}).model_dump()
    # Checked here first, so that a bad suite uploads nothing. Only the server knows tensors uploaded earlier.
    if all(case.tensor_ids <= suite.tensors.keys() for case in suite.cases):
        plan_run(suite.cases, suite.describe)
    with closing(Client(server, data_folder or default_data_folder())) as client:
        for identifier, tensor in suite.tensors.items():
            client.upload(labels["project"], identifier, tensor)
        cases = [jsonable(case.model_dump(exclude_unset=True)) for case in suite.cases]
        run = client.submit({**labels, "cases": cases})
        print(f"Run {run['id']}: {run['url']}", file=sys.stderr)
        announced: set[str] = set()
        with _progress_bar() as progress:
            bar = progress.add_task("", total=sum(run["counts"].values()))
            while run["status"] in ("queued", "running"):
                time.sleep(_POLL_S)
                run = client.run(run["id"])
                waiting = run["counts"]["queued"] + run["counts"]["running"]
                progress.update(bar, completed=sum(run["counts"].values()) - waiting)
                for wanted in set(run["waiting_for"]) - announced:
                    print(plain_text(f"Waiting for {wanted}."), file=sys.stderr)
                    announced.add(wanted)
        results = list(client.results(run["id"]))
    return {"status": run["status"], "id": run["id"], "url": run["url"], "results": results}


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
