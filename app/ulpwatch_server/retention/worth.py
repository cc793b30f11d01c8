"""What each stored file is to the results that use it."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, func, select

from ulpwatch_server.explorer.keeping import tensor_ids_of
from ulpwatch_server.results.models import Figures, Part, Result
from ulpwatch_server.runs.models import StoredCase
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.packing import INLINE
from ulpwatch_server.tensors.queries import batches, uploads_in
from ulpwatch_server.tensors.store import PACKED

_PAGE = 5000
# The inputs of a crash are wanted for a repro as much as those of a wrong answer.
_BROKEN = ("failed", "error")


class Worth(IntEnum):
    """The lowest goes first. A file has the highest that any result gives it."""

    UNCLAIMED = 0
    PASS = 1
    FAILURE = 2
    PASS_HEATMAP = 3
    FAILURE_HEATMAP = 4


class Appraisal:
    """Holds only the files whose worth their name does not tell."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._worths: dict[str, Worth] = {}
        # First, so that a case that ends meanwhile is seen here or among the results.
        with service.database.reading() as session:
            waiting = set(session.scalars(select(Result.case_id).where(Result.due_at.is_not(None))))
        self.needed = set(self._named_by(waiting))
        broken_cases = set()
        for row in self._telling_rows():
            if row.status in _BROKEN:
                broken_cases.add(row.case_id)
                for key in tensor_ids_of(service.store, row):
                    self._raise(key, Worth.FAILURE)
            if row.heatmap_id:
                self._raise(
                    row.heatmap_id, Worth.FAILURE_HEATMAP if row.status in _BROKEN else Worth.PASS_HEATMAP
                )
        for key in self._named_by(broken_cases):
            self._raise(key, Worth.FAILURE)

    def worth(self, key: str) -> Worth:
        return self._worths.get(key, Worth.PASS_HEATMAP if key.endswith(PACKED) else Worth.PASS)

    def _raise(self, key: str, worth: Worth) -> None:
        if not key.startswith(INLINE):
            self._worths[key] = max(worth, self.worth(key))

    def _telling_rows(self) -> Iterator[Any]:
        """A page at a time, so that no transaction lasts. A part counts as its result does."""
        with self._service.database.reading() as session:
            last = session.scalar(select(func.max(Result.id))) or 0
        queries = _telling(Result), _telling(Part).join_from(Part, Result, Result.id == Part.result_id)
        for start in range(0, last, _PAGE):
            for query, key in zip(queries, (Result.id, Part.result_id), strict=True):
                with self._service.database.reading() as session:
                    rows: list[Row[Any]] = list(
                        session.execute(query.where(key > start, key <= start + _PAGE))
                    )
                yield from rows

    def _named_by(self, case_ids: set[int]) -> Iterator[str]:
        for batch in batches(sorted(case_ids), 100):
            with self._service.database.reading() as session:
                specs = session.scalars(select(StoredCase.spec).where(StoredCase.id.in_(batch))).all()
            for spec in specs:
                yield from uploads_in(spec)
                for window in spec.get("windows", {}).values():
                    yield from window["ids"].values()


def _telling(model: type[Figures]) -> Select[*tuple[Any, ...]]:
    # The first release kept a heatmap as it does any tensor.
    plain_heatmap: ColumnElement[bool] = ~model.heatmap_id.startswith(INLINE) & ~model.heatmap_id.endswith(
        PACKED
    )
    ids = model.heatmap_id, model.actual_id, model.expected_id, model.explorer_id
    return select(Result.status, Result.case_id, *ids).where(Result.status.in_(_BROKEN) | plain_heatmap)
