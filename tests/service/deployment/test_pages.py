"""One pass over the pages by HTTP, on each database."""

import html
import re

import pytest

from tests.conftest import STACKS


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


def test_every_kind_of_page_that_is_linked_answers(server):
    server.results(server.demo_run)
    waiting, kinds = ["/", "/projects/demo", "/metrics", "/healthz"], set()
    while waiting:
        address = waiting.pop()
        # The first of each kind stands for all: the same path but for its ids, with the same query keys.
        kind = re.sub(r"\d+|=[^&]*", "", address)
        if kind in kinds or re.match("/projects/(?!demo)|/static/", address):
            continue
        kinds.add(kind)
        response = server.api.get(server.url + address, follow_redirects=True)
        assert response.status_code == 200, address
        if response.headers["content-type"].startswith("text/html"):
            links = re.findall(r'(?:href|src)="(/[^"#]*)', response.text)
            waiting += [html.unescape(link) for link in reversed(links)]
    assert kinds >= {"/runs/", "/results/", "/projects/demo/history", "/workers", "/compare"}
