import pytest
from markdown_it import MarkdownIt

from tests.service.client.finished import change, finished, result
from ulpwatch.client.ci_reports import append_step_summary
from ulpwatch.client.run_summary import CHANGE_TITLES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "summary.md"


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
