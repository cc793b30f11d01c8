"""The front page and a project's page."""

import math

import pytest
from playwright.sync_api import expect
from sqlalchemy import event

from tests.pages import MARKUP, assert_usable
from tests.service.history.projects import Watched, erred, failed, only, passed
from ulpwatch_server.projects.recent_changes import RECENT_REVISIONS
from ulpwatch_server.runs.sweeps import usage_class, usage_figure


@pytest.fixture(scope="module")
def reader(browser):
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        yield context.new_page()


class Shown(Watched):
    """Its page is read in Chromium with JavaScript off."""

    def open(self, **query):
        response = self.api.get(f"http://testserver/projects/{self.name}", params=query)
        assert response.status_code == 200, response.text
        self.page.set_content(response.text.partition("</head>")[2])
        return self.page

    def texts(self, selector, **query):
        return [" ".join(text.split()) for text in self.open(**query).locator(selector).all_inner_texts()]

    def verdict(self, **query):
        return self.texts(".verdict p", **query)[0]

    def events(self, **query):
        return [text.partition(" · run")[0] for text in self.texts(".event > p", **query)]

    def at(self, number, **results):
        return self.run(" ".join(f"c{n}" for n in range(number, 0, -1)), **results)


@pytest.fixture
def project(idle_api, reader):
    shown = Shown(idle_api)
    shown.page = reader
    return shown


@pytest.mark.parametrize(
    ("status", "share", "level", "figure"),
    [
        ("passed", 0.0, "0", "0"),
        ("passed", 0.004, "0", "<0.01"),
        ("passed", 0.29, "2", "0.29"),
        ("passed", 0.9999, "4", "0.99"),
        ("passed", None, "passed", ""),
        ("failed", 1.0001, "failed", "1.01"),
        ("failed", 0.2, "failed", "0.20"),
        ("failed", 3e7, "failed", "3e7"),
        ("failed", math.inf, "failed", "∞"),
        ("cancelled", None, "none", ""),
    ],
)
def test_the_scale_never_shows_a_failure_as_a_pass(status, share, level, figure):
    assert (usage_class(status, share), usage_figure(share)) == (f"usage usage-{level}", figure)


@pytest.mark.parametrize(
    ("other", "sentence"),
    [
        (passed(), "is healthy at c1: 2 cases passed."),
        (only("unsupported"), "is healthy at c1: 1 case passed, and 1 unsupported or unchecked."),
        (failed(), "is failing at c1: 1 of 2 cases fails, none of them known."),
        (erred("crash"), "is failing at c1: 1 of 2 cases fails, none of them known."),
        (only("queued"), "is still being tested at c1: 1 of 2 cases to finish, and no failure so far."),
        (only("cancelled"), "has no verdict at c1: 1 of 2 cases did not run to the end."),
        (erred("infrastructure"), "has no verdict at c1: 1 of 2 cases did not run to the end."),
    ],
)
def test_only_a_finished_pass_is_healthy(project, other, sentence):
    project.at(1, k=passed(), other=other)
    assert project.verdict() == f"main {sentence}"


def test_a_rerun_hides_no_failure_and_a_known_one_is_listed(project):
    first = project.at(1, k=failed())
    project.at(1, k=passed())
    project.acknowledge(first, note=MARKUP)
    assert project.verdict() == "main is failing at c1: 1 of 1 case fails, 1 of them known."
    assert MARKUP in project.texts("[aria-label='Known failures'] li")[0]
    assert MARKUP in project.texts(".event li")[0]


def test_a_silent_device_or_suite_is_awaited_and_a_removed_case_is_forgotten(project):
    project.at(1, k=passed(), removed=passed())
    project.at(1, nightly=passed())
    project.at(1, device="gpu", k=passed())
    project.at(2, k=passed())
    assert project.verdict() == "main is partly tested at c2: 1 case passed, and 2 have not reported."
    for number in range(3, RECENT_REVISIONS + 3):
        project.at(number, k=passed())
    assert project.verdict().endswith("1 case passed, and 2 have not reported.")
    project.at(1, device="gpu", k=failed())
    sentence, _, behind, _ = project.texts(".verdict p")
    assert sentence.endswith("1 of 3 cases fails (1 not rerun there), none of them known.")
    assert behind.startswith("gpu: 1 case not reported since c1, where 1 failed.")


@pytest.mark.parametrize(
    ("later", "sentence"),
    [
        (["a", "b", "renamed"], "is healthy at c2: 3 cases passed."),
        (["a", "b"], "is failing at c2: 1 of 3 cases fails (1 not rerun there), none of them known."),
        (["a", "x", "y"], "is failing at c2: 1 of 4 cases fails (1 not rerun there), none of them known."),
    ],
)
def test_without_a_suites_name_only_a_whole_run_retires_a_failure(project, later, sentence):
    project.at(1, a=passed(), b=passed(), old=failed())
    project.at(2, **dict.fromkeys(later, passed()))
    assert project.verdict() == f"main {sentence}"


@pytest.mark.parametrize("number", [1, 2])
def test_a_case_that_loses_its_verdict_is_not_healthy_at_that_commit_or_a_later_one(project, number):
    project.at(1, k=passed(), lost=passed(), never=only("unsupported"))
    project.at(number, k=passed(), lost=only("unsupported"), never=only("unsupported"))
    assert (
        project.verdict()
        == f"main is partly tested at c{number}: 1 case passed, and 1 is no longer verified."
    )


def test_a_failure_that_grows_far_worse_is_an_event(project):
    project.chain(passed(), failed(), failed(0.6), failed(50.0))
    assert project.events() == ["1 broke in a new way at c4 · since c3", "1 broke at c2 · last good c1"]


def test_many_breaks_are_one_line_with_the_commits_to_bisect(project):
    names = [f"k{number}" for number in range(40)]
    for number, result in [(1, passed()), (4, failed()), (5, failed()), (6, passed())]:
        project.at(number, steady=passed(), **dict.fromkeys(names, result))
    assert project.events() == [
        "40 fixed at c6 · last bad c5",
        "40 broke at or before c4 · last good c1 · untested c3, c2 · all passing now",
    ]


def test_a_break_that_is_being_tested_again_is_not_yet_over(project):
    project.chain(passed(), failed(), only("queued"))
    assert project.events() == ["1 broke at c2 · last good c1"]


def test_a_drift_is_told_once_and_a_looser_check_is_no_fix(project):
    project.chain(passed(), passed(), passed(3e-6), passed(3e-6), failed(), passed(3e-6, checks="looser"))
    assert project.events() == [
        "1 redefined at c6 · last bad c5",
        "1 broke at c5 · last good c4 · all passing now",
        "1 drifted at c3 · last good c2",
    ]


def test_a_job_that_skips_commits_is_compared_with_its_own_last(project):
    project.at(1, device="gpu", old=failed(), breaks=passed(), heals=failed(), drifts=passed())
    last = RECENT_REVISIONS + 4
    for number in range(1, last + 1):
        project.at(number, k=failed() if number > 1 else passed())
    project.at(
        last, device="gpu", old=failed(), breaks=failed(), heals=passed(), drifts=passed(1e-5), new=failed()
    )
    assert project.texts(".event li a:first-child") == ["new", "breaks", "drifts", "heals"]
    assert project.events()[:2] == [
        "1 new and failing at c14",
        "1 broke at or before c14 · last good c1 · untested c13, c12, c11 and 9 more",
    ]


@pytest.mark.parametrize("branch", [None, "dev"])
def test_runs_without_commits_follow_one_another(project, branch):
    good, bad = project.run(branch=branch), project.run(result=failed(), branch=branch)
    assert project.verdict().startswith(f"{branch or project.name} is failing in run {bad}:")
    assert project.events() == [f"1 broke in run {bad} · last good run {good}"]


def test_a_later_run_without_a_commit_is_mentioned(project):
    project.chain(passed())
    run = project.run(result=failed())
    assert project.texts(".verdict p")[-1].endswith(f"is not counted: run {run} failed")


def test_a_pull_request_changes_only_its_own_branch(project):
    project.chain(passed())
    project.run("p1 c1", failed(), branch="fast", labels={"pull_request": 7})
    assert project.verdict() == "main is healthy at c1: 1 case passed."
    assert "fast pull request 7" in project.texts("#runs tbody tr")[0]
    assert project.events(branch="fast") == ["1 broke at p1 · last good c1"]
    assert project.verdict(branch="other") == "Nothing has been tested on other."


def test_the_list_calls_a_project_untested_if_only_other_branches_have_runs(project):
    project.run("p1 c1", branch="fast", labels={"default_branch": "main"})
    # Other tests' projects may fill the first pages.
    pages = (project.api.get(f"http://testserver/?page={number}").text for number in range(1, 100))
    listing = next(text for text in pages if f">{project.name}</a>" in text)
    project.page.set_content(listing.partition("</head>")[2])
    item = project.page.locator(".projects li", has=project.page.get_by_text(project.name, exact=True))
    expect(item.locator("> .status")).to_have_text("untested")
    expect(item).to_contain_text("Nothing has been tested on main.")


def test_a_cell_shows_the_worst_of_its_cases(project):
    def used(result, share, op):
        return {**result, "tolerance_used": share, "op": op}

    cases = {
        "a": used(passed(), 0.1, "exp"),
        "b": used(passed(), 0.9, "exp"),
        "c": used(passed(), 0.9, "sum"),
    }
    run = project.at(1, **cases, stray_write=used(failed(), 0.2, "sum"), no_op=only("unsupported"))
    assert project.texts(".matrix tbody tr") == ["sum failed", "exp 0.90", "no_op unsupported"]
    link = project.page.locator(".usage-4 a").get_attribute("href")
    assert link.startswith(f"/runs/{run}?op=exp&dtype=float")


def test_the_matrix_and_the_runs_are_bounded_and_keep_the_worst(project):
    project.at(1, device="z", **{f"k{number}": passed() for number in range(35)}, last=failed())
    for number in range(16):
        project.at(1, device=f"d{number}", k0=passed())
    rows = project.texts(".matrix tbody tr")
    assert (len(rows), rows[0]) == (30, "last failed")
    assert len(project.texts(".matrix [scope=colgroup]")) == 14
    assert len(project.texts(".matrix tbody tr", ops=2)) == 6
    assert project.texts(".matrix [scope=colgroup]", device="d15") == ["d15"]
    cursor = project.page.get_by_role("link", name="Older runs").get_attribute("href").split("cursor=")[1]
    assert len(project.texts("#runs tbody tr", cursor=cursor.removesuffix("#runs"))) == 2


def test_the_queries_do_not_grow_with_commits_or_failures(project):
    def queries():
        statements, engine = [], project.service.database.engine
        event.listen(engine, "before_cursor_execute", note := lambda *call: statements.append(call[2]))
        project.open()
        event.remove(engine, "before_cursor_execute", note)
        return len(statements)

    project.chain(*[passed()] * RECENT_REVISIONS, passed(), failed())
    few = queries()
    for number in range(RECENT_REVISIONS + 3, RECENT_REVISIONS + 16):
        project.at(number, **dict.fromkeys("kabcdefg", failed() if number % 2 else passed()))
    assert queries() == few


def test_a_failure_is_listed_with_its_diagnosis(project):
    project.at(1, tail={"status": "failed", "headline": f"The last column is wrong. {MARKUP}"})
    assert project.texts('[aria-label="Failing now"] .remark') == [f"The last column is wrong. {MARKUP}"]


@pytest.mark.parametrize("query", ["ops=0", "cursor=x", "branch=%00", "limit=501"])
def test_a_bad_address_is_refused(project, query):
    project.run()
    assert project.api.get(f"http://testserver/projects/{project.name}?{query}").is_client_error


def test_the_demo_leads_from_a_red_project_to_its_run_and_its_changes(server, page):
    for run in server.get("/runs", project="demo")["items"]:
        server.results(run["id"])
    page.goto(server.url)
    assert_usable(page)
    row = page.get_by_role("listitem").filter(has=page.get_by_role("link", name="demo", exact=True))
    expect(row.get_by_role("link", name="Open the failing run")).to_have_attribute(
        "href", f"/runs/{server.demo_run}"
    )
    row.get_by_role("link", name="demo", exact=True).click()
    expect(page.locator(".verdict")).to_contain_text(
        "c-debug: 1 case not reported since demo-6, where 1 failed"
    )
    expect(page.locator(".event", has_text="broke")).to_contain_text("last good demo-4 · untested demo-5")
    assert_usable(page)
    page.locator(".matrix .usage-failed a").first.click()
    expect(page.locator("main")).to_contain_text("bug-")


def test_the_branch_chooser_needs_no_script_and_markup_stays_text(server, browser):
    for branch, status in [("main", "passed"), (MARKUP, "failed")]:
        case = {"name": MARKUP, "status": status}
        server.submit(case, project="chooser", branch=branch, commit=branch, device=MARKUP)
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{server.url}/projects/chooser")
        page.get_by_label("Branch").select_option(MARKUP)
        page.get_by_role("button", name="Show branch").click()
        expect(page.locator(".verdict")).to_contain_text(f"{MARKUP} is failing")
        assert page.locator("main img").count() == 0
        badge = page.locator(".badge pre").inner_text().split("(")[1].partition(")")[0]
        assert "ulpwatch: failed" in server.api.get(badge).text


def test_long_names_fit_a_phone(server, page):
    long = "w" * 200
    cases = [{"name": long + status, "status": status} for status in ("failed", "passed", "unsupported")]
    server.submit(*cases, project="long" * 25, branch=long, commit=long, device=long)
    server.submit(cases[1], project="long" * 25, branch="other")
    page.goto(f"{server.url}/projects/{'long' * 25}")
    expect(page.locator(".verdict")).to_contain_text("1 of 3 cases fails")
    assert_usable(page)
