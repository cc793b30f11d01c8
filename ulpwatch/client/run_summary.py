"""A finished run in words, for the terminal, JUnit and the step summary alike."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from urllib.parse import quote

from ulpwatch.jsonable import Json
from ulpwatch.report.summary import headline, summarise

# What needs attention comes first.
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
    """Why a result has its status, in a line. One that was judged elsewhere may have no report."""
    if result["error"]:
        return _error(result).partition("\n")[0]
    return headline(result["report"]) if result["report"] else result["note"] or result["status"]


def result_details(result: Json) -> str:
    """All the figures, or whatever there is in their place."""
    if result["error"]:
        return _error(result)
    return summarise(result["report"]).replace("\n  ", "\n") if result["report"] else result["note"] or ""


def kinds_of_change(changes: Json | None) -> list[str]:
    """The lists worth showing. With no baseline everything is added, which is no news."""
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
    """Explains an exit status that is not the run's own."""
    status = gate_status(finished, gate)
    if status == finished["status"]:
        return None
    verdict = "The gate passes" if status == "passed" else "The gate has no verdict"
    return f"{verdict}: it counts only new failures, and each one here is in the baseline or marked as known."


def _error(result: Json) -> str:
    return f"{result['error']['kind']}: {result['error']['message']}"


# MERGED: A finished run as the Markdown that GitHub shows on a job's page.


# GitHub drops a larger summary whole.
_MAX_BYTES = 2**20 - 1
_LISTED = 50
_MAX_CHARACTERS = 400
_CUT_SHORT = b"\nThe rest does not fit.\n"


def append_step_summary(path: Path, finished: Json, gate: str = "any") -> None:
    """Other commands of the step share the file, and so the limit."""
    lines = [f"{line}\n".encode() for line in _lines(finished, gate)]
    with path.open("ab") as file:
        room = _MAX_BYTES - file.tell() - len(_CUT_SHORT)
        fitting = sum(size <= room for size in accumulate(map(len, lines)))
        file.writelines(lines[:fitting])
        if 0 < fitting < len(lines):
            file.write(_CUT_SHORT)


def _lines(finished: Json, gate: str) -> Iterator[str]:
    changes = finished.get("changes") or {}
    title = _link("ulpwatch", finished.get("url"))
    yield from ("", f"## {title} {finished['status']}: {describe_counts(finished)}", "")
    if explained := describe_gate(finished, gate):
        yield from (explained, "")
    if baseline := changes.get("baseline"):
        yield from (f"Against {_link(_code(describe_commit(baseline)), baseline['url'])}.", "")
    elif changes:
        yield from ("There is no baseline to compare with.", "")
    yield from _lists(finished, changes)


def _lists(finished: Json, changes: Json) -> Iterator[str]:
    unpassed = {(x["name"], x["device"]): x for x in finished["results"] if x["status"] != "passed"}
    listed = set()
    for kind in kinds_of_change(changes):
        entries = []
        for change in changes[kind]:
            key = change["name"], change["device"]
            why, news = result_reason(unpassed[key]) if key in unpassed else "", describe_change(change)
            entries.append((change, news if why in news else f"{why} {news}"))
            if kind != "added":
                listed.add(key)
        yield from _section(CHANGE_TITLES[kind], entries)
    others = sorted((x for key, x in unpassed.items() if key not in listed), key=_failures_first)
    yield from _section(
        "Also not passed" if listed else "Not passed", [(x, result_reason(x)) for x in others]
    )


def _failures_first(result: Json) -> tuple[bool, bool]:
    return result["status"] != "failed", result["status"] != "error"


def _section(heading: str, entries: list[tuple[Json, str]]) -> Iterator[str]:
    if not entries:
        return
    yield from (f"### {heading} ({len(entries):,})", "")
    for item, remark in entries[:_LISTED]:
        named = f"{_link(_code(item['name']), item.get('url'))} on {_code(item['device'])}"
        yield f"- {named}: {_text(remark)}" if remark else f"- {named}"
    if len(entries) > _LISTED:
        yield f"- and {len(entries) - _LISTED:,} more"
    yield ""


def _link(label: str, url: str | None) -> str:
    return f"[{label}]({quote(url, safe=':/%[]@')})" if url else label


def _code(text: str) -> str:
    text = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~|$@#]|:(?=\S)|(?<=www)\.", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    short = text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
    return "".join(character if character.isprintable() else " " for character in short).strip()
