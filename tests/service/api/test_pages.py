"""The dashboard, in Chromium."""

import numpy as np
from playwright.sync_api import expect

from tests.kernels import add_case
from tests.pages import assert_usable

PIXEL_AT = """(image, [x, y]) => {
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(x * image.naturalWidth, y * image.naturalHeight, 1, 1).data];
}"""


def is_warm(image, x, y):
    red, _, blue, opacity = image.evaluate(PIXEL_AT, [x, y])
    assert opacity == 255
    return red > blue + 50


def test_an_engineer_goes_from_a_red_build_to_the_wrong_element_in_three_clicks(server, page):
    worst = server.results(server.demo_run)["bug-gemm-tail-tile[N=111]"]["report"]["mismatches"][0]
    page.goto(f"{server.url}/projects/demo")
    assert_usable(page)
    page.get_by_role("link", name="Open the failing run").click()
    expect(page.locator("#results tbody .status")).to_have_text(["failed"] * 7 + ["passed"] * 17)
    page.wait_for_load_state()
    assert_usable(page)
    problem = page.locator(".problem", has_text="last 15 columns")
    # The thumbnail has 28 cells of 4 columns.
    columns = (0.5, 95.5, 96.5, 110.5)
    warm = [is_warm(problem.locator("img"), column / 112, 0.5) for column in columns]
    assert warm == [False, False, True, True]
    problem.locator(".gist a").click()
    expect(page.locator(".verdict").first).to_contain_text("last 15 columns")
    page.get_by_role("link", name="The worst element").click()
    readout = page.locator("#explorer:not([data-busy]) .explorer-readout")
    expect(readout).to_contain_text(str(worst["index"]))
    expect(readout).to_contain_text(repr(worst["actual"])[:7])
    assert_usable(page)


def test_a_stray_write_shows_in_its_guard_zone(server, page):
    page.goto(server.results(server.demo_run)["bug-rms-norm-past-the-end"]["url"])
    expect(page.locator(".verdict")).to_contain_text("3 elements past the end")
    expect(page.get_by_role("row", name="after")).to_contain_text("4000, 4001, 4002")


def test_a_run_page_updates_as_results_arrive(server, page, tmp_path):
    gate = tmp_path / "gate"
    run = server.submit(
        add_case(before=f'while (access("{gate}", F_OK)) usleep(10000);', after="out[0] = 9;")
    )
    page.goto(f"{server.url}/runs/{run}")
    page.evaluate("window.neverReloaded = true")
    expect(page.locator("tbody .status")).to_have_text("running", timeout=60_000)
    gate.touch()
    expect(page.locator("h1 .status")).to_have_text("failed", timeout=60_000)
    expect(page.locator(".thumbnail")).to_be_visible()
    assert page.evaluate("window.neverReloaded")


def test_markup_in_names_branches_and_compiler_output_stays_text(server, page):
    markup = "<img src=x onerror=console.error(1)>"
    run = server.submit(
        add_case(markup, after=f"\n#error {markup}\n"),
        project="markup",
        branch=markup,
        commit=markup,
        device=markup,
    )
    for path in ("/", "/projects/markup", f"/runs/{run}", f"/results/{server.results(run)[markup]['id']}"):
        page.goto(server.url + path)
        expect(page.locator("main")).to_contain_text(markup)
        assert page.locator("main img").count() == 0


def test_results_of_every_shape_and_kind_have_a_page(server, page):
    tensors = {
        "scalar": np.float32(1),
        "empty": np.ones((0, 3)),
        "long": np.ones(5000),
        "complex": np.ones((2, 3, 4), np.complex64),
        "bool": np.ones(3, bool),
    }
    cases = [
        {
            "name": f"{name}-{rule}",
            "actual": server.upload(np.zeros_like(tensor)),
            "expected": server.upload(tensor),
            "checks": [{"rule": rule}],
        }
        for name, tensor in tensors.items()
        for rule in ("exact", "rms", "none")
    ]
    run = server.submit(*cases)
    page.set_viewport_size({"width": 390, "height": 800})
    for url in [
        *(result["url"] for result in server.results(run).values()),
        f"{server.url}/runs/{run}",
        f"{server.url}/docs",
    ]:
        assert page.goto(url).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_missing_page_is_a_page(server):
    response = server.api.get(f"{server.url}/runs/999999")
    assert (response.status_code, response.headers["content-type"]) == (404, "text/html; charset=utf-8")
    assert "There is no run 999999." in response.text
