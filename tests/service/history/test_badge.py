from xml.etree import ElementTree

import pytest

from tests.service.history.projects import failed, only, passed
from ulpwatch_server.projects.api import draw_badge


def words(picture):
    return [text.text for text in ElementTree.fromstring(picture).iterfind(".//{*}text")]


def colour(status):
    return ElementTree.fromstring(draw_badge("x", status)).findall(".//{*}rect")[-1].get("fill")


def test_the_badge_follows_the_branch_and_the_device(watched):
    address = f"/projects/{watched.name}/badge.svg"

    def badge(**query):
        response = watched.api.get(address, params=query).raise_for_status()
        assert response.headers["content-type"] == "image/svg+xml"
        assert "no-cache" in response.headers["cache-control"]
        return words(response.text)

    watched.run("a", passed(), device="<gpu>")
    watched.run("b a", failed(), branch="topic", device="<gpu>")
    assert badge() == ["ulpwatch", "passed"]
    assert badge(branch="topic") == ["ulpwatch", "failed"]
    assert badge(device="<gpu>") == ["<gpu>", "passed"]
    assert badge(branch="unheard-of") == ["ulpwatch", "no runs"]
    assert badge(device="tpu") == ["tpu", "no runs"]
    assert watched.api.get("/projects/no-badge/badge.svg").status_code == 404
    assert watched.api.get(address, params={"device": "a\0"}).status_code == 422


def test_a_quick_devices_pass_hides_no_failure_of_a_slow_one(watched, monkeypatch):
    monkeypatch.setattr("ulpwatch_server.history.state.REVISIONS_READ", 2)
    watched.run("a", failed(), device="gpu")
    watched.run("b a", device="cpu")
    assert watched.badge() == "failed"
    watched.run("c b", device="cpu")
    assert watched.badge() == "passed"


def test_a_waiting_rerun_hides_no_failure(watched):
    watched.chain(passed(), only("queued"))
    assert watched.badge() == "passed"
    watched.run("c2", k=failed(), other=only("running"))
    assert watched.badge() == "failed"


@pytest.mark.parametrize("status", ["failed", "error", "queued", "running", "cancelled", None])
def test_nothing_else_looks_like_a_pass(status):
    assert words(draw_badge("ulpwatch", status)) == ["ulpwatch", status or "no runs"]
    assert colour(status) != colour("passed")
