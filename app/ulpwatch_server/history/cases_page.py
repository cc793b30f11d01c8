"""A project's cases, from which a history is chosen."""

from collections.abc import Sequence
from difflib import get_close_matches
from http import HTTPStatus

from sqlalchemy import Select, select
from sqlalchemy.orm import Session
from starlette.responses import HTMLResponse

from ulpwatch_server.history.revisions import recent_on_branch
from ulpwatch_server.history.state import State, states_of
from ulpwatch_server.projects.branches import home_branch
from ulpwatch_server.projects.models import Project, Series
from ulpwatch_server.rendering import render
from ulpwatch_server.search import word_pattern

_PAGE = 100
_WORDS = 10
_SPELLINGS_TRIED = 5000


Cases = dict[str, list[tuple[str, State | None]]]


def list_cases(session: Session, project: Project, search: str, after: str, branch: str) -> HTMLResponse:
    names = session.scalars(_names(project, search).where(Series.name > after).limit(_PAGE + 1)).all()
    last = names[_PAGE - 1] if len(names) > _PAGE else None
    return _page(session, project, names[:_PAGE], branch, HTTPStatus.OK, q=search, after=after, last=last)


def suggest_cases(session: Session, project: Project, name: str, branch: str) -> HTMLResponse:
    """The names that contain it, as a sweep's points do, or else the nearest spellings."""
    names = session.scalars(_names(project, name).limit(_PAGE)).all() or get_close_matches(
        name[:200], session.scalars(_names(project, "").limit(_SPELLINGS_TRIED)).all(), n=10
    )
    return _page(session, project, names, branch, HTTPStatus.NOT_FOUND, q=name, unknown=True)


def _page(
    session: Session,
    project: Project,
    names: Sequence[str],
    asked: str,
    status: HTTPStatus,
    **context: object,
) -> HTMLResponse:
    branch = asked or home_branch(session, project)
    cases = _states(session, project, branch, names)
    return render(
        "history/cases.html", status, project=project, cases=cases, branch=branch, asked=asked, **context
    )


def _names(project: Project, search: str) -> Select[str]:
    words = [word[:1000] for word in search.split()[:_WORDS]]
    found = [Series.name.icontains(word, autoescape=True) for word in words]
    # SQLite calls back into Python for a pattern, so it sees only the names that are left.
    found += [Series.name.regexp_match(word_pattern(word)) for word in words if "=" in word]
    return select(Series.name).where(Series.project_id == project.id, *found).distinct().order_by(Series.name)


def _states(session: Session, project: Project, branch: str | None, names: Sequence[str]) -> Cases:
    """For each name, its devices with their state on the branch, if they have one."""
    query = select(Series).where(Series.project_id == project.id, Series.name.in_(names))
    series = session.scalars(query.order_by(Series.device)).all()
    states = states_of(session, recent_on_branch(session, project, branch), [each.id for each in series])
    found: Cases = {name: [] for name in names}
    for each in series:
        found[each.name].append((each.device, states.get(each.id)))
    return found
