"""Deletes stored files, a few at a time. `storage.catalog` says why none that is in use can be among them."""

import logging
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ByteSize
from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from ulpwatch_server.db.engine import database_time, now
from ulpwatch_server.db.tables import StoredTensor, TensorUse
from ulpwatch_server.retention.eviction_priority import Eviction, Priority, StoredFile, choose_files
from ulpwatch_server.retention.lock import BusyError, maintenance_lock
from ulpwatch_server.service import Service, upload_folders
from ulpwatch_server.storage.catalog import batches, lock_uses
from ulpwatch_server.storage.ownership import ForeignStoreError

logger = logging.getLogger(__name__)

_FILES_AT_ONCE = 50
_EVERY_S = 60
_REST_PER_WORK = 10
# The store is listed this often however little was added, since there may be unclaimed files.
_AT_LEAST_EVERY = timedelta(days=1)
_HEADER_BYTES = 128
_PRIORITY_LABELS = {
    Priority.UNCLAIMED: "files that nothing names",
    Priority.PASS: "tensors of passes, and unused uploads",
    Priority.FAILURE: "tensors of failures",
    Priority.PASS_HEATMAP: "heatmaps of passes",
    Priority.FAILURE_HEATMAP: "heatmaps of failures",
}


def prune(service: Service, dry_run: bool = False, wait: bool = True, adopt: bool = False) -> Eviction:
    """Returns the store's size beforehand, and the files that were deleted."""
    if not adopt:
        service.ownership.require()
    if dry_run:
        return choose_files(service, service.settings.retention_bytes, _cutoff(service))
    with maintenance_lock(service.database, wait):
        if adopt:
            service.ownership.adopt()
        cutoff, gone = _cutoff(service), []
        choice = choose_files(service, service.settings.retention_bytes, cutoff)
        for files in batches(choice.files, _FILES_AT_ONCE):
            started = time.monotonic()
            # Another database may have begun to use the store since.
            service.ownership.require_for_change()
            # Two commits: after a crash between them, files are left over, but none is promised and gone.
            _mark_dropped(service, files, cutoff)
            gone += _delete(service, files, cutoff)
            # SQLite's other writers only try now and then, and must find it free.
            time.sleep(time.monotonic() - started)
        return Eviction(choice.stored_bytes, gone)


def clear_leftovers(service: Service, dry_run: bool = False) -> int:
    """Deletes the half-written files and uploads of killed processes, and returns how many there were."""
    cutoff, count = time.time() - service.settings.retention_grace_s, 0
    for path in (*service.store.partial_files(), *upload_folders(service)):
        with suppress(FileNotFoundError):
            if all(each.stat().st_mtime < cutoff for each in (path, *path.glob("*"))):
                if not dry_run:
                    service.ownership.require()
                    _remove(path)
                count += 1
    return count


def describe_prune(pruned: Eviction, leftovers: int, budget: int | None, dry_run: bool) -> Iterator[str]:
    """Yields the lines that `ulpwatch prune` prints."""
    freed = sum(file.size for file in pruned.files)
    left = pruned.stored_bytes - freed
    verb = "Would drop" if dry_run else "Dropped"
    yield f"{verb} {_size(freed)} of {_size(pruned.stored_bytes)}, leaving {_size(left)}."
    for priority, kind in _PRIORITY_LABELS.items():
        if sizes := [file.size for file in pruned.files if file.priority == priority]:
            yield f"  {kind}: {len(sizes)} ({_size(sum(sizes))})"
    if leftovers:
        yield f"  leftovers of killed processes: {leftovers}"
    if budget is None:
        yield "There is no budget, so every tensor is kept. Set one, as in ULPWATCH_RETENTION_BYTES=50GiB."
    elif left > budget:
        yield (
            f"That is over the budget of {_size(budget)}: the next to go are needed by unfinished cases, "
            "or were used within ULPWATCH_RETENTION_GRACE_S."
        )


class Retention:
    """Decides when a running service prunes."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._due = 0.0
        self._measured_at = now()
        # What was left of the budget then.
        self._room = -1

    def start_if_due(self) -> None:
        """Returns at once. The thread may die with the process, since a prune is safe to interrupt."""
        if time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._run_and_reschedule, name="retention", daemon=True).start()

    def _run_and_reschedule(self) -> None:
        started = time.monotonic()
        try:
            self.run_once()
        except ForeignStoreError as error:
            logger.error("Retention is off: %s", error)
        except Exception:
            logger.exception("Retention failed, and will be tried again")
        ended = time.monotonic()
        self._due = ended + max(_EVERY_S, _REST_PER_WORK * (ended - started))

    def run_once(self) -> None:
        clear_leftovers(self._service)
        if (budget := self._service.settings.retention_bytes) is None:
            return
        with self._service.database.reading() as session:
            started = database_time(session)
        if self._room >= 0 and started - self._measured_at < _AT_LEAST_EVERY and self._growth() <= self._room:
            return
        with suppress(BusyError):
            pruned = prune(self._service, wait=False)
            freed = sum(file.size for file in pruned.files)
            self._measured_at, self._room = started, budget - pruned.stored_bytes + freed
            if pruned.files:
                logger.info("Retention dropped %d files of %d bytes", len(pruned.files), freed)

    def _growth(self) -> int:
        """Returns the most that can have been added since the store was measured, without listing it."""
        used = select(TensorUse.id).where(TensorUse.used_at >= self._measured_at)
        size = select(func.sum(StoredTensor.size_bytes + _HEADER_BYTES)).where(StoredTensor.id.in_(used))
        with self._service.database.reading() as session:
            return int(session.scalar(size) or 0)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _cutoff(service: Service) -> datetime:
    """Returns the cutoff: a file that was used or written since then stays."""
    with service.database.reading() as session:
        return database_time(session) - timedelta(seconds=service.settings.retention_grace_s)


def _mark_dropped(service: Service, files: Sequence[StoredFile], cutoff: datetime) -> None:
    with service.database.writing() as session:
        idle = _idle(session, [file.id for file in files if file.priority != Priority.UNCLAIMED], cutoff)
        claims = update(StoredTensor).where(StoredTensor.id.in_(idle), StoredTensor.dropped_at.is_(None))
        session.execute(claims.values(dropped_at=now()))


def _delete(service: Service, files: Sequence[StoredFile], cutoff: datetime) -> list[StoredFile]:
    with service.database.writing() as session:
        idle = _idle(session, [file.id for file in files], cutoff)
        claims = select(StoredTensor.id).where(StoredTensor.id.in_(idle), StoredTensor.dropped_at.is_(None))
        idle -= set(session.scalars(claims))
        # The writer of a new file records no use until it claims the file, so check the file's age too.
        gone = [file for file in files if file.id in idle and service.store.written_before(file.id, cutoff)]
        for file in gone:
            service.store.delete(file.id)
        session.execute(delete(TensorUse).where(TensorUse.id.in_([file.id for file in gone])))
    return gone


def _idle(session: Session, ids: Sequence[str], cutoff: datetime) -> set[str]:
    """Returns the ids with no use since the cutoff. They get none until the transaction ends."""
    lock_uses(session)
    used = select(TensorUse.id).where(TensorUse.id.in_(ids), TensorUse.used_at >= cutoff)
    return set(ids) - set(session.scalars(used))


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
