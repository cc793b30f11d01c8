"""The database's record of the stored files: which project claims each, and when each was last used.

Recording a use keeps retention off a file. A user records the use, and only then checks that the file is
there. Retention checks for uses and deletes in one transaction, which excludes the users' transactions. So
either retention sees the use, or the user sees that the file is gone.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import TypeVar

from sqlalchemy import ColumnElement, case, func, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import InstrumentedAttribute, Session

from ulpwatch.cases.operands import DescribeTensor
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.db.engine import Database, database_time, insert_missing
from ulpwatch_server.db.tables import StoredTensor, TensorUse

_ADVISORY_LOCK = int.from_bytes(b"ulp:uses", "big")
# A use this recent is not recorded again. It is a small part of the shortest ULPWATCH_RETENTION_GRACE_S.
_JUST_NOW = timedelta(minutes=1)

T = TypeVar("T")


def tensor_describer(session: Session, project_id: int | None) -> DescribeTensor:
    """Returns a look-up of types by id. It sees only this project's tensors, dropped ones too."""

    @cache
    def describe(tensor_id: str) -> TensorType | None:
        stored = None if project_id is None else session.get(StoredTensor, (project_id, tensor_id))
        return stored.type if stored else None

    return describe


def record_tensors(session: Session, project_id: int, types: Mapping[str, TensorType]) -> None:
    """Claims tensors for a project. They must be in the store already."""
    rows = [
        {
            "project_id": project_id,
            "id": key,
            "dtype": t.dtype.name,
            "shape": list(t.shape),
            "size_bytes": t.nbytes,
        }
        for key, t in sorted(types.items())
    ]
    record_uses(session, types)
    insert_missing(session, StoredTensor, rows)
    for batch in batches(sorted(types)):
        session.execute(update(StoredTensor).where(*_dropped(project_id, batch)).values(dropped_at=None))


def dropped_among(session: Session, project_id: int, ids: Collection[str]) -> set[str]:
    """Returns those of the ids that retention has dropped."""
    queries = (select(StoredTensor.id).where(*_dropped(project_id, batch)) for batch in batches(ids))
    return {key for query in queries for key in session.scalars(query)}


def held_among(session: Session, project_id: int, ids: Collection[str]) -> set[str]:
    """Returns those of a few ids that the project has, and that retention has not dropped."""
    held = StoredTensor.project_id == project_id, StoredTensor.dropped_at.is_(None)
    return set(session.scalars(select(StoredTensor.id).where(*held, StoredTensor.id.in_(ids))))


def reserve_uploads(session: Session, project_id: int, ids: Collection[str]) -> str | None:
    """Keeps uploads for the cases that this transaction queues. If one was dropped, returns the refusal."""
    record_uses(session, ids)
    if dropped := sorted(dropped_among(session, project_id, ids)):
        more = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
        return f"Retention dropped the upload {dropped[0]}{more}. Upload again what the cases need."
    return None


def unless_dropped(column: InstrumentedAttribute[str | None]) -> ColumnElement[str | None]:
    """SQL for the id in a column, or NULL if its file was dropped."""
    all_dropped = select((func.count() > 0) & (func.count() == func.count(StoredTensor.dropped_at)))
    return case((all_dropped.where(StoredTensor.id == column).scalar_subquery(), None), else_=column)


def uploads_in(table: object) -> Iterator[str]:
    """Yields the ids of the uploads in a stored case.

    It does not parse a `Case`, whose limits a case from an earlier release may exceed.
    """
    if isinstance(table, list):
        for entry in table:
            yield from uploads_in(entry)
    elif isinstance(table, dict):
        for key, value in table.items():
            if key == "tensor" and isinstance(value, str):
                yield value
            elif isinstance(value, dict) or key in ("group", "nodes", "files"):
                yield from uploads_in(value)


def record_uses(session: Session, ids: Collection[str]) -> None:
    if not ids:
        return
    on_sqlite = session.get_bind().dialect.name == "sqlite"
    if not on_sqlite:
        session.execute(select(func.pg_advisory_xact_lock_shared(_ADVISORY_LOCK)))
    insert, moment = (sqlite.insert if on_sqlite else postgresql.insert)(TensorUse), database_time(session)
    upsert = insert.on_conflict_do_update(index_elements=["id"], set_={"used_at": insert.excluded.used_at})
    # In order, so that two transactions cannot wait for each other.
    session.execute(upsert, [{"id": key, "used_at": moment} for key in sorted(ids)])


def record_use(database: Database, identifier: str) -> None:
    """Records one use in a transaction of its own, so the caller must not be writing."""
    with database.reading() as session:
        last = session.scalar(select(TensorUse.used_at).where(TensorUse.id == identifier))
        if last and last > database_time(session) - _JUST_NOW:
            return
    with database.writing() as session:
        record_uses(session, [identifier])


def lock_uses(session: Session) -> None:
    """Blocks `record_uses` until this writing transaction ends. SQLite has only one writer anyway."""
    if session.get_bind().dialect.name != "sqlite":
        session.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))


def batches(items: Iterable[T], size: int = 500) -> Iterator[list[T]]:
    """Splits values into lists that are short enough for one SQL statement."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def _dropped(project_id: int, ids: list[str]) -> tuple[ColumnElement[bool], ...]:
    return (
        StoredTensor.project_id == project_id,
        StoredTensor.id.in_(ids),
        StoredTensor.dropped_at.is_not(None),
    )
