"""Fills an empty database and store from a backup."""

from pathlib import Path

from sqlalchemy import text

from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError
from ulpwatch_server.backup.contents import DATABASE_FILES, Contents, pieces_of, sha256_of, tensor_path
from ulpwatch_server.backup.databases import load
from ulpwatch_server.backup.saving import copy_secret
from ulpwatch_server.revisions import table_names
from ulpwatch_server.service import Service
from ulpwatch_server.settings import make_private_folder
from ulpwatch_server.tensors.models import StoreStamp

# Plain SQL, which suits every revision. No attempt is lost to workers that the backup left behind.
_REQUEUE = text("UPDATE results SET status = 'queued' WHERE due_at IS NOT NULL AND status = 'running'")


def restore_from(service: Service, folder: Path) -> Contents:
    """The database comes last, so a restore that was cut short can be run again."""
    contents = Contents.read(folder)
    _require_room(service, contents)
    contents.verify(folder)
    make_private_folder(service.settings.data)
    # The service's own store would note uses in a database that is not there yet.
    store = service.store.without_database()
    for key in contents.tensors:
        with tensor_path(folder, key).open("rb") as file:
            store.write(key, pieces_of(file))
    if contents.token:
        copy_secret(folder / TOKEN_FILE, service.settings.data / TOKEN_FILE, contents.token.mode)
    load(service.database, folder / DATABASE_FILES[contents.database])
    with service.database.writing() as session:
        session.execute(_REQUEUE)
    # A store that has a stamp may be the live one. A backup of an earlier release has no table for stamps.
    if not store.stamps() and StoreStamp.__tablename__ in table_names(service.database):
        service.ownership.adopt()
    return contents


def _require_room(service: Service, contents: Contents) -> None:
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
    if contents.token and token.exists() and sha256_of(token) != contents.token.sha256:
        raise InputError(f"{token} holds another token, and a restore overwrites nothing. Move it away.")
