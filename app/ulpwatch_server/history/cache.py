"""Keeps what a page worked out from many results, so that filtering and paging it are quick.

Every use first asks the database whether the project has changed, so another process's writes count at once.
CI's gate does not use it.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from sqlalchemy import case, func, select, true
from sqlalchemy.orm import Session

from ulpwatch_server.db.engine import int_parameter
from ulpwatch_server.db.tables import Acknowledgement, Project, Result, Run

MIN_RESULTS_CACHED = 500
_MOST_RESULTS, _MOST_VALUES = 80_000, 16

T = TypeVar("T")

_PROJECT = int_parameter("project")
_RUNS = select(func.count(), func.max(Run.id)).where(Run.project_id == _PROJECT).subquery()
_JOBS = (
    select(func.count(), func.sum(case((Result.status == "running", Result.id))))
    .where(Result.due_at.is_not(None), Result.run.has(Run.project_id == _PROJECT))
    .subquery()
)
_MARKS = (
    select(func.count(), func.count(Acknowledgement.withdrawn_at))
    .where(Acknowledgement.project_id == _PROJECT)
    .subquery()
)
# All that can change a verdict, besides the default branch. Finished results never change, commits change
# only with a new run, and none of these rows is ever deleted.
_STATE = select(_RUNS, _JOBS, _MARKS).select_from(_RUNS.join(_JOBS, true()).join(_MARKS, true()))

_lock = threading.Lock()
# Each value with its project's state and its number of results. The least recently used comes first.
_kept: dict[Hashable, tuple[object, Any, int]] = {}


def cached(
    session: Session, project: Project, key: Hashable, read: Callable[[], T], size: Callable[[T], int]
) -> T:
    """Returns what `read` gives, which threads share and must not change. `size` counts its results."""
    key = session.get_bind(), project.id, key
    # Before reading, so that a value is never older than the state that it is kept with.
    state = project.trunk, *session.execute(_STATE, {"project": project.id}).one()
    with _lock:
        kept = _kept.get(key)
    value: T = kept[1] if kept and kept[0] == state else read()
    with _lock:
        _kept.pop(key, None)
        if (results := size(value)) >= MIN_RESULTS_CACHED:
            _kept[key] = state, value, results
        while len(_kept) > _MOST_VALUES or sum(each[2] for each in _kept.values()) > _MOST_RESULTS:
            del _kept[next(iter(_kept))]
    return value


def clear_cache() -> None:
    with _lock:
        _kept.clear()
