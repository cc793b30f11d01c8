"""A model's page, on the server and in a file."""

import pytest
from playwright.sync_api import expect

from tests.browser.test_offline import open_alone
from tests.layers import DRIFTED, WRONG, blocks, made_up_model, model_case
from tests.pages import MARKUP, assert_usable
from ulpwatch.html.report_page import render_model_page

NAMES = [*blocks(3)[:-1], MARKUP, "act #2", "(model)", "act #2.grad"]
ERRORS = {"blocks.1.norm": DRIFTED, "blocks.1": None, "blocks.2.mlp.fc": WRONG, MARKUP: WRONG}


@pytest.fixture(scope="module")
def url(server):
    server.submit(model_case(NAMES), project="layers", commit="c1", branch="main")
    run = server.submit(
        model_case(NAMES, ERRORS), project="layers", commit="c2", ancestors=["c1"], branch="main"
    )
    return server.results(run)["port"]["url"]


def shown_names(page):
    return page.locator(".layers tbody tr:visible td:nth-child(2) > a").all_text_contents()


def point_at(page, name):
    chart = page.locator(".layer-chart .chart")
    width = chart.bounding_box()["width"]
    chart.hover(position={"x": width * (NAMES.index(name) + 0.5) / len(NAMES), "y": 100})


def test_the_page_leads_from_the_first_wrong_layer_to_its_elements(url, page):
    page.goto(url)
    assert shown_names(page) == NAMES
    expect(page.locator(".verdict").first).to_contain_text("blocks.2.mlp.fc")
    cells = page.locator("tr[aria-current] td").all_text_contents()
    assert cells[3:7] == ["failed", "0.0801", "50,000", "0.0801"]
    page.get_by_role("link", name="See its heatmap").click()
    expect(page.locator("#layer")).to_be_in_viewport()
    expect(page.locator("#layer ~ .verdict")).to_contain_text("Only the last column is wrong")
    page.get_by_role("link", name="The worst element, [").click()
    expect(page.locator("#explorer")).to_contain_text("rejected")
    assert_usable(page)


def test_the_table_filters_and_the_chart_opens_a_layer(url, page):
    page.goto(url)
    page.get_by_label("Show").select_option("Failed")
    assert shown_names(page) == ["blocks.2.mlp.fc", MARKUP]
    page.get_by_label("Show").select_option("All layers")
    page.get_by_label("Name or class").fill("linear ACT")
    assert shown_names(page) == ["act #2", "act #2.grad"]
    point_at(page, "act #2")
    expect(page.locator(".layer-chart output")).to_contain_text("act #2: passed, own error 1e-6")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#layer h2")).to_have_text("act #2 passed")
    page.get_by_role("link", name="Previous", exact=False).first.click()
    expect(page.locator("#layer h2")).to_have_text(f"{MARKUP} failed")


def test_a_layer_that_drifted_leads_to_its_history_and_back(url, page):
    page.goto(url)
    page.locator("#layers > p", has_text="Since the baseline").get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("blocks.1.norm in port")
    expect(page.locator(".notes .drift")).to_have_text("drift: own_error from 1e-06 to 4e-06")
    page.get_by_label("Figure").select_option("Built-up error")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("h2").first).to_contain_text("Built-up error")
    page.locator(".point.drift").click()
    expect(page.locator("#layer h2")).to_have_text("blocks.1.norm passed")


def test_the_file_has_the_same_view_and_needs_nothing_else(tmp_path, page):
    (path := tmp_path / "model.html").write_text(render_model_page("port", made_up_model(NAMES, ERRORS)))
    assert open_alone(page, path) == []
    expect(page.locator(".layers tbody tr")).to_have_count(len(NAMES))
    assert shown_names(page) == ["blocks.2.mlp.fc", MARKUP]
    page.get_by_role("link", name="See its heatmap").click()
    first, second = page.locator("article").all()
    expect(first.locator("h2").first).to_be_in_viewport()
    expect(first.locator(".explorer-live")).to_contain_text("rejected")
    expect(second.get_by_alt_text("Heatmap of the error")).to_be_visible()
