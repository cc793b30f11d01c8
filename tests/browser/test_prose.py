"""What a message has in backticks is shown as code."""

import numpy as np
import pytest
from playwright.sync_api import expect

import ulpwatch
from tests.pages import MARKUP, assert_usable
from ulpwatch.html.rendering import _prose


def reference(x):
    return np.exp(x) / (1 + x * x)  # <b>&amp;


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("<i> `a<b` and `&`.", "&lt;i&gt; <code>a&lt;b</code> and <code>&amp;</code>."),
        ("In `x = f(…", "In <code>x = f(…</code>"),
        ("In `x = f(...", "In <code>x = f(...</code>"),
        ("in `f': no `g'", "in `f&#39;: no `g&#39;"),
        ("a ` b, ``c``", "a ` b, ``c``"),
    ],
)
def test_only_a_pair_of_backticks_or_a_cut_one_is_code(message, shown):
    assert _prose(message) == shown


def test_a_finding_shows_the_references_line_as_code(server, page):
    x = np.linspace(-2, 2, 64, dtype=np.float32)
    report = ulpwatch.verify(reference, {"x": x}, np.exp(x) / (1 - x * x))
    cases = [
        {"name": "`named`", "report": report.to_dict()},
        {"name": "declined", "status": "unsupported", "message": f"`{MARKUP}`"},
    ]
    run_id = server.submit(*cases, project="prose", commit="c1", branch="main")
    results = server.results(run_id)
    for address, place in (
        (results["`named`"]["url"], ".verdict"),
        (f"{server.url}/runs/{run_id}", ".gist"),
        (f"{server.url}/projects/prose", ".remark"),
    ):
        page.goto(address)
        assert_usable(page)
        expect(page.locator(f"{place} code").first).to_contain_text("np.exp(x) / (1 + x * x)")
        expect(page.locator(place).first).not_to_contain_text("`")
        expect(page.locator("main")).to_contain_text("`named`")
    page.goto(results["declined"]["url"])
    expect(page.locator(".verdict code")).to_have_text(MARKUP)
