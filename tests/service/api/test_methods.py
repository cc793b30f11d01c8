"""Each harness's methods, from a posted case to the result page."""

import pytest
from playwright.sync_api import expect

from tests.backends.execution.test_graphs_and_groups import grouped, transformer
from tests.kernels import add_case
from tests.server import ROOT, ulpwatch


def test_a_graph_shows_its_nodes_and_opens_on_the_faulty_one(server, page):
    result = server.verify(transformer())
    page.goto(result["url"])
    expect(page.locator(".verdict")).to_contain_text("1 of 10 parts failed: activation")
    expect(page.locator("tr[aria-current]")).to_contain_text("activation")
    page.get_by_role("link", name="down", exact=True).click()
    expect(page.locator("section", has_text="Checks").locator(".status")).to_have_text(["passed"] * 3)
    assert server.sql("SELECT name FROM parts WHERE result_id = ? AND status = 'failed'", result["id"]) == [
        ("activation",)
    ]
    assert server.get(f"/results/{result['id']}/elements", part="activation")["shape"] == [48, 256]
    assert server.api.get(f"/results/{result['id']}/elements", params={"part": "down"}).status_code == 404


def test_a_groups_inputs_are_regenerated(server):
    result = server.verify(grouped("0"))
    assert result["report"]["shows"] == "1"
    assert server.api.get(f"/results/{result['id']}/tensors/b_1").status_code == 200


def test_a_sample_and_its_listing_are_shown(server, page):
    case = add_case(
        after="out[7] = 9;",
        checks=[{"rule": "almost_equal"}],
        elements_to_validate=5,
        print_valids=True,
        print_max=3,
    )
    page.goto(server.verify(case)["url"])
    expect(page.locator(".verdict")).to_contain_text("Only 5 of 35 elements were judged")
    expect(page.locator(".listing tbody td:last-child")).to_have_text(["yes", "no", "yes"])


def test_the_page_says_which_tosa_test_failed_and_by_how_much(server, page):
    tensors = {
        "actual": {"values": [1 + 2**-22] * 64},
        "expected": {"values": [1] * 64},
        "bound": {"values": [1] * 64},
    }
    page.goto(
        server.verify({"name": "biased", **tensors, "checks": [{"rule": "tosa_dot_2023", "ks": 16, "s": 3}]})[
            "url"
        ]
    )
    expect(page.locator(".subtest").nth(0)).to_have_text("element passed 4 16", use_inner_text=True)
    expect(page.locator(".subtest").nth(1)).to_have_text("bias failed 256 64", use_inner_text=True)


@pytest.mark.parametrize("suite", ["tensile", "tosa"])
def test_the_example_suites_end_alike_here_and_on_the_server(server, suite):
    path = ROOT / "examples" / f"{suite}.toml"
    here, there = ulpwatch("run", path), ulpwatch("run", path, "--server", server.url, "--data", server.data)
    assert (here.returncode, there.returncode) == (1, 1)
    lines = [line for line in there.stdout.splitlines() if server.url not in line]
    # Only a server knows what changed, which it says just before the verdict.
    changes = lines.index("There is no baseline to compare with.")
    assert here.stdout.splitlines() == [*lines[:changes], lines[-1]]
