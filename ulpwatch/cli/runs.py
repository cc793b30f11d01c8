"""Runs a suite locally or on a server. Both return `{"status", "results", "changes"}` for `run_output`."""

import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from ulpwatch.cases.labels import device_label, kernel_digest
from ulpwatch.cases.run_plan import PlannedPoint, plan_run
from ulpwatch.cases.schema import RunLabels
from ulpwatch.cases.suite import Suite
from ulpwatch.cli.output import plain_text, progress_bar
from ulpwatch.client.ci import detect
from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.client.git import Checkout
from ulpwatch.client.http import Client, RefusedError
from ulpwatch.client.run_summary import describe_commit
from ulpwatch.errors import InputError, NoVerdictError, ServerError
from ulpwatch.execution.local_run import case_process_for, run_points
from ulpwatch.execution.result import CaseResult, status_of_results
from ulpwatch.jsonable import Json, jsonable

_POLL_S = 0.25
_LEAST_POLL_S = 0.05


def run_locally(suite: Suite, device: str | None) -> Json:
    with case_process_for(suite) as process, progress_bar() as progress:
        plans = plan_run([*suite.cases, *suite.unpaired], suite.describe)
        points = [plan.point for plan in _by_kernel(plans)]
        by_name = {
            point.name: {"name": point.name, "device": device_label(point.case, device), **result}
            for point, result in zip(progress.track(points), run_points(process, points, suite), strict=True)
        }
    results = [by_name[plan.point.name] for plan in plans]
    for case in suite.unpaired:
        fault = case.error_kind and NoVerdictError(case.error_kind, case.message or "")
        unjudged = CaseResult(error=fault, declined=None if fault else case.message).to_dict()
        labels = {"name": case.name, "device": device_label(case, device)}
        results.append({**labels, **unjudged, "status": case.status})
    status = status_of_results(results)
    return {"status": status, "results": results, "changes": None}


def _by_kernel(plans: list[PlannedPoint]) -> list[PlannedPoint]:
    """Reorders plans so that those that can share a kernel's process are adjacent."""
    groups: dict[tuple[str | None, str], list[PlannedPoint]] = defaultdict(list)
    for plan in plans:
        groups[kernel_digest(plan.point.case), plan.dtype.name].append(plan)
    return [plan for group in groups.values() for plan in group]


def run_labels(given: Json, suite: Path | None) -> Json:
    """Checks the user's project, commit, branch and device, and adds what is detected about `suite`."""
    if not given["project"]:
        raise InputError(
            'a server needs a project: put project = "..." at the top of the suite, or give --project'
        )
    # An unset variable in a CI script arrives as empty text.
    labels = RunLabels.parse({key: value for key, value in given.items() if value}).model_dump()
    if suite is None:
        return labels
    # A generated suite may lie outside the repository that it tests.
    checkout = Checkout(suite.parent)
    folder, file = (suite.parent, suite.name) if checkout.root or checkout.refusal else (Path(), None)
    return labels | detect(folder, labels["commit"], labels["branch"], file)


def run_on_server(suite: Suite, server: str, data_folder: Path | None, labels: Json) -> Json:
    if suite.tensors:
        # So that a bad suite uploads nothing.
        _check(suite)
    with closing(Client(server, data_folder or default_data_folder())) as client:
        client.upload(labels["project"], suite.tensors)
        cases = [jsonable(case.model_dump(exclude_unset=True)) for case in (*suite.cases, *suite.unpaired)]
        try:
            run = client.submit({**labels, "cases": cases})
        except RefusedError:
            # A bad case is an InputError, as in a local run. `bisect` goes on after one of those.
            _check(suite)
            raise
        return wait_for_run(client, run)


def _check(suite: Suite) -> None:
    """Only the server can check a suite that names tensors uploaded earlier."""
    if all(case.upload_ids <= suite.tensors.keys() for case in suite.cases):
        plan_run([*suite.cases, *suite.unpaired], suite.describe)


def wait_for_run(client: Client, run: Json) -> Json:
    """Follows a run that was just submitted to its end, and fetches its results and changes."""
    print(f"Run {run['id']}: {run['url']}", file=sys.stderr)
    if run["commit"]:
        print(plain_text(f"Filed under {describe_commit(run)}."), file=sys.stderr)
    announced: set[str] = set()
    started, pause_s = time.monotonic(), _LEAST_POLL_S
    with progress_bar() as progress:
        bar = progress.add_task("", total=sum(run["counts"].values()))
        while run["status"] in ("queued", "running"):
            time.sleep(min(max(pause_s, _LEAST_POLL_S), _POLL_S))
            run = client.run(run["id"])
            waiting = run["counts"]["queued"] + run["counts"]["running"]
            done = sum(run["counts"].values()) - waiting
            progress.update(bar, completed=done)
            # Until the run should end, at its pace so far.
            pause_s = (time.monotonic() - started) * waiting / max(done, 1)
            for wanted in set(run["waiting_for"]) - announced:
                print(plain_text(f"Waiting for {wanted}."), file=sys.stderr)
                announced.add(wanted)
    finished = {key: run[key] for key in ("status", "id", "url")}
    return {**finished, "results": list(client.results(run["id"])), "changes": _changes(client, run["id"])}


def _changes(client: Client, run_id: int) -> Json | None:
    """A run's changes from its baseline. If the server cannot give them, the run keeps its verdict."""
    try:
        return client.get(f"/runs/{run_id}/changes")
    except ServerError as error:
        print(plain_text(f"warning: no comparison with a baseline: {error}"), file=sys.stderr)
        return None
