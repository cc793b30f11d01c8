"""Writes a backup while the service runs."""

import os
import stat
from pathlib import Path

from sqlalchemy import text

from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError
from ulpwatch_server.backup.contents import (
    CONTENTS_FILE,
    DATABASE_FILES,
    Contents,
    Token,
    pieces_of,
    sha256_of,
    tensor_path,
)
from ulpwatch_server.backup.databases import dump
from ulpwatch_server.retention.turns import sole_turn
from ulpwatch_server.revisions import revision_of
from ulpwatch_server.service import Service
from ulpwatch_server.settings import make_private_folder
from ulpwatch_server.tensors.store import TensorStore, write_durably


def back_up(service: Service, folder: Path) -> tuple[Contents, list[str]]:
    """Also returns the tensors that were left out as damaged or missing. It migrates nothing."""
    revision, kind = revision_of(service.database), service.database.engine.dialect.name
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use. A backup needs a new or empty folder.")
    make_private_folder(folder)
    database = folder / DATABASE_FILES[kind]
    database.touch(0o600)
    # A file is stored before any row names it, and none is deleted during this turn.
    with sole_turn(service.database):
        dump(service.database, database)
        intact = dict.fromkeys(_claimed(service), False)
        intact |= {key: _copy_tensor(service.store, key, folder) for key, _ in service.store.listing()}
    with database.open("rb") as file:
        os.fsync(file.fileno())
    contents = Contents(
        database="sqlite" if kind == "sqlite" else "postgresql",
        revision=revision,
        database_sha256=sha256_of(database),
        token=_copy_token(service.settings.data / TOKEN_FILE, folder / TOKEN_FILE),
        tensors=sorted(key for key in intact if intact[key]),
    )
    write_durably(folder / CONTENTS_FILE, [contents.model_dump_json(indent=1).encode()])
    return contents, [key for key in intact if not intact[key]]


def copy_secret(source: Path, target: Path, mode: int) -> None:
    """At no moment can more users read it than `mode` allows."""
    with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(source.read_bytes())
        file.flush()
        os.fsync(file.fileno())


def _claimed(service: Service) -> list[str]:
    """What the store should hold. Plain SQL suits every revision, and early ones have no `dropped_at`."""
    with service.database.reading() as session:
        rows = session.execute(text("SELECT * FROM tensors")).mappings()
        return [row["id"] for row in rows if not row.get("dropped_at")]


def _copy_token(source: Path, target: Path) -> Token | None:
    if not source.exists():
        return None
    mode = stat.S_IMODE(source.stat().st_mode) & 0o777
    copy_secret(source, target, mode)
    return Token(sha256=sha256_of(target), mode=mode)


def _copy_tensor(store: TensorStore, key: str, folder: Path) -> bool:
    path = tensor_path(folder, key)
    with store.open(key) as file:
        write_durably(path, pieces_of(file))
    if not (intact := key.startswith(sha256_of(path))):
        path.unlink()
    return intact
