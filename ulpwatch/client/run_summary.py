"""A finished run in words, shared by the terminal, JUnit XML and GitHub's step summary."""

import re
from collections import Counter

from ulpwatch.jsonable import Json
from ulpwatch.report.summary import headline, summarise

# In the order of display, with the most urgent first.
CHANGE_TITLES = {
    "new_failures": "New failures",
    "not_run": "Not run to the end",
    "drifted": "Drifted",
    "flaky": "Flaky",
    "redefined": "No longer failing, but the checks or inputs changed",
    "fixed": "Fixed",
    "missing": "Missing",
    "still_failing": "Still failing",
    "added": "Added",
}


def describe_counts(finished: Json) -> str:
    statuses = sorted((result["status"] for result in finished["results"]), key="passed".__ne__)
    return ", ".join(f"{count:,} {status}" for status, count in Counter(statuses).items())


def describe_commit(run: Json) -> str:
    """As in "9fceb02d0a on main"."""
    commit = re.sub(r"^([0-9a-f]{10})[0-9a-f]{30,}$", r"\1", run["commit"] or "no commit")
    return f"{commit} on {run['branch']}" if run["branch"] else commit


def result_reason(result: Json) -> str:
    """One line on why a result has its status. A result that a client judged may have no report."""
    if result["error"]:
        return _error(result).partition("\n")[0]
    return headline(result["report"]) if result["report"] else result["note"] or result["status"]


def result_details(result: Json) -> str:
    """A result's full report as text, or else its error or note."""
    if result["error"]:
        return _error(result)
    return summarise(result["report"]).replace("\n  ", "\n") if result["report"] else result["note"] or ""


def kinds_of_change(changes: Json | None) -> list[str]:
    """The kinds of change to list. Without a baseline every case is added, so that kind is left out."""
    if not changes:
        return []
    return [kind for kind in CHANGE_TITLES if changes[kind] and (changes["baseline"] or kind != "added")]


def describe_change(change: Json) -> str:
    known = change["acknowledgement"]
    marked = known and f"Marked as {known['kind'].replace('_', ' ')}: {known['note']}"
    return " ".join(" ".join(filter(None, [change["message"], marked])).split())


def gate_status(finished: Json, gate: str) -> str:
    return str(finished["changes"]["gate"]["new"] if gate == "new" else finished["status"])


def describe_gate(finished: Json, gate: str) -> str | None:
    """Explains why the gate's status differs from the run's, or returns None if it does not."""
    status = gate_status(finished, gate)
    if status == finished["status"]:
        return None
    verdict = "The gate passes" if status == "passed" else "The gate has no verdict"
    return f"{verdict}: it counts only new failures, and each one here is in the baseline or marked as known."


def _error(result: Json) -> str:
    return f"{result['error']['kind']}: {result['error']['message']}"
