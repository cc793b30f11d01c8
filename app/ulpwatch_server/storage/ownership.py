"""Ties a store to its database, so that no other database can delete from it.

Whoever writes to a store leaves a stamp there: an empty file with a random name, which its database records
first. A database may delete only while it knows every stamp in the store. Each new stamp replaces the
database's earlier ones, so a copy of the database stops knowing them as soon as the original is used.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy import delete, func, select

from ulpwatch.errors import InputError
from ulpwatch_server.db.engine import Database
from ulpwatch_server.db.outages import outage_of
from ulpwatch_server.db.revisions import table_names
from ulpwatch_server.db.tables import StoredTensor, StoreStamp, TensorUse
from ulpwatch_server.storage.catalog import batches
from ulpwatch_server.storage.store import TensorStore

logger = logging.getLogger(__name__)

# Stands for whoever wrote the files of an unstamped store. No database knows it.
_UNKNOWN_OWNER = "unknown"
# A process that writes all the time spends at most a twentieth of it on stamps.
_REST_PER_WORK = 20
_LONGEST_REST_S = 60
# Other processes may be about to write or compare the latest stamps.
_ROWS_KEPT = 1000
_RENEW_EVERY_S = 1
# A store that hangs must not hold up the exit.
_LAST_RENEWAL_S = 3


class ForeignStoreError(InputError):
    """The database may not delete from the store."""


class Ownership:
    def __init__(self, database: Database, store: TensorStore) -> None:
        self._database, self._store = database, store
        self._stamping = threading.Lock()
        self._due: float | None = None

    def before_write(self) -> None:
        """Stamps the store, unless this process did so a moment ago."""
        with self._stamping:
            started = time.monotonic()
            if self._due is not None and started < self._due:
                return
            try:
                self._stamp()
            except Exception as error:
                # A finished case should outlast a database's restart, but a store's first file needs a stamp.
                if not (outage_of(error) and self._store.stamps()):
                    raise
            ended = time.monotonic()
            self._due = ended + min(_REST_PER_WORK * (ended - started), _LONGEST_REST_S)

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """While open, stamps again after any process has used a file, so that a copy of the database goes
        stale.
        """
        stop = threading.Event()
        thread = threading.Thread(target=self._renew, args=(self._last_use(), stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_LAST_RENEWAL_S)

    def _renew(self, covered: datetime | None, stop: threading.Event) -> None:
        stopped = False
        while not stopped:
            stopped = stop.wait(_RENEW_EVERY_S)
            try:
                if (used := self._last_use()) != covered:
                    self._stamp()
                    covered = used
            except Exception as error:
                if not outage_of(error):
                    logger.warning("The store could not be stamped: %s", error)

    def _last_use(self) -> datetime | None:
        with self._database.reading() as session:
            return session.scalar(select(func.max(TensorUse.used_at)))

    def require(self) -> None:
        """Raises ForeignStoreError unless this database may delete from the store."""
        if self._has_unexplained_files() or _UNKNOWN_OWNER in self._store.stamps():
            reason = "holds files from before stores were tied to databases, and this one may not know them"
        elif self.is_shared():
            reason = "is used by another database, or by a later state of this one"
        else:
            return
        raise ForeignStoreError(
            f"nothing is deleted through the database {self._database.engine.url}: the store {reason}. "
            "Do ULPWATCH_DATABASE_URL and ULPWATCH_STORAGE_URL belong together? If no other database needs "
            "this store, run `ulpwatch prune --adopt --dry-run` to see what would go, and then without "
            "--dry-run."
        )

    def is_shared(self) -> bool:
        """Whether the store has a stamp that another database left."""
        stamps = self._store.stamps() - {_UNKNOWN_OWNER}
        if stamps and StoreStamp.__tablename__ not in table_names(self._database):
            return True
        return bool(stamps and stamps - self._known(stamps))

    def require_for_change(self) -> None:
        """Like `require`, and renews the stamp, since a copy of the database will not know what is deleted
        now.
        """
        self.require()
        self.before_write()

    def adopt(self) -> None:
        """Makes this database the store's only owner."""
        self._replace(self._store.stamps())

    def _stamp(self) -> None:
        if not (stamps := self._store.stamps()) and self._has_unexplained_files():
            self._store.add_stamp(_UNKNOWN_OWNER)
        self._replace(self._known(stamps))

    def _replace(self, earlier: set[str]) -> None:
        """Adds a stamp and removes `earlier`. The store always has a stamp, and never an uncommitted one."""
        row = StoreStamp(stamp=secrets.token_hex(16))
        with self._database.writing() as session:
            session.add(row)
            session.flush()
            old = select(StoreStamp.id).where(StoreStamp.id < row.id - _ROWS_KEPT)
            old = old.where(StoreStamp.stamp.not_in(earlier)).with_for_update(skip_locked=True)
            session.execute(delete(StoreStamp).where(StoreStamp.id.in_(old)))
        self._store.add_stamp(row.stamp)
        for stamp in earlier:
            self._store.remove_stamp(stamp)

    def _known(self, stamps: set[str]) -> set[str]:
        with self._database.reading() as session:
            return set(session.scalars(select(StoreStamp.stamp).where(StoreStamp.stamp.in_(stamps))))

    def _has_unexplained_files(self) -> bool:
        """Whether an unstamped store, as an earlier release left it, has files that this database does not
        know.
        """
        if self._store.stamps():
            return False
        # A file that this database dropped may have been uploaded again through a later state of it.
        claims = select(StoredTensor.id).where(StoredTensor.dropped_at.is_(None))
        for ids in batches(key for key, _ in self._store.listing()):
            with self._database.reading() as session:
                known = set(session.scalars(claims.where(StoredTensor.id.in_(ids))))
            if known != set(ids):
                # Another process may have stamped the store meanwhile, and then written that file.
                return not self._store.stamps()
        return False
