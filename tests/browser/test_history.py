"""The history page, and the comparison of two runs."""

import csv
import io
import math
import re
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.pages import MARKUP, assert_usable
from tests.service.history.conftest import watched  # noqa: F401
from tests.service.history.projects import erred, failed, only, passed
from ulpwatch_server.history.chart import limits_of
from ulpwatch_server.history.pages import COMMITS_SHOWN, bisect_command
from ulpwatch_server.history.timeline import Blame

PROJECT = "history-pages"
NAME = f"=sum {MARKUP}"


@pytest.fixture(scope="module")
def story(server):
    """Errors against a limit of 0.01. The GPU drifts at c3, and breaks at c4, which is untested, or c5."""

    def run(number, device, error):
        case = {
            "name": NAME,
            "actual": {"values": [1.0, error]},
            "expected": {"values": [1.0, 0.0]},
            "checks": [{"rule": "allclose", "rtol": 0, "atol": 0.01}],
        }
        commit, *ancestors = (f"c{n}" for n in range(number, 0, -1))
        labels = {"commit": commit, "ancestors": ancestors, "branch": "main", "device": device}
        return server.submit(case, project=PROJECT, **labels)

    errors = {"cpu": {1: 0.0, 2: 0.0, 6: 0.0}, "gpu": {1: 1e-5, 2: 1e-5, 3: 1e-3, 5: 0.1, 6: 1.0}}
    runs = {(device, n): run(n, device, error) for device in errors for n, error in errors[device].items()}
    runs["rerun", 6] = run(6, "gpu", 1e-3)
    results = {key: server.results(run_id)[NAME]["id"] for key, run_id in runs.items()}
    url = f"{server.url}/projects/{PROJECT}/history?{urlencode({'case': NAME})}"
    return SimpleNamespace(runs=runs, results=results, url=url)


@pytest.fixture
def project(watched):  # noqa: F811
    """With no worker, so that a test decides what each result is."""
    watched.page = lambda path, **query: watched.api.get(f"http://testserver{path}", params=query)
    watched.history_page = lambda **query: watched.page(f"/projects/{watched.name}/history", **query)
    return watched


def point(page, result_id):
    return page.locator(f".chart a[href='/results/{result_id}']")


def height(page, result_id):
    return float(point(page, result_id).locator("svg").get_attribute("y"))


def words(response):
    return " ".join(re.sub(r"<[^>]*>", "", response.text).split())


def test_the_chart_puts_each_result_in_its_place_against_the_limit(page, story):
    for metric in ("tolerance_used", "max_abs"):
        page.goto(f"{story.url}&metric={metric}")
        limit = float(page.locator(".chart line.limit").get_attribute("y1"))
        decade = height(page, story.results["gpu", 5]) - height(page, story.results["gpu", 6])
        assert decade > 0
        decades = [(limit - height(page, story.results["gpu", n])) / decade for n in (1, 3, 5, 6)]
        assert decades == pytest.approx([-3, -1, 1, 2], abs=0.01)
    assert height(page, story.results["cpu", 1]) == float(page.locator(".band").get_attribute("y1"))
    assert page.locator(".chart a").count() == len(story.results)
    assert page.locator(".chart .gap").count() == 1
    assert page.locator(".chart .stroke.dashed").count() == 2
    page.goto(f"{story.url}&metric=rmse")
    assert page.locator(".chart .limit").count() == 0


def test_the_history_names_the_break_and_each_point_leads_to_its_result(server, page, story):
    page.goto(story.url)
    expect(page.locator("h1")).to_have_text(NAME)
    blame = page.locator(".blame")
    expect(blame).to_contain_text("Fails on gpu since c5; it last passed at c3, with 1 untested commit")
    expect(blame).to_contain_text("instead: c4")
    expect(blame).to_contain_text("ulpwatch bisect SUITE --good=c3 --bad=c5")
    expect(point(page, story.results["gpu", 3])).to_have_class("point passed drift")
    expect(point(page, story.results["rerun", 6])).to_have_class("point passed rerun")
    expect(point(page, story.results["gpu", 5])).to_contain_text("Max abs error 0.1")
    assert_usable(page)
    point(page, story.results["gpu", 5]).locator(".shape").click()
    expect(page).to_have_url(f"{server.url}/results/{story.results['gpu', 5]}")


def test_without_javascript_a_search_leads_to_a_history_and_on_to_a_comparison(server, browser, story):
    good, bad = story.runs["gpu", 3], story.runs["gpu", 5]
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{server.url}/projects/{PROJECT}/history")
        page.get_by_label("Words in the name").fill("IMG sum")
        page.keyboard.press("Enter")
        page.wait_for_url("**/history?q=*")
        page.get_by_role("link", name=NAME).click()
        page.get_by_label("Device").select_option("gpu")
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".legend b")).to_have_text(["gpu"])
        page.get_by_label(f"Compare from run {good}", exact=True).check()
        page.get_by_label(f"Compare to run {bad}", exact=True).check()
        page.get_by_role("button", name="Compare the picked runs").click()
        expect(page).to_have_url(f"{server.url}/runs/{bad}/compare?with={good}")
        expect(page.locator("#new_failures td.ratio")).to_have_text("\N{MULTIPLICATION SIGN}100")
        page.get_by_role("link", name="Swap").click()
        expect(page.locator("#fixed td.ratio")).to_have_text("\N{MULTIPLICATION SIGN}0.01")


def test_runs_on_different_devices_are_matched_by_name(server, page, story):
    gpu, cpu = story.runs["gpu", 6], story.runs["cpu", 6]
    page.goto(f"{server.url}/runs/{gpu}/compare?with={cpu}")
    failing = page.locator("#new_failures")
    expect(failing).to_contain_text(f"Failing only in run {gpu}")
    expect(failing).to_contain_text("cpu → gpu")
    expect(failing.locator(".name a")).to_have_text(NAME)
    expect(failing.get_by_alt_text("Heatmap")).to_have_count(2)
    assert_usable(page)
    page.goto(f"{server.url}/projects/{PROJECT}/history")
    assert_usable(page)


def test_downloads_hold_every_device_under_a_safe_name(server, story):
    answer = server.api.get(story.url.replace("history?", "history.csv?"))
    assert re.fullmatch(r'attachment; filename="[\w-]+\.csv"', answer.headers["Content-Disposition"])
    rows = list(csv.DictReader(io.StringIO(answer.text)))
    assert [row["device"] for row in rows] == ["cpu"] * 3 + ["gpu"] * 5
    assert {row["case"] for row in rows} == {f"'{NAME}"}
    histories = server.api.get(story.url.replace("history?", "history.json?")).json()
    assert histories[1] == server.get(f"/projects/{PROJECT}/history", case=NAME, device="gpu")


def test_paging_shows_each_commit_once_though_devices_test_different_ones(project):
    count = COMMITS_SHOWN + 4
    for n in range(1, count + 1):
        if n != 4:
            project.run(f"c{n} c{n - 1} c{n - 2}".replace("c-1", ""), device="ab"[n % 2])
    first = project.history_page(case="k")
    second = project.history_page(case="k", cursor=re.search(r"cursor=(\d+)", first.text)[1])
    listed = re.findall(r'<td><code title="c(\d+)"', first.text + second.text)
    assert list(map(int, listed)) == [n for n in range(count, 0, -1) if n != 4]
    assert "untested commit" not in words(first)
    assert "1 untested commit" in words(second)
    assert "Older commits" not in second.text


@pytest.mark.parametrize("metric", ["tolerance_used", "MAX_ABS", "max_ulp"])
def test_every_kind_of_result_has_a_point(project, metric):
    kinds = [passed(0.0), passed(5e-324), failed(1.7e308), {**failed(), "max_abs": math.inf}, erred("crash")]
    kinds += map(only, ["queued", "unsupported", "cancelled", "failed"])
    project.chain(*kinds)
    text = project.history_page(case="k", metric=metric).text
    heights = re.findall(r'<svg x="[\d.]+%" y="([\d.]+)"', text)
    assert len(heights) == len(kinds)
    assert len(set(heights)) == (5 if metric == "MAX_ABS" else 1)


def test_a_device_of_another_branch_stays_out_of_the_default_one(project):
    project.run("c1", device="a")
    project.run("f1 c1", failed(), branch="topic", device="b")
    assert "Fails on" not in project.history_page(case="k").text
    assert "Fails on b since f1, and has never passed" in words(
        project.history_page(case="k", branch="topic")
    )
    assert "No commit of nowhere has a result" in words(project.history_page(case="k", branch="nowhere"))


def test_a_limit_is_drawn_only_where_a_check_gives_one():
    def allclose(rtol, atol):
        return {"rule": "allclose", "limit": 1, "params": {"rtol": rtol, "atol": atol}}

    assert limits_of([allclose(0.1, 0.2)]) == {"tolerance_used": 1}
    checks = [allclose(0, 0.2), allclose(0, 0.1), allclose(0.3, 0), {"rule": "ulp", "limit": 4, "params": {}}]
    assert limits_of(checks) == {"tolerance_used": 1, "max_abs": 0.1, "max_rel": 0.3, "max_ulp": 4}


def test_a_commit_stays_text_in_the_bisect_command():
    assert bisect_command(Blame("a; b", "$(c)")) == "git bisect start 'a; b' '$(c)'"
    assert bisect_command(Blame("--no-checkout", "c")) is None


def test_a_mistake_is_named(project):
    run = project.run("c1", **{"gemm[N=1]": passed(), "softmax": passed()})
    for typed, meant in [("GEMM", "gemm[N=1]"), ("sotfmax", "softmax")]:
        answer = project.history_page(case=typed)
        assert (answer.status_code, re.findall(r'class="name"><a[^>]*>([^<]*)', answer.text)) == (
            404,
            [meant],
        )
    assert "max_ulp" in words(project.history_page(case="softmax", metric="ulps"))
    assert "has not run on the device" in words(project.history_page(case="softmax", device="tpu"))
    assert project.history_page(case="softmax", cursor=10**9).status_code == 422
    assert "only run" in words(project.page(f"/runs/{run}/compare"))
    stranger = type(project)(project.api).run("c1")
    refusal = project.page(f"/runs/{run}/compare", **{"with": stranger})
    assert refusal.status_code == 422
    assert "Only runs of one project can be compared" in refusal.text


def test_a_comparison_defaults_to_the_baseline_and_pages_the_largest_moves_first(project):
    names = [f"k{n}" for n in range(60)]
    project.run("c1", **dict.fromkeys([*names, "gone", "same"], passed(1.0)))
    moves = {name: passed((n + 2.0) ** (-1) ** n) for n, name in enumerate(names)}
    run = project.run("c2 c1", **moves, same=passed(1.0), new=erred("compile"))
    overview = words(project.page(f"/runs/{run}/compare"))
    assert "the baseline" in overview
    assert (
        "New failures (1) Drifted (30) Error moved (60) Added (1) Gone or no longer verified (1)" in overview
    )
    pages = "".join(project.page(f"/runs/{run}/compare", show="moved", page=n).text for n in (1, 2))
    assert re.findall(r'title="Its history">([^<]*)', pages) == names[::-1]


@pytest.mark.parametrize(("device", "status"), [("a", "cancelled"), ("b", "unsupported")])
def test_a_case_that_only_one_run_judged_does_not_pass_for_unchanged(project, device, status):
    before, after = project.run("c1", device="a"), project.run("c2 c1", only(status), device=device)
    assert "A verdict in only one run (1)" in words(
        project.page(f"/runs/{after}/compare", **{"with": before})
    )
