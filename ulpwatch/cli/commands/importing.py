"""`ulpwatch import`."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.cli.options import LOCAL_SERVER, Comment, DataOption, Gate, JunitFile, NoDetect
from ulpwatch.jsonable import Json


def import_results(
    files: Annotated[
        list[Path], typer.Argument(help="Saved runs, or the CSV or SQL output of ggml's test-backend-ops.")
    ],
    server: Annotated[
        str, typer.Option(envvar="ULPWATCH_SERVER", help="The server to post to.")
    ] = LOCAL_SERVER,
    project: Annotated[str | None, typer.Option(help="Not the saved run's, or `ggml`, but this.")] = None,
    commit: Annotated[str | None, typer.Option(help="Use this commit, and not the file's.")] = None,
    branch: Annotated[str | None, typer.Option(help="Its branch.")] = None,
    device: Annotated[str | None, typer.Option(help="Use this device label, and not the file's.")] = None,
    data: DataOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    junit: JunitFile = None,
    gate: Gate = "any",
    no_detect: NoDetect = False,
    comment: Comment = False,
) -> None:
    """Post results that were judged elsewhere. The same file twice gives the same run."""
    from ulpwatch.cases.labels import digest
    from ulpwatch.cases.schema import RunLabels
    from ulpwatch.cli.run_output import report_and_exit
    from ulpwatch.cli.runs import wait_for_run
    from ulpwatch.client.ci import detect
    from ulpwatch.client.ci_reports import start_junit
    from ulpwatch.client.data_folder import default_data_folder
    from ulpwatch.client.http import IDEMPOTENCY_KEY, Client
    from ulpwatch.client.importing import read_runs

    if junit:
        start_junit(junit)
    options = {"project": project, "commit": commit, "branch": branch, "device": device}
    given = {key: value for key, value in options.items() if value}
    RunLabels.parse({"project": "any", **given})

    def detected(commit: str | None, branch: str | None) -> Json:
        return {} if no_detect else detect(Path(), commit, branch)

    # Every file is read before anything is posted.
    runs = {run[IDEMPOTENCY_KEY]: run for path in files for run in read_runs(path, given, detected)}
    with closing(Client(server, data or default_data_folder())) as client:
        client.ping()
        accepted = [client.submit(run) for run in runs.values()]
        finished = [wait_for_run(client, run) for run in accepted]
    sources = sorted(
        {(run["project"], run.get("suite") or "", run.get("device") or "") for run in runs.values()}
    )
    report_and_exit(_combine_runs(finished), gate, junit, as_json, digest(sources)[:16] if comment else None)


def _combine_runs(runs: list[Json]) -> Json:
    """Merges finished runs into one, which has the URL and the baseline of the run that fared worst."""
    from ulpwatch.client.run_summary import CHANGE_TITLES
    from ulpwatch.execution.result import run_status, status_of_results

    results = [result for run in runs for result in run["results"]]
    status = status_of_results(results)
    worst = next((run for run in runs if run["status"] == status), runs[0])
    changes = None
    if all(run["changes"] for run in runs):
        # A device that supports no case has no verdict, which must not override the other devices' verdicts.
        decided = [
            run for run in runs if {x["status"] for x in run["results"]} - {"unsupported", "unchecked"}
        ]
        new = run_status(Counter(run["changes"]["gate"]["new"] for run in decided))
        changes = {**worst["changes"], "gate": {"any": status, "new": new}}
        changes |= {kind: [item for run in runs for item in run["changes"][kind]] for kind in CHANGE_TITLES}
        present = {(result["name"], result["device"]) for result in results}
        changes["missing"] = [x for x in changes["missing"] if (x["name"], x["device"]) not in present]
    listed = [{key: run[key] for key in ("id", "url", "status")} for run in runs]
    return {**worst, "status": status, "results": results, "changes": changes, "runs": listed}
