"""A request that a proxy forwards to an open server is not local."""

import os

import httpx
import pytest

from tests.conftest import need
from tests.service.access.lab import visitor
from tests.services import Nginx, nginx_program

DIRECTIVES = {
    "bare": "",
    # What a bare `proxy_pass` sends from nginx 1.29.7 on.
    "keep-alive": 'proxy_http_version 1.1; proxy_set_header Connection "";',
    "headers": "proxy_http_version 1.1; proxy_set_header Host $host;"
    "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;",
}


@pytest.fixture(scope="module")
def nginx(server):
    need(nginx_program(), "a real proxy is put before the server: install the package nginx-light")
    with Nginx({name: f"proxy_pass {server.url}; {more}" for name, more in DIRECTIVES.items()}) as running:
        yield running


@pytest.mark.parametrize("setup", DIRECTIVES)
def test_behind_nginx_reading_needs_a_token(server, nginx, setup):
    if setup == "keep-alive" and os.geteuid():
        pytest.skip("only root can start nginx's worker as another user, as a system does")
    assert httpx.get(f"{server.url}/api/v1/runs/1", trust_env=False).status_code == 200
    with httpx.Client(base_url=nginx.urls[setup], trust_env=False) as client:
        for host in ("localhost", "ulpwatch.example"):
            client.headers["Host"] = host
            answers = [client.get(path).status_code for path in ("/api/v1/runs/1", "/metrics", "/runs/1")]
            assert answers == [401, 401, 303]
            for token, status in (("wrong", 401), (server.token, 200)):
                answer = client.get("/api/v1/runs/1", headers={"Authorization": f"Bearer {token}"})
                assert answer.status_code == status


@pytest.mark.parametrize(
    "header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP"]
)
def test_a_proxys_header_leaves_only_the_public_projects(lab, header):
    client = visitor(lab.apps["open"])
    assert client.get("/api/v1/projects/mine").status_code == 200
    client.headers[header] = "127.0.0.1"
    assert client.get("/api/v1/projects/mine").status_code == 401
    assert [project["name"] for project in client.get("/api/v1/projects").json()["items"]] == ["shown"]
