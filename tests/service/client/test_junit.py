from xml.etree import ElementTree

import pytest

from tests.service.client.finished import result
from ulpwatch.client.ci_reports import write_junit


@pytest.fixture
def written(tmp_path):
    def write(*results):
        write_junit(tmp_path / "reports" / "junit.xml", {"results": results})
        return ElementTree.parse(tmp_path / "reports" / "junit.xml").find("testsuite")

    return write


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
