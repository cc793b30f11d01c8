"""Deletes files, a few at a time. app/tensors/uses.py says why none that is in use can be among them."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from ulpwatch_server.database import now, shared_time
from ulpwatch_server.retention.choosing import Choice, File, choose
from ulpwatch_server.retention.turns import sole_turn
from ulpwatch_server.retention.worth import Worth
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.models import StoredTensor, TensorUse
from ulpwatch_server.tensors.queries import batches
from ulpwatch_server.tensors.uploads import upload_folders
from ulpwatch_server.tensors.uses import exclude_users

_FILES_AT_ONCE = 50


def prune(service: Service, dry_run: bool = False, wait: bool = True, adopt: bool = False) -> Choice:
    """Returns the store's size beforehand, and the files that went."""
    if not adopt:
        service.ownership.require()
    if dry_run:
        return choose(service, service.settings.retention_bytes, _fresh_from(service))
    with sole_turn(service.database, wait):
        if adopt:
            service.ownership.adopt()
        fresh_from, gone = _fresh_from(service), []
        choice = choose(service, service.settings.retention_bytes, fresh_from)
        for files in batches(choice.files, _FILES_AT_ONCE):
            started = time.monotonic()
            # Another database may have begun to use the store since.
            service.ownership.require_for_change()
            # Two commits: after a crash between them, files are left over, but none is promised and gone.
            _disclaim(service, files, fresh_from)
            gone += _delete(service, files, fresh_from)
            # SQLite's other writers only try now and then, and must find it free.
            time.sleep(time.monotonic() - started)
        return Choice(choice.stored_bytes, gone)


def clear_leftovers(service: Service, dry_run: bool = False) -> int:
    """Half-written files and uploads of killed processes. Returns how many there were."""
    fresh_from, count = time.time() - service.settings.retention_grace_s, 0
    for path in (*service.store.partial_files(), *upload_folders(service)):
        with suppress(FileNotFoundError):
            if all(each.stat().st_mtime < fresh_from for each in (path, *path.glob("*"))):
                if not dry_run:
                    service.ownership.require()
                    _remove(path)
                count += 1
    return count


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _fresh_from(service: Service) -> datetime:
    with service.database.reading() as session:
        return shared_time(session) - timedelta(seconds=service.settings.retention_grace_s)


def _disclaim(service: Service, files: Sequence[File], fresh_from: datetime) -> None:
    with service.database.writing() as session:
        idle = _idle(session, [file.id for file in files if file.worth != Worth.UNCLAIMED], fresh_from)
        claims = update(StoredTensor).where(StoredTensor.id.in_(idle), StoredTensor.dropped_at.is_(None))
        session.execute(claims.values(dropped_at=now()))


def _delete(service: Service, files: Sequence[File], fresh_from: datetime) -> list[File]:
    with service.database.writing() as session:
        idle = _idle(session, [file.id for file in files], fresh_from)
        claims = select(StoredTensor.id).where(StoredTensor.id.in_(idle), StoredTensor.dropped_at.is_(None))
        idle -= set(session.scalars(claims))
        # Whoever writes a file that was not there notes no use until it is claimed.
        gone = [
            file for file in files if file.id in idle and service.store.written_before(file.id, fresh_from)
        ]
        for file in gone:
            service.store.delete(file.id)
        session.execute(delete(TensorUse).where(TensorUse.id.in_([file.id for file in gone])))
    return gone


def _idle(session: Session, ids: Sequence[str], fresh_from: datetime) -> set[str]:
    """They stay idle until the transaction ends."""
    exclude_users(session)
    used = select(TensorUse.id).where(TensorUse.id.in_(ids), TensorUse.used_at >= fresh_from)
    return set(ids) - set(session.scalars(used))
