"""A result's page."""

import html
import re
import tomllib

import numpy as np
import pytest
from ml_dtypes import bfloat16
from playwright.sync_api import expect

import ulpwatch
from tests.kernels import add_case, python_case
from tests.pages import MARKUP, assert_usable
from ulpwatch.cases.reported import pack
from ulpwatch.html.charts import SAMPLE_ELEMENTS, guard_diagram_of, histogram_of, sample_indices, scatter_of
from ulpwatch.html.explorer.layers import Elements, rebuild_element_rules
from ulpwatch.html.rendering import _value_and_limit
from ulpwatch_server.db.tables import Result, StoredCase
from ulpwatch_server.results import what_if
from ulpwatch_server.results.evidence import OutputView

PROJECT = "result-page"
ONES = np.ones((3, 4), np.float32)
PYTHON = {"backend": "python"}
# The first launch is a little off, and the later ones far.
GROWING = "errors = iter([1e-3])\ndef kernel(a, b): return a + b + np.float32(next(errors, 100))"
LONG = np.ones((2, 8192), bfloat16)
NO_VERDICT = ulpwatch.verify(
    "sum", {"x": LONG}, np.zeros(2, np.float32), precision={"accumulate": "bfloat16"}
)


def node(name, body, **inputs):
    kernel = {**PYTHON, "source": f"def kernel(a, b): return {body}"}
    return {"name": name, "op": "add", "inputs": inputs, "kernel": kernel}


@pytest.fixture(scope="module")
def results(server):
    slightly_off = "def kernel(a, b): return (a + b) * np.float32(1.0001)"
    inputs = {name: {"shape": [5, 7]} for name in "ab"}
    nodes = [node("first", "a + b + 1e-3", a="a", b="b"), node("second", "a + b + 1", a="first", b="b")]
    own = {"reference": {**PYTHON, "source": "def kernel(a, b): return a + b"}, "output": {"shape": [5, 7]}}
    bad = ulpwatch.compare(2 * ONES, ONES).to_dict()
    window = {"actual": pack(ONES[:1]), "expected": pack(ONES[:1]), "row": 0, "col": 0}
    pair = ulpwatch.compare((ONES + 1, ONES + 9, ONES), (ONES, ONES, ONES))
    pair_evidence = {"0": {"actual": pack(ONES + 1), "expected": pack(ONES)}}
    cases = [
        python_case(slightly_off, "off"),
        python_case(slightly_off, "sampled", elements_to_validate=9),
        python_case(slightly_off, "own", op=None, **own),
        python_case(slightly_off, "strict", checks=[{"rule": "exact"}]),
        python_case("def kernel(a, b): return a + b", "right"),
        python_case(GROWING, "racing", repeat=4),
        python_case(slightly_off, "steady", repeat=3),
        add_case("dying", before="static int n; if (n++) abort();", after="out[0] += 1e-3;", repeat=3),
        add_case("paged", after="out[0] += 1e-3;", bounds_check="GuardPageAll"),
        add_case("lazy", before="M--;"),
        {"name": "stopped", "inputs": inputs, "nodes": [nodes[0], node("last", "1 / 0", a="first", b="b")]},
        {"name": "tuple", "report": pair.to_dict(), "evidence": pair_evidence},
        {"name": "no verdict", "report": NO_VERDICT.to_dict()},
        add_case("stray", after="out[37] = 1;"),
        add_case(MARKUP, after=f"\n#error {MARKUP}\n"),
        {"name": "graph", "inputs": inputs, "nodes": nodes, "use_cpu_result": False},
        {"name": "window", "report": bad, "evidence": {"": window}},
        {"name": "summary", "report": bad},
        {"name": "empty", "report": ulpwatch.compare(ONES[:0], ONES[:0]).to_dict()},
        {"name": "x" * 300, "status": "unsupported", "message": MARKUP},
    ]
    return server.results(server.submit(*cases, project=PROJECT))


def tried(server, result, rule, settings="", **query):
    """The text of the what-if panel's answer."""
    response = server.api.get(result["url"], params={"rule": rule, "settings": settings, **query})
    panel = response.raise_for_status().text.split('id="what-if"')[1].split("</section>")[0]
    return " ".join(html.unescape(re.sub("<.*?>", "", panel.split("</form>")[-1])).split())


def test_a_failure_leads_with_its_diagnosis_and_its_worst_element(server, page):
    result = server.results(server.demo_run)["bug-gemm-tail-tile[N=111]"]
    worst = result["report"]["mismatches"][0]["index"]
    page.goto(result["url"])
    expect(page.locator(".verdict p").first).to_contain_text("last 15 columns")
    link = page.get_by_role("link", name=f"The worst element, {worst}")
    expect(link).to_have_attribute("data-element", f"{worst[0]},{worst[1]}")
    for title in ("ULP histogram", "Error against magnitude", "Worst elements"):
        expect(page.get_by_role("heading", name=title)).to_be_visible()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy the command").click()
    assert page.evaluate("navigator.clipboard.readText()") == f"ulpwatch repro {result['url']}"
    page.get_by_text("Kernel source").click()
    assert_usable(page)


def test_every_kind_of_result_fits_a_phone_and_keeps_markup_as_text(results, page):
    page.set_viewport_size({"width": 390, "height": 800})
    for name, result in results.items():
        assert page.goto(result["url"]).ok
        expect(page.locator("h1")).to_have_text(f"{name} {result['status']}")
        assert page.locator("img[src=x]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, name
    page.goto(results[MARKUP]["url"])
    line = int(re.search(r":(\d+):\d+: error", results[MARKUP]["error"]["message"])[1])
    expect(page.locator(".source span").nth(line - 1)).to_have_text(f"#error {MARKUP}")


def test_a_graph_lists_its_nodes_with_their_inputs(results, page):
    page.goto(results["graph"]["url"])
    expect(page.get_by_role("row", name="second")).to_contain_text("= add(first, b)")
    page.get_by_role("link", name="second", exact=True).click()
    expect(page.locator("tr[aria-current]")).to_contain_text("second")
    expect(page.get_by_role("link", name="The worst element")).to_have_attribute(
        "href", re.compile("part=second")
    )
    assert_usable(page)


def test_a_stray_write_is_drawn_beyond_the_output(results, page):
    page.goto(results["stray"]["url"])
    expect(page.get_by_role("row", name="after")).to_contain_text("37")
    expect(page.locator(".buffer .stray")).to_have_count(1)
    zones = {"before": (100, []), "inside": (8, []), "after": (80, [60])}
    guards = {key: {"checked": n, "writes": [{"offset": x} for x in at]} for key, (n, at) in zones.items()}
    drawn = guard_diagram_of({"shape": [3, 4], "guards": guards})
    assert (drawn.span, drawn.start, drawn.end, drawn.stray_writes) == (20, 50, 60, [80.25])


def test_what_if_works_without_javascript_and_leaves_the_record(server, results, browser):
    result = results["off"]
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(result["url"])
        page.get_by_label("Parameters").fill("RTOL = 1e-3 atol=0")
        page.get_by_role("button", name="Judge").click()
        expect(page.locator(".hypothetical")).to_contain_text("Under allclose, this would pass.")
        expect(page.locator("h1 .status")).to_have_text("failed")
        written = tomllib.loads(page.locator(".hypothetical code").inner_text())
    assert written == {"checks": [{"rule": "allclose", "rtol": 1e-3, "atol": 0}]}
    assert server.get(f"/results/{result['id']}") == result


@pytest.mark.parametrize(
    ("name", "rule", "settings", "answer"),
    [
        ("off", "allclose", "rtol=1e-5,atol=0", "would fail. Value 10, limit 1; 35 of 35 elements rejected"),
        ("off", "none", "", "would be unchecked"),
        ("strict", "auto", "", "Under auto, this would fail"),
        ("off", "tosa_ulp", "", "Under tosa_ulp, this would fail"),
        ("sampled", "allclose", "rtol=1e-3", "Warning: Only 12 of 35 elements were judged"),
        ("stray", "allclose", "rtol=1", "would fail. A stray write fails under any rule"),
        ("own", "allclose", "rtol=1e-3", "would pass"),
        ("own", "auto", "", "submitted code, which only a worker runs"),
        ("right", "exact", "", "Only a summary was kept"),
        ("window", "exact", "", "Only a window"),
        ("summary", "exact", "", "its tensors were not sent"),
        ("off", "ulp", "", "max: this key is required"),
        ("off", "ulp", "max=-1", "max: Input should be greater than or equal to 0"),
        ("off", "allclose", "rtoll=1", "Did you mean 'rtol'?"),
        ("off", "allclose", "1e-3", "write the parameters as in"),
        ("off", "ulp:max=9", "", "unknown rule"),
    ],
)
def test_what_if(server, results, name, rule, settings, answer):
    assert answer in tried(server, results[name], rule, settings)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("racing", "would be unchecked. 3 of 4 launches differ from the first"),
        ("dying", "would be unchecked. The case has 3 launches"),
        ("paged", "would be unchecked. The case has 2 launches"),
        ("stray", "would fail. A stray write fails under any rule. The rule accepts the kept values"),
        ("graph", "Not judged again: second (failed)."),
        ("stopped", "Not judged again: last (not run)."),
        ("tuple", "Not judged again: 1 (failed)."),
        ("tuple", "the part 0 would pass, but that does not clear the case."),
    ],
)
def test_what_if_passes_no_case_on_what_it_did_not_judge(server, results, name, answer):
    assert answer in tried(server, results[name], "allclose", "atol=2")
    page = server.api.get(results[name]["url"], params={"rule": "allclose", "settings": "atol=2"})
    assert "hypothetical passed" not in page.text


def test_what_if_passes_launches_that_all_gave_the_same(server, results):
    assert "this would pass." in tried(server, results["steady"], "allclose", "atol=2")


def test_no_rule_excuses_an_unwritten_element(server, results):
    assert "would fail. An element that the kernel never wrote" in tried(server, results["lazy"], "none")


def test_what_if_offers_only_rules_that_have_what_they_need(server, results):
    pages = {name: server.api.get(results[name]["url"]).text for name in ("off", "own", "tuple")}
    for rule in ("auto", "tosa_dot_v1"):
        assert [name for name, text in pages.items() if f'<option value="{rule}"' in text] == ["off"]


def test_a_check_that_could_not_have_failed_reads_as_no_verdict(server, results):
    text = server.api.get(results["no verdict"]["url"]).text
    assert "all-zero output would pass" in text
    assert not re.search("passes|(status|verdict) (passed|failed)", text)


@pytest.mark.parametrize(
    ("value", "limit", "texts"),
    [
        (16_800, 16_777.0, ["16,800", "16,780"]),
        (16_790, 16_777.0, ["16,790", "16,780"]),
        (16_777, 16_777.0, ["16,777", "16,777"]),
        (1000.25, 1000, ["1000.2", "1,000"]),
        (1.0004, 1, ["1.0004", "1"]),
        ("Infinity", 1, ["∞", "1"]),
    ],
)
def test_a_value_and_its_limit_read_as_they_compare(value, limit, texts):
    assert _value_and_limit({"rule": "ulp", "value": value, "limit": limit}) == texts


def test_the_errors_of_two_runs_never_read_alike(server):
    reports = (ulpwatch.compare([error], [0.0]).to_dict() for error in (16_777.0, 16_801.0))
    before, after = (server.submit({"name": "k", "report": x}, project="alike") for x in reports)
    text = server.api.get(f"{server.url}/runs/{after}/compare?with={before}&metric=max_abs").text
    assert ("<code>16,780</code>" in text, "<code>16,800</code>" in text) == (True, True)


def test_an_element_never_reads_like_its_reference(server, page):
    tensors = {"actual": np.ones(3, np.float16), "expected": np.full(3, 1 + 1e-7)}
    case = {role: server.upload(tensor) for role, tensor in tensors.items()}
    page.goto(
        server.verify(
            {"name": "close", **case, "checks": [{"rule": "allclose", "atol": 9.999e-8, "rtol": 0}]}
        )["url"]
    )
    expect(page.locator(".verdict").first).to_contain_text("is 1 and should be 1.0000001.")
    expect(page.locator(".worst tbody td")).to_contain_text(["1", "1.0000001", "1.0001"])
    expect(page.locator(".explorer-readout")).to_contain_text("actual1expected1.0000001")


def test_what_if_on_a_node_needs_inputs_that_can_be_made_again(server, results):
    graph = results["graph"]
    assert "Under auto, the part first would fail" in tried(server, graph, "auto", part="first")
    assert "reads the output of first" in tried(server, graph, "auto", part="second")
    assert "the part second would pass" in tried(server, graph, "allclose", "atol=2", part="second")


def test_what_ifs_beyond_the_limit_are_turned_away():
    result = Result(case=StoredCase(spec={}), actual_id="kept")
    with what_if._SLOTS, what_if._SLOTS:
        assert "busy" in what_if.try_rule(None, None, OutputView(result, {}, result), "exact", "").refusal


def test_history_names_the_first_bad_commit_and_takes_an_acknowledgement(server, signed_in):
    expected, commits = server.upload(ONES, PROJECT), []
    for number, scale in enumerate([1, 2, 2]):
        case = {"name": "series", "actual": server.upload(scale * ONES, PROJECT), "expected": expected}
        run = server.submit(case, project=PROJECT, branch="main", commit=f"c{number}", ancestors=commits)
        result, commits = server.results(run)["series"], [f"c{number}", *commits]
    page, history = signed_in, signed_in.get_by_role("region", name="History")
    page.goto(result["url"])
    expect(history).to_contain_text("still failing")
    expect(history).to_contain_text("Failing since c1; it last passed at c0.")
    page.locator(".beside").scroll_into_view_if_needed()
    for picture in page.locator(".beside img").all():
        expect(picture).not_to_have_js_property("naturalWidth", 0)
    page.get_by_text("Mark as known…").click()
    page.get_by_label("Why").fill(MARKUP)
    page.get_by_label("Link").fill("https://example.com/7")
    assert_usable(page)
    page.get_by_role("button", name="Mark as known").click()
    expect(history).to_contain_text(f"known failure {MARKUP} https://example.com/7")
    assert server.get(f"/runs/{run}/changes")["still_failing"][0]["acknowledgement"]["note"] == MARKUP
    page.get_by_role("button", name="Withdraw").click()
    expect(page.get_by_text("Mark as known…")).to_be_visible()


def test_the_baseline_takes_the_colours_of_the_result(server):
    expected = server.upload(ONES, PROJECT)
    cases = [
        {
            "name": str(n),
            "actual": server.upload(ONES + n, PROJECT),
            "expected": expected,
            "checks": [{"rule": "rms"}],
        }
        for n in (1e-3, 1e3)
    ]
    small, large = (x["url"] for x in server.results(server.submit(*cases, project=PROJECT)).values())
    own, beside = (server.api.get(f"{url}/beside/{small.split('/')[-1]}.png") for url in (small, large))
    assert own.raise_for_status().content != beside.raise_for_status().content


@pytest.mark.parametrize(
    "shape", [(), (0, 3), (7,), (100_000,), (100_000, 1), (33, 70), (40, 50, 60), (3, 700)]
)
def test_the_sample_is_bounded_and_takes_no_element_twice(shape):
    size = np.prod(shape, dtype=int)
    sample = sample_indices(size)
    assert min(size, SAMPLE_ELEMENTS // 4) <= len(set(sample)) == sample.size <= SAMPLE_ELEMENTS
    assert (sample < size).all()


@pytest.mark.parametrize("check", [{"rule": "allclose"}, {"rule": "ulp", "max": 4}, {"rule": "almost_equal"}])
def test_the_worst_element_is_drawn_above_the_allowance_and_the_rest_below(check):
    expected = np.geomspace(1e-2, 90, 300_000, dtype=np.float32)
    actual = np.nextafter(expected, np.float32(0))
    actual[123_457] += 0.5
    report = ulpwatch.compare(actual, expected, [check]).to_dict()
    chart = scatter_of(Elements(actual, expected, report, rebuild_element_rules(report)))
    assert chart.worst == [(chart.x_axis.position(float(expected[123_457])), chart.y_axis.position(0.5))]
    above = [y < np.interp(x, *zip(*chart.allowance, strict=True)) for x, y in chart.worst + chart.points]
    assert above == [True] + [False] * len(chart.points)


def test_rejected_elements_are_drawn_apart(server, results):
    expected = np.linspace(1, 2, 40, dtype=np.float32)
    actual = np.nextafter(expected, np.float32(0))
    actual[:15] += 1
    report = ulpwatch.compare(actual, expected).to_dict()
    chart = scatter_of(Elements(actual, expected, report, rebuild_element_rules(report)))
    assert (len(chart.rejected), len(chart.points)) == (15, 25)
    dots = re.search('"dots rejected" d="(.*?)"', server.api.get(results["off"]["url"]).text)[1]
    assert dots.count("M") == results["off"]["report"]["checks"][0]["failures"]


def test_a_result_with_no_judged_element_nowhere_reads_as_passed(server, results):
    text = server.api.get(results["empty"]["url"]).text
    assert "No verdict: no element was judged." in text
    assert not re.search("passes|status passed", text)


def test_a_report_that_came_alone_says_why_it_has_no_heatmap(server, results):
    said = {
        name for name in ("summary", "window") if "no heatmap" in server.api.get(results[name]["url"]).text
    }
    assert said == {"summary"}


def test_the_page_accepts_no_drift_where_there_is_none(server, results, signed_in):
    form, url = {"kind": "accepted_drift", "note": "early"}, results["right"]["url"]
    answer = signed_in.request.post(f"{url}/acknowledge", form=form, headers={"Origin": server.url})
    assert (answer.status, "shows no drift to accept" in answer.text()) == (422, True)


def test_the_histogram_puts_each_bin_in_its_place():
    actual = ONES + np.float32(2**-23) * np.array([0, 0, 0, 5], np.float32)
    drawn = histogram_of(ulpwatch.compare(actual, ONES).to_dict()["stats"])
    assert [(bar.left / drawn.width, bar.bin["count"]) for bar in drawn.bars] == [(0, 9), (3, 3)]
    assert drawn.bars[0].top < drawn.bars[1].top < 100


def test_a_drift_can_be_accepted(server, signed_in):
    expected, commits = np.linspace(1, 2, 4096), []
    for number, error in enumerate([2e-7, 2e-7, 5e-6]):
        report = ulpwatch.compare((expected + error).astype(np.float32), expected).to_dict()
        case = {"name": "rising", "report": report, "digests": {"inputs": "same", "output": str(error)}}
        run = server.submit(
            case, project="result-drift", branch="main", commit=f"c{number}", ancestors=commits
        )
        commits = [f"c{number}", *commits]
    signed_in.goto(server.results(run)["rising"]["url"])
    signed_in.get_by_text("Accept the drift…").click()
    signed_in.get_by_label("Why").fill("A faster sum")
    signed_in.get_by_role("button", name="Accept the drift").click()
    expect(signed_in.get_by_role("region", name="History")).to_contain_text("accepted drift A faster sum")


@pytest.mark.parametrize("rule", ["auto", "almost_equal", "rms"])
def test_what_if_gives_the_figures_that_a_suite_would(server, rule):
    """Tensile's rules round a gemm's reference in a way of their own, so the kept one will not do."""
    shapes = {"a": [1, 4, 300], "b": [1, 300, 5], "c": [1, 4, 5]}
    actual = server.upload(np.zeros((1, 4, 5), np.float16), PROJECT)
    inputs = {name: {"shape": shape} for name, shape in shapes.items()}
    case = {"op": "gemm", "dtype": "float16", "inputs": inputs, "actual": actual, "seed": 1}
    cases = [{**case, "name": name, "checks": [{"rule": name}]} for name in ("exact", rule)]
    found = server.results(server.submit(*cases, project=PROJECT))
    value, limit = _value_and_limit(found[rule]["report"]["checks"][0])
    assert f"Value {value}, limit {limit}" in tried(server, found["exact"], rule)


def test_what_if_on_a_group_takes_the_inputs_of_the_chosen_problem(server):
    group = [
        {
            "inputs": {name: server.upload(n * ONES, PROJECT) for name in "ab"},
            "actual": server.upload(3 * ONES, PROJECT),
        }
        for n in (1, 4)
    ]
    result = server.results(server.submit({"name": "group", "op": "add", "group": group}, project=PROJECT))[
        "group"
    ]
    answers = [tried(server, result, "allclose", "atol=2", part=part) for part in "01"]
    assert ["would pass" in answers[0], "would fail. Value 2.5," in answers[1]] == [True, True]
