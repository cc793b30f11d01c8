"""Signing in, error pages and the small pages."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.pages import assert_usable
from ulpwatch.html import rendering


@pytest.fixture
def visitor(server):
    with httpx.Client(base_url=server.url, headers={"Origin": server.url}, trust_env=False) as client:
        yield client


def test_signing_in_leads_back_to_the_page_and_signing_out_ends_it(server, page):
    page.goto(f"{server.url}/workers")
    page.get_by_role("link", name="Sign in").click()
    assert_usable(page)
    page.get_by_label("Token").fill(f" {server.token} ")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{server.url}/workers")
    (cookie,) = page.context.cookies()
    assert cookie["httpOnly"]
    assert server.token not in cookie["value"]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("link", name="Sign in")).to_be_visible()


def test_a_wrong_token_signs_nobody_in(visitor):
    refused = visitor.post("/signin", data={"token": "wröng"})
    assert (refused.status_code, dict(visitor.cookies)) == (403, {})
    assert "This token is not valid." in refused.text


@pytest.mark.parametrize("back", ["//other.example", "/\\other.example", "https://other.example", "/\t/x"])
def test_signing_in_never_leads_to_another_site(server, visitor, back):
    assert visitor.post("/signin", data={"token": server.token, "back": back}).headers["location"] == "/"


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_a_form_from_another_site_is_refused(server, visitor, headers):
    assert visitor.post("/signin", data={"token": server.token}, headers=headers).status_code == 403


def test_a_cookie_does_not_open_the_api(server, visitor):
    visitor.post("/signin", data={"token": server.token})
    assert visitor.post("/api/v1/runs", json={}).status_code == 401


@pytest.mark.parametrize("path", ["/nowhere", "/runs/999999", "/projects/nobody", "/runs/1?page=x"])
def test_an_error_is_a_page(visitor, path):
    response = visitor.get(path)
    assert response.is_client_error
    assert response.headers["content-type"].startswith("text/html")
    assert "default-src 'self'" in response.headers["content-security-policy"]


@pytest.mark.parametrize("path", ["/workers", "/docs"])
def test_the_small_pages_are_usable(server, page, path):
    page.goto(server.url + path)
    assert_usable(page)


@pytest.mark.parametrize(
    ("value", "text"),
    [(5.81, "5.81"), (209_812.0, "210,000"), (2.149e9, "2.15e9"), (-1.2e-6, "-1.2e-6"), (1e-100, "1e-100")],
)
def test_a_figure_has_no_padded_exponent(value, text):
    assert rendering._templates.from_string("{{ value | figure }}").render(value=value) == text
