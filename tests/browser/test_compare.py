"""The page that compares two files."""

import html
import io
import pickle
import re

import httpx
import numpy as np
import pytest
from ml_dtypes import bfloat16
from playwright.sync_api import expect

from tests.pages import MARKUP, assert_usable, sign_in
from tests.server import npy

# Too large for the evidence of a posted run.
EXPECTED = np.ones((600, 500), np.float32)
ACTUAL = EXPECTED.copy()
ACTUAL[512, 7] = 3
SMALL = np.arange(6, dtype=np.float32).reshape(2, 3)
DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of files) dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def npz(**tensors):
    buffer = io.BytesIO()
    np.savez(buffer, **tensors)
    return buffer.getvalue()


def choose(page, **files):
    for role, (name, content) in files.items():
        page.locator(f"[name={role}]").set_input_files({"name": name, "mimeType": "", "buffer": content})


@pytest.fixture(scope="module")
def post(server):
    with httpx.Client(
        base_url=server.url, headers={"Origin": server.url}, trust_env=False, timeout=60
    ) as client:
        client.post("/signin", data={"token": server.token, "back": "/"})
        yield lambda actual, expected, **fields: client.post(
            "/compare", data=fields, files={"actual": actual, "expected": expected}
        )


def test_it_asks_for_a_sign_in_before_any_file(server, page):
    page.goto(f"{server.url}/compare")
    expect(page.locator("input[type=file]")).to_have_count(0)
    page.locator("main").get_by_role("link", name="Sign in").click()
    page.get_by_label("Token").fill(server.token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("input[type=file]:visible")).to_have_count(2)
    assert_usable(page)


def test_two_files_give_a_result_with_whole_tensors_without_javascript(server, browser):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        sign_in(page, server)
        page.goto(f"{server.url}/compare")
        choose(page, actual=("out.npy", npy(ACTUAL)), expected=("ref.npy", npy(EXPECTED)))
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h1")).to_have_text("out.npy against ref.npy failed")
        expect(page.locator(".verdict").first).to_contain_text(
            "The worst element, [512, 7], is 3 and should be 1."
        )
        path = page.url.removeprefix(server.url)
    assert np.array_equal(np.load(io.BytesIO(server.api.get(f"{path}/tensors/actual").content)), ACTUAL)
    assert "this would pass" in server.api.get(f"{server.url}{path}?rule=allclose&settings=atol=2").text


def test_both_files_can_be_dropped_at_once_and_swapped(server, signed_in):
    page = signed_in
    page.goto(f"{server.url}/compare")
    page.evaluate(DROP, [["golden.csv", "1,2\n3,4"], ["mine.csv", "1,2\n3,5"]])
    assert page.locator("[name=expected]").input_value().endswith("golden.csv")
    page.get_by_role("button", name="Swap").click()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("h1")).to_have_text("golden.csv against mine.csv failed")


def test_only_a_whole_word_of_a_name_picks_the_reference_and_the_page_says_so(server, signed_in):
    page = signed_in
    page.goto(f"{server.url}/compare")
    for first, second, reference in [
        ("prefill_out.npy", "torch.npy", None),
        ("unexpected.npy", "marigold.npy", None),
        ("cpu_kernel.npy", "torch.npy", None),
        ("ref_a.npy", "golden.npy", None),
        ("actual_vs_ref.npy", "b.npy", None),
        ("prefill_ref.npy", "prefill.npy", "prefill_ref.npy"),
        ("prefill.npy", "prefillRef2.npy", "prefillRef2.npy"),
        ("out_cpu.npy", "out_gpu.npy", "out_cpu.npy"),
        ("expected.npy", "out_cpu.npy", "expected.npy"),
    ]:
        page.evaluate(DROP, [[first, "1"], [second, "2"]])
        assert page.locator("[name=expected]").input_value().endswith(f"\\{reference or second}")
        expect(page.locator("#hint")).to_contain_text(f"{reference} is the" if reference else "do not say")


def test_a_tosa_rule_asks_for_its_bound(server, signed_in):
    page, bound = signed_in, signed_in.locator("[name=bound]")
    page.goto(f"{server.url}/compare")
    expect(bound).to_be_hidden()
    page.locator("[name=rule]").select_option("tosa_dot_v1")
    expect(bound).to_be_visible()
    page.get_by_label("Parameters").fill("abs_bound=6, variance_bound=2")
    wide = SMALL.astype(np.float64)
    choose(page, actual=("a.npy", npy(SMALL + 1)), expected=("e.npy", npy(wide)), bound=("b.npy", npy(wide)))
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row", name="tosa_dot_v1")).to_contain_text("failed")
    offered = page.locator("#what-if option").evaluate_all("options => options.map(x => x.value)")
    assert ("tosa_ulp" in offered, {"auto", "tosa_dot_v1", "tosa_abs_error"} & {*offered}) == (True, set())


def test_each_file_has_a_dtype_of_its_own(server, post):
    files = ("out.bin", SMALL.astype(np.float16).tobytes()), ("ref.bin", SMALL.astype(np.float64).tobytes())
    page = post(*files, dtype="float16", expected_dtype="float64", shape="2,3").headers["location"]
    result = server.get(page)
    assert (result["status"], result["dtype"]) == ("passed", "float16")


def test_a_refusal_leaves_the_files_in_the_form(server, browser):
    # Not `page`, for which the status 422 is an error on the console.
    with browser.new_context() as context:
        page = context.new_page()
        sign_in(page, server)
        page.goto(f"{server.url}/compare")
        choose(page, actual=("<img src=x>.bin", SMALL.tobytes()), expected=("ref.npy", npy(SMALL)))
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_role("alert")).to_contain_text("<img src=x>.bin: this is not a .npy")
        page.get_by_label("Actual dtype").select_option("float32")
        page.get_by_label("Shape").fill("2,3")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h1")).to_have_text("<img src=x>.bin against ref.npy passed")


@pytest.mark.parametrize(
    ("actual", "fields", "message"),
    [
        (("t.npy", npy(SMALL.T)), {}, "t.npy and ref.npy: shapes must be equal"),
        (("model.pt", pickle.dumps(SMALL)), {}, "model.pt: "),
        (("out.bin", SMALL.tobytes()), {"dtype": "float32"}, "give both dtype and shape"),
        (("empty.npy", b""), {}, "empty.npy: the file is empty"),
        (("many.npz", npz(a=SMALL, b=SMALL)), {}, "many.npz: the file holds 2 tensors; pick one by name"),
        (("out.npy", npy(SMALL)), {"dtype": "float16"}, "dtype: the files state their own dtypes"),
        (("out.npy", npy(SMALL.astype(bfloat16))), {}, "choose its dtype (bfloat16)"),
        (("out.txt", b"0 1 2 3 4 5"), {}, "give the shape 2,3"),
        (("out.npy", npy(SMALL)), {"expected_dtype": "float64"}, "expected-dtype: the reference is float32"),
        (("out.npy", npy(SMALL)), {"rule": "tosa_dot_v1"}, "choose a file as bound"),
        (("out.npy", npy(SMALL)), {"shape": "two"}, "shape: "),
        (("out.npy", npy(SMALL)), {"rule": "ulp"}, ">max: this key is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_comes_back_on_the_form(server, post, actual, fields, message):
    response = post(actual, ("ref.npy", npy(SMALL)), **fields)
    assert (response.status_code, 'id="compare"' in response.text) == (422, True)
    assert message in html.unescape(response.text)
    assert "upload-" not in response.text
    assert list(server.data.glob("upload-*")) == []


def test_many_tensors_lead_to_a_run(server, post):
    actual = npz(good=SMALL, extra=SMALL, **{MARKUP: SMALL + 1, "two\nlines": SMALL})
    expected = npz(good=SMALL, lost=SMALL, **{MARKUP: SMALL, "two\nlines": SMALL})
    run = post(("a.npz", actual), ("b.npz", expected)).headers["location"].removeprefix("/runs/")
    results = server.results(run)
    assert {name: result["status"] for name, result in results.items()} == {
        "good": "passed",
        "extra": "error",
        "lost": "error",
        MARKUP: "failed",
        r"'two\nlines'": "passed",
    }
    assert server.get(f"/results/{results[MARKUP]['id']}/elements")["actual"] == (SMALL + 1).tolist()
    for url in (f"{server.url}/runs/{run}", *(result["url"] for result in results.values())):
        assert not re.search("client|elsewhere", server.api.get(url).text), url
    assert "no tensor could be compared" in post(("a.npz", actual), ("b.npz", expected), rule="ulp").text


@pytest.mark.parametrize(
    "tensor",
    [np.float32(1), np.ones((0, 3)), np.ones(3, bool), np.full(3, np.nan), np.ones((2, 3, 4), np.complex64)],
    ids=["scalar", "empty", "bool", "nan", "complex"],
)
def test_odd_tensors_get_a_page(server, post, tensor):
    response = post(("a.npy", npy(np.zeros_like(tensor))), ("b.npy", npy(tensor)))
    page = server.api.get(server.url + response.headers["location"]).raise_for_status()
    assert f"a.npy against b.npy: {'failed' if tensor.size else 'unchecked'}" in page.text
