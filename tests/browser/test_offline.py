"""`ulpwatch compare --html`."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.pages import MARKUP, assert_usable
from tests.server import ulpwatch
from ulpwatch.file_comparison import compare_by_name
from ulpwatch.html import report_page
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.files import open_file
from ulpwatch.tensors.pairing import FilePair

EXPECTED = np.linspace(1, 2, 33 * 47, dtype=np.float32).reshape(33, 47)
ACTUAL = EXPECTED.copy()
ACTUAL[3, 46], ACTUAL[20, 1] = 7.25, 3.125


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "out.npy", ACTUAL)
    np.save(tmp_path / "ref.npy", EXPECTED)
    np.savez(tmp_path / "out.npz", good=EXPECTED, bad=ACTUAL, **{MARKUP: ACTUAL})
    np.savez(tmp_path / "ref.npz", good=EXPECTED, bad=EXPECTED, lost=EXPECTED, **{MARKUP: EXPECTED})
    return tmp_path


def open_alone(page, path):
    """Returns the list of all else that the page asks for."""
    asked = []
    page.on("request", lambda request: request.url.startswith("data:") or asked.append(request.url))
    page.context.set_offline(True)
    page.goto(path.as_uri())
    asked.remove(path.as_uri())
    return asked


def test_the_page_opens_offline_and_the_command_says_the_same(folder, page):
    plain = ulpwatch("compare", "out.npy", "ref.npy", cwd=folder)
    paged = ulpwatch("compare", "out.npy", "ref.npy", "--html", "r.html", cwd=folder)
    assert (paged.returncode, paged.stdout, paged.stderr) == (1, plain.stdout, plain.stderr)
    asked = open_alone(page, folder / "r.html")
    expect(page.locator("h1")).to_have_text("out.npy against ref.npy failed")
    expect(page.locator(".explorer-readout")).to_contain_text("7.25")
    page.get_by_role("link", name="[20, 1]").click()
    expect(page.locator(".explorer-readout")).to_contain_text("3.125")
    assert_usable(page)
    assert asked == []


def test_many_tensors_get_a_table_and_a_report_for_each_failure(folder, page):
    assert ulpwatch("compare", "out.npz", "ref.npz", "--html", "r.html", cwd=folder).returncode == 1
    asked = open_alone(page, folder / "r.html")
    statuses = page.get_by_role("region", name="Tensors").locator(".status")
    expect(statuses).to_have_text(["failed", "failed", "error", "passed"])
    expect(page.locator("article > h2")).to_have_text(["bad", MARKUP])
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("article:target .verdict")).to_contain_text("is 7.25")
    assert_usable(page)
    assert asked == []


def test_reports_stop_at_the_budget_and_the_page_says_so(folder, monkeypatch):
    monkeypatch.setattr(report_page, "MAX_REPORTS_BYTES", 1)
    files = FilePair(*(open_file(folder / name, StatedType(), name) for name in ("out.npz", "ref.npz")))
    text = report_page.render_offline_page(files, None, compare_by_name(files, None))
    assert (text.count("<article"), "the first 1 of 2 failures" in text) == (1, True)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("no/r.html", "cannot write no/r.html"),
        (".", "cannot write ."),
        ("ref.npy", "ref.npy is one of the files"),
    ],
)
def test_a_bad_path_is_refused_before_the_files_are_read(folder, path, message):
    done = ulpwatch("compare", "absent.npy", "ref.npy", "--html", path, cwd=folder)
    assert (done.returncode, done.stdout, f"--html: {message}" in done.stderr) == (2, "", True)
    assert np.array_equal(np.load(folder / "ref.npy"), EXPECTED)


def test_a_refused_comparison_leaves_the_path_as_it_was(folder):
    (folder / "old.html").write_text("old")
    for name in ("old.html", "new.html"):
        assert ulpwatch("compare", "absent.npy", "ref.npy", "--html", name, cwd=folder).returncode == 2
    assert [(path.name, path.read_text()) for path in folder.glob("*.html")] == [("old.html", "old")]


def test_a_tensor_with_no_verdict_does_not_read_as_a_pass(tmp_path):
    np.savez(tmp_path / "both.npz", full=EXPECTED, empty=EXPECTED[:0])
    files = FilePair(*[open_file(tmp_path / "both.npz", StatedType(), "both.npz")] * 2)
    text = report_page.render_offline_page(files, None, compare_by_name(files, None))
    assert ("<p>No element was judged." in text, "allclose passes" in text) == (True, False)
