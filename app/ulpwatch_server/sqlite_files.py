"""Notices when an open database's files are deleted or replaced. SQLite would go on writing to them."""

import sqlite3
from pathlib import Path

import sqlalchemy as sa


class SqliteFiles:
    def __init__(self, engine: sa.Engine) -> None:
        self._main = Path(str(engine.url.database)).absolute()
        self._paths = [Path(f"{self._main}{ending}") for ending in ("", "-wal", "-shm")]
        # Each file's inode and size when it was last looked at.
        self._seen: dict[Path, tuple[int, int]] = {}
        self._connections: set[int] = set()
        # Before connecting too, which would create an empty database in place of the lost one.
        for event in ("do_connect", "begin"):
            sa.event.listen(engine, event, self.check)
        sa.event.listen(engine, "connect", lambda connection, _: self._connections.add(id(connection)))
        sa.event.listen(engine, "close", self._closing)

    def check(self, *_: object) -> None:
        for path in self._paths if self._connections else ():
            if not self._is_as_before(path):
                lost = sqlite3.OperationalError(f"{path} was deleted or replaced while it was open")
                raise sa.exc.OperationalError(None, None, lost)

    def _is_as_before(self, path: Path) -> bool:
        # Read first, since another thread may note a later size meanwhile.
        before = self._seen.get(path)
        try:
            found = path.stat()
        except OSError:
            return before is None
        # `cp` of an earlier copy keeps the inode. But the main file only ever grows.
        if before and (found.st_ino != before[0] or (path == self._main and found.st_size < before[1])):
            return False
        self._seen[path] = found.st_ino, found.st_size
        return True

    def _closing(self, connection: object, _: object) -> None:
        """SQLite itself deletes its log when the last connection closes."""
        self._connections.discard(id(connection))
        if not self._connections:
            self._seen.clear()
