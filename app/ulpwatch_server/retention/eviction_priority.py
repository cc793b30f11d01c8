"""Ranks stored files for deletion. It changes nothing, and its choice may be stale by the time it is used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, NamedTuple

from sqlalchemy import Select, TextClause, select
from sqlalchemy.orm import InstrumentedAttribute

from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.tables import (
    HAS_EVIDENCE,
    HAS_PLAIN_HEATMAP,
    Part,
    ReportColumns,
    Result,
    StoredCase,
    StoredTensor,
    TensorUse,
)
from ulpwatch_server.results.explorer_writer import tensor_ids_of
from ulpwatch_server.service import Service
from ulpwatch_server.storage.catalog import batches, uploads_in
from ulpwatch_server.storage.packing import INLINE
from ulpwatch_server.storage.store import PACKED

_PAGE = 5000
# The inputs of a crash are wanted for a repro as much as those of a wrong answer.
_BROKEN = ("failed", "error")
_NEVER = datetime.min.replace(tzinfo=UTC)


class Priority(IntEnum):
    """The lowest is deleted first. A file has the highest priority that any result gives it."""

    UNCLAIMED = 0
    PASS = 1
    FAILURE = 2
    PASS_HEATMAP = 3
    FAILURE_HEATMAP = 4


class StoredFile(NamedTuple):
    id: str
    size: int
    used_at: datetime
    priority: Priority


@dataclass(frozen=True)
class Eviction:
    """The store's size beforehand, and the files to delete."""

    stored_bytes: int
    files: list[StoredFile]


def choose_files(service: Service, budget: int | None, cutoff: datetime) -> Eviction:
    """Chooses the unclaimed files, and then those of lowest priority and longest unused until the rest fits.

    A file that may not go yet counts as if it had, so that nothing of higher priority is dropped in its
    place.
    """
    files = list(_inventory(service))
    stored = sum(file.size for file in files)
    due, needed = [file for file in files if file.priority == Priority.UNCLAIMED], set()
    excess = 0 if budget is None else stored - sum(file.size for file in due) - budget
    if excess > 0:
        priorities = _Priorities(service)
        needed = priorities.needed
        files = [
            file._replace(priority=priorities.priority(file.id))
            for file in files
            if file.priority != Priority.UNCLAIMED
        ]
        for file in sorted(files, key=lambda file: (file.priority, file.id in needed, file.used_at)):
            due.append(file)
            if (excess := excess - file.size) <= 0:
                break
    idle = (file for file in due if file.used_at < cutoff and file.id not in needed)
    chosen = [file for file in idle if service.store.written_before(file.id, cutoff)]
    return Eviction(stored, chosen)


def _inventory(service: Service) -> Iterator[StoredFile]:
    """Yields every stored file. A claimed one has the priority PASS until `_Priorities` is asked."""
    claims = select(StoredTensor.id, StoredTensor.created_at).where(StoredTensor.dropped_at.is_(None))
    uses = select(TensorUse.id, TensorUse.used_at)
    for sizes in map(dict, batches(service.store.listing())):
        with service.database.reading() as session:
            latest_last = claims.where(StoredTensor.id.in_(sizes)).order_by(StoredTensor.created_at)
            claimed = {row.id: row.created_at for row in session.execute(latest_last)}
            used = {row.id: row.used_at for row in session.execute(uses.where(TensorUse.id.in_(sizes)))}
        for key, size in sizes.items():
            priority = Priority.PASS if key in claimed else Priority.UNCLAIMED
            yield StoredFile(key, size, used.get(key) or claimed.get(key, _NEVER), priority)


class _Priorities:
    """The priority of each claimed file, and the files that unfinished cases need.

    It holds only the priorities that a file's name does not tell.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._by_id: dict[str, Priority] = {}
        # First, so that a case that ends meanwhile is seen here or among the results.
        with service.database.reading() as session:
            waiting = set(session.scalars(select(Result.case_id).where(Result.due_at.is_not(None))))
        self.needed = set(self._named_by(waiting))
        broken_cases = set()
        for row in self._relevant_rows():
            if row.status in _BROKEN:
                broken_cases.add(row.case_id)
                for key in tensor_ids_of(service.store, row):
                    self._promote(key, Priority.FAILURE)
            if row.heatmap_id:
                self._promote(
                    row.heatmap_id,
                    Priority.FAILURE_HEATMAP if row.status in _BROKEN else Priority.PASS_HEATMAP,
                )
        for key in self._named_by(broken_cases):
            self._promote(key, Priority.FAILURE)

    def priority(self, key: str) -> Priority:
        return self._by_id.get(key, Priority.PASS_HEATMAP if key.endswith(PACKED) else Priority.PASS)

    def _promote(self, key: str, priority: Priority) -> None:
        if not key.startswith(INLINE):
            self._by_id[key] = max(priority, self.priority(key))

    def _relevant_rows(self) -> Iterator[Any]:
        """Yields the rows that raise a file's priority above what its name tells.

        A part counts as its result does.
        """
        for ids in self._pages(Result.id, HAS_EVIDENCE):
            yield from self._read(_files_of(Result).where(in_ids(Result.id, ids)))
            yield from self._read(_PARTS.where(in_ids(Result.id, ids), Result.status.in_(_BROKEN)))
        for ids in self._pages(Part.result_id, HAS_PLAIN_HEATMAP):
            yield from self._read(_PARTS.where(in_ids(Part.result_id, ids)))

    def _pages(self, key: InstrumentedAttribute[int], condition: TextClause) -> Iterator[list[int]]:
        """Walks a partial index a page at a time, so that no transaction lasts long."""
        query, last = select(key).where(condition).order_by(key).limit(_PAGE), 0
        while ids := [found for (found,) in self._read(query.where(key > last))]:
            yield ids
            last = ids[-1]

    def _read(self, query: Select[*tuple[Any, ...]]) -> Sequence[Any]:
        with self._service.database.reading() as session:
            return session.execute(query).all()

    def _named_by(self, case_ids: set[int]) -> Iterator[str]:
        for batch in batches(sorted(case_ids), 100):
            with self._service.database.reading() as session:
                specs = session.scalars(select(StoredCase.spec).where(StoredCase.id.in_(batch))).all()
            for spec in specs:
                yield from uploads_in(spec)
                for window in spec.get("windows", {}).values():
                    yield from window["ids"].values()


def _files_of(model: type[ReportColumns]) -> Select[*tuple[Any, ...]]:
    ids = model.heatmap_id, model.actual_id, model.expected_id, model.explorer_id
    return select(Result.status, Result.case_id, *ids)


_PARTS = _files_of(Part).join_from(Part, Result, Result.id == Part.result_id)
