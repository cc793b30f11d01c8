"""A finished run as JUnit XML."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from ulpwatch.client.run_summary import result_details, result_reason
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


def start_junit(path: Path) -> None:
    """Finds a bad path before the run, and leaves no earlier build's green report if this one dies."""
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
    case = Element("testcase", name=name, classname=_legal(result["device"]))
    case.set("time", f"{result.get('kernel_seconds') or 0:.6f}")
    log = result["log"] and f"log:\n{result['log'].rstrip()}"
    text = _legal("\n".join(filter(None, [result_details(result), result.get("url"), outcome and log])))
    if outcome:
        kind = result["error"]["kind"] if result["error"] else result["status"]
        SubElement(case, outcome, type=kind, message=_legal(result_reason(result))).text = text
    else:
        SubElement(case, "system-out").text = text
    return case


def _unique_names(results: list[Json]) -> Iterator[str]:
    """Readers keep only one of the tests that share a name."""
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for result in results:
        name = base = _legal(result["name"])
        while name in taken:
            repeats[base] += 1
            name = f"{base} ({repeats[base] + 1})"
        taken.add(name)
        yield name


def _legal(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], text)
