"""The commands that work with a server's history: `history`, `acknowledge` and `compare-runs`."""

import getpass
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from ulpwatch.cli.options import (
    LOCAL_SERVER,
    RESULT_HELP,
    DataOption,
    ProjectOption,
    ServerOption,
    choose_project,
    locate_result,
)
from ulpwatch.cli.output import format_table, one_line, plain_text, print_json
from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

if TYPE_CHECKING:
    from ulpwatch.client.http import Client

_HISTORY_HEADER = (
    "commit",
    "committed (UTC)",
    "status",
    "max_abs",
    "rmse",
    "tolerance used",
    "result",
    "notes",
)
_UNTESTED_SHOWN = 20

_COMMITS_SHOWN = 30

_CASES_SHOWN = 30


def history(
    case: Annotated[
        str | None, typer.Argument(help="A result's name. Without one, the names are listed.")
    ] = None,
    project: ProjectOption = None,
    device: Annotated[str | None, typer.Option(help="The device label.", show_default="the only one")] = None,
    branch: Annotated[str | None, typer.Option(help="The branch.", show_default="the default one")] = None,
    part: Annotated[str | None, typer.Option(help="Follow only this part, such as a model's layer.")] = None,
    server: ServerOption = LOCAL_SERVER,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most rows.", show_default=f"{_COMMITS_SHOWN} commits in a table, else all"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a case's history as CSV.")] = False,
    data: DataOption = None,
) -> None:
    """Follow a case from commit to commit."""
    from ulpwatch.client.http import Client

    if as_csv and (as_json or not case):
        raise InputError("choose this or --json" if as_json else "name the case to export", "--csv")
    if part and not case:
        raise InputError("name the case that has this part", "--part")
    if case and not (as_json or as_csv or limit):
        limit = _COMMITS_SHOWN
    with closing(Client(server, data or default_data_folder(), writes=False)) as client:
        path = f"/projects/{choose_project(client, project)}"
        if case:
            found = client.joined_pages(
                f"{path}/history", limit, case=case, device=device, branch=branch, part=part
            )
        else:
            found = client.joined_pages(f"{path}/series", limit, device=device)
    if as_json:
        print_json(found)
    elif as_csv:
        _print_csv(found)
    else:
        print(_describe_history(found) if case else _describe_series(found))
        if found["next"] is not None:
            print("There are more: raise --limit.")


def _describe_history(history: Json) -> str:
    branch = f", branch {history['branch']}" if history["branch"] else ""
    part = f"{history['part']} in " if history.get("part") else ""
    title = one_line(f"{part}{history['case']} on {history['device']}{branch}")
    if not history["items"]:
        return f"{title}\nNo commit here has a result. A run joins the history when it names its commit."
    table = format_table(_HISTORY_HEADER, [_history_row(history, item) for item in history["items"]])
    return "\n".join([title, "", table, *map(one_line, _describe_break(history))])


def _describe_acknowledgement(acknowledgement: Json) -> str:
    kind = acknowledgement["kind"].replace("_", " ")
    author = acknowledgement["author"] or acknowledgement["token"]
    return f"{kind} ({author}): {acknowledgement['note']} {acknowledgement['link'] or ''}"


def _history_row(history: Json, item: Json) -> list[object]:
    stats = item["stats"] or {}
    return [
        _short_commit(item["commit"]),
        item["committed_at"] and item["committed_at"][:16].replace("T", " "),
        item["status"],
        _figure(stats.get("max_abs")),
        _figure(stats.get("rmse")),
        _figure(item["tolerance_used"]),
        item["result_id"],
        "; ".join(_commit_notes(history, item)),
    ]


def _commit_notes(history: Json, item: Json) -> Iterator[str]:
    found = history.get("last_break") or history
    first_bad = "FIRST SEEN FAILING" if found["untested"] else "FIRST BAD"
    marks = {"first_bad": first_bad, "last_good": "LAST GOOD", "fixed_at": "FIXED"}
    yield from (words for key, words in marks.items() if found.get(key) == item["commit"])
    if drift := item["drift"]:
        yield f"DRIFT: {drift['statistic']} from {_figure(drift['before'])} to {_figure(drift['after'])}"
    if item["flaky"]:
        yield "FLAKY"
    if item["changed"]:
        yield f"changed: {', '.join(item['changed'])}"
    if len(item["results"]) > 1:
        statuses = [result["status"] for result in item["results"]]
        yield "runs: " + ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    if item["acknowledgement"]:
        yield _describe_acknowledgement(item["acknowledgement"])


def _describe_break(history: Json) -> Iterator[str]:
    found = history.get("last_break") or history
    if found["first_bad"] is None:
        return
    yield ""
    if "fixed_at" in found:
        yield f"It was broken, and passed again at {found['fixed_at']}."
    yield f"{'First seen failing' if found['untested'] else 'First bad'}: {found['first_bad']}"
    yield f"Last good: {found['last_good'] or 'none is known'}"
    if untested := found["untested"]:
        listed = " ".join(map(_short_commit, untested[:_UNTESTED_SHOWN]))
        more = f" and {len(untested) - _UNTESTED_SHOWN:,} more" if len(untested) > _UNTESTED_SHOWN else ""
        yield f"Untested between them, so the break may be in: {listed}{more}"


def _short_commit(commit: str) -> str:
    """Abbreviates a full hash, and leaves any other label of a commit whole."""
    return commit[:10] if re.fullmatch(r"[0-9a-f]{40,}", commit) else commit


def _figure(value: float | str | None) -> str:
    return "-" if value is None else f"{float(value):.3g}"


def _print_csv(found: Json) -> None:
    from ulpwatch.client.history_csv import history_csv

    text = history_csv(found)
    # A file gets every character, as UTF-8 whatever the locale.
    sys.stdout.buffer.write((plain_text(text) if sys.stdout.isatty() else text).encode())


def _describe_series(found: Json) -> str:
    rows = [(series["device"], series["name"]) for series in found["items"]]
    return format_table(("device", "case"), rows) if rows else "There are no such results."


def acknowledge(
    result: Annotated[str | None, typer.Argument(help=RESULT_HELP)] = None,
    note: Annotated[str | None, typer.Option(help="Why this is all right for now.")] = None,
    link: Annotated[str | None, typer.Option(help="The address of a ticket or a discussion.")] = None,
    author: Annotated[
        str | None, typer.Option(help="Who says so.", show_default="git's user.name, or the login")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List a project's acknowledgements.")] = False,
    withdraw: Annotated[int | None, typer.Option(min=1, help="Withdraw the one with this id.")] = None,
    project: ProjectOption = None,
    server: ServerOption = LOCAL_SERVER,
    data: DataOption = None,
) -> None:
    """Mark a failure as known, or accept a drift."""
    from ulpwatch.client.http import Client

    if [result is not None, listing, withdraw is not None].count(True) != 1:
        raise InputError("give a result, --list or --withdraw, and only one of them")
    if result is None:
        if note or link or author:
            raise InputError("--note, --link and --author go with a result")
        with closing(Client(server, data or default_data_folder(), writes=not listing)) as client:
            print(_withdraw(client, withdraw) if withdraw else _list_acknowledgements(client, project))
        return
    server, result_id = locate_result(result, server)
    if not (note and note.strip()):
        raise InputError("say why, for whoever meets this result next", "--note")
    with closing(Client(server, data or default_data_folder())) as client:
        print(
            _add_acknowledgement(
                client, result_id, {"note": note, "link": link or None, "author": author or _user_name()}
            )
        )


def _add_acknowledgement(client: "Client", result_id: int, remarks: Json) -> str:
    stored = client.result(result_id)
    kind = "accepted_drift" if stored["status"] == "passed" else "known_failure"
    made = client.post(f"/results/{result_id}/acknowledgements", {"kind": kind, **remarks})
    summary = one_line(f"{made['name']} on {made['device']}: {_describe_acknowledgement(made)}")
    return f"{summary}\nThis is acknowledgement {made['id']}. `--withdraw {made['id']}` undoes it."


def _withdraw(client: "Client", identifier: int) -> str:
    client.delete(f"/acknowledgements/{identifier}")
    return f"Withdrew acknowledgement {identifier}."


def _list_acknowledgements(client: "Client", project: str | None) -> str:
    pages = client.pages(f"/projects/{choose_project(client, project)}/acknowledgements")
    rows = [
        (
            *(acknowledgement[key] for key in ("id", "name", "device", "result_id")),
            acknowledgement["created_at"][:10],
            acknowledgement["withdrawn_at"] and acknowledgement["withdrawn_at"][:10],
            _describe_acknowledgement(acknowledgement),
        )
        for page in pages
        for acknowledgement in page["items"]
    ]
    header = "id", "case", "device", "result", "made", "withdrawn", "note"
    return format_table(header, rows) if rows else "Nothing has been acknowledged."


def _user_name() -> str | None:
    import subprocess

    with suppress(OSError):
        asked = subprocess.run(["git", "config", "user.name"], capture_output=True, errors="replace")
        if name := asked.stdout.strip():
            return name
    # A container's user may have no name.
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return None


def compare_runs(
    run: Annotated[int, typer.Argument(min=1, help="A run's id.")],
    other: Annotated[
        int | None, typer.Argument(min=1, help="Another run's. By default, the baseline.")
    ] = None,
    metric: Annotated[str, typer.Option(help="max_abs, rmse or tolerance_used.")] = "max_abs",
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="The most cases.", show_default=f"{_CASES_SHOWN}, or all as JSON"),
    ] = None,
    server: ServerOption = LOCAL_SERVER,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    data: DataOption = None,
) -> None:
    """Set two runs side by side, such as those of two devices."""
    from ulpwatch.client.http import Client

    limit = limit or (None if as_json else _CASES_SHOWN)
    with closing(Client(server, data or default_data_folder(), writes=False)) as client:
        found = client.joined_pages(f"/runs/{run}/compare", limit, metric=metric, **{"with": other})
    if as_json:
        print_json(found)
    else:
        print(_describe_comparison(found))


def _describe_comparison(found: Json) -> str:
    sides = (f"{found['metric']} in run {found[key]}" for key in ("other_id", "run_id"))
    rows = [
        (x["name"], _describe_side(x["before"]), _describe_side(x["after"]), _describe_ratio(x))
        for x in found["items"]
    ]
    lines = [format_table(("case", *sides, "ratio"), rows), ""]
    lines += [f"{found['titles'][name]}: {count:,}" for name, count in found["counts"].items() if count]
    if not found["finished"]:
        lines.append("A run has not finished, so the comparison is incomplete.")
    if found["next"] is not None:
        lines.append("There are more: raise --limit.")
    return "\n".join([*lines, found["url"]])


def _describe_side(side: Json | None) -> str | None:
    if side is None:
        return None
    kind = side["error_kind"] and side["error_kind"].replace("_", " ")
    figure = kind if side["value"] is None else f"{float(side['value']):.3g}"
    if count := side["nonfinite_mismatches"]:
        figure = f"{count:,} NaN or infinite"
    return f"{side['status']} on {side['device']}" + (f", {figure}" if figure else "")


def _describe_ratio(pair: Json) -> str | None:
    if pair["difference"] == "nonfinite":
        return "NaN or infinity"
    if pair["ratio"] is None:
        return None
    return "noise" if pair["difference"] == "noise" and pair["ratio"] != 1 else f"x{float(pair['ratio']):.3g}"
