"""When only a further output fails, it is the headline everywhere."""

import numpy as np
import pytest
from playwright.sync_api import expect

import ulpwatch
from tests.kernels import python_case
from ulpwatch.api import OBSERVERS
from ulpwatch.client.reporting import Reporter
from ulpwatch.client.run_summary import result_details, result_reason

PROJECT = "further-outputs"
A = np.arange(1, 36, dtype=np.float32).reshape(5, 7)
INPUTS, PRODUCT = {"a": A, "b": A.T}, A @ A.T
OUTPUTS = {"out": PRODUCT, "amax": PRODUCT.max().reshape(1), "e": 2 * PRODUCT}
HEADLINE = "In e: The output is the reference times 2."


@pytest.fixture(scope="module")
def results(server):
    source = "def kernel(a, b): return {'out': a @ b, 'e': 2 * (a @ b)}"
    inputs = {name: {"values": x.tolist()} for name, x in INPUTS.items()}
    cases = [python_case(source, "worker", op="gemm", inputs=inputs, outputs={"e": {}})]
    OBSERVERS.append(lambda seen: cases.append({"name": "client", **Reporter(2**20).case_of(seen)}))
    try:
        ulpwatch.verify("gemm", INPUTS, OUTPUTS)
    finally:
        OBSERVERS.pop()
    return server.results(server.submit(*cases, project=PROJECT, commit="a" * 40, branch="main"))


def test_the_assertion_and_the_report_lead_with_it():
    with pytest.raises(AssertionError, match=f"^FAILED: {HEADLINE}\n") as raised:
        ulpwatch.assert_op("gemm", INPUTS, OUTPUTS)
    assert "main output: auto passes" in str(raised.value)
    assert ulpwatch.verify("gemm", INPUTS, OUTPUTS).to_dict()["findings"] == [
        {"cause": "scaled", "message": HEADLINE}
    ]


def test_a_main_output_that_fails_too_stays_the_headline():
    report = ulpwatch.verify("gemm", INPUTS, {**OUTPUTS, "out": PRODUCT + 100})
    assert [finding["cause"] for finding in report.to_dict()["findings"]] == ["offset"]


@pytest.mark.parametrize("name", ["worker", "client"])
def test_the_api_and_the_stored_figures_are_its_own(server, results, name):
    result = results[name]
    assert (result["cause"], result["headline"], result_reason(result)) == ("scaled", HEADLINE, HEADLINE)
    assert result_details(result).startswith(HEADLINE)
    [(used, max_abs)] = server.sql("SELECT tolerance_used, max_abs FROM results WHERE id = ?", result["id"])
    assert (used > 1, max_abs) == (True, PRODUCT.max())
    path = f"/results/{result['id']}"
    pictures = [server.api.get(f"{path}/heatmap.png{query}").content for query in ("", "?part=e", "?part=")]
    assert pictures[0] == pictures[1] != pictures[2]
    assert server.api.get(f"{path}/elements").json()["actual"] == (2 * PRODUCT).tolist()
    [step] = server.api.get(f"/projects/{PROJECT}/history?case={name}").json()["items"]
    assert step["stats"]["max_abs"] == PRODUCT.max()


def test_the_result_page_opens_on_it(server, results, page):
    page.goto(results["worker"]["url"])
    expect(page.locator("section.verdict")).to_contain_text(HEADLINE)
    expect(page.locator("tr[aria-current] a")).to_have_text("e")
    expect(page.locator("main")).not_to_contain_text("Only a summary")
    page.get_by_role("link", name="Main output").click()
    expect(page.locator("tr[aria-current] a")).to_have_text("Main output")
    expect(page.locator("main")).to_contain_text("since a pass does not keep its tensors")
