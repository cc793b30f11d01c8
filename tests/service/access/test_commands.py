"""`ulpwatch token`, and the other commands and a browser against a real server that demands a sign-in."""

import httpx
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from tests.server import Server, ulpwatch
from tests.service.access.lab import PAIR
from ulpwatch_server.commands import token as commands


def token(data, *arguments):
    """In this process, which saves a second each time."""
    return CliRunner().invoke(commands, [*arguments, "--data", str(data)])


def create(data, project, scope, *more):
    return token(data, "create", "--project", project, "--scope", scope, *more).stdout.strip()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, clean_environment):
    folder, env = tmp_path_factory.mktemp("guarded"), {"ULPWATCH_REQUIRE_SIGN_IN": "true"}
    with Server(folder, "--workers", "1", "--backend", "python", env=env) as server:
        server.results(server.submit(PAIR, project="team", commit="abc"))
        yield server


def read(server, secret=None):
    headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    return httpx.get(f"{server.url}/api/v1/runs/1", headers=headers, trust_env=False).status_code


def test_a_secret_is_printed_alone_stored_nowhere_and_revoked_at_once(guarded):
    made = ulpwatch(
        "token", "create", "--project", "team", "--scope", "Read", "--name", "ci", "--data", guarded.data
    )
    (secret,) = made.stdout.split()
    assert read(guarded, secret) == 200
    assert not any(secret.encode() in path.read_bytes() for path in guarded.data.glob("ulpwatch.db*"))
    listed = token(guarded.data, "list", "--project", "team").stdout
    assert listed.splitlines()[-1].split()[1:4] == ["ci", "team", "read"]
    assert secret not in listed
    assert token(guarded.data, "revoke", "ci").exit_code == token(guarded.data, "revoke", "ci").exit_code == 0
    assert read(guarded, secret) == 401
    assert read(guarded, create(guarded.data, "team", "read", "--name", "ci")) == 200


def test_a_project_is_made_public_and_private_again(guarded):
    for command, status in (("public", 200), ("private", 401)):
        token(guarded.data, command, "team")
        assert read(guarded) == status


def test_mistakes_are_named_and_change_nothing(tmp_path):
    data = tmp_path / "new"
    assert "holds no database" in str(token(data, "list").exception)
    assert all(create(data, project, "read", "--name", "ci") for project in ("one", "two"))
    before, new = token(data, "list").stdout, ("create", "--scope", "read")
    for arguments, message in [
        (new, "either --project or --all-projects"),
        ((*new, "--project", "one", "--all-projects"), "either --project or --all-projects"),
        ((*new, "--project", "a b"), "letters, digits"),
        ((*new, "--project", "one", "--name", "ci"), "token 1 has this name"),
        ((*new, "--project", "one", "--name", "Admin"), "service's own token"),
        ((*new, "--project", "one", "--name", "7"), "token's id"),
        ((*new, "--project", "one", "--name", "a\nb"), "one line"),
        (("revoke", "ci"), "one of the ids 1, 2"),
        (("revoke", "2", "--project", "one"), "no token has this id"),
        (("public", "onr"), "Did you mean 'one'"),
    ]:
        assert message in str(token(data, *arguments).exception), arguments
    assert token(data, "list").stdout == before


def test_the_reading_commands_send_a_token(guarded, tmp_path):
    history = "history", "pair", "--project", "team", "--server", guarded.url
    refused = ulpwatch(*history)
    assert (refused.returncode, "Set ULPWATCH_TOKEN" in refused.stderr) == (2, True)
    # With a public project beside it, the list of projects demands no token.
    create(guarded.data, "beside", "read")
    token(guarded.data, "public", "beside")
    assert "abc" in ulpwatch(*history, "--data", guarded.data).stdout
    env = {"ULPWATCH_TOKEN": create(guarded.data, "team", "read")}
    assert ulpwatch("repro", f"{guarded.url}/results/1", "--out", tmp_path / "out", env=env).returncode == 0


def test_a_suite_runs_with_a_projects_token(guarded, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('project = "own"\n[[cases]]\nname = "k"\nactual.values = [1.0]\nexpected.values = [1.0]')
    env = {"ULPWATCH_TOKEN": create(guarded.data, "own", "submit")}
    done = ulpwatch("run", suite, "--server", guarded.url, env=env)
    assert done.returncode == 0, done.stderr


def test_a_page_leads_to_the_sign_in_and_back_until_the_token_is_revoked(guarded, page):
    address, secret = f"{guarded.url}/results/1?rule=exact", create(guarded.data, "team", "read")
    page.goto(address)
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")
    expect(page).to_have_url(address)
    expect(page.get_by_role("heading", level=1)).to_contain_text("pair")
    expect(page.get_by_role("link", name="Workers")).to_have_count(0)
    page.wait_for_load_state("networkidle")
    token(guarded.data, "revoke", secret)
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()
