"""Two devices' runs side by side: the API, the command and the page."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.pages import MARKUP, assert_usable
from tests.server import ulpwatch
from ulpwatch import compare

PROJECT = "two-runs"
# The error of one element on each device, against a limit of 0.01. In the order in which they should rank.
ERRORS = {
    "to-nan": (1e-3, np.nan),
    "wrong-to-nan": (0.5, np.nan),
    "crashes": (1e-3, None),
    "fails": (9e-3, 1.1e-2),
    "mended": (0.5, 1e-3),
    "both-wrong": (0.5, 1.0),
    "grows": (1e-3, 9e-3),
    "was-exact": (0, 3e-4),
    "noise": (1e-12, 1e-7),
    MARKUP: (0, 1e-9),
}


def case(name, error, **more):
    if error is None:
        return {"name": name, "status": "error", "message": "Segmentation fault"}
    checks = [{"rule": "allclose", "rtol": 0, "atol": 0.01}]
    report = compare(np.float64([1, 1 + error]), np.ones(2), checks=checks)
    return {"name": name, "report": report.to_dict(), **more}


@pytest.fixture(scope="module")
def runs(server):
    on_cpu = case("on-cpu", 0, device="cpu")
    return [
        server.submit(
            on_cpu, *(case(name, ERRORS[name][n]) for name in sorted(ERRORS)), project=PROJECT, device=x
        )
        for n, x in enumerate(("a100", "mi300"))
    ]


def test_the_api_pairs_by_name_beside_a_shared_case_and_ranks_noise_last(server, runs):
    old, new = runs
    found = server.get(f"/runs/{new}/compare", **{"with": old})
    names = [item["name"] for item in found["items"]]
    assert [{*names[:2]}, *names[2:]] == [{*list(ERRORS)[:2]}, *list(ERRORS)[2:], "on-cpu"]
    differences = [item["difference"] for item in found["items"]]
    assert differences == ["nonfinite"] * 2 + ["verdict"] * 3 + [None] * 3 + ["noise"] * 3
    counts = {name: count for name, count in found["counts"].items() if count}
    assert counts == {"new_failures": 3, "fixed": 1, "still_failing": 2, "moved": 10, "all": 11}
    rest = server.get(f"/runs/{new}/compare", limit=4, cursor=8, **{"with": old})
    assert (rest["items"], rest["next"]) == (found["items"][8:], None)


def test_the_page_shows_nan_and_no_factor_of_noise(server, runs, page):
    page.goto(f"{server.url}/runs/{runs[1]}/compare?with={runs[0]}")
    expect(page.locator("#new_failures .name a")).to_have_text(["to-nan", "crashes", "fails"])
    ratios = page.locator("#moved td.ratio").all_inner_texts()
    assert (ratios[:2], ratios[-2:]) == (["NaN or ∞"] * 2, ["noise"] * 2)
    expect(page.locator("#added, #missing")).to_have_count(0)
    assert_usable(page)


def test_the_command_prints_the_same(server, runs):
    asked = ("compare-runs", runs[1], runs[0], "--server", server.url)
    lines = ulpwatch(*asked, "--limit", 3).stdout.splitlines()
    assert " ".join(lines[3].split()) == "crashes passed on a100, 0.001 error on mi300, crash -"
    assert lines[1].endswith("NaN or infinity")
    assert {f"Failing only in run {runs[1]}: 3", "There are more: raise --limit."} <= {*lines}
    assert json.loads(ulpwatch(*asked, "--json").stdout) == server.get(
        f"/runs/{runs[1]}/compare", **{"with": runs[0]}
    )
    for mistake, named in ((asked[:2] + asked[3:], "no baseline"), ((*asked, "--metric", "x"), "rmse")):
        done = ulpwatch(*mistake)
        assert (done.returncode, named in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("before", "after", "pairs"),
    [
        ("k:cpu x:cpu", "k:b x:cpu", {"k cpu b", "x cpu cpu"}),
        ("k:a x:a y:b", "k:b x:a y:b", {"k a -", "k - b", "x a a", "y b b"}),
    ],
)
def test_a_case_is_matched_across_devices_unless_both_runs_have_both(server, before, after, pairs):
    def run(cases):
        places = (each.split(":") for each in cases.split())
        return server.submit(*(case(name, 0, device=device) for name, device in places), project=PROJECT)

    old, new = run(before), run(after)
    items = server.get(f"/runs/{new}/compare", **{"with": old})["items"]
    devices = (
        [x["name"], *(x[side]["device"] if x[side] else "-" for side in ("before", "after"))] for x in items
    )
    assert set(map(" ".join, devices)) == pairs
