"""A run's page."""

import json
import re
from contextlib import closing, suppress
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
import sqlalchemy as sa
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

import ulpwatch
from tests.kernels import add_case
from tests.pages import MARKUP, assert_usable
from tests.server import ulpwatch as run_command
from tests.server import wait_for
from tests.service.api.test_database import write_release
from ulpwatch_server.history.cache import MIN_RESULTS_CACHED
from ulpwatch_server.results.recording import cause_columns
from ulpwatch_server.runs.sweeps import CELLS_SHOWN, describe_values
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

EXPECTED = np.random.default_rng(0).normal(size=(33, 47)).astype(np.float32)
GOOD = ulpwatch.compare(EXPECTED, EXPECTED).to_dict()
TAIL = ulpwatch.compare(EXPECTED + (np.arange(47) >= 32).astype(np.float32), EXPECTED).to_dict()
SCALED = ulpwatch.compare(2 * EXPECTED, EXPECTED).to_dict()
SIZES = (16, 17, 31, 32, 33, 48)
UNCHECKED = """
project = "run-page-unchecked"

[[cases]]
name = "long-sum"
op = "sum"
dtype = "bfloat16"
precision = { accumulate = "bfloat16" }
inputs.x = { shape = [4, 8192], init = "uniform", offset = 1 }
kernel = { backend = "python", source = "def kernel(x): return x.astype('f').sum(-1).astype(x.dtype)" }

[[cases]]
name = "no-rule"
actual.values = [1.0]
expected.values = [2.0]
checks = [{ rule = "none" }]

[[cases]]
name = "equal"
actual.values = [1.0]
expected.values = [1.0]
"""


def point(case, report, **dims):
    name = f"{case}[{','.join(f'{key}={size}' for key, size in dims.items())}]"
    return {"name": name, "op": "matmul", "dims": dims, "report": report}


def gemm(ragged):
    shapes = [(k, m, n) for k in (8, 64) for m in range(1, 11) for n in SIZES]
    return [point("gemm", ragged if n % 16 and k == 64 else GOOD, K=k, M=m, N=n) for k, m, n in shapes]


@pytest.fixture(scope="module")
def red(server):
    """The address of a run that broke 30 shapes of a sweep, beside an older and larger failure."""
    old = [point("old", SCALED, N=n) for n in range(40)]
    kept = [{"name": name, "status": "passed"} for name in ("100%_[x]", "100ab[x]")]
    before = [{"name": "mended", "status": "failed"}, {"name": "dropped", "status": "passed"}]
    after = [{"name": "mended", "status": "passed"}, {"name": MARKUP, "status": "error", "message": MARKUP}]
    server.submit(*old, *gemm(GOOD), *kept, *before, project="run-page", commit="a", branch="main")
    labels = {"commit": "b", "ancestors": ["a"], "branch": MARKUP, "pull_request": MARKUP}
    run = server.submit(*old, *gemm(TAIL), *kept, *after, project="run-page", **labels)
    return f"{server.url}/runs/{run}"


def names(page):
    return page.locator("#results .case a").all_inner_texts()


def test_failures_of_one_kernel_read_as_one_problem_and_new_ones_come_first(red, page):
    page.goto(red)
    expect(page.locator("#gate")).to_contain_text("31 new failures.")
    expect(page.locator(".problem .cause")).to_have_text(["tail", "crash", "scaled"])
    tail = page.locator(".problem").first
    expect(tail).to_contain_text("30 of 120: K = 64; N not a multiple of 16; at every M")
    expect(page.locator("#changes summary .tag")).to_have_text(["1 fixed", "1 missing", "1 added"])
    assert [name.startswith("old") for name in names(page)[:71]] == [False] * 31 + [True] * 40
    for part in ("#facts", "#problems", "#changes", "#results"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert_usable(page)
    tail.get_by_role("link", name="last 15 columns").click()
    expect(page.locator("h1")).to_contain_text("gemm[K=64,M=1,N=17]")


def test_search_filters_order_and_axes_work_without_script(red, browser):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(red)
        page.get_by_label("Search").fill("0%_[X")
        page.get_by_role("button", name="Filter").click()
        assert names(page) == ["100%_[x]"]
        page.get_by_label("Search").fill("gemm")
        page.get_by_label("Status").select_option("passed")
        page.get_by_role("button", name="Filter").click()
        for _ in range(2):
            page.get_by_role("link", name="Case", exact=True).click()
        page.get_by_label("Rows").select_option("M")
        page.get_by_role("button", name="Draw").click()
        assert names(page)[:2] == ["gemm[K=64,M=10,N=48]", "gemm[K=64,M=10,N=32]"]
        assert len(names(page)) == 90
        cells = page.locator(".grid tbody tr").last.locator("td")
        assert cells.all_inner_texts() == ["0", "1/2", "1/2", "0", "1/2", "0"]
        cells.nth(2).get_by_role("link").click()
        expect(page.locator("h1")).to_contain_text("gemm[K=64,M=10,N=31]")


def test_a_search_by_diagnosis_keeps_the_passing_shapes_in_view(red, page):
    page.goto(f"{red}?q=columns+gemm")
    assert len(names(page)) == 30
    expect(page.locator(".problem")).to_contain_text("30 of 120: K = 64; N not a multiple of 16")
    page.locator(".grid a").first.focus()
    for key in ("ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(":focus")).to_have_attribute("title", re.compile("K=64,M=1,N=17"))


def test_pages_hold_each_result_once_and_a_missing_case_can_be_listed(red, page):
    page.goto(red)
    first = names(page)
    page.get_by_role("link", name="Next").first.click()
    page.wait_for_url("**page=2*")
    assert len({*first, *names(page)}) == len(first + names(page)) == 164
    page.goto(f"{red}?change=missing&page=9")
    assert names(page) == ["dropped"]


@pytest.mark.parametrize("query", ["status=red", "sort=size", "page=0", "change=x"])
def test_a_bad_address_names_its_fault(red, server, query):
    response = server.api.get(f"{red}?{query}")
    assert (response.status_code, f"{query.partition('=')[0]}: " in response.text) == (422, True)


def sweep_run(server, passes, **dims):
    points = [dict(zip(dims, sizes, strict=True)) for sizes in product(*dims.values())]
    cases = [{**point("wide", None, **x), "status": "passed" if passes(**x) else "failed"} for x in points]
    return f"{server.url}/runs/{server.submit(*cases, project='run-page-wide')}"


def passing_cells(page):
    return page.locator("#sweeps .usage-passed a").evaluate_all("links => links.map(link => link.title)")


@pytest.mark.parametrize(("rows", "columns"), [((1, 2), range(16, 96)), ((1,), range(16, 600))])
def test_a_dense_sweep_shows_each_passing_point(server, page, rows, columns):
    page.goto(sweep_run(server, lambda **x: x["N"] % 16 == 0, M=rows, N=columns))
    wanted = {f"wide[M={m},N={n}]: passed " for m in rows for n in columns[::16]}
    assert set(passing_cells(page)) == wanted
    expect(page.locator("#sweeps a[title]")).to_have_count(len(rows) * len(columns))


def test_a_cell_that_folds_passes_with_failures_is_not_solid(server, page):
    address = sweep_run(server, lambda **x: x["K"] == x["N"] == 2, K=(1, 2), M=(1, 2), N=range(20))
    page.goto(f"{address}?sweep=wide&x=N&y=M")
    expect(page.locator(".mixed a")).to_have_count(2)
    expect(page.locator(".mixed a").first).to_have_attribute(
        "title", re.compile("N=2].*1 failing, 1 passing")
    )
    expect(page.locator(".mixed").first).to_have_css("background-image", re.compile("gradient"))
    assert_usable(page)


def test_a_huge_sweep_comes_in_parts_and_opens_on_its_failure(server, page):
    page.goto(sweep_run(server, lambda **x: (x["M"], x["N"]) != (2, 1277), M=(1, 2), N=range(1300)))
    expect(page.locator(".grid .usage-failed a")).to_have_attribute("title", re.compile(r"M=2,N=1277"))
    last = passing_cells(page)
    page.get_by_label("Part 2 of 2").select_option(label="N 0 to 1247: 0 failing")
    page.get_by_role("button", name="Show").click()
    page.wait_for_url("**part=1*")
    first = passing_cells(page)
    assert len(first) <= CELLS_SHOWN
    assert len({*first, *last}) == len(first + last) == 2599


@pytest.mark.parametrize("cached", [True, False])
def test_after_back_the_controls_agree_with_the_list(red, browser, chromium, cached):
    # Playwright turns off the cache of whole pages that people's browsers have, and the shell leaves it off.
    own = browser.browser_type.launch(
        executable_path=chromium,
        args=["--enable-bfcache"] * cached,
        ignore_default_args=["--disable-back-forward-cache"] * cached,
    )
    with closing(own):
        page = own.new_page()
        page.goto(f"{red}?q=gemm")
        page.evaluate("window.marker = true")
        page.get_by_label("Rows").select_option("M")
        page.get_by_label("Search").fill("old")
        page.get_by_label("Status").select_option("failed")
        page.get_by_role("button", name="Filter").click()
        page.wait_for_url("**status=failed*")
        page.evaluate("setTimeout(() => history.back())")
        state = """() => location.search === "?q=gemm" && document.readyState === "complete" && [
            ...["q", "status", "y"].map(name => document.querySelector(`label [name=${name}]`).value),
            Boolean(window.marker),
        ]"""
        wait_for(lambda: evaluated(page, state) == ["gemm", "", "K", cached], "the controls", timeout=20)


def evaluated(page, script):
    """Playwright's own waiting does not follow a page that comes out of the cache."""
    with suppress(PlaywrightError):
        return page.evaluate(script)


def test_an_unchecked_result_says_why_everywhere(server, page, tmp_path):
    (tmp_path / "suite.toml").write_text(UNCHECKED)
    junit, summary = tmp_path / "junit.xml", tmp_path / "summary.md"
    command = ("run", tmp_path / "suite.toml", "--no-detect", "--junit", junit)
    done = run_command(
        *command, "--server", server.url, "--data", server.data, env={"GITHUB_STEP_SUMMARY": str(summary)}
    )
    assert done.returncode == 2, done.stderr
    page.goto(re.search(r"http\S+/runs/\d+", done.stderr)[0])
    assert "No verdict: 1 case could not have failed." in page.locator("#gate").inner_text()
    messages = " ".join(each.get("message", "") for each in ElementTree.parse(junit).iter())
    for text in (page.locator("#results").inner_text(), messages, summary.read_text()):
        assert re.search("An all-zero output would pass too.*declare a wider accumulator", text)
        assert "No element was judged: the rule is none." in text


def test_a_large_runs_page_follows_acknowledgements_and_a_late_baseline(server):
    cases = [{"name": f"k{n}", "status": "passed" if n else "failed"} for n in range(MIN_RESULTS_CACHED)]
    labels = {"project": "run-page-kept", "branch": "main"}
    run = server.submit(*cases, commit="b", ancestors=["a"], **labels)

    def says(words):
        return words in server.api.get(f"{server.url}/runs/{run}").text

    assert says("1 new failure.")
    failure = server.get(f"/runs/{run}/results", limit=1)["items"][0]["id"]
    mark = server.api.post(
        f"/results/{failure}/acknowledgements", json={"kind": "known_failure", "note": "Ours"}
    )
    assert says("No new failure.")
    assert says("1 known")
    server.api.delete(f"/acknowledgements/{mark.json()['id']}")
    assert says("1 new failure.")
    server.submit(cases[0], commit="a", **labels)
    assert says("No new failure.")
    assert says("still failing")


def test_one_compile_error_is_one_problem(server, page):
    cases = [add_case(name, dims={"M": 2, "N": [1, 2]}, after=f"{name};") for name in ("oops", "typo")]
    run = server.submit(*cases, project="run-page-errors")
    server.results(run)
    page.goto(f"{server.url}/runs/{run}")
    expect(page.locator(".problem .gist a")).to_have_text([re.compile("oops"), re.compile("typo")])
    page.get_by_role("link", name="2 results").last.click()
    page.wait_for_url("**problem=*")
    assert names(page) == ["typo[N=1]", "typo[N=2]"]


def test_progress_disturbs_nobody_and_the_run_is_cancelled_and_rerun(server, signed_in, tmp_path):
    page, project = signed_in, "run-page-live"
    server.submit({"name": "mended", "status": "failed"}, project=project, commit="a", branch="main")
    wait = f'while (access(N == 1 ? "{tmp_path}/first" : "{tmp_path}/second", F_OK)) usleep(10000);'
    held = add_case(dims={"M": 2, "N": [1, 2]}, before=wait, after="out[0] = 9;", timeout_s=300)
    labels = {"project": project, "commit": "b", "ancestors": ["a"]}
    run = server.submit(held, {"name": "mended", "status": "passed"}, **labels)
    page.goto(f"{server.url}/runs/{run}")
    page.get_by_text("1 fixed").click()
    page.keyboard.press("/")
    page.keyboard.type("half a wo")
    (tmp_path / "first").touch()
    expect(page.locator(".problem")).to_contain_text("add[N=1]", timeout=60_000)
    page.keyboard.type("rd")
    expect(page.get_by_label("Search")).to_have_value("half a word")
    expect(page.locator("#changes-fixed li")).to_be_visible()

    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#results .status")).to_have_text(["failed", "cancelled", "passed"])
    (tmp_path / "second").touch()
    rerun = page.get_by_role("button", name="Rerun the 2 judged here")
    rerun.evaluate("button => fetch(button.form.action, {method: 'POST'}).then(() => {})")
    rerun.click()
    expect(page.locator("#facts")).to_contain_text(f"repeats 2 of the 3 results of run {run}")
    expect(page.locator("h1 .status")).to_have_text("failed", timeout=60_000)
    assert len(server.get("/runs", project=project)["items"]) == 3


@pytest.mark.parametrize(
    ("failing", "tried", "phrase"),
    [
        ({17, 31, 33}, SIZES, "N not a multiple of 16"),
        ({17, 31, 33}, (1, *SIZES), "N above 16 and not a multiple of it"),
        ({17, 33, 48}, SIZES, "N = 17, 33, 48"),
        ({32, 33, 48}, SIZES, "N ≥ 32"),
        (set(range(9)) - {5}, range(9), "N ≠ 5"),
        ({"a", 1, 2}, ("a", "b", 1, 2), "N = 1, 2, a"),
    ],
)
def test_a_rule_is_named_only_where_it_holds(failing, tried, phrase):
    assert describe_values("N", failing, tried) == phrase


def test_released_failures_get_their_cause(tmp_path):
    service = Service(Settings(data=tmp_path))
    with service.database.engine.begin() as connection:
        write_release(connection, "0001")
        connection.execute(sa.text("UPDATE results SET report = :it WHERE id = 2"), {"it": json.dumps(TAIL)})
    service.prepare()
    with service.database.engine.connect() as connection:
        rows = connection.execute(sa.text("SELECT cause, headline FROM results ORDER BY id")).all()
    assert rows == [(None, None), ("tail", TAIL["findings"][0]["message"]), (None, None)]


def test_a_graphs_cause_is_that_of_its_first_failing_part():
    graph = {**SCALED, "shows": "b", "parts": {"a": GOOD, "b": SCALED, "c": TAIL}}
    further_output = {**GOOD, "passed": False, "status": "failed", "parts": {"mean": TAIL}}
    assert [cause_columns(each)["cause"] for each in (graph, further_output, GOOD)] == [
        "scaled",
        "tail",
        None,
    ]
