"""Where a sign-in is demanded, and which names a server answers to."""

import pytest

from tests.service.access.lab import visitor
from ulpwatch import InputError
from ulpwatch_server.auth import callers
from ulpwatch_server.main import create_app
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

LAB = {"allowed_hosts": "https://Lab.Example:8443/, 10.1.2.3"}


def serving(lab, listens_on, **settings):
    return create_app(Service(Settings(data=lab.service.settings.data, **settings)), listens_on)


@pytest.mark.parametrize(
    ("listens_on", "settings", "status", "answers_to"),
    [
        ("127.0.0.1", {}, 200, []),
        ("::1", {"allowed_hosts": "localhost,::1"}, 200, []),
        ("127.0.0.1", {"require_sign_in": True}, 401, ["lab.example", "10.1.2.3", "other.example"]),
        ("127.0.0.1", LAB, 401, ["lab.example", "10.1.2.3"]),
        ("0.0.0.0", {}, 401, ["lab.example", "10.1.2.3", "other.example"]),
        ("::", LAB, 401, ["lab.example", "10.1.2.3"]),
    ],
)
def test_the_address_and_the_settings_decide(lab, listens_on, settings, status, answers_to):
    client = visitor(serving(lab, listens_on, **settings), client=("127.0.0.1", 1))
    local = ["localhost", "127.0.0.1", "[::1]"]
    for name in [*local, "lab.example", "10.1.2.3", "other.example"]:
        for host in (name, f"{name.upper()}:8000"):
            response = client.get("/api/v1/projects/mine", headers={"Host": host})
            assert response.status_code == (status if name in local + answers_to else 400), host
    assert client.get("/healthz", headers={"Host": "api"}).status_code == (400 if status == 200 else 200)


@pytest.mark.parametrize(
    "host", ["", "a b", "localhost:99999", "localhost:x", "[::1", "localhost/x", "a@localhost"]
)
@pytest.mark.parametrize("path", ["/", "/api/v1/runs"])
def test_a_malformed_host_is_refused(lab, host, path):
    assert visitor(lab.apps["guarded"]).get(path, headers={"Host": host}).status_code == 400


def test_a_wildcard_is_no_host(monkeypatch):
    monkeypatch.setenv("ULPWATCH_ALLOWED_HOSTS", "lab,*")
    with pytest.raises(InputError, match=r"ULPWATCH_ALLOWED_HOSTS.*'\*' is not a host"):
        Settings.load()


def test_with_nothing_public_even_the_lists_demand_a_token(service):
    client = visitor(create_app(service, "0.0.0.0"))
    assert client.get("/api/v1/runs").status_code == client.get("/api/v1/projects").status_code == 401
    assert client.get("/?page=1").headers["location"] == "/signin?back=%2F%3Fpage%3D1"


def test_a_crash_carries_the_policy(lab):
    app = create_app(lab.service)
    app.add_api_route("/crash", lambda: 1 / 0)
    response = visitor(app, app.state.admin_token, raise_server_exceptions=False).get("/crash")
    assert response.status_code == 500
    assert "default-src 'self'" in response.headers["content-security-policy"]


def test_an_altered_or_expired_cookie_signs_nobody_in(lab, monkeypatch):
    def status(cookie):
        return (
            visitor(lab.apps["guarded"]).get("/api/v1/projects/mine", headers={"Cookie": cookie}).status_code
        )

    ((name, value),) = lab.holder("mine", "read").cookies.items()
    assert status(f"{name}={value}") == 200
    assert {status(f"{name}={other}") for other in (value[1:], value[:-1], "", "x")} == {401}
    monkeypatch.setattr(callers, "LIFETIME_S", -1)
    assert status(f"{name}={lab.holder('mine', 'read').cookies[name]}") == 401


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_cookie_is_secure_where_the_browser_used_https(lab, scheme):
    form, origin = {"token": lab.token("mine", "read")}, {"Origin": f"{scheme}://127.0.0.1"}
    cookie = visitor(lab.apps["guarded"]).post("/signin", data=form, headers=origin).headers["set-cookie"]
    assert ("Secure" in cookie, "SameSite=lax" in cookie) == (scheme == "https", True)


def test_an_admin_token_may_end_as_a_line_of_a_file_does(lab):
    app = serving(lab, "0.0.0.0", admin_token=" chosen\r\n")
    assert visitor(app, "chosen").get("/api/v1/workers").status_code == 200


def test_a_blank_admin_token_is_as_good_as_none(lab):
    app = serving(lab, "0.0.0.0", admin_token=" \n")
    assert app.state.admin_token == lab.apps["guarded"].state.admin_token
    assert visitor(app).post("/signin", data={"token": ""}).status_code == 403


@pytest.mark.parametrize("scope", ["read", "admin"])
@pytest.mark.parametrize("ending", ["/signout", "/signin"])
def test_a_copy_of_a_cookie_ends_with_its_sign_in_and_no_other_does(lab, scope, ending):
    app = lab.apps["guarded"]
    token = app.state.admin_token if scope == "admin" else lab.token("mine", scope)
    leaving, staying = visitor(app, token), visitor(app, token)
    # Another API process, which saw nothing of the sign-out.
    copies = [visitor(serving(lab, "0.0.0.0"), cookies=dict(each.cookies)) for each in (leaving, staying)]
    assert [copy.get("/api/v1/projects/mine").status_code for copy in copies] == [200, 200]
    assert leaving.post(ending, data={"token": token}).status_code == 303
    assert [copy.get("/api/v1/projects/mine").status_code for copy in copies] == [401, 200]


def test_a_new_admin_token_ends_every_sign_in(lab):
    cookies = dict(lab.holder("mine", "read").cookies)
    client = visitor(serving(lab, "0.0.0.0", admin_token="another"), cookies=cookies)
    assert client.get("/api/v1/projects/mine").status_code == 401
