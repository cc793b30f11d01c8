"""Keeps what a page worked out from many results, so that filtering and paging it are quick.

Every use first asks the database whether the project has changed, so another process's writes count at once.
CI's gate does not use it.
"""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from sqlalchemy import func, select, true
from sqlalchemy.orm import Session

from ulpwatch_server.db.engine import int_parameter
from ulpwatch_server.db.tables import WAS_EDITED, Acknowledgement, Project, Result, Run

MIN_RESULTS_CACHED = 500
_MOST_RESULTS, _MOST_VALUES = 80_000, 16
# Retention changes no verdict, but may drop a picture that a page links to.
_KEPT_S = 300

T = TypeVar("T")

_PROJECT = int_parameter("project")
# A project's runs are committed in the order of their ids.
_RUNS = select(func.max(Run.id)).where(Run.project_id == _PROJECT).subquery()
# Between runs, the first only falls. While that stays, the second only rises, and then the third only falls.
_JOBS = (
    select(func.count(), func.sum(Result.attempt), func.count().filter(Result.status == "running"))
    .where(Result.due_at.is_not(None), Result.run.has(Run.project_id == _PROJECT))
    .subquery()
)
_MARKS = (
    select(func.count(), func.count(Acknowledgement.withdrawn_at))
    .where(Acknowledgement.project_id == _PROJECT, WAS_EDITED)
    .subquery()
)
# All that can change a verdict, besides the default branch. Finished results never change, commits change
# only with a new run, and none of these rows is ever deleted.
_STATE = select(_RUNS, _JOBS, _MARKS).select_from(_RUNS.join(_JOBS, true()).join(_MARKS, true()))


class _Kept(NamedTuple):
    state: object
    value: Any
    results: int
    until: float


_lock = threading.Lock()
# The least recently used comes first.
_kept: dict[Hashable, _Kept] = {}


def cached(
    session: Session, project: Project, key: Hashable, read: Callable[[], T], size: Callable[[T], int]
) -> T:
    """Returns what `read` gives, which threads share and must not change. `size` counts its results."""
    key = session.get_bind(), project.id, key
    # The session reads one moment, so this is the state of the value, and of rows that the caller has loaded.
    state = project.trunk, *session.execute(_STATE, {"project": project.id}).one()
    with _lock:
        kept = _kept.get(key)
    if not (kept and kept.state == state and time.monotonic() < kept.until):
        value = read()
        kept = _Kept(state, value, size(value), time.monotonic() + _KEPT_S)
    with _lock:
        _kept.pop(key, None)
        if kept.results >= MIN_RESULTS_CACHED:
            _kept[key] = kept
        while len(_kept) > _MOST_VALUES or sum(each.results for each in _kept.values()) > _MOST_RESULTS:
            del _kept[next(iter(_kept))]
    return cast(T, kept.value)


def clear_cache() -> None:
    with _lock:
        _kept.clear()
