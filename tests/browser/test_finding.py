"""Finding one's way: the first page, the header's links, searches and long names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import ulpwatch
from tests.conftest import STACKS, api_without_worker, settings_on
from tests.pages import PHONE, assert_usable
from tests.server import Server

DEVICES = [
    "AMD_Instinct_MI300X_gfx942_sramecc_xnack" * 4,
    "NVIDIA H100 80GB HBM3, driver 550.54.15, " * 3 + "x",
]


def test_an_empty_server_shows_its_pasted_commands_as_a_healthy_project(tmp_path, page):
    # The page says to work in a clone, whose branch and default branch must not get in the way.
    git = "git -c user.name=a -c user.email=a@example.com"
    clone = (
        f"git init -qb trunk origin; {git} -C origin commit -q --allow-empty -m a; git clone -q origin clone"
    )
    subprocess.run(["sh", "-ec", clone], cwd=tmp_path, check=True)
    with Server(tmp_path, "--backend", "python") as server:
        page.goto(server.url)
        assert_usable(page)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "ULPWATCH_TOKEN": server.token, "no_proxy": "127.0.0.1"}
        for number, command in enumerate(page.locator("pre").all_inner_texts(), start=1):
            subprocess.run(["sh", "-ec", command], cwd=tmp_path / "clone", env=env, check=True)
            assert {result["status"] for result in server.results(number).values()} == {"passed"}
            if number == 1:
                expect(page.get_by_role("link", name="run 1")).to_be_visible(timeout=30_000)
        page.reload()
        expect(page.locator(".projects")).to_contain_text("main is healthy at first: 4 cases passed")
        server.upload([1.0], project="bare")
        page.goto(f"{server.url}/projects/bare")
        expect(page.locator("#suite")).to_contain_text('project = "bare"')
        subprocess.run(["sh", "-ec", page.locator("#curl").inner_text()], env=env, check=True)
        expect(page.get_by_role("region", name="Health")).to_contain_text("is healthy", timeout=30_000)
        expect(page.locator("link[href*=usage]")).to_have_count(1)
        page.goto("about:blank")


@pytest.fixture(scope="module")
def pages(server):
    """Every kind of page of a project whose devices have long names."""
    good, bad = (ulpwatch.compare([1.0, x], [1.0, 1.0]).to_dict() for x in (1.0, 2.0))
    runs = []
    for number, (report, devices) in enumerate([(good, DEVICES), (bad, DEVICES), (bad, DEVICES[1:])]):
        labels = {"commit": f"c{number}", "ancestors": [f"c{n}" for n in reversed(range(number))]}
        for device in devices:
            cases = [{"name": f"k[N={n}]", "report": report} for n in (1, 16)]
            runs.append(server.submit(*cases, project="finding", branch="main", device=device, **labels))
    project, result = "/projects/finding", server.results(runs[2])["k[N=1]"]["id"]
    return [
        *(project + end for end in ("", "/history", "/history?case=k[N=1]")),
        *(f"/runs/{runs[2]}{end}" for end in ("", f"/compare?with={runs[0]}", f"/compare?with={runs[3]}")),
        f"/results/{result}",
    ]


def test_every_page_of_a_project_leads_to_its_runs_and_its_history(server, pages, page):
    for path in pages:
        page.goto(server.url + path)
        links = page.get_by_role("navigation", name="Project").get_by_role("link")
        addresses = [link.get_attribute("href") for link in links.all()]
        assert addresses == ["/projects/finding#runs", "/projects/finding/history"], path
    links.first.click()
    expect(page.locator("#runs:target")).to_be_visible()


# Whatever sticks out of the window, or out of a panel that does not scroll.
OVERFLOWING = """() => [document.documentElement, ...document.querySelectorAll(".panel:not(.scrolls)")]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.outerHTML.slice(0, 80))"""


@pytest.mark.parametrize("window", [PHONE, {"width": 1000, "height": 800}], ids=["phone", "desktop"])
def test_long_device_names_stay_inside_the_page(server, pages, page, window):
    page.set_viewport_size(window)
    found = {}
    for path in ["/", *pages]:
        page.goto(server.url + path)
        found[path] = page.evaluate(OVERFLOWING)
    assert {path: boxes for path, boxes in found.items() if boxes} == {}


NAMES = ("k[N=1]", "k[N=16]", "k[N=1.5]", "k[BLOCK_N=1]", "k[M=2,N=1,K=3]", "k[M=21]", "k[t=float16]")


@pytest.fixture(scope="module", params=STACKS)
def lists(request, tmp_path_factory, clean_environment):
    with api_without_worker(tmp_path_factory.mktemp("search"), settings_on(request.param, request)) as api:
        body = {"project": "search", "cases": [{"name": name, "status": "passed"} for name in NAMES]}
        run = api.post("/runs", json=body).raise_for_status().json()["id"]
        yield api, [f"/runs/{run}", "/projects/search/history"]


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("N=1", {"k[N=1]", "k[M=2,N=1,K=3]"}),
        ("k[n=1", {"k[N=1]"}),
        ("N=1 m=2", {"k[M=2,N=1,K=3]"}),
        ("M=", {"k[M=2,N=1,K=3]", "k[M=21]"}),
        ("t=float", {"k[t=float16]"}),
        ("N=1.5", {"k[N=1.5]"}),
        ("(=\\1", set()),
    ],
)
def test_a_point_is_found_by_its_whole_key_and_number(lists, words, found):
    api, paths = lists
    for path in paths:
        text = api.get(f"http://testserver{path}", params={"q": words}).raise_for_status().text
        assert set(re.findall(r">(k\[[^<]*\])</a>", text)) == found, path
