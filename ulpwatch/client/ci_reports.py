"""A finished run in the formats that CI services display: JUnit XML, a step's summary, and a comment."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from ulpwatch.client.run_summary import (
    CHANGE_TITLES,
    describe_change,
    describe_commit,
    describe_counts,
    describe_gate,
    kinds_of_change,
    result_details,
    result_reason,
)
from ulpwatch.execution.result import has_no_verdict
from ulpwatch.jsonable import Json

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_UNFINISHED = {
    "name": "ulpwatch",
    "device": "ulpwatch",
    "status": "error",
    "error": {"kind": "infrastructure", "message": "The run did not finish. The job's log says why."},
    "log": "",
}


# GitHub discards a larger summary entirely.
_MAX_SUMMARY_BYTES = 2**20 - 1

_MAX_LISTED = 50

_MAX_CHARACTERS = 400

_CUT_SHORT = b"\nThe rest does not fit.\n"


def start_junit(path: Path) -> None:
    """Writes an error report before the run. A bad path fails early, and a crash leaves no stale pass."""
    write_junit(path, {"results": [_UNFINISHED]})


def write_junit(path: Path, finished: Json) -> None:
    results = finished["results"]
    tags = {"passed": None, "failed": "failure"}
    # Skipped tests look green, and a run in which nothing passed must not.
    if any(result["status"] == "passed" for result in results):
        tags |= {"unsupported": "skipped", "unchecked": "skipped"}
    outcomes = [
        "error" if has_no_verdict(result.get("report")) else tags.get(result["status"], "error")
        for result in results
    ]
    counts = Counter(outcomes)
    totals = {"tests": len(results), "failures": counts["failure"], "errors": counts["error"]}
    root = Element("testsuites", {key: str(count) for key, count in totals.items()}, name="ulpwatch")
    suite = SubElement(root, "testsuite", root.attrib, skipped=str(counts["skipped"]))
    suite.extend([_test_case(*case) for case in zip(results, _unique_names(results), outcomes, strict=True)])
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _test_case(result: Json, name: str, outcome: str | None) -> Element:
    case = Element("testcase", name=name, classname=_xml_safe(result["device"]))
    case.set("time", f"{result.get('kernel_seconds') or 0:.6f}")
    log = result["log"] and f"log:\n{result['log'].rstrip()}"
    text = _xml_safe("\n".join(filter(None, [result_details(result), result.get("url"), outcome and log])))
    if outcome:
        kind = result["error"]["kind"] if result["error"] else result["status"]
        SubElement(case, outcome, type=kind, message=_xml_safe(result_reason(result))).text = text
    else:
        SubElement(case, "system-out").text = text
    return case


def _unique_names(results: list[Json]) -> Iterator[str]:
    """Numbers repeated names, since JUnit readers keep only one of the tests that share a name."""
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for result in results:
        name = base = _xml_safe(result["name"])
        while name in taken:
            repeats[base] += 1
            name = f"{base} ({repeats[base] + 1})"
        taken.add(name)
        yield name


def _xml_safe(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def append_step_summary(path: Path, finished: Json, gate: str = "any") -> None:
    """Appends as much as fits. Other commands in the step share the file, and so its size limit."""
    with path.open("ab") as file:
        file.write(_fitted(_summary_lines(finished, gate), _MAX_SUMMARY_BYTES - file.tell()))


def comment_text(finished: Json, gate: str, most_bytes: int) -> str:
    return _fitted(_summary_lines(finished, gate), most_bytes).decode()


def _fitted(text: Iterator[str], most_bytes: int) -> bytes:
    """As many whole lines as fit."""
    lines = [f"{line}\n".encode() for line in text]
    fitting = sum(size <= most_bytes - len(_CUT_SHORT) for size in accumulate(map(len, lines)))
    return b"".join(lines[:fitting]) + (_CUT_SHORT if 0 < fitting < len(lines) else b"")


def _summary_lines(finished: Json, gate: str) -> Iterator[str]:
    changes = finished.get("changes") or {}
    title = _link("ulpwatch", finished.get("url"))
    yield from ("", f"## {title} {finished['status']}: {describe_counts(finished)}", "")
    if explained := describe_gate(finished, gate):
        yield from (explained, "")
    if baseline := changes.get("baseline"):
        yield from (f"Against {_link(_code(describe_commit(baseline)), baseline['url'])}.", "")
    elif changes:
        yield from ("There is no baseline to compare with.", "")
    yield from _summary_sections(finished, changes)


def _summary_sections(finished: Json, changes: Json) -> Iterator[str]:
    unpassed = {(x["name"], x["device"]): x for x in finished["results"] if x["status"] != "passed"}
    listed = set()
    for kind in kinds_of_change(changes):
        entries = []
        for change in changes[kind]:
            key = change["name"], change["device"]
            why, change_text = (
                result_reason(unpassed[key]) if key in unpassed else "",
                describe_change(change),
            )
            entries.append((change, change_text if why in change_text else f"{why} {change_text}"))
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
    for item, remark in entries[:_MAX_LISTED]:
        named = f"{_link(_code(item['name']), item.get('url'))} on {_code(item['device'])}"
        yield f"- {named}: {_escape_markdown(remark)}" if remark else f"- {named}"
    if len(entries) > _MAX_LISTED:
        yield f"- and {len(entries) - _MAX_LISTED:,} more"
    yield ""


def _link(label: str, url: str | None) -> str:
    return f"[{label}]({quote(url, safe=':/%[]@')})" if url else label


def _code(text: str) -> str:
    text = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _escape_markdown(text: str) -> str:
    # GitHub finds mentions and references after it has dropped the backslashes. `!` and `%` are GitLab's.
    unlinked = re.sub(r"[@#!%](?=[\w\"])", "\\g<0>\N{ZERO WIDTH SPACE}", _one_line(text))
    return re.sub(r"[\\`*_\[\]<>&~|$@#]|:(?=\S)|(?<=www)\.", r"\\\g<0>", unlinked)


def _one_line(text: str) -> str:
    short = text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
    return "".join(character if character.isprintable() else " " for character in short).strip()
