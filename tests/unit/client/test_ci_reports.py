from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import ulpwatch
from ulpwatch.client.ci_reports import append_step_summary, write_junit
from ulpwatch.client.run_summary import CHANGE_TITLES

REPORTS = {
    "passed": ulpwatch.compare(np.ones(2), np.ones(2)).to_dict(),
    "failed": ulpwatch.compare(np.float64([1, 2.5]), np.float64([1, 2])).to_dict(),
}


def result(name, status, **more):
    error = {"kind": "compile", "message": "no such type\nat line 3"} if status == "error" else None
    labels = {"name": name, "device": "gpu", "status": status, "url": "http://server/results/1"}
    return {**labels, "report": REPORTS.get(status), "error": error, "note": None, "log": "", **more}


def change(name, message=None):
    return {**result(name, "failed"), "message": message, "acknowledgement": None}


def finished(results, **changes):
    """A finished run, in the form that the server gives it."""
    baseline = {"id": 1, "url": "http://server/runs/1", "commit": "a" * 40, "branch": "main"}
    lists = {kind: changes.get(kind, []) for kind in CHANGE_TITLES}
    gate = {"any": "failed", "new": "failed"}
    run = {"status": "failed", "url": "http://server/runs/2", "results": results}
    return {**run, "changes": {"baseline": baseline, "gate": gate, **lists}}


@pytest.fixture
def written(tmp_path):
    def write(*results):
        write_junit(tmp_path / "reports" / "junit.xml", {"results": results})
        return ElementTree.parse(tmp_path / "reports" / "junit.xml").find("testsuite")

    return write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "summary.md"


def test_numerics_are_failures_and_the_rest_are_errors(written):
    statuses = "passed", "failed", "error", "cancelled", "unsupported", "unchecked"
    suite = written(*(result(status, status, log="printed") for status in statuses))
    assert [case[0].tag for case in suite] == [
        "system-out",
        "failure",
        "error",
        "error",
        "skipped",
        "skipped",
    ]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "1", "2", "2"]
    for part in ("max_abs 0.5", "actual 2.5, expected 2", "http://server/results/1", "printed"):
        assert part in suite[1][0].text
    assert suite[2][0].attrib == {"type": "compile", "message": "compile: no such type"}


def test_a_run_in_which_nothing_passed_is_not_green(written):
    suite = written(result("a", "unsupported"), result("b", "unchecked"))
    assert ([case[0].tag for case in suite], suite.get("errors")) == (["error", "error"], "2")


def test_a_failure_needs_no_report(written):
    (case,) = written(result("a", "failed", report=None, note="test failed"))
    assert (case[0].tag, case[0].get("message")) == ("failure", "test failed")


def test_names_are_unique(written):
    names = [case.get("name") for case in written(*(result(x, "passed") for x in ("a", "a (2)", "a", "a")))]
    assert names == ["a", "a (2)", "a (3)", "a (4)"]


def test_any_text_gives_valid_xml(written):
    text = "".join(map(chr, [*range(256), 0xD800, 0xDFFF, 0xFFFE, 0xFFFF, 0x1F600])) + "]]></failure>"
    (case,) = written(result(text, "failed", device=text, log=text, report=None, note=text))
    assert case.get("name").startswith("\\x00\\x01")
    assert case[0].text.endswith("\\ud800\\udfff\\ufffe\\uffff\U0001f600]]></failure>")


def test_what_is_new_leads_and_earlier_text_stays(path):
    path.write_text("Built.")
    results = [result("old", "failed"), result("broken", "error"), result("new", "failed", report=None)]
    append_step_summary(path, finished(results, still_failing=[change("old")], new_failures=[change("new")]))
    text = path.read_text()
    assert text.startswith("Built.\n## [ulpwatch](http://server/runs/2) failed: 2 failed, 1 error\n")
    order = "`aaaaaaaaaa on main`", "New failures (1)", "`new`", "Still failing (1)", "`old`", "no such type"
    assert sorted(order, key=text.index) == list(order)


@pytest.mark.parametrize("already", [0, 2**20 - 5000, 2**20 - 1])
def test_20000_failures_stay_under_the_limit(path, already):
    path.write_text("x" * already)
    wide = "\N{GRINNING FACE}" * 500
    results = [result(f"{number}{wide}", "failed", device=wide) for number in range(20_000)]
    changes = [{**x, "message": wide, "acknowledgement": None} for x in results]
    lists = dict.fromkeys(CHANGE_TITLES, changes[:60]) | {"new_failures": changes}
    append_step_summary(path, finished(results, **lists))
    assert path.stat().st_size < 2**20
    assert ("New failures (20,000)" in path.read_text()) == (already < 2**20 - 1)
    assert ("and 19,950 more" in path.read_text()) == (already == 0)


@pytest.mark.parametrize(
    "text",
    [
        "gemm[M=1](x) *a* _b_ ~~c~~ $d$ &amp; a|b \\",
        "`` ` <img src=x> ![a](http://b) <http://c> `",
        "a\n# b\r- c\ud800\x1bd",
    ],
)
def test_users_text_stays_text(path, text):
    append_step_summary(path, finished([], new_failures=[{**change(text, text), "device": text}]))
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(path.read_text())
    item = [block for block in blocks if block.type == "inline"][-1].children
    shown = "".join(character if character.isprintable() else " " for character in text)
    assert [(token.type, token.content) for token in item] == [
        ("link_open", ""),
        ("code_inline", shown),
        ("link_close", ""),
        ("text", " on "),
        ("code_inline", shown),
        ("text", f": {shown}"),
    ]
