"""Whatever is public has documentation, and the documentation's examples work."""

import re

import pytest
import typer.main

import ulpwatch
from tests.server import ROOT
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


def fields(*models):
    return [name for model in models for name in model.model_fields]


def command_line_names():
    commands = typer.main.get_command(build()).commands
    nested = [each for command in commands.values() for each in getattr(command, "commands", {}).values()]
    flags = [
        flag
        for command in [*commands.values(), *nested]
        for option in command.params
        for flag in option.opts
        if "--" in flag
    ]
    return [*(f"ulpwatch {name}" for name in commands), *flags]


def undocumented(page, names):
    text = (DOCS / f"{page}.md").read_text()
    return [name for name in names if not re.search(f"`{re.escape(name)}(?![\\w/])", text)]


def blocks(path, language):
    found = re.findall(f"```{language}\n(.*?)```", path.read_text(), re.DOTALL)
    assert found
    return found


NAMES = {
    "library": [*ulpwatch.__all__, *DTYPES],
    "rules": [*RULES, *fields(*RULES.values())],
    "ops": [*OPS, *fields(*OPS.values())],
    "tolerance": fields(Precision),
    "cases": [*fields(Case, GroupEntry, Input, Node, Output), *GENERATORS],
    "backends": [*BACKENDS, *fields(Kernel)],
    "tensile": list(PATTERNS),
    "graphs": fields(Node, GroupEntry),
    "reports": [*ulpwatch.compare(1, 1).to_dict(), *ulpwatch.compare(1, 1).to_dict()["stats"]],
    "service": [f"ULPWATCH_{name.upper()}" for name in fields(Settings)],
    "cli": command_line_names(),
}


@pytest.mark.parametrize("page", NAMES)
def test_every_public_name_is_documented(page):
    assert undocumented(page, NAMES[page]) == []


def test_every_route_is_documented(service):
    paths = create_app(service).openapi()["paths"]
    routes = [f"{method.upper()} {path.removeprefix('/api/v1')}" for path in paths for method in paths[path]]
    assert undocumented("api", routes) == []


def test_every_sql_column_is_documented_and_every_query_answers(server):
    for run in server.get("/runs", project="demo")["items"]:
        server.results(run["id"])
    views = "SELECT c.name FROM sqlite_master AS v, pragma_table_info(v.name) AS c WHERE v.type = 'view'"
    assert undocumented("sql", [name for (name,) in server.sql(views)]) == []
    assert all(server.sql(query) for query in blocks(DOCS / "sql.md", "sql"))


@pytest.mark.parametrize("page", ["README.md", "docs/ggml.md"])
def test_the_python_examples_pass(page):
    for block in blocks(ROOT / page, "python"):
        exec(block, {})


def test_the_example_suite_in_the_docs_is_valid(tmp_path):
    (tmp_path / "kernels").symlink_to(ROOT / "examples" / "kernels")
    (tmp_path / "suite.toml").write_text(blocks(DOCS / "cases.md", "toml")[0])
    suite = read_suite(tmp_path / "suite.toml")
    assert [plan.point.name for plan in plan_run(suite.cases, suite.describe)] == [
        "sgemm[M=1]",
        "sgemm[M=33]",
    ]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
