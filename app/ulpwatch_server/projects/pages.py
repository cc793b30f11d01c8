"""The list of projects and the project page, with the commands that they offer while empty."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from shlex import quote
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Path, Query
from fastapi.responses import HTMLResponse
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ulpwatch_server.auth.callers import CallerDep
from ulpwatch_server.db.engine import MAX_ID
from ulpwatch_server.db.lookups import NotFoundError, all_projects, count_results, get_project
from ulpwatch_server.db.tables import Project, Result, Run
from ulpwatch_server.history.cache import cached
from ulpwatch_server.history.state import home_branch, recent_branches, recent_on_branch
from ulpwatch_server.notifications.addresses import describe_addresses
from ulpwatch_server.projects.health import Health, health_of
from ulpwatch_server.projects.matrix import ROWS_PER_PAGE, matrix_of
from ulpwatch_server.projects.recent_changes import (
    MAX_DRIFT_SUSPECTS,
    RECENT_REVISIONS,
    RecentChanges,
    recent_changes_of,
)
from ulpwatch_server.runs.results_table import read_entries
from ulpwatch_server.web.dependencies import BaseUrl, Paging, QueryText, SessionDep, render
from ulpwatch_server.workers.queues import unserved_queues

_RUNS_PER_PAGE = 15
_PROJECTS_PER_PAGE = 20
_FAILURES_LISTED = 50

PageNumber = Annotated[int, Query(ge=1, le=MAX_ID)]

router = APIRouter()


@dataclass(frozen=True)
class ProjectQuery:
    """The query string of a project's page."""

    # Left out, it is the default branch. Empty, it is the runs that name none.
    branch: QueryText | None = None
    device: QueryText | None = None
    ops: PageNumber = 1
    cursor: Annotated[int | None, Query(ge=0, le=MAX_ID)] = None
    limit: Annotated[int, Query(ge=1, le=500)] = _RUNS_PER_PAGE

    def link(self, **changes: object) -> str:
        defaults, wanted = asdict(ProjectQuery()), asdict(self) | changes
        return "?" + urlencode({key: value for key, value in wanted.items() if value != defaults[key]})


@router.get("/")
def projects_page(
    session: SessionDep, caller: CallerDep, base_url: BaseUrl, page: PageNumber = 1
) -> HTMLResponse:
    projects = all_projects(session, caller.visible_projects)
    shown = projects[(page - 1) * _PROJECTS_PER_PAGE : page * _PROJECTS_PER_PAGE]
    if page > 1 and not shown:
        raise NotFoundError(f"There is no page {page} of projects.")
    ids = {project.id for project in shown}
    runs = [run for run in _latest_runs(session) if run.project_id in ids]
    homes = [(project, home_branch(session, project)) for project in shown]
    return render(
        "projects.html",
        healths=[(project, branch, _health(session, project, branch)) for project, branch in homes],
        latest={run.project_id: run for run in runs},
        tallies=count_results(session, runs),
        page=page,
        more=len(projects) > page * _PROJECTS_PER_PAGE,
        commands=_first_run_commands(base_url),
    )


@router.get("/projects/{project}")
def project_page(
    name: Annotated[str, Path(alias="project")],
    session: SessionDep,
    caller: CallerDep,
    base_url: BaseUrl,
    view: Annotated[ProjectQuery, Depends()],
) -> HTMLResponse:
    project = get_project(session, name)
    branches = recent_branches(session, project)
    if not branches:
        return render(
            "project/empty.html", project=project, commands=_first_run_commands(base_url, project.name)
        )
    home = home_branch(session, project)
    branch = home if view.branch is None else view.branch or None
    read = partial(_read_branch, session, project, branch)
    health, recent_changes, gists = cached(session, project, ("branch", branch), read, lambda x: x.size)
    runs, older = _runs(session, project, view)
    badge = f"{base_url}/api/v1/projects/{project.name}/badge.svg"
    return render(
        "project.html",
        project=project,
        view=view,
        branch=branch,
        branches=[*dict.fromkeys([home, *branches, branch])],
        health=health,
        unserved=unserved_queues(session, health.waiting[0].run_id) if health and health.waiting else {},
        gists=gists,
        recent_changes=recent_changes,
        matrix=health and matrix_of([state.shown for state in health.states], view.device, view.ops),
        runs=runs,
        older=older,
        tallies=count_results(session, runs),
        badge_query=f"?{urlencode({'branch': branch})}" if branch and branch != project.trunk else "",
        badge=badge,
        addresses=describe_addresses(session, project) if caller.is_service_admin else [],
        base_url=base_url,
        limits={"revisions": RECENT_REVISIONS, "suspects": MAX_DRIFT_SUSPECTS, "rows": ROWS_PER_PAGE},
        listed=_FAILURES_LISTED,
    )


def _health(session: Session, project: Project, name: str | None) -> Health | None:
    recent = recent_on_branch(session, project, name)
    return health_of(session, recent) if recent.revisions else None


class _Branch(NamedTuple):
    health: Health | None
    recent_changes: RecentChanges | None
    gists: dict[int, str]

    @property
    def size(self) -> int:
        return len(self.health.states) if self.health else 0


def _read_branch(session: Session, project: Project, name: str | None) -> _Branch:
    if health := _health(session, project, name):
        return _Branch(health, recent_changes_of(session, health.recent), _gists(session, health))
    return _Branch(None, None, {})


def _gists(session: Session, health: Health) -> dict[int, str]:
    """Returns the diagnoses of the listed failures that nobody has explained with a note."""
    ids = [sample.id for sample, record in health.failing if not record][:_FAILURES_LISTED]
    return {entry.id: entry.gist for entry in read_entries(session, Result.id.in_(ids))}


def _runs(session: Session, project: Project, view: ProjectQuery) -> tuple[Sequence[Run], str | None]:
    """Returns a page of runs, which are of every branch until one is chosen."""
    query = select(Run).where(Run.project_id == project.id).order_by(Run.id.desc()).limit(view.limit + 1)
    if view.branch is not None:
        query = query.where(Run.branch == (view.branch or None))
    if view.cursor is not None:
        query = query.where(Run.id < view.cursor)
    return Paging(view.limit).split(session.scalars(query).all())


def _latest_runs(session: Session) -> Sequence[Run]:
    """Returns each project's newest run."""
    newest = select(func.max(Run.id)).where(Run.project_id == Project.id).correlate(Project).scalar_subquery()
    return session.scalars(select(Run).where(Run.id.in_(select(newest).select_from(Project)))).all()


_SUITE = """cat > first.toml <<'END'
project = "{project}"

[[cases]]
name = "add"
op = "add"
dims = {{ N = [7, 1000] }}
inputs = {{ a = {{ shape = ["N"] }}, b = {{ shape = ["N"] }} }}

[cases.kernel]
backend = "python"
entry = "add"
source = "def add(a, b): return a + b"
END
ulpwatch run first.toml --server {server}{labels}"""

_PYTEST = """cat > test_first.py <<'END'
import numpy as np
import ulpwatch

def test_matmul():
    a, b = np.random.default_rng(0).random((2, 64, 64), np.float32)
    ulpwatch.assert_op("matmul", {{"a": a, "b": b}}, a @ b)
END
pytest test_first.py --ulpwatch-project={project} \\
  --ulpwatch-server={server}{labels}"""

_CURL = """curl {runs} \\
  -H "Authorization: Bearer $ULPWATCH_TOKEN" \\
  -H 'Content-Type: application/json' \\
  -d '{{"project": {project},{labels}
    "cases": [{{"name": "first",
    "actual": {{"values": [1.0, 2.0, 3.0]}},
    "expected": {{"values": [1.0, 2.0, 3.0000002]}}}}]}}'"""


def _first_run_commands(base_url: str, project: str | None = None) -> dict[str, str]:
    """Returns shell commands that post a first run. A test pastes each into a shell.

    A project's name has no character that a shell or TOML would read. With no project, they post to a sample
    one under one made-up commit, so that none of the three counts as missing from the others. A real project
    gets no such commit, which would outrank its runs that have none.
    """
    labels = {} if project else {"commit": "first", "branch": "main"}
    project = project or "hello"

    def spelled(form: str) -> str:
        return "".join(form.format(*label) for label in labels.items())

    server, runs = quote(base_url), quote(f"{base_url}/api/v1/runs")
    commands = {
        "suite": _SUITE.format(project=project, server=server, labels=spelled(" \\\n  --{} {}")),
        "pytest": _PYTEST.format(project=project, server=server, labels=spelled(" \\\n  --ulpwatch-{}={}")),
        "curl": _CURL.format(project=json.dumps(project), runs=runs, labels=spelled(' "{}": "{}",')),
    }
    # Outside any checkout, whose default branch the sample would take.
    for name in ("suite", "pytest") if labels else ():
        commands[name] = f'(cd "$(mktemp -d)"\n{commands[name]})'
    return commands
