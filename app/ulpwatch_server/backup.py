"""Backs up and restores the database, the tensor store and the admin token.

A backup is a folder. Its list of contents is written last, so a backup that has one is complete.
"""

import hashlib
import os
import shutil
import sqlite3
import stat
import subprocess
from collections.abc import Iterator
from contextlib import closing
from io import BufferedIOBase
from pathlib import Path
from typing import Annotated, Literal, Self

import sqlalchemy as sa
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import text

from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError
from ulpwatch_server.db.engine import Database
from ulpwatch_server.db.revisions import known_revisions, revision_of, table_names
from ulpwatch_server.db.tables import StoreStamp
from ulpwatch_server.retention.lock import maintenance_lock
from ulpwatch_server.service import Service
from ulpwatch_server.settings import make_private_folder
from ulpwatch_server.storage.store import FILE_NAME, TensorStore, write_durably

_CONTENTS_FILE = "backup.json"
_DATABASE_FILES = {"sqlite": "database.sqlite", "postgresql": "database.pgdump"}
_PIECE_BYTES = 2**23
# Requeues running jobs without charging them an attempt. Plain SQL works at every migration.
_REQUEUE = text("UPDATE results SET status = 'queued' WHERE due_at IS NOT NULL AND status = 'running'")


class TokenFile(BaseModel):
    sha256: str
    mode: Annotated[int, Field(ge=0, le=0o777)]


class Contents(BaseModel):
    """The list of a backup's files, as stored in backup.json."""

    format: Literal[1] = 1
    database: Literal["sqlite", "postgresql"]
    revision: str
    database_sha256: str
    token: TokenFile | None
    # Each name starts with its file's SHA-256.
    tensors: list[Annotated[str, Field(pattern=f"^{FILE_NAME.pattern}$")]]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            contents = cls.model_validate_json((folder / _CONTENTS_FILE).read_bytes())
        except FileNotFoundError:
            raise InputError(f"{folder} is not a finished backup: it has no {_CONTENTS_FILE}") from None
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(
                f"{folder / _CONTENTS_FILE} is damaged, or of a newer ulpwatch: {reason}"
            ) from None
        if contents.revision not in known_revisions():
            raise InputError(
                f"the backup was written by a newer ulpwatch: it is at migration {contents.revision}"
            )
        return contents

    def verify(self, folder: Path) -> None:
        """Raises InputError if a listed file is missing or has changed."""
        digests = {folder / _DATABASE_FILES[self.database]: self.database_sha256}
        if self.token:
            digests[folder / TOKEN_FILE] = self.token.sha256
        digests |= {tensor_path(folder, key): key[:64] for key in self.tensors}
        for path, digest in digests.items():
            if not path.is_file():
                raise InputError(f"the backup is incomplete: {path} is missing")
            if _sha256_of(path) != digest:
                raise InputError(f"the backup is damaged: {path} has changed")


def back_up(service: Service, folder: Path) -> tuple[Contents, list[str]]:
    """Writes a backup while the service runs, without migrating the database.

    Returns its contents, and the ids of the tensors that were left out as damaged or missing.
    """
    revision, kind = revision_of(service.database), service.database.engine.dialect.name
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use. A backup needs a new or empty folder.")
    make_private_folder(folder)
    database = folder / _DATABASE_FILES[kind]
    database.touch(0o600)
    # A file is stored before any row names it, and the lock keeps retention from deleting any.
    with maintenance_lock(service.database):
        _dump_database(service.database, database)
        intact = dict.fromkeys(_expected_tensors(service), False)
        intact |= {key: _copy_tensor(service.store, key, folder) for key, _ in service.store.listing()}
    with database.open("rb") as file:
        os.fsync(file.fileno())
    contents = Contents(
        database="sqlite" if kind == "sqlite" else "postgresql",
        revision=revision,
        database_sha256=_sha256_of(database),
        token=_copy_token(service.settings.data / TOKEN_FILE, folder / TOKEN_FILE),
        tensors=sorted(key for key in intact if intact[key]),
    )
    write_durably(folder / _CONTENTS_FILE, [contents.model_dump_json(indent=1).encode()])
    return contents, [key for key in intact if not intact[key]]


def restore_from(service: Service, folder: Path) -> Contents:
    """Fills an empty database and store.

    The database comes last, so an interrupted restore can be repeated.
    """
    contents = Contents.read(folder)
    _require_empty_target(service, contents)
    contents.verify(folder)
    make_private_folder(service.settings.data)
    # The service's own store would record uses in a database that is not there yet.
    store = service.store.without_database()
    for key in contents.tensors:
        with tensor_path(folder, key).open("rb") as file:
            store.write(key, _pieces_of(file))
    if contents.token:
        _copy_secret(folder / TOKEN_FILE, service.settings.data / TOKEN_FILE, contents.token.mode)
    _load_database(service.database, folder / _DATABASE_FILES[contents.database])
    with service.database.writing() as session:
        session.execute(_REQUEUE)
    # A store that has a stamp may be the live one. A backup of an earlier release has no table for stamps.
    if not store.stamps() and StoreStamp.__tablename__ in table_names(service.database):
        service.ownership.adopt()
    return contents


def tensor_path(folder: Path, key: str) -> Path:
    return folder / "tensors" / key[:2] / key


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _pieces_of(file: BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(_PIECE_BYTES), b"")


def _copy_secret(source: Path, target: Path, mode: int) -> None:
    """Copies a file so that it is never readable by more users than `mode` allows."""
    with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(source.read_bytes())
        file.flush()
        os.fsync(file.fileno())


def _expected_tensors(service: Service) -> list[str]:
    """Returns the ids that the store should hold.

    Plain SQL works at every migration; early ones have no `dropped_at`.
    """
    with service.database.reading() as session:
        rows = session.execute(
            text("SELECT * FROM tensors"), execution_options={"yield_per": 5000}
        ).mappings()
        return [row["id"] for row in rows if not row.get("dropped_at")]


def _copy_token(source: Path, target: Path) -> TokenFile | None:
    if not source.exists():
        return None
    mode = stat.S_IMODE(source.stat().st_mode) & 0o777
    _copy_secret(source, target, mode)
    return TokenFile(sha256=_sha256_of(target), mode=mode)


def _copy_tensor(store: TensorStore, key: str, folder: Path) -> bool:
    """Returns whether the file was intact. A damaged one is left out."""
    path = tensor_path(folder, key)
    with store.open(key) as file:
        write_durably(path, _pieces_of(file))
    if not (intact := key.startswith(_sha256_of(path))):
        path.unlink()
    return intact


def _require_empty_target(service: Service, contents: Contents) -> None:
    engine, token = service.database.engine, service.settings.data / TOKEN_FILE
    if engine.dialect.name != contents.database:
        raise InputError(
            f"a backup of {contents.database} cannot be loaded into {engine.dialect.name}",
            "ULPWATCH_DATABASE_URL",
        )
    if table_names(service.database):
        raise InputError(f"{engine.url} is not empty, and a restore overwrites nothing. Use a new one.")
    own = set(contents.tensors)
    if any(key not in own for key, _ in service.store.listing()):
        raise InputError("the store holds tensors that are not in the backup. Use an empty one.")
    if contents.token and token.exists() and _sha256_of(token) != contents.token.sha256:
        raise InputError(f"{token} holds another token, and a restore overwrites nothing. Move it away.")


def _dump_database(database: Database, path: Path) -> None:
    """Writes a consistent copy of the database to one file, while others go on writing."""
    if database.engine.dialect.name == "postgresql":
        _run_pg_tool("pg_dump", database.engine.url, "--format=custom", f"--file={path}")
        return
    with closing(database.engine.raw_connection()) as source, closing(sqlite3.connect(path)) as copy:
        source.backup(copy)


def _load_database(database: Database, path: Path) -> None:
    """Loads a dump, completely or not at all."""
    url = database.engine.url
    if database.engine.dialect.name == "postgresql":
        _run_pg_tool(
            "pg_restore", url, "--single-transaction", "--no-owner", "--no-privileges", str(path.absolute())
        )
        return
    database.engine.dispose()
    # The log of a deleted database would be played into this one.
    for suffix in ("-wal", "-shm"):
        Path(f"{url.database}{suffix}").unlink(missing_ok=True)
    with path.open("rb") as file:
        write_durably(Path(str(url.database)), _pieces_of(file))


def _run_pg_tool(program: str, url: sa.URL, *arguments: str) -> None:
    if not shutil.which(program):
        raise InputError(
            f"{program} is not on the PATH. Install PostgreSQL's client, no older than the server."
        )
    options = {key: ",".join(values) for key, values in url.normalized_query.items()}
    options = url.translate_connect_args(username="user", database="dbname") | options
    # Any user of this host can read a command line.
    password = {"PGPASSWORD": str(options.pop("password"))} if "password" in options else {}
    options.pop("sslpassword", None)
    target = " ".join(f"{key}={_quoted(str(value))}" for key, value in options.items())
    command = [program, "--no-password", f"--dbname={target}", *arguments]
    done = subprocess.run(
        command, env=os.environ | password, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise InputError(f"{program} failed: {done.stderr.strip()}")


def _quoted(value: str) -> str:
    escaped = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"'{escaped}'"
