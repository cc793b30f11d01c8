"""The manual documents every public name, and its examples work.

Each page's code blocks are run in order, in a new folder that holds a link to `examples/`:

- A block whose first line says "Not tested here" is skipped.
- A block whose first line is a comment with a file name is saved as that file.
- Python blocks share one namespace.
- A TOML block with cases is read and planned as a suite.
- Shell blocks share their exported variables. A block must succeed, unless it says "# exits with N".
- A text block right after a Python or shell block is its output, in which "..." matches anything.

The address of the default server stands for a demo server or, after `ulpwatch serve`, for the page's own.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main

import ulpwatch
from tests.conftest import need
from tests.server import ROOT, Server
from ulpwatch.backends import BACKENDS
from ulpwatch.cases.run_plan import plan_run
from ulpwatch.cases.schema import Case, GroupEntry, Input, Kernel, Node, Output
from ulpwatch.cases.suite import read_suite
from ulpwatch.cli.main import build
from ulpwatch.error_model.precision import Precision
from ulpwatch.inputs.generators import GENERATORS
from ulpwatch.inputs.tensile import PATTERNS
from ulpwatch.ops import OPS
from ulpwatch.rules import RULES
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch_server.main import create_app
from ulpwatch_server.settings import Settings

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# Its commands are for contributors, and run these very tests.
DEVELOPMENT = DOCS / "development.md"
DEFAULT_SERVER = "http://127.0.0.1:8000"
UNTESTED = "# Not tested here: "


class Block(NamedTuple):
    language: str
    code: str
    output: str


def read_blocks(page):
    pattern = r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
    return [Block(*found) for found in re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)]


def code_blocks(page, language):
    found = [block.code for block in read_blocks(DOCS / page) if block.language == language]
    assert found
    return found


def fields(*models):
    return [name for model in models for name in model.model_fields]


def command_line_names():
    commands = typer.main.get_command(build()).commands
    nested = [each for command in commands.values() for each in getattr(command, "commands", {}).values()]
    options = [option for command in [*commands.values(), *nested] for option in command.params]
    flags = [flag for option in options for flag in option.opts if "--" in flag]
    return [*(f"ulpwatch {name}" for name in commands), *flags]


def undocumented(pages, names):
    """The names that are in no inline code of these pages."""
    text = "\n".join((DOCS / f"{page}.md").read_text() for page in pages.split())
    spans = "\n".join(re.findall("`([^`\n]+)`", re.sub("```.*?```", "", text, flags=re.DOTALL)))
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w/-])", spans)]


REPORT = ulpwatch.compare(1, 1).to_dict()
NAMES = {
    "reference/python": [*ulpwatch.__all__, *DTYPES],
    "reference/rules reference/tosa": [*RULES, *fields(*RULES.values())],
    "reference/ops reference/tensile": [*OPS, *fields(*OPS.values())],
    "explanation/tolerance": fields(Precision),
    "reference/suites": [*fields(Case, GroupEntry, Input, Node, Output), *GENERATORS],
    "reference/backends": [*BACKENDS, *fields(Kernel)],
    "reference/tensile": list(PATTERNS),
    "reference/reports": [*REPORT, *REPORT["stats"]],
    "reference/settings": [f"ULPWATCH_{name.upper()}" for name in fields(Settings)],
    "reference/commands": command_line_names(),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory, clean_environment):
    """A finished demo. It is not the shared `server`, because the guides write to it."""
    with Server(tmp_path_factory.mktemp("manual"), "--demo") as running:
        running.results(running.demo_run)
        for run in running.get("/runs", project="demo")["items"]:
            running.results(run["id"])
        yield running


class Shell:
    """A reader's terminal, with the server that the page talks to."""

    def __init__(self, folder):
        self.saved_variables = folder / "variables"
        self.url = None
        programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # A reader's pytest does not have these plugins of ours, which take seconds to load.
        plugins = "-p no:schemathesis -p no:hypothesispytest -p no:anyio"
        self.variables = os.environ | {"PATH": programs, "no_proxy": "127.0.0.1", "PYTEST_ADDOPTS": plugins}

    def use(self, server):
        self.url = server.url
        self.variables["ULPWATCH_DATA"] = str(server.data)

    def run(self, code):
        for program in ("curl", "cmake"):
            need(
                f"{program} " not in code or shutil.which(program), f"an example needs the package {program}"
            )
        stated = re.search(r"# exits with (\d)", code)
        script = f"trap 'env -0 > \"$0\"' EXIT\n{code.replace(DEFAULT_SERVER, self.url)}"
        done = subprocess.run(
            ["bash", "-ec", script, self.saved_variables], env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == (int(stated[1]) if stated else 0), code + done.stdout + done.stderr
        # The pytest plugin reports this without failing.
        assert "Not posted" not in done.stdout
        self.variables = dict(re.findall("([^=]+)=([^\0]*)\0", self.saved_variables.read_text()))
        return done.stdout.replace(self.url, DEFAULT_SERVER)


def assert_shown(shown, printed):
    pattern = ".*".join(re.escape(piece.strip("\n")) for piece in shown.split("..."))
    assert re.fullmatch(pattern, printed.strip("\n"), re.DOTALL), f"shown:\n{shown}\nprinted:\n{printed}"


def run_python(code, namespace):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    return printed.getvalue()


def plan_suite(code):
    Path("planned.toml").write_text(code)
    suite = read_suite(Path("planned.toml"))
    assert list(plan_run(suite.cases, suite.describe))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != DEVELOPMENT and read_blocks(page)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_work(page, tmp_path, monkeypatch, request):
    for package in ("torch", "triton", "gguf"):
        used = re.search(f'import {package}|framework = "{package}"|_{package}.py', page.read_text())
        need(not used or find_spec(package), f"this page needs {package}: .venv/bin/pip install {package}")
    (folder := tmp_path / "reader").mkdir()
    (folder / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(folder)
    namespace, shell = {"__name__": "example"}, Shell(tmp_path)
    with contextlib.ExitStack() as servers:
        for language, code, shown in read_blocks(page):
            if code.startswith(UNTESTED):
                continue
            if named := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
                Path(named[1]).write_text(code)
            printed = ""
            if language == "python":
                printed = run_python(code, namespace)
            elif language == "toml" and "[[cases]]" in code:
                plan_suite(code)
            elif (language, code) == ("sh", "ulpwatch serve\n"):
                shell.use(servers.enter_context(Server(tmp_path)))
            elif language == "sh":
                if shell.url is None:
                    shell.use(request.getfixturevalue("demo"))
                    shell.variables["ULPWATCH_SERVER"] = shell.url
                printed = shell.run(code)
            else:
                assert named or language in {"markdown", "sql", "text"}, f"nothing tests this block:\n{code}"
            if shown:
                assert_shown(shown, printed)


@pytest.mark.parametrize("pages", NAMES)
def test_every_public_name_is_documented(pages):
    assert undocumented(pages, NAMES[pages]) == []


def test_every_route_is_documented(service):
    paths = create_app(service).openapi()["paths"]
    routes = [f"{method.upper()} {path.removeprefix('/api/v1')}" for path in paths for method in paths[path]]
    assert undocumented("reference/http", routes) == []


def test_every_sql_column_is_documented_and_every_query_answers(demo):
    views = "SELECT c.name FROM sqlite_master AS v, pragma_table_info(v.name) AS c WHERE v.type = 'view'"
    assert undocumented("reference/sql", [name for (name,) in demo.sql(views)]) == []
    assert all(demo.sql(query) for query in code_blocks("reference/sql.md", "sql"))


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    """MkDocs checks this too, but not in the files outside docs/."""
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
