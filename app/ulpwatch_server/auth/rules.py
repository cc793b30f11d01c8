"""What each route needs. One that is not listed answers only the service's admin, and fails a test."""

from dataclasses import dataclass
from enum import Enum, auto

from ulpwatch_server.auth.scopes import Scope


class Reach(Enum):
    # It tells nothing of any project.
    NOTHING = auto()
    # The gate checks the projects, runs, results and acknowledgements that its address names.
    NAMED = auto()
    # It finds its projects by itself, and must go by `Caller.visible` or `require_project`.
    OWN = auto()
    # It tells of all projects at once.
    ALL = auto()


@dataclass(frozen=True)
class Rule:
    reach: Reach
    scope: Scope = Scope.read


UNLISTED = Rule(Reach.ALL, Scope.admin)

_PROJECT, _RUN, _RESULT = "/projects/{project}", "/runs/{run_id}", "/results/{result_id}"


def _each(start: str, *ends: str) -> list[str]:
    return [start + end for end in ends]


_ROUTES = {
    Rule(Reach.NOTHING): [
        *_each("GET /", "healthz", "docs", "openapi.json", "signin", "static/{path}"),
        *_each("POST /", "signin", "signout"),
    ],
    Rule(Reach.OWN): _each("GET /", "", "compare", "runs/compare", "api/v1/projects", "api/v1/runs"),
    Rule(Reach.ALL): _each("GET /", "workers", "api/v1/workers", "metrics"),
    Rule(Reach.NAMED): [
        *_each(f"GET {_PROJECT}", "", "/history", "/history.{kind}"),
        *_each(f"GET {_RUN}", "", "/progress", "/compare"),
        *_each(f"GET {_RESULT}", "", "/beside/{other_id}.png", "/explorer/tile", "/explorer/element"),
        *_each(f"GET /api/v1{_PROJECT}", "", "/series", "/history", "/acknowledgements", "/badge.svg"),
        *_each(f"GET /api/v1{_RUN}", "", "/results", "/changes", "/compare"),
        *_each(f"GET /api/v1{_RESULT}", "", "/case", "/heatmap.png", "/elements", "/tensors/{name}"),
        "GET /api/v1/tensors/{tensor_id}",
    ],
    # Posting or rerunning code needs `execute` as well, which only the cases can tell.
    Rule(Reach.OWN, Scope.submit): ["POST /api/v1/runs", "POST /compare"],
    Rule(Reach.NAMED, Scope.submit): [
        *_each(f"POST {_RUN}", "/cancel", "/rerun"),
        *_each(f"POST {_RESULT}", "/acknowledge", "/withdraw/{acknowledgement_id}"),
        *_each(f"POST /api/v1{_RUN}", "/cancel", "/rerun"),
        "POST /api/v1/tensors",
        f"POST /api/v1{_RESULT}/acknowledgements",
        "DELETE /api/v1/acknowledgements/{acknowledgement_id}",
    ],
    Rule(Reach.NAMED, Scope.admin): [f"PATCH /api/v1{_PROJECT}"],
}
RULES = {route: rule for rule, routes in _ROUTES.items() for route in routes}


def route_name(method: str, path_format: str | None) -> str:
    return f"{'GET' if method == 'HEAD' else method} {path_format}"
