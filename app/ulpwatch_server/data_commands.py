"""`ulpwatch backup`, `restore` and `prune`, which reach the CLI through an entry point."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ulpwatch.errors import InputError

if TYPE_CHECKING:
    from ulpwatch_server.service import Service

_MOST_NAMED = 20

Data = Annotated[
    Path | None, typer.Option(help="The service's data folder.", show_default="~/.local/share/ulpwatch")
]


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")], data: Data = None
) -> None:
    """Copy the database, the tensors and the token, while the service runs."""
    from ulpwatch_server.backup.saving import back_up

    with _service(data) as service:
        contents, damaged = back_up(service, folder)
        shared = service.ownership.is_shared()
    print(f"Backed up the database and {len(contents.tensors)} stored files to {folder}")
    if damaged:
        more = f" and {len(damaged) - _MOST_NAMED} more" if len(damaged) > _MOST_NAMED else ""
        raise InputError(
            "these files are damaged or missing in the store, and were left out: "
            f"{', '.join(damaged[:_MOST_NAMED])}{more}. Is ULPWATCH_STORAGE_URL the service's?"
        )
    if shared:
        raise InputError(
            f"the store is used by another database than {service.database.engine.url}, so this may be a "
            "backup of a stale one. Is ULPWATCH_DATABASE_URL the service's? If it is, and no other database "
            "needs the store, run `ulpwatch prune --adopt`."
        )


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `ulpwatch backup` wrote.")],
    data: Data = None,
) -> None:
    """Fill an empty database and store from a backup."""
    from ulpwatch_server.backup.restoring import restore_from

    with _service(data) as service:
        contents = restore_from(service, folder)
        shared = service.ownership.is_shared()
    print(f"Restored {service.database.engine.url} and {len(contents.tensors)} stored files.")
    print("Queued cases resume when the service starts.")
    if shared:
        print("The store is tied to another database, so nothing is deleted until `ulpwatch prune --adopt`.")


def prune(
    data: Data = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and delete nothing.")
    ] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="First tie the store to this database, and to no other.")
    ] = False,
) -> None:
    """Drop old tensors until the store fits ULPWATCH_RETENTION_BYTES."""
    from ulpwatch_server.retention import pruning
    from ulpwatch_server.retention.wording import describe
    from ulpwatch_server.revisions import require_current

    with _service(data) as service:
        require_current(service.database)
        pruned = pruning.prune(service, dry_run, adopt=adopt)
        leftovers = pruning.clear_leftovers(service, dry_run)
    print(*describe(pruned, leftovers, service.settings.retention_bytes, dry_run), sep="\n")


@contextmanager
def _service(data: Path | None) -> Iterator["Service"]:
    from sqlalchemy.exc import DBAPIError

    from ulpwatch_server.service import Service
    from ulpwatch_server.settings import Settings

    service = Service(Settings.load(data))
    engine = service.database.engine
    try:
        yield service
    except (DBAPIError, engine.dialect.loaded_dbapi.Error) as error:
        raise InputError(f"cannot use the database {engine.url}: {getattr(error, 'orig', error)}") from None
    finally:
        engine.dispose()
