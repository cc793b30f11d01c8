"""The heatmap explorer, in Chromium."""

import base64
import io
import re
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import ulpwatch
from tests import server as serving
from tests.pages import assert_usable
from ulpwatch.cases.reported import pack

PROJECT = "explorer"
PLANTED = (2777, 1234)
# The light theme's colours for the largest errors, and for a NaN.
WORST, NAN = (128, 0, 38), (240, 107, 255)
# Faster than the server can send finer cells.
SPIN = """(canvas, [clientX, clientY]) => {
    for (let turn = 0; turn < 14; turn++)
        canvas.dispatchEvent(new WheelEvent("wheel", { clientX, clientY, deltaY: -120, cancelable: true }));
}"""


def spoiled(shape, index, dtype=np.float32):
    expected = np.ones(shape, dtype)
    actual = expected.copy()
    actual[index] = 42.5
    return actual, expected


@pytest.fixture(scope="module")
def urls(server):
    pairs = {
        "large": spoiled((4096, 4096), PLANTED, np.float16),
        "4-d": spoiled((3, 5, 20, 30), (1, 3, 7, 9)),
    }
    pairs["4-d"][0][2, 0, 1, 1] = 3
    pairs |= {
        "line": spoiled(1001, 1000),
        "scalar": spoiled((), ()),
        "tall": spoiled((50_000, 3), (40_001, 2)),
    }
    pairs["corner"] = spoiled((2000, 2000), (1999, 3), np.float16)
    pairs["crowded"] = spoiled((2000, 2000), np.s_[::20, 7::20], np.float16)
    pairs["nan"] = spoiled((9, 9), (0, 0))
    pairs["nan"][0][4, 6] = np.nan
    cases = [
        {"name": name, "actual": server.upload(actual, PROJECT), "expected": server.upload(expected, PROJECT)}
        for name, (actual, expected) in pairs.items()
    ]
    x = np.ones((300, 4), np.float32)
    inputs, actual = {"x": server.upload(x, PROJECT)}, server.upload(np.exp(x), PROJECT)
    cases.append({"name": "pass", "op": "exp", "inputs": inputs, "actual": actual})
    actual, expected = spoiled((600, 500), (310, 20))
    window = {"actual": pack(actual[300:316, 16:32]), "expected": pack(expected[300:316, 16:32])}
    report, evidence = ulpwatch.compare(actual, expected), {**window, "row": 300, "col": 16}
    evidence["heatmap"] = pack(report.heatmap.cells)
    cases.append({"name": "window", "report": report.to_dict(), "evidence": {"": evidence}})
    results = server.results(server.submit(*cases, project=PROJECT))
    return {name: f"{server.url}/results/{result['id']}" for name, result in results.items()}


def settle(page):
    page.locator("#explorer:not([data-busy]) .explorer-readout h3").wait_for()


def visit(page, url):
    page.goto(url)
    settle(page)


def readout(page):
    return page.locator(".explorer-readout")


def drawing_of(page):
    settle(page)
    return page.locator("#explorer canvas").evaluate("canvas => canvas.toDataURL()")


def pixels_of(page, colour=WORST):
    """Where on the page the canvas has this colour, as (x, y)."""
    canvas = page.locator("#explorer canvas")
    canvas.scroll_into_view_if_needed()
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(drawing_of(page).partition(",")[2]))))[
        ..., :3
    ]
    box = canvas.bounding_box()
    return np.argwhere((picture == colour).all(axis=-1))[:, ::-1] + (box["x"] + 0.5, box["y"] + 0.5)


def test_the_wheel_leads_from_the_whole_tensor_to_one_planted_element(page, urls):
    visit(page, urls["large"])
    expect(page.locator("#explorer")).to_contain_text("A cell is the worst of 16")
    for _ in range(6):
        bad, before = pixels_of(page), page.url
        assert len(bad), "the bad element vanished"
        page.mouse.move(*bad.mean(axis=0))
        page.mouse.wheel(0, -225)
        expect(page).not_to_have_url(before)
    x, y = (bad := pixels_of(page)).mean(axis=0)
    side = np.ptp(bad[:, 0])
    assert side > 30
    page.mouse.move(x + side, y)
    expect(readout(page)).to_contain_text(re.compile(r"\[2777, 1235\].*actual1expected.*accepted"))
    page.mouse.click(x, y)
    figures = r"actual42\.5expected1error41\.5.*ULPs5456.*rejected.*0x51500 10100 0101010000.*0x3c00"
    expect(readout(page)).to_contain_text(re.compile(r"\[2777, 1234\].*" + figures))
    expect(page).to_have_url(re.compile("at=2777,1234"))
    assert_usable(page)


def in_sight(page, index):
    """Whether the address's view has this element of a matrix near its middle."""
    query = dict(parse_qsl(urlsplit(page.url).query))
    away = np.abs(np.array(query["centre"].split(","), float) - index) * float(query["zoom"])
    return bool((away < [256, 450]).all())


@pytest.mark.parametrize(
    ("name", "index", "query"),
    [("large", PLANTED, ""), ("corner", (1999, 3), ""), ("crowded", (1000, 1007), "?at=1000,1007&zoom=fit")],
)
def test_a_quick_wheel_keeps_the_element_that_it_started_on(page, urls, name, index, query):
    visit(page, urls[name] + query)
    canvas = page.locator("#explorer canvas")
    # The pin's frame hides a cell's colour, so its place is worked out from the plot's corners.
    drawn = pixels_of(page)
    x, y = drawn.mean(axis=0) if not query else drawn.min(axis=0) + np.ptp(drawn, axis=0) * 0.502
    page.mouse.move(x + 3, y - 3)
    canvas.evaluate(SPIN, [x + 3, y - 3])
    expect(page).to_have_url(re.compile("zoom=80"))
    assert in_sight(page, index)
    assert len(pixels_of(page))


def test_a_pin_that_is_out_of_sight_is_pointed_at(page, urls):
    visit(page, urls["large"] + "?zoom=40&centre=100,100")
    bare = drawing_of(page)
    visit(page, urls["large"] + "?zoom=40&centre=100,100&at=2777,1234")
    assert drawing_of(page) != bare
    expect(page.locator("#explorer")).to_contain_text("The arrow points to the pinned element")


def test_changing_an_axis_keeps_the_slice(page, urls):
    visit(page, urls["4-d"] + "?at=1,3,7,9")
    page.get_by_label("Axis 0 at").fill("2")
    page.get_by_label("Rows").select_option("1")
    expect(page.locator("#explorer")).to_contain_text("Slice [2, :, 7, :]")
    page.get_by_label("All slices at once").check()
    expect(page).to_have_url(re.compile("axes=all"))
    visit(page, page.url)
    page.get_by_label("All slices at once").uncheck()
    expect(page.locator("#explorer")).to_contain_text("Slice [2, 3, :, :]")


def test_a_slice_out_of_range_goes_to_the_nearest_and_says_so(page, urls):
    visit(page, urls["4-d"] + "?slice=0,99,0,0")
    explorer, field = page.locator("#explorer"), page.get_by_label("Axis 0 at")
    expect(explorer).to_contain_text("Axis 1 runs from 0 to 4. Slice [0, 4, :, :]")
    for typed, kept in (("7", "2"), ("-1", "0"), ("1.2", "1")):
        field.fill(typed)
        expect(explorer).to_contain_text(f"Axis 0 runs from 0 to 2. Slice [{kept}, 4, :, :]")
        expect(field).to_have_value(kept)
    field.fill("")
    field.blur()
    expect(field).to_have_value("1")


def test_what_if_keeps_the_view(page, urls):
    visit(page, urls["4-d"] + "?at=1,3,7,9")
    page.get_by_role("button", name="Signed").click()
    page.get_by_label("Tile grid").select_option("4")
    page.get_by_label("Axis 0 at").fill("2")
    drawn = drawing_of(page)
    page.get_by_role("button", name="Judge").click()
    expect(page.locator(".hypothetical")).to_be_visible()
    expect(page.locator("#explorer")).to_contain_text("Slice [2, 3, :, :]")
    assert drawing_of(page) == drawn


def test_the_url_holds_the_view(page, urls):
    visit(page, urls["4-d"] + "?other=kept")
    page.get_by_role("button", name="Signed").click()
    page.get_by_label("Tile grid").select_option("4")
    page.get_by_label("Rows").select_option("1")
    page.get_by_role("button", name="Zoom in").click()
    expect(page).to_have_url(re.compile(r"other=kept&view=signed&axes=1,3&slice=1,3,7,9&zoom=.*&grid=4"))
    drawn = drawing_of(page)
    visit(page, page.url)
    expect(page.get_by_role("button", name="Signed")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#explorer")).to_contain_text("Slice [1, :, 7, :]")
    assert page.get_by_label("Tile grid").input_value() == "4"
    assert drawing_of(page) == drawn
    assert_usable(page)


def test_slices_open_on_the_worst_and_none_hides(page, urls):
    visit(page, urls["4-d"])
    expect(page.locator("#explorer")).to_contain_text("Slice [1, 3, :, :]")
    assert len(pixels_of(page))
    page.get_by_label("Axis 0 at").fill("0")
    assert not len(pixels_of(page))
    page.get_by_label("All slices at once").check()
    assert len(np.unique(pixels_of(page)[:, 1] // 40)) >= 2
    page.get_by_label("All slices at once").uncheck()
    page.get_by_role("button", name="Worst element", exact=True).click()
    page.get_by_role("button", name="Next of the worst").click()
    expect(readout(page)).to_contain_text("[2, 0, 1, 1]")
    expect(page.locator("#explorer")).to_contain_text("Slice [2, 0, :, :]")


def test_links_and_keys_move_the_cursor_and_dragging_pans(page, urls):
    visit(page, urls["tall"])
    page.locator('a[data-element="40001,2"]').first.click()
    expect(page).to_have_url(re.compile("at=40001,2"))
    x, y = pixels_of(page).mean(axis=0)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 100, steps=4)
    page.mouse.up()
    assert pixels_of(page).mean(axis=0) == pytest.approx([x, y - 100], abs=2)
    for key in ("ArrowLeft", "Shift+ArrowDown"):
        page.keyboard.press(key)
    expect(readout(page)).to_contain_text("[40017, 1]")
    page.keyboard.press("w")
    expect(readout(page)).to_contain_text("[40001, 2]")


def test_two_fingers_zoom(page, urls):
    visit(page, urls["large"])
    x, y = pixels_of(page).mean(axis=0)
    touch = page.context.new_cdp_session(page)
    for kind, apart in (("touchStart", 20), ("touchMove", 40), ("touchMove", 80), ("touchEnd", 0)):
        points = [{"x": x + side * apart, "y": y, "id": side + 1} for side in (-1, 1) if apart]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(page).to_have_url(re.compile(r"zoom=0\.5&"))


@pytest.mark.parametrize(
    ("name", "index"), [("line", "[1000]"), ("scalar", "scalar"), ("tall", "[40001, 2]")]
)
def test_any_shape_shows_its_bad_element_in_every_view(page, urls, name, index):
    visit(page, urls[name] + "?view=no&zoom=x&centre=1&at=-1&axes=7,7&grid=0&slice=a")
    assert len(pixels_of(page))
    for button in page.get_by_role("group", name="View").get_by_role("button").all():
        button.press("Enter")
        settle(page)
        expect(readout(page)).to_contain_text(re.compile(re.escape(index) + ".*actual42.5"))


def test_a_nan_has_its_own_mark(page, urls):
    visit(page, urls["nan"])
    page.mouse.move(*pixels_of(page, NAN).mean(axis=0))
    expect(readout(page)).to_contain_text(re.compile(r"\[4, 6\].*NaN.*actualNaN"))


def test_a_summary_says_that_it_is_one(page, urls):
    visit(page, urls["pass"])
    expect(page.locator("#explorer")).to_contain_text("Only a summary was kept, since a pass")
    expect(readout(page)).to_contain_text(re.compile(r"\[0, 0\] to \[31, 0\].*accepted"))
    expect(page.get_by_role("group", name="View").get_by_role("button")).to_have_count(1)


def test_a_clients_window_is_shown_in_its_place(page, urls):
    visit(page, urls["window"] + "?at=311,21")
    expect(page.locator("#explorer")).to_contain_text("rows 300 to 315, columns 16 to 31")
    expect(readout(page)).to_contain_text(re.compile(r"\[311, 21\].*actual1expected"))
    page.mouse.move(*pixels_of(page).mean(axis=0))
    expect(readout(page)).to_contain_text(re.compile(r"\[310, 20\].*actual42\.5"))


@pytest.mark.parametrize(("shape", "index"), [((4, 6, 8), (2, 3, 5)), ((700, 900), (600, 450))])
def test_a_file_is_explored_offline(page, tmp_path, shape, index):
    paths = [tmp_path / name for name in ("actual.npy", "expected.npy")]
    for path, tensor in zip(paths, spoiled(shape, index), strict=True):
        np.save(path, tensor)
    assert serving.ulpwatch("compare", *paths, "--html", tmp_path / "page.html").returncode == 1
    page.context.set_offline(True)
    visit(page, (tmp_path / "page.html").as_uri())
    assert len(pixels_of(page))
    page.get_by_role("button", name="Worst element", exact=True).click()
    page.locator("#explorer canvas").press("ArrowRight")
    expect(readout(page)).to_contain_text(f"{[*index[:-1], index[-1] + 1]}actual1expected")


def test_without_javascript_there_is_a_picture(browser, urls):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(urls["4-d"])
        expect(page.get_by_role("img", name="Heatmap of the error over 300 rows")).to_be_visible()
        expect(page.locator("#explorer").get_by_role("list", name="Colour scale")).to_be_visible()
        expect(page.locator("#explorer canvas")).to_be_hidden()
