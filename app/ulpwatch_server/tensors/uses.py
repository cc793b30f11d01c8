"""How whoever relies on a stored file keeps retention off it.

A user notes the use, and only then looks whether the file is there. Retention looks for notes and deletes in
one transaction, which excludes the users'. So either it sees the note, or the user sees that the file went.
"""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from ulpwatch_server.database import Database, shared_time
from ulpwatch_server.tensors.models import TensorUse

_ADVISORY_LOCK = int.from_bytes(b"ulp:uses", "big")
# A note this young is not written again. It is a small part of the shortest ULPWATCH_RETENTION_GRACE_S.
_JUST_NOW = timedelta(minutes=1)


def note_uses(session: Session, ids: Collection[str]) -> None:
    if not ids:
        return
    on_sqlite = session.get_bind().dialect.name == "sqlite"
    if not on_sqlite:
        session.execute(select(func.pg_advisory_xact_lock_shared(_ADVISORY_LOCK)))
    insert, moment = (sqlite.insert if on_sqlite else postgresql.insert)(TensorUse), shared_time(session)
    upsert = insert.on_conflict_do_update(index_elements=["id"], set_={"used_at": insert.excluded.used_at})
    # In order, so that two transactions cannot wait for each other.
    session.execute(upsert, [{"id": key, "used_at": moment} for key in sorted(ids)])


def note_use(database: Database, identifier: str) -> None:
    """In a transaction of its own, so the caller must not be writing."""
    with database.reading() as session:
        last = session.scalar(select(TensorUse.used_at).where(TensorUse.id == identifier))
        if last and last > shared_time(session) - _JUST_NOW:
            return
    with database.writing() as session:
        note_uses(session, [identifier])


def exclude_users(session: Session) -> None:
    """Until this writing transaction ends. SQLite has only one at a time anyway."""
    if session.get_bind().dialect.name != "sqlite":
        session.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
