"""The dashboard, in Chromium."""

import numpy as np
from playwright.sync_api import expect

from tests.kernels import add_case

PIXEL_AT = """(image, [x, y]) => {
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(x * image.naturalWidth, y * image.naturalHeight, 1, 1).data];
}"""


def is_warm(image, x, y):
    red, _, blue, opacity = image.evaluate(PIXEL_AT, [x, y])
    assert opacity == 255
    return red > blue + 50


def test_an_engineer_goes_from_the_front_page_to_the_wrong_columns(server, page):
    worst = server.results(1)["bug-gemm-tail-tile[N=111]"]["report"]["mismatches"][0]["index"]
    page.goto(server.url)
    page.get_by_role("link", name="demo", exact=True).click()
    page.get_by_role("link", name="Run 1", exact=True).click()
    expect(page.locator("tbody .status")).to_have_text(["failed"] * 6 + ["passed"] * 17)
    page.wait_for_load_state()
    assert is_warm(page.locator(".thumbnail").first, 0.95, 0.5)
    page.get_by_role("link", name="bug-gemm-tail-tile[N=111]", exact=True).click()
    page.wait_for_load_state()
    expect(page.locator(".verdict")).to_contain_text("last 15 columns")
    expect(page.locator("section", has_text="Worst elements").locator("td").first).to_have_text(str(worst))
    heatmap = page.locator(".picture img")
    assert [is_warm(heatmap, column / 111, 0.5) for column in (0.5, 95.5, 96.5, 110.5)] == [
        False,
        False,
        True,
        True,
    ]


def test_a_stray_write_shows_in_its_guard_zone(server, page):
    page.goto(server.results(1)["bug-rms-norm-past-the-end"]["url"])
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
