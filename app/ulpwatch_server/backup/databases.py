"""A database as one file, and back."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from ulpwatch.errors import InputError
from ulpwatch_server.backup.contents import pieces_of
from ulpwatch_server.database import Database
from ulpwatch_server.tensors.store import write_durably


def dump(database: Database, path: Path) -> None:
    """As of one moment, while others go on writing."""
    if database.engine.dialect.name == "postgresql":
        _run("pg_dump", database.engine.url, "--format=custom", f"--file={path}")
        return
    with closing(database.engine.raw_connection()) as source, closing(sqlite3.connect(path)) as copy:
        source.backup(copy)


def load(database: Database, path: Path) -> None:
    """All of it or nothing."""
    url = database.engine.url
    if database.engine.dialect.name == "postgresql":
        _run("pg_restore", url, "--single-transaction", "--no-owner", "--no-privileges", str(path.absolute()))
        return
    database.engine.dispose()
    # The log of a deleted database would be played into this one.
    for suffix in ("-wal", "-shm"):
        Path(f"{url.database}{suffix}").unlink(missing_ok=True)
    with path.open("rb") as file:
        write_durably(Path(str(url.database)), pieces_of(file))


def _run(program: str, url: sa.URL, *arguments: str) -> None:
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
